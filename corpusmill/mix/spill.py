"""A source's documents on disk, in buckets by their place in its deck, so that a mix needs little memory.

A mix deals from the top of the deck, so it reads one bucket after another.
"""

from collections import defaultdict
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa

from corpusmill.core.arrays import Ids, to_arrow, to_numpy
from corpusmill.core.documents import join_documents

ROW_BYTES = 100  # what a document takes beside its text

_ROW = "row"  # the column with each document's number in its source
_BUFFER_BYTES = 48 << 20  # written at once, so that a bucket gets few parts


class Spill:
    def __init__(self, folder: Path, documents: int) -> None:
        self._folder = folder
        self._bucket_of = np.zeros(documents, np.int32)
        self._waiting: dict[int, list[pa.Table]] = defaultdict(list)
        self._waiting_bytes = 0
        self._read = lru_cache(maxsize=2)(self._read_bucket)
        folder.mkdir(parents=True)

    def add(self, table: pa.Table, rows: Ids, buckets: Ids) -> None:
        """Store documents that are sorted by bucket. Call `flush` after the last."""
        self._bucket_of[rows] = buckets
        table = table.append_column(_ROW, to_arrow(rows))
        for start, end in _runs(buckets):
            self._waiting[int(buckets[start])].append(table.slice(start, end - start))
        self._waiting_bytes += table.nbytes
        if self._waiting_bytes >= _BUFFER_BYTES:
            self.flush()

    def flush(self) -> None:
        for bucket, parts in self._waiting.items():
            table = join_documents(parts).combine_chunks()
            with self._path(bucket).open("ab") as file, pa.ipc.new_stream(file, table.schema) as writer:
                writer.write_table(table)
        self._waiting.clear()
        self._waiting_bytes = 0

    def take(self, rows: Ids) -> tuple[list[pa.Table], Ids]:
        """These documents, and for each in turn its place in `rows`."""
        places = np.argsort(self._bucket_of[rows], kind="stable")
        rows, tables = rows[places], []
        buckets = self._bucket_of[rows]
        for start, end in _runs(buckets):
            table, stored, order = self._read(int(buckets[start]))
            tables.append(table.take(to_arrow(order[np.searchsorted(stored, rows[start:end])])))
        return tables, places

    def _read_bucket(self, bucket: int) -> tuple[pa.Table, Ids, Ids]:
        """Its documents, their numbers in rising order, and where the table has each of those."""
        parts = []
        with pa.OSFile(str(self._path(bucket))) as file:
            while file.tell() < file.size():
                parts.append(pa.ipc.open_stream(file).read_all())
        table = join_documents(parts).combine_chunks()
        rows = to_numpy(table[_ROW])
        order = np.argsort(rows)
        return table.drop_columns(_ROW), rows[order], order

    def _path(self, bucket: int) -> Path:
        return self._folder / f"{bucket}.arrows"


def _runs(ordered: Ids) -> "pairwise[tuple[int, int]]":
    """[4, 4, 7] -> (0, 2), (2, 3)"""
    return pairwise([*np.flatnonzero(np.diff(ordered, prepend=-1)).tolist(), len(ordered)])
