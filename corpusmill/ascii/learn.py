"""Learn a vocab bundle from a snapshot: merges from its words, and then priors from its tokens.

These are two passes over the folded text, each from its start and each with a budget of its own.
A word is a run of letters, or any other single character.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.ascii.bundle import (
    FIRST_LETTER_ID,
    MIN_SIZE,
    SPECIAL_TOKENS,
    Arrays,
    Vocabulary,
    encode_folded,
)
from corpusmill.ascii.folding import BOUNDARY, Bytes, fold_batch
from corpusmill.bpe.merges import (
    BYTES_AT_ONCE,
    WordCounts,
    count_distinct,
    learn_bpe,
    split_counted,
    sum_word_counts,
)
from corpusmill.core.arrays import Ids, Ragged, batches, text_buffers, texts_from, to_arrow
from corpusmill.core.documents import Tally
from corpusmill.core.errors import CorpusmillError, budget_missed, warn
from corpusmill.core.snapshots import Piece, Snapshot
from corpusmill.settings.tokenizers import VocabBundleSettings

Counts = NDArray[np.int64]
Floats = NDArray[np.float64]
Found = TypeVar("Found")

_ASCII = [chr(code) for code in range(128)]
_FIRST_LETTER = ord("a")  # the rest of the alphabet sorts before it
_NEUTRAL_PRIOR = 0.5
_MAX_PAIR_COUNT = 2**31 - 1
_MIN_DEVIATION = 1e-8


def fold_text(text: Snapshot, settings: VocabBundleSettings) -> "FoldedText":
    """Fold a text to the bundle's alphabet. Workers fold each piece as a pass reaches it."""
    learning = _Pass("bpe_train_chars", "characters", settings.bpe_train_chars, settings.max_examples)
    counting = _Pass("final_token_budget", "tokens", settings.final_token_budget, settings.max_examples)
    return FoldedText(text.head(settings.max_examples), learning, counting)


@dataclass
class FoldedText:
    """A folded text, and what each of the two passes has read of it."""

    snapshot: Snapshot
    learning: "_Pass"
    counting: "_Pass"

    @cached_property
    def words(self) -> WordCounts:
        """The words of the first `bpe_train_chars` characters."""
        words = sum_word_counts(self.learning.run(self.snapshot, _words_of))
        if self.learning.amount == 0:
            raise CorpusmillError(
                f"params.yaml: vocab_bundle.source is {self.snapshot.name}, but the "
                f"{self.learning.documents.read} documents read from it fold to nothing. "
                "Name a source in the Latin alphabet."
            )
        return words


def learn_letter_merges(words: WordCounts, vocab_size: int) -> Vocabulary:
    """Merge the most frequent pair of letter pieces until the vocabulary is full. It must occur twice."""
    spelled = Ragged(*text_buffers(words.words))
    merges = learn_bpe(spelled, words.counts, alphabet=_ASCII, wanted=vocab_size - MIN_SIZE, min_count=2)
    vocabulary = Vocabulary(tuple(merges.pairs))
    if len(vocabulary) < vocab_size:
        raise budget_missed("vocab_bundle.vocab_size", vocab_size, len(vocabulary), "entries")
    return vocabulary


def count_tokens_and_pairs(text: FoldedText, vocabulary: Vocabulary) -> tuple[Counts, Counts]:
    """Count each token, and each pair of adjacent letter pieces, in the first `final_token_budget` tokens."""
    parts: Iterable[_TokenCounts]
    if text.learning.budget is None and text.counting.budget is None:  # both passes read the same documents
        parts = [counts := _tokens_of_words(text.words, vocabulary)]
        text.counting.documents, text.counting.text_bytes = text.learning.documents, text.learning.text_bytes
        text.counting.amount = int(counts.tokens.sum())
    else:
        parts = text.counting.run(text.snapshot, partial(_tokens_of, vocabulary))
    tokens = np.zeros(len(vocabulary), np.int64)
    pairs = np.zeros((len(vocabulary), len(vocabulary)), np.int64)
    for part in parts:
        tokens += part.tokens
        np.add.at(pairs.ravel(), part.pair_cells, part.pair_counts)
    return tokens, pairs


