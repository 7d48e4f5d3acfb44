"""Learn a bundle from a snapshot: merges from its words, then priors from its tokens."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, Literal, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.ascii.folding import BOUNDARY, Bytes, fold_batch
from corpusmill.ascii.vocabulary import FIRST_LETTER_ID, MIN_SIZE, Vocabulary, encode_folded
from corpusmill.bpe import merges as merging
from corpusmill.bpe.merges import BYTES_AT_ONCE, WordCounts, count_distinct, split_counted, sum_word_counts
from corpusmill.core.arrays import Ids, Ragged, batches, text_buffers, texts_from, to_arrow
from corpusmill.core.documents import Tally
from corpusmill.core.errors import CorpusmillError, budget_missed, warn
from corpusmill.core.snapshots import Piece, Snapshot

# MERGED Count the words of folded text. A word is a run of letters, or any other single character.

_FIRST_LETTER = ord("a")  # the rest of the alphabet sorts before it


def count_words(batches: Iterable[Bytes]) -> WordCounts:
    chunks = count_distinct(map(_chunks, batches))
    counted = split_counted(chunks, text_buffers(chunks.words)[0] < _FIRST_LETTER)
    data, offsets = text_buffers(counted.words)
    kept = np.flatnonzero(data[offsets[:-1]] != BOUNDARY)
    return WordCounts(counted.words.take(to_arrow(kept)), counted.counts[kept])


def _chunks(folded: Bytes) -> pa.Array:
    """Each run of letters with all that follows it up to the next, which halves what there is to count."""
    is_letter = folded >= _FIRST_LETTER
    return texts_from(
        folded, np.flatnonzero(np.concatenate([[True], is_letter[1:] > is_letter[:-1], [True]]))
    )


# MERGED Count tokens and pairs, and turn the counts into priors.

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


# MERGED The two passes over a snapshot, each from its start: words for the merges, then tokens for the
# priors.

Found = TypeVar("Found")

_ASCII = [chr(code) for code in range(128)]


@dataclass(frozen=True)
class _Counted(Generic[Found]):
    found: Found
    lengths: Ids  # of each document, in the unit of the pass's budget
    text_bytes: int


@dataclass
class Reading:
    """One pass: where it must stop, and what it has read."""

    setting: str
    unit: str
    budget: int | None
    max_examples: int | None
    documents: Tally = field(default_factory=Tally)
    amount: int = 0
    text_bytes: int = 0

    def as_metrics(self) -> dict[str, Any]:
        return {
            "documents": self.documents.as_metrics(),
            "text_bytes": self.text_bytes,
            self.unit: self.amount,
        }


def read_words(
    snapshot: Snapshot, *, characters: int | None, max_examples: int | None
) -> tuple[WordCounts, Reading]:
    reading = Reading("bpe_train_chars", "characters", characters, max_examples)
    words = sum_word_counts(_read(snapshot, _words_of, reading))
    if reading.amount == 0:
        raise CorpusmillError(
            f"params.yaml: vocab_bundle.source is {snapshot.name}, but the {reading.documents.read} "
            "documents read from it fold to nothing. Name a source in the Latin alphabet."
        )
    return words, reading


def learn_vocabulary(words: WordCounts, *, size: int) -> Vocabulary:
    spelled = Ragged(*text_buffers(words.words))
    learned = merging.learn(spelled, words.counts, alphabet=_ASCII, wanted=size - MIN_SIZE, min_count=2)
    vocabulary = Vocabulary(tuple(learned.merges))
    if len(vocabulary) < size:
        raise budget_missed("vocab_bundle.vocab_size", size, len(vocabulary), "entries")
    return vocabulary


def read_tokens(
    snapshot: Snapshot, vocabulary: Vocabulary, words: WordCounts, first_pass: Reading, *, tokens: int | None
) -> tuple[Counts, Counts, Reading]:
    """The counts of tokens and of pairs. `words` and `first_pass` are what `read_words` gave."""
    reading = Reading("final_token_budget", "tokens", tokens, first_pass.max_examples)
    parts: Iterable[TokenCounts]
    if tokens is None and first_pass.budget is None:  # both passes read the same documents
        parts = [counts := count_tokens_of_words(words, vocabulary)]
        reading.documents, reading.text_bytes = first_pass.documents, first_pass.text_bytes
        reading.amount = int(counts.tokens.sum())
    else:
        parts = _read(snapshot, partial(_tokens_of, vocabulary), reading)
    token_counts = np.zeros(len(vocabulary), np.int64)
    pair_counts = np.zeros((len(vocabulary), len(vocabulary)), np.int64)
    for part in parts:
        token_counts += part.tokens
        np.add.at(pair_counts.ravel(), part.pair_cells, part.pair_counts)
    return token_counts, pair_counts, reading


def _words_of(piece: Piece) -> _Counted[WordCounts]:
    texts = piece.texts()
    folded = [fold_batch(batch) for batch in batches(texts, BYTES_AT_ONCE)]
    lengths = np.concatenate([_lengths(batch) for batch in folded])
    return _Counted(count_words(folded), lengths, len(text_buffers(texts)[0]))


def _tokens_of(vocabulary: Vocabulary, piece: Piece) -> _Counted[TokenCounts]:
    texts = piece.texts()
    ids = encode_folded(vocabulary, fold_batch(texts))
    return _Counted(count_tokens(ids, len(vocabulary)), _lengths(ids), len(text_buffers(texts)[0]))


def _lengths(batch: Ids) -> Ids:
    return np.diff(np.flatnonzero(batch == BOUNDARY)) - 1


def _read(snapshot: Snapshot, count: Callable[[Piece], _Counted[Found]], reading: Reading) -> Iterator[Found]:
    """Yield what `count` finds in each piece, up to and with the document that reaches the budget."""
    snapshot = snapshot.head(reading.max_examples)
    with closing(snapshot.map(count, reading.unit)) as results:
        for piece, counted in zip(snapshot.pieces, results, strict=True):
            if reading.budget is not None:
                needed = int(np.searchsorted(np.cumsum(counted.lengths), reading.budget - reading.amount)) + 1
                if needed < piece.documents:
                    counted = count(replace(piece, documents=needed))
            _record(counted, reading)
            yield counted.found
            if reading.budget is not None and reading.amount >= reading.budget:
                return
    _check_early_end(reading)


def _record(counted: _Counted[Found], reading: Reading) -> None:
    kept = int(np.count_nonzero(counted.lengths))
    reading.documents.read += len(counted.lengths)
    reading.documents.kept += kept
    reading.documents.drop("folds_to_nothing", len(counted.lengths) - kept)
    reading.amount += int(counted.lengths.sum())
    reading.text_bytes += counted.text_bytes


def _check_early_end(reading: Reading) -> None:
    """A pass ends at the first limit it reaches. With a limit set, the source must last until then."""
    setting, read = f"vocab_bundle.{reading.setting}", reading.documents.read
    if read == reading.max_examples:
        if reading.budget is not None:
            warn(
                f"params.yaml: {setting} is {reading.budget}, but vocab_bundle.max_examples ended the pass "
                f"at {reading.amount} {reading.unit}."
            )
    elif reading.budget is not None:
        raise budget_missed(setting, reading.budget, reading.amount, reading.unit)
    elif reading.max_examples is not None:
        raise budget_missed("vocab_bundle.max_examples", reading.max_examples, read, "documents")
