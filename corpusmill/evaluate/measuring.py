"""Train either model on a sample, and measure it on the targets."""

from dataclasses import replace
from typing import Literal

import numpy as np

from corpusmill.core.arrays import Ragged
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.parallel import thread_map
from corpusmill.evaluate.intervals import Measurement
from corpusmill.evaluate.ngram_model import Floats, NgramModel
from corpusmill.evaluate.passages import independent_units
from corpusmill.evaluate.samples import Sample
from corpusmill.evaluate.targets import Targets

Model = Literal["ngram", "transformer"]

GROUPS = 20
_FEWEST_GROUPS = 3
_CURVE_GROUPS = (1, 2, 4, 7, 11, 15)
_TRANSFORMER_SCORINGS = 4


def ngram_model(targets: Targets) -> NgramModel:
    return NgramModel.for_scoring(targets.passages, targets.encoding.vocab_size)


def measure_ngrams(name: str, sample: Sample, model: NgramModel, targets: Targets) -> Measurement:
    group_of = independent_units(sample.documents, sample.hashes) % np.uint64(GROUPS)
    sizes = np.bincount(group_of.astype(np.int64), sample.passages.lengths, GROUPS)
    if np.count_nonzero(sizes) < _FEWEST_GROUPS:
        raise CorpusmillError(
            f"{name} has too few documents in its {sample.tokens:,} tokens for an interval. Train on more."
        )
    groups = (sample.passages.take(np.flatnonzero(group_of == group)).ids for group in range(GROUPS))
    counts = list(thread_map(model.count, groups))
    total = sum(counts[1:], counts[0])

    def bits_without(left_out: range) -> Floats:
        return targets.by_unit(model.bits(total - sum(counts[group] for group in left_out)))

    whole = bits_without(range(0))
    changes = np.array(list(thread_map(bits_without, (range(n, n + 1) for n in range(GROUPS))))) - whole
    # Leaving a group out also costs tokens. A real run has a fixed budget, so that is not sampling noise.
    # Subtract that cost, which is proportional to the log of the share of tokens that remain.
    shrinkage = -np.log1p(-sizes / sample.tokens)
    shifts = changes - np.outer(shrinkage, changes.sum(axis=0) / shrinkage.sum())
    firsts = {int(sizes[:count].sum()): range(count, GROUPS) for count in _CURVE_GROUPS}
    firsts = {tokens: rest for tokens, rest in firsts.items() if 0 < tokens < sample.tokens}
    curve = dict(zip(firsts, thread_map(bits_without, firsts.values()), strict=True))
    return Measurement(whole[None], shifts, int(np.count_nonzero(sizes)), curve)


def measure_transformer(name: str, sample: Sample, ngrams: Measurement, targets: Targets) -> Measurement:
    """It keeps the n-gram model's jackknife: its own would take twenty runs, and drown in their noise."""
    from corpusmill.evaluate.training import budget_for, pick_device, train_and_score

    budget = budget_for(sample.tokens)
    passages = targets.passages
    texts = Ragged(
        np.delete(passages.ids, passages.offsets[:-1]), passages.offsets - np.arange(len(passages) + 1)
    )
    scorings = min(_TRANSFORMER_SCORINGS, budget.steps)
    runs = train_and_score(
        sample.passages.ids,
        texts,
        start_id=targets.encoding.delimiter,
        vocab_size=targets.encoding.vocab_size,
        budget=budget,
        device=pick_device(),
        setting=name,
        scorings=scorings,
    )
    bits = np.array([[targets.by_unit(row) for row in run.document_bits] for run in runs])
    curve = {sample.tokens * n // scorings: bits[:, n - 1].mean(axis=0) for n in range(1, scorings)}
    return replace(ngrams, bits=bits[:, -1], curve=curve)
