"""Read a tokenizer.json, and run it on `tokenizers`, which is the reference for its ids."""

import hashlib
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any, cast

import orjson
import pyarrow as pa
import tokenizers
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from corpusmill.core.arrays import Ragged, batches
from corpusmill.core.errors import CorpusmillError, first_line
from corpusmill.core.files import read_json
from corpusmill.settings.base import USUAL_NAMES

_BYTES_AT_ONCE = 1 << 20  # `tokenizers` keeps about 100 bytes for each token
_BPE_OPTIONS = "unk_token continuing_subword_prefix end_of_word_suffix fuse_unk byte_fallback ignore_merges"
_TOKEN_OPTIONS = "single_word lstrip rstrip normalized special"

# vocab.json and merges.txt don't say how text is split. These classes of `transformers` split as GPT-2 does.
_GPT2_LIKE = ("GPT2", "GPTNeoX", "Roberta", "Bart", "Longformer", "LED", "Deberta", "CodeGen", "Whisper")
_USUAL_MARKERS = (*(name for names in USUAL_NAMES.values() for name in names), "<unk>", "<|unk|>", "<mask>")
_MOST_SPARE_ENTRIES = 8  # that are no markers either; RoBERTa pads its vocabulary with three


@cache
def byte_characters() -> list[str]:
    """Return how a byte-level vocabulary spells each byte: as itself if visible, else from U+0100 on."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    hidden = [byte for byte in range(256) if byte not in visible]
    return [chr(byte if byte in visible else 0x100 + hidden.index(byte)) for byte in range(256)]


_SPELLED = frozenset(byte_characters())
_BYTE_OF = {ord(character): byte for byte, character in enumerate(byte_characters())}


class ReferenceEngine:
    """The `Engine` of a tokenizer.json."""

    def __init__(self, definition: bytes) -> None:
        self._definition = definition
        parsed = parse(definition)
        self.markers = {t["content"]: t["id"] for t in parsed["added_tokens"] if t["special"]}
        self.roles: dict[str, int] = {}
        self.cuts_at_spaces = _splits_like_gpt2(parsed)
        self.unknown_id = _unknown_id(parsed)
        self._skipped_bytes = _skipped_bytes(parsed)
        self._marker_names = {token: name for name, token in self.markers.items()}
        self._is_byte_level = "ByteLevel" in str(parsed.get("decoder"))
        self._encoder = _build(hide_markers(parsed))
        self._encoder.encode_special_tokens = True
        self.size = vocabulary_size(parsed)
        if "merges" in parsed["model"]:  # as JSON they take a tenth of the memory
            parsed["model"]["merges"] = orjson.Fragment(orjson.dumps(parsed["model"]["merges"]))
        self.parsed = parsed  # with its markers hidden, which spares the fast engine a second parse

    def encode(self, texts: pa.Array) -> Ragged:
        parts = []
        for batch in batches(texts, _BYTES_AT_ONCE):
            encodings = self._encoder.encode_batch_fast(batch.to_pylist(), add_special_tokens=False)
            parts.append(Ragged.from_lists([encoding.ids for encoding in encodings]))
        return Ragged.concatenate(parts)

    def lost_share(self, sample: Iterable[str]) -> float:
        """Measure the share of tokens lost by a BPE with no unknown token, which skips what it lacks."""
        texts = list(sample) if self._skipped_bytes else []  # most tokenizers spare the reading
        if self._skipped_bytes.isdisjoint("".join(texts).encode()):
            return 0.0
        parsed = parse(self._definition)
        model = parsed["model"]
        model["unk_token"] = name = f"<{hashlib.sha256(self._definition).hexdigest()}>"
        model["vocab"][name] = unknown = max(model["vocab"].values()) + 1
        model["fuse_unk"], parsed["added_tokens"] = False, []
        ids = [token for encoding in _build(parsed).encode_batch_fast(texts) for token in encoding.ids]
        return ids.count(unknown) / max(1, len(ids))

    def decode(self, ids: list[int]) -> str:
        names, decoder = [name for name in map(self._name, ids) if name], self._encoder.decoder
        return str(decoder.decode(names)) if decoder else " ".join(names)

    def _name(self, token: int) -> str:
        return self._marker_names.get(token) or self._encoder.id_to_token(token) or ""

    def piece(self, token: int) -> bytes:
        name = self._name(token)
        if self._is_byte_level and token not in self._marker_names and _SPELLED.issuperset(name):
            return name.translate(_BYTE_OF).encode("latin-1")
        return name.replace("▁", " ").encode()


def parse(definition: bytes) -> dict[str, Any]:
    """Parse a definition, and remove what would cut, pad or randomize a text's ids."""
    parsed: dict[str, Any] = orjson.loads(definition.removeprefix(b"\xef\xbb\xbf"))
    parsed |= {"truncation": None, "padding": None, "post_processor": None}
    parsed.setdefault("added_tokens", [])
    if parsed["model"].get("dropout"):
        parsed["model"]["dropout"] = None
    return parsed


