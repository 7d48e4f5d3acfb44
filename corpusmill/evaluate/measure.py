"""Train either model on a candidate's sample, measure it on the targets, and give an interval.

The interval covers all that was left to chance. Three variances add up: that of the scored documents, that of
the training documents, and that of the seeds. The second comes from a jackknife, which leaves out one group
of documents at a time. It needs no spare text, so it holds for a candidate that is used whole. A document is
in the same group in every candidate, so what the candidates share cancels.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
import pyarrow as pa

from corpusmill.core.arrays import Ids, Ragged, text_buffers, to_arrow
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import Snapshot
from corpusmill.core.terminal import progress
from corpusmill.evaluate.ngram_model import Floats, NgramModel
from corpusmill.evaluate.targets import Passages, Targets, independent_units, shuffled_passages
from corpusmill.matching.ngrams import Hashes
from corpusmill.settings.evaluation import Budget

Model = Literal["ngram", "transformer"]
Verdict = Literal["baseline", "better", "worse", "within_noise"]

CONFIDENCE = 0.95
GROUPS = 20  # The jackknife divides the training documents into this many.
_FEWEST_GROUPS = 3
_CURVE_GROUPS = (1, 2, 4, 7, 11, 15)  # The learning curve has a point after each of these counts of groups.
_TRANSFORMER_SCORINGS = 4
_PASSAGE_BYTES = 8192
_READ_AHEAD = 1.5  # A source may have more bytes to a token than the scored text has.


@dataclass(frozen=True)
class Sample:
    """The training text of one candidate: its first passages in drawing order, without scored text."""

    passages: Ragged  # each starts with the delimiter
    documents: Hashes  # of each passage
    hashes: Hashes
    # These three count all that was read for the sample, which may be more than it keeps.
    drawn_bytes: int
    leaked_bytes: int  # left out, as they are scored or held out
    drawn_tokens: int

    @classmethod
    def concatenate(cls, parts: Sequence["Sample"]) -> "Sample":
        """Join samples end to end."""
        nothing = np.zeros(0, np.uint64)
        return cls(
            Ragged.concatenate([part.passages for part in parts]),
            np.concatenate([nothing, *(part.documents for part in parts)]),
            np.concatenate([nothing, *(part.hashes for part in parts)]),
            sum(part.drawn_bytes for part in parts),
            sum(part.leaked_bytes for part in parts),
            sum(part.drawn_tokens for part in parts),
        )

    @property
    def tokens(self) -> int:
        return len(self.passages.ids)

    def head(self, tokens: int) -> "Sample":
        """Take exactly this many tokens, starting again from the first if they run out."""
        if tokens > self.tokens:
            passes, rest = divmod(tokens, self.tokens)
            return Sample.concatenate([*[self] * passes, self.head(rest)])
        count = int(np.searchsorted(self.passages.offsets, tokens))
        passages = Ragged(self.passages.ids[:tokens], np.append(self.passages.offsets[:count], tokens))
        return replace(self, passages=passages, documents=self.documents[:count], hashes=self.hashes[:count])


@dataclass(frozen=True)
class Measurement:
    """The bits that a trained model needs. The last axis of each array is the scored units."""

    bits: Floats  # a row for each seed
    shifts: Floats  # a row for each group of training documents: what replacing it by others would change
    filled_groups: int
    curve: dict[int, Floats]  # the bits after fewer tokens


@dataclass(frozen=True)
class Difference:
    """A difference in bits per byte, with its interval. Below 0, the candidate beats the baseline."""

    value: float
    low: float
    high: float

    @property
    def verdict(self) -> Verdict:
        return "better" if self.high < 0 else "worse" if self.low > 0 else "within_noise"


def training_passages(source: Snapshot) -> Passages:
    """List a source's passages in the order that training draws them."""
    return shuffled_passages(source, _PASSAGE_BYTES, "trained")


def draw(passages: Passages, targets: Targets, tokens: int) -> Sample:
    """Draw the first `tokens` tokens of these passages, or all if there are fewer."""
    bytes_per_token = targets.unit_bytes.sum() / len(targets.passages.ids)
    batches = passages.batches(tokens * bytes_per_token * _READ_AHEAD)
    parts, drawn = [], 0
    with (
        progress(f"draw {passages.source.name}", total=tokens, unit="token") as bar,
        closing(thread_map(partial(_encode, targets), batches)) as encoded,
    ):
        for part in encoded:
            parts.append(part)
            bar.update(part.tokens)
            if (drawn := drawn + part.tokens) >= tokens:
                break
    return Sample.concatenate(parts).head(min(drawn, tokens))


