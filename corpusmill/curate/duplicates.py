"""Find exact copies by hash, and near copies by MinHash with locality-sensitive hashing (LSH).

A document is a copy only of an earlier one that is kept. Clustering would also drop C because it is like
B, which was dropped for being like A, though nothing like C would remain.
"""

from collections.abc import Iterator
from itertools import chain

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from rensa import RMinHash

from corpusmill.core.arrays import Ids, digests, text_buffers
from corpusmill.core.ngrams import MULTIPLIER, Hashes
from corpusmill.core.order import scramble
from corpusmill.core.progress import progress
from corpusmill.core.words import Words

# Sixteen bits a slot halve the memory, and add one chance agreement in 65,536.
Signatures = NDArray[np.uint16]

SLOTS = 128
_SEED = 42
_BATCH = 2048  # rensa returns Python integers, so few signatures are made at once
# Pages made from one template crowd a bucket. Without a bound, comparing them takes quadratic time.
_BUCKET_LIMIT = 32
_CHANCE_AT_THRESHOLD = 0.9  # that a pair at the threshold shares a bucket


def digests_of(texts: pa.Array) -> NDArray[np.void]:
    return np.frombuffer(b"".join(digests(*text_buffers(texts))), "V16")


def short_digests(texts: pa.Array) -> Hashes:
    return digests_of(texts).view("<u8")[::2].copy()


def first_copies(hashes: NDArray[np.void]) -> Ids:
    """For each document, the index of the first with the same text, which may be itself."""
    # Only those that share their first half are compared whole, which takes five times the memory.
    halves = np.ascontiguousarray(hashes).view(np.uint64)[::2]
    order = np.argsort(halves)
    pairs = np.flatnonzero(np.diff(halves[order]) == 0)
    rows = np.union1d(order[pairs], order[pairs + 1])
    _, firsts, groups = np.unique(hashes[rows], return_index=True, return_inverse=True)
    originals = np.arange(len(hashes))
    originals[rows] = rows[firsts[groups]]
    return originals


def signatures_of(shingles: Words) -> Signatures:
    signatures = np.empty((len(shingles.counts), SLOTS), np.uint16)
    for start in range(0, len(signatures), _BATCH):
        offsets = shingles.offsets[start : start + _BATCH + 1]
        hashes = shingles.hashes[offsets[0] : offsets[-1]]
        matrix = RMinHash.digest_matrix_from_flat_token_hashes(
            hashes, (offsets - offsets[0]).tolist(), SLOTS, _SEED
        )
        slots = np.fromiter(chain.from_iterable(matrix.to_rows()), np.uint64).reshape(-1, SLOTS)
        signatures[start : start + _BATCH] = scramble(slots) >> np.uint64(48)
    return signatures


def band_size(jaccard: float) -> int:
    """The most slots a band, so the fewest comparisons, that still find a pair at the threshold: 0.8 -> 8"""
    sizes = range(1, SLOTS + 1)
    return max(n for n in sizes if 1 - (1 - jaccard**n) ** (SLOTS // n) >= _CHANCE_AT_THRESHOLD)


def near_copies(
    signatures: Signatures, rows: Ids, jaccard: float, *, also: Signatures | None = None
) -> Iterator[tuple[int, int, float]]:
    """Among `rows`: each copy, the kept document most like it, and their estimated Jaccard similarity.

    With `also`, a second signature of each document, the lower of the two estimates counts.
    """
    buckets = _shared_buckets(signatures, rows, band_size(jaccard))
    suspects = np.flatnonzero((buckets >= 0).any(axis=1))
    kept: dict[int, list[int]] = {}
    with progress("near-duplicates", total=len(suspects)) as bar:
        for index in suspects.tolist():
            bar.update()
            row, shared = int(rows[index]), [bucket for bucket in buckets[index].tolist() if bucket >= 0]
            if earlier := sorted({other for bucket in shared for other in kept.get(bucket, ())}):
                agreeing = (signatures[earlier] == signatures[row]).sum(axis=1)
                if also is not None:
                    agreeing = np.minimum(agreeing, (also[earlier] == also[row]).sum(axis=1))
                best = int(agreeing.argmax())
                if (similarity := int(agreeing[best]) / SLOTS) >= jaccard:
                    yield row, earlier[best], similarity
                    continue
            for bucket in shared:
                if len(members := kept.setdefault(bucket, [])) < _BUCKET_LIMIT:
                    members.append(row)


def _shared_buckets(signatures: Signatures, rows: Ids, size: int) -> NDArray[np.int64]:
    """For each row and band, the number of its bucket, or -1 where it is alone there."""
    buckets = np.empty((len(rows), SLOTS // size), np.int64)
    for band in range(buckets.shape[1]):
        keys: Hashes = np.zeros(len(rows), np.uint64)
        for slot in signatures[rows, band * size : (band + 1) * size].T:
            keys = keys * MULTIPLIER + slot
        _, bucket, members = np.unique(keys, return_inverse=True, return_counts=True)
        buckets[:, band] = np.where(members[bucket] > 1, band * len(rows) + bucket, -1)
    return buckets
