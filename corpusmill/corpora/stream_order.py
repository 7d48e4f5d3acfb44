"""Repeat and shuffle a stream's documents through files, so that memory does not grow with the stream."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from corpusmill.core.arrays import Ragged, text_buffers, texts_from, to_arrow, to_numpy
from corpusmill.core.counts import Tally
from corpusmill.core.order import random_numbers
from corpusmill.core.origins import ORIGINS
from corpusmill.core.progress import progress
from corpusmill.core.snapshots import Snapshot
from corpusmill.corpora.buckets import bucket_bytes, gathered, temporary_buckets
from corpusmill.corpora.streams import Stream, repeated_metrics

_DOCUMENTS = ORIGINS.append(pa.field("ids", pa.large_string()))  # as bytes, which Arrow copies fastest
_KEYED = _DOCUMENTS.append(pa.field("key", pa.uint64()))
_ORIGIN_BYTES = 100  # about what a document takes beside its ids


def repeated_sources(
    sources: Sequence[Snapshot],
    repeats: Mapping[str, int],
    encode: Callable[[Snapshot, Tally], Iterable[Stream]],
    metrics: dict[str, Any],
) -> Iterator[Stream]:
    """Each source as often as `repeats` says, encoded once. Its counts join `metrics` once it is read."""
    for source in sources:
        tally, tokens, times = Tally(), 0, repeats[source.name]
        with temporary_buckets(_DOCUMENTS) as saved:
            for part in encode(source, tally):
                tokens += len(part.documents.ids)
                if times > 1 and len(part.documents):
                    saved.append(0, _as_rows(part))
                yield part
            metrics[source.name] = repeated_metrics(tally, tokens, times)
            with progress(f"repeating {source.name}", total=(times - 1) * tally.kept) as bar:
                for rows in (rows for _ in range(times - 1) for rows in saved.read(0)):
                    yield _as_stream(rows)
                    bar.update(len(rows))


def expected_bytes(sources: Sequence[Snapshot], repeats: Mapping[str, int]) -> int:
    """The sources' rough size once encoded. An id takes four bytes, and stands for about four of text."""
    sizes = {s.name: s.manifest["text_bytes"] + _ORIGIN_BYTES * len(s) for s in sources}
    return sum(size * repeats[name] for name, size in sizes.items())


def shuffled_documents(parts: Iterable[Stream], eos_id: int, seed: int, *, size: int) -> Iterator[Stream]:
    """The order of `shuffle_stream`, for about `size` bytes of documents. Only memory depends on `size`.

    That order sorts the documents by random keys. So each bucket gets a range of keys, and is sorted alone.
    """
    at_once = bucket_bytes(size)
    bucket_count, count = size // at_once + 1, 0
    # A document without the end-of-text id goes last if it is the only one, so two keys are enough to know.
    unfinished_keys: list[int] = []

    def keyed() -> Iterator[pa.RecordBatch]:
        nonlocal count
        for part in (part for part in parts if len(part.documents)):
            keys = random_numbers(seed, "quality", len(part.documents), start=count)
            count += len(keys)
            unfinished_keys.extend(keys[~part.is_finished(eos_id)][: 2 - len(unfinished_keys)])
            yield _as_rows(part).append_column("key", to_arrow(keys))

    with temporary_buckets(_KEYED) as buckets:
        for rows in gathered(keyed(), at_once):
            buckets.deal(rows, (to_numpy(rows["key"]) >> 32).astype(np.int64) * bucket_count >> 32)
        last: list[Stream] = []
        with progress("shuffling documents", total=count) as bar:
            for bucket in range(bucket_count):
                if not (batches := list(buckets.drain(bucket))):
                    continue
                rows = pa.concat_batches(batches)
                keys = to_numpy(rows["key"])
                order = np.argsort(keys)  # no two are equal
                if len(unfinished_keys) == 1 and (is_last := keys[order] == unfinished_keys[0]).any():
                    last, order = [_as_stream(rows.take(to_arrow(order[is_last])))], order[~is_last]
                yield _as_stream(rows.take(to_arrow(order)))
                bar.update(len(rows))
        yield from last


def _as_rows(part: Stream) -> pa.RecordBatch:
    ids = texts_from(
        np.ascontiguousarray(part.documents.ids, np.int32).view(np.uint8), 4 * part.documents.offsets
    )
    return pa.RecordBatch.from_arrays(
        [*(column.combine_chunks() for column in part.origins.columns), ids], _DOCUMENTS.names
    )


def _as_stream(rows: pa.RecordBatch) -> Stream:
    data, offsets = text_buffers(rows["ids"])
    return Stream(
        Ragged(data.view(np.int32), offsets // 4), pa.Table.from_batches([rows.select(ORIGINS.names)])
    )
