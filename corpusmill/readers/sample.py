"""Snapshot a sample of a source's files, of which only a bounded part is read."""

import io
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from corpusmill.core.arrays import earlier_copies, text_hashes, to_arrow
from corpusmill.core.documents import Tally, join_documents
from corpusmill.core.outlines import text_lengths
from corpusmill.core.snapshots import write_snapshot
from corpusmill.readers.files import BLOCK_BYTES, SourceFile, is_compressed
from corpusmill.readers.formats.parquet import RowGroupBytes
from corpusmill.readers.gathering import documents_needed
from corpusmill.readers.rows import BadRow, BlockEnd, Parsed, TextBlock
from corpusmill.readers.source import Chosen, read_documents

_PACKED_STEP = 16 << 10  # A decompressor gets this much at a time, so that the position tells what it used.
_COPIES_TOGETHER = 4
_SCATTER = np.uint64(0x9E3779B97F4A7C15)


def snapshot_sample(
    read_bytes: int, sample_bytes: int, chosen: Chosen, folder: Path, keep_rejected: bool
) -> dict[str, Any]:
    """Stand in for `snapshot_files`: read about `read_bytes` of the files, and keep `sample_bytes` of text.

    The manifest's `read_part` has the counts of all that was read, and its `share` of the files' bytes.
    The share is None if `max_documents` ended the reading.
    """
    files, settings, tally = chosen.files, chosen.settings, chosen.tally
    heads = list(_heads(files, read_bytes, in_order=bool(settings.max_documents)))
    cut = [
        replace(each.file, open=each.open, is_enough=each.is_enough, path="", version="") for each in heads
    ]
    needed, tables, start = documents_needed(settings), list[pa.Table](), time.process_time()
    unshuffled = settings.model_copy(update={"shuffle": None})
    with read_documents(replace(chosen, files=cut, settings=unshuffled), keep_rejected) as read:
        for table in read:
            tables.append(table.slice(0, int(min(needed, len(table)))))
            if (needed := needed - len(table)) <= 0:
                break
    share = sum(head.used for head in heads) / max(1, sum(file.size for file in files))
    part = {
        "documents": sum(map(len, tables)),
        "text_bytes": sum(int(text_lengths(table).sum()) for table in tables),
        "share": share if needed > 0 else None,
        "seconds": time.process_time() - start,
    }
    if tables:
        tables = [thinned(join_documents(tables), sample_bytes)]
        tally = Tally(read=len(tables[0]))
    return write_snapshot(folder, tables, tally=tally, about={"read_part": part}, setting=settings.key)


def thinned(table: pa.Table, text_bytes: float) -> pa.Table:
    """Draw documents until they reach `text_bytes`, and keep their order.

    The draw goes by the text's hash, so that exact copies stay together and a step still finds them. Many
    copies of one text are drawn in several lots, or they would be all of the sample or none of it.
    """
    hashes = text_hashes(table["text"])
    order = np.argsort(hashes + (earlier_copies(hashes) // _COPIES_TOGETHER).astype(np.uint64) * _SCATTER)
    count = np.searchsorted(np.cumsum(text_lengths(table)[order]), text_bytes - 0.5) + 1
    return table.take(to_arrow(np.sort(order[:count])))


def _heads(files: Sequence[SourceFile], budget: int, *, in_order: bool) -> Iterator["_Head"]:
    """Choose the first files, or else files that are evenly spread by bytes, since a source may be sorted."""
    total = sum(file.size for file in files)
    rate, due = (0.0, float(budget)) if in_order else (budget / max(total, 1), 0.0)
    for file in files:
        due += rate * file.size
        least = min(file.size, BLOCK_BYTES)
        if total <= budget or due >= least / 2:
            limit = file.size if total <= budget else min(file.size, max(least, int(due)))
            due -= limit
            yield _Head(file, limit)


class _Head(io.BufferedIOBase):
    """A file that is read up to about `limit`, and that knows how many of its bytes gave the rows."""

    def __init__(self, file: SourceFile, limit: int) -> None:
        self.file, self.used, self._limit = file, float(file.size), limit
        self._position = self._rows = self._parquet_rows = 0

    def open(self) -> BinaryIO:
        self._stream = self.file.open()
        if hasattr(self._stream, "expect"):  # Or a download would run far ahead.
            self._stream.expect([RowGroupBytes(0, [(0, self._limit)], 0)])
        start, is_cut = self._stream.read(16), self._limit < self.file.size
        self._is_packed = is_cut and is_compressed(start)
        if is_cut and start.startswith(b"PAR1"):
            try:
                self._parquet_rows = pq.read_metadata(self).num_rows
            except (OSError, pa.ArrowException):  # The reader will say what is wrong.
                self._parquet_rows = 0
        self._stream.seek(0)
        return cast(BinaryIO, self)

    def is_enough(self, row: object) -> bool:
        """Tell whether to stop before this row."""
        if self._limit >= self.file.size:
            return False
        if self._parquet_rows:  # Its position says little, since it is read by columns.
            if isinstance(row, TextBlock):
                self._rows += len(row.texts) + row.blank
            self._rows += isinstance(row, Parsed | BadRow)
            used, may_stop = self.file.size * self._rows / self._parquet_rows, isinstance(row, BlockEnd)
        else:  # A reader that takes more bytes has given the rows of those before.
            used, self._position = self._position, self.tell()
            may_stop = used < self._position
        if is_enough := may_stop and used >= self._limit:
            self.used = used
        return is_enough

    def __exit__(self, *_: object) -> None:
        self._stream.__exit__(None, None, None)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._stream.seek(offset, whence)

    def read(self, size: Any = -1) -> bytes:
        is_short = self._is_packed and self.tell() > _PACKED_STEP  # A header is read whole.
        return self._stream.read(min(size, _PACKED_STEP) if is_short else size)
