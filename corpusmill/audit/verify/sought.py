"""The held-out rule, counted again: whether a text is a copy of one that is sought, or holds half of one."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from corpusmill.audit.verify.matcher import NGRAM, Known, ngrams
from corpusmill.audit.verify.words import Lexicon
from corpusmill.core.arrays import Ids, Ragged, Texts, offsets_of

_FEWEST_WORDS = 8  # a shorter text would be found inside others by chance


@dataclass(frozen=True)
class Match:
    row: int  # among the texts that were searched
    sought: Sequence[int]  # those of which it holds half, if any
    shared: frozenset[int]  # the n-grams that it shares


class Sought:
    """A text of 8 to 12 words is one n-gram. A shorter one matches only a text with the same words."""

    def __init__(self, texts: Texts, skipped_words: Collection[str] = ()) -> None:
        self._lexicon = Lexicon.of(texts, skipped_words)
        words = self._lexicon.numbered(texts)
        sizes = np.minimum(words.lengths, NGRAM)
        self._sizes = {size for size in sizes.tolist() if size >= _FEWEST_WORDS} | {NGRAM}
        owners, hashes = [], []
        for size in self._sizes:
            chosen = np.flatnonzero(sizes == size)
            rows, found = ngrams(words.take(chosen), size)
            owners.append(chosen[rows])
            hashes.append(found)
        self._known = Known.of(np.concatenate(hashes))
        places = self._known.hashes.searchsorted(np.concatenate(hashes))
        places, owner = np.divmod(np.unique(places * len(words) + np.concatenate(owners)), max(1, len(words)))
        self._owners = Ragged(owner, offsets_of(np.bincount(places)))
        self._ngram_counts = np.bincount(owner)
        self._short: dict[bytes, list[int]] = {}
        for row, numbers in _short_rows(words):
            self._short.setdefault(numbers, []).append(row)

    def matches(self, texts: Texts) -> list[Match]:
        """The texts that the rule would drop, in order."""
        words = self._lexicon.numbered(texts)
        found = [
            Match(row, self._short[numbers], frozenset([hash(numbers)]))
            for row, numbers in (_short_rows(words) if self._short else ())
            if numbers in self._short
        ]
        for row, places, long_ones in self._hits(words):
            distinct = np.unique(places)
            owners, counts = np.unique(self._owners.take(distinct).ids, return_counts=True)
            held = owners[2 * counts >= self._ngram_counts[owners]].tolist()
            length = int(words.offsets[row + 1] - words.offsets[row])
            if held or (long_ones and 2 * long_ones >= length - NGRAM + 1):
                found.append(Match(row, held, frozenset(distinct.tolist())))
        return sorted(found, key=lambda match: match.row)

    def shared(self, texts: Texts) -> list[set[int]]:
        """For each text, all that `Match.shared` could hold for a part that is cut from it."""
        words = self._lexicon.numbered(texts)
        shared = [set[int]() for _ in range(len(words))]
        for row, numbers in _short_rows(words):
            shared[row].add(hash(numbers))
        for row, places, _ in self._hits(words):
            shared[row].update(places.tolist())
        return shared

    def _hits(self, words: Ragged) -> Iterator[tuple[int, Ids, int]]:
        """Each row that has known n-grams, their places, and how many of them have 13 words."""
        hits = {size: self._known.found_in(words, size) for size in self._sizes}
        long_ones = np.bincount(hits[NGRAM][0], minlength=len(words))
        rows, places = (np.concatenate(parts) for parts in zip(*hits.values(), strict=True))
        order = np.argsort(rows, kind="stable")
        distinct, starts = np.unique(rows[order], return_index=True)
        for row, (start, stop) in zip(distinct.tolist(), pairwise([*starts, len(rows)]), strict=True):
            yield row, places[order[start:stop]], int(long_ones[row])


def _short_rows(words: Ragged) -> Iterator[tuple[int, bytes]]:
    for row in np.flatnonzero((words.lengths > 0) & (words.lengths < _FEWEST_WORDS)).tolist():
        yield row, words.rows(row, row + 1).ids.tobytes()
