"""Compare windows, whole and by n-grams, with other arithmetic than the filter that chose them."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids
from corpusmill.core.parallel import thread_map

NGRAM = 13
_BASE = 0xD1342543DE82EF95  # odd, so that it has an inverse modulo 2^64
_TOKENS_IN_CACHE = 1 << 15
_TOKENS_A_TASK = 1 << 21


def blocks(rows: Ids, size: int = _TOKENS_IN_CACHE) -> Iterator[Ids]:
    step = max(1, size // rows.shape[1])
    return (rows[start : start + step] for start in range(0, len(rows), step))


def repeats(rows: Ids) -> NDArray[np.bool_]:
    """Whether each row equals an earlier one."""
    _, group, sizes = np.unique(_sums(rows), return_inverse=True, return_counts=True)
    first: dict[bytes, int] = {}
    found = np.zeros(len(rows), bool)
    for row in np.flatnonzero(sizes[group] > 1).tolist():
        found[row] = first.setdefault(rows[row].tobytes(), row) != row
    return found


def among(rows: Ids, others: Ids) -> NDArray[np.bool_]:
    """Whether each row is one of `others`, which have the same dtype."""
    ours, theirs = _sums(rows), _sums(others)
    found = np.isin(ours, theirs)
    known = {row.tobytes() for row in others[np.isin(theirs, ours[found])]}
    found[found] = [row.tobytes() in known for row in rows[found]]
    return found


def _sums(rows: Ids) -> Ids:
    """Weighted sums: equal rows have equal ones, which leaves few to compare token for token."""
    weights = np.cumprod(np.full(rows.shape[1], 0x2C9277B5, np.int32), dtype=np.int32)
    narrow = (block.astype(np.int32, copy=False) for block in blocks(rows))
    return np.concatenate([np.einsum("ij,j", block, weights) for block in narrow])


def ngram_shares(rows: Ids, test: Ids) -> NDArray[np.float64]:
    """For each row, the share of its 13-grams that some row of `test` has, by 64-bit hashes."""
    powers = np.cumprod(np.full(rows.shape[1], _BASE, np.uint64))
    inverses = np.append(
        np.uint64(1), np.cumprod(np.full(rows.shape[1] - NGRAM, pow(_BASE, -1, 2**64), np.uint64))
    )

    def hashes_of(block: Ids) -> Ids:
        """Differences of a running polynomial sum, scaled so that an n-gram's place doesn't matter."""
        sums = np.zeros((len(block), block.shape[1] + 1), np.uint64)
        np.cumsum(block.astype(np.uint64) * powers, axis=1, out=sums[:, 1:])
        return np.asarray((sums[:, NGRAM:] - sums[:, :-NGRAM]) * inverses)

    known = np.sort(np.concatenate([hashes_of(block) for block in blocks(test)]), axis=None)
    # A table of leading bits, mostly empty, spares nearly every n-gram the binary search.
    bits = min(28, len(known).bit_length() + 6)
    occupied, shift = np.zeros(1 << bits, bool), np.uint64(64 - bits)
    occupied[known >> shift] = True

    def count_shared(block: Ids) -> Ids:
        hashes = hashes_of(block)
        places = np.flatnonzero(occupied.take((hashes >> shift).view(np.int64)))
        likely = hashes.take(places)
        shared = places[known.take(known.searchsorted(likely), mode="clip") == likely]
        return np.bincount(shared // len(inverses), minlength=len(block))

    tasks = thread_map(lambda task: list(map(count_shared, blocks(task))), blocks(rows, _TOKENS_A_TASK))
    return np.concatenate([counts for task in tasks for counts in task]).astype(np.float64) / len(inverses)
