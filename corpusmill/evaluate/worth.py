"""Find how many of the baseline's tokens a candidate is worth, on the baseline's own learning curve.

The n-gram model reads on through the baseline, and is scored as it goes. A score that lies off the part of
the curve that was measured gets a bound, since nothing says how the curve goes on.
"""

from collections.abc import Iterator
from contextlib import closing

import numpy as np

from corpusmill.core.arrays import Floats
from corpusmill.core.terminal import progress
from corpusmill.evaluate.ngram_model import NgramModel
from corpusmill.evaluate.outcomes import Metrics
from corpusmill.evaluate.passages import Passages
from corpusmill.evaluate.targets import Targets, draw_in_parts

# The curve has a point at each of these multiples of a candidate's tokens, as far as the baseline has text.
_MULTIPLES = (1 / 16, 1 / 8, 1 / 4, 1 / 2, 0.7, 1, 1.4, 2, 3, 4, 6, 8, 10, 12)
_MULTIPLE_A_READ = 5  # Each read of the source serves this much of the curve.


def worth_of(
    goals: Floats, weights: Floats, baseline: Passages, tokens: int, model: NgramModel, targets: Targets
) -> list[Metrics]:
    """Find where the baseline first reaches each goal, in bits per byte by that row of `weights`."""
    curve: dict[int, Floats] = {}
    for read, bits in _learning_curve(baseline, tokens, model, targets):
        curve[read] = (weights * bits).sum(axis=1)
        if (curve[read] <= goals).all():
            break
    sizes, scores = list(curve), np.array(list(curve.values()))
    return [_crossing(sizes, scores[:, row], goal) for row, goal in enumerate(goals)]


def _crossing(sizes: list[int], scores: Floats, goal: float) -> Metrics:
    if goal < scores.min():
        return {"tokens": sizes[-1], "bound": "more_than"}
    if not (after := int(np.argmax(scores <= goal))):
        return {"tokens": sizes[0], "bound": "less_than"}
    around = [after, after - 1]
    tokens = np.exp(np.interp(goal, scores[around], np.log(sizes)[around]))
    return {"tokens": round(float(tokens)), "bound": "about"}


def _learning_curve(
    passages: Passages, tokens: int, model: NgramModel, targets: Targets
) -> Iterator[tuple[int, Floats]]:
    """Yield the tokens read and the bits of each scored unit, at each point and where the text ends."""
    points, counts, read = [round(tokens * multiple) for multiple in _MULTIPLES], model.untrained(), 0
    with (
        progress(f"learn {passages.source.name}", total=points[-1], unit="token") as bar,
        closing(draw_in_parts(passages, targets, _MULTIPLE_A_READ * tokens)) as parts,
    ):
        for part in parts:
            start = 0
            for stop in (point - read for point in points if read < point <= read + part.tokens):
                counts += model.count(part.passages.ids, start, stop)
                start = stop
                yield read + stop, targets.by_unit(model.bits(counts))
            if (read := read + part.tokens) >= points[-1]:
                return
            counts += model.count(part.passages.ids, start)
            bar.update(part.tokens)
    yield read, targets.by_unit(model.bits(counts))