def hide_markers(parsed: dict[str, Any]) -> dict[str, Any]:
    """Rename the special tokens, ids kept, so that the model can't match one that a text spells out.

    `encode_special_tokens` is not enough: a Unigram model has `</s>` among its own pieces.
    It changes `parsed` and returns it.
    """
    names = [token["content"] for token in parsed["added_tokens"] if token["special"]]
    _rename(parsed, {name: f"<{hashlib.sha256(name.encode()).hexdigest()}>" for name in names})
    return parsed


def json_with_aliases(
    definition: bytes, secret: bytes, looks_like_marker: Callable[[str], object]
) -> tuple[bytes, dict[str, tuple[str, int]]]:
    """Return a definition whose markers are matched under secret names, and each marker's alias and id."""
    parsed = parse(definition)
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
    entries = hidden.keys() & model["vocab"].keys()
    for name in entries:
        model["vocab"][hidden[name]] = model["vocab"].pop(name)
    if entries and "merges" in model:
        model["merges"] = [
            (left, right)
            for left, right in _pairs(model["merges"])
            if not (left + right in entries or left in entries or right in entries)
        ]


def _pairs(merges: list[Any]) -> list[Any]:
    """Return the merges as tuples. A file has each as `"a b"` or as `["a", "b"]`."""
    if merges and isinstance(merges[0], str):
        return [tuple(merge.split(" ")) for merge in merges]
    return list(map(tuple, merges))


def _build(parsed: dict[str, Any]) -> tokenizers.Tokenizer:
    model = parsed["model"]
    if "merges" not in model or model.get("type", "BPE") != "BPE":
        return tokenizers.Tokenizer.from_buffer(orjson.dumps(parsed))
    # A BPE loads about twice as fast from Python's objects as from JSON.
    rest = parsed | {"model": {"type": "BPE", "vocab": {}, "merges": []}, "added_tokens": []}
    built = tokenizers.Tokenizer.from_buffer(orjson.dumps(rest))
    options = {key: model[key] for key in _BPE_OPTIONS.split() if model.get(key) is not None}
    built.model = models.BPE(model["vocab"], _pairs(model["merges"]), **options)
    built.add_tokens(
        [
            AddedToken(token["content"], **{key: token[key] for key in _TOKEN_OPTIONS.split()})
            for token in parsed["added_tokens"]
        ]
    )
    return built


def _unknown_id(parsed: dict[str, Any]) -> int | None:
    model = parsed["model"]
    if isinstance(model["vocab"], list):
        return cast("int | None", model.get("unk_id"))
    if not missing_bytes(parsed):  # nothing is unknown, though the token may have another job
        return None
    return cast("int | None", model["vocab"].get(model.get("unk_token")))


def vocabulary_size(parsed: dict[str, Any]) -> int:
    """Return the highest id plus one, added tokens included."""
    vocab = parsed["model"]["vocab"]
    last = len(vocab) - 1 if isinstance(vocab, list) else max(vocab.values())
    return int(max([last, *(token["id"] for token in parsed["added_tokens"])])) + 1


def missing_bytes(parsed: dict[str, Any]) -> set[int]:
    """Find the bytes that have no entry of their own. Only a byte-level model has any such entries."""
    if "ByteLevel" not in str(parsed.get("pre_tokenizer")):
        return set(range(256))
    return {byte for byte, name in enumerate(byte_characters()) if name not in parsed["model"]["vocab"]}


