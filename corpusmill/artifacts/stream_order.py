"""Repeat and shuffle a stream through temporary files, so that memory does not grow with the stream."""

import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from corpusmill.artifacts.streams import PART_TOKENS, StreamPart, TokenStream
from corpusmill.core.arrays import Ids, Ragged, offsets_of, random_numbers, to_arrow, to_numpy
from corpusmill.core.errors import warn
from corpusmill.core.origins import ORIGINS
from corpusmill.core.terminal import progress

_DOCUMENTS = ORIGINS.append(pa.field("ids", pa.large_string()))  # as bytes, which Arrow copies fastest
_KEYED = _DOCUMENTS.append(pa.field("key", pa.uint64()))

# From this many positions on, torch draws 64 bits for each, and its partner is an earlier one.
MANY_TOKENS = (2**32 - 1) // 20
_REQUESTS = pa.schema([("place", pa.int32()), ("token", pa.int32()), ("reply_to", pa.int64())])
_REPLIES = pa.schema([("place", pa.int32()), ("token", pa.int32())])  # a place counts from its block's start
_BYTES_PER_SWAP = 8
_ID_BYTES = 4

_LEAST_BUCKET_BYTES = 8 << 20
_LEAST_WRITE_BYTES = 32 << 10  # to one bucket, on average


def repeat_sources(streams: Mapping[str, TokenStream], repeats: Mapping[str, int]) -> TokenStream:
    """Join the sources' streams in order, each as often as `repeats` says. Each is encoded only once."""
    parts = (part for name, stream in streams.items() for part in _repeated(stream, repeats[name], name))
    size = sum(stream.expected_bytes * repeats[name] for name, stream in streams.items())
    return TokenStream(parts, size, {"sources": {name: stream.counts for name, stream in streams.items()}})


def _repeated(stream: TokenStream, times: int, name: str) -> Iterator[StreamPart]:
    """Yield the parts, and then replay them from disk. Of the counts, only `tokens` includes the repeats."""
    tokens = 0
    with _Buckets(_DOCUMENTS) as saved:
        for part in stream.parts:
            tokens += len(part.documents.ids)
            if times > 1 and len(part.documents):
                saved.append(0, _as_rows(part))
            yield part
        stream.counts.update(repeats=times, tokens=times * tokens)
        with progress(f"repeating {name}", total=(times - 1) * stream.counts["kept"]) as bar:
            for _ in range(times - 1):
                for rows in saved.read(0):
                    yield _as_part(rows)
                    bar.update(len(rows))


def shuffle_documents(stream: TokenStream, eos_id: int, seed: int) -> TokenStream:
    """Shuffle whole documents. A base's unfinished last one stays last, so that it runs into no other."""
    return replace(stream, parts=_shuffled_parts(stream, eos_id, seed))


def _shuffled_parts(stream: TokenStream, eos_id: int, seed: int) -> Iterator[StreamPart]:
    """Sort the documents by random keys. Each bucket on disk gets a range of keys, and is sorted alone.

    The stream's expected size affects the memory, and never the order.
    """
    at_once = _bucket_bytes(stream.expected_bytes)
    bucket_count, count = stream.expected_bytes // at_once + 1, 0
    # A document without the end-of-text id goes last if it is the only one, so two keys are enough to know.
    unfinished_keys: list[int] = []

    def keyed() -> Iterator[pa.RecordBatch]:
        nonlocal count
        for part in stream.parts:
            if len(part.documents) == 0:
                continue
            keys = random_numbers(seed, "quality", len(part.documents), start=count)
            count += len(keys)
            is_unfinished = part.documents.ids[part.documents.offsets[1:] - 1] != eos_id
            unfinished_keys.extend(keys[is_unfinished][: 2 - len(unfinished_keys)])
            yield _as_rows(part).append_column("key", to_arrow(keys))

    with _Buckets(_KEYED) as buckets:
        for rows in _rebatched(keyed(), at_once):
            # The upper half of a key, as a fraction of 2**32, chooses its bucket.
            buckets.scatter(rows, (to_numpy(rows["key"]) >> 32).astype(np.int64) * bucket_count >> 32)
        last: list[StreamPart] = []
        with progress("shuffling documents", total=count) as bar:
            for bucket in range(bucket_count):
                if not (batches := list(buckets.drain(bucket))):
                    continue
                rows = pa.concat_batches(batches)
                keys = to_numpy(rows["key"])
                order = np.argsort(keys)  # no two are equal
                if len(unfinished_keys) == 1 and (is_last := keys[order] == unfinished_keys[0]).any():
                    last, order = [_as_part(rows.take(to_arrow(order[is_last])))], order[~is_last]
                yield _as_part(rows.take(to_arrow(order)))
                bar.update(len(rows))
        yield from last


