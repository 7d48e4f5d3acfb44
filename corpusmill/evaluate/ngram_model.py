"""Define the default model: interpolated n-grams, counted only where the scored text needs them.

P(token | context) = (count(context, token) + prior × P(token | less context)) / (count(context) + prior)

The prior grows as count(context) ** 0.75, about as the number of distinct tokens after a context does.
That is close to Witten-Bell smoothing, but needs nothing except counts. Counts add up, so the model of
any mix of documents, or of all but some, is a sum or a difference, and needs no training of its own.

Like a transformer, it also copies from earlier in the scored passage. Without that, a name that recurs
there is paid for each time, and the luck of having trained on it makes every interval a third wider.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from corpusmill.core.arrays import Floats, Ids, Ragged, earlier_copies, offsets_of, ranks_within, scramble
from corpusmill.matching.ngrams import Hashes, ngram_hashes

Counts = NDArray[np.int32]  # one for each token, then one for each entry of the table, then a 0

_PRIOR_SCALE = 3  # This is near the best for bytes and for vocabularies of 2,000 to 50,000 alike.
_TOKEN_PRIOR = 0.5
_COPIED_SHARE = 0.15  # This much probability goes to what followed the same context in the passage.
_TOKENS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class NgramModel:
    """The scored n-grams, and where each occurs. The counts are kept apart from this."""

    table: "_Table"  # the scored n-grams of two tokens or more
    token_hashes: Hashes
    places: Ids  # [n - 1, position]: where `Counts` has the n-gram that ends at this scored position
    starts: Ids  # the position of each scored passage's delimiter
    copied: NDArray[np.float32]  # the chance that copying gives each scored token
    uncopied_share: NDArray[np.float32]  # the weight that copying leaves to the counts, at each token

    @classmethod
    def for_scoring(cls, passages: Ragged, vocab_size: int) -> "NgramModel":
        """Index the n-grams of these passages.

        Each passage starts with a delimiter, which is not scored. `vocab_size` includes the delimiter.
        """
        token_hashes = scramble(np.arange(1, vocab_size + 1, dtype=np.uint64))
        items, depths = token_hashes[passages.ids], ranks_within(passages.lengths)
        order = 3 if vocab_size > 1000 else 5  # A small vocabulary's tokens are nearly letters.
        sizes = range(2, order + 1)
        ends = [np.flatnonzero(depths >= size - 1) for size in sizes]
        hashes = [ngram_hashes(items, size)[at - size + 1] for size, at in zip(sizes, ends, strict=True)]
        distinct, entries = np.unique(np.concatenate(hashes), return_inverse=True)
        places = np.full((1 + len(sizes), len(items)), vocab_size + len(distinct))
        places[0] = passages.ids
        rows = np.repeat(np.arange(1, len(places)), [len(at) for at in ends])
        places[rows, np.concatenate(ends)] = vocab_size + entries
        return cls(
            _Table.of(distinct), token_hashes, places, passages.offsets[:-1], *_copying(passages, places)
        )

    def untrained(self) -> Counts:
        """Return the counts of a model that has read nothing."""
        return np.zeros(len(self.token_hashes) + len(self.table.hashes), np.int32)

    def count(self, ids: Ids, start: int = 0, stop: int | None = None) -> Counts:
        """Train on `ids[start:stop]` by counting the scored n-grams that end there."""
        vocab_size, stop = len(self.token_hashes), len(ids) if stop is None else stop
        counts = self.untrained()
        for first in range(start, stop, _TOKENS_AT_ONCE):
            last, before = min(first + _TOKENS_AT_ONCE, stop), min(first, len(self.places) - 1)
            counts[:vocab_size] += np.bincount(ids[first:last], minlength=vocab_size)
            items = self.token_hashes.take(ids[first - before : last])
            sizes = range(2, len(self.places) + 1)
            hashes = np.concatenate([ngram_hashes(items[max(before - n + 1, 0) :], n) for n in sizes])
            np.add.at(counts[vocab_size:], self.table.entries(hashes), np.int32(1))
        return counts

    def bits(self, counts: Counts) -> Floats:
        """Return the bits that a model with these counts needs for each scored passage."""
        vocab_size, weights = len(self.token_hashes), counts.astype(np.float32)
        seen = weights.take(self.places[0])
        total = int(counts[:vocab_size].sum()) + _TOKEN_PRIOR * vocab_size
        chances = (seen + _TOKEN_PRIOR) / total
        for places in self.places[1:]:
            contexts, seen = seen[:-1], weights.take(places)
            prior = np.sqrt(np.maximum(contexts, 1))
            prior *= np.sqrt(prior)
            prior *= _PRIOR_SCALE
            chances[1:] *= prior
            chances[1:] += seen[1:]
            chances[1:] /= contexts + prior
        chances *= self.uncopied_share
        chances += self.copied
        chances[self.starts] = 1
        # The steps above round alike on every processor. A logarithm does not, so it gets more digits.
        bits: Floats = -np.add.reduceat(np.log2(chances, dtype=np.float64), self.starts)
        return bits


def _copying(passages: Ragged, places: Ids) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Compute `copied` and `uncopied_share` from the repeats within each passage.

    The two n-gram lengths below the longest take part, the shorter first.
    """
    depths, order = ranks_within(passages.lengths), len(places)
    passage_keys = np.repeat(np.arange(len(passages)) << 32, passages.lengths)
    seen = {size: earlier_copies(passage_keys + places[size - 1]) for size in range(max(order - 3, 1), order)}
    copied, left = np.zeros(len(depths)), np.ones(len(depths))
    for size in (order - 2, order - 1):
        contexts = np.roll(seen[size - 1], 1) if size > 1 else depths - 1
        share = np.where((contexts > 0) & (depths >= size), _COPIED_SHARE, 0.0)
        copied, left = (1 - share) * copied + share * seen[size] / np.maximum(contexts, 1), (1 - share) * left
    return copied.astype(np.float32), left.astype(np.float32)


@dataclass(frozen=True)
class _Table:
    """A hash table of n-grams. Half of the lookups are hits, and `NgramIndex` would bisect for each."""

    hashes: Hashes  # sorted, then the largest value, at which every walk stops
    firsts: NDArray[np.int32]  # by a hash's top bits: the first entry that may equal it
    shift: np.uint64

    @classmethod
    def of(cls, distinct: Hashes) -> "_Table":
        bits = len(distinct).bit_length() + 1
        shift = np.uint64(64 - bits)
        firsts = offsets_of(np.bincount((distinct >> shift).view(np.int64), minlength=1 << bits))
        return cls(np.append(distinct, ~np.uint64(0)), firsts.astype(np.int32), shift)

    def entries(self, hashes: Hashes) -> Ids:
        """Return the entry of each hash that is in the table, and skip the others."""
        entries = self.firsts.take((hashes >> self.shift).view(np.int64)).astype(np.intp)
        nearest = self.hashes.take(entries)
        behind = np.flatnonzero(nearest < hashes)
        while len(behind):
            entries[behind] += 1
            nearest[behind] = self.hashes.take(entries[behind])
            behind = behind[nearest[behind] < hashes[behind]]
        return entries.take(np.flatnonzero(nearest == hashes))
