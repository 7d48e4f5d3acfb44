"""Split many documents into words, lines or paragraphs, as flat arrays for rules to count.

`Lines` holds text, for rules that match patterns. `Spans` holds only ranges of a batch's bytes, which are
several times faster to count.
"""

from dataclasses import dataclass, replace
from enum import IntFlag

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from corpusmill.core.arrays import (
    Flags,
    Ids,
    as_text_array,
    code_points,
    offsets_of,
    ranks_within,
    row_sums,
    slices,
    to_arrow,
    to_flags,
    to_numpy,
)
from corpusmill.matching.ngrams import CharacterTable, Hashes, ascii_letters, first_bytes, runs_of, separated

# What Arrow splits and trims at, for use between brackets. RE2's own `\s` is ASCII.
SPACES = r"\s\x0b\x1c-\x1f\x{85}\p{Z}"


@dataclass(frozen=True)
class Lines:
    """The lines of many documents. Each distinct line is stored and tested once."""

    distinct: pa.Array
    ids: Ids  # each line's place in `distinct`
    document: Ids  # and the document that it is in
    counts: Ids  # the lines of each document

    def total(self, values: Ids | Flags) -> Ids:
        """Sum a value for each line over each document."""
        return row_sums(values, offsets_of(self.counts))

    def lengths(self) -> Ids:
        """Count each line's characters."""
        return lengths_of(self.distinct)[self.ids]

    def matching(self, pattern: str) -> Flags:
        """Flag the lines that contain a pattern."""
        return matching(self.distinct, pattern)[self.ids]

    def repeats(self) -> Flags:
        """Flag the lines that equal an earlier one of their document."""
        repeats = np.ones(len(self.ids), bool)
        repeats[np.unique(self.document * len(self.distinct) + self.ids, return_index=True)[1]] = False
        return repeats


def lines_of(texts: pa.Array) -> Lines:
    """Split texts into trimmed lines, and leave out the empty ones."""
    split = pc.split_pattern(texts, "\n")
    encoded = pc.dictionary_encode(split.flatten())
    trimmed = pc.dictionary_encode(pc.utf8_trim_whitespace(encoded.dictionary))
    ids = to_numpy(trimmed.indices)[to_numpy(encoded.indices)]
    filled = (to_numpy(pc.binary_length(trimmed.dictionary)) > 0)[ids]
    document = np.repeat(np.arange(len(split)), to_numpy(pc.list_value_length(split)))[filled]
    return Lines(trimmed.dictionary, ids[filled], document, np.bincount(document, minlength=len(split)))


def joined_lines(lines: pa.Array, counts: Ids) -> pa.Array:
    """Join lines into texts, of which text `i` gets the next `counts[i]`."""
    lists = pa.LargeListArray.from_arrays(to_arrow(offsets_of(counts)), lines)
    return pc.binary_join(lists, as_text_array(["\n"])[0])


def lengths_of(texts: pa.Array) -> Ids:
    """Count each text's characters."""
    return to_numpy(pc.utf8_length(texts))


def matching(texts: pa.Array, pattern: str) -> Flags:
    """Flag the texts that contain a pattern."""
    return to_flags(pc.match_substring_regex(texts, pattern))


def occurrences(texts: pa.Array, pattern: str, among: Flags) -> Ids:
    """Count a pattern in the texts that `among` flags. The others get 0."""
    counts = np.zeros(len(texts), np.int64)
    if len(places := np.flatnonzero(among)):  # Arrow would compile the pattern even for no text.
        counts[places] = to_numpy(pc.count_substring_regex(texts.take(to_arrow(places)), pattern))
    return counts


class CharKind(IntFlag):
    """The kind of a character. Each is one bit, so that several kinds can be found at once."""

    LETTER = 1
    NUMBER = 2
    ACCENT = 4  # or another combining mark
    PUNCTUATION = 8  # or anything else
    SPACE = 16  # a space, tab, line break, form feed or carriage return
    RARE_SPACE = 32


# Where several match, the last counts.
_PATTERNS = {
    CharKind.LETTER: r"\pL",
    CharKind.NUMBER: r"\pN",
    CharKind.ACCENT: r"\pM",
    CharKind.RARE_SPACE: f"[{SPACES}]",
    CharKind.SPACE: r"\s",
}


