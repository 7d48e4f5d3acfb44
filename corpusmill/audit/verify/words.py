"""Texts as numbered words, blind to case, accents, punctuation and spacing.

This spells the builders' idea of a word out again, from Python's Unicode tables. Where the two differ, as on
the vowel points of Hebrew and Arabic, this one tells more words apart, and so finds less.
"""

import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.core.arrays import (
    Ids,
    Ragged,
    Texts,
    as_text_array,
    offsets_of,
    text_buffers,
    texts_from,
    to_arrow,
    to_numpy,
)

_FOLD_ASCII = bytes(
    byte if byte > 127 else ord(chr(byte).lower()) if chr(byte).isalnum() else 32 for byte in range(256)
)
_A_WORD_EACH = ("CJK UNIFIED", "CJK COMPATIBILITY IDEOGRAPH", "HIRAGANA ", "KATAKANA ")
_MARK_ENDS_A_WORD = ("THAI", "LAO", "MYANMAR", "KHMER")
_IGNORED = frozenset(map(chr, [*range(0x300, 0x370), 0x3099, 0x309A, *range(0xFE00, 0xFE10)]))


@dataclass(frozen=True)
class Lexicon:
    """The words of the texts that are searched for, numbered from 1. Any other word is 0."""

    words: pa.Array
    skipped: frozenset[str]  # read as if they were not there

    @classmethod
    def of(cls, texts: Texts, skipped: Collection[str] = ()) -> "Lexicon":
        return cls(pc.unique(_words_of_runs(_runs(texts)[1])[0]), frozenset(skipped))

    def numbered(self, texts: Texts) -> Ragged:
        """Each text's words. The texts may be cut inside a character."""
        runs, distinct = _runs(texts)
        words, offsets = _words_of_runs(distinct)
        numbers = _places(words, self.words) + 1
        is_read = _places(words, as_text_array(["", *self.skipped])) < 0
        return expanded(runs, Ragged(numbers[is_read], offsets_of(is_read)[offsets]))


def expanded(rows: Ragged, table: Ragged) -> Ragged:
    """The rows, with each number replaced by that row of the table."""
    parts = table.take(rows.ids)
    return Ragged(parts.ids, parts.offsets[rows.offsets])


def _runs(texts: Texts) -> tuple[Ragged, pa.Array]:
    """Cut at ASCII's spaces and punctuation: each text's runs, as places among the distinct ones."""
    data, offsets = text_buffers(texts)
    folded = texts_from(np.frombuffer(data.tobytes().translate(_FOLD_ASCII), np.uint8), offsets)
    runs = pc.ascii_split_whitespace(folded)
    encoded = runs.flatten().dictionary_encode()
    return Ragged(to_numpy(encoded.indices), to_numpy(runs.offsets).astype(np.int64)), encoded.dictionary


def _words_of_runs(runs: pa.Array) -> tuple[pa.Array, Ids]:
    """Their words end to end, some of them empty, and the offsets. Only a run beyond ASCII takes work."""
    is_wide = pc.invert(pc.string_is_ascii(runs))
    wide = (run.decode(errors="replace") for run in runs.filter(is_wide).view(pa.large_binary()).to_pylist())
    folded = as_text_array(["".join(map(_fold, run)) for run in wide])
    words = pc.ascii_split_whitespace(pc.replace_with_mask(runs, is_wide, folded))
    return words.flatten(), to_numpy(words.offsets).astype(np.int64)


@cache
def _fold(character: str) -> str:
    folded = ""
    for part in unicodedata.normalize("NFKD", character).lower().replace("ς", "σ"):
        category, name = unicodedata.category(part), unicodedata.name(part, "")
        if part in _IGNORED or category == "Cf":
            continue
        if category[0] not in "LNM" or (category[0] == "M" and name.startswith(_MARK_ENDS_A_WORD)):
            folded += " "
        else:
            folded += f" {part} " if name.startswith(_A_WORD_EACH) else part
    return folded


def _places(words: pa.Array, among: pa.Array) -> Ids:
    """-1 for a word that is not among them."""
    absent = to_arrow(np.array([-1], np.int32))[0]
    return to_numpy(pc.index_in(words, value_set=among).fill_null(absent))
