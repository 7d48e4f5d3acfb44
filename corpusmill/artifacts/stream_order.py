"""Read and write a stream's .pt file and its origins, some documents at a time."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa

from corpusmill.artifacts.streams import Stream, document_parts
from corpusmill.artifacts.token_files import Stored, pt_writer
from corpusmill.core.arrays import Ids, offsets_of, to_arrow, to_numpy
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import require
from corpusmill.core.origins import ORIGINS, open_origins, origins_writer
from corpusmill.core.spool import Buckets, bucket_bytes, rebatched, temporary_buckets
from corpusmill.core.terminal import progress
from corpusmill.tokens.tokenizer import Tokenizer, count_unknown, warn_of_unknown

# MERGED Shuffle single tokens into the order of `torch.randperm`, without torch and a block at a time.
#
# `randperm` goes through the positions and swaps each with a random partner. Swaps within a block are done
# in memory. A swap with another block becomes a request in that block's file, "put this token there", and
# the token that it displaces comes back as a reply. A block answers requests in the order of their swaps.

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


def token_permutation(count: int, seed: int) -> Ids:
    """The order of `shuffle: tokens`: position `i` holds the token that was at `order[i]`."""
    import torch

    return torch.randperm(count, generator=torch.Generator().manual_seed(seed)).numpy()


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
        for requests in rebatched(self._requests.drain(block), _BYTES_PER_SWAP * self._size):
            places, sent, reply_to = map(to_numpy, requests.columns)
            self._send(self._replies, reply_to, _exchange(tokens, places, sent))

    def _send(self, files: Buckets, positions: Ids, *columns: Ids) -> None:
        blocks = positions // self._size
        places = (positions - blocks * self._size).astype(np.int32)
        arrays = list(map(to_arrow, [places, *columns]))
        files.scatter(pa.RecordBatch.from_arrays(arrays, _REQUESTS.names[: len(arrays)]), blocks)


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


# Arrow's default for a row group, so that origins written in parts have the bytes of those written at once.
GROUP_ROWS = 1 << 20


def recorded_parts(tokens: "Stored | Ids", origins_path: Path) -> Iterator[Stream]:
    """The documents of a stream that we wrote, whose origins give their lengths."""
    start = 0
    with open_origins(require(origins_path)) as (file, _):
        lengths = file.iter_batches(columns=["tokens"], use_threads=False)
        if (recorded := sum(int(to_numpy(batch["tokens"]).sum()) for batch in lengths)) != len(tokens):
            raise CorpusmillError(
                f"{origins_path.as_posix()} describes {recorded:,} tokens, but its stream has "
                f"{len(tokens):,} tokens. Rebuild both with `dvc repro`, or, if the stream is your own, "
                "move it to another path and name that in quality.base."
            )
        for batch in file.iter_batches(use_threads=False):
            origins, first = pa.Table.from_batches([batch]).replace_schema_metadata(None), 0
            offsets = start + offsets_of(to_numpy(origins["tokens"]))
            for documents in document_parts(tokens, offsets):
                yield Stream(documents, origins.slice(first, len(documents)))
                first += len(documents)
            start = int(offsets[-1])


def write_parts(
    path: Path,
    origins_path: Path,
    parts: Iterable[Stream],
    tokenizer: Tokenizer,
    *,
    setting: str,
    about: dict[str, Any],
    token_seed: int | None = None,
) -> dict[str, int]:
    """Write the stream and its origins, and return their metrics. `setting` names the tokenizer.

    `token_seed` shuffles the single tokens. The origins then describe the stream before that.
    """
    documents = tokens = unknown = 0
    with ExitStack() as stack:
        append_origins = stack.enter_context(_grouped_origins(origins_path, about))
        append: Callable[[Ids], object] = stack.enter_context(pt_writer(path))
        if token_seed is not None:
            append = stack.enter_context(token_shuffler(append, token_seed))
        for part in parts:
            append(part.documents.ids)
            append_origins(part.origins)
            documents, tokens = documents + len(part.documents), tokens + len(part.documents.ids)
            unknown += count_unknown(tokenizer, part.documents.ids)
    warn_of_unknown(tokenizer, unknown, tokens, setting)
    return {"documents": documents, "tokens": tokens, "unknown_tokens": unknown}


@contextmanager
def _grouped_origins(path: Path, about: dict[str, Any]) -> Iterator[Callable[[pa.Table], None]]:
    """Origins wait on disk, where they keep no ids alive, and are written in full row groups at the end."""
    count = 0

    def append(origins: pa.Table) -> None:
        nonlocal count
        for rows in origins.to_batches():
            while len(rows):
                head = rows.slice(0, GROUP_ROWS - count % GROUP_ROWS)
                groups.append(count // GROUP_ROWS, head)
                count, rows = count + len(head), rows.slice(len(head))

    with temporary_buckets(ORIGINS) as groups, origins_writer(path, **about) as write:
        yield append
        for group in range(-(-count // GROUP_ROWS)):
            write(pa.Table.from_batches(groups.drain(group), ORIGINS))