@dataclass(frozen=True)
class Characters:
    """The UTF-8 of some texts, with a line break around each.

    Most bytes of English are ASCII letters and plain spaces, so only the others are listed and classified.
    """

    data: NDArray[np.uint8]
    offsets: Ids  # of the line break before each text, and of the last
    is_space: Flags  # for each byte
    listed: Ids  # the places of those other bytes
    values: NDArray[np.uint8]  # for each listed byte
    kinds: NDArray[np.uint8]  # for each listed byte, the `CharKind` of its character
    continuations: Ids  # the places of the bytes that are not the first of their character

    @classmethod
    def of(cls, texts: pa.Array) -> "Characters":
        data, offsets = separated(texts)
        is_space = data == ord(" ")
        listed = np.flatnonzero(~(is_space | ascii_letters(data)))
        values = data.take(listed)
        kinds = _kinds(np.arange(256, dtype=np.int32)).take(values)
        beyond_ascii = np.flatnonzero(values >= 0x80)
        places, is_first = listed.take(beyond_ascii), values.take(beyond_ascii) >= 0xC0
        kinds[beyond_ascii] = _kinds(code_points(data, places.compress(is_first)))[np.cumsum(is_first) - 1]
        is_space[listed.compress(kinds >= CharKind.SPACE.value)] = True
        return cls(data, offsets, is_space, listed, values, kinds, places.compress(~is_first))

    def of_kind(self, kinds: CharKind) -> Ids:
        """Return the places of the listed bytes of these kinds."""
        return self.listed.compress(self.kinds & kinds.value != 0)

    def find(self, character: str) -> Ids:
        """Return the places of a character other than an ASCII letter or a plain space."""
        first, *rest = character.encode()
        places = self.listed.compress(self.values == first)
        for step, byte in enumerate(rest, 1):
            places = places.compress(self.data.take(places + step) == byte)
        return places

    def count(self, places: Ids) -> Ids:
        """Count how many of these sorted places each text has."""
        return np.diff(np.searchsorted(places, self.offsets))

    def spans(self, starts: Ids, ends: Ids) -> "Spans":
        """Return these ranges of bytes, grouped by their texts."""
        return Spans(self, starts, ends, np.searchsorted(starts, self.offsets))

    def words(self) -> "Spans":
        """Split the texts at white space."""
        return self.spans(*runs_of(~self.is_space))

    def runs(self, places: Ids) -> "Spans":
        """Join sorted places into spans wherever they are adjacent."""
        is_edge = np.ones(len(places) + 1, bool)
        is_edge[1:-1] = places[1:] - places[:-1] != 1
        return self.spans(places.compress(is_edge[:-1]), places.compress(is_edge[1:]) + 1)


@dataclass(frozen=True)
class Spans:
    """Ranges of bytes, in order. Text `i` has the spans from `offsets[i]` to `offsets[i + 1]`."""

    characters: Characters
    starts: Ids
    ends: Ids
    offsets: Ids

    @property
    def counts(self) -> Ids:
        return self.offsets[1:] - self.offsets[:-1]

    def total(self, values: Ids | Flags) -> Ids:
        """Sum a value for each span over each text."""
        return row_sums(values, self.offsets)

    def lengths(self) -> Ids:
        """Count each span's characters."""
        lengths, continuations = self.ends - self.starts, self.characters.continuations
        if len(lengths) <= len(continuations):  # search for whichever are fewer
            lengths -= np.searchsorted(continuations, self.ends) - np.searchsorted(continuations, self.starts)
        else:
            spans = np.searchsorted(self.starts, continuations, "right") - 1
            np.subtract.at(lengths, spans[(spans >= 0) & (continuations < self.ends[spans])], 1)
        return lengths

    def only(self, chosen: Flags) -> "Spans":
        return self.characters.spans(self.starts.compress(chosen), self.ends.compress(chosen))

    def first(self, most: Ids | int) -> "Spans":
        """Keep the first `most` spans of each text."""
        counts = np.minimum(self.counts, most)
        chosen = np.repeat(self.offsets[:-1], counts) + ranks_within(counts)
        return Spans(self.characters, self.starts.take(chosen), self.ends.take(chosen), offsets_of(counts))

    def after_space(self) -> Flags:
        return self.characters.is_space.take(self.starts - 1)

    def before_space(self) -> Flags:
        return self.characters.is_space.take(self.ends)

    def texts(self) -> pa.Array:
        """Copy the spans out as texts."""
        return slices(self.characters.data, self.starts, self.ends)

    def heads(self) -> Hashes:
        """Read the first eight bytes of each span as a little-endian number."""
        return first_bytes(self.characters.data, self.starts, self.ends - self.starts)

    def start_with(self, *prefixes: str) -> Flags:
        """Flag the spans that start with one of the prefixes. Each has at most eight bytes, and no NUL."""
        heads, starts_so = self.heads(), np.zeros(len(self.starts), bool)
        for prefix in map(str.encode, prefixes):
            starts_so |= heads & np.uint64(256 ** len(prefix) - 1) == int.from_bytes(prefix, "little")
        return starts_so

    def end_with(self, suffix: str) -> Flags:
        starts = np.maximum(self.starts, self.ends - len(suffix.encode()))
        return replace(self, starts=starts).start_with(suffix)


def lines_and_paragraphs(words: Spans) -> tuple[Spans, Spans]:
    """Join words into lines and into paragraphs, without blank ones or white space at their ends."""
    breaks = words.characters.find("\n")
    next_words = np.searchsorted(words.starts, breaks)
    # Two breaks end a paragraph unless a word or a rare space lies between them.
    rare_spaces = np.searchsorted(words.characters.of_kind(CharKind.RARE_SPACE), breaks)
    is_blank = (np.diff(next_words) == 0) & (np.diff(rare_spaces) == 0)
    paragraphs = np.concatenate([words.offsets, next_words[1:].compress(is_blank)])
    return _joined(words, next_words), _joined(words, np.sort(paragraphs))


def _joined(words: Spans, bounds: Ids) -> Spans:
    """Join the words from each bound to the next, if there are any."""
    filled = np.flatnonzero(np.diff(bounds))
    return words.characters.spans(words.starts[bounds[filled]], words.ends[bounds[filled + 1] - 1])


def _classify(characters: pa.Array) -> NDArray[np.uint8]:
    kinds = np.full(len(characters), CharKind.PUNCTUATION, np.uint8)
    for kind, pattern in _PATTERNS.items():
        kinds[matching(characters, pattern)] = kind
    return kinds


_KINDS = CharacterTable(_classify)


def _kinds(points: NDArray[np.int32]) -> NDArray[np.uint8]:
    kinds, which = _KINDS.look_up(points)
    return np.array(kinds, np.uint8).take(which)
