"""Load any tokenizer behind one interface: a Hugging Face folder or file, a vocab bundle, or a .model.

A `Tokenizer` is plain data, so it pickles to any worker. Each process builds its own engines from it,
since `tokenizers` loses options when pickled.
"""

import gc
import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from corpusmill.bpe.gigatoken import FastEngine, checked_engine, release_engines
from corpusmill.bpe.tokenizer_json import ReferenceEngine, hide_markers, joined_definition, parse
from corpusmill.core.arrays import Ids, Ragged, Texts, as_text_array, offsets_of, texts_from, to_arrow
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import read_json, require
from corpusmill.core.snapshots import Snapshot
from corpusmill.settings.base import USUAL_NAMES
from corpusmill.settings.tokenizers import ACCEPTED, find_definition
from corpusmill.tokens.sentence_piece import SentencePieceEngine

EngineKind = Literal["huggingface", "bundle", "sentencepiece"]

_MAX_FILE_BYTES = 256 << 20
_MOST_UNKNOWN = 0.01  # the share of tokens past which a tokenizer is refused
_KNOWN_SCRIPT = "Name a tokenizer that knows the script, or train one with the `tokenizer` section."

_AWKWARD_TEXTS = (
    "",
    " Don't   I'LL\t'em\r\n\n  1234567 3.14\n",
    "naïve e\u0301 ﬁ Ａ 日本語 Привет नमस्ते 👩‍👩‍👧 \u00a0\u2028\x00\x1c\x85 x",
    "x  1 ²½ ٣٤ 5th 6.",
    "-" * 300 + " " * 70 + "a" * 200,
)
_SAMPLE_CHARACTERS = 1000  # of each sampled text: the reference engine is slow
_SAMPLED_PIECES = 32  # of a source, in the search for text that a tokenizer skips

_BYTE_PIECE = re.compile(rb"<0x([0-9A-F]{2})>")
_UNKNOWN = (b"<unk>", b"<|unk|>", b"[UNK]")


class Engine(Protocol):
    """The reference engine of a kind of tokenizer."""

    size: int
    markers: dict[str, int]
    roles: dict[str, int]  # bos, eos and pad, where the file itself names them
    unknown_id: int | None
    cuts_at_spaces: bool

    def encode(self, texts: pa.Array) -> Ragged:
        """Return the ids of each text."""

    def decode(self, ids: list[int]) -> str:
        """Return the text of the ids, markers included."""

    def piece(self, token: int) -> bytes:
        """Return the bytes that one id stands for."""


_engines: dict[str, Engine] = {}
_fast_engines: dict[str, FastEngine] = {}


@dataclass(frozen=True)
class Tokenizer:
    """A tokenizer of any kind. `load_tokenizer` makes one."""

    path: str
    kind: EngineKind
    sha256: str  # of `definition`
    definition: bytes = field(repr=False)  # tokenizer.json, vocab.json or the .model file
    config: dict[str, Any] = field(default_factory=dict, repr=False)  # with `chat_template`, if any
    markers: dict[str, int] = field(default_factory=dict, repr=False)  # tokens that no text encodes to
    roles: dict[str, int] = field(default_factory=dict)  # the ids of bos, eos and pad, where it has them
    vocab_size: int = 0
    cuts_at_spaces: bool = False  # whether a head that is cut before a space has the ids of the whole text
    fast: bool = False  # whether gigatoken encodes
    unknown_id: int | None = None  # None where every text has ids of its own

    def encode(self, texts: Texts) -> Ragged:
        """Return each text's int32 ids, with no BOS or EOS. A marker typed in a text stays ordinary text."""
        array = as_text_array(texts)
        return self.fast_engine().encode(array, self._reference) if self.fast else self._reference(array)

    def encode_delimited(self, texts: Texts, dtype: DTypeLike, *, before: bool = False) -> Ragged:
        """Encode and add the end-of-text id to each text, with no second copy of a long text's ids."""
        if not self.fast:
            return self.encode(texts).astype(dtype).delimited(self.eos_id, before=before)
        parts, firsts = self.fast_engine().encode_fragments(as_text_array(texts), self._reference)
        at_edge = np.zeros(firsts[-1], np.bool_)
        at_edge[firsts[:-1] if before else firsts[1:] - 1] = True

        def delimited(rest: NDArray[np.bool_]) -> Iterator[Ragged]:
            for part in parts:
                where, rest = np.split(rest, [len(part)])
                yield part.astype(dtype).delimited(self.eos_id, before=before, where=where)

        return Ragged.collect(delimited(at_edge)).joined(firsts).astype(dtype)

    def _reference(self, texts: pa.Array) -> Ragged:
        return self.vocabulary().encode(texts)

    def expect(self, text_bytes: int) -> None:
        """Say how much text this process is about to encode. Only the speed depends on it."""
        if self.fast:
            self.fast_engine().expect(text_bytes)

    def decode(self, ids: Ids | Sequence[int]) -> str:
        """Return the text of the ids, markers included."""
        return self.vocabulary().decode(np.asarray(ids).tolist())

    def vocabulary(self) -> Engine:
        """Return the reference engine, which is built once in each process."""
        if self.sha256 not in _engines:
            _engines[self.sha256] = _open_engine(self.kind, self.definition)
        return _engines[self.sha256]

    def fast_engine(self) -> FastEngine:
        """Return the engine on gigatoken, which is built once in each process."""
        if self.sha256 not in _fast_engines:
            # A worker process has no reference engine, and seldom needs one.
            parsed = getattr(_engines.get(self.sha256), "parsed", None)
            _fast_engines.setdefault(self.sha256, FastEngine(parsed or hide_markers(parse(self.definition))))
        return _fast_engines[self.sha256]

    @property
    def id_dtype(self) -> np.dtype[Any]:
        """The type in which our own formats store its ids."""
        return np.dtype("<u2" if self.vocab_size <= 1 << 16 else "<i4")

    @property
    def eos_id(self) -> int:
        """The end-of-text id. A tokenizer that has none raises a `CorpusmillError`."""
        if "eos" not in self.roles:
            raise CorpusmillError(
                f"{self.path} has no end-of-text token. Name its folder, and set eos_token in the "
                "tokenizer_config.json there to one of its special tokens: "
                f"{', '.join(list(self.markers)[:10]) or 'it has none, so add one first'}."
            )
        return self.roles["eos"]

    @property
    def bos_id(self) -> int:
        """The id that starts a window, or else the end-of-text id."""
        return self._role_or_eos("bos")

    @property
    def pad_id(self) -> int:
        """The id that pads an example, or else the end-of-text id."""
        return self._role_or_eos("pad")

    def _role_or_eos(self, role: str) -> int:
        token = self.roles.get(role)
        return self.eos_id if token is None else token  # `eos_id` may raise, so it can't be `get`'s default

    def as_metrics(self) -> dict[str, Any]:
        """Return what an artifact records of its tokenizer."""
        record = {"tokenizer_sha256": self.sha256, "vocab_size": self.vocab_size}
        # By the file that has this hash, the loaders can tell a changed tokenizer with no library of its own.
        found = None if Path(self.path).is_absolute() else find_definition(Path(self.path))
        if found and found[1] != "vocab_and_merges":
            record["tokenizer_file"] = found[0].as_posix()
        return record


