"""Export one source or chat set as a Hugging Face dataset folder."""

import argparse
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import pyarrow as pa

from corpusmill.core.documents import Tally
from corpusmill.core.errors import CorpusmillError, printable
from corpusmill.core.files import atomic_folder
from corpusmill.core.snapshots import open_snapshot
from corpusmill.export.card import card, lineage, refuse_stale
from corpusmill.export.folder import (
    DATA,
    choose_columns,
    document_rows,
    refuse_other_files,
    write_card,
    write_split,
)
from corpusmill.matching.held_out import load_held_out
from corpusmill.settings.messages import suggestion
from corpusmill.settings.params import Output, Params, load_params

# MERGED Export one source or chat set of the project.


@dataclass(frozen=True)
class _Dataset:
    summary: str
    columns: dict[str, str]  # what each holds
    splits: dict[str, Iterable[pa.Table]]


def export(
    params: Params, name: str, folder: Path, *, packed: bool = False, messages: bool = False
) -> dict[str, int]:
    """Write the folder, and return the rows of each split."""
    output = _named(params, name)
    made_from = lineage(output)
    refuse_stale(made_from)
    refuse_other_files(folder)
    if output.reader == "sft":
        dataset = _chats(output, packed=packed, messages=messages)
    elif packed or messages:
        raise CorpusmillError(
            f"--{'packed' if packed else 'messages'} is for `sft` and chat sets, but {name} is a source. "
            "Leave it out: a source's chats are in the column `messages` anyway."
        )
    else:
        dataset = _documents(output)
    with atomic_folder(folder / DATA) as data:
        written = {split: write_split(data, split, tables) for split, tables in dataset.splits.items()}
        rows = {split: count for split, count in written.items() if count}
        text = card(output.path.name, dataset.summary, rows, dataset.columns, made_from)
    write_card(folder, text)
    return rows


def _named(params: Params, word: str) -> Output:
    """By its own name, or as `raw/web`, `data/raw/web` or `sources.local.web`."""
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


def _documents(output: Output) -> _Dataset:
    """`train` may be trained on. `validation` is what is held out of the source, or of a mix's sources."""
    name, held_out, drops = output.path.name, load_held_out(output.entry.params), Tally()
    source = open_snapshot(output.path)
    own = [name, *(source.manifest["sources"] if output.entry.section == "sources.mixed" else ())]
    validation = {each: held for each, held in held_out.snapshots.items() if each in own}
    is_all_held_out = output.entry.params.held_out.get(name, 0) is None
    train = {} if is_all_held_out else {name: held_out.keep_out(source, drops)}
    columns = choose_columns([*train.values(), *validation.values()])
    summary = f"The documents of `{output.entry.key}`, exported by corpusmill."
    if validation:
        summary += (
            f" `validation` has the held-out documents of {', '.join(f'`{each}`' for each in validation)}."
        )
    if drops.read:
        summary += f" `train` leaves out {drops.read:,} documents that are held out, or near one that is."
    splits: dict[str, Iterable[pa.Table]] = {
        split: chain.from_iterable(
            document_rows(each, snapshot, columns) for each, snapshot in sources.items()
        )
        for split, sources in {"train": train, "validation": validation}.items()
    }
    return _Dataset(summary, {column.name: column.meaning for column in columns}, splits)


def _chats(output: Output, *, packed: bool, messages: bool) -> _Dataset:
    from corpusmill.chat.trl import describe, export_rows
    from corpusmill.sft.store import SPLITS, read_manifest

    readers = {split: export_rows(output.path, split, packed=packed, messages=messages) for split in SPLITS}
    names = readers["train"].schema.names
    summary = f"The chats of `{output.entry.key}`, exported by corpusmill. "
    summary += describe(output.path, packed=packed, messages=messages)
    if "input_ids" in names:
        summary += (
            f" The tokenizer's file has the SHA-256 `{read_manifest(output.path)['tokenizer_sha256']}`."
        )
    splits: dict[str, Iterable[pa.Table]] = {
        split: (pa.Table.from_batches([batch]) for batch in reader) for split, reader in readers.items()
    }
    return _Dataset(summary, {name: _CHAT_COLUMNS.get(name, "") for name in names}, splits)


_CHAT_COLUMNS = {
    "input_ids": "the tokens",
    "labels": "the same, not shifted, with -100 where there is nothing to learn",
    "seq_lengths": "the length of each example in the row",
    "messages": "the chat",
    "prompt": "the chat before the answer",
    "chosen": "the better answer",
    "rejected": "the worse answer",
    "completion": "the answer",
    "label": "whether the answer is a good one",
    "tools": "the functions that the assistant may call",
    "chat_template_kwargs": "arguments for the chat template",
    "source": "the source that it came from",
}


# MERGED `corpusmill export`: write a source, a mix or a chat set as a folder for `datasets` and the Hub.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a source, a mix, `sft` or a chat set")
    parser.add_argument(
        "folder", metavar="DIR", type=Path, help="a new or empty folder, or an earlier export"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--packed", action="store_true", help="chats: whole examples packed into full rows")
    form.add_argument("--messages", action="store_true", help="chats: the cleaned chats, and not their ids")


def run(arguments: argparse.Namespace) -> None:

    rows = export(
        load_params(), arguments.name, arguments.folder, packed=arguments.packed, messages=arguments.messages
    )
    counts = ", ".join(f"{count:,} in {split}" for split, count in rows.items())
    print(
        printable(f"Wrote {arguments.folder}, with rows: {counts}. Read its README.md before you upload it.")
    )
