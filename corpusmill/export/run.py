"""Run `corpusmill export`: write a source, a mix or a chat set as a folder for `datasets` and the Hub.

The folder has data/SPLIT-00000-of-00002.parquet, as the Hub names them, and a card, README.md. The card ends
with a hash of each data file and of itself. That is how an export knows an earlier one, which it may replace,
from the user's own files, with no hidden state that an upload would carry along.

The card's facts come from params.yaml and the metrics, not from the data. So they are true only of an output
that is up to date, which is checked first.
"""

import argparse
import hashlib
import re
import shutil
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from corpusmill.artifacts.cards import CARD, Code, as_yaml, counts, fenced, sources_section, table
from corpusmill.artifacts.tokenizer_files import tokenizer_files
from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError, printable
from corpusmill.core.files import atomic_folder, file_hash, read_json, write_bytes
from corpusmill.export.rows import chat_set_rows, source_rows
from corpusmill.project.record import Failed, LockChecks, Skipped
from corpusmill.settings.base import suggestion
from corpusmill.settings.params import Output, Params, load_params
from corpusmill.settings.sources import CustomSource
from corpusmill.sft.store import read_manifest
from corpusmill.tokens.tokenizer import load_tokenizer

_DATA = "data"  # the folder of the parquet files
_TOKENIZER = "tokenizer"
_FILE_BYTES = 500 << 20  # before compression
_RECEIPT = "<!-- file {} {} -->\n"  # the card has one for each data file, with its name and its hash
_SEAL = "\n<!-- corpusmill export {} -->\n"  # ends the card, with a hash of the rest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a source, a mix, `sft` or a chat set")
    parser.add_argument(
        "folder", metavar="DIR", type=Path, help="a new or empty folder, or an earlier export"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--packed", action="store_true", help="chats: whole examples packed into full rows")
    form.add_argument("--messages", action="store_true", help="chats: the cleaned chats, and not their ids")
    parser.add_argument(
        "--weights", action="store_true", help="with --messages: the trainer skips answers with `weight: 0`"
    )


def run(arguments: argparse.Namespace) -> None:
    name, folder = arguments.name, arguments.folder
    rows = export(
        load_params(),
        name,
        folder,
        packed=arguments.packed,
        messages=arguments.messages,
        weights=arguments.weights,
    )
    listed = ", ".join(f"{count:,} in {split}" for split, count in rows.items())
    print(printable(f"Wrote {folder}, with rows: {listed}. Read its README.md before you upload it."))


def export(
    params: Params,
    name: str,
    folder: Path,
    *,
    packed: bool = False,
    messages: bool = False,
    weights: bool = False,
) -> dict[str, int]:
    """Write the folder, and return the rows of each split."""
    output = _named(params, name)
    made_from = _lineage(output, ["held_out"])
    # A project of an earlier release has set nothing aside.
    scored = ["held_out", "set_aside"] if layout.SET_ASIDE_RECORD.exists() else ["held_out"]
    _refuse_stale(output, _lineage(output, scored))
    _refuse_other_files(folder)
    if output.reader != "sft" and (packed or messages):
        raise CorpusmillError(
            f"--{'packed' if packed else 'messages'} is for `sft` and chat sets, but {name} is a source. "
            "Leave it out: a source's chats are in the column `messages` anyway."
        )
    if weights and not messages:
        raise CorpusmillError("--weights goes with --messages. Add that, or leave it out.")
    tokenizer = _tokenizer_files(output) if output.reader == "sft" else {}
    with tempfile.TemporaryFile() as spool:
        if output.reader == "sft":
            found = chat_set_rows(
                output.path, output.entry.key, spool, packed=packed, messages=messages, weights=weights
            )
        else:
            found = source_rows(output)
        with atomic_folder(folder / _DATA) as data:
            written = {split: _write_split(data, split, tables) for split, tables in found.splits.items()}
            rows = {split: count for split, count in written.items() if count}
            receipts = "".join(map(_receipt, sorted(data.iterdir())))
            text = _card_text(output.path.name, found.summary, rows, found.columns, made_from, receipts)
    shutil.rmtree(folder / _TOKENIZER, ignore_errors=True)  # It is an earlier export's, if it is there.
    for file, content in tokenizer.items():
        write_bytes(folder / _TOKENIZER / file, content)
    receipts += "".join(map(_receipt, sorted((folder / _TOKENIZER).glob("*"))))
    write_bytes(folder / CARD, _sealed(f"{text}\n{receipts}".encode()))
    return rows


def _named(params: Params, word: str) -> Output:
    """Find an output by its own name, or as `raw/web`, `data/raw/web` or `sources.local.web`."""
    outputs = [output for output in params.outputs() if output.reader in ("snapshot", "sft")]
    typed = word.replace("\\", "/").rstrip("/")
    meant = [
        each for each in outputs if typed in (each.path.name, each.name, each.path.as_posix(), each.entry.key)
    ]
    if len(meant) > 1:
        raise CorpusmillError(
            f"{word} could be {' or '.join(each.path.as_posix() for each in meant)}. Name one."
        )
    if not meant:
        advice = suggestion(word, [each.path.name for each in outputs])
        raise CorpusmillError(f"params.yaml has no source, mix or chat set named {word!r}. {advice}")
    return meant[0]


def _lineage(output: Output, scored: Sequence[str]) -> list[Output]:
    """List the output, these kinds of scored text, and all that they come from, in params.yaml's order."""
    outputs = output.entry.params.outputs()
    pending = [output, *(each for each in outputs if each.reader in scored)]
    found = {each.name for each in pending}
    while pending:
        entry = pending.pop().entry
        paths = [each.path for each in entry.inputs()]
        read = [each for each in outputs if any(path.is_relative_to(each.path) for path in paths)]
        pending += [each for each in read if each.name not in found]
        found |= {each.name for each in read}
    return [each for each in outputs if each.name in found]


def _refuse_stale(exported: Output, made_from: Iterable[Output]) -> None:
    """Stop if dvc.lock shows any change since the build, as the card would then be untrue."""
    record = LockChecks(exported.entry.params)
    for output in made_from:
        problem = f"{output.path.as_posix()} is stale, so nothing was exported."
        if record.is_unbuilt(output) and output.path.exists():
            raise CorpusmillError(
                f"{problem} dvc.lock has no record of {output.stage}. Run `corpusmill build`."
            )
        checks = [record.settings, record.inputs, record.code]
        for check in [*checks, record.checksum] if output.name == exported.name else checks:
            try:
                with suppress(Skipped):  # A clone need not have the files that its data was made from.
                    check(output)
            except Failed as failure:
                raise CorpusmillError(f"{problem} {failure}") from None


def _tokenizer_files(chat_set: Output) -> dict[str, bytes]:
    manifest, tokenizer = read_manifest(chat_set.path), load_tokenizer(str(chat_set.tokenizer), fast=False)
    if tokenizer.sha256 != manifest["tokenizer_sha256"]:
        raise CorpusmillError(
            f"{tokenizer.path} has changed since {chat_set.path.as_posix()} was built. "
            "Run `corpusmill build`."
        )
    return tokenizer_files(tokenizer, manifest["template"])


def _write_split(folder: Path, split: str, tables: Iterable[pa.Table]) -> int:
    """Write a split's files, and count its rows. An empty one gets no file, which `datasets` would refuse."""
    files, rows, filled = list[Path](), 0, 0
    with ExitStack() as open_file:
        for part in filter(len, tables):
            if not filled:
                files.append(folder / f"{split}-{len(files):05d}")
                options = {"compression": "zstd", "write_page_index": True}
                writer = open_file.enter_context(pq.ParquetWriter(files[-1], part.schema, **options))
            writer.write_table(part.combine_chunks())
            rows, filled = rows + len(part), filled + part.nbytes
            if filled >= _FILE_BYTES:
                open_file.close()
                filled = 0
    for file in files:
        file.rename(f"{file}-of-{len(files):05d}.parquet")
    return rows


def _refuse_other_files(folder: Path) -> None:
    """Stop unless the folder is empty or an unchanged export. Hidden files, such as .git, may stay."""
    if folder.exists() and not folder.is_dir():
        raise CorpusmillError(f"{folder} is a file. Name a new or empty folder.")
    content = (folder / CARD).read_bytes() if (folder / CARD).is_file() else b""
    card = content.decode().replace("\r\n", "\n") if _is_sealed(content) else ""
    for path in sorted(path for path in folder.glob("*") if not path.name.startswith(".")):
        if card and path.name in (_DATA, _TOKENIZER) and path.is_dir():
            others = [file for file in sorted(path.iterdir()) if not _is_exported(file, card)]
        else:
            others = [] if card and path.name == CARD else [path]
        if others:
            raise CorpusmillError(
                f"{others[0]} is not as an earlier export left it, so {folder} won't be written to. "
                "Name a new or empty folder, or move that away."
            )


def _is_exported(file: Path, card: str) -> bool:
    if not file.is_file():
        return False
    if _RECEIPT.partition("{")[0] in card:
        return _receipt(file) in card
    # The card of an earlier release records only the rows of each split.
    if not (name := re.fullmatch(r"(train|validation)-\d{5}-of-(\d{5})\.parquet", file.name)):
        return False
    split, count = name.groups()
    series = [file.with_name(f"{split}-{index:05d}-of-{count}.parquet") for index in range(int(count))]
    try:
        rows = sum(pq.read_metadata(each).num_rows for each in series)
    except (OSError, pa.ArrowException):
        return False
    return file in series and f"| {split} | {rows:,} |" in card


def _receipt(file: Path) -> str:
    return _RECEIPT.format(file.name, file_hash(file)[:16])


def _sealed(card: bytes) -> bytes:
    return card + _SEAL.format(hashlib.sha256(card).hexdigest()[:16]).encode()


def _is_sealed(content: bytes) -> bool:
    content = content.replace(b"\r\n", b"\n")  # as git may check it out
    return _sealed(content[: -len(_sealed(b""))]) == content


def _card_text(
    name: str,
    summary: str,
    rows: Mapping[str, int],
    columns: Mapping[str, str],
    made_from: Sequence[Output],
    receipts: str,
) -> str:
    """Write the card. `rows` counts each split, and `columns` says what each column holds."""
    files = [{"split": split, "path": f"{_DATA}/{split}-*"} for split in rows]
    # `datasets` finds a local folder in its cache by its name and this header, and never looks at the files.
    description = f"Rows with the hash {hashlib.sha256(receipts.encode()).hexdigest()[:16]}."
    header = {
        "pretty_name": name,
        "task_categories": ["text-generation"],
        "tags": ["corpusmill"],
        "configs": [{"config_name": "default", "description": description, "data_files": files}],
    }
    metrics = {output.entry.key: read_json(output.metrics) for output in made_from}
    sources = {each.entry.key: metrics[each.entry.key] for each in made_from if each.reader == "snapshot"}
    chat_sets = {each.entry.key: metrics[each.entry.key] for each in made_from if each.reader == "sft"}
    tokenizers = {key: one for key, one in metrics.items() if key.startswith(("pretrained.", "tokenizer"))}
    parts = [
        f"---\n{as_yaml(header)}---",
        f"# {name}",
        summary,
        table(["Split", "Rows"], rows.items()),
        table(["Column", "Holds"], ((Code(column), meaning) for column, meaning in columns.items())),
        *sources_section(sources),
        *_chat_counts(chat_sets),
        *_tokenizers(tokenizers),
        "## Settings",
        "From the project's `params.yaml`, with the defaults written out.",
        fenced(as_yaml(_settings_of(made_from))),
    ]
    return "\n\n".join(parts) + "\n"


def _settings_of(outputs: Iterable[Output]) -> dict[str, Any]:
    """Return the outputs' part of params.yaml, with defaults written out and absolute paths cut short."""
    tree: dict[str, Any] = {}
    for entry in (output.entry for output in outputs):
        *parents, last = entry.key.split(".")
        section = tree
        for parent in parents:
            section = section.setdefault(parent, {})
        values: dict[str, Any] = (
            entry.params.held_out if entry.key == "held_out" else entry.settings.model_dump(mode="json")
        )
        if isinstance(entry.settings, CustomSource):
            # Any text among a script's options may be a key, a path, or a name that the script removes.
            options = entry.settings.options.items()
            values["options"] = {
                key: each if isinstance(each, int | float | None) else "(not shown)" for key, each in options
            }
        section[last] = _portable(values, {each.value for each in entry.inputs() if each.path.is_absolute()})
    return tree


def _portable(value: Any, paths: set[str]) -> Any:
    if isinstance(value, Mapping):
        return {key: _portable(inner, paths) for key, inner in value.items()}
    if isinstance(value, list):
        return [_portable(inner, paths) for inner in value]
    return layout.portable(Path(value)) if isinstance(value, str) and value in paths else value


def _chat_counts(sets: Mapping[str, Any]) -> Iterable[str]:
    for key, metrics in sets.items():
        yield f"`{key}` takes:"
        rows = ([Code(name), *counts(each)] for name, each in metrics["sources"].items())
        yield table(["Source", "Read", "Kept", "Dropped"], rows)


def _tokenizers(tokenizers: Mapping[str, Any]) -> Iterable[str]:
    if tokenizers:
        yield "## Tokenizers"
        rows = (
            [Code(key), Code(each.get("repo", "")), Code(each.get("commit", "")), each["vocab_size"]]
            for key, each in tokenizers.items()
        )
        yield table(["Tokenizer", "From", "Commit", "Entries"], rows)
    if any(each.get("frozen") for each in tokenizers.values()):
        yield "`tokenizer` is frozen: it was trained on its source as that was at the time."