def load_tokenizer(path: Path | str, *, sample: Sequence[str] = (), fast: bool = True) -> Tokenizer:
    """Open a tokenizer, on gigatoken if that agrees with `tokenizers` on `sample` and on awkward texts."""
    path = Path(path)
    kind, definition, config = _read(require(path))
    tokenizer = Tokenizer(path.as_posix(), kind, hashlib.sha256(definition).hexdigest(), definition, config)
    try:
        vocabulary = tokenizer.vocabulary()
        if vocabulary.size == 0:
            raise ValueError("it has no entries")
    except ModuleNotFoundError:
        raise  # the user is then told which extra to install
    except Exception as error:  # the compiled libraries raise bare Exceptions
        raise _not_a_tokenizer(path, str(error)[:200]) from None
    tokenizer = replace(
        tokenizer,
        markers=vocabulary.markers,
        roles=_find_roles(vocabulary, config),
        vocab_size=vocabulary.size,
        cuts_at_spaces=vocabulary.cuts_at_spaces,
        unknown_id=vocabulary.unknown_id,
    )
    _refuse_skipped(tokenizer, sample)
    return on_fast_engine(tokenizer, sample) if fast and kind == "huggingface" else tokenizer


def on_fast_engine(reference: Tokenizer, sample: Sequence[str]) -> Tokenizer:
    """Return the same tokenizer on gigatoken, if that gives the reference's ids."""
    texts = [*_AWKWARD_TEXTS, " x".join(reference.markers), *(text[:_SAMPLE_CHARACTERS] for text in sample)]
    fast = checked_engine(
        reference.path,
        lambda: replace(reference, fast=True),
        lambda fast: fast.encode(texts).to_lists() == reference.encode(texts).to_lists(),
    )
    return fast or reference


def forget_engines() -> None:
    """Free this process's engines while others encode. They are built again when they are needed."""
    _engines.clear()
    _fast_engines.clear()
    gc.collect()
    release_engines()


def _open_engine(kind: EngineKind, definition: bytes) -> Engine:
    if kind == "bundle":
        from corpusmill.ascii.bundle import BundleEngine

        return BundleEngine(definition)
    if kind == "sentencepiece":
        return SentencePieceEngine(definition)
    return ReferenceEngine(definition)


def _read(path: Path) -> tuple[EngineKind, bytes, dict[str, Any]]:
    if (found := find_definition(path)) is None:
        raise _not_a_tokenizer(path, "it holds no tokenizer.json and no .model file")
    file, kind = found
    if file.stat().st_size > _MAX_FILE_BYTES:
        raise _not_a_tokenizer(file, f"it is over the limit of {_MAX_FILE_BYTES >> 20} MB")
    if kind == "vocab_and_merges":
        config = _read_config(file.parent)
        return "huggingface", joined_definition(file.parent, config), config
    return kind, file.read_bytes(), _read_config(path) if path.is_dir() else {}


