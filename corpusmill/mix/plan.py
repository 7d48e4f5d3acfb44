"""Plan which documents a mix takes, and in what order. It is arithmetic on their sizes, and reads no text.

Each source is shuffled by the seed and its own name, and drawn from the start of that order. So a larger
quota takes the same documents and then more, whatever the other sources do.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids, random_numbers
from corpusmill.core.errors import CorpusmillError
from corpusmill.settings.mixed import MixedSource

# How far the sources together may run past their quotas: as a part of a phase, and of a tenth of the mix.
_PHASE_SLACK = Fraction(4, 1000)
_TENTH_SLACK = Fraction(2, 100)
_NEIGHBOURHOOD = 1 << 18  # tokens or bytes, within which a later pass has a new order
TYPICAL_OF = 100  # a source's typical size is the median of this many documents of its shuffled order


@dataclass(frozen=True)
class Phase:
    """A stretch of the mix with shares of its own: the main part, or the anneal."""

    length: Fraction  # as a part of the whole mix
    shares: dict[str, Fraction]  # above 0, and adding up to 1


@dataclass(frozen=True)
class Plan:
    """The mix's order: document `i` is row `rows[i]` of the source `names[sources[i]]`."""

    names: list[str]
    sources: NDArray[np.int32]
    rows: Ids
    phase_ends: list[int]  # the count of documents up to the end of each phase

    def rows_of(self, name: str) -> Ids:
        """Return a source's rows in the mix's order, with their repeats. It has none if its weight is 0."""
        return self.rows[self.sources == self.names.index(name)] if name in self.names else self.rows[:0]


def plan_mix(sizes: Mapping[str, Ids], settings: MixedSource) -> Plan:
    """Choose and order the documents. The document that crosses a quota is taken whole.

    `sizes` has the size of each document of each source, and 0 for one that must not be taken. Every source
    needs a document to take.
    """
    names, budget = list(overall_shares(settings)), budget_of(settings)
    totals = {name: int(sizes[name].sum()) for name in names}
    if budget is not None and budget > largest_budget(totals, settings, settings.max_repeats):
        raise _budget_missed(totals, settings, budget)
    total = largest_budget(totals, settings) if budget is None else Fraction(budget)
    samplers = {name: _Sampler(sizes[name], settings.seed, name) for name in names}
    sources, rows, start = [], [], Fraction(0)
    for phase in phases_of(settings):
        draws = {name: _draw_phase(samplers[name], name, phase, start, total) for name in phase.shares}
        order = np.argsort(_due_times(draws, sizes, phase), kind="stable")
        numbers = np.array([names.index(name) for name in draws], np.int32)
        sources.append(np.repeat(numbers, [len(drawn) for drawn in draws.values()])[order])
        rows.append(np.concatenate([draws.pop(name) for name in phase.shares])[order])
        start += phase.length
    ends = np.cumsum([len(part) for part in rows]).tolist()
    return Plan(names, np.concatenate(sources), np.concatenate(rows), ends)


def phases_of(settings: MixedSource) -> list[Phase]:
    """Turn the weights into exact fractions, so that neither their order nor their scale changes a byte."""

    def phase(length: Fraction, weights: Mapping[str, float]) -> Phase:
        exact = {name: _exact(weight) for name, weight in sorted(weights.items()) if weight}
        total = sum(exact.values())
        return Phase(length, {name: weight / total for name, weight in exact.items()})

    if not settings.anneal:
        return [phase(Fraction(1), settings.sources)]
    last = _exact(settings.anneal.share)
    return [phase(1 - last, settings.sources), phase(last, settings.anneal.sources)]


def budget_of(settings: MixedSource) -> int | None:
    """Return the mix's budget in its unit, or None for the most that needs no repeat."""
    return settings.tokens or settings.bytes


def unit_of(settings: MixedSource) -> str:
    """Name what the sizes, the shares and the budget count."""
    return "tokens" if settings.tokenizer else "bytes"


def overall_shares(settings: MixedSource) -> dict[str, Fraction]:
    """Return each source's share of the whole mix, in order of name. Those with no weight are left out."""
    shares: dict[str, Fraction] = defaultdict(Fraction)
    for phase in phases_of(settings):
        for name, share in phase.shares.items():
            shares[name] += phase.length * share
    return dict(sorted(shares.items()))


def largest_budget(totals: Mapping[str, int], settings: MixedSource, passes: float = 1) -> Fraction:
    """Return the most that sources of these total sizes give, with none read more than `passes` times."""
    return min(totals[name] * _exact(passes) / share for name, share in overall_shares(settings).items())


def shuffle_keys(seed: int, source: str, count: int, *, start: int = 0) -> NDArray[np.uint64]:
    """Return a random number for each document of a source. The lowest is drawn first."""
    return random_numbers(seed, f"mix/{source}", count, start=start)


def _exact(number: float) -> Fraction:
    """Return the number as it was typed: 0.7 is 7/10."""
    return Fraction(str(number))


