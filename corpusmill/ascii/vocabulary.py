"""Turn a bundle's merges into its tokens and ids, its encoder and its tokenizer.json."""

import json
import re
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import tokenizers

from corpusmill.ascii.folding import (
    ALPHABET,
    BOUNDARY,
    DIGITS,
    LETTERS,
    MARKS,
    NEWLINE,
    PUNCTUATION,
    SPACE,
    SUBSCRIPT,
    SUPERSCRIPT,
    Bytes,
    fold_batch,
    folding_table,
)
from corpusmill.bpe.gigatoken import borrowed_engine, checked_engine
from corpusmill.bpe.merges import Merge
from corpusmill.bpe.tokenizer_json import byte_characters
from corpusmill.core.arrays import Ids, Ragged, Texts
from corpusmill.core.errors import CorpusmillError

SPECIAL_TOKENS = ("<pad>", "<bos>", "<eos>", "<unk>")
_FIXED_TOKENS = (*SPECIAL_TOKENS, SPACE, NEWLINE, *DIGITS, *PUNCTUATION)

FIRST_LETTER_ID = len(_FIXED_TOKENS)
MIN_SIZE = FIRST_LETTER_ID + len(LETTERS)

_Step = dict[str, Any]  # of a normalizer

# gigatoken splits as GPT-2 does, which would cut `'sample` after `'s`. Folded text has no `&`.
_APOSTROPHE, _STAND_IN = "'", "&"
_SAMPLE_BYTES = 4000  # on which the two engines are compared
_REFERENCE_BYTES = 1 << 18  # a call: `tokenizers` keeps about 100 bytes for each token


@dataclass(frozen=True)
class Vocabulary:
    """A bundle's tokens and ids, which follow from its merges alone."""

    merges: tuple[Merge, ...]

    def __len__(self) -> int:
        return MIN_SIZE + len(self.merges)

    @cached_property
    def tokens(self) -> tuple[str, ...]:
        """The tokens by id: the fixed ones, and then all letter pieces in alphabetical order."""
        return (*_FIXED_TOKENS, *sorted([*LETTERS, *(left + right for left, right in self.merges)]))

    @cached_property
    def ids(self) -> dict[str, int]:
        """The id of each token."""
        return {token: index for index, token in enumerate(self.tokens)}

    def as_json(self) -> dict[str, Any]:
        """Return the content of vocab.json."""
        return {
            "token_to_id": self.ids,
            "id_to_token": {str(index): token for index, token in enumerate(self.tokens)},
            "special_tokens": SPECIAL_TOKENS,
            "space_token": SPACE,
            "newline_token": NEWLINE,
            "merges": self.merges,
        }


def parse_vocabulary(definition: bytes) -> Vocabulary:
    """Read the bytes of a vocab.json. A `ValueError` says what is wrong with them."""
    try:
        stored = json.loads(definition)
        vocabulary = Vocabulary(tuple((left, right) for left, right in stored["merges"]))
        pieces = set(LETTERS)
        for left, right in vocabulary.merges:
            if left not in pieces or right not in pieces or left + right in pieces:
                raise ValueError(
                    f"the merge of {left!r:.40} and {right!r:.40} makes no new piece from known ones"
                )
            pieces.add(left + right)
        if stored["token_to_id"] != vocabulary.ids:
            raise ValueError("token_to_id does not follow from its merges")
    except (KeyError, TypeError, RecursionError):
        raise ValueError("it needs token_to_id, and merges as a list of pairs") from None
    return vocabulary


def encode(vocabulary: Vocabulary, texts: Texts) -> Ragged:
    """Fold each text, and return its int32 ids."""
    ids = encode_folded(vocabulary, fold_batch(texts))
    bounds = np.flatnonzero(ids == BOUNDARY)
    return Ragged(ids[ids != BOUNDARY], bounds - np.arange(len(bounds)))


def encode_folded(vocabulary: Vocabulary, folded: Bytes) -> Ids:
    """Return the ids of a folded batch, in which each `BOUNDARY` stays as it is."""
    with borrowed_engine(vocabulary, lambda: _Encoder(vocabulary)) as encoder:
        return encoder.encode(folded.tobytes())


def decode(vocabulary: Vocabulary, ids: Ids | Sequence[int]) -> str:
    """Return the folded text, with special tokens by their names."""
    flat = np.asarray(ids, np.int64)
    if len(outside := flat[(flat < 0) | (flat >= len(vocabulary))]):
        raise CorpusmillError(
            f"The id {outside[0]} is outside this vocabulary of {len(vocabulary)} entries. "
            "Decode with the tokenizer that made the ids, and leave out masked labels."
        )
    return "".join(map(vocabulary.tokens.__getitem__, flat.tolist()))


