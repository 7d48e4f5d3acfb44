"""A few decoded rows of each artifact, and the same text under each tokenizer."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from corpusmill.audit.artifacts import Split
from corpusmill.audit.usage import piece_label
from corpusmill.core.arrays import offsets_of, to_numpy
from corpusmill.core.order import random_numbers
from corpusmill.core.snapshots import Snapshot
from corpusmill.tokens.bpe import bytes_per_token
from corpusmill.tokens.tokenizer import Tokenizer

_MOST_RUNS = 8
_RUN_TOKENS = 100  # the middle of a longer run is left out
_COMPARED_DOCUMENTS = 64
_COMPARED_CHARACTERS = 2000
_SPLIT_CHARACTERS = 110


@dataclass(frozen=True)
class Sample:
    origin: dict[str, Any]
    runs: list[tuple[str, bool]]  # text, and whether it is a target


def draw_samples(
    name: str, split: Split, origins: pa.Table, tokenizer: Tokenizer, count: int
) -> list[Sample]:
    offsets = offsets_of(to_numpy(origins["tokens"]))
    samples = []
    for row in sorted({draw % len(origins) for draw in random_numbers(0, f"report/{name}", count).tolist()}):
        start, stop = offsets[row : row + 2].tolist()
        mask = np.zeros(stop - start, np.uint8) if split.mask is None else split.mask[start:stop]
        bounds = [0, *(np.flatnonzero(np.diff(mask)) + 1).tolist(), len(mask)]
        runs = [
            (_decoded(split, start + first, start + last, tokenizer), bool(mask[first]))
            for first, last in pairwise(bounds[: _MOST_RUNS + 1])
        ]
        if len(bounds) > _MOST_RUNS + 1:
            runs.append((" […]", False))
        samples.append(Sample(origins.slice(row, 1).to_pylist()[0], runs))
    return samples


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
