"""Which examples go to which split, and how often."""

import numpy as np
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids
from corpusmill.core.order import permutation, random_numbers, scramble


def choose_validation(hashes: list[NDArray[np.uint64]], fraction: float, seed: int) -> NDArray[np.bool_]:
    """For the examples of all sources in turn, whether each is held out.

    Each source holds out its share. The choice goes by content, so copies of a chat, in any source,
    fall on one side, and neither weights nor the order of rows affect it.
    """
    key = random_numbers(seed, "validation", 1)
    ranks = [scramble(source ^ key) for source in hashes]
    lowest = np.concatenate([np.sort(source)[: round(fraction * len(source))] for source in ranks])
    # Each source keeps a chat to train on, even if another source would hold out a copy of it.
    chosen = np.setdiff1d(lowest, np.array([source.max() for source in ranks], np.uint64))
    return np.isin(np.concatenate(ranks), chosen)


def weighted(examples: Ids, weight: float, seed: int, source: str) -> Ids:
    """round(weight × n) of the n examples: whole repeats, then a sample."""
    if len(examples) == 0:
        return examples
    repeats, rest = divmod(round(weight * len(examples)), len(examples))
    sample = permutation(len(examples), seed, f"sample/{source}")[:rest]
    return np.concatenate([np.tile(examples, repeats), examples[sample]])


def repeated(hashes: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """Whether each example equals an earlier one."""
    is_repeat = np.ones(len(hashes), np.bool_)
    is_repeat[np.unique(hashes, return_index=True)[1]] = False
    return is_repeat
