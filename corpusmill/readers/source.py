"""Read a source's files into documents."""

import hashlib
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain, groupby, islice, repeat
from math import inf
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from corpusmill.chat.dataset_layouts import join_trees
from corpusmill.core.arrays import as_text_array, keep_freed_memory, permutation, to_arrow
from corpusmill.core.documents import COLUMN_PREFIX, WHOLE_FILE, Tally, column_names, shuffle_documents
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.parallel import cluster_address, ordered_map, thread_map
from corpusmill.core.snapshots import write_snapshot
from corpusmill.core.terminal import progress
from corpusmill.core.where import NOT_A_NUMBER, require_columns, where_failures
from corpusmill.readers.files import BLOCK_BYTES, ReadOptions, SourceFile, Unreadable
from corpusmill.readers.formats import file_rows, is_packed_json
from corpusmill.readers.formats.json import line_by_line, parsed_at_once
from corpusmill.readers.formats.text import prose_rows
from corpusmill.readers.html import UnusablePage, page_text
from corpusmill.readers.rows import (
    UNLISTED,
    Batch,
    BatchBuilder,
    BlockEnd,
    Event,
    FileEnd,
    JsonLines,
    Rows,
    Texts,
    place,
)
from corpusmill.readers.secrets import rows_with_secrets

# MERGED Warn of what a source left out, and of the files that could be read in another way.

_WARNINGS = {
    "secret": "left out, for a private key or an access token (`secrets: keep` keeps them)",
    "bad_row": "left out as bad rows",
    "pdf_without_text": "left out, as PDFs without text that can be read (they need OCR, as a scan does)",
    "pdf_with_unread_pages": "read only in part, as PDFs with pages without text (a scan needs OCR first)",
    "page_too_large": "left out, as pages past the limit of size",
    "page_too_deep": "left out, as pages past the limit of nesting",
    "undecodable_page": "left out, as responses that can't be unpacked",
    "skipped_binary": "skipped, as not text",
    "skipped_ignored": "skipped, as .gitignore lists them (`gitignore: false` reads them)",
    "skipped_dvcignored": "skipped, as DVC does not watch what .dvcignore lists, nor another DVC project",
    "raw_html": "read with their markup (`html: main_text` takes a page's text; `format: text` keeps all)",
    "raw_json": "read as prose, but look like JSON (set `format` to json or to text)",
    "raw_markup": "read as prose, but are XML, RTF, mail or the like (convert them, or set `format: text`)",
    "raw_table": "read as prose, but look like tables (set `format` to csv or to text)",
    "json_columns": "read as one document, but may be a table saved by columns (set `rows_field` to the "
    "list of texts, or name the file .jsonl if they are paragraphs)",
    "list_in_cell": "hold texts such as ['a', 'b'], which stay as typed (to join them as paragraphs, save "
    "the table as JSON Lines or parquet)",
    "end_markers": "hold end-of-text markers, such as <|endoftext|> (set `separator` to cut them there)",
    "quotation_marks": "have quotation marks that can be read in two ways (set `quoting`)",
    "iso_2022": "read as UTF-8, but hold the escapes of ISO-2022 (set `encoding`, as to iso-2022-jp)",
    "two_encodings": "valid in UTF-8 as well as in `encoding`, which wins only in a source of one file",
}
_NOT_A_NUMBER = "left out, as `where` found text that is no plain number (write 1200.5, not 1,200.5)"
_ROUTINE = ("blank", "empty_file", "past_max_documents", "joined_into_chat", "other_branch", *UNLISTED)


def warn_of_omissions(tally: Tally, doubts: Tally, setting: str) -> None:
    counts, listed = tally.dropped + tally.noted + doubts.noted, tally.listed | doubts.listed
    not_numbers = {kind: _NOT_A_NUMBER for kind in sorted(counts) if kind.endswith(NOT_A_NUMBER)}
    for kind, what in (_WARNINGS | not_numbers).items():
        if count := counts[kind]:
            warn(f"{setting}: {count} {what}: {'; '.join(listed[kind][:5])}{'; ...' * (count > 5)}")
    others = sorted(kind for kind in +tally.dropped if kind not in (*_WARNINGS, *_ROUTINE))
    if chats := [f"{tally.dropped[kind]} {kind}" for kind in others if not kind.startswith("where_")]:
        warn(f"{setting}: chats left out: {', '.join(chats)}. docs/reference/chat.md explains each reason.")


# MERGED What is done to a batch after reading, on any core or node: `where`, main text, the search for
# secrets.


