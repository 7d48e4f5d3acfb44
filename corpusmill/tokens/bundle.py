"""The engine for an ASCII vocab bundle."""

import pyarrow as pa

from corpusmill.ascii import encoding
from corpusmill.ascii.vocabulary import SPECIAL_TOKENS, parse_vocabulary
from corpusmill.core.arrays import Ragged


class BundleEngine:
    # White space ends a run of letters and a number, so the ids of a head cut there start the text's ids.
    cuts_at_spaces = True
    unknown_id: int | None = None  # folding turns other characters into spaces

    def __init__(self, definition: bytes) -> None:
        self._vocabulary = parse_vocabulary(definition)
        self.size = len(self._vocabulary)
        self.markers = {name: self._vocabulary.ids[name] for name in SPECIAL_TOKENS}
        self.roles = {role: self.markers[f"<{role}>"] for role in ("bos", "eos", "pad")}

    def encode(self, texts: pa.Array) -> Ragged:
        return encoding.encode(self._vocabulary, texts)

    def decode(self, ids: list[int]) -> str:
        return encoding.decode(self._vocabulary, ids)

    def piece(self, token: int) -> bytes:
        return self._vocabulary.tokens[token].encode()