def _skipped_bytes(parsed: dict[str, Any]) -> set[int]:
    """Find the bytes that the model may skip. A text with none of them loses nothing."""
    if "merges" not in parsed["model"] or _unknown_id(parsed) is not None:
        return set()
    missing = missing_bytes(parsed)
    return set(range(256)) if missing and parsed.get("normalizer") else missing  # it may write any byte


def _splits_like_gpt2(parsed: dict[str, Any]) -> bool:
    """Return whether GPT-2's pattern alone splits the text, and a plain BPE encodes each part by itself."""
    splitter = parsed.get("pre_tokenizer") or {}
    return (
        parsed.get("normalizer") is None
        and splitter.get("type") == "ByteLevel"
        and splitter.get("use_regex", True)
        and all(token["special"] for token in parsed["added_tokens"])
    )


def joined_definition(folder: Path, config: dict[str, Any]) -> bytes:
    """Make the tokenizer.json of a byte-level BPE that was saved as vocab.json and merges.txt.

    `config` is the folder's tokenizer_config.json, with its special_tokens_map.json.
    """
    saved_as = str(config.get("tokenizer_class", "GPT2"))
    if not saved_as.startswith((*_GPT2_LIKE, "PreTrained")):
        raise _unusable(folder, f"a {saved_as} does not split text as GPT-2 does")
    vocab = read_json(folder / "vocab.json")
    try:
        has_ascii = vocab.keys() >= set(byte_characters()[0x20:0x7F])
        if not has_ascii or any(name.endswith("</w>") for name in vocab):
            raise ValueError("its entries are not those of a byte-level BPE")
        lines = (folder / "merges.txt").read_text("utf-8-sig").split("\n")
        lines = [line.strip(" \t") for line in lines]
        merges = [line.partition(" ")[::2] for line in lines if line and not line.startswith("#version")]
        added = _added_tokens(folder, config)
        made = {*byte_characters(), *map("".join, merges), *added}
        if sum(name not in made and name[:1] not in "<[" for name in vocab) > _MOST_SPARE_ENTRIES:
            raise ValueError("no merge makes many of the entries, so merges.txt may be cut off")
        # In the model too, or `tokenizers` would number them afresh.
        tokenizer = tokenizers.Tokenizer(
            models.BPE(vocab | {name: token for name, (token, _) in added.items()}, merges)
        )
    except CorpusmillError:
        raise
    except Exception as error:  # the compiled library raises bare Exceptions
        raise _unusable(folder, first_line(error)) from None
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")))
    tokenizer.decoder = decoders.ByteLevel()
    named = [*(value for key, value in config.items() if key.endswith("_token")), *_listed(config)]
    markers = [*(name for name in named if isinstance(name, str)), *(n for n in _USUAL_MARKERS if n in vocab)]
    special = {name: is_special for name, (_, is_special) in added.items()} | dict.fromkeys(markers, True)
    tokenizer.add_tokens(
        [AddedToken(name, special=value, normalized=False) for name, value in special.items()]
    )
    return str(tokenizer.to_str()).encode()


def _added_tokens(folder: Path, config: dict[str, Any]) -> dict[str, tuple[int, bool]]:
    """Return each added token's id, and whether it is marked as special."""
    older = read_json(file) if (file := folder / "added_tokens.json").is_file() else {}
    newer = config.get("added_tokens_decoder", {})
    return {name: (token, False) for name, token in older.items()} | {
        entry["content"]: (int(token), bool(entry.get("special"))) for token, entry in newer.items()
    }


def _listed(config: dict[str, Any]) -> list[Any]:
    listed = config.get("additional_special_tokens") or config.get("extra_special_tokens") or []
    entries = listed.values() if isinstance(listed, dict) else listed
    return [entry.get("content") if isinstance(entry, dict) else entry for entry in entries]


def _unusable(folder: Path, reason: str) -> CorpusmillError:
    return CorpusmillError(
        f"The vocab.json and merges.txt in {folder.as_posix()} can't be used ({reason}). Load the folder "
        "with `AutoTokenizer`, and call `save_pretrained` to give it a tokenizer.json."
    )
