"""Distinct words with their counts, which is all that a trainer of merges needs of a text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from corpusmill.core.arrays import as_text_array, offsets_of, text_buffers, texts_from, to_arrow, to_numpy

BYTES_AT_ONCE = 1 << 19  # a batch of this much text stays in the processor's cache
_FEW_WORDS = 1 << 20  # this many may always wait to be added up
_PAD = 0xFF  # never part of UTF-8
_PADDING = np.array([bytes(length).ljust(8, bytes([_PAD])) for length in range(9)]).view("<u8")  # by length


@dataclass(frozen=True)
class WordCounts:
    words: pa.Array  # distinct
    counts: NDArray[np.int64]


def count_distinct(batches: Iterable[pa.Array]) -> WordCounts:
    """Words of up to eight bytes are counted as integers, which Arrow hashes several times faster."""
    packed, long = [], []
    for words in batches:
        data, offsets = text_buffers(words)
        lengths = np.diff(offsets)
        is_short = lengths <= 8
        eight_bytes_from = np.ndarray(len(data) + 1, "<u8", np.append(data, np.zeros(8, np.uint8)), strides=1)
        short = eight_bytes_from[offsets[:-1]] | _PADDING.take(lengths, mode="clip")
        packed.append(to_arrow(short.compress(is_short)))
        long.append(words.take(to_arrow((~is_short).nonzero()[0])))
    numbers, short_counts = pc.value_counts(pa.chunked_array(packed, pa.uint64())).flatten()
    long_words, long_counts = pc.value_counts(pa.chunked_array(long, pa.large_string())).flatten()
    padded = to_numpy(numbers).view(np.uint8)
    is_text = padded != _PAD
    short_words = texts_from(padded.compress(is_text), offsets_of(np.bitwise_count(is_text.view(np.uint64))))
    counts = to_numpy(pa.concat_arrays([short_counts, long_counts])).astype(np.int64)
    return WordCounts(pa.concat_arrays([short_words, long_words]), counts)


def split_counted(chunks: WordCounts, starts_word: NDArray[np.bool_]) -> WordCounts:
    """Cut counted chunks into words. A word starts with each chunk, and at each byte that is flagged."""
    data, offsets = text_buffers(chunks.words)
    is_bound = np.append(starts_word, True)
    is_bound[offsets] = True
    bounds = np.flatnonzero(is_bound)
    words_in_chunk = np.diff(np.searchsorted(bounds, offsets))
    return _add_up(texts_from(data, bounds), chunks.counts.repeat(words_in_chunk))


def _add_up(words: pa.Array, counts: NDArray[np.int64]) -> WordCounts:
    """Join the words that are listed more than once."""
    encoded = pc.dictionary_encode(words)
    totals = np.zeros(len(encoded.dictionary), np.int64)
    np.add.at(totals, to_numpy(encoded.indices), counts)
    return WordCounts(encoded.dictionary, totals)


def sum_word_counts(parts: Iterable[WordCounts]) -> WordCounts:
    total = WordCounts(as_text_array([]), np.zeros(0, np.int64))
    waiting: list[WordCounts] = []
    for part in parts:
        waiting.append(part)
        # Adding hashes the total again, so parts wait until they outweigh it. That keeps time linear.
        if sum(len(held.counts) for held in waiting) > max(2 * len(total.counts), _FEW_WORDS):
            total, waiting = _add([total, *waiting]), []
    return _add([total, *waiting])


def _add(parts: Sequence[WordCounts]) -> WordCounts:
    filled = [part for part in parts if len(part.counts)]
    if len(filled) == 1:
        return filled[0]
    words = pa.concat_arrays([part.words for part in parts])
    return _add_up(words, np.concatenate([part.counts for part in parts]))
