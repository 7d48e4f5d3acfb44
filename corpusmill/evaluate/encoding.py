"""What the models count in: a tokenizer's ids, or bytes in a project that has none."""

from dataclasses import dataclass

import numpy as np

from corpusmill.core.arrays import Ragged, Texts, text_buffers
from corpusmill.project.kinds.compare import BYTES
from corpusmill.tokens.tokenizer import Tokenizer


@dataclass(frozen=True)
class Encoding:
    tokenizer: Tokenizer | None

    @property
    def name(self) -> str:
        return self.tokenizer.path if self.tokenizer else BYTES

    @property
    def delimiter(self) -> int:
        """An id of our own, since a tokenizer need not have one."""
        return self.tokenizer.vocab_size if self.tokenizer else 256

    @property
    def vocab_size(self) -> int:
        return self.delimiter + 1

    def encode(self, texts: Texts) -> Ragged:
        """The delimiter, then the ids of the text."""
        if self.tokenizer:
            return self.tokenizer.encode(texts).delimited(self.delimiter, before=True)
        data, offsets = text_buffers(texts)
        return Ragged(data.astype(np.int32), offsets).delimited(self.delimiter, before=True)
