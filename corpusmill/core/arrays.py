"""Hold texts and token rows as flat buffers, so that no Python loop touches a character.

Seeded order is here too. It comes from our own arithmetic (SplitMix64), so that no library upgrade changes a
corpus.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain, pairwise
from typing import Any, TypeAlias, cast

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, DTypeLike, NDArray

Ids: TypeAlias = NDArray[np.integer[Any]]
Flags: TypeAlias = NDArray[np.bool_]
Floats: TypeAlias = NDArray[np.float64]
Texts: TypeAlias = "pa.Array | pa.ChunkedArray | Sequence[str]"

ROW_BYTES = 64  # what a text weighs beside its own bytes, which bounds the rows of a batch


def offsets_of(lengths: ArrayLike) -> NDArray[np.int64]:
    """Turn lengths into offsets: [2, 3] -> [0, 2, 5]"""
    return np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]).astype(np.int64)


def ranks_within(counts: Ids) -> Ids:
    """Number the items of each row from 0: [2, 3] -> [0, 1, 0, 1, 2]"""
    offsets = offsets_of(counts)
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], counts)


def row_sums(values: NDArray[Any], offsets: Ids) -> NDArray[Any]:
    """Sum each row of a flat array, integers exactly: [1, 2, 4], [0, 2, 2, 3] -> [3, 0, 4]"""
    sums = np.zeros(len(offsets) - 1, np.float64 if values.dtype.kind == "f" else np.int64)
    filled = np.flatnonzero(offsets[1:] > offsets[:-1])
    sums[filled] = np.add.reduceat(values, offsets[filled], dtype=sums.dtype)
    return sums


def earlier_copies(values: Ids) -> Ids:
    """Count how often each value has occurred before: [7, 9, 7, 7] -> [0, 0, 1, 2]"""
    order, copies = np.argsort(values, kind="stable"), np.empty(len(values), np.int64)
    ordered = values[order]
    firsts = np.flatnonzero(ordered[1:] != ordered[:-1]) + 1
    copies[order] = ranks_within(np.diff(firsts, prepend=0, append=len(values)))
    return copies


def as_text_array(texts: Texts) -> pa.Array:
    """Return the texts as one contiguous `large_string` array."""
    if isinstance(texts, pa.ChunkedArray):
        texts = texts.cast(pa.large_string())
        return texts.chunk(0) if texts.num_chunks == 1 else texts.combine_chunks()
    if isinstance(texts, pa.Array):
        return texts.cast(pa.large_string())
    encoded = [text.encode() for text in texts]
    return texts_from(np.frombuffer(b"".join(encoded), np.uint8), offsets_of([len(b) for b in encoded]))


def text_buffers(texts: Texts) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Return the UTF-8 bytes of all texts, not copied, and the offsets (from 0) at which each starts."""
    array = as_text_array(texts)
    if len(array) == 0:
        return np.zeros(0, np.uint8), np.zeros(1, np.int64)
    _, offset_buffer, data = array.buffers()
    offsets = np.frombuffer(offset_buffer, np.int64, len(array) + 1, array.offset * 8)
    return np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]], offsets - offsets[0]


def texts_from(data: NDArray[np.uint8], offsets: NDArray[np.int64]) -> pa.Array:
    """Make texts of bytes and offsets, as `text_buffers` gives them. The bytes are not checked."""
    buffers = [None, pa.py_buffer(np.ascontiguousarray(offsets)), pa.py_buffer(np.ascontiguousarray(data))]
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)


