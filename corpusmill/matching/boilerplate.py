"""Find the boilerplate of scored documents: the licences, headers and footers that they share with others."""

import numpy as np
import pyarrow as pa

from corpusmill.core.arrays import Flags, Texts, as_text_array, row_sums
from corpusmill.core.snapshots import Snapshot
from corpusmill.matching.ngrams import NGRAM, Hashes, NgramIndex, words_of

BOILERPLATE = "boilerplate.npy"  # in a scored snapshot's folder
_OTHERS = 3
_PIECES = 8


def find_boilerplate(chosen: Snapshot, source: Snapshot) -> Hashes:
    """Return the sorted hashes of the n-grams of `chosen` that several other documents of `source` share."""
    return _common(pa.concat_arrays([piece.texts() for piece in chosen.pieces]), source)


def mostly_boilerplate(candidates: Texts, source: Snapshot) -> Flags:
    """Flag the texts, each from a document of `source`, of which half or more is boilerplate."""
    shingles = words_of(as_text_array(candidates)).shingles(NGRAM)
    common = row_sums(np.isin(shingles.hashes, _common(candidates, source)), shingles.offsets)
    return (common > 0) & (2 * common >= shingles.counts)


def _common(texts: Texts, source: Snapshot) -> Hashes:
    index = NgramIndex.of(words_of(texts).shingles(NGRAM).hashes)
    counts = np.zeros(len(index), np.int64)
    for piece in source.pieces[:: -(-len(source.pieces) // _PIECES)]:
        rows, entries = words_of(piece.texts()).found_in(index, NGRAM)
        np.add.at(counts, np.unique(rows * len(index) + entries) % len(index), 1)
    return index.hashes[counts > _OTHERS]
