"""Run a SentencePiece .model file. sentencepiece and protobuf are optional, so they are imported late."""

import hashlib
import re
from typing import Any

import pyarrow as pa

from corpusmill.core.arrays import Ragged

# The other user-defined symbols of a SentencePiece model, such as digits or newlines, are ordinary text.
_MODEL_MARKER = re.compile(r"<\|.+\|>|<(start|end)_of_\w+>")
# Control characters that are no white space, which normalizers would change.
_ALIAS_CHARACTERS = [chr(code) for code in (*range(0x01, 0x09), *range(0x0E, 0x1C))]
_SHORTEST_ALIAS = len("<|end|>")


class SentencePieceEngine:
    """The `Engine` of a .model file."""

    cuts_at_spaces = False

    def __init__(self, definition: bytes) -> None:
        import sentencepiece

        model = _parse_model(definition)
        self.markers: dict[str, int] = {}
        for token, piece in enumerate(model.pieces):
            if _is_marker(piece):
                piece.type = piece.CONTROL  # which no text matches, even after normalization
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
        return Ragged.from_lists(self._encoder.encode(texts.to_pylist(), num_threads=1) if len(texts) else [])

    def decode(self, ids: list[int]) -> str:
        return str(self._decoder.decode(ids)) if ids else ""

    def piece(self, token: int) -> bytes:
        name: str = self._decoder.id_to_piece(token)
        return (
            bytes([int(name[3:5], 16)]) if self._decoder.is_byte(token) else name.replace("▁", " ").encode()
        )


def model_with_aliases(definition: bytes, secret: bytes) -> tuple[bytes, dict[str, tuple[str, int]]]:
    """Return a model whose markers are matched under secret names, and each marker's alias and id.

    A Unigram model scores a marker by its length, and the rounding of the running score settles ties
    later in the text. So an alias keeps its marker's length, and is made of control characters.
    """
    model = _parse_model(definition)
    aliases = {}
    for token, piece in enumerate(model.pieces):
        if _is_marker(piece):
            name = piece.piece
            draws = hashlib.shake_256(secret + name.encode()).digest(max(len(name), _SHORTEST_ALIAS))
            piece.piece = "".join(_ALIAS_CHARACTERS[draw % len(_ALIAS_CHARACTERS)] for draw in draws)
            piece.type = piece.USER_DEFINED
            aliases[name] = piece.piece, token
    return model.SerializeToString(), aliases


def _is_marker(piece: Any) -> bool:
    is_named_so = piece.type == piece.USER_DEFINED and _MODEL_MARKER.fullmatch(piece.piece)
    return bool(is_named_so or piece.type == piece.CONTROL)


def _parse_model(definition: bytes) -> Any:
    from sentencepiece import sentencepiece_model_pb2

    return sentencepiece_model_pb2.ModelProto.FromString(definition)
