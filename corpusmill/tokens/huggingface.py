"""The two engines for a tokenizer.json: `tokenizers` as the reference, and gigatoken for speed."""

import hashlib
from collections.abc import Callable
from functools import cached_property
from typing import Any, cast

import numpy as np
import orjson
import pyarrow as pa
import tokenizers

from corpusmill.core.arrays import Ragged, text_buffers
from corpusmill.core.byte_level import byte_characters

_REFERENCE_BATCH = 256  # texts a call: `tokenizers` keeps about 100 bytes for each token
_SPELLED = frozenset(byte_characters())
_BYTE_OF = {ord(character): byte for byte, character in enumerate(byte_characters())}


def _parse(definition: bytes) -> dict[str, Any]:
    """The definition, less what would cut, pad or randomize a text's ids."""
    parsed: dict[str, Any] = orjson.loads(definition.removeprefix(b"\xef\xbb\xbf"))
    parsed |= {"truncation": None, "padding": None, "post_processor": None}
    parsed.setdefault("added_tokens", [])
    if parsed["model"].get("dropout"):
        parsed["model"]["dropout"] = None
    return parsed


def _hide_markers(parsed: dict[str, Any]) -> None:
    """Rename the special tokens, ids kept, so that the model can't match one that a text spells out.

    `encode_special_tokens` is not enough: a Unigram model has `</s>` among its own pieces.
    """
    names = [token["content"] for token in parsed["added_tokens"] if token["special"]]
    _rename(parsed, {name: f"<{hashlib.sha256(name.encode()).hexdigest()}>" for name in names})


def with_aliases(
    definition: bytes, secret: bytes, looks_like_marker: Callable[[str], object]
) -> tuple[bytes, dict[str, tuple[str, int]]]:
    """A definition whose markers are matched under secret names, and each marker's alias and id."""
    parsed = _parse(definition)
    model, aliases = parsed["model"], {}
    for token in parsed["added_tokens"]:
        name = token["content"]
        is_unknown = name == model.get("unk_token") or token["id"] == model.get("unk_id")
        if (token["special"] or looks_like_marker(name)) and not is_unknown:
            aliases[name] = f"<{hashlib.sha256(secret + name.encode()).hexdigest()[:20]}>", token["id"]
            token["special"] = False
    _rename(parsed, {name: alias for name, (alias, _) in aliases.items()})
    return orjson.dumps(parsed), aliases


def _rename(parsed: dict[str, Any], hidden: dict[str, str]) -> None:
    model = parsed["model"]
    for token in parsed["added_tokens"]:
        token["content"] = hidden.get(token["content"], token["content"])
    if model.get("unk_token") in hidden:
        model["unk_token"] = hidden[model["unk_token"]]
    if isinstance(model["vocab"], list):
        model["vocab"] = [[hidden.get(piece, piece), score] for piece, score in model["vocab"]]
        return
    for name in hidden.keys() & model["vocab"].keys():
        model["vocab"][hidden[name]] = model["vocab"].pop(name)
    if "merges" in model:
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        model["merges"] = [
            (left, right)
            for left, right in pairs
            if not (left + right in hidden or left in hidden or right in hidden)
        ]