def token_priors(counts: Counts, settings: VocabBundleSettings) -> Arrays:
    """Return the arrays of token_stats.npz. A token's prior is the z-score of its surprisal, scaled."""
    prob = (counts + 1) / (counts.sum() + len(counts))
    surprisal = -np.log(prob)
    return {
        "count": counts,
        "prob": prob.astype(np.float32),
        "surprisal": surprisal.astype(np.float32),
        "importance_prior": _prior(surprisal, surprisal, None, settings.token_prior_clip).astype(np.float32),
    }


def pair_priors(counts: Counts, settings: VocabBundleSettings) -> Arrays:
    """Return the arrays of pair_stats.npz. A pair under `min_pair_count` has the neutral prior.

    Most cells are empty, and a row's empty cells are alike, so only the results are dense.
    """
    if counts.max() > _MAX_PAIR_COUNT:
        raise CorpusmillError(
            f"params.yaml: one pair occurs {counts.max()} times, past pair_count's limit of "
            f"{_MAX_PAIR_COUNT}. Lower vocab_bundle.final_token_budget."
        )
    size = len(counts)
    rows, columns = np.nonzero(counts)
    seen = counts[rows, columns]
    totals = counts.sum(axis=1) + size
    prob, empty_prob = (seen + 1) / totals[rows], 1 / totals
    surprisal, empty_surprisal = -np.log(prob), -np.log(empty_prob)

    valid, clip = seen >= settings.min_pair_count, settings.pair_prior_clip
    prior = np.full(len(seen), _NEUTRAL_PRIOR)
    if settings.pair_prior_baseline == "all":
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
        "pair_importance_prior": dense(prior, _NEUTRAL_PRIOR, np.float32),
        "pair_valid_mask": dense(valid, 0, np.uint8),
    }


def _prior(surprisal: Floats, population: Floats, weights: Counts | None, clip: float) -> Floats:
    """Return the z-scores within `population`, clipped and scaled to lie between 0 and 1."""
    mean = np.average(population, weights=weights)
    deviation = np.sqrt(np.average((population - mean) ** 2, weights=weights))
    if deviation < _MIN_DEVIATION:
        return np.full(len(surprisal), _NEUTRAL_PRIOR)
    scores: Floats = np.clip((surprisal - mean) / deviation, -clip, clip)
    return scores / clip / 2 + _NEUTRAL_PRIOR


def bundle_metrics(text: FoldedText, token_stats: Arrays, pair_stats: Arrays) -> dict[str, Any]:
    """Return the bundle's metrics, with the counts of both passes."""
    valid_priors = pair_stats["pair_importance_prior"][pair_stats["pair_valid_mask"].view(np.bool_)]
    return {
        "vocab_size": len(token_stats["count"]),
        "bytes_per_token": round(text.counting.text_bytes / text.counting.amount, 4),
        "unused_tokens": int((token_stats["count"][len(SPECIAL_TOKENS) :] == 0).sum()),
        "pairs": int(pair_stats["pair_count"].sum(dtype=np.int64)),
        "valid_pairs": len(valid_priors),
        "clipped_pairs": int(np.isin(valid_priors, (0, 1)).sum()),
        "learning": text.learning.as_metrics(),
        "statistics": text.counting.as_metrics(),
    }


@dataclass
class _Pass:
    """One pass over the text: where it must stop, and what it has read."""

    setting: str
    unit: str
    budget: int | None
    max_examples: int | None
    documents: Tally = field(default_factory=Tally)
    amount: int = 0
    text_bytes: int = 0

    def run(self, text: Snapshot, count: Callable[[list[Bytes]], tuple[Found, Ids]]) -> Iterator[Found]:
        """Yield what `count` finds in each folded piece, up to and with the document that reaches the budget.

        `count` also returns the length of each document, in the budget's unit.
        """
        with closing(text.map(partial(_fold_and_count, count), self.unit)) as results:
            for piece, (found, lengths, text_bytes) in zip(text.pieces, results, strict=True):
                if self.budget is not None:
                    needed = int(np.searchsorted(np.cumsum(lengths), self.budget - self.amount)) + 1
                    if needed < piece.documents:
                        found, lengths, text_bytes = _fold_and_count(count, replace(piece, documents=needed))
                kept = int(np.count_nonzero(lengths))
                self.documents.add(Tally(read=len(lengths), kept=kept))
                self.documents.drop("folds_to_nothing", len(lengths) - kept)
                self.amount += int(lengths.sum())
                self.text_bytes += text_bytes
                yield found
                if self.budget is not None and self.amount >= self.budget:
                    return
        self._check_early_end()

    def _check_early_end(self) -> None:
        """Refuse a source that ran out before either limit, and warn if `max_examples` cut a budget short."""
        setting, read = f"vocab_bundle.{self.setting}", self.documents.read
        if read == self.max_examples:
            if self.budget is not None:
                warn(
                    f"params.yaml: {setting} is {self.budget}, but vocab_bundle.max_examples ended the pass "
                    f"at {self.amount} {self.unit}."
                )
        elif self.budget is not None:
            raise budget_missed(setting, self.budget, self.amount, self.unit)
        elif self.max_examples is not None:
            raise budget_missed("vocab_bundle.max_examples", self.max_examples, read, "documents")

    def as_metrics(self) -> dict[str, Any]:
        return {
            "documents": self.documents.as_metrics(),
            "text_bytes": self.text_bytes,
            self.unit: self.amount,
        }


