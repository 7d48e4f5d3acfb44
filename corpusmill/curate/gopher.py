"""The quality and repetition rules of Gopher (Rae et al., 2021, arXiv:2112.11446), for English web text.

Words are split at white space. Each rule yields its name and which documents fail it. Thresholds are
whole percentages, so that no verdict rests on a worker's float arithmetic.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids, offsets_of, to_numpy
from corpusmill.core.order import scramble
from corpusmill.curate.words import MULTIPLIER

Flags = NDArray[np.bool_]
Failures = Iterator[tuple[str, Flags]]

_STOP_WORDS = ("the", "be", "to", "of", "and", "that", "have", "with")
_TOP_NGRAM_PERCENT = {2: 20, 3: 18, 4: 16}
_REPEATED_NGRAM_PERCENT = {5: 15, 6: 14, 7: 13, 8: 12, 9: 11, 10: 10}


@dataclass(frozen=True)
class _Parts:
    """The words, lines or paragraphs of some documents. Text is tested once for each distinct part."""

    distinct: pa.Array
    ids: Ids  # each part's place in `distinct`
    document: Ids  # and the document that it is in
    counts: Ids  # the parts of each document

    def total(self, values: Ids | Flags) -> Ids:
        """Sum a value for each part over each document."""
        return np.diff(offsets_of(values)[offsets_of(self.counts)])

    def lengths(self) -> Ids:
        return to_numpy(pc.utf8_length(self.distinct))[self.ids]

    def matching(self, pattern: str) -> Flags:
        return _flags(pc.match_substring_regex(self.distinct, pattern))[self.ids]


def gopher_failures(texts: pa.Array, *, quality: bool, repetition: bool) -> Failures:
    if not (quality or repetition):
        return
    words, lines = _parts(pc.utf8_split_whitespace(texts)), _parts(pc.split_pattern(texts, "\n"))
    if quality:
        yield from _quality(texts, words, lines)
    if repetition:
        characters = to_numpy(pc.utf8_length(texts))
        yield from _repeated_parts("paragraph", _parts(pc.split_pattern_regex(texts, r"\n\s*\n")), characters)
        yield from _repeated_parts("line", lines, characters)
        yield from _repeated_ngrams(words, characters)


def _quality(texts: pa.Array, words: _Parts, lines: _Parts) -> Failures:
    bare = pc.replace_substring_regex(words.distinct, r"^[^\pL\pN]+|[^\pL\pN\pM]+$", "")
    lengths = to_numpy(pc.utf8_length(bare))[words.ids]
    count, characters = words.total(lengths > 0), words.total(lengths)
    yield "gopher_word_count", (count < 50) | (count > 100_000)
    yield "gopher_word_length", (characters < 3 * count) | (characters > 10 * count)
    yield "gopher_hashes", _over(10, _occurrences(texts, "#"), words.counts)
    yield "gopher_ellipses", _over(10, _occurrences(texts, "...") + _occurrences(texts, "…"), words.counts)
    yield "gopher_bullet_lines", _over(90, lines.total(lines.matching("^[-*•‣◦▪●]")), lines.counts)
    yield "gopher_ellipsis_lines", _over(30, lines.total(lines.matching(r"(\.\.\.|…)$")), lines.counts)
    yield "gopher_words_without_letters", _over(20, words.total(~words.matching(r"\pL")), words.counts)
    stop_words = np.zeros(len(texts), np.int64)
    for word in _STOP_WORDS:
        is_word = _flags(pc.match_substring_regex(bare, f"(?i)^{word}$"))[words.ids]
        stop_words[np.unique(words.document[is_word])] += 1
    yield "gopher_stop_words", stop_words < 2


def _repeated_parts(name: str, parts: _Parts, characters: Ids) -> Failures:
    repeats = np.ones(len(parts.ids), bool)
    repeats[np.unique(parts.document * len(parts.distinct) + parts.ids, return_index=True)[1]] = False
    yield f"gopher_repeated_{name}s", _over(30, parts.total(repeats), parts.counts)
    yield f"gopher_repeated_{name}_chars", _over(20, parts.total(repeats * parts.lengths()), characters)


def _repeated_ngrams(words: _Parts, characters: Ids) -> Failures:
    lengths = words.lengths()
    characters_before = offsets_of(lengths)
    ends = offsets_of(words.counts)[1:]
    # With the document in the hash, an n-gram repeats only within its own.
    word_hashes = scramble((words.document * len(words.distinct) + words.ids + 1).astype(np.uint64))
    starts, hashes = np.arange(len(lengths)), word_hashes
    for size in range(2, max(_REPEATED_NGRAM_PERCENT) + 1):
        fits = starts + size <= ends[words.document[starts]]
        starts = starts[fits]
        hashes = hashes[fits] * MULTIPLIER + word_hashes[starts + size - 1]
        _, group, counts = np.unique(hashes, return_inverse=True, return_counts=True)
        # Only an n-gram that repeats can start a longer one that does, so each round is smaller.
        again = counts[group] > 1
        starts, hashes, times = starts[again], hashes[again], counts[group][again]
        if size in _TOP_NGRAM_PERCENT:
            documents = words.document[starts]
            with_spaces = characters_before[starts + size] - characters_before[starts] + size - 1
            most, taken = np.zeros((2, len(ends)), np.int64)
            np.maximum.at(most, documents, times)
            np.maximum.at(taken, documents, np.where(times == most[documents], times * with_spaces, 0))
            yield f"gopher_top_{size}gram", _over(_TOP_NGRAM_PERCENT[size], taken, characters)
        else:
            repeats = np.delete(starts, np.unique(hashes, return_index=True)[1])
            covered = np.zeros(len(lengths), bool)
            for offset in range(size):
                covered[repeats + offset] = True
            repeated = words.total(covered * lengths)
            yield f"gopher_repeated_{size}grams", _over(_REPEATED_NGRAM_PERCENT[size], repeated, characters)


def _parts(split: pa.ListArray) -> _Parts:
    """Trim the parts, and leave out the empty ones."""
    encoded = pc.dictionary_encode(pc.utf8_trim_whitespace(split.flatten()))
    ids = to_numpy(encoded.indices)
    filled = (to_numpy(pc.binary_length(encoded.dictionary)) > 0)[ids]
    document = to_numpy(pc.list_parent_indices(split))[filled]
    return _Parts(encoded.dictionary, ids[filled], document, np.bincount(document, minlength=len(split)))


def _over(percent: int, part: Ids, whole: Ids) -> Flags:
    return 100 * part > percent * whole


def _occurrences(texts: pa.Array, symbol: str) -> Ids:
    return to_numpy(pc.count_substring(texts, symbol))


def _flags(booleans: pa.Array) -> Flags:
    return to_numpy(booleans.cast(pa.uint8())).astype(bool)
