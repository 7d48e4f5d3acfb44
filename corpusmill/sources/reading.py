"""From a source's files to its documents: order, bad rows, secrets and counts, alike for disk and Hub."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import numpy as np
import pyarrow as pa

from corpusmill.core.arrays import text_buffers, to_arrow, to_numpy
from corpusmill.core.counts import Tally
from corpusmill.core.documents import WHOLE_FILE, shuffle_documents
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.order import permutation
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import write_snapshot
from corpusmill.sources.formats import file_batches
from corpusmill.sources.options import MAX_DOCUMENT_BYTES, ReadOptions, Unreadable, too_large
from corpusmill.sources.rows import Batch
from corpusmill.sources.secrets import rows_with_secrets

Item = TypeVar("Item")

_WARNINGS = {
    "secret": "left out, for a private key or an access token (`secrets: keep` keeps them)",
    "bad_row": "left out as bad rows",
    "pdf_without_text": "left out, as PDFs without text (a scan needs OCR first)",
    "skipped_binary": "skipped, as not text",
    "skipped_ignored": "skipped, as .gitignore lists them (`gitignore: false` reads them)",
}
_ROUTINE = ("blank", "empty_file", "past_max_documents")


@dataclass(frozen=True)
class SourceFile:
    name: str  # as origins record it
    open: Callable[[], BinaryIO]


def in_reading_order(files: Sequence[Item], options: ReadOptions) -> list[Item]:
    """Sorted files stay as they are, unless the source is shuffled."""
    if options.seed is None:
        return list(files)
    return [files[index] for index in permutation(len(files), options.seed, "files")]


def snapshot_files(
    files: Iterable[SourceFile], folder: Path, options: ReadOptions, about: dict[str, Any], tally: Tally
) -> dict[str, Any]:
    """Write the snapshot of these files, and return its manifest."""
    about = about | {"seed": options.seed, "shuffle_buffer": options.shuffle_buffer}
    with source_tables(files, options, tally) as tables:
        return write_snapshot(
            folder,
            tables,
            tally=tally,
            about=about,
            setting=options.setting,
            max_documents=options.max_documents,
        )


@contextmanager
def source_tables(
    files: Iterable[SourceFile], options: ReadOptions, tally: Tally
) -> Iterator[Iterable[pa.Table]]:
    """The documents in their final order. Leaving the block stops the reading, and warns of omissions."""
    try:
        with closing(read_documents(files, options, tally)) as tables:
            if options.seed is None or not options.shuffle_buffer:
                yield tables
            else:
                buffer, wanted = options.shuffle_buffer, options.max_documents
                yield shuffle_documents(tables, seed=options.seed, buffer=buffer, wanted=wanted, tally=tally)
    finally:
        _warn_of_omissions(tally, options)


def read_documents(
    files: Iterable[SourceFile], options: ReadOptions, tally: Tally
) -> Generator[pa.Table, None, None]:
    read = _batches(files, options)
    batches = thread_map(_without_secrets, read) if options.drop_secrets else read
    with closing(read), closing(batches):
        for name, batch in batches:
            if isinstance(batch, Unreadable):
                raise CorpusmillError(f"{_place(name, batch.line)}: {batch}")
            yield from _accept(name, batch, options, tally)


def _batches(
    files: Iterable[SourceFile], options: ReadOptions
) -> Generator[tuple[str, Batch | Unreadable], None, None]:
    """A fault travels as a value. Reading runs ahead, and the budget may end before the fault."""
    for source in files:
        try:
            with source.open() as file:
                for batch in file_batches(file, source.name, options):
                    yield source.name, batch
        except Unreadable as fault:
            yield source.name, fault
            return
        except OSError as error:
            yield source.name, Unreadable(f"can't be read ({error.strerror or error}). Fix or remove it.")
            return


def _without_secrets(named: tuple[str, Batch | Unreadable]) -> tuple[str, Batch | Unreadable]:
    name, batch = named
    if isinstance(batch, Batch) and (rows := rows_with_secrets(batch.table)):
        batch.tally.drop("secret", len(rows))
        for line in to_numpy(batch.table["line"])[rows].tolist():
            batch.tally.name("secret", _place(name, line))
        batch.table = _without_rows(batch.table, rows)
    return named


def _accept(name: str, batch: Batch, options: ReadOptions, tally: Tally) -> Iterator[pa.Table]:
    table, faults = batch.table, batch.bad_rows
    lines = to_numpy(table["line"])
    allowed = options.max_bad_rows - tally.dropped["bad_row"]
    sizes = np.diff(text_buffers(table["text"])[1])
    fatal = [too_large(int(line)) for line in lines[sizes > MAX_DOCUMENT_BYTES]]
    fatal += [Unreadable(f"{fault} {_allowance(options)}", fault.line) for fault in faults[allowed:][:1]]
    first = min(fatal, key=lambda fault: fault.line or 0, default=None)
    tally.add(batch.tally)
    for fault in faults[:allowed]:
        tally.drop("bad_row")
        tally.name("bad_row", f"{_place(name, fault.line)}: {str(fault).partition('. ')[0]}")
    if first:
        table = table.slice(0, int(np.searchsorted(lines, first.line or 0)))
        # The budget may end before the fault, and then it is none.
        tally.drop("past_max_documents", len(lines) - len(table) + len(faults[allowed:]))
    if len(table):
        yield table
    if first:
        raise CorpusmillError(f"{_place(name, first.line)}: {first}")


def _allowance(options: ReadOptions) -> str:
    key = f"{options.setting}.max_bad_rows"
    if options.max_bad_rows:
        return f"That is more bad rows than the {options.max_bad_rows} that {key} allows."
    return f"To skip such rows, set {key}."


def _without_rows(table: pa.Table, rows: list[int]) -> pa.Table:
    return table.take(to_arrow(np.delete(np.arange(len(table)), rows)))


def _place(name: str, line: int | None) -> str:
    return name if line in (None, WHOLE_FILE) else f"{name}, line {line}"


def _warn_of_omissions(tally: Tally, options: ReadOptions) -> None:
    for kind, what in _WARNINGS.items():
        if count := tally.dropped[kind] + tally.noted[kind]:
            names = "; ".join(tally.listed[kind][:5]) + ("; ..." if count > 5 else "")
            warn(f"{options.setting}: {count} {what}: {names}")
    chats = {kind: count for kind, count in (+tally.dropped).items() if kind not in (*_WARNINGS, *_ROUTINE)}
    if chats:
        reasons = ", ".join(f"{count} {kind}" for kind, count in sorted(chats.items()))
        warn(f"{options.setting}: chats left out: {reasons}. docs/chat.md explains each reason.")
