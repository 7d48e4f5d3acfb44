"""What the BPE trainer reads of a piece: its texts, with overlong words cut short.

A trainer goes through a whole word for each merge in it, so one line of DNA would stall it.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.core.arrays import as_text_array, text_buffers, to_arrow
from corpusmill.core.long_words import MAX_WORD_CHARACTERS
from corpusmill.core.snapshots import Piece
from corpusmill.tokens.disputed import NEW_LETTERS, rows_with
from corpusmill.tokens.splits import PATTERNS

_BLOCK = MAX_WORD_CHARACTERS // 4  # bytes: half of a long word always covers a whole block
_SAMPLED_TEXTS, _SAMPLED_CHARACTERS = 64, 500
# What a word of white space can hold. Under o200k, a word may also end in a mix of newlines and slashes.
_BLANK = "/" + "".join(filter(str.isspace, map(chr, range(0x3001))))
_IS_BLANK_BYTE = np.isin(np.arange(256), list(_BLANK.encode()))


@dataclass(frozen=True)
class TrainingText:
    texts: pa.Array
    cut_words: int
    mark_share: float  # of combining marks, among the characters of a sample
    has_disputed: bool  # whether gigatoken would find other words in it than `tokenizers`


def training_text(split: str, piece: Piece) -> TrainingText:
    texts = piece.texts()
    sample = texts.take(to_arrow(np.arange(0, len(texts), -(-len(texts) // _SAMPLED_TEXTS))))
    sample = pc.utf8_slice_codeunits(sample, 0, _SAMPLED_CHARACTERS)
    marks = pc.sum(pc.count_substring_regex(sample, r"\p{M}")).as_py()
    cut = {row: list(_parts(texts[row].as_py(), split)) for row in _may_have_long_words(texts)}
    if cut := {row: parts for row, parts in cut.items() if len(parts) > 1}:
        whole = texts.take(to_arrow(np.delete(np.arange(len(texts)), list(cut))))
        texts = pa.concat_arrays([whole, *map(as_text_array, cut.values())])
    return TrainingText(
        texts,
        sum(len(parts) - 1 for parts in cut.values()),
        marks / max(1, pc.sum(pc.utf8_length(sample)).as_py()),
        len(rows_with(NEW_LETTERS, texts)) > 0,
    )


def _may_have_long_words(texts: pa.Array) -> list[int]:
    """The rows with a whole block that has no gap in it, or that may be all gap."""
    data, offsets = text_buffers(texts)
    blocks = data[: len(data) - len(data) % _BLOCK].reshape(-1, _BLOCK)
    gapless = np.arange(len(blocks))
    for width in (_BLOCK // 32, _BLOCK):  # a glance rules out nearly all
        start = blocks[gapless, :width]
        gapless = gapless[~((start == ord(" ")) | (start == ord("\n"))).any(axis=1)]
    blank = np.flatnonzero(_IS_BLANK_BYTE[blocks[:, :16]].all(axis=1))
    blank = blank[_IS_BLANK_BYTE[blocks[blank]].all(axis=1)]
    rows = np.unique(np.searchsorted(offsets, np.append(gapless, blank) * _BLOCK, side="right") - 1)
    return [int(row) for row in rows if offsets[row + 1] - offsets[row] > MAX_WORD_CHARACTERS]


def _parts(text: str, split: str) -> Iterator[str]:
    """The text, broken after the start of each long word, and without the rest of that word."""
    import regex

    start = 0
    for word in regex.finditer(PATTERNS[split], text):
        if word.end() - word.start() > MAX_WORD_CHARACTERS:
            yield text[start : word.start() + MAX_WORD_CHARACTERS]
            start = word.end()
    yield text[start:]
