"""The words, lines or paragraphs of many documents, as flat arrays for rules to count."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.core.arrays import Ids, as_text_array, offsets_of, to_arrow, to_numpy
from corpusmill.curate.rule import Flags, flags_of

# What Arrow splits and trims at, for use between brackets. RE2's own `\s` is ASCII.
SPACES = r"\s\x0b\x1c-\x1f\x{85}\p{Z}"


@dataclass(frozen=True)
class Parts:
    """Text is tested once for each distinct part."""

    distinct: pa.Array
    ids: Ids  # each part's place in `distinct`
    document: Ids  # and the document that it is in
    counts: Ids  # the parts of each document

    def total(self, values: Ids | Flags) -> Ids:
        """Sum a value for each part over each document."""
        return np.diff(offsets_of(values)[offsets_of(self.counts)])

    def lengths(self) -> Ids:
        return lengths_of(self.distinct)[self.ids]

    def matching(self, pattern: str) -> Flags:
        return matching(self.distinct, pattern)[self.ids]

    def counting(self, pattern: str) -> Ids:
        return occurrences(self.distinct, pattern, matching(self.distinct, pattern))[self.ids]

    def repeats(self) -> Flags:
        """Whether each part equals an earlier one of its document."""
        repeats = np.ones(len(self.ids), bool)
        repeats[np.unique(self.document * len(self.distinct) + self.ids, return_index=True)[1]] = False
        return repeats


def parts_of(split: pa.ListArray) -> Parts:
    """Trim the parts, and leave out the empty ones."""
    encoded = pc.dictionary_encode(split.flatten())
    trimmed = pc.dictionary_encode(pc.utf8_trim_whitespace(encoded.dictionary))
    ids = to_numpy(trimmed.indices)[to_numpy(encoded.indices)]
    filled = (to_numpy(pc.binary_length(trimmed.dictionary)) > 0)[ids]
    document = np.repeat(np.arange(len(split)), to_numpy(pc.list_value_length(split)))[filled]
    return Parts(trimmed.dictionary, ids[filled], document, np.bincount(document, minlength=len(split)))


def lines_of(texts: pa.Array) -> Parts:
    return parts_of(pc.split_pattern(texts, "\n"))


def joined_lines(lines: pa.Array, counts: Ids) -> pa.Array:
    """The texts that have `counts` of the lines each."""
    lists = pa.LargeListArray.from_arrays(to_arrow(offsets_of(counts)), lines)
    return pc.binary_join(lists, as_text_array(["\n"])[0])


def lengths_of(texts: pa.Array) -> Ids:
    return to_numpy(pc.utf8_length(texts))


def matching(texts: pa.Array, pattern: str) -> Flags:
    return flags_of(pc.match_substring_regex(texts, pattern))


def occurrences(texts: pa.Array, pattern: str, among: Flags) -> Ids:
    """How often a pattern occurs in the texts that `among` marks, and 0 for the others."""
    counts = np.zeros(len(texts), np.int64)
    counts[among] = to_numpy(pc.count_substring_regex(texts.take(to_arrow(np.flatnonzero(among))), pattern))
    return counts
