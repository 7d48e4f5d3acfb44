"""A few decoded rows of each artifact, and the same text under each tokenizer."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from corpusmill.audit.usage import piece_label
from corpusmill.core.order import random_numbers
from corpusmill.core.snapshots import Snapshot
from corpusmill.outputs.artifacts import Contents, Split
from corpusmill.outputs.tracing import Origin
from corpusmill.project.kinds.base import Output
from corpusmill.sft.store import open_split
from corpusmill.tokens.bpe import bytes_per_token
from corpusmill.tokens.tokenizer import Tokenizer

Runs = list[tuple[str, bool]]  # text, and whether it is a target

_ROWS = {"windows": 2, "stream": 1, "sft": 4, "shards": 2}
_MOST_RUNS = 8
_RUN_TOKENS = 100  # the middle of a longer run is left out
_COMPARED_DOCUMENTS = 64
_COMPARED_CHARACTERS = 2000
_SPLIT_CHARACTERS = 110


@dataclass(frozen=True)
class DecodedRow:
    origin: Origin
    runs: Runs  # of a pair, its prompt
    answers: tuple[Runs, Runs] | None = None  # of a pair: the chosen and the rejected
    label: bool | None = None  # in a KTO set


def draw_rows(output: Output, contents: Contents, split: Split, tokenizer: Tokenizer) -> list[DecodedRow]:
    """`split` has offsets and origins."""
    assert split.offsets is not None and split.origins
    offsets, kind = split.offsets, contents.manifest.get("kind", "sft")
    chats = open_split(output.path, any_kind=True) if kind != "sft" else None
    draws = random_numbers(0, f"report/{output.name}", _ROWS[contents.kind] // (2 if chats else 1)).tolist()
    step = 2 if kind == "dpo" else 1  # a pair is two examples in a row
    rows = sorted({draw % ((len(offsets) - 1) // step) * step for draw in draws})

    def runs(row: int, first: int = 0, last: int | None = None) -> Runs:
        start, stop = offsets[row : row + 2].tolist()
        return _runs(split, start + first, stop if last is None else start + last, tokenizer)

    def decode(row: int, origin: Origin) -> DecodedRow:
        if chats is None:
            return DecodedRow(origin, runs(row))
        if chats.labels is not None:
            return DecodedRow(origin, runs(row), label=bool(chats.labels[row]))
        prompt = len(chats.pair(row // 2)[0])
        return DecodedRow(origin, runs(row, 0, prompt), answers=(runs(row, prompt), runs(row + 1, prompt)))

    return list(map(decode, rows, split.origins.at(offsets[rows].tolist())))


def _runs(split: Split, start: int, stop: int, tokenizer: Tokenizer) -> Runs:
    if split.mask is None:
        return [(_decoded(split, start, stop, tokenizer), False)]
    mask = split.mask[start:stop]
    bounds = [0, *(np.flatnonzero(np.diff(mask)) + 1).tolist(), len(mask)]
    runs = [
        (_decoded(split, start + first, start + last, tokenizer), bool(mask[first]))
        for first, last in pairwise(bounds[: _MOST_RUNS + 1])
    ]
    return runs + [(" […]", False)] * (len(bounds) > _MOST_RUNS + 1)


def _decoded(split: Split, start: int, stop: int, tokenizer: Tokenizer) -> str:
    if stop - start <= _RUN_TOKENS:
        return tokenizer.decode(split.read(start, stop))
    ends = split.read(start, start + _RUN_TOKENS * 3 // 4), split.read(stop - _RUN_TOKENS // 4, stop)
    return " […] ".join(map(tokenizer.decode, ends))


def late_texts(source: Snapshot) -> list[str]:
    """Texts from near the source's end, which a tokenizer trained on its first documents has not seen."""
    piece = max(source.pieces[-2:], key=lambda piece: piece.documents)
    return [text[:_COMPARED_CHARACTERS] for text in source.sample(_COMPARED_DOCUMENTS, start=piece.first)]


def compression(tokenizer: Tokenizer, texts: list[str]) -> float | None:
    """Bytes per token, or None where the tokenizer drops all of the text."""
    try:
        return bytes_per_token(tokenizer, texts)
    except ZeroDivisionError:
        return None


def split_text(tokenizer: Tokenizer, text: str) -> list[str]:
    head = text if len(text) <= _SPLIT_CHARACTERS else text[:_SPLIT_CHARACTERS].rsplit(" ", 1)[0]
    return [
        piece_label(tokenizer.vocabulary().piece(token)) for token in tokenizer.encode([head]).ids.tolist()
    ]
