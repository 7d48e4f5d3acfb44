"""Read a source's files into documents, alike for files on disk, at a URL and on the Hub.

A document takes this way:

1. `local.py`, `remote.py` or `hub/fetch.py` lists the files.
2. `read_file` opens each one, or through `archives.py` each of its members. `files.py` unpacks and decodes
   it, and `formats/` parses it into rows.
3. `gather` sorts the rows by their type (`rows.py`) into batches (`batches.py`), for which `fields.py` finds
   each row's text or chat.
4. `_filter` applies `where`, extracts the main text of pages and drops secrets, on any core or node.
5. `_count` adds up what was dropped.
6. `join_trees` holds back Open Assistant's single messages, if there are any, and joins them into chats.
7. `shuffle.py` reorders the documents, if the source asks for it, and they are written as a snapshot.

Steps 2 and 3 are in `gathering.py`. Steps 2 to 4 are skipped for the batches that are remembered
(`groups.py`). A cluster's workers can take those for whole files (`cluster.py`), and the other steps then
work on outlines.
The steps are generators, so that a budget ends the reading, and with it any download.
"""

from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, count, takewhile
from math import inf
from pathlib import Path
from typing import Any

import pyarrow as pa

from corpusmill.chat.dataset_layouts import join_trees
from corpusmill.core.arrays import keep_freed_memory
from corpusmill.core.documents import Tally
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.memo import NO_MEMO, Entry
from corpusmill.core.outlines import outlined
from corpusmill.core.parallel import ordered_map, thread_map
from corpusmill.core.snapshots import within_budget, write_snapshot
from corpusmill.core.terminal import progress
from corpusmill.core.where import require_columns
from corpusmill.readers.batches import BatchBuilder, RowBatch, filter_batch
from corpusmill.readers.cluster import read_by_workers, suits_workers
from corpusmill.readers.fields import FILLED
from corpusmill.readers.files import SourceFile
from corpusmill.readers.formats import suffix_of
from corpusmill.readers.gathering import Advance, gather, ignore, parsed_rows, read_file
from corpusmill.readers.groups import Group, by_name, file_groups, memo_of
from corpusmill.readers.junk import may_be_stray
from corpusmill.readers.omissions import refuse_all_skipped, refuse_mixed_rows, warn_of_omissions
from corpusmill.readers.rows import FileRow, GroupEnd
from corpusmill.readers.shuffle import in_final_order
from corpusmill.settings.inputs import HubSource, ReadSettings, RemoteSource

_ROWS_TO_FIND_A_COLUMN = 100_000


@dataclass(frozen=True)
class Chosen:
    """The files that a source reads, in their order."""

    files: Sequence[SourceFile]
    settings: ReadSettings  # With what a dataset's card or layout adds to the user's.
    tally: Tally  # It starts with the files that were left out.
    about: dict[str, Any]  # What the manifest says of them.
    check: Callable[[], None] | None = None  # It may still refuse the snapshot, at the end.


SnapshotWriter = Callable[[Chosen, Path, bool], dict[str, Any]]  # `snapshot_files`, or a sampler in its place


def snapshot_files(chosen: Chosen, folder: Path, keep_rejected: bool) -> dict[str, Any]:
    """Write the snapshot of these files, and return its manifest."""
    shuffle, budget = chosen.settings.shuffle, chosen.settings.max_documents
    about = chosen.about | {"seed": shuffle and shuffle.seed, "shuffle_buffer": shuffle and shuffle.buffer}
    keep_freed_memory()
    with progress(folder.name, total=sum(file.size for file in chosen.files), unit="B") as bar:
        # With a budget, the documents written tell the time left. Without one, the bytes read do.
        advance = ignore if budget else bar.update
        with read_documents(chosen, keep_rejected, advance, is_stage=True) as tables:
            return write_snapshot(
                folder,
                tables,
                tally=chosen.tally,
                about=about,
                setting=chosen.settings.key,
                max_documents=budget,
                check=chosen.check,
                quiet=not budget,
            )


def tables_of(chosen: Chosen) -> Generator[pa.Table, None, None]:
    """Yield the documents that `snapshot_files` would write, and write nothing."""
    with read_documents(chosen, keep_rejected=False) as tables:
        yield from within_budget(tables, chosen.settings.max_documents, chosen.tally)


@contextmanager
def read_documents(
    chosen: Chosen, keep_rejected: bool, advance: Advance = ignore, *, is_stage: bool = False
) -> Iterator[Iterable[pa.Table]]:
    """Give the documents in their final order. Leaving the block stops the reading, and warns of omissions.

    `keep_rejected` keeps the answers that are marked as bad, which only a KTO set can use.
    Only a stage hands work to other processes, since each would import the caller's script again. If a
    cluster's workers read its files, it gets outlines in the place of the documents.
    """
    files, settings, tally = chosen.files, chosen.settings, chosen.tally
    outlines = is_stage and suits_workers(files, settings)
    reading = _Reading(settings, keep_rejected, Counter(suffix_of(file.name) for file in files))
    groups = list(file_groups(files, settings, joined=not outlines))
    try:
        with closing(reading.batches(groups, advance, processes=is_stage, by_workers=outlines)) as batches:
            tables = join_trees(_count(batches, settings, tally), tally)
            yield in_final_order(map(outlined, tables) if outlines else tables, len(files), settings, tally)
    finally:
        warn_of_omissions(tally, settings)


