"""The difference between two models, with an interval for all that was left to chance.

Three variances add up: that of the scored documents, that of the training documents, and that of the seeds.
The second comes from a jackknife, which leaves out one group of documents at a time. It needs no spare text,
so it holds for a candidate that is used whole. A document is in the same group in every candidate, so what
they share cancels.
"""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from corpusmill.evaluate.ngram_model import Floats
from corpusmill.evaluate.targets import Targets

Verdict = Literal["baseline", "better", "worse", "within_noise"]

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Measurement:
    """The last axis of each array is the scored units."""

    bits: Floats  # a row for each seed
    shifts: Floats  # a row for each group of training documents: what replacing it by others would change
    filled_groups: int
    curve: dict[int, Floats]  # the bits after fewer tokens


@dataclass(frozen=True)
class Difference:
    """In bits per byte. Below 0, the candidate is the better."""

    value: float
    low: float
    high: float

    @property
    def verdict(self) -> Verdict:
        return "better" if self.high < 0 else "worse" if self.low > 0 else "within_noise"


def difference(
    baseline: Measurement, candidate: Measurement, targets: Targets, target: int | None = None
) -> Difference:
    """On one target, or by default over the mean of all."""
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
    # Pairs of a variance and its degrees of freedom.
    parts = [*zip(scored, np.bincount(targets.target_of_unit) - 1, strict=True)]
    parts.append((trained, min(baseline.filled_groups, candidate.filled_groups) - 1))
    if seeds > 1:
        parts.append(((by_seed * weights).sum(axis=1).var(ddof=1) / seeds, seeds - 1))
    value, variance = float((by_unit * weights).sum()), float(sum(part for part, _ in parts))
    if variance == 0:
        return Difference(value, value, value)
    freedom = variance**2 / sum(part**2 / degrees for part, degrees in parts)  # Welch and Satterthwaite's
    margin = student_quantile(freedom) * variance**0.5
    return Difference(value, value - margin, value + margin)


def student_quantile(freedom: float) -> float:
    """The reach of the interval, in standard errors."""
    # With t = √freedom × tan(angle), the density is a power of the angle's cosine.
    angles = np.linspace(0, np.pi / 2, 20_001)
    mass = np.cumsum(np.cos((angles[:-1] + angles[1:]) / 2) ** (freedom - 1))
    return float(freedom**0.5 * np.tan(np.interp(CONFIDENCE * mass[-1], mass, angles[1:])))


def tokens_to_equal(baseline: Measurement, winner: Measurement, tokens: int, targets: Targets) -> int:
    """Where the winner's curve crosses the baseline's final score. Never below the curve's first point."""
    weights = targets.weights()
    points = winner.curve | {tokens: winner.bits.mean(axis=0)}
    scores = np.array([(bits * weights).sum() for bits in points.values()])
    scores = np.maximum.accumulate(scores[::-1])  # noise must not make fewer tokens look enough
    goal = (baseline.bits.mean(axis=0) * weights).sum()
    return round(float(np.exp(np.interp(goal, scores, np.log(list(points)[::-1])))))


def _scored_variances(by_unit: Floats, weights: Floats, targets: Targets) -> Floats:
    """For each target, that of a ratio of sums: bits over bytes."""
    target_of = targets.target_of_unit
    units, ratios = (
        np.bincount(target_of),
        np.bincount(target_of, by_unit) / np.bincount(target_of, targets.unit_bytes),
    )
    residuals = (by_unit - targets.unit_bytes * ratios[target_of]) * weights
    variances: Floats = np.bincount(target_of, np.square(residuals)) * units / (units - 1)
    return variances
