"""Run `corpusmill export`: write a source, a mix or a chat set as a folder for `datasets` and the Hub.

The folder has data/SPLIT-00000-of-00002.parquet, as the Hub names them, and a card, README.md. The card ends
with a hash of each data file and of itself. That is how an export knows an earlier one, which it may replace,
from the user's own files, with no hidden state that an upload would carry along.
"""

import argparse
import hashlib
import re
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from corpusmill.core.errors import CorpusmillError, printable
from corpusmill.core.files import atomic_folder, write_bytes
from corpusmill.export.card import DATA, card_text, lineage, refuse_stale
from corpusmill.export.rows import chat_set_rows, source_rows
from corpusmill.settings.base import suggestion
from corpusmill.settings.params import Output, Params, load_params

_CARD = "README.md"
_FILE_BYTES = 500 << 20  # before compression
_RECEIPT = "<!-- file {} {} -->\n"  # the card has one for each data file, with its name and its hash
_SEAL = "\n<!-- corpusmill export {} -->\n"  # ends the card, with a hash of the rest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the command's arguments."""
    parser.add_argument("name", metavar="NAME", help="a source, a mix, `sft` or a chat set")
    parser.add_argument(
        "folder", metavar="DIR", type=Path, help="a new or empty folder, or an earlier export"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--packed", action="store_true", help="chats: whole examples packed into full rows")
    form.add_argument("--messages", action="store_true", help="chats: the cleaned chats, and not their ids")


def run(arguments: argparse.Namespace) -> None:
    """Export, and say what was written."""
    name, folder = arguments.name, arguments.folder
    rows = export(load_params(), name, folder, packed=arguments.packed, messages=arguments.messages)
    counts = ", ".join(f"{count:,} in {split}" for split, count in rows.items())
    print(printable(f"Wrote {folder}, with rows: {counts}. Read its README.md before you upload it."))


def export(
    params: Params, name: str, folder: Path, *, packed: bool = False, messages: bool = False
) -> dict[str, int]:
    """Write the folder, and return the rows of each split."""
    output = _named(params, name)
    made_from = lineage(output)
    refuse_stale(made_from)
    _refuse_other_files(folder)
    if output.reader != "sft" and (packed or messages):
        raise CorpusmillError(
            f"--{'packed' if packed else 'messages'} is for `sft` and chat sets, but {name} is a source. "
            "Leave it out: a source's chats are in the column `messages` anyway."
        )
    with tempfile.TemporaryFile() as spool:
        if output.reader == "sft":
            found = chat_set_rows(output.path, output.entry.key, spool, packed=packed, messages=messages)
        else:
            found = source_rows(output)
        with atomic_folder(folder / DATA) as data:
            written = {split: _write_split(data, split, tables) for split, tables in found.splits.items()}
            rows = {split: count for split, count in written.items() if count}
            text = card_text(output.path.name, found.summary, rows, found.columns, made_from)
    receipts = "".join(map(_receipt, sorted((folder / DATA).iterdir())))
    write_bytes(folder / _CARD, _sealed(f"{text}\n{receipts}".encode()))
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


def _write_split(folder: Path, split: str, tables: Iterable[pa.Table]) -> int:
    """Write a split's files, and count its rows. An empty one gets no file, which `datasets` would refuse."""
    files, rows, filled = list[Path](), 0, 0
    with ExitStack() as open_file:
        for table in filter(len, tables):
            if not filled:
                files.append(folder / f"{split}-{len(files):05d}")
                options = {"compression": "zstd", "write_page_index": True}
                writer = open_file.enter_context(pq.ParquetWriter(files[-1], table.schema, **options))
            writer.write_table(table.combine_chunks())
            rows, filled = rows + len(table), filled + table.nbytes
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
    content = (folder / _CARD).read_bytes() if (folder / _CARD).is_file() else b""
    card = content.decode().replace("\r\n", "\n") if _is_sealed(content) else ""
    for path in sorted(path for path in folder.glob("*") if not path.name.startswith(".")):
        if card and path.name == DATA and path.is_dir():
            others = [file for file in sorted(path.iterdir()) if not _is_exported(file, card)]
        else:
            others = [] if card and path.name == _CARD else [path]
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
    with file.open("rb") as content:
        return _RECEIPT.format(file.name, hashlib.file_digest(content, "sha256").hexdigest()[:16])


def _sealed(card: bytes) -> bytes:
    return card + _SEAL.format(hashlib.sha256(card).hexdigest()[:16]).encode()


def _is_sealed(content: bytes) -> bool:
    content = content.replace(b"\r\n", b"\n")  # as git may check it out
    return _sealed(content[: -len(_sealed(b""))]) == content
