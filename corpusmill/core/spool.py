"""Spool rows to temporary files, for work on more data than fits in memory."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa

from corpusmill.core.arrays import Ids, offsets_of, to_arrow

LEAST_BUCKET_BYTES = 8 << 20
_LEAST_WRITE_BYTES = 32 << 10  # to one bucket, on average


def bucket_bytes(total_bytes: int) -> int:
    """Choose how much to hold at a time. It grows with the total, or the writes would become tiny."""
    return max(LEAST_BUCKET_BYTES, math.isqrt(total_bytes * _LEAST_WRITE_BYTES))


class Buckets:
    """Numbered files of rows. They are read and not mapped, since mapped pages count as memory."""

    def __init__(self, folder: Path, schema: pa.Schema) -> None:
        self._folder, self._schema = folder, schema

    def append(self, bucket: int, rows: pa.RecordBatch) -> None:
        """Append rows to one bucket."""
        with (self._folder / str(bucket)).open("ab") as file:
            file.write(rows.serialize())

    def scatter(self, rows: pa.RecordBatch, buckets: Ids) -> None:
        """Append row `i` to `buckets[i]`, keeping the rows' order."""
        counts = np.bincount(buckets)
        # NumPy sorts integers of up to 16 bits in linear time.
        order = np.argsort(buckets.astype(np.min_scalar_type(len(counts))), kind="stable")
        rows, starts = rows.take(to_arrow(order)), offsets_of(counts)
        for bucket in np.flatnonzero(counts).tolist():
            self.append(bucket, rows.slice(starts[bucket], counts[bucket]))

    def read(self, bucket: int) -> Iterator[pa.RecordBatch]:
        """Yield a bucket's rows in the order in which they were appended."""
        if (path := self._folder / str(bucket)).exists():
            with pa.OSFile(str(path)) as file:
                for message in pa.ipc.MessageReader.open_stream(file):
                    yield pa.ipc.read_record_batch(message, self._schema)

    def drain(self, bucket: int) -> Iterator[pa.RecordBatch]:
        """Yield a bucket's rows, and then free its space on the disk."""
        yield from self.read(bucket)
        (self._folder / str(bucket)).unlink(missing_ok=True)


@contextmanager
def temporary_buckets(schema: pa.Schema) -> Iterator[Buckets]:
    """Yield empty buckets in a temporary folder, which in a stage lies in its scratch folder."""
    with tempfile.TemporaryDirectory() as folder:
        yield Buckets(Path(folder), schema)


def rebatched(batches: Iterator[pa.RecordBatch], size: int) -> Iterator[pa.RecordBatch]:
    """Join batches of rows until each has at least `size` bytes, but for the last."""
    held: list[pa.RecordBatch] = []
    held_bytes = 0
    for batch in batches:
        held.append(batch)
        if (held_bytes := held_bytes + batch.nbytes) >= size:
            batch, held, held_bytes = pa.concat_batches(held), [], 0
            yield batch
    if held:
        yield pa.concat_batches(held)
