"""Rows of ids as text, fast enough to read a whole artifact."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from corpusmill.audit.spelling import Spelling
from corpusmill.audit.verify.text import is_lossless
from corpusmill.audit.verify.words import expanded
from corpusmill.core.arrays import Ragged, Texts, offsets_of, texts_from
from corpusmill.outputs.artifacts import Split
from corpusmill.tokens.tokenizer import Tokenizer

_BATCH_TOKENS = 1 << 19


class Decoder:
    """Markers and unknown tokens read as spaces. A text may be cut inside a character."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        spelling = Spelling(tokenizer)
        silent = spelling.unknown_ids | set(tokenizer.markers.values())
        pieces = [b" " if token in silent else piece for token, piece in enumerate(spelling.pieces)]
        self._bytes = Ragged(np.frombuffer(b"".join(pieces), np.uint8), offsets_of(list(map(len, pieces))))
        self._tokenizer = tokenizer
        self.is_lossless = is_lossless(tokenizer)

    def texts(self, rows: Ragged) -> pa.Array:
        spelled = expanded(rows, self._bytes)
        return texts_from(spelled.ids.view(np.uint8), spelled.offsets)

    def as_stored(self, texts: Texts) -> Texts:
        """What is left of the texts in an artifact of this tokenizer."""
        return texts if self.is_lossless else self.texts(self._tokenizer.encode(texts))


def placed_batches(split: Split, delimiter: int | None) -> Iterator[tuple[int, Ragged]]:
    """Whole rows, examples or documents, and the position of the first."""
    position = 0
    for batch in split.batches(delimiter, _BATCH_TOKENS):
        yield position, batch
        position += len(batch.ids)