def sifted(options: ReadOptions, batch: Batch) -> Batch:
    """Changes the batch in place, so that its pages are freed."""
    if not batch.tables:
        return batch
    [table] = batch.tables
    failures = where_failures(table, options.where) if options.where else []
    dropped = {row: reason for row, reason in enumerate(failures) if reason}
    only_in_where = set(column_names(table)) - batch.own_columns - set(options.columns or ())
    table = table.drop_columns([COLUMN_PREFIX + name for name in only_in_where])
    if batch.pages:
        texts = table["text"].to_pylist()
        for row in batch.pages.keys() - dropped:
            try:
                texts[row] = page_text(batch.pages[row], options)
            except UnusablePage as error:
                dropped[row] = str(error)
        table, batch.pages = table.set_column(0, "text", as_text_array(texts)), {}
    if options.drop_secrets:
        dropped = dict.fromkeys(rows_with_secrets(table), "secret") | dropped
    for row, reason in sorted(dropped.items()):
        batch.tally.drop(reason)
        if reason.endswith(NOT_A_NUMBER) or not (reason in UNLISTED or reason.startswith("where_")):
            batch.tally.name(reason, place(table["file"][row].as_py(), table["line"][row].as_py()))
    if batch.page_rows and (options.section_chars or options.separator):
        table = _cut_pages(table, [row for row in range(len(table)) if row not in dropped], batch, options)
    elif dropped:
        table = table.take(to_arrow(np.delete(np.arange(len(table)), list(dropped))))
    batch.tables = [table]
    return batch


def _cut_pages(table: pa.Table, rows: list[int], batch: Batch, options: ReadOptions) -> pa.Table:
    """These rows, with each page among them in sections. A section counts as a row read."""
    options = replace(options, drop_secrets=False)  # the pages were searched whole
    texts, origins = [], []
    for row in rows:
        sections = [table["text"][row].as_py()]
        if row in batch.page_rows:
            sections = [str(section) for _, section in prose_rows(sections.copy, options)]
            batch.tally.read += max(0, len(sections) - 1)
            batch.tally.drop("blank", not sections)
        texts += sections
        origins += [row] * len(sections)
    return table.take(to_arrow(np.array(origins, np.int64))).set_column(0, "text", as_text_array(texts))


# MERGED Unpack and parse compressed JSON Lines on a Ray cluster, whose workers open the files themselves.
#
# A worker stops at anything unusual: a file that it lacks, another format, a fault. The stage then reads the
# rest of that file, so every error comes from the stage, as it would without a cluster.

# A smaller file is read faster than it is sent. A larger one would flood the cluster's object store.
_SIZES = range(64 << 10, 1 << 30)
_HASHED_BYTES = 1 << 14

_Fingerprint = tuple[int, int, bytes]


def read_on_cluster(files: Sequence[SourceFile], options: ReadOptions) -> Generator[Rows, None, None]:
    """For each file, its first rows, which may be none. A `FileEnd` follows them if they are all."""
    # Workers read whole files, far ahead of where a budget may end.
    sent = [file for file in files if _suits(file)] if cluster_address() and not options.max_documents else []
    if len(sent) < 2:
        yield from repeat(iter(()), len(files))
        return
    from corpusmill.core.parallel import streamed_map

    jobs = ((file.path, file.name, _fingerprint(file.path)) for file in sent if file.path)
    has_warned = False
    with closing(streamed_map(cluster_address(), partial(_worker_rows, options), jobs)) as results:
        for file in files:
            rows = next(results) if _suits(file) else iter(())
            if next(rows, None) is False and not has_warned:
                has_warned = True
                warn(
                    f"{options.setting}: a Ray worker can't reach {file.name}, so this machine reads it, and "
                    "any others like it. To spread the reading, give the files the same path on every node."
                )
            yield rows


def _suits(file: SourceFile) -> bool:
    return file.path is not None and file.size in _SIZES and is_packed_json(file.name)


def _fingerprint(path: str) -> _Fingerprint | None:
    """Tells a file from another that a node has at its path. Most compressed files end with a checksum."""
    try:
        with Path(path).open("rb") as file:
            status, start = os.fstat(file.fileno()), file.read(_HASHED_BYTES)
            file.seek(max(0, status.st_size - _HASHED_BYTES))
            ends = hashlib.sha256(start + file.read(_HASHED_BYTES)).digest()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, ends


def _worker_rows(options: ReadOptions, job: tuple[str, str, _Fingerprint | None]) -> Iterator[object]:
    """First whether this node has the file, and then its rows."""
    path, name, fingerprint = job
    yield (has_file := fingerprint is not None and _fingerprint(path) == fingerprint)
    if not has_file:
        return
    with suppress(Unreadable, OSError), Path(path).open("rb") as file:
        for line, row in file_rows(file, name, options):
            if not isinstance(row, JsonLines | Event):
                return
            yield line, parsed_at_once(row, line, options) if isinstance(row, JsonLines) else row
        yield WHOLE_FILE, FileEnd()


# MERGED The rows of a source's files, one file after another. They are the same wherever they are parsed.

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


# MERGED From a source's files to its documents: order, bad rows, secrets and counts, alike for disk and Hub.

Item = TypeVar("Item")

_ROWS_TO_FIND_A_COLUMN = 100_000


