"""Hash the n-grams of tokens or of words, and look them up in an index.

Words are blind to case, accents, punctuation and spacing. Scripts without spaces get no dictionary. A Chinese
or Japanese character is a word, and a word of Thai, Lao, Burmese or Khmer ends at a vowel or tone mark.
Unicode's tables come from Arrow, whose version a project pins, and not from Python.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from corpusmill.core.arrays import (
    Flags,
    Ids,
    Ragged,
    Texts,
    as_text_array,
    batches,
    code_points,
    keep_freed_memory,
    offsets_of,
    ranks_within,
    scramble,
    text_buffers,
    texts_from,
    to_arrow,
    to_numpy,
)

Hashes = NDArray[np.uint64]
Value = TypeVar("Value")

NGRAM = 13  # tokens or words in a row that two texts hardly share by chance
# A text that is shorter than an n-gram is searched for whole, unless it is so short as to match by chance.
FEWEST_WORDS = 8
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # odd, so multiplying by it loses no bits

_CELLS_PER_NGRAM = 2  # bytes of a sieve, so that at most one absent n-gram in 20 needs a search
_FEWEST_CELL_BITS = 16
_HASHES_AT_ONCE = 1 << 16
# The bytes with three bits set, repeated, so that any byte of a hash can choose one.
_PATTERNS = np.resize(np.array([byte for byte in range(256) if byte.bit_count() == 3], np.uint8), 256)
_ROWS_AT_ONCE = 256  # so that the intermediate arrays stay in the processor's cache
_BYTES_AT_ONCE = 2 << 20
_BLOCK = 256  # code points; no block has both surrogates and characters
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
# For each count from 0 to 8, the mask that keeps so many bytes of a little-endian number.
_FIRST_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)


def ngram_hashes(items: Hashes, size: int) -> Hashes:
    """Hash each `size` items in a row, along the last axis, with a polynomial."""
    if items.shape[-1] < size:
        return items[..., :0]
    if size == 1:
        return items
    # By doubling: 13 = 2 × 6 + 1.
    half = size // 2
    halves = ngram_hashes(items, half)
    hashes = halves[..., :-half] * np.uint64(pow(int(MULTIPLIER), half, 2**64))
    hashes += halves[..., half:]
    if size % 2:
        hashes = hashes[..., :-1] * MULTIPLIER
        hashes += items[..., size - 1 :]
    return hashes


def distinct(values: NDArray[Any]) -> NDArray[Any]:
    """Sort values of any shape and drop the repeats, many times faster than `np.unique`."""
    ordered = np.sort(values, axis=None)
    return ordered[_firsts(ordered)]


def _firsts(ordered: NDArray[Any]) -> Flags:
    is_first = np.ones(len(ordered), bool)
    is_first[1:] = ordered[1:] != ordered[:-1]
    return is_first


def token_ngrams(ids: Ids) -> Hashes:
    """Hash the 13-grams of a stream of ids, or of each of its rows."""
    return ngram_hashes(scramble(ids.astype(np.uint64) + np.uint64(1)), NGRAM)


@dataclass(frozen=True)
class Sieve:
    """A Bloom filter with one byte for each hash, which rules out nearly every n-gram without a search."""

    cells: NDArray[np.uint8]  # a power of two of them

    @classmethod
    def of(cls, ordered: Hashes) -> "Sieve":
        """Make the sieve of sorted hashes. It ignores their lowest three bytes."""
        bits = max(_FEWEST_CELL_BITS, (len(ordered) * _CELLS_PER_NGRAM).bit_length())
        sieve = cls(np.zeros(1 << bits, np.uint8))
        for start in range(0, len(ordered), _HASHES_AT_ONCE):
            places, patterns = sieve._marks(ordered[start : start + _HASHES_AT_ONCE])
            # Of the hashes that share a cell, one assignment keeps only one.
            while len(places):
                sieve.cells[places] |= patterns
                lost = np.flatnonzero(sieve.cells.take(places) & patterns != patterns)
                places, patterns = places.take(lost), patterns.take(lost)
        return sieve

    def passes(self, hashes: Hashes) -> Ids:
        """Return the flat positions of the hashes that may be among the sieve's."""
        places, patterns = self._marks(hashes.reshape(-1))
        return np.flatnonzero(self.cells.take(places) & patterns == patterns)

    def _marks(self, hashes: Hashes) -> tuple[Ids, NDArray[np.uint8]]:
        """Return each hash's cell, and the bits that it sets there."""
        places = (hashes >> np.uint64(65 - len(self.cells).bit_length())).view(np.int64)
        return places, _PATTERNS.take(np.ascontiguousarray(hashes, "<u8").view(np.uint8)[3::8])