def batches(texts: pa.Array, size: int) -> list[pa.Array]:
    """Cut the texts into batches of about `size` bytes, in order and not copied."""
    starts = text_buffers(texts)[1][:-1] + ROW_BYTES * np.arange(len(texts))
    firsts = np.flatnonzero(np.diff(starts // size, prepend=-1)).tolist()
    return [texts.slice(first, stop - first) for first, stop in pairwise([*firsts, len(texts)])]


def to_arrow(numbers: ArrayLike) -> pa.Array:
    """Wrap numbers as an Arrow array. `pa.array` would import pandas, which costs each stage 0.3 s."""
    flat = np.ascontiguousarray(numbers)
    return pa.Array.from_buffers(pa.from_numpy_dtype(flat.dtype), len(flat), [None, pa.py_buffer(flat)])


def to_numpy(numbers: "pa.Array | pa.ChunkedArray") -> Ids:
    """View Arrow's numbers, without nulls, as a NumPy array."""
    flat = numbers.combine_chunks() if isinstance(numbers, pa.ChunkedArray) else numbers
    return cast(Ids, np.from_dlpack(flat) if len(flat) else np.zeros(0, str(flat.type)))


def to_flags(booleans: "pa.Array | pa.ChunkedArray") -> Flags:
    """Convert Arrow's booleans, without nulls, to NumPy's."""
    return to_numpy(booleans.cast(pa.uint8())).astype(bool)


def to_booleans(flags: ArrayLike) -> pa.Array:
    """Convert NumPy's booleans to Arrow's."""
    return to_arrow(np.asarray(flags, np.uint8)).cast(pa.bool_())


def slices(data: NDArray[np.uint8], starts: Ids, ends: Ids) -> pa.Array:
    """Copy `data[start:end]` for each pair, as texts. The ranges must be in order and must not overlap."""
    bounds = np.zeros(2 * len(starts) + 1, np.int64)
    bounds[1::2], bounds[2::2] = starts, ends
    return texts_from(data, bounds).take(to_arrow(np.arange(1, len(bounds), 2)))


def code_points(data: NDArray[np.uint8], starts: NDArray[np.intp]) -> NDArray[np.int32]:
    """Decode the UTF-8 sequences of two to four bytes that begin at `starts`."""
    first = data[starts].astype(np.int32)
    length = 2 + (first >= 0xE0).astype(np.int32) + (first >= 0xF0)
    code = first & (0x7F >> length)
    for step in (1, 2, 3):
        code = code << 6 | data.take(starts + step, mode="clip") & 0x3F
    return code >> 6 * (4 - length)


def doubling_counts(lengths: Ids, entries: int = 0) -> NDArray[np.intp]:
    """Count the lengths by powers of two: entry k has those from 2^k to 2^(k+1) - 1."""
    return np.bincount(np.frexp(np.maximum(lengths, 1))[1] - 1, minlength=entries)


def digests(values: NDArray[Any], offsets: NDArray[np.int64]) -> list[bytes]:
    """Hash each row of a flat array to 128 bits, which can stand in for the row in a set."""
    import xxhash  # the loaders use this file with NumPy and Arrow alone

    flat = np.ascontiguousarray(values).data
    return [xxhash.xxh3_128_digest(flat[start:end]) for start, end in pairwise(offsets.tolist())]


def row_hashes(values: NDArray[Any], offsets: NDArray[np.int64]) -> NDArray[np.uint64]:
    """Hash each row of a flat array to 64 bits: the first half of its digest."""
    return np.frombuffer(b"".join(digests(values, offsets)), "<u8")[::2].copy()


def text_hashes(texts: Texts) -> NDArray[np.uint64]:
    return row_hashes(*text_buffers(texts))


@dataclass(frozen=True)
class Ragged:
    """Rows of different lengths: row `i` is `ids[offsets[i]:offsets[i + 1]]`, and `offsets[0]` is 0."""

    ids: Ids
    offsets: NDArray[np.int64]

    @classmethod
    def from_lists(cls, rows: Sequence[Sequence[int]]) -> "Ragged":
        """Make rows of 32-bit ids from lists."""
        offsets = offsets_of([len(row) for row in rows])
        return cls(np.fromiter(chain.from_iterable(rows), np.int32, offsets[-1]), offsets)

    @classmethod
    def concatenate(cls, parts: Sequence["Ragged"]) -> "Ragged":
        if not parts:
            return cls.from_lists([])
        lengths = np.concatenate([part.lengths for part in parts])
        return cls(np.concatenate([part.ids for part in parts]), offsets_of(lengths))

    @classmethod
    def collect(cls, parts: Iterator["Ragged"]) -> "Ragged":
        """Join parts like `concatenate`, but hold one at a time, and don't copy a lone one."""
        first = next(parts, cls.from_lists([]))
        ids, lengths = bytearray(), [first.lengths]
        for part in parts:
            if len(lengths) == 1:
                ids += first.ids.data
            ids += part.ids.data
            lengths.append(part.lengths)
        if len(lengths) == 1:
            return first
        return cls(np.frombuffer(ids, first.ids.dtype), offsets_of(np.concatenate(lengths)))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    def to_lists(self) -> list[list[int]]:
        return [self.ids[start:end].tolist() for start, end in pairwise(self.offsets.tolist())]

    def rows(self, start: int, stop: int) -> "Ragged":
        """Return the rows from `start` to `stop`, not copied."""
        offsets = self.offsets[start : stop + 1]
        return Ragged(self.ids[offsets[0] : offsets[-1]], offsets - offsets[0])

    def take(self, rows: ArrayLike) -> "Ragged":
        """Copy these rows, in this order."""
        return Ragged.from_bytes(self.as_bytes().take(to_arrow(np.asarray(rows, np.int64))), self.ids.dtype)

    def with_rows(self, rows: Ids, others: "Ragged") -> "Ragged":
        """Return a copy in which `others` take the place of `rows`."""
        order = np.arange(len(self))
        order[rows] = len(self) + np.arange(len(others))
        return Ragged.concatenate([self, others]).take(order)

    def joined(self, firsts: Ids) -> "Ragged":
        """Join the rows from `firsts[i]` to `firsts[i + 1]` into row `i`. Nothing is copied."""
        return Ragged(self.ids, self.offsets[firsts])

    def astype(self, dtype: DTypeLike) -> "Ragged":
        return Ragged(self.ids.astype(dtype, copy=False), self.offsets)

    def delimited(self, token: int, *, before: bool = False, where: ArrayLike = True) -> "Ragged":
        """Put `token` after each row, or before it. `where` may be false for rows that get none."""
        import pyarrow.compute as pc

        offsets = offsets_of(np.broadcast_to(where, len(self)))
        delimiter = Ragged(np.full(offsets[-1], token, self.ids.dtype), offsets).as_bytes()
        nothing = as_text_array([""])[0]
        parts = (delimiter, self.as_bytes()) if before else (self.as_bytes(), delimiter)
        return Ragged.from_bytes(pc.binary_join_element_wise(*parts, nothing), self.ids.dtype)

    def as_bytes(self) -> pa.Array:
        """View the rows as texts, which Arrow copies several times faster than NumPy's indexing does."""
        return texts_from(np.ascontiguousarray(self.ids).view(np.uint8), self.offsets * self.ids.itemsize)

    @classmethod
    def from_bytes(cls, rows: pa.Array, dtype: DTypeLike) -> "Ragged":
        data, offsets = text_buffers(rows)
        return cls(data.view(dtype), offsets // np.dtype(dtype).itemsize)


@cache
def keep_freed_memory() -> None:
    """Make glibc keep freed memory, so that each batch reuses the last one's pages without page faults.

    glibc keeps up to twice the largest block that was ever freed, of those under 32 MiB (see mallopt(3)). So
    this allocates and frees a block just under that size.
    """
    np.empty(30 << 20, np.uint8)


def scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Mix each value's 64 bits one to one, with SplitMix64's finalizer."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def random_numbers(seed: int, purpose: str, count: int, *, start: int = 0) -> NDArray[np.uint64]:
    """Return numbers `start` to `start + count` of a seeded sequence. Each purpose has its own."""
    state = np.uint64(int.from_bytes(hashlib.sha256(f"{seed}/{purpose}".encode()).digest()[:8], "little"))
    steps = np.arange(start + 1, start + count + 1, dtype=np.uint64)
    return scramble(state + steps * np.uint64(0x9E3779B97F4A7C15))  # SplitMix64's step


def permutation(count: int, seed: int, purpose: str) -> NDArray[np.intp]:
    """Shuffle the numbers below `count` by the seed and the purpose."""
    return np.argsort(random_numbers(seed, purpose, count), kind="stable")
