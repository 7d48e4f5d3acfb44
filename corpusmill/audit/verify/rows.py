"""Compare windows, whole and by n-grams, with other arithmetic than the filter that chose them."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from corpusmill.audit.verify.matcher import NGRAM, Known, ngrams
from corpusmill.core.arrays import Ids, Ragged
from corpusmill.core.parallel import thread_map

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

    def ragged(block: Ids) -> Ragged:
        return Ragged(block.reshape(-1), np.arange(len(block) + 1) * block.shape[1])

    def count_shared(block: Ids) -> Ids:
        return np.bincount(known.found_in(ragged(block), NGRAM)[0], minlength=len(block))

    known = Known.of(np.concatenate([ngrams(ragged(block), NGRAM)[1] for block in blocks(test)]))
    shared = np.concatenate(list(thread_map(count_shared, blocks(rows, _TOKENS_A_TASK))))
    return np.asarray(shared / (rows.shape[1] - NGRAM + 1))
