"""Texts as hashes of their words and word n-grams, blind to case, accents, punctuation and spacing.

Scripts without spaces get no dictionary. A Chinese or Japanese character is a word, and a word of Thai,
Lao, Burmese or Khmer ends at a vowel or tone mark. Unicode's tables come from Arrow, which is pinned.
"""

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
from corpusmill.core.ngrams import MULTIPLIER, Hashes, NgramIndex, ngram_hashes
from corpusmill.core.order import scramble

# A text under the n-gram's size is searched for whole. Under this, it would be found by chance.
FEWEST_WORDS = 8

_SPACE = ord(" ")
# Accents, and the vowel points and lengthening strokes that Hebrew, Arabic and Syriac may leave out.
_OPTIONAL_MARKS = (
    r"\x{300}-\x{36f}\x{483}-\x{489}\x{591}-\x{5bd}\x{5bf}\x{5c1}\x{5c2}\x{5c4}\x{5c5}\x{5c7}\x{610}-\x{61a}"
    r"\x{640}\x{64b}-\x{65f}\x{670}\x{6d6}-\x{6ed}\x{711}\x{730}-\x{74a}\x{8d3}-\x{8ff}\x{1ab0}-\x{1aff}"
    r"\x{1dc0}-\x{1dff}\x{3099}\x{309a}\x{fe20}-\x{fe2f}"
)
_CHARACTER_RULES = (
    (f"[{_OPTIONAL_MARKS}]", ""),
    (r"[\x{fe00}-\x{fe0f}\p{Cf}]", ""),  # invisible characters
    (r"[^\pL\pN\pM]", " "),
    (r"[^\PM\P{Thai}]|[^\PM\P{Lao}]|[^\PM\P{Myanmar}]|[^\PM\P{Khmer}]", " "),  # their marks
    (r"[\p{Han}\p{Hiragana}\p{Katakana}]", r" \0 "),
)
_FOLD_ASCII = bytes(c if c > 127 else ord(chr(c).lower()) if chr(c).isalnum() else _SPACE for c in range(256))
_BLOCK = 256  # code points; no block has both surrogates and characters
_folded: dict[int, str] = {}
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

    def shingles(self, size: int) -> "Words":
        """The n-grams that lie within one text."""
        hashes = ngram_hashes(self.hashes, size)
        inside = np.ones(len(self.hashes), bool)
        for back in range(1, size):
            inside[self.offsets[1:][self.counts >= back] - back] = False
        return Words(hashes[inside[: len(hashes)]], offsets_of(np.maximum(self.counts - size + 1, 0)))

    def sought(self, size: int) -> tuple[Hashes, Ids, set[int]]:
        """The n-grams by which these texts are searched for, the text of each, and their sizes."""
        shingles = self.shingles(size)
        hashes, texts = [shingles.hashes], [np.repeat(np.arange(len(shingles.counts)), shingles.counts)]
        for shorter in range(FEWEST_WORDS, size):
            texts.append(np.flatnonzero(self.counts == shorter))
            whole = self.hashes[self.offsets[texts[-1], None] + np.arange(shorter)]
            hashes.append(ngram_hashes(whole, shorter).reshape(-1))
        sizes = np.minimum(self.counts[self.counts >= min(size, FEWEST_WORDS)], size)
        return np.concatenate(hashes), np.concatenate(texts), set(sizes.tolist())

    def found_in(self, index: NgramIndex, size: int) -> tuple[Ids, Ids]:
        """For each n-gram of these texts that the index has, in order: its text, and its entry there."""
        positions, entries = index.find(ngram_hashes(self.hashes, size))
        texts = self.text_at(positions)
        inside = positions + size <= self.offsets[texts + 1]
        return texts[inside], entries[inside]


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
    replacements = _fold_points(np.flatnonzero(present).tolist())

    # Cut the bytes into an ASCII run, a character, an ASCII run and so on, and swap the characters.
    bounds = np.concatenate([[0], np.column_stack([starts, starts + lengths]).ravel(), [len(data)]])
    parts = texts_from(data, bounds)
    order = np.arange(len(parts))
    order[1::2] = len(parts) + (np.cumsum(present) - 1)[points]
    folded, new_bounds = text_buffers(pa.concat_arrays([parts, replacements]).take(to_arrow(order)))
    run = 2 * np.searchsorted(starts, offsets)
    return folded, new_bounds[run] + offsets - bounds[run]


def _fold_points(points: list[int]) -> pa.Array:
    """Compiling the rules takes longer than splitting a batch, so the results are kept, a block at a time."""
    if blocks := sorted({point // _BLOCK for point in points if point not in _folded}):
        new = [point for block in blocks for point in range(block * _BLOCK, (block + 1) * _BLOCK)]
        _folded.update(zip(new, _fold_characters([chr(point) for point in new]).to_pylist(), strict=True))
    return as_text_array([_folded[point] for point in points])


def _fold_characters(characters: list[str]) -> pa.Array:
    folded = pc.utf8_normalize(as_text_array(characters), "NFKD")
    folded = pc.utf8_lower(pc.utf8_upper(folded))  # by way of upper case, the two small sigmas become one
    for pattern, replacement in _CHARACTER_RULES:
        folded = pc.replace_substring_regex(folded, pattern, replacement)
    return folded
