"""Count words: the runs of letters in folded text. With the other characters, they are all of it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from corpusmill.ascii.folding import Bytes
from corpusmill.core.arrays import as_text_array, offsets_of, texts_from, to_numpy

_FIRST_LETTER = ord("a")  # the rest of the alphabet sorts before it


@dataclass(frozen=True)
class WordCounts:
    words: pa.Array  # distinct
    counts: NDArray[np.int64]
    others: NDArray[np.int64]  # the count of each byte that is no letter, by its value


def count_words(folded: Bytes) -> WordCounts:
    is_letter = folded >= _FIRST_LETTER
    edges = np.flatnonzero(is_letter[1:] != is_letter[:-1])  # a batch starts and ends with a boundary
    counted = pc.value_counts(texts_from(folded.compress(is_letter), offsets_of(edges[1::2] - edges[::2])))
    others = np.bincount(folded.compress(~is_letter), minlength=_FIRST_LETTER)
    return WordCounts(counted.field("values"), to_numpy(counted.field("counts")).astype(np.int64), others)


def sum_word_counts(parts: Iterable[WordCounts]) -> WordCounts:
    total = WordCounts(as_text_array([]), np.zeros(0, np.int64), np.zeros(_FIRST_LETTER, np.int64))
    waiting: list[WordCounts] = []
    for part in parts:
        waiting.append(part)
        # Adding hashes the total again, so parts wait until they outweigh it. That keeps time linear.
        if sum(len(held.counts) for held in waiting) > 2 * len(total.counts):
            total, waiting = _add([total, *waiting]), []
    return _add([total, *waiting])


def _add(parts: Sequence[WordCounts]) -> WordCounts:
    encoded = pc.dictionary_encode(pa.concat_arrays([part.words for part in parts]))
    counts = np.zeros(len(encoded.dictionary), np.int64)
    np.add.at(counts, to_numpy(encoded.indices), np.concatenate([part.counts for part in parts]))
    return WordCounts(encoded.dictionary, counts, np.sum([part.others for part in parts], axis=0))