def in_reading_order(files: Sequence[Item], options: ReadOptions) -> list[Item]:
    """Sorted files stay as they are, unless the source is shuffled."""
    if options.seed is None:
        return list(files)
    return [files[index] for index in permutation(len(files), options.seed, "files")]


def snapshot_files(
    files: Sequence[SourceFile],
    folder: Path,
    options: ReadOptions,
    about: dict[str, Any],
    tally: Tally,
    *,
    check: Callable[[], None] | None = None,
) -> dict[str, Any]:
    """Write the snapshot of these files, and return its manifest. `check` may still refuse it, at the end."""
    about = about | {"seed": options.seed, "shuffle_buffer": options.shuffle_buffer}
    setting, budget = options.setting, options.max_documents
    keep_freed_memory()
    with (
        progress(folder.name, total=sum(file.size for file in files), unit="B") as bar,
        # With a budget, the documents written tell the time left. Without one, the bytes read do.
        source_tables(files, options, tally, advance=None if budget else bar.update) as tables,
    ):
        return write_snapshot(
            folder,
            tables,
            tally=tally,
            about=about,
            setting=setting,
            max_documents=budget,
            check=check,
            quiet=not budget,
        )


@contextmanager
def source_tables(
    files: Sequence[SourceFile],
    options: ReadOptions,
    tally: Tally,
    *,
    processes: bool = True,
    advance: Callable[[int], None] | None = None,
) -> Iterator[Iterable[pa.Table]]:
    """The documents in their final order. Leaving the block stops the reading, and warns of omissions."""
    options, doubts = replace(options, lone_file=len(files) == 1), Tally()
    rows = rows_of_files(files, options, advance or (lambda _: None))
    batches = _sifted_batches(_batches(rows, options), options, processes)
    try:
        with closing(rows), closing(batches):
            tables = join_trees(_counted(batches, options, tally, doubts), tally)
            if options.seed is not None and options.shuffle_buffer:
                buffer, wanted = options.shuffle_buffer, options.max_documents
                tables = shuffle_documents(
                    tables, seed=options.seed, buffer=buffer, wanted=wanted, tally=tally
                )
            yield tables
    finally:
        warn_of_omissions(tally, doubts, options.setting)


def _batches(rows: Iterable[FileRow], options: ReadOptions) -> Generator[Batch, None, None]:
    """A fault travels in the last batch. Reading runs ahead, and the budget may end before the fault."""
    builder, wanted = BatchBuilder(options), (options.max_documents or inf) + (options.shuffle_buffer or 0)
    try:
        for source, line, row in rows:
            if isinstance(row, FileEnd):
                is_due = builder.documents >= max(1, wanted)  # the next file may not be needed
            else:
                builder.add(source.name, line, row)
                is_due = builder.size >= BLOCK_BYTES or (wanted != inf and isinstance(row, BlockEnd))
            if is_due:
                wanted -= builder.documents
                yield builder.finish()
    except Unreadable as fault:
        yield builder.finish(f"{place(source.name, fault.line)}: {fault}")
    except FileFault as fault:
        yield builder.finish(str(fault))
    else:
        yield builder.finish()


def _sifted_batches(
    batches: Generator[Batch, None, None], options: ReadOptions, processes: bool
) -> Generator[Batch, None, None]:
    """Plain text stays in this process. From the first page on, extraction is worth sending out."""
    sift, with_pages = partial(sifted, options), []

    def plain() -> Iterator[Batch]:
        for batch in batches:
            if batch.pages:
                with_pages.append(batch)
                return
            yield batch

    with closing(batches):
        yield from thread_map(sift, plain()) if options.drop_secrets else map(sift, plain())
        if with_pages:
            yield from ordered_map(sift, chain(with_pages, batches), holds_gil=processes)


def _counted(
    batches: Iterable[Batch], options: ReadOptions, tally: Tally, doubts: Tally
) -> Generator[pa.Table, None, None]:
    """A column that no row has had by the end, by the budget's end or after many rows is an error."""
    fields: set[str] = set()

    def require_named_columns() -> None:
        for key in ("columns", "where"):
            require_columns(getattr(options, key) or (), fields, f"{options.setting}.{key}")

    for batch in batches:
        tally.add(batch.tally)
        doubts.add(batch.doubts)
        fields |= batch.fields
        kept = tally.read - tally.dropped.total()
        if tally.read >= _ROWS_TO_FIND_A_COLUMN or kept >= (options.max_documents or inf):
            require_named_columns()
        yield from filter(len, batch.tables)
        if batch.fault:
            raise CorpusmillError(batch.fault)
    if tally.read > tally.dropped["empty_file"]:
        require_named_columns()
    blank = tally.dropped["blank"]
    if (
        options.text_field
        and 0 < blank == tally.read - tally.dropped["empty_file"] - tally.dropped["bad_row"]
    ):
        raise CorpusmillError(
            f"params.yaml: {options.setting} gave no documents: {options.text_field!r} is missing or blank "
            f"in every row ({blank} read). Check {options.setting}.text_field."
        )
