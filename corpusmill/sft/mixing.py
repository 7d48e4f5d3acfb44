"""Which examples go to which split, and which are repeats."""

import numpy as np
from numpy.typing import NDArray

from corpusmill.core.order import random_numbers, scramble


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


def with_likes(
    chosen: NDArray[np.bool_], hashes: NDArray[np.uint64], keys: NDArray[np.uint64], by_key: bool
) -> NDArray[np.bool_]:
    """Also those that share an example (a column of `hashes`) with a chosen one, and with `by_key`, a key."""
    while True:
        more = np.asarray(np.isin(hashes, hashes[chosen]).any(axis=1))
        if by_key:
            more = np.isin(keys, keys[more])
        if more.sum() == chosen.sum():
            return more
        chosen = more


def repeated(hashes: NDArray[np.uint64]) -> NDArray[np.bool_]:
    """Whether each example equals an earlier one."""
    is_repeat = np.ones(len(hashes), np.bool_)
    is_repeat[np.unique(hashes, return_index=True)[1]] = False
    return is_repeat
