"""Texts as hashes of their words and word n-grams, blind to case, accents, punctuation and spacing.

Scripts without spaces get no dictionary. A Chinese or Japanese character is a word, and a word of Thai,
Lao, Burmese or Khmer ends at a vowel or tone mark. Unicode's tables come from Arrow, which is pinned.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from corpusmill.core.arrays import (
    Ids,
    Texts,
    as_text_array,
    code_points,
    offsets_of,
    text_buffers,
    texts_from,
    to_arrow,
)
from corpusmill.core.order import scramble

Hashes = NDArray[np.uint64]

MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # odd, so multiplying by it loses no bits

_SPACE = ord(" ")
_CHARACTER_RULES = (
    (r"[\x{300}-\x{36f}\x{3099}\x{309a}\x{fe00}-\x{fe0f}\p{Cf}]", ""),  # accents and invisible characters
    (r"[^\pL\pN\pM]", " "),
    (r"[^\PM\P{Thai}]|[^\PM\P{Lao}]|[^\PM\P{Myanmar}]|[^\PM\P{Khmer}]", " "),  # their marks
    (r"[\p{Han}\p{Hiragana}\p{Katakana}]", r" \0 "),
)
_FOLD_ASCII = bytes(c if c > 127 else ord(chr(c).lower()) if chr(c).isalnum() else _SPACE for c in range(256))
_FIRST_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)


@dataclass(frozen=True)
class Words:
    """Text `i` has the words `hashes[offsets[i]:offsets[i + 1]]`."""

    hashes: Hashes
    offsets: NDArray[np.int64]

    @property
    def counts(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    def text_at(self, positions: Ids) -> Ids:
        return np.searchsorted(self.offsets, positions, "right") - 1

    def ngrams(self, longest: int) -> Iterator[tuple[int, Hashes]]:
        """For n from 1: n, and the hash of the n words from each position. Some run into the next text."""
        hashes = self.hashes
        for size in range(1, longest + 1):
            yield size, hashes
            if size < longest:
                hashes = hashes[:-1] * MULTIPLIER
                hashes += self.hashes[size:]

    def shingles(self, size: int) -> "Words":
        """The n-grams that lie within one text."""
        hashes = next(hashes for n, hashes in self.ngrams(size) if n == size)
        inside = np.ones(len(self.hashes), bool)
        for back in range(1, size):
            inside[self.offsets[1:][self.counts >= back] - back] = False
        return Words(hashes[inside[: len(hashes)]], offsets_of(np.maximum(self.counts - size + 1, 0)))


def words_of(texts: Texts) -> Words:
    data, offsets = text_buffers(texts)
    data, offsets = _fold_beyond_ascii(data, offsets)
    # A space goes around each text, and the padding lets eight bytes be read from any position.
    spaced = np.insert(data, offsets, _SPACE).tobytes()
    folded = np.frombuffer(spaced.translate(_FOLD_ASCII) + b" " * 8, np.uint8)
    is_space = folded == _SPACE
    edges = np.flatnonzero(is_space[1:] != is_space[:-1]) + 1
    starts, ends = edges[::2], edges[1::2]
    first_words = np.searchsorted(starts, offsets + np.arange(len(offsets)))
    return Words(_hash_ranges(folded, starts, ends - starts), first_words)


def ranks_within(counts: Ids) -> Ids:
    """[2, 3] -> [0, 1, 0, 1, 2]"""
    offsets = offsets_of(counts)
    return np.arange(offsets[-1]) - np.repeat(offsets[:-1], counts)


def _hash_ranges(data: NDArray[np.uint8], starts: Ids, lengths: Ids) -> Hashes:
    """Hash eight bytes at a time, which is all that most words have."""
    blocks = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))
    hashes = scramble(blocks[starts] & _FIRST_BYTES[np.minimum(lengths, 8)])
    long = np.flatnonzero(lengths > 8)
    further = (lengths[long] - 1) // 8
    word, skipped = np.repeat(long, further), 8 * (ranks_within(further) + 1)
    block = blocks[starts[word] + skipped] & _FIRST_BYTES[np.minimum(lengths[word] - skipped, 8)]
    np.add.at(hashes, word, scramble(block + skipped.astype(np.uint64) * MULTIPLIER))
    return hashes


def _fold_beyond_ascii(
    data: NDArray[np.uint8], offsets: NDArray[np.int64]
) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Fold each distinct character once and splice the results in, as regular expressions are slow."""
    starts = np.flatnonzero(data >= 0xC0)
    if len(starts) == 0:
        return data, offsets
    lengths = 2 + (data[starts] >= 0xE0).astype(np.int64) + (data[starts] >= 0xF0)
    points = code_points(data, starts)
    present = np.bincount(points) > 0
    replacements = _fold_characters([chr(point) for point in np.flatnonzero(present).tolist()])

    # Cut the bytes into an ASCII run, a character, an ASCII run and so on, and swap the characters.
    bounds = np.concatenate([[0], np.column_stack([starts, starts + lengths]).ravel(), [len(data)]])
    parts = texts_from(data, bounds)
    order = np.arange(len(parts))
    order[1::2] = len(parts) + (np.cumsum(present) - 1)[points]
    folded, new_bounds = text_buffers(pa.concat_arrays([parts, replacements]).take(to_arrow(order)))
    run = 2 * np.searchsorted(starts, offsets)
    return folded, new_bounds[run] + offsets - bounds[run]


def _fold_characters(characters: list[str]) -> pa.Array:
    folded = pc.utf8_normalize(as_text_array(characters), "NFKD")
    folded = pc.utf8_lower(pc.utf8_upper(folded))  # by way of upper case, the two small sigmas become one
    for pattern, replacement in _CHARACTER_RULES:
        folded = pc.replace_substring_regex(folded, pattern, replacement)
    return folded
