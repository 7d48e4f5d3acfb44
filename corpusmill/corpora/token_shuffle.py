"""Shuffle single tokens into the order of `torch.randperm`, without torch and a block at a time.

`randperm` goes through the positions and swaps each with a random partner. Swaps within a block are done
in memory. A swap with another block becomes a request in that block's file, "put this token there", and
the token that it displaces comes back as a reply. A block answers requests in the order of their swaps.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

import numpy as np
import pyarrow as pa

from corpusmill.core.arrays import Ids, to_arrow, to_numpy
from corpusmill.core.progress import progress
from corpusmill.corpora.buckets import Buckets, bucket_bytes, gathered, temporary_buckets

# From this many positions on, torch draws 64 bits for each, and its partner is an earlier one.
MANY_TOKENS = (2**32 - 1) // 20

_REQUESTS = pa.schema([("place", pa.int32()), ("token", pa.int32()), ("reply_to", pa.int64())])
_REPLIES = pa.schema([("place", pa.int32()), ("token", pa.int32())])  # a place counts from its block's start
_BYTES_PER_SWAP = 8


@contextmanager
def token_shuffler(append: Callable[[Ids], object], seed: int) -> Iterator[Callable[[Ids], object]]:
    """Yield a function that takes ids. When the block ends, `append` gets them all, shuffled."""
    with (
        tempfile.TemporaryFile() as file,
        temporary_buckets(_REQUESTS) as requests,
        temporary_buckets(_REPLIES) as replies,
    ):
        yield lambda ids: file.write(np.ascontiguousarray(ids, np.int32).data)
        shuffle = _Shuffle(file, seed, requests, replies)
        with progress("shuffling tokens", total=2 * shuffle.count, unit="swap") as bar:
            for block in shuffle.blocks:
                bar.update(shuffle.swap(block))
            for block in shuffle.blocks:
                append(tokens := shuffle.finish(block))
                bar.update(len(tokens))


class _Shuffle:
    """Call `swap` on every block in order, and then `finish` on every block in order."""

    def __init__(self, file: BinaryIO, seed: int, requests: Buckets, replies: Buckets) -> None:
        self.count = file.tell() // 4
        self._size = bucket_bytes(_BYTES_PER_SWAP * self.count) // _BYTES_PER_SWAP
        self.blocks = range(-(-self.count // self._size))
        self._file, self._requests, self._replies = file, requests, replies
        self._twister = np.random.RandomState(seed % 2**32)  # torch's generator; NumPy never changes this one

    def swap(self, block: int) -> int:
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
        self._file.seek(4 * start)
        self._file.write(tokens.data)
        return len(tokens)

    def finish(self, block: int) -> Ids:
        tokens = self._read(block)
        for replies in self._replies.drain(block):
            tokens[to_numpy(replies["place"])] = to_numpy(replies["token"])
        self._answer(block, tokens)  # with `MANY_TOKENS` or more, later blocks have sent requests here
        return tokens

    def _draws(self, count: int) -> Ids:
        return self._twister.randint(2**32, size=count, dtype=np.uint32)

    def _read(self, block: int) -> Ids:
        self._file.seek(4 * block * self._size)
        return np.frombuffer(self._file.read(4 * self._size), np.int32).copy()

    def _answer(self, block: int, tokens: Ids) -> None:
        for requests in gathered(self._requests.drain(block), _BYTES_PER_SWAP * self._size):
            places, sent, reply_to = map(to_numpy, requests.columns)
            self._send(self._replies, reply_to, _exchange(tokens, places, sent))

    def _send(self, files: Buckets, positions: Ids, *columns: Ids) -> None:
        blocks = positions // self._size
        places = (positions - blocks * self._size).astype(np.int32)
        arrays = list(map(to_arrow, [places, *columns]))
        files.deal(pa.RecordBatch.from_arrays(arrays, _REQUESTS.names[: len(arrays)]), blocks)


def _order_after(partners: Ids) -> Ids:
    """What each place holds after place 0, 1, ... swaps with its partner, which is itself or later.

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