@dataclass(frozen=True)
class NgramIndex:
    """A set of n-gram hashes, in which many can be looked up at once.

    A hash may give its lowest bits to the number of a text that has the n-gram. One sort then groups the
    n-grams with their texts, which is quicker and smaller than a second array.
    """

    hashes: Hashes  # sorted and distinct; an n-gram's place here is its entry
    sieve: Sieve
    spare: int = 0  # the mask of the bits that a search ignores

    @classmethod
    def of(cls, hashes: Hashes) -> "NgramIndex":
        """Index these hashes, which may repeat and have any shape."""
        return cls.in_place(hashes.flatten())

    @classmethod
    def in_place(cls, hashes: Hashes, spare: int = 0) -> "NgramIndex":
        """Index a flat array in its own memory, which the caller gives up."""
        hashes.sort()
        is_first, count = _firsts(hashes), 0
        for start in range(0, len(hashes), _HASHES_AT_ONCE):
            kept = hashes[start : start + _HASHES_AT_ONCE][is_first[start : start + _HASHES_AT_ONCE]]
            hashes[count : count + len(kept)] = kept
            count += len(kept)
        ordered = hashes[:count]
        return cls(ordered, Sieve.of(ordered), spare)

    def __len__(self) -> int:
        return len(self.hashes)

    def find(self, hashes: Hashes) -> tuple[Ids, Ids]:
        """Return the flat positions of the `hashes` that are in the index, and the first entry of each."""
        positions = self.sieve.passes(hashes)
        candidates = hashes.take(positions) & ~np.uint64(self.spare)
        # A search for hashes in their order stays in the processor's cache.
        order, entries = np.argsort(candidates), np.empty(len(positions), np.int64)
        entries[order] = np.searchsorted(self.hashes, candidates.take(order))
        found = self.hashes.take(entries, mode="clip") & ~np.uint64(self.spare) == candidates
        return positions[found], entries[found]

    def has(self, hashes: Hashes) -> Flags:
        """Flag the hashes that are in the index."""
        flags = np.zeros(len(hashes), bool)
        flags[self.find(hashes)[0]] = True
        return flags

    def shared(self, rows: Ids) -> NDArray[np.int64]:
        """Count, for each row of token ids, how many of its 13-grams are in the index."""
        counts = np.zeros(len(rows), np.int64)
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            hashes = token_ngrams(rows[start : start + _ROWS_AT_ONCE])
            np.add.at(counts, start + self.find(hashes)[0] // hashes.shape[1], 1)
        return counts


@dataclass(frozen=True)
class Words:
    """The words of many texts: text `i` has `hashes[offsets[i]:offsets[i + 1]]`."""

    hashes: Hashes
    offsets: NDArray[np.int64]

    @property
    def counts(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    def take(self, rows: Ids) -> "Words":
        """Copy the words of these texts."""
        chosen = Ragged(self.hashes, self.offsets).take(rows)
        return Words(chosen.ids.view(np.uint64), chosen.offsets)

    def where(self, flags: Flags) -> "Words":
        """Keep the flagged words of each text."""
        return Words(self.hashes[flags], offsets_of(flags)[self.offsets])

    def rows(self) -> Ids:
        """Return the text of each word."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def text_at(self, positions: Ids) -> Ids:
        """Return the text that has the word at each position."""
        return np.searchsorted(self.offsets, positions, "right") - 1

    def shingles(self, size: int) -> "Words":
        """Hash the n-grams that lie within one text."""
        hashes = ngram_hashes(self.hashes, size)
        inside = np.ones(len(self.hashes), bool)
        for back in range(1, size):
            inside[self.offsets[1:][self.counts >= back] - back] = False
        return Words(hashes[inside[: len(hashes)]], offsets_of(np.maximum(self.counts - size + 1, 0)))

    def search_ngrams(self, size: int) -> tuple[Hashes, Ids, set[int]]:
        """Return the n-grams by which to search for these texts, the text of each, and their sizes."""
        shingles = self.shingles(size)
        hashes, texts = [shingles.hashes], [shingles.rows()]
        for shorter in range(FEWEST_WORDS, size):
            texts.append(np.flatnonzero(self.counts == shorter))
            whole = self.hashes[self.offsets[texts[-1], None] + np.arange(shorter)]
            hashes.append(ngram_hashes(whole, shorter).reshape(-1))
        sizes = np.minimum(self.counts[self.counts >= min(size, FEWEST_WORDS)], size)
        return np.concatenate(hashes), np.concatenate(texts), set(sizes.tolist())

    def found_in(self, index: NgramIndex, size: int) -> tuple[Ids, Ids]:
        """Return the text and the entry of each n-gram of these texts that the index has, in order."""
        positions, entries = index.find(ngram_hashes(self.hashes, size))
        texts = self.text_at(positions)
        inside = positions + size <= self.offsets[texts + 1]
        return texts[inside], entries[inside]


def words_of(texts: Texts) -> Words:
    data, offsets = _fold_beyond_ascii(*separated(texts))
    is_letter = ascii_letters(data)
    starts, ends = runs_of(is_letter | ascii_digits(data) | (data >= 0x80))
    # The bit 0x20 makes an ASCII letter lower case.
    lower_case = data | is_letter.view(np.uint8) * np.uint8(0x20)
    return Words(hash_ranges(lower_case, starts, ends - starts), np.searchsorted(starts, offsets))


def small_batches(texts: Texts) -> list[pa.Array]:
    """Return at least one batch, each so small that the arrays made from it stay in the processor's cache."""
    keep_freed_memory()
    array = as_text_array(texts)
    return batches(array, _BYTES_AT_ONCE) or [array]


def separated(texts: Texts) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Return the texts' bytes with a line break before each, and the places of those and of a last one.

    Seven more line breaks follow, so that eight bytes can be read from any place.
    """
    data, offsets = text_buffers(texts)
    places = np.concatenate([offsets, np.full(7, len(data))])
    return inserted(data, places, "\n"), offsets + np.arange(len(offsets))


def inserted(data: NDArray[np.uint8], places: Ids, text: str) -> NDArray[np.uint8]:
    """Insert a text at sorted places, several times faster than `np.insert`."""
    parts = texts_from(data, np.concatenate([[0], places, [len(data)]]))
    one_list = pa.LargeListArray.from_arrays(to_arrow([0, len(parts)]), parts)
    return text_buffers(pc.binary_join(one_list, as_text_array([text])[0]))[0]


def ascii_letters(data: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Flag the bytes from a to z, in either case."""
    # Comparisons are much faster than a table of 256 flags. A byte below the range wraps around to above it.
    return (data | np.uint8(0x20)) - np.uint8(ord("a")) < 26


def ascii_digits(data: NDArray[np.uint8]) -> NDArray[np.bool_]:
    return data - np.uint8(ord("0")) < 10


def runs_of(flags: NDArray[np.bool_]) -> tuple[Ids, Ids]:
    """Return where each run of true flags starts and ends. The first flag and the last must be false."""
    edges = np.flatnonzero(flags[1:] != flags[:-1])
    return edges[::2] + 1, edges[1::2] + 1


def first_bytes(data: NDArray[np.uint8], starts: Ids, lengths: Ids) -> Hashes:
    """Read up to eight bytes of each range as a little-endian number. Seven must follow the last range."""
    numbers: Hashes = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))[starts]
    numbers &= _FIRST_BYTES.take(lengths, mode="clip")
    return numbers


