"""Copies of a text that gain new words as more real text would.

A text's count of distinct words grows as a power of its length (Heaps' law). The power is measured on the
text itself, and each copy respells enough of the words that occur once to stay on that curve.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from string import ascii_lowercase

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.core.arrays import as_text_array, random_numbers, to_arrow, to_numpy


@dataclass(frozen=True)
class Growth:
    distinct: int  # words, which here are runs of letters between spaces
    power: float
    rare: pa.Array  # those that occur once

    def respelled_share(self, copy: int) -> float:
        gained = self.distinct * ((copy + 1) ** self.power - copy**self.power)
        return float(min(1.0, gained / max(1, len(self.rare))))


def words_of(texts: pa.Array) -> pa.Array:
    spaced = pc.split_pattern(texts, " ").values
    return spaced.filter(pc.utf8_is_alpha(spaced))


def measure_growth(pieces: Sequence[pa.Array]) -> Growth:
    """The power comes from the whole text beside its first half."""
    words = pa.chunked_array(map(words_of, pieces))
    counts = words.value_counts()
    power = math.log2(max(1, len(counts)) / max(1, len(words[: len(words) // 2].unique())))
    return Growth(len(counts), power, counts.field("values").filter(pc.equal(counts.field("counts"), 1)))


def with_new_words(texts: pa.Array, copy: int, growth: Growth) -> pa.Array:
    """The texts, with an ending that is this copy's own on some of their rare words."""
    lists = pc.split_pattern(texts, " ")
    rare = to_numpy(pc.indices_nonzero(pc.is_in(lists.values, growth.rare))).astype(np.int64)
    chosen = rare[random_numbers(copy, "rare", len(rare)) / 2.0**64 < growth.respelled_share(copy)]
    ending, nothing = as_text_array([_ending(copy), ""])
    respelled = pc.binary_join_element_wise(lists.values.take(to_arrow(chosen)), ending, nothing)
    places = np.arange(len(lists.values))
    places[chosen] = len(places) + np.arange(len(chosen))
    words = pa.concat_arrays([lists.values, respelled]).take(to_arrow(places))
    return pc.binary_join(pa.LargeListArray.from_arrays(lists.offsets, words), as_text_array([" "])[0])


def _ending(copy: int) -> str:
    """A `q`, which few words end in, and the copy's number in letters."""
    higher, last = divmod(copy, len(ascii_lowercase))
    return (_ending(higher) if higher else "q") + ascii_lowercase[last]
