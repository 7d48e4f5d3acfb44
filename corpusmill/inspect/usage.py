"""Count which entries of its vocabulary an artifact uses, for the report and for `diff`."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from corpusmill.artifacts.open import BATCH_TOKENS, TokenSplit
from corpusmill.core.arrays import Ids
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.parallel import thread_map
from corpusmill.tokens.tokenizer import Tokenizer

# By the tokenizer's hash. Its artifacts use mostly the same entries, so each is spelled only once.
_spellers: dict[str, Callable[[int], bytes]] = {}


@dataclass(frozen=True)
class Usage:
    """How often an artifact uses each entry of its vocabulary."""

    pieces: Counter[bytes]  # by their bytes, which compare across tokenizers; markers left out
    ranked: list[int]  # the count of every entry in use, markers too, highest first

    @cached_property
    def bytes_per_token(self) -> float:
        """The bytes that a token spells on average. For a vocab bundle, those of the folded text."""
        spelled = sum(len(piece) * count for piece, count in self.pieces.items())
        return round(spelled / max(1, self.pieces.total()), 4)


def measure_usage(splits: Iterable[TokenSplit], tokenizer: Tokenizer) -> Usage:
    """Count each token of the splits, a batch at a time."""

    def count(ids: Ids) -> Ids:
        if ids.min() < 0 or ids.max() >= tokenizer.vocab_size:
            raise CorpusmillError("it has ids outside its tokenizer. `corpusmill verify` says where.")
        return np.bincount(ids, minlength=tokenizer.vocab_size)

    batches = (
        each.read(at, at + BATCH_TOKENS) for each in splits for at in range(0, len(each), BATCH_TOKENS)
    )
    counts = sum(thread_map(count, batches), np.zeros(tokenizer.vocab_size, np.int64))
    used, markers = np.flatnonzero(counts), set(tokenizer.markers.values())
    piece_of = _spellers.setdefault(tokenizer.sha256, cache(tokenizer.vocabulary().piece))
    pieces: dict[bytes, int] = {}
    for token, times in zip(used.tolist(), counts[used].tolist(), strict=True):
        if token not in markers:
            piece = piece_of(token)
            pieces[piece] = pieces.get(piece, 0) + times
    return Usage(Counter(pieces), np.sort(counts[used])[::-1].tolist())


def piece_label(piece: bytes) -> str:
    r"""Make a token's white space visible: b" a\n" -> "␣a\n". Part of a character shows as bytes."""
    text = piece.decode(errors="backslashreplace")
    return text.replace(" ", "␣").replace("\n", r"\n").replace("\t", r"\t")