def hash_ranges(data: NDArray[np.uint8], starts: Ids, lengths: Ids) -> Hashes:
    """Hash each range of bytes, eight at a time, which is all that most words have."""

    def further(words: Ids, skipped: Ids) -> Hashes:
        block = first_bytes(data, starts.take(words) + skipped, lengths.take(words) - skipped)
        return scramble(block + skipped.astype(np.uint64) * MULTIPLIER)

    hashes = scramble(first_bytes(data, starts, lengths))
    long = np.flatnonzero(lengths > 8)
    np.add.at(hashes, long, further(long, np.array([8])))
    longer = long.compress(lengths.take(long) > 16)
    blocks = (lengths.take(longer) - 9) // 8
    words = np.repeat(longer, blocks)
    np.add.at(hashes, words, further(words, 8 * ranks_within(blocks) + 16))
    return hashes


class CharacterTable(Generic[Value]):
    """A cache of what Arrow says of characters, filled a block at a time, as its patterns compile slowly."""

    def __init__(self, describe: Callable[[pa.Array], Iterable[Value]]) -> None:
        self._describe = describe
        self._known: dict[int, Value] = {}

    def look_up(self, points: NDArray[np.int32]) -> tuple[list[Value], Ids]:
        """Return the values of the distinct code points, and each point's place among them."""
        encoded = pc.dictionary_encode(to_arrow(points))
        distinct = to_numpy(encoded.dictionary).tolist()
        if blocks := {point // _BLOCK for point in distinct if point not in self._known}:
            new = [point for block in blocks for point in range(block * _BLOCK, (block + 1) * _BLOCK)]
            self._known.update(zip(new, self._describe(as_text_array(list(map(chr, new)))), strict=True))
        return [self._known[point] for point in distinct], to_numpy(encoded.indices)


def _fold_beyond_ascii(
    data: NDArray[np.uint8], offsets: NDArray[np.int64]
) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Fold each distinct character once and splice the results in, as regular expressions are slow."""
    starts = np.flatnonzero(data >= 0xC0)  # the first bytes of UTF-8's longer sequences
    if len(starts) == 0:
        return data, offsets
    lengths = 2 + (data[starts] >= 0xE0).astype(np.int64) + (data[starts] >= 0xF0)
    replacements, which = _FOLDED.look_up(code_points(data, starts))

    # Cut the bytes into an ASCII run, a character, an ASCII run and so on, and swap the characters.
    bounds = np.concatenate([[0], np.column_stack([starts, starts + lengths]).ravel(), [len(data)]])
    parts = texts_from(data, bounds)
    order = np.arange(len(parts))
    order[1::2] = len(parts) + which.astype(np.int64)
    choices = pa.concat_arrays([parts, as_text_array(replacements)])
    folded, new_bounds = text_buffers(choices.take(to_arrow(order)))
    run = 2 * np.searchsorted(starts, offsets)
    return folded, new_bounds[run] + offsets - bounds[run]


def _fold_characters(characters: pa.Array) -> list[str]:
    folded = pc.utf8_normalize(characters, "NFKD")
    folded = pc.utf8_lower(pc.utf8_upper(folded))  # by way of upper case, the two small sigmas become one
    for pattern, replacement in _CHARACTER_RULES:
        folded = pc.replace_substring_regex(folded, pattern, replacement)
    return list(folded.to_pylist())


_FOLDED = CharacterTable(_fold_characters)
