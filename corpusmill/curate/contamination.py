"""Find documents that share a word n-gram with a reference, such as a benchmark's questions."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids
from corpusmill.core.snapshots import Piece, Snapshot
from corpusmill.curate.words import Hashes, Words, words_of

# A reference text under the n-gram's size is matched whole. Under this, it would match by chance.
FEWEST_WORDS = 8
_SIEVE_CELLS_PER_NGRAM = 8


@dataclass(frozen=True)
class ReferenceIndex:
    ngrams: Hashes  # sorted and distinct
    texts: Ids  # the first reference text with each, counting through all the snapshots
    sizes: frozenset[int]
    # Whether any n-gram starts with these bits. It spares most words a binary search.
    sieve: NDArray[np.bool_]
    too_short: int  # reference texts that can't be matched

    def matches(self, words: Words) -> Ids:
        """For each document, a reference text that it overlaps, or -1."""
        matches = np.full(len(words.counts), -1)
        for size, hashes in words.ngrams(max(self.sizes, default=0)):
            if size not in self.sizes:
                continue
            positions = np.flatnonzero(self.sieve[_cells(hashes, len(self.sieve))])
            entries = np.minimum(np.searchsorted(self.ngrams, hashes[positions]), len(self.ngrams) - 1)
            found = self.ngrams[entries] == hashes[positions]
            positions, entries = positions[found], entries[found]
            documents = words.text_at(positions)
            inside = positions + size <= words.offsets[documents + 1]
            documents, first = np.unique(documents[inside], return_index=True)
            matches[documents] = self.texts[entries[inside][first]]
        return matches


def index_references(references: Sequence[Snapshot], size: int) -> ReferenceIndex:
    ngrams, texts, lengths, first = [], [], [], 0
    for snapshot in references:
        for hashes, rows, counts in snapshot.map(partial(_piece_ngrams, size), f"index {snapshot.name}"):
            ngrams.append(hashes)
            texts.append(rows + first)
            lengths.append(counts)
            first += len(counts)
    distinct, firsts = np.unique(np.concatenate(ngrams), return_index=True)
    sieve = np.zeros(1 << max(20, (len(distinct) * _SIEVE_CELLS_PER_NGRAM).bit_length()), bool)
    sieve[_cells(distinct, len(sieve))] = True
    sizes = np.minimum(np.concatenate(lengths), size)
    usable = sizes >= min(size, FEWEST_WORDS)
    return ReferenceIndex(
        distinct,
        np.concatenate(texts)[firsts],
        frozenset(sizes[usable].tolist()),
        sieve,
        int((~usable).sum()),
    )


def _piece_ngrams(size: int, piece: Piece) -> tuple[Hashes, Ids, Ids]:
    """The n-grams, the row that each is from, and each row's number of words."""
    words = words_of(piece.texts())
    shingles = words.shingles(size)
    ngrams, rows = [shingles.hashes], [np.repeat(np.arange(piece.documents), shingles.counts)]
    for shorter, hashes in words.ngrams(size - 1):
        if shorter >= FEWEST_WORDS:
            rows.append(np.flatnonzero(words.counts == shorter))
            ngrams.append(hashes[words.offsets[rows[-1]]])
    return np.concatenate(ngrams), np.concatenate(rows), words.counts


def _cells(hashes: Hashes, cells: int) -> Ids:
    return (hashes >> np.uint64(65 - cells.bit_length())).view(np.int64)