class ReferenceEngine:
    def __init__(self, definition: bytes) -> None:
        self._definition = definition
        parsed = _parse(definition)
        self.markers = {t["content"]: t["id"] for t in parsed["added_tokens"] if t["special"]}
        self.roles: dict[str, int] = {}
        self.cuts_at_spaces = _splits_like_gpt2(parsed)
        self.unknown_id = _unknown_id(parsed)
        self.may_skip = "merges" in parsed["model"] and self.unknown_id is None and not _has_all_bytes(parsed)
        self._marker_names = {token: name for name, token in self.markers.items()}
        self._is_byte_level = "ByteLevel" in str(parsed.get("decoder"))
        _hide_markers(parsed)
        self._encoder = tokenizers.Tokenizer.from_buffer(orjson.dumps(parsed))
        self._encoder.encode_special_tokens = True
        vocab = parsed["model"]["vocab"]
        last = len(vocab) - 1 if isinstance(vocab, list) else max(vocab.values())
        self.size: int = max([last, *(token["id"] for token in parsed["added_tokens"])]) + 1

    def encode(self, texts: pa.Array) -> Ragged:
        parts = []
        for start in range(0, len(texts), _REFERENCE_BATCH):
            batch = texts.slice(start, _REFERENCE_BATCH).to_pylist()
            encodings = self._encoder.encode_batch_fast(batch, add_special_tokens=False)
            parts.append(Ragged.from_lists([encoding.ids for encoding in encodings]))
        return Ragged.concatenate(parts)

    @cached_property
    def _decoder(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_buffer(orjson.dumps(_parse(self._definition)))

    def decode(self, ids: list[int]) -> str:
        return str(self._decoder.decode(ids, skip_special_tokens=False))

    def piece(self, token: int) -> bytes:
        name: str = self._marker_names.get(token) or self._encoder.id_to_token(token) or ""
        if self._is_byte_level and token not in self._marker_names and _SPELLED.issuperset(name):
            return name.translate(_BYTE_OF).encode("latin-1")
        return name.replace("▁", " ").encode()


def _unknown_id(parsed: dict[str, Any]) -> int | None:
    model = parsed["model"]
    if isinstance(model["vocab"], list):
        return cast("int | None", model.get("unk_id"))
    if _has_all_bytes(parsed):  # nothing is unknown, though the token may have another job
        return None
    return cast("int | None", model["vocab"].get(model.get("unk_token")))


def _has_all_bytes(parsed: dict[str, Any]) -> bool:
    return "ByteLevel" in str(parsed.get("pre_tokenizer")) and parsed["model"]["vocab"].keys() >= _SPELLED


def lost_share(definition: bytes, texts: list[str]) -> float:
    """The share of tokens lost to a BPE with no unknown token, which skips what it has no entry for."""
    parsed = _parse(definition)
    model = parsed["model"]
    model["unk_token"] = name = f"<{hashlib.sha256(definition).hexdigest()}>"
    model["vocab"][name] = unknown = max(model["vocab"].values()) + 1
    model["fuse_unk"], parsed["added_tokens"] = False, []
    encoder = tokenizers.Tokenizer.from_buffer(orjson.dumps(parsed))
    ids = [token for encoding in encoder.encode_batch_fast(texts) for token in encoding.ids]
    return ids.count(unknown) / max(1, len(ids))


def _splits_like_gpt2(parsed: dict[str, Any]) -> bool:
    """Whether GPT-2's pattern alone splits the text, and a plain BPE encodes each part by itself."""
    splitter = parsed.get("pre_tokenizer") or {}
    return (
        parsed.get("normalizer") is None
        and splitter.get("type") == "ByteLevel"
        and splitter.get("use_regex", True)
        and all(token["special"] for token in parsed["added_tokens"])
    )


class FastEngine:
    def __init__(self, definition: bytes) -> None:
        import gigatoken

        parsed = _parse(definition)
        _hide_markers(parsed)
        parsed["added_tokens"] = [token for token in parsed["added_tokens"] if not token["special"]]
        self._encoder = gigatoken.Tokenizer.from_json(orjson.dumps(parsed))

    def encode(self, texts: pa.Array) -> Ragged:
        import awkward as ak

        if len(texts) == 0:
            return Ragged.from_lists([])
        data, offsets = text_buffers(texts)
        characters = ak.contents.NumpyArray(data, parameters={"__array__": "char"})
        batch = ak.contents.ListOffsetArray(
            ak.index.Index64(offsets), characters, parameters={"__array__": "string"}
        )
        # The ordered map already fills the cores.
        rows = self._encoder.encode_batch(ak.Array(batch), parallel=False).layout
        return Ragged(np.asarray(rows.content.data).view(np.int32), np.asarray(rows.offsets.data))
