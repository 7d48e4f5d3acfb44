"""The first tokens of each document, without encoding the rest of it.

GPT-2's pattern always ends a word just before a space or LF that follows a non-space character, so a
head cut there has the tokens of the whole text. Other cuts are wrong, and other tokenizers get it whole.
"""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids, slices, text_buffers
from corpusmill.tokens.tokenizer import Tokenizer

_BYTES_PER_TOKEN = 5.5  # enough for most English at the first try
_LOOKAHEAD = 24  # bytes searched for a place to cut

# Bytes that can't be the last of a white-space character in UTF-8.
_ENDS_WORD = np.ones(256, bool)
_ENDS_WORD[[*range(0x21), *range(0x80, 0x8F), 0x9F, 0xA0, 0xA8, 0xA9, 0xAF]] = False


def first_tokens(
    tokenizer: Tokenizer, texts: pa.Array, count: int
) -> tuple[NDArray[np.int32], NDArray[np.intp]]:
    """The first `count` ids of each text that has as many, and the indices of those texts."""
    data, offsets = text_buffers(texts)
    found: list[tuple[Ids, Ids]] = []
    pending = np.arange(len(texts))
    size = int(count * _BYTES_PER_TOKEN) if tokenizer.cuts_at_spaces else len(data)
    while not found or len(pending):
        starts, ends = offsets[pending], offsets[pending + 1]
        cuts = np.maximum(_cuts(data, starts + size, ends), starts)  # no cut: nothing, this round
        heads = tokenizer.encode(slices(data, starts, cuts))
        enough = heads.lengths >= count
        found.append((pending[enough], heads.ids[heads.offsets[:-1][enough, None] + np.arange(count)]))
        pending, size = pending[~enough & (cuts < ends)], size * 3
    rows, tokens = (np.concatenate(parts) for parts in zip(*found, strict=True))
    order = np.argsort(rows)
    return tokens[order], rows[order]


def _cuts(data: NDArray[np.uint8], targets: Ids, ends: Ids) -> Ids:
    """A safe cut just after each target, or the text's end if that is near. -1 where there is neither."""
    cuts = ends.copy()
    far = np.flatnonzero(targets + _LOOKAHEAD < ends)
    nearby = data[targets[far, None] + np.arange(-1, _LOOKAHEAD)]
    safe = ((nearby[:, 1:] == ord(" ")) | (nearby[:, 1:] == ord("\n"))) & _ENDS_WORD[nearby[:, :-1]]
    cuts[far] = np.where(safe.any(axis=1), targets[far] + safe.argmax(axis=1), -1)
    return cuts
