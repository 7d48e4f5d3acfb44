"""Seeded order from our own arithmetic (SplitMix64), so that no library upgrade changes a corpus."""

import hashlib

import numpy as np
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids


def scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's finalizer: a one-to-one mix of each value's 64 bits."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def random_numbers(seed: int, purpose: str, count: int, *, start: int = 0) -> NDArray[np.uint64]:
    """Numbers `start` to `start + count` of a sequence. Each purpose has a sequence of its own."""
    state = np.uint64(int.from_bytes(hashlib.sha256(f"{seed}/{purpose}".encode()).digest()[:8], "little"))
    steps = np.arange(start + 1, start + count + 1, dtype=np.uint64)
    return scramble(state + steps * np.uint64(0x9E3779B97F4A7C15))


def permutation(count: int, seed: int, purpose: str) -> NDArray[np.intp]:
    return np.argsort(random_numbers(seed, purpose, count), kind="stable")


def weighted(rows: Ids, weight: float, seed: int, source: str) -> Ids:
    """round(weight × n) of a source's n rows: whole repeats, then a sample."""
    if len(rows) == 0:
        return rows
    repeats, rest = divmod(round(weight * len(rows)), len(rows))
    sample = permutation(len(rows), seed, f"sample/{source}")[:rest]
    return np.concatenate([np.tile(rows, repeats), rows[sample]])
