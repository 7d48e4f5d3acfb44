"""Draw training text from an artifact of any size, without the documents that the probe is scored on."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids, Ragged, offsets_of
from corpusmill.core.counts import Tally
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.order import permutation
from corpusmill.core.progress import progress
from corpusmill.core.words import ranks_within
from corpusmill.corpora.streams import token_permutation
from corpusmill.evaluate.probe.scored import ScoredText, decoded
from corpusmill.outputs.artifacts import Split
from corpusmill.tokens.tokenizer import Tokenizer

PASSAGE_TOKENS = 8192  # a longer document is drawn, or left out, in parts
_MARGIN_TOKENS = 256  # read beyond such a part's end, to find the shared words that cross it
_DOCUMENTS_AT_ONCE = 256


@dataclass(frozen=True)
class Sample:
    tokens: Ids
    text_bytes: int
    tally: Tally  # of the documents drawn


def draw_sample(
    split: Split,
    tokenizer: Tokenizer,
    scored: ScoredText,
    *,
    tokens: int,
    token_shuffle_seed: int | None = None,
    setting: str,
) -> Sample:
    """Random documents that hold `tokens` ids, or all if there are fewer, in the artifact's own order.

    A stream whose single tokens were shuffled is put back in order to find its documents. The sample is
    then the tokens of the chosen documents, as the artifact has them: still shuffled.
    """
    stored = split
    if token_shuffle_seed is not None:
        order = token_permutation(len(split), token_shuffle_seed)
        restored = np.empty(len(split), np.int32)
        restored[order] = split.read()
        split = Split((restored,))
    starts, ends, read_ends = _passages(split, tokenizer, setting)

    def read(rows: Ids, ends: Ids) -> Ragged:
        parts = [split.read(start, end) for start, end in zip(starts[rows], ends[rows], strict=True)]
        return Ragged(np.concatenate(parts).astype(np.int32), offsets_of(ends[rows] - starts[rows]))

    chosen, text_bytes, tally = _choose(
        ends - starts, lambda rows: decoded(read(rows, read_ends), tokenizer), scored, tokens
    )
    if len(chosen) == 0:
        return Sample(np.zeros(0, np.int32), 0, tally)
    if token_shuffle_seed is None:
        return Sample(read(chosen, ends).ids, text_bytes, tally)
    lengths = (ends - starts)[chosen]
    is_chosen = np.zeros(len(split), bool)
    is_chosen[np.repeat(starts[chosen], lengths) + ranks_within(lengths)] = True
    return Sample(stored.read()[is_chosen[order]], text_bytes, tally)


def _passages(split: Split, tokenizer: Tokenizer, setting: str) -> tuple[Ids, Ids, Ids]:
    """Where each document or part of one starts and ends, and where to stop reading to check it."""
    found = []
    with progress("find documents", total=len(split), unit="token") as bar:
        for batch in split.batches(tokenizer.eos_id):
            if batch.ids.min() < 0 or batch.ids.max() >= tokenizer.vocab_size:
                raise CorpusmillError(
                    f"params.yaml: {setting}.artifact holds ids that {tokenizer.path} does not have. "
                    f"Set {setting}.tokenizer to the one that made it."
                )
            found.append(batch.lengths)
            bar.update(len(batch.ids))
    lengths = np.concatenate(found)
    offsets, parts = offsets_of(lengths), -(-lengths // PASSAGE_TOKENS)
    starts = np.repeat(offsets[:-1], parts) + ranks_within(parts) * PASSAGE_TOKENS
    document_ends = np.repeat(offsets[1:], parts)
    ends = np.minimum(starts + PASSAGE_TOKENS, document_ends)
    return starts, ends, np.minimum(ends + _MARGIN_TOKENS, document_ends)


def _choose(
    lengths: Ids, read_texts: Callable[[Ids], list[str]], scored: ScoredText, budget: int
) -> tuple[NDArray[np.intp], int, Tally]:
    """The sorted rows, their bytes of text, and the counts."""
    order = permutation(len(lengths), 0, "probe documents")
    chosen, spent, text_bytes, tally = [], 0, 0, Tally()
    with progress("draw documents", total=budget, unit="token") as bar:
        while spent < budget and tally.read < len(order):
            rows = order[tally.read : tally.read + _DOCUMENTS_AT_ONCE]
            rows = rows[: np.searchsorted(np.cumsum(lengths[rows]), budget - spent) + 1]
            texts = read_texts(rows)
            is_clean = ~scored.leaks.overlaps(texts)
            chosen.append(rows[is_clean])
            text_bytes += sum(
                len(text.encode()) for text, clean in zip(texts, is_clean, strict=True) if clean
            )
            tokens = int(lengths[chosen[-1]].sum())
            spent += tokens
            tally.read += len(rows)
            tally.kept += len(chosen[-1])
            tally.drop("shares_scored_text", len(rows) - len(chosen[-1]))
            bar.update(tokens)
    return np.sort(np.concatenate(chosen)), text_bytes, tally