def _due_times(draws: Mapping[str, Ids], sizes: Mapping[str, Ids], phase: Phase) -> NDArray[np.float64]:
    """Place each drawn document in the phase: its middle goes where its source is due to reach it."""
    lengths = ((sizes[name][rows], float(phase.shares[name])) for name, rows in draws.items())
    return np.concatenate([(np.cumsum(own) - own / 2) / share for own, share in lengths])


def _draw_phase(sampler: "_Sampler", name: str, phase: Phase, start: Fraction, total: Fraction) -> Ids:
    """Draw a tenth of the mix at a time, so that a long document falls within one and not across two."""
    share, end = phase.shares[name], start + phase.length
    tenths = (Fraction(tenth, 10) for tenth in range(10))
    marks = [start, *(mark for mark in tenths if start < mark < end), end]
    limit = sampler.quota + total * phase.length * share
    phase_slack = total * phase.length * _PHASE_SLACK / len(phase.shares)
    tenth_slack = total / 10 * _TENTH_SLACK / len(phase.shares)
    draws = []
    for before, mark in pairwise(marks):
        quota = total * (mark - before) * share
        sampler.quota += quota
        room = float(quota + tenth_slack) if mark < end else math.inf
        slack = min(tenth_slack, limit - sampler.quota + phase_slack)
        draws.append(sampler.draw(float(slack), room=room, limit=float(limit + phase_slack)))
    return np.concatenate(draws)


class _Sampler:
    """A source's documents in seeded order, which is shuffled again only when all have been drawn."""

    def __init__(self, sizes: Ids, seed: int, source: str) -> None:
        self.quota = Fraction(0)  # the sum of its quotas so far
        self._drawn = 0
        self._sizes, self._seed, self._source, self._passes = sizes, seed, source, 0
        self._rest = self._shuffled()
        self._typical = float(np.median(sizes[self._rest[:TYPICAL_OF]]))

    def draw(self, slack: float, *, room: float, limit: float) -> Ids:
        """Draw up to `quota`. A long document that would end over `slack` past it waits for the next draw.

        One that is longer than `room` fits in no draw, so it opens the next, if it ends within `limit`.
        """
        target, before = math.ceil(self.quota), self._drawn
        draws = [self._rest[:0]]
        while self._drawn < target:
            if len(self._rest) == 0:
                self._rest = self._shuffled()
            whole = int(np.searchsorted(np.cumsum(self._sizes[self._rest]), target - self._drawn))
            draws.append(self._take(np.arange(whole)))
            if len(self._rest):
                size = int(self._sizes[self._rest[0]])
                opens = self._drawn == before and room < size <= limit - before
                draws.append(self._take(np.arange(1) if opens else self._fillers(target, slack)))
        return np.concatenate(draws)

    def _fillers(self, target: int, slack: float) -> Ids:
        """Return the places of the next documents that reach the target, or of the shortest if none fits."""
        # A document of up to twice the typical size always fits, or a small mix would take only short ones.
        ceiling = target + max(slack, 2 * self._typical)
        places, reached = [], self._drawn
        for place, size in enumerate(map(int, self._sizes[self._rest])):
            if reached + size <= ceiling:
                places.append(place)
                reached += size
                if reached >= target:
                    break
        return np.array(places or [int(self._sizes[self._rest].argmin())])

    def _take(self, places: Ids) -> Ids:
        rows, self._rest = self._rest[places], np.delete(self._rest, places)
        self._drawn += int(self._sizes[rows].sum())
        return rows

    def _shuffled(self) -> Ids:
        """Return the rows that may be taken, in the order of the next pass over the source."""
        order = np.argsort(shuffle_keys(self._seed, self._source, len(self._sizes)), kind="stable")
        order = order[self._sizes[order] > 0]
        if self._passes:
            # Only neighbours swap: a document's repeats stay a pass apart, and the text is read in order.
            keys = random_numbers(self._seed, f"mix/{self._source}/{self._passes}", len(order))
            order = order[np.lexsort((keys, np.cumsum(self._sizes[order]) // _NEIGHBOURHOOD))]
        self._passes += 1
        return order


def _budget_missed(totals: Mapping[str, int], settings: MixedSource, budget: int) -> CorpusmillError:
    key, unit, repeats = settings.key, unit_of(settings), settings.max_repeats
    shares = overall_shares(settings)
    passes, name = max((budget * share / totals[name], name) for name, share in shares.items())
    most = math.floor(largest_budget(totals, settings, repeats))
    return CorpusmillError(
        f"params.yaml: {key}.{unit} is {budget}, but {name} ran out: its {totals[name]} {unit} would be "
        f"read {math.ceil(passes * 100) / 100:g} times, and max_repeats is {repeats:g}. Lower "
        f"{key}.{unit} to {most}, lower the weight of {name}, or raise {key}.max_repeats."
    )
