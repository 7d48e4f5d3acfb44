"""How like a held-out text another text is, by their words and their 13-word n-grams."""

from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids, Ragged, Texts, digests, offsets_of, text_buffers
from corpusmill.core.ngrams import NGRAM, NgramIndex
from corpusmill.core.words import Words, ranks_within, small_batches, words_of


class Likeness(IntEnum):
    NONE = 0
    SOME = 1  # it shares an n-gram, so a part cut from it may be near
    CONTAINS = 2  # it has half of one held-out text's distinct n-grams
    NEAR = 3  # half of its own n-grams are held out
    SAME = 4  # it has the words of a held-out text, and no others


@dataclass(frozen=True)
class HeldTexts:
    index: NgramIndex
    owners: Ragged  # for each entry of the index, the texts that have it
    halves: Ids  # for each text, half of its distinct n-grams, rounded up
    sizes: frozenset[int]  # of the n-grams, since a short text is one n-gram
    fingerprints: frozenset[bytes]
    word_counts: Ids

    @classmethod
    def of(cls, texts: Texts) -> "HeldTexts":
        ngrams, owners, word_counts = [], [], []
        sizes, fingerprints, first = set[int](), set[bytes](), 0
        for batch in small_batches(texts):
            words = words_of(batch)
            hashes, rows, batch_sizes = words.sought(NGRAM)
            order = np.lexsort((hashes, rows))
            hashes, rows = hashes[order], rows[order]
            repeats = np.flatnonzero((hashes[1:] == hashes[:-1]) & (rows[1:] == rows[:-1]))
            ngrams.append(np.delete(hashes, repeats))
            owners.append((np.delete(rows, repeats) + first).astype(np.int32))
            word_counts.append(words.counts)
            sizes |= batch_sizes
            fingerprints.update(_fingerprints(batch, words, np.arange(len(batch))))
            first += len(batch)
        hashes, rows = np.concatenate(ngrams), np.concatenate(owners)
        order = np.argsort(hashes)
        distinct, counts = np.unique(hashes, return_counts=True)
        return cls(
            NgramIndex.of(distinct),
            Ragged(rows[order], offsets_of(counts)),
            (np.bincount(rows, minlength=first) + 1) // 2,
            frozenset(sizes),
            frozenset(fingerprints),
            np.unique(np.concatenate(word_counts)),
        )

    def likeness(self, texts: Texts) -> NDArray[np.uint8]:
        """The highest `Likeness` that holds for each text."""
        return np.concatenate([self._batch_likeness(batch) for batch in small_batches(texts)])

    def _batch_likeness(self, texts: pa.Array) -> NDArray[np.uint8]:
        words = words_of(texts)
        likeness = np.zeros(len(texts), np.uint8)
        hits = {size: words.found_in(self.index, size) for size in self.sizes | {NGRAM}}
        rows, entries = (np.concatenate(parts) for parts in zip(*hits.values(), strict=True))
        likeness[rows] = Likeness.SOME
        shared = np.bincount(hits[NGRAM][0], minlength=len(texts))
        likeness[(shared > 0) & (2 * shared >= words.counts - NGRAM + 1)] = Likeness.NEAR
        undecided = likeness[rows] == Likeness.SOME
        likeness[self._containing(rows[undecided], entries[undecided])] = Likeness.CONTAINS
        suspects = np.flatnonzero(np.isin(words.counts, self.word_counts))
        same = [found in self.fingerprints for found in _fingerprints(texts, words, suspects)]
        likeness[suspects[same]] = Likeness.SAME
        return likeness

    def _containing(self, rows: Ids, entries: Ids) -> list[int]:
        """The rows whose entries make up half of one held-out text."""
        if len(rows) == 0:
            return []
        rows, entries = np.divmod(np.unique(rows * len(self.index) + entries), len(self.index))
        found = []
        # A row at a time, since a prompt that thousands of texts share would multiply the pairs.
        for start, end in pairwise([*np.unique(rows, return_index=True)[1].tolist(), len(rows)]):
            firsts = self.owners.offsets[entries[start:end]]
            lengths = self.owners.offsets[entries[start:end] + 1] - firsts
            places = np.repeat(firsts, lengths) + ranks_within(lengths)
            owners, counts = np.unique(self.owners.ids[places], return_counts=True)
            if (counts >= self.halves[owners]).any():
                found.append(int(rows[start]))
        return found


def _fingerprints(texts: pa.Array, words: Words, rows: Ids) -> list[bytes]:
    """A hash of each row's words, or of its bytes if it has no words."""
    chosen = Ragged(words.hashes, words.offsets).take(rows)
    found = digests(chosen.ids, chosen.offsets)
    for place in np.flatnonzero(chosen.lengths == 0).tolist():
        found[place] = digests(*text_buffers(texts.slice(int(rows[place]), 1)))[0]
    return found
