"""From a source's files to its documents: order, bad rows, secrets and counts, alike for disk and Hub."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain
from math import inf
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa

from corpusmill.core.arrays import keep_freed_memory
from corpusmill.core.counts import Tally
from corpusmill.core.documents import shuffle_documents
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.order import permutation
from corpusmill.core.parallel import ordered_map, thread_map
from corpusmill.core.progress import progress
from corpusmill.core.snapshots import write_snapshot
from corpusmill.core.where import require_columns
from corpusmill.sources.file_sequence import FileFault, FileRow, rows_of_files
from corpusmill.sources.omissions import warn_of_omissions
from corpusmill.sources.options import BLOCK_BYTES, ReadOptions, SourceFile, Unreadable
from corpusmill.sources.rows import Batch, BatchBuilder, BlockEnd, FileEnd, place
from corpusmill.sources.sifting import sifted
from corpusmill.sources.trees import join_trees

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