def _read_config(folder: Path) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for file in (folder / "special_tokens_map.json", folder / "tokenizer_config.json"):
        if file.is_file():
            values = read_json(file)
            if not isinstance(values, dict):
                raise _not_a_tokenizer(file, "it is not a JSON object")
            config |= {key: value for key, value in values.items() if value is not None}
    if (template := folder / "chat_template.jinja").is_file():
        try:
            config["chat_template"] = template.read_text("utf-8-sig")
        except UnicodeDecodeError:
            raise CorpusmillError(f"{template.as_posix()} is not UTF-8 text. Save it as UTF-8.") from None
    # A token is saved as its text, or as an object that holds it.
    return {
        key: value.get("content") if key.endswith("_token") and isinstance(value, dict) else value
        for key, value in config.items()
    }


def _find_roles(vocabulary: Engine, config: dict[str, Any]) -> dict[str, int]:
    """Find the ids of bos, eos and pad. No guess replaces a configured token, even an unusable one."""
    roles = {}
    for role, usual_names in USUAL_NAMES.items():
        configured = config.get(f"{role}_token")
        names = [str(configured)] if configured else usual_names
        if role in vocabulary.roles and not configured:
            roles[role] = vocabulary.roles[role]
        elif found := [name for name in names if name in vocabulary.markers]:
            roles[role] = vocabulary.markers[found[0]]
    return roles


def _not_a_tokenizer(path: Path, reason: str) -> CorpusmillError:
    return CorpusmillError(f"{path.as_posix()} is not a tokenizer ({reason}). Name {ACCEPTED}.")


def refuse_skipped_text(tokenizer: Tokenizer, source: Snapshot) -> None:
    """Refuse a BPE that has no unknown token, if it skips much of a sample from all over the source."""
    pieces = source.pieces[:: max(1, len(source.pieces) // _SAMPLED_PIECES)]
    _refuse_skipped(tokenizer, (text for piece in pieces for text in source.sample(start=piece.first)))


def _refuse_skipped(tokenizer: Tokenizer, texts: Iterable[str]) -> None:
    engine = tokenizer.vocabulary()
    if not isinstance(engine, ReferenceEngine):
        return
    if (share := engine.lost_share(text[:_SAMPLE_CHARACTERS] for text in texts)) > _MOST_UNKNOWN:
        raise CorpusmillError(
            f"{tokenizer.path} has no entries for some of this text, and no unknown token to stand for it: "
            f"{share:.1%} of a sample's tokens are left out. {_KNOWN_SCRIPT}"
        )


def count_unknown(tokenizer: Tokenizer, ids: Ids) -> int:
    """Count the unknown tokens: text that the tokenizer has no entries for, and that a model never sees."""
    return 0 if tokenizer.unknown_id is None else int(np.count_nonzero(ids == tokenizer.unknown_id))


def refuse_unknown(tokenizer: Tokenizer, unknown: int, total: int, setting: str) -> None:
    """Refuse an artifact in which many tokens are unknown. `setting` names the tokenizer."""
    if unknown > _MOST_UNKNOWN * total:
        raise CorpusmillError(
            f"params.yaml: {setting} is {tokenizer.path}, which has no entries for some of this text: "
            f"{unknown / total:.1%} of the tokens ({unknown:,} of {total:,}) are its unknown token. "
            f"{_KNOWN_SCRIPT}"
        )


@dataclass(frozen=True)
class Spelling:
    """The bytes that each id stands for, so that ids can be read and searched one by one."""

    tokenizer: Tokenizer

    @cached_property
    def pieces(self) -> list[bytes]:
        """The bytes of each id. A marker is spelled by its name."""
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
        """The ids that are spelled as an unknown token."""
        return {token for token, piece in enumerate(self.pieces) if piece.strip() in _UNKNOWN}

    @cached_property
    def widths(self) -> Ids:
        """The number of bytes of each id."""
        return np.array([len(piece) for piece in self.pieces])

    def of(self, ids: Ids) -> list[bytes]:
        """Spell each id. One outside the vocabulary is spelled `<id 70000>`."""
        size = len(self.pieces)
        return [self.pieces[token] if 0 <= token < size else b"<id %d>" % token for token in ids.tolist()]

    def of_rows(self, rows: Ragged) -> pa.Array:
        """Spell each row. An id outside the vocabulary raises `IndexError`."""
        _, offsets, data = self._table.take(to_arrow(rows.ids)).buffers()
        bounds = np.frombuffer(offsets, np.int64)[rows.offsets]
        return texts_from(np.frombuffer(data, np.uint8), bounds).view(pa.large_binary())

    @cached_property
    def _table(self) -> pa.Array:
        data = np.frombuffer(b"".join(self.pieces), np.uint8)
        return texts_from(data, offsets_of(self.widths))
