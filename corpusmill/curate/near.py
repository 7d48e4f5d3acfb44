"""Find near copies among MinHash signatures by locality-sensitive hashing (LSH), in little memory.

Signatures are cut into bands. Only documents that agree on a band, and so share a bucket, are compared.
A document is a copy only of an earlier one that is kept. Clustering would also drop C because it is like
B, which was dropped for being like A, though nothing like C would remain.
"""

import shutil
from collections.abc import Iterator, Sequence
from functools import lru_cache, reduce
from itertools import pairwise
from tempfile import TemporaryFile

import numpy as np
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids, offsets_of
from corpusmill.core.ngrams import MULTIPLIER, Hashes
from corpusmill.core.progress import progress
from corpusmill.curate.duplicates import SLOTS, Signatures
from corpusmill.curate.repeats import find_repeats
from corpusmill.curate.rule import Flags

# Pages made from one template crowd a bucket. Without a bound, comparing them takes quadratic time.
_BUCKET_LIMIT = 32
_CHANCE_AT_THRESHOLD = 0.9  # that a pair at the threshold shares a bucket
_CACHED_SIGNATURES = 1 << 14
_SIGNATURE_BYTES = 2 * SLOTS
_ALONE = -1  # in place of a bucket that no other document shares
_EMPTY = -1  # a cell that no document has taken