def _as_rows(part: StreamPart) -> pa.RecordBatch:
    origins = (column.combine_chunks() for column in part.origins.columns)
    ids = part.documents.astype(np.int32).as_bytes()
    return pa.RecordBatch.from_arrays([*origins, ids], _DOCUMENTS.names)


def _as_part(rows: pa.RecordBatch) -> StreamPart:
    origins = pa.Table.from_batches([rows.select(ORIGINS.names)])
    return StreamPart(Ragged.from_bytes(rows["ids"], np.int32), origins)


def shuffle_tokens(stream: TokenStream, seed: int) -> TokenStream:
    """Shuffle single tokens into the order of `torch.randperm`. The origins keep the earlier order."""
    warn("quality.shuffle is `tokens`, which destroys the text. Use `documents` unless this is a control.")
    return replace(stream, reorder_tokens=partial(_shuffled_ids, seed=seed))


def token_permutation(count: int, seed: int) -> Ids:
    """Return the order of `shuffle_tokens`: position `i` holds the token that was at `order[i]`."""
    order = np.zeros(count, np.int64)
    # The shuffle moves 32 bits at a time, so the positions of a longer stream go through it in two halves.
    for shift in range(0, (count - 1).bit_length(), 32):
        starts = range(0, count, PART_TOKENS)
        bits = (np.arange(start, min(start + PART_TOKENS, count)) >> shift for start in starts)
        done = 0
        for block in _shuffled_ids(bits, seed):
            order[done : done + len(block)] |= block.view(np.uint32).astype(np.int64) << shift
            done += len(block)
    return order


def _shuffled_ids(parts: Iterable[Ids], seed: int) -> Iterator[Ids]:
    with tempfile.TemporaryFile() as file, _Buckets(_REQUESTS) as requests, _Buckets(_REPLIES) as replies:
        for ids in parts:
            file.write(np.ascontiguousarray(ids, np.int32).data)
        shuffle = _TokenShuffle(file, seed, requests, replies)
        with progress("shuffling tokens", total=2 * shuffle.count, unit="swap") as bar:
            for block in shuffle.blocks:
                bar.update(shuffle.swap(block))
            for block in shuffle.blocks:
                yield (tokens := shuffle.finish(block))
                bar.update(len(tokens))


