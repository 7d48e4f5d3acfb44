"""Open each of a source's files, parse its rows, and gather them into batches of documents."""

from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from itertools import groupby
from math import inf
from typing import assert_never

from corpusmill.core.parallel import thread_map
from corpusmill.readers.archives import archive_rows
from corpusmill.readers.batches import BatchBuilder, RowBatch, place
from corpusmill.readers.fields import NoTextField
from corpusmill.readers.files import BLOCK_BYTES, SourceFile, Unreadable
from corpusmill.readers.formats import file_rows, holds_archive, is_packed_json, suffix_of
from corpusmill.readers.formats.json_lines import parse_block, parse_lines
from corpusmill.readers.junk import may_be_stray
from corpusmill.readers.rows import (
    BadRow,
    BlockEnd,
    Dropped,
    FileEnd,
    FileRow,
    GroupEnd,
    JsonLines,
    Note,
    Parsed,
    Prose,
    Row,
    TextBlock,
    WebPage,
)
from corpusmill.settings.inputs import ReadSettings

_BYTES_WORTH_THREADS = 1 << 16
_ROWS_BETWEEN_REPORTS = 64

Advance = Callable[[int], None]  # It is told how many more of the files' stored bytes have been read.


class _FileFault(Exception):
    """A fault that ends the reading, with the file, the line, the problem and its fix."""


def documents_needed(settings: ReadSettings) -> float:
    """Return how many documents must be read to fill the budget and the shuffle's buffer."""
    return (settings.max_documents or inf) + (settings.shuffle.buffer if settings.shuffle else 0)


def ignore(_: int) -> None:
    """Stand in for a progress bar."""


def read_file(
    file: SourceFile, settings: ReadSettings, suffixes: Counter[str], advance: Advance = ignore
) -> Iterator[FileRow]:
    """Yield the rows of a file, or of an archive's members. `suffixes` counts those of the whole source."""
    # Compressed JSON is always data.
    is_stray = may_be_stray(file.name, suffix_of(file.name), suffixes) and not is_packed_json(file.name)
    reported = 0
    try:
        with file.open() as stream:
            if holds_archive(stream, file.name):
                rows = archive_rows(stream, file, settings, suffixes, read_file)
            else:
                own = file_rows(
                    stream, file.name, settings, is_alone=suffixes.total() == 1, is_stray=is_stray
                )
                rows = ((file, row) for row in own)
            for number, item in enumerate(rows, 1):
                if number % _ROWS_BETWEEN_REPORTS == 0 or isinstance(item[1], (JsonLines, TextBlock)):
                    advance(step := max(0, stream.tell() - reported))
                    reported += step
                yield item
    except Unreadable as fault:
        if not (is_stray and isinstance(fault, NoTextField) and settings.format == "auto"):
            raise _FileFault(f"{place(file.name, fault.line)}: {fault}") from None
        yield file, Note("skipped_no_text")
    except OSError as error:
        problem = error.strerror or error
        raise _FileFault(f"{file.name}: can't be read ({problem}). Fix or remove it.") from None
    advance(max(0, file.size - reported))
    if settings.max_documents:
        yield file, FileEnd()


def parsed_rows(
    rows: Generator[FileRow, None, None], settings: ReadSettings
) -> Generator[tuple[SourceFile, Row], None, None]:
    """Parse the blocks of JSON Lines among the rows. Threads do so while this one unpacks the next blocks."""

    def parse(item: FileRow) -> FileRow:
        file, row = item
        return (file, parse_block(row, settings) or row) if isinstance(row, JsonLines) else item

    def is_worth_threads(item: FileRow) -> bool:
        file, row = item
        # Threads read ahead, which under a budget could download what is never used.
        is_large = file.size >= _BYTES_WORTH_THREADS
        return isinstance(row, JsonLines | GroupEnd) and is_large and not settings.max_documents

    with closing(rows):
        for in_threads, run in groupby(rows, is_worth_threads):
            for file, row in (thread_map if in_threads else map)(parse, run):
                if isinstance(row, JsonLines):
                    yield from ((file, each) for each in parse_lines(row, settings))
                else:
                    yield file, row


def gather(
    rows: Iterable[tuple[SourceFile, Row]], settings: ReadSettings, builder: BatchBuilder
) -> Generator[RowBatch, None, None]:
    """Gather rows into batches.

    A fault travels in the last batch, since reading runs ahead, and the budget may end before the fault.
    """
    needed = documents_needed(settings)
    try:
        for file, row in rows:
            may_be_enough = False
            match row:
                case Parsed():
                    builder.add_parsed(file.name, row)
                case Prose():
                    builder.add_prose(file.name, row)
                case TextBlock():
                    builder.add_text_block(file.name, row)
                case WebPage():
                    builder.add_page(file.name, row)
                case BadRow():
                    builder.add_bad_row(file.name, row)
                case Dropped() | Note():
                    builder.count(file.name, row)
                case BlockEnd():
                    builder.batch.fields.update(row.fields)
                    may_be_enough = settings.max_documents is not None
                case FileEnd():
                    may_be_enough = builder.documents >= max(1, needed)
                case GroupEnd():
                    may_be_enough = True
                case _:
                    assert_never(row)
            if may_be_enough or builder.size >= BLOCK_BYTES:
                needed -= builder.documents
                yield builder.finish()
    except Unreadable as fault:
        yield builder.finish(f"{place(file.name, fault.line)}: {fault}")
    except _FileFault as fault:
        yield builder.finish(str(fault))
    else:
        builder.batch.is_last = True
        yield builder.finish()