def _fold_and_count(
    count: Callable[[list[Bytes]], tuple[Found, Ids]], piece: Piece
) -> tuple[Found, Ids, int]:
    texts = piece.texts()
    found, lengths = count([fold_batch(batch) for batch in batches(texts, BYTES_AT_ONCE)])
    return found, lengths, len(text_buffers(texts)[0])


def _lengths(batch: Ids) -> Ids:
    return np.diff(np.flatnonzero(batch == BOUNDARY)) - 1


def _words_of(folded: list[Bytes]) -> tuple[WordCounts, Ids]:
    return count_words(folded), np.concatenate([_lengths(batch) for batch in folded])


def count_words(batches: Iterable[Bytes]) -> WordCounts:
    """Count the words of folded batches."""
    chunks = count_distinct(map(_chunks, batches))
    counted = split_counted(chunks, text_buffers(chunks.words)[0] < _FIRST_LETTER)
    data, offsets = text_buffers(counted.words)
    kept = np.flatnonzero(data[offsets[:-1]] != BOUNDARY)
    return WordCounts(counted.words.take(to_arrow(kept)), counted.counts[kept])


def _chunks(folded: Bytes) -> pa.Array:
    """Cut before each run of letters. Counting these chunks, and then their words, halves the work."""
    is_letter = folded >= _FIRST_LETTER
    return texts_from(
        folded, np.flatnonzero(np.concatenate([[True], is_letter[1:] > is_letter[:-1], [True]]))
    )


@dataclass(frozen=True)
class _TokenCounts:
    tokens: Counts
    pair_cells: Ids  # left * size + right; a cell may be listed more than once
    pair_counts: Counts


def _tokens_of(vocabulary: Vocabulary, folded: list[Bytes]) -> tuple[_TokenCounts, Ids]:
    # Two batches share one boundary, which also keeps a pair from spanning two texts.
    ids = encode_folded(vocabulary, np.concatenate([folded[0], *(batch[1:] for batch in folded[1:])]))
    tokens = np.bincount(ids, minlength=len(vocabulary))
    tokens[BOUNDARY] = 0
    cells, counts = np.unique(_pairs(ids, len(vocabulary))[1], return_counts=True)
    return _TokenCounts(tokens, cells, counts), _lengths(ids)


def _tokens_of_words(words: WordCounts, vocabulary: Vocabulary) -> _TokenCounts:
    """Count the tokens of the text that the words came from, and encode each distinct word only once."""
    ids = encode_folded(vocabulary, Ragged(*text_buffers(words.words)).delimited(BOUNDARY).ids.view(np.uint8))
    weights = words.counts.repeat(np.diff(np.flatnonzero(ids == BOUNDARY), prepend=-1))
    tokens = np.zeros(len(vocabulary), np.int64)
    np.add.at(tokens, ids, weights)
    tokens[BOUNDARY] = 0
    firsts, cells = _pairs(ids, len(vocabulary))
    return _TokenCounts(tokens, cells, weights[firsts])


def _pairs(ids: Ids, size: int) -> tuple[Ids, Ids]:
    """Return where each pair of letter pieces starts, and its cell."""
    is_letters = ids >= FIRST_LETTER_ID
    firsts = np.flatnonzero(is_letters[:-1] & is_letters[1:])
    return firsts, ids[firsts] * size + ids[firsts + 1]