@dataclass(frozen=True)
class _Reading:
    """All that decides what a group of files gives, apart from the files."""

    settings: ReadSettings
    keep_rejected: bool
    suffixes: Counter[str]  # Those of all the source's files.

    def batches(
        self,
        groups: Sequence[Group],
        advance: Advance = ignore,
        *,
        processes: bool = False,
        by_workers: bool = False,
    ) -> Generator[RowBatch, None, None]:
        """Yield the filtered batches of one group after another, up to the first fault, and remember them."""
        settings, entries = self.settings, deque[Entry]()
        builder = BatchBuilder(settings, self.keep_rejected)
        results = (
            read_by_workers(groups, self.batches, settings.key) if by_workers else (None for _ in groups)
        )

        def unfiltered() -> Generator[RowBatch, None, None]:
            for group, found in zip(groups, results, strict=True):
                with closing(self._group(group, found, builder, advance)) as batches:
                    for batch, entry in batches:
                        entries.append(entry)
                        yield batch
                        if batch.fault:
                            return

        with closing(results), closing(_filter(unfiltered(), settings, processes)) as filtered:
            yield from (entries.popleft().save(batch) for batch in filtered)

    def _group(
        self, group: Group, found: list[RowBatch] | None, builder: BatchBuilder, advance: Advance
    ) -> Generator[tuple[RowBatch, Entry], None, None]:
        """Yield a group's batches, each with the place where it is to be remembered.

        Those that a worker has `found`, or that are remembered, are taken as they are. From one that is
        missing or has a fault, the group is read here, which gives the error that one machine would.
        """
        settings, files, memo = self.settings, group.files, NO_MEMO
        if group.is_remembered and not found:
            strays = [may_be_stray(file.name, suffix_of(file.name), self.suffixes) for file in files]
            memo = memo_of(files, settings, self.keep_rejected, self.suffixes.total() == 1, strays)
        done, bad_rows = 0, builder.bad_rows
        for known in found or takewhile(bool, (memo.entry(number).load() for number in count())):
            bad_rows += known.tally.dropped["bad_row"]
            if known.fault or bad_rows > settings.max_bad_rows:
                break
            done += 1
            yield known, Entry()
            if known.is_last:
                builder.bad_rows = bad_rows
                advance(sum(file.size for file in files))
                return

        ends = () if settings.max_documents else {each[-1].name for each in by_name(files)}

        def read(file: SourceFile) -> Iterator[FileRow]:
            nonlocal memo
            item = None
            for item in read_file(file, settings, self.suffixes, advance):
                if file.is_enough and file.is_enough(item[1]):
                    return
                if item[0] is not file:  # How an archive's members are read depends on all other files.
                    memo = NO_MEMO
                yield item
            if item is None:  # It may be an archive of which `include` has left nothing.
                memo = NO_MEMO
            if file.name in ends and file is not files[-1]:
                yield file, GroupEnd()

        with closing(parsed_rows((item for file in files for item in read(file)), settings)) as rows:
            for number, batch in enumerate(gather(rows, settings, builder)):
                if batch.fault:
                    yield batch, Entry()
                elif number >= done:
                    yield batch, memo.entry(number)


def _filter(
    batches: Generator[RowBatch, None, None], settings: ReadSettings, processes: bool
) -> Generator[RowBatch, None, None]:
    """Filter plain text in this process. From the first page of HTML on, the work is worth sending out."""
    apply, first_with_html = partial(filter_batch, settings), []

    def plain() -> Iterator[RowBatch]:
        for batch in batches:
            if batch.html:
                first_with_html.append(batch)
                return
            yield batch

    with closing(batches):
        # Threads read ahead, which under a budget would download what is never used.
        may_read_ahead = not (settings.max_documents and isinstance(settings, HubSource | RemoteSource))
        yield from (thread_map if settings.secrets == "drop" and may_read_ahead else map)(apply, plain())
        if first_with_html:
            yield from ordered_map(apply, chain(first_with_html, batches), holds_gil=processes)


def _count(batches: Iterable[RowBatch], settings: ReadSettings, tally: Tally) -> Iterator[pa.Table]:
    """Add each batch's counts to the source's, yield its documents, and raise its fault.

    A column that no row has had by the end, by the budget's end or after many rows is an error. So are rows
    of several splits, and many pages of HTML.
    """
    fields: set[str] = set()
    splits: set[str] = set()

    def check_rows() -> None:
        refuse_mixed_rows(tally, splits, settings)
        if settings.REQUIRES_COLUMNS:
            require_columns(settings.columns or (), fields, f"{settings.key}.columns")
        require_columns(settings.where or (), fields, f"{settings.key}.where")
        # A misspelt field of a list would leave part of every text out, such as a benchmark's answers.
        empty = [field for field in settings.text_fields if not tally.noted[FILLED + field]]
        if 0 < len(empty) < len(settings.text_fields):
            raise CorpusmillError(
                f"params.yaml: {settings.key}.text_field lists {empty[0]!r}, which is missing or blank in "
                f"every row ({tally.read} read). Correct it, or take it off the list."
            )

    for batch in batches:
        tally.add(batch.tally)
        splits |= batch.splits
        fields |= batch.fields
        kept = tally.read - tally.dropped.total()
        if tally.read >= _ROWS_TO_FIND_A_COLUMN or kept >= (settings.max_documents or inf):
            check_rows()
        if batch.table is not None and len(batch.table):
            yield batch.table
        if batch.fault:
            raise CorpusmillError(batch.fault)
    rows, blank = tally.read - tally.dropped["empty_file"], tally.dropped["blank"]
    if rows:
        check_rows()
    refuse_all_skipped(tally, settings)
    if settings.text_field and 0 < blank == rows - tally.dropped["bad_row"]:
        raise CorpusmillError(
            f"params.yaml: {settings.key} gave no documents: {settings.text_field!r} is missing or blank "
            f"in every row ({blank} read). Check {settings.key}.text_field."
        )
