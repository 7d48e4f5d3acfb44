"""Give the difference between two models an interval that covers all that was left to chance.

Three variances add up: that of the scored documents, that of the training documents, and that of the seeds.
The second comes from a jackknife, which leaves out one group of documents at a time. It needs no spare text,
so it holds for a candidate that is used whole. What the candidates share is in the same group, and cancels.
"""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from corpusmill.core.arrays import Floats, Ids

CONFIDENCE = 0.95
FEWEST_UNITS = 4  # `tune` splits them in half, and a variance needs two.
ENOUGH_UNITS = 20


@dataclass(frozen=True)
class Units:
    """The scored text, in the units that an interval treats as independent: documents or chats, as a rule."""

    names: list[str]  # of the targets
    others: list[str]  # those of `names` that have no part in the mean
    target_of_unit: Ids
    unit_sizes: Floats  # what a loss is divided by: bytes, or a chat's target tokens

    def weights(self, target: int | None = None) -> Floats:
        """Return weights that turn the units' losses into the score of one target, or the mean of all."""
        weights: Floats = 1 / np.bincount(self.target_of_unit, self.unit_sizes)[self.target_of_unit]
        if target is None:
            counted = [n for n, name in enumerate(self.names) if name not in self.others]
            return np.where(np.isin(self.target_of_unit, counted), weights / len(counted), 0)
        return np.where(self.target_of_unit == target, weights, 0)


@dataclass(frozen=True)
class Measurement:
    """The losses of a trained model. The last axis of each array is the scored units."""

    losses: Floats  # a row for each seed
    shifts: Floats  # a row for each group of training documents: what replacing it by others would change
    filled_groups: int
    curve: dict[int, Floats] = field(default_factory=dict)  # the losses after fewer tokens


@dataclass(frozen=True)
class Difference:
    """A difference of scores, with its interval. Below 0, the candidate beats the baseline."""

    value: float
    low: float
    high: float

    @property
    def verdict(self) -> Literal["better", "worse", "within_noise"]:
        return "better" if self.high < 0 else "worse" if self.low > 0 else "within_noise"


def difference(
    baseline: Measurement, candidate: Measurement, targets: Units, target: int | None = None
) -> Difference:
    """Compare two models on one target, or by default on the mean of all."""
    weights = targets.weights(target)
    by_seed, shifts = candidate.losses - baseline.losses, candidate.shifts - baseline.shifts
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


def _scored_variances(by_unit: Floats, weights: Floats, targets: Units) -> Floats:
    """Estimate each target's variance as that of a ratio of two sums, losses over sizes."""
    target_of = targets.target_of_unit
    units = np.bincount(target_of)
    ratios = np.bincount(target_of, by_unit) / np.bincount(target_of, targets.unit_sizes)
    residuals = (by_unit - targets.unit_sizes * ratios[target_of]) * weights
    variances: Floats = np.bincount(target_of, np.square(residuals)) * units / (units - 1)
    return variances
