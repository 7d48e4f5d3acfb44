"""Run a SentencePiece .model file. This is the only module that needs sentencepiece and protobuf."""

import hashlib
import re

import pyarrow as pa
import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from corpusmill.core.arrays import Ragged

# Other user-defined symbols, such as digits or newlines, are ordinary text.
_MARKER = re.compile(r"<\|.+\|>|<(start|end)_of_\w+>")
# Control characters that are no white space, which normalizers would change.
_ALIAS_CHARACTERS = [chr(code) for code in (*range(0x01, 0x09), *range(0x0E, 0x1C))]
_SHORTEST_ALIAS = len("<|end|>")


class SentencePieceEngine:
    """The `Engine` of a SentencePiece model."""

    cuts_at_spaces = False

    def __init__(self, definition: bytes) -> None:
        model = sentencepiece_model_pb2.ModelProto.FromString(definition)
        self.markers: dict[str, int] = {}
        for token, piece in enumerate(model.pieces):
            if piece.type == piece.USER_DEFINED and _MARKER.fullmatch(piece.piece):
                piece.type = piece.CONTROL  # which no text matches, even after normalization
            if piece.type == piece.CONTROL:
                self.markers[piece.piece] = token
        self._encoder = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
        for token in self.markers.values():
            model.pieces[token].type = model.SentencePiece.USER_DEFINED  # which decodes to its name
        self._decoder = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())
        self.size: int = len(model.pieces)
        self.unknown_id: int | None = self._encoder.unk_id()
        roles = {"bos": self._encoder.bos_id(), "eos": self._encoder.eos_id(), "pad": self._encoder.pad_id()}
        self.roles: dict[str, int] = {role: token for role, token in roles.items() if token >= 0}

    def encode(self, texts: pa.Array) -> Ragged:
        """Return the ids of each text."""
        return Ragged.from_lists(self._encoder.encode(texts.to_pylist(), num_threads=1) if len(texts) else [])

    def decode(self, ids: list[int]) -> str:
        """Return the text of the ids, markers included."""
        return str(self._decoder.decode(ids)) if ids else ""

    def piece(self, token: int) -> bytes:
        """Return the bytes that one id stands for."""
        name: str = self._decoder.id_to_piece(token)
        return (
            bytes([int(name[3:5], 16)]) if self._decoder.is_byte(token) else name.replace("▁", " ").encode()
        )


def model_with_aliases(definition: bytes, secret: bytes) -> tuple[bytes, dict[str, tuple[str, int]]]:
    """Return a model whose markers are matched under secret names, and each marker's alias and id.

    A Unigram model scores a marker by its length, and the rounding of the running score settles ties
    later in the text. So an alias keeps its marker's length, and is made of control characters.
    """
    model = sentencepiece_model_pb2.ModelProto.FromString(definition)
    aliases = {}
    for token, piece in enumerate(model.pieces):
        name = piece.piece
        if piece.type == piece.CONTROL or (piece.type == piece.USER_DEFINED and _MARKER.fullmatch(name)):
            draws = hashlib.shake_256(secret + name.encode()).digest(max(len(name), _SHORTEST_ALIAS))
            piece.piece = "".join(_ALIAS_CHARACTERS[draw % len(_ALIAS_CHARACTERS)] for draw in draws)
            piece.type = piece.USER_DEFINED
            aliases[name] = piece.piece, token
    return model.SerializeToString(), aliases
