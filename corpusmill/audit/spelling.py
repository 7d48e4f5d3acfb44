"""The bytes that each id stands for, so that ids can be read and searched one by one."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from corpusmill.core.arrays import Ids, Ragged, offsets_of, texts_from, to_arrow
from corpusmill.tokens.tokenizer import Tokenizer

_BYTE_PIECE = re.compile(rb"<0x([0-9A-F]{2})>")
_UNKNOWN = (b"<unk>", b"<|unk|>", b"[UNK]")


@dataclass(frozen=True)
class Spelling:
    tokenizer: Tokenizer

    @cached_property
    def pieces(self) -> list[bytes]:
        """By id. A marker is spelled by its name."""
        vocabulary = self.tokenizer.vocabulary()
        pieces = [vocabulary.piece(token) for token in range(self.tokenizer.vocab_size)]
        if self.tokenizer.kind != "huggingface":
            return pieces
        pieces = [bytes.fromhex(m[1].decode()) if (m := _BYTE_PIECE.fullmatch(p)) else p for p in pieces]
        if any(b" " in piece for piece in pieces):
            return pieces
        # A vocabulary without spaces marks where its words end, or where they go on.
        if any(piece.endswith(b"</w>") for piece in pieces):
            return [piece.replace(b"</w>", b" ") for piece in pieces]
        return [piece[2:] if piece.startswith(b"##") else b" " + piece for piece in pieces]

    @cached_property
    def unknown_ids(self) -> set[int]:
        return {token for token, piece in enumerate(self.pieces) if piece.strip() in _UNKNOWN}

    @cached_property
    def widths(self) -> Ids:
        return np.array([len(piece) for piece in self.pieces])

    def of(self, ids: Ids) -> list[bytes]:
        """An id outside the vocabulary is spelled `<id 70000>`."""
        size = len(self.pieces)
        return [self.pieces[token] if 0 <= token < size else b"<id %d>" % token for token in ids.tolist()]

    def of_rows(self, rows: Ragged) -> pa.Array:
        """The bytes of each row. An id outside the vocabulary raises `IndexError`."""
        _, offsets, data = self._table.take(to_arrow(rows.ids)).buffers()
        bounds = np.frombuffer(offsets, np.int64)[rows.offsets]
        return texts_from(np.frombuffer(data, np.uint8), bounds).view(pa.large_binary())

    @cached_property
    def _table(self) -> pa.Array:
        data = np.frombuffer(b"".join(self.pieces), np.uint8)
        return texts_from(data, offsets_of(self.widths))