def band_size(jaccard: float) -> int:
    """The most slots a band, so the fewest comparisons, that still find a pair at the threshold: 0.8 -> 8"""
    sizes = range(1, SLOTS + 1)
    return max(n for n in sizes if 1 - (1 - jaccard**n) ** (SLOTS // n) >= _CHANCE_AT_THRESHOLD)


class NearCopies:
    """`add` every document's signature in order, then `find` once, then `close`. All wait on disk."""

    def __init__(self, jaccard: float) -> None:
        self._jaccard, self._band_size = jaccard, band_size(jaccard)
        self._signatures = [_SignatureFile()]
        self._bands = _BandFile(SLOTS // self._band_size)

    def add(self, signatures: Signatures, also: Signatures | None = None) -> None:
        """With `also`, a second signature of each document, the lower of the two estimates counts."""
        if also is not None and len(self._signatures) == 1:
            self._signatures.append(self._signatures[0].copy())
        self._signatures[0].append(signatures)
        for second in self._signatures[1:]:
            second.append(signatures if also is None else also)
        bands, size = self._bands.count, self._band_size
        keys: Hashes = np.zeros((bands, len(signatures)), np.uint64)
        for slots in signatures[:, : bands * size].reshape(-1, bands, size).T:
            keys = keys * MULTIPLIER + slots
        self._bands.append(keys.view(np.int64))

    def find(self, compared: Flags) -> Iterator[tuple[int, int, float]]:
        """Among the `compared`: each copy, the kept document most like it, and their estimated similarity."""
        count = self._assign_buckets(compared)
        cells = np.full(count, _EMPTY, np.int32 if len(compared) < 2**31 else np.int64).data
        for row, buckets in self._suspects():
            members = [cells[bucket].tolist() for bucket in buckets]
            if earlier := sorted(set().union(*members) - {_EMPTY}):
                agreeing = reduce(np.minimum, [each.agreeing(row, earlier) for each in self._signatures])
                best = int(agreeing.argmax())
                if (similarity := int(agreeing[best]) / SLOTS) >= self._jaccard:
                    yield row, earlier[best], similarity
                    continue
            for bucket, kept in zip(buckets, members, strict=True):
                if kept[-1] == _EMPTY:
                    cells[bucket.start + kept.index(_EMPTY)] = row

    def close(self) -> None:
        for each in self._signatures:
            each.file.close()
        self._bands.file.close()

    def _assign_buckets(self, compared: Flags) -> int:
        """Replace each key by its bucket, and return how many cells the buckets need in all.

        A bucket is a range of cells, for the kept documents in it. It is stored as one number.
        """
        count = 0
        with progress("near-duplicates: buckets", total=self._bands.count, unit="band") as bar:
            for band in range(self._bands.count):
                repeats = find_repeats(self._bands.read(band, compared).view(np.uint64))
                sizes = repeats.sizes
                room = np.minimum(sizes - 1, _BUCKET_LIMIT)  # nothing is compared with a bucket's last
                starts = count + offsets_of(room)
                buckets = np.full(np.count_nonzero(compared), _ALONE)
                buckets[repeats.places] = np.repeat(starts[:-1] * (_BUCKET_LIMIT + 1) + room, sizes)
                self._bands.write(band, compared, buckets)
                count = int(starts[-1])
                del repeats, buckets  # before the next band needs their memory
                bar.update()
        return count

    def _suspects(self) -> Iterator[tuple[int, list[slice]]]:
        """Each document that shares a bucket, and the cells of its buckets."""
        with progress("near-duplicates: comparing", total=self._bands.bounds[-1]) as bar:
            for first, block in self._bands.blocks():
                places, bands = np.nonzero(block.T != _ALONE)
                starts, room = np.divmod(block[bands, places], _BUCKET_LIMIT + 1)
                buckets = list(map(slice, starts.tolist(), (starts + room).tolist()))
                rows, bounds = np.unique(first + places, return_index=True)
                spans = pairwise([*bounds.tolist(), len(places)])
                for row, (start, end) in zip(rows.tolist(), spans, strict=True):
                    yield row, buckets[start:end]
                bar.update(block.shape[1])


class _SignatureFile:
    def __init__(self) -> None:
        self.file = TemporaryFile(buffering=_SIGNATURE_BYTES)  # noqa: SIM115
        # The members of a crowded bucket are read again and again.
        self._read = lru_cache(_CACHED_SIGNATURES)(self._read_uncached)

    def append(self, signatures: Signatures) -> None:
        self.file.write(signatures.tobytes())

    def copy(self) -> "_SignatureFile":
        other = _SignatureFile()
        self.file.seek(0)
        shutil.copyfileobj(self.file, other.file)
        return other

    def agreeing(self, row: int, others: Sequence[int]) -> Ids:
        """On how many slots each of the others agrees with this document."""
        signatures = np.frombuffer(b"".join(map(self._read, [row, *others])), np.uint16).reshape(-1, SLOTS)
        counts: Ids = (signatures[1:] == signatures[0]).sum(axis=1, dtype=np.uint8)
        return counts

    def _read_uncached(self, row: int) -> bytes:
        self.file.seek(row * _SIGNATURE_BYTES)
        return bytes(self.file.read(_SIGNATURE_BYTES))


class _BandFile:
    """A number for each band and document, in blocks of documents, so that it can be read either way."""

    def __init__(self, count: int) -> None:
        self.file = TemporaryFile()  # noqa: SIM115
        self.count = count
        self.bounds = [0]  # of the blocks

    def append(self, block: NDArray[np.int64]) -> None:
        self.file.write(block.tobytes())
        self.bounds.append(self.bounds[-1] + block.shape[1])

    def blocks(self) -> Iterator[tuple[int, NDArray[np.int64]]]:
        """Each block's first document, and its numbers with a row for each band."""
        self.file.seek(0)
        for start, end in pairwise(self.bounds):
            yield start, self._next(self.count * (end - start)).reshape(self.count, -1)

    def read(self, band: int, chosen: Flags) -> NDArray[np.int64]:
        numbers = np.empty(np.count_nonzero(chosen), np.int64)
        for flags, span in self._seek_each(band, chosen):
            numbers[span] = self._next(len(flags))[flags]
        return numbers

    def write(self, band: int, chosen: Flags, numbers: NDArray[np.int64]) -> None:
        """The documents that are not chosen get `_ALONE`."""
        for flags, span in self._seek_each(band, chosen):
            row = np.full(len(flags), _ALONE, np.int64)
            row[flags] = numbers[span]
            self.file.write(row.tobytes())

    def _seek_each(self, band: int, chosen: Flags) -> Iterator[tuple[Flags, slice]]:
        """Go to the band in each block, and yield the block's flags and its place among the chosen."""
        done = 0
        for start, end in pairwise(self.bounds):
            self.file.seek(8 * (start * self.count + band * (end - start)))
            yield chosen[start:end], slice(done, done := done + int(np.count_nonzero(chosen[start:end])))

    def _next(self, count: int) -> NDArray[np.int64]:
        return np.frombuffer(self.file.read(8 * count), np.int64)
