"""The quality and repetition rules of Gopher (Rae et al., 2021, arXiv:2112.11446), for English web text.

Words are split at white space.
"""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.core.arrays import Ids, as_text_array, offsets_of, to_numpy
from corpusmill.core.ngrams import MULTIPLIER, Hashes
from corpusmill.core.order import scramble
from corpusmill.curate.parts import SPACES, Parts, lengths_of, lines_of, occurrences, parts_of
from corpusmill.curate.rule import Batch, Failure, Findings, Flags, flags_of, found, over

_FEWEST_WORDS, _MOST_WORDS = 50, 100_000
_HUGE_BYTES = 1 << 20
_REST_OF_TOKEN = r"[\pL\pN\pM]*(?:[.,:'’_@][\pL\pN][\pL\pN\pM]*)*"  # as in 1,000.50 and don't
_TOKEN, _LETTERED_TOKEN = rf"[\pL\pN]{_REST_OF_TOKEN}|\.+|-+|.", rf"\pL{_REST_OF_TOKEN}"
_STOP_WORDS = ("the", "be", "to", "of", "and", "that", "have", "with")
_TOP_NGRAM_PERCENT = {2: 20, 3: 18, 4: 16}
_REPEATED_NGRAM_PERCENT = {5: 15, 6: 14, 7: 13, 8: 12, 9: 11, 10: 10}


def huge_word_count(batch: Batch) -> Findings:
    """The rule on the number of words, for texts whose split would take 30 times their size in memory."""
    huge = to_numpy(pc.binary_length(batch.texts)) > _HUGE_BYTES
    failure = _word_count(occurrences(batch.texts, rf"[\pL\pN][^{SPACES}]*", huge))
    yield failure._replace(failed=failure.failed & huge)


def gopher(batch: Batch, *, quality: bool | str, repetition: bool) -> Findings:
    """With `quality="fineweb"`, each punctuation mark counts as a word without letters, as it did there."""
    texts = batch.texts
    words, lines = parts_of(pc.utf8_split_whitespace(texts)), lines_of(texts)
    if quality:
        yield from _quality(texts, words, lines, count_marks=quality == "fineweb")
    if repetition:
        characters = lengths_of(texts)
        paragraphs = parts_of(pc.split_pattern_regex(texts, r"\n\s*\n"))
        yield from _repeated_parts("paragraph", paragraphs, characters)
        yield from _repeated_parts("line", lines, characters)
        yield from _repeated_ngrams(words, characters)


def _word_count(count: Ids) -> Failure:
    failed = (count < _FEWEST_WORDS) | (count > _MOST_WORDS)
    return Failure("gopher_word_count", failed, found(lambda i: f"{count[i]} words"))


def _quality(texts: pa.Array, words: Parts, lines: Parts, *, count_marks: bool) -> Iterator[Failure]:
    bare = pc.replace_substring_regex(words.distinct, r"^[^\pL\pN]+|[^\pL\pN\pM]+$", "")
    lengths = lengths_of(bare)[words.ids]
    count, characters = words.total(lengths > 0), words.total(lengths)
    yield _word_count(count)
    yield Failure(
        "gopher_word_length",
        (characters < 3 * count) | (characters > 10 * count),
        found(lambda i: f"{characters[i]} characters in {count[i]} words"),
    )
    for reason, pattern in (("gopher_hashes", "#"), ("gopher_ellipses", r"\.\.\.|…")):
        yield over(reason, 10, words.total(words.counting(pattern)), words.counts, "words")
    bulleted, cut_off = (lines.total(lines.matching(pattern)) for pattern in ("^[-*•‣◦▪●]", r"(\.\.\.|…)$"))
    yield over("gopher_bullet_lines", 90, bulleted, lines.counts, "lines")
    yield over("gopher_ellipsis_lines", 30, cut_off, lines.counts, "lines")
    if count_marks:
        tokens, with_letters = (words.total(words.counting(pattern)) for pattern in (_TOKEN, _LETTERED_TOKEN))
    else:
        tokens, with_letters = words.counts, words.total(words.matching(r"\pL"))
    yield over("gopher_words_without_letters", 20, tokens - with_letters, tokens, "words")
    which = pc.index_in(pc.ascii_lower(bare), as_text_array(_STOP_WORDS))
    bits = np.zeros(len(bare), np.uint8)
    bits[flags_of(which.is_valid())] = 1 << to_numpy(which.drop_null())
    present = np.zeros(len(texts), np.uint8)
    np.bitwise_or.at(present, words.document, bits[words.ids])
    stop_words = np.bitwise_count(present)
    yield Failure("gopher_stop_words", stop_words < 2, found(lambda i: f"{stop_words[i]} of the stop words"))


def _repeated_parts(name: str, parts: Parts, characters: Ids) -> Iterator[Failure]:
    repeats = parts.repeats()
    yield over(f"gopher_repeated_{name}s", 30, parts.total(repeats), parts.counts, f"{name}s")
    repeated = parts.total(repeats * parts.lengths())
    yield over(f"gopher_repeated_{name}_chars", 20, repeated, characters, "characters")


def _repeated_ngrams(words: Parts, characters: Ids) -> Iterator[Failure]:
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
        maybe = _may_repeat(hashes)
        starts, hashes = starts[maybe], hashes[maybe]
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
            yield over(f"gopher_top_{size}gram", _TOP_NGRAM_PERCENT[size], taken, characters, "characters")
        else:
            repeats = np.delete(starts, np.unique(hashes, return_index=True)[1])
            covered = np.zeros(len(lengths), bool)
            for offset in range(size):
                covered[repeats + offset] = True
            repeated, percent = words.total(covered * lengths), _REPEATED_NGRAM_PERCENT[size]
            yield over(f"gopher_repeated_{size}grams", percent, repeated, characters, "characters")


def _may_repeat(hashes: Hashes) -> Flags:
    """True for each hash that occurs twice, and a few others. A plain sort is far faster than `np.unique`."""
    cells = (hashes >> np.uint64(32)).astype(np.uint32)
    ordered = np.sort(cells)
    shift = 32 - min(len(cells).bit_length() + 2, 24)
    sieve = np.zeros(1 << (32 - shift), bool)
    sieve[ordered[1:][ordered[1:] == ordered[:-1]] >> shift] = True
    return sieve.take(cells >> shift)
