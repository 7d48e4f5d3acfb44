"""The two passes over a snapshot, each from its start: words for the merges, then tokens for the priors."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from corpusmill.ascii.encoding import encode_folded
from corpusmill.ascii.folding import BOUNDARY, fold_batch
from corpusmill.ascii.statistics import Counts, TokenCounts, count_tokens, count_tokens_of_words
from corpusmill.ascii.vocabulary import MIN_SIZE, Vocabulary
from corpusmill.ascii.words import count_words
from corpusmill.core import merging
from corpusmill.core.arrays import Ids, Ragged, batches, text_buffers
from corpusmill.core.counts import Tally
from corpusmill.core.errors import CorpusmillError, budget_missed, warn
from corpusmill.core.snapshots import Piece, Snapshot
from corpusmill.core.word_counts import BYTES_AT_ONCE, WordCounts, sum_word_counts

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