class BundleEngine:
    """The `Engine` of a vocab bundle, which lets any stage use it as a tokenizer."""

    # White space ends a run of letters and a number, so the ids of a head cut there start the text's ids.
    cuts_at_spaces = True
    unknown_id: int | None = None  # folding turns other characters into spaces

    def __init__(self, definition: bytes) -> None:
        self._vocabulary = parse_vocabulary(definition)
        self.size = len(self._vocabulary)
        self.markers = {name: self._vocabulary.ids[name] for name in SPECIAL_TOKENS}
        self.roles = {role: self.markers[f"<{role}>"] for role in ("bos", "eos", "pad")}

    def encode(self, texts: pa.Array) -> Ragged:
        """Return the ids of each text."""
        return encode(self._vocabulary, texts)

    def decode(self, ids: list[int]) -> str:
        """Return the text of the ids, markers included."""
        return decode(self._vocabulary, ids)

    def piece(self, token: int) -> bytes:
        """Return the bytes that one id stands for."""
        return self._vocabulary.tokens[token].encode()


class _Encoder:
    """An encoder of folded text on gigatoken, or on `tokenizers` if the two disagree on a sample."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._definition = orjson.dumps(_byte_level(vocabulary))
        self._reference = tokenizers.Tokenizer.from_buffer(self._definition)
        self._encode: Callable[[bytes], Ids] | None = None
        self._lock = threading.Lock()  # threads share an encoder, which takes one call at a time

    def encode(self, folded: bytes) -> Ids:
        folded = folded.replace(_APOSTROPHE.encode(), _STAND_IN.encode())
        with self._lock:
            if self._encode is None:  # the sample has every character, a long word, and some real text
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
    """Define a byte-level BPE with the same ids, since that is the only kind that gigatoken runs.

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


def _replace(pattern: str, content: str) -> _Step:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


DECOMPOSITION = [
    {"type": "NFKD"},
    {"type": "Lowercase"},
    _replace(r"[\x{300}-\x{36f}]", ""),
    _replace(r"\x{2044}", "/"),
    _replace(r"[^\x{0}-\x{7f}]", " "),
]
_NUMBERS = [
    _replace(f"{re.escape(SUPERSCRIPT * 2)}|{re.escape(SUBSCRIPT * 2)}", ""),
    _replace(f"(?<=[0-9]|[0-9][.,]|[0-9][{MARKS}][.,])[{MARKS}]+(?=[0-9])", " "),
    _replace(f"[{MARKS}]", ""),
]
_WHITE_SPACE = [
    _replace(" {2,}", " "),
    _replace(r"\A | \z| (?=\n)|(?<=\n) ", ""),
    _replace(r"\n{3,}", "\n\n"),
]


def tokenizer_definition(vocabulary: Vocabulary) -> dict[str, Any]:
    """Return the bundle's tokenizer.json, with the frozen table spelled out as normalizers.

    One `Replace` for each result of the table would be hundreds of passes over every text. So the library's
    NFKD does the code points that it is known to get right, and sees no others.
    """
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        # Special tokens are plain entries. As added tokens, they would match a `<bos>` typed in a text.
        "added_tokens": [],
        "normalizer": {"type": "Sequence", "normalizers": _folding_steps()},
        "pre_tokenizer": {
            "type": "Split",
            "pattern": {"Regex": "[a-z]+"},
            "behavior": "Isolated",
            "invert": False,
        },
        "post_processor": None,
        "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "unk_token": "<unk>", "vocab": vocabulary.ids, "merges": vocabulary.merges},
    }


def _folding_steps() -> list[_Step]:
    table = folding_table()
    known = [span for part in (table.replaced, table.decomposed) for spans in part.values() for span in spans]
    marked: dict[str, list[range]] = defaultdict(list)
    for result, spans in table.decomposed.items():
        if result[0] in MARKS:
            marked[result[0]] += spans
    return [
        _replace(r"\r\n", "\n"),
        _replace(f"[^{_members(known)}]", ""),
        *(_replace(f"[{_members(spans)}]", result) for result, spans in table.replaced.items()),
        # `tokenizers` panics on inserting at a text's start. No mark is needed there: no number precedes.
        *(_replace(rf"(?=[{_members(spans)}])(?!\A)", mark) for mark, spans in marked.items()),
        *(_replace(f"(?<=[{_members(spans)}])", mark) for mark, spans in marked.items()),
        *DECOMPOSITION,
        *_NUMBERS,
        *_WHITE_SPACE,
    ]


def _members(spans: Iterable[range]) -> str:
    r"""Write the inside of a character class: [range(65, 66), range(66, 68)] -> `\x{41}-\x{43}`"""
    joined: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        touches = joined and joined[-1].stop == span.start
        joined.append(range(joined.pop().start if touches else span.start, span.stop))
    return "".join(rf"\x{{{s[0]:x}}}" + (rf"-\x{{{s[-1]:x}}}" if len(s) > 1 else "") for s in joined)
