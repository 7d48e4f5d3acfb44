"""How much of a window is in the test split, by hashed 13-token n-grams."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids
from corpusmill.core.order import scramble

NGRAM = 13
_BASE = 0x9E3779B97F4A7C15
_SIEVE_BITS = 23
_ROWS_AT_ONCE = 256  # so that the intermediate arrays stay in the processor's cache


def _shifted(hashes: NDArray[np.uint64], places: int) -> NDArray[np.uint64]:
    return hashes * np.uint64(pow(_BASE, places, 2**64))


def ngram_hashes(rows: Ids) -> NDArray[np.uint64]:
    """A polynomial hash of each 13-gram of each row, built by doubling: 13 = 8 + 4 + 1."""
    if rows.shape[1] < NGRAM:
        return np.zeros((len(rows), 0), np.uint64)
    one = scramble(rows.astype(np.uint64) + np.uint64(1))
    two = _shifted(one[:, :-1], 1) + one[:, 1:]
    four = _shifted(two[:, :-2], 2) + two[:, 2:]
    eight = _shifted(four[:, :-4], 4) + four[:, 4:]
    return _shifted(eight[:, :-5], 5) + _shifted(four[:, 8:-1], 1) + one[:, 12:]


@dataclass(frozen=True)
class NgramIndex:
    hashes: NDArray[np.uint64]  # sorted
    sieve: NDArray[np.bool_]  # by a hash's top bits: rules out nearly every n-gram without a search

    @classmethod
    def of(cls, rows: Ids) -> "NgramIndex":
        hashes = np.sort(ngram_hashes(rows), axis=None)
        sieve = np.zeros(1 << _SIEVE_BITS, bool)
        sieve[_top_bits(hashes)] = True
        return cls(hashes, sieve)

    def shared(self, rows: Ids) -> NDArray[np.int64]:
        """For each row, how many of its n-grams are in the index."""
        counts = np.zeros(len(rows), np.int64)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            hashes = ngram_hashes(rows[start : start + _ROWS_AT_ONCE])
            maybe = np.flatnonzero(self.sieve.take(_top_bits(hashes)))
            candidates = hashes.take(maybe)
            found = self.hashes.take(np.searchsorted(self.hashes, candidates), mode="clip") == candidates
            np.add.at(counts, start + maybe[found] // hashes.shape[1], 1)
        return counts


def _top_bits(hashes: NDArray[np.uint64]) -> NDArray[np.int64]:
    return (hashes >> np.uint64(64 - _SIEVE_BITS)).view(np.int64)
