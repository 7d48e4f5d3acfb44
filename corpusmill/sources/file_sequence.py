"""The rows of a source's files, one file after another. They are the same wherever they are parsed."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import groupby, islice

from corpusmill.core.documents import WHOLE_FILE
from corpusmill.core.parallel import thread_map
from corpusmill.sources.cluster_reading import read_on_cluster
from corpusmill.sources.formats import file_rows
from corpusmill.sources.json_files import line_by_line, parsed_at_once
from corpusmill.sources.options import ReadOptions, SourceFile, Unreadable
from corpusmill.sources.rows import FileEnd, JsonLines, Texts, place

FileRow = tuple[SourceFile, int, object]  # one of a reader's `Rows`, after its file

_BYTES_WORTH_THREADS = 1 << 16
_ROWS_BETWEEN_REPORTS = 64


class FileFault(Exception):
    """What ended the reading: the file, the line, the problem and its fix."""


def rows_of_files(
    files: Sequence[SourceFile], options: ReadOptions, advance: Callable[[int], None]
) -> Generator[FileRow, None, None]:
    """`advance` is told of the bytes that have been read, as they are stored."""
    with closing(_read(files, options, advance)) as rows, closing(_parsed(rows, options)) as parsed:
        for source, line, row in parsed:
            if isinstance(row, JsonLines):
                yield from ((source, *numbered) for numbered in line_by_line(row, line, options))
            else:
                yield source, line, row


def _read(
    files: Sequence[SourceFile], options: ReadOptions, advance: Callable[[int], None]
) -> Generator[FileRow, None, None]:
    """This machine takes each file up where the cluster, if there is one, left off."""
    with closing(read_on_cluster(files, options)) as from_cluster:
        for source, rows in zip(files, from_cluster, strict=True):
            done = 0
            for done, (line, row) in enumerate(rows, 1):  # noqa: B007
                if isinstance(row, FileEnd):
                    advance(source.size)
                    break
                yield source, line, row
            else:
                yield from islice(_read_here(source, options, advance), done, None)
            if options.max_documents:
                yield source, WHOLE_FILE, FileEnd()


def _read_here(source: SourceFile, options: ReadOptions, advance: Callable[[int], None]) -> Iterator[FileRow]:
    reported = 0
    try:
        with source.open() as file:
            for count, (line, row) in enumerate(file_rows(file, source.name, options), 1):
                if isinstance(row, JsonLines | Texts) or count % _ROWS_BETWEEN_REPORTS == 0:
                    advance(step := max(0, file.tell() - reported))
                    reported += step
                yield source, line, row
    except Unreadable as fault:
        raise FileFault(f"{place(source.name, fault.line)}: {fault}") from None
    except OSError as error:
        problem = error.strerror or error
        raise FileFault(f"{source.name}: can't be read ({problem}). Fix or remove it.") from None
    advance(max(0, source.size - reported))


def _parsed(rows: Iterator[FileRow], options: ReadOptions) -> Generator[FileRow, None, None]:
    """Threads parse blocks of JSON Lines, while this one unpacks the next blocks and files."""
    parse = partial(_parse_block, options)
    if options.max_documents:  # reading ahead could download what is never used
        yield from map(parse, rows)
        return
    for in_threads, run in groupby(rows, _is_worth_threads):
        yield from (thread_map if in_threads else map)(parse, run)


def _is_worth_threads(item: FileRow) -> bool:
    return isinstance(item[2], JsonLines) and item[0].size >= _BYTES_WORTH_THREADS


def _parse_block(options: ReadOptions, item: FileRow) -> FileRow:
    source, line, row = item
    return (source, line, parsed_at_once(row, line, options)) if isinstance(row, JsonLines) else item
