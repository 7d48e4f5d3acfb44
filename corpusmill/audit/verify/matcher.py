"""The one n-gram matcher of `verify`, for tokens and words. Its arithmetic is not that of the builders."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids, Ragged

Hashes = NDArray[np.uint64]

NGRAM = 13
_BASE = 0xD1342543DE82EF95  # odd, so that it has an inverse modulo 2^64
_BLOCK = 1 << 15  # numbers at once, which stay in the processor's cache
_POWERS = np.cumprod(np.full(_BLOCK, _BASE, np.uint64))
_INVERSES = np.cumprod(np.full(_BLOCK, pow(_BASE, -1, 2**64), np.uint64)) * np.uint64(_BASE)


def ngrams(rows: Ragged, size: int) -> tuple[Ids, Hashes]:
    """The row and the hash of each `size` numbers that stand together in a row."""
    hashes = np.concatenate([_hashes(rows.ids, start, size) for start in _block_starts(rows, size)])
    row, inside = _rows_at(rows, np.arange(len(hashes)), size)
    return row[inside], hashes[inside]


@dataclass(frozen=True)
class Known:
    """A set of n-grams."""

    hashes: Hashes  # sorted and distinct
    occupied: NDArray[np.bool_]  # by leading bits. Mostly empty, it spares nearly every n-gram the search
    shift: np.uint64

    @classmethod
    def of(cls, hashes: Hashes) -> "Known":
        bits = min(28, len(hashes).bit_length() + 6)
        known = cls(np.unique(hashes), np.zeros(1 << bits, bool), np.uint64(64 - bits))
        known.occupied[known.hashes >> known.shift] = True
        return known

    def found_in(self, rows: Ragged, size: int) -> tuple[Ids, Ids]:
        """For each n-gram of the rows that is known, in order: its row, and its place in `hashes`."""
        starts, places = [], []
        for start in _block_starts(rows, size):
            hashes = _hashes(rows.ids, start, size)
            likely = np.flatnonzero(self.occupied.take((hashes >> self.shift).view(np.int64)))
            place = self.hashes.searchsorted(hashes[likely]).clip(max=len(self.hashes) - 1)
            is_known = self.hashes[place] == hashes[likely]
            starts.append(start + likely[is_known])
            places.append(place[is_known])
        row, inside = _rows_at(rows, np.concatenate(starts), size)
        return row[inside], np.concatenate(places)[inside]


def _block_starts(rows: Ragged, size: int) -> range:
    """At least one. Blocks overlap, so that each n-gram lies whole in just one."""
    return range(0, max(1, len(rows.ids)), _BLOCK - size + 1)


def _hashes(numbers: Ids, start: int, size: int) -> Hashes:
    """Differences of a running polynomial sum, scaled so that an n-gram's place doesn't matter."""
    block = numbers[start : start + _BLOCK].astype(np.uint64)
    sums = np.zeros(len(block) + 1, np.uint64)
    np.cumsum(block * _POWERS[: len(block)], out=sums[1:])
    hashes = sums[size:] - sums[:-size]
    return np.asarray(hashes * _INVERSES[: len(hashes)])


def _rows_at(rows: Ragged, starts: Ids, size: int) -> tuple[Ids, NDArray[np.bool_]]:
    """The row of each start, and whether the n-gram ends in it too."""
    row = rows.offsets.searchsorted(starts, side="right") - 1
    return row, starts + size <= rows.offsets[row + 1]
