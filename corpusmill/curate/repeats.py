"""Find the hashes that occur more than once in an array."""

from dataclasses import dataclass

import numpy as np

from corpusmill.core.arrays import Ids
from corpusmill.core.ngrams import MULTIPLIER, Hashes
from corpusmill.curate.rule import Flags


@dataclass(frozen=True)
class Repeats:
    """A group for each hash that occurs more than once."""

    places: Ids  # in the array: one group after another, and rising within each
    is_first: Flags  # for each of `places`, whether it starts its group

    @property
    def firsts(self) -> Ids:
        return self.places.compress(self.is_first)

    @property
    def laters(self) -> Ids:
        return self.places.compress(~self.is_first)

    @property
    def sizes(self) -> Ids:
        return np.diff(np.flatnonzero(np.append(self.is_first, True)))


def find_repeats(hashes: Hashes) -> Repeats:
    # A plain sort is several times faster than `argsort`, so each hash carries its place in its low bits.
    low_bits = np.uint64(2 ** len(hashes).bit_length() - 1)
    packed = hashes * MULTIPLIER
    packed &= ~low_bits
    packed |= np.arange(len(hashes), dtype=np.uint64)
    packed.sort()
    repeats = _groups(packed.view(np.int64), (packed[1:] ^ packed[:-1]) <= low_bits)
    del packed
    places = np.bitwise_and(repeats.places, int(low_bits), out=repeats.places)
    whole = hashes.take(places)
    if ((whole[1:] == whole[:-1]) | repeats.is_first[1:]).all():
        return repeats
    # Some hashes differ only in the bits that were given up.
    order = np.argsort(whole, kind="stable")
    whole = whole.take(order)
    return _groups(places.take(order), whole[1:] == whole[:-1])


def _groups(places: Ids, equals_next: Flags) -> Repeats:
    follows = np.zeros(len(places) + 1, bool)
    follows[1:-1] = equals_next
    members = np.flatnonzero(follows[1:] | follows[:-1])
    return Repeats(places.take(members), ~follows.take(members))