def _encode(targets: Targets, batch: tuple[Passages, pa.Array]) -> Sample:
    """Encode a batch of passages, leaving out the text that is scored or held out."""
    passages, texts = batch
    free: Ids = np.flatnonzero(~np.isin(passages.documents, targets.reserved))
    cleaned, rows = targets.leaks.clean(texts.take(to_arrow(free)))
    kept, drawn_bytes = passages[free[rows]], len(text_buffers(texts)[0])
    leaked_bytes = drawn_bytes - len(text_buffers(cleaned)[0])
    encoded = targets.encoding.encode(cleaned) if len(cleaned) else Ragged.from_lists([])
    return Sample(encoded, kept.documents, kept.hashes, drawn_bytes, leaked_bytes, len(encoded.ids))


def ngram_model(targets: Targets) -> NgramModel:
    """Make the n-gram model that scores these targets."""
    return NgramModel.for_scoring(targets.passages, targets.encoding.vocab_size)


def measure_ngrams(name: str, sample: Sample, model: NgramModel, targets: Targets) -> Measurement:
    """Train the n-gram model on a sample and score it, with a jackknife and a learning curve."""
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
    """Train transformers on a sample and score them.

    The result keeps the n-gram model's jackknife. One of its own would take twenty runs, and drown in their
    noise.
    """
    from corpusmill.evaluate.transformer import pick_device, train_and_score

    budget = Budget.for_one_pass(sample.tokens)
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


def difference(
    baseline: Measurement, candidate: Measurement, targets: Targets, target: int | None = None
) -> Difference:
    """Compare two models on one target, or by default on the mean of all."""
    weights = targets.weights(target)
    by_seed, shifts = candidate.bits - baseline.bits, candidate.shifts - baseline.shifts
    by_unit, groups = by_seed.mean(axis=0), len(shifts)
    jackknife, seeds = (groups - 1) / groups, len(by_seed)
    scored = _scored_variances(by_unit, weights, targets)
    trained = jackknife * float(np.square((shifts * weights).sum(axis=1)).sum())
    if seeds == 1:
        # A chance likeness of a training document to a scored one adds to both variances, so count it once.
        # A transformer borrows the n-gram model's shifts, so its own overlap is unknown and stays in.
        in_both = jackknife * sum(_scored_variances(row, weights, targets) for row in shifts)
        scored, trained = np.maximum(scored - in_both, 0), max(trained, float(np.sum(in_both)))
    # Each part is a variance with its degrees of freedom.
    parts = [*zip(scored, np.bincount(targets.target_of_unit) - 1, strict=True)]
    parts.append((trained, min(baseline.filled_groups, candidate.filled_groups) - 1))
    if seeds > 1:
        parts.append(((by_seed * weights).sum(axis=1).var(ddof=1) / seeds, seeds - 1))
    value, variance = float((by_unit * weights).sum()), float(sum(part for part, _ in parts))
    if variance == 0:
        return Difference(value, value, value)
    # This is the Welch-Satterthwaite equation.
    freedom = variance**2 / sum(part**2 / degrees for part, degrees in parts)
    margin = student_quantile(freedom) * variance**0.5
    return Difference(value, value - margin, value + margin)


def student_quantile(freedom: float) -> float:
    """Return how many standard errors the interval reaches, by Student's t distribution."""
    # With t = √freedom × tan(angle), the density is a power of the angle's cosine.
    angles = np.linspace(0, np.pi / 2, 20_001)
    mass = np.cumsum(np.cos((angles[:-1] + angles[1:]) / 2) ** (freedom - 1))
    return float(freedom**0.5 * np.tan(np.interp(CONFIDENCE * mass[-1], mass, angles[1:])))


def tokens_to_equal(baseline: Measurement, winner: Measurement, tokens: int, targets: Targets) -> int:
    """Find where the winner's curve crosses the baseline's final score, or the curve's first point."""
    weights = targets.weights()
    points = winner.curve | {tokens: winner.bits.mean(axis=0)}
    scores = np.array([(bits * weights).sum() for bits in points.values()])
    scores = np.maximum.accumulate(scores[::-1])  # Noise must not make fewer tokens look enough.
    goal = (baseline.bits.mean(axis=0) * weights).sum()
    return round(float(np.exp(np.interp(goal, scores, np.log(list(points)[::-1])))))


def _scored_variances(by_unit: Floats, weights: Floats, targets: Targets) -> Floats:
    """Estimate each target's variance as that of a ratio of two sums, bits over bytes."""
    target_of = targets.target_of_unit
    units = np.bincount(target_of)
    ratios = np.bincount(target_of, by_unit) / np.bincount(target_of, targets.unit_bytes)
    residuals = (by_unit - targets.unit_bytes * ratios[target_of]) * weights
    variances: Floats = np.bincount(target_of, np.square(residuals)) * units / (units - 1)
    return variances
