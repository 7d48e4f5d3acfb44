"""Hash the n-grams of tokens or of words, and look them up in an index."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids, scramble

Hashes = NDArray[np.uint64]

NGRAM = 13  # tokens or words in a row that two texts hardly share by chance
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # odd, so multiplying by it loses no bits

_CELLS_PER_NGRAM = 16  # of the bitmap, so that at most one absent n-gram in 16 needs a search
_FEWEST_CELL_BITS = 20
_ROWS_AT_ONCE = 256  # so that the intermediate arrays stay in the processor's cache


def ngram_hashes(items: Hashes, size: int) -> Hashes:
    """Hash each `size` items in a row, along the last axis, with a polynomial."""
    if items.shape[-1] < size:
        return items[..., :0]
    if size == 1:
        return items
    # By doubling: 13 = 2 × 6 + 1.
    half = size // 2
    halves = ngram_hashes(items, half)
    hashes = halves[..., :-half] * np.uint64(pow(int(MULTIPLIER), half, 2**64))
    hashes += halves[..., half:]
    if size % 2:
        hashes = hashes[..., :-1] * MULTIPLIER
        hashes += items[..., size - 1 :]
    return hashes


def token_ngrams(ids: Ids) -> Hashes:
    """Hash the 13-grams of a stream of ids, or of each of its rows."""
    return ngram_hashes(scramble(ids.astype(np.uint64) + np.uint64(1)), NGRAM)


@dataclass(frozen=True)
class NgramIndex:
    """A set of n-gram hashes, in which many can be looked up at once."""

    hashes: Hashes  # sorted and distinct; an n-gram's place here is its entry
    bitmap: NDArray[np.bool_]  # by a hash's top bits: rules out nearly every n-gram without a search

    @classmethod
    def of(cls, hashes: Hashes) -> "NgramIndex":
        """Index these hashes, which may repeat and have any shape."""
        ordered = np.sort(hashes, axis=None)
        distinct = np.delete(ordered, np.flatnonzero(ordered[1:] == ordered[:-1]))
        bits = max(_FEWEST_CELL_BITS, (len(distinct) * _CELLS_PER_NGRAM).bit_length())
        index = cls(distinct, np.zeros(1 << bits, bool))
        index.bitmap[index._cells(distinct)] = True
        return index

    def __len__(self) -> int:
        return len(self.hashes)

    def find(self, hashes: Hashes) -> tuple[Ids, Ids]:
        """Return the flat positions of the `hashes` that are in the index, and the entry of each."""
        positions = np.flatnonzero(self.bitmap.take(self._cells(hashes)))
        candidates = hashes.take(positions)
        entries = np.searchsorted(self.hashes, candidates)
        found = self.hashes.take(entries, mode="clip") == candidates
        return positions[found], entries[found]

    def shared(self, rows: Ids) -> NDArray[np.int64]:
        """Count, for each row of token ids, how many of its 13-grams are in the index."""
        counts = np.zeros(len(rows), np.int64)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            hashes = token_ngrams(rows[start : start + _ROWS_AT_ONCE])
            np.add.at(counts, start + self.find(hashes)[0] // hashes.shape[1], 1)
        return counts

    def _cells(self, hashes: Hashes) -> Ids:
        """Return each hash's cell in the bitmap, which has a power of two of them."""
        return (hashes >> np.uint64(65 - len(self.bitmap).bit_length())).view(np.int64)
