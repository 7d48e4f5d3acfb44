"""Which entries of its vocabulary an artifact uses, and how often."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from corpusmill.audit.artifacts import BATCH_TOKENS, Split
from corpusmill.core.errors import CorpusmillError
from corpusmill.tokens.tokenizer import Tokenizer


@dataclass(frozen=True)
class Usage:
    pieces: Counter[bytes]  # by their bytes, which compare across tokenizers; markers left out
    ranked: list[int]  # the count of every entry in use, markers too, highest first

    @cached_property
    def bytes_per_token(self) -> float:
        """Of the text that the tokens spell. For a vocab bundle, that is the folded text."""
        spelled = sum(len(piece) * count for piece, count in self.pieces.items())
        return round(spelled / max(1, self.pieces.total()), 4)


def measure_usage(splits: Iterable[Split], tokenizer: Tokenizer) -> Usage:
    counts = np.zeros(tokenizer.vocab_size, np.int64)
    for split in splits:
        for start in range(0, len(split), BATCH_TOKENS):
            ids = split.read(start, start + BATCH_TOKENS)
            if ids.min() < 0 or ids.max() >= len(counts):
                raise CorpusmillError("it has ids outside its tokenizer. `corpusmill verify` says where.")
            counts += np.bincount(ids, minlength=len(counts))
    vocabulary, markers = tokenizer.vocabulary(), set(tokenizer.markers.values())
    pieces: Counter[bytes] = Counter()
    for token in np.flatnonzero(counts).tolist():
        if token not in markers:
            pieces[vocabulary.piece(token)] += int(counts[token])
    return Usage(pieces, np.sort(counts[counts > 0])[::-1].tolist())


def piece_label(piece: bytes) -> str:
    r"""A token with its white space made visible: b" a\n" -> "␣a\n". Part of a character shows as bytes."""
    text = piece.decode(errors="backslashreplace")
    return text.replace(" ", "␣").replace("\n", r"\n").replace("\t", r"\t")
