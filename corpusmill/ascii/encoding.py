"""Encode folded text with gigatoken, or with `tokenizers` if the two disagree on a sample."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import orjson
import tokenizers

from corpusmill.ascii.alphabet import ALPHABET
from corpusmill.ascii.folding import BOUNDARY, Bytes, fold_batch
from corpusmill.ascii.vocabulary import SPECIAL_TOKENS, Vocabulary
from corpusmill.core.arrays import Ids, Ragged, Texts
from corpusmill.core.byte_level import byte_characters
from corpusmill.core.engines import borrowed_engine
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.fallback import checked_engine

# gigatoken splits as GPT-2 does, which would cut `'sample` after `'s`. Folded text has no `&`.
_APOSTROPHE, _STAND_IN = "'", "&"
_SAMPLE_BYTES = 4000
_REFERENCE_BYTES = 1 << 18  # a call: `tokenizers` keeps about 100 bytes for each token


def encode(vocabulary: Vocabulary, texts: Texts) -> Ragged:
    """The int32 ids of each text."""
    ids = encode_folded(vocabulary, fold_batch(texts))
    bounds = np.flatnonzero(ids == BOUNDARY)
    return Ragged(ids[ids != BOUNDARY], bounds - np.arange(len(bounds)))


def encode_folded(vocabulary: Vocabulary, folded: Bytes) -> Ids:
    """The ids of a folded batch, in which each `BOUNDARY` stays as it is."""
    with borrowed_engine(vocabulary, lambda: _Encoder(vocabulary)) as encoder:
        return encoder.encode(folded.tobytes())


def decode(vocabulary: Vocabulary, ids: Ids | Sequence[int]) -> str:
    """The folded text, with special tokens by their names."""
    flat = np.asarray(ids, np.int64)
    if len(outside := flat[(flat < 0) | (flat >= len(vocabulary))]):
        raise CorpusmillError(
            f"The id {outside[0]} is outside this vocabulary of {len(vocabulary)} entries. "
            "Decode with the tokenizer that made the ids, and leave out masked labels."
        )
    return "".join(map(vocabulary.tokens.__getitem__, flat.tolist()))


class _Encoder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._definition = orjson.dumps(_byte_level(vocabulary))
        self._reference = tokenizers.Tokenizer.from_buffer(self._definition)
        self._encode: Callable[[bytes], Ids] | None = None
        self._lock = threading.Lock()  # threads share an encoder, which takes one call at a time

    def encode(self, folded: bytes) -> Ids:
        folded = folded.replace(_APOSTROPHE.encode(), _STAND_IN.encode())
        with self._lock:
            if self._encode is None:
                self._encode = self._choose(f"{ALPHABET}{'a' * 99}".encode() + folded[:_SAMPLE_BYTES])
            return self._encode(folded)

    def _choose(self, sample: bytes) -> Callable[[bytes], Ids]:
        fast = checked_engine(
            "vocab bundle",
            lambda: _gigatoken(self._definition),
            lambda fast: np.array_equal(fast(sample), self._encode_slowly(sample)),
        )
        return fast or self._encode_slowly

    def _encode_slowly(self, folded: bytes) -> Ids:
        parts, start = [], 0
        while start < len(folded):
            end = folded.find(BOUNDARY, start + _REFERENCE_BYTES) + 1 or len(folded)
            parts.append(np.array(self._reference.encode(folded[start:end].decode()).ids, np.int32))
            start = end
        return np.concatenate(parts)


def _gigatoken(definition: bytes) -> Callable[[bytes], Ids]:
    import gigatoken

    engine = gigatoken.Tokenizer.from_json(definition)
    return lambda folded: engine.encode(folded).view(np.int32)


def _byte_level(vocabulary: Vocabulary) -> dict[str, Any]:
    """The same ids as a byte-level BPE, the only kind that gigatoken runs.

    The bytes 0 to 3 take the special tokens' ids, so that `BOUNDARY` encodes to itself.
    """
    spelled = {name: chr(byte) for byte, name in enumerate(SPECIAL_TOKENS)} | {_APOSTROPHE: _STAND_IN}
    tokens = [spelled.get(token, token).translate(byte_characters()) for token in vocabulary.tokens]
    tokens += sorted(set(byte_characters()) - set(tokens))
    ids = {token: index for index, token in enumerate(tokens)}
    return {
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False},
        "model": {"type": "BPE", "vocab": ids, "merges": vocabulary.merges},
    }
