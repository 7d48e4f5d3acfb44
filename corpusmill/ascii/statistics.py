"""Count tokens and pairs, and turn the counts into priors."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from corpusmill.ascii.encoding import encode_folded
from corpusmill.ascii.folding import BOUNDARY
from corpusmill.ascii.vocabulary import FIRST_LETTER_ID, Vocabulary
from corpusmill.core.arrays import Ids, Ragged, text_buffers
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.word_counts import WordCounts

Arrays = dict[str, NDArray[Any]]
Counts = NDArray[np.int64]
Floats = NDArray[np.float64]
Baseline = Literal["valid", "all"]

NEUTRAL_PRIOR = 0.5
MAX_PAIR_COUNT = 2**31 - 1
_MIN_DEVIATION = 1e-8


@dataclass(frozen=True)
class TokenCounts:
    tokens: Counts
    pair_cells: Ids  # left * size + right; a cell may be listed more than once
    pair_counts: Counts


def count_tokens(ids: Ids, size: int) -> TokenCounts:
    """Count the ids of a folded batch. Its boundaries keep a pair from spanning two texts."""
    tokens = np.bincount(ids, minlength=size)
    tokens[BOUNDARY] = 0
    return TokenCounts(tokens, *np.unique(_pairs(ids, size)[1], return_counts=True))


def count_tokens_of_words(words: WordCounts, vocabulary: Vocabulary) -> TokenCounts:
    """The counts of the text that the words came from, with each distinct word encoded once."""
    ids = encode_folded(vocabulary, Ragged(*text_buffers(words.words)).delimited(BOUNDARY).ids.view(np.uint8))
    weights = words.counts.repeat(np.diff(np.flatnonzero(ids == BOUNDARY), prepend=-1))
    tokens = np.zeros(len(vocabulary), np.int64)
    np.add.at(tokens, ids, weights)
    tokens[BOUNDARY] = 0
    firsts, cells = _pairs(ids, len(vocabulary))
    return TokenCounts(tokens, cells, weights[firsts])


def _pairs(ids: Ids, size: int) -> tuple[Ids, Ids]:
    """Where each pair of letter pieces starts, and its cell."""
    is_letters = ids >= FIRST_LETTER_ID
    firsts = np.flatnonzero(is_letters[:-1] & is_letters[1:])
    return firsts, ids[firsts] * size + ids[firsts + 1]


def token_statistics(counts: Counts, *, clip: float) -> Arrays:
    prob = (counts + 1) / (counts.sum() + len(counts))
    surprisal = -np.log(prob)
    return {
        "count": counts,
        "prob": prob.astype(np.float32),
        "surprisal": surprisal.astype(np.float32),
        "importance_prior": _prior(surprisal, surprisal, None, clip).astype(np.float32),
    }


def pair_statistics(counts: Counts, *, min_count: int, clip: float, baseline: Baseline) -> Arrays:
    """Most cells are empty, and a row's empty cells are alike, so only the results are dense."""
    if counts.max() > MAX_PAIR_COUNT:
        raise CorpusmillError(
            f"params.yaml: one pair occurs {counts.max()} times, past pair_count's limit of "
            f"{MAX_PAIR_COUNT}. Lower vocab_bundle.final_token_budget."
        )
    size = len(counts)
    rows, columns = np.nonzero(counts)
    seen = counts[rows, columns]
    totals = counts.sum(axis=1) + size
    prob, empty_prob = (seen + 1) / totals[rows], 1 / totals
    surprisal, empty_surprisal = -np.log(prob), -np.log(empty_prob)

    valid = seen >= min_count
    prior = np.full(len(seen), NEUTRAL_PRIOR)
    if baseline == "all":
        cells = np.concatenate([np.ones_like(seen), size - np.bincount(rows, minlength=size)])
        prior[valid] = _prior(surprisal[valid], np.concatenate([surprisal, empty_surprisal]), cells, clip)
    elif valid.any():
        prior[valid] = _prior(surprisal[valid], surprisal[valid], None, clip)

    def dense(where_seen: NDArray[Any], where_empty: Floats | float, dtype: type) -> NDArray[Any]:
        array: NDArray[Any] = np.empty((size, size), dtype)
        array[:] = np.reshape(where_empty, (-1, 1))
        array[rows, columns] = where_seen
        return array

    return {
        "pair_count": counts.astype(np.int32),
        "pair_prob": dense(prob, empty_prob, np.float32),
        "pair_surprisal": dense(surprisal, empty_surprisal, np.float32),
        "pair_importance_prior": dense(prior, NEUTRAL_PRIOR, np.float32),
        "pair_valid_mask": dense(valid, 0, np.uint8),
    }


def _prior(surprisal: Floats, population: Floats, weights: Counts | None, clip: float) -> Floats:
    """The z-score within `population`, clipped and scaled to 0..1."""
    mean = np.average(population, weights=weights)
    deviation = np.sqrt(np.average((population - mean) ** 2, weights=weights))
    if deviation < _MIN_DEVIATION:
        return np.full(len(surprisal), NEUTRAL_PRIOR)
    scores: Floats = np.clip((surprisal - mean) / deviation, -clip, clip)
    return scores / clip / 2 + NEUTRAL_PRIOR