class _TokenShuffle:
    """The swaps of `torch.randperm`, done without torch on a file of ids, a block at a time.

    `randperm` goes through the positions and swaps each with a random partner. Swaps within a block are done
    in memory. A swap with another block becomes a request in that block's file, "put this token there", and
    the token that it displaces comes back as a reply. A block answers requests in the order of their swaps.

    Call `swap` on every block in order, and then `finish` on every block in order.
    """

    def __init__(self, file: BinaryIO, seed: int, requests: "_Buckets", replies: "_Buckets") -> None:
        self.count = file.tell() // _ID_BYTES
        self._size = _bucket_bytes(_BYTES_PER_SWAP * self.count) // _BYTES_PER_SWAP
        self.blocks = range(-(-self.count // self._size))
        self._file, self._requests, self._replies = file, requests, replies
        self._generator = np.random.RandomState(seed % 2**32)  # MT19937, as in torch. NumPy never changes it

    def swap(self, block: int) -> int:
        """Make a block's own swaps, send its requests, and return its length."""
        tokens, start = self._read(block), block * self._size
        places: Ids = np.arange(len(tokens))
        if self.count < MANY_TOKENS:
            # Partners are later, so the block has had all its requests, and they precede its own swaps.
            self._answer(block, tokens)
            partners = places + self._draws(len(tokens)) % (self.count - start - places)
            is_far = partners >= len(tokens)
            tokens = tokens[_order_after(np.where(is_far, places, partners))]
            sent, ends_at = tokens[is_far], places
        else:
            draws = self._draws(2 * len(tokens)).astype(">u4").view(">u8")
            partners = (draws % (start + places + 1).astype(np.uint64)).astype(np.int64) - start
            is_far, last = partners < 0, len(tokens) - 1
            # Swaps in reverse order undo each other, and seen from the block's end the partners are later.
            ends_at = last - _order_after(last - np.where(is_far, places, partners)[::-1])[::-1]
            sent = tokens[is_far]  # a reply will take its place, wherever later swaps move that
            tokens[ends_at] = tokens.copy()
        self._send(self._requests, start + partners[is_far], sent, start + ends_at[is_far])
        self._file.seek(_ID_BYTES * start)
        self._file.write(tokens.data)
        return len(tokens)

    def finish(self, block: int) -> Ids:
        """Apply the replies and requests that a block still has, and return its final ids."""
        tokens = self._read(block)
        for replies in self._replies.drain(block):
            tokens[to_numpy(replies["place"])] = to_numpy(replies["token"])
        self._answer(block, tokens)  # with `MANY_TOKENS` or more, later blocks have sent requests here
        return tokens

    def _draws(self, count: int) -> Ids:
        return self._generator.randint(2**32, size=count, dtype=np.uint32)

    def _read(self, block: int) -> Ids:
        self._file.seek(_ID_BYTES * block * self._size)
        return np.frombuffer(self._file.read(_ID_BYTES * self._size), np.int32).copy()

    def _answer(self, block: int, tokens: Ids) -> None:
        for requests in _rebatched(self._requests.drain(block), _BYTES_PER_SWAP * self._size):
            places, sent, reply_to = map(to_numpy, requests.columns)
            self._send(self._replies, reply_to, _exchange(tokens, places, sent))

    def _send(self, files: "_Buckets", positions: Ids, *columns: Ids) -> None:
        blocks = positions // self._size
        places = (positions - blocks * self._size).astype(np.int32)
        arrays = list(map(to_arrow, [places, *columns]))
        files.scatter(pa.RecordBatch.from_arrays(arrays, _REQUESTS.names[: len(arrays)]), blocks)


def _order_after(partners: Ids) -> Ids:
    """Return what each place holds after place 0, 1, ... swaps with its partner, itself or a later one.

    [2, 2, 2] -> [2, 0, 1]
    """
    places = np.arange(len(partners))
    moving = np.flatnonzero(partners != places)
    # At its turn, a place holds what the last one that chose it held at its own turn.
    held = places.copy()
    held[partners[moving]] = moving
    while not np.array_equal(further := held[held], held):
        held = further
    held[moving] = _exchange(places, partners[moving], held[moving])
    return held


def _exchange(values: Ids, places: Ids, new: Ids) -> Ids:
    """Put each new value in its place, one after another, and return the value that each displaced."""
    keys = np.sort(places.astype(np.int64) << 32 | np.arange(len(places)))  # faster than a stable argsort
    order, places = keys & 0xFFFFFFFF, keys >> 32
    new, old = new[order], values[places]
    again = np.flatnonzero(places[1:] == places[:-1])
    old[again + 1] = new[again]
    values[places] = new  # where a place is repeated, NumPy keeps the last
    displaced: Ids = np.empty_like(old)
    displaced[order] = old
    return displaced


def _bucket_bytes(total_bytes: int) -> int:
    """Choose how much to hold at a time. It grows with the total, or the writes would become tiny."""
    return max(_LEAST_BUCKET_BYTES, math.isqrt(total_bytes * _LEAST_WRITE_BYTES))


class _Buckets:
    """Numbered temporary files of rows. They are read and not mapped, since mapped pages count as memory."""

    def __init__(self, schema: pa.Schema) -> None:
        self._temporary = tempfile.TemporaryDirectory()  # In a stage, it lies in the scratch folder.
        self._folder, self._schema = Path(self._temporary.name), schema

    def __enter__(self) -> "_Buckets":
        return self

    def __exit__(self, *_: object) -> None:
        self._temporary.cleanup()

    def append(self, bucket: int, rows: pa.RecordBatch) -> None:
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
            with pa.OSFile(os.fsencode(path)) as file:
                for message in pa.ipc.MessageReader.open_stream(file):
                    yield pa.ipc.read_record_batch(message, self._schema)

    def drain(self, bucket: int) -> Iterator[pa.RecordBatch]:
        """Yield a bucket's rows, and then free its space on the disk."""
        yield from self.read(bucket)
        (self._folder / str(bucket)).unlink(missing_ok=True)


def _rebatched(batches: Iterator[pa.RecordBatch], size: int) -> Iterator[pa.RecordBatch]:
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
