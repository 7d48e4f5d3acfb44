"""Count the words of folded text. A word is a run of letters, or any other single character."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from corpusmill.ascii.folding import BOUNDARY, Bytes
from corpusmill.core.arrays import text_buffers, texts_from, to_arrow
from corpusmill.core.word_counts import WordCounts, count_distinct, split_counted

_FIRST_LETTER = ord("a")  # the rest of the alphabet sorts before it


def count_words(batches: Iterable[Bytes]) -> WordCounts:
    chunks = count_distinct(map(_chunks, batches))
    counted = split_counted(chunks, text_buffers(chunks.words)[0] < _FIRST_LETTER)
    data, offsets = text_buffers(counted.words)
    kept = np.flatnonzero(data[offsets[:-1]] != BOUNDARY)
    return WordCounts(counted.words.take(to_arrow(kept)), counted.counts[kept])


def _chunks(folded: Bytes) -> pa.Array:
    """Each run of letters with all that follows it up to the next, which halves what there is to count."""
    is_letter = folded >= _FIRST_LETTER
    return texts_from(
        folded, np.flatnonzero(np.concatenate([[True], is_letter[1:] > is_letter[:-1], [True]]))
    )
