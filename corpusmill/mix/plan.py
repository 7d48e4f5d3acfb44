"""Which documents a mix takes, and in what order. It is arithmetic on their sizes, and reads no text.

Each source is a deck, shuffled by the seed and its own name, and dealt from the top. So a larger quota
takes the same documents and then more, whatever the other sources do.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids, random_numbers
from corpusmill.core.errors import CorpusmillError

# How far the sources together may run past their quotas: as a part of a phase, and of a tenth of the mix.
_PHASE_SLACK = Fraction(4, 1000)
_TENTH_SLACK = Fraction(2, 100)
_NEIGHBOURHOOD = 1 << 18  # tokens or bytes, within which a later pass has a new order
TYPICAL_OF = 100  # a source's typical size is the median of this many documents from the top


@dataclass(frozen=True)
class Phase:
    """A stretch of the mix with shares of its own: the main part, or the anneal."""

    length: Fraction  # as a part of the whole mix
    shares: dict[str, Fraction]  # above 0, and adding up to 1


@dataclass(frozen=True)
class Plan:
    """Document `i` of the mix is row `rows[i]` of the source `names[sources[i]]`."""

    names: list[str]
    sources: NDArray[np.int32]
    rows: Ids
    phase_ends: list[int]  # the count of documents up to the end of each phase

    def rows_of(self, name: str) -> Ids:
        """A source's rows in the mix's order, with their repeats. It has none if its weight is 0."""
        return self.rows[self.sources == self.names.index(name)] if name in self.names else self.rows[:0]


def phases_of(
    weights: Mapping[str, float], anneal_share: float = 0, anneal_weights: Mapping[str, float] | None = None
) -> list[Phase]:
    """Exact fractions, so that neither the order nor the scale of the weights can change a byte."""
    last = _exact(anneal_share) if anneal_weights else Fraction(0)
    phases = []
    for length, given in ((1 - last, weights), (last, anneal_weights or {})):
        exact = {name: _exact(weight) for name, weight in sorted(given.items()) if weight}
        if length:
            phases.append(
                Phase(length, {name: weight / sum(exact.values()) for name, weight in exact.items()})
            )
    return phases


def overall_shares(phases: list[Phase]) -> dict[str, Fraction]:
    """Each source's share of the whole mix, in order of name."""
    names = sorted({name for phase in phases for name in phase.shares})
    return {
        name: sum((phase.length * phase.shares.get(name, 0) for phase in phases), Fraction())
        for name in names
    }


def largest_budget(totals: Mapping[str, int], phases: list[Phase], passes: float = 1) -> Fraction:
    """The most that sources of these total sizes give, with none read more than `passes` times."""
    return min(totals[name] * _exact(passes) / share for name, share in overall_shares(phases).items())


def plan_mix(
    sizes: Mapping[str, Ids],
    phases: list[Phase],
    budget: int | None,
    *,
    max_repeats: float = 4,
    seed: int = 42,
    setting: str = "the mix",
    unit: str = "tokens",
) -> Plan:
    """`sizes` has the size of each document of each source, and 0 for one that must not be taken.

    A `budget` of None is the most that needs no repeat. The document that crosses a quota is taken whole.
    """
    shares = overall_shares(phases)
    totals = {name: int(sizes[name].sum()) for name in shares}
    if empty := [name for name, total in totals.items() if not total]:
        raise CorpusmillError(f"params.yaml: {setting} has nothing left to take from {empty[0]}. Remove it.")
    if budget is not None and budget > largest_budget(totals, phases, max_repeats):
        raise _budget_missed(totals, phases, budget, max_repeats, setting, unit)
    total = largest_budget(totals, phases) if budget is None else Fraction(budget)
    decks = {name: _Deck(sizes[name], seed, name) for name in shares}
    sources, rows, start = [], [], Fraction(0)
    for phase in phases:
        hands = {name: _deal_phase(decks[name], name, phase, start, total) for name in phase.shares}
        order = np.argsort(_due_times(hands, sizes, phase), kind="stable")
        numbers = np.array([list(shares).index(name) for name in hands], np.int32)
        sources.append(np.repeat(numbers, [len(hand) for hand in hands.values()])[order])
        rows.append(np.concatenate([hands.pop(name) for name in phase.shares])[order])
        start += phase.length
    ends = np.cumsum([len(part) for part in rows]).tolist()
    return Plan(list(shares), np.concatenate(sources), np.concatenate(rows), ends)


def deck_keys(seed: int, source: str, count: int, *, start: int = 0) -> NDArray[np.uint64]:
    """A random number for each document of a source. The lowest is dealt first."""
    return random_numbers(seed, f"mix/{source}", count, start=start)


def _exact(number: float) -> Fraction:
    """The number as it was typed: 0.7 is 7/10."""
    return Fraction(str(number))


def _due_times(hands: Mapping[str, Ids], sizes: Mapping[str, Ids], phase: Phase) -> NDArray[np.float64]:
    """The middle of a document goes where its source is due to have reached it."""
    lengths = ((sizes[name][hand], float(phase.shares[name])) for name, hand in hands.items())
    return np.concatenate([(np.cumsum(own) - own / 2) / share for own, share in lengths])


def _deal_phase(deck: "_Deck", name: str, phase: Phase, start: Fraction, total: Fraction) -> Ids:
    """Deal a tenth of the mix at a time, so that a long document falls within one and not across two."""
    share, end = phase.shares[name], start + phase.length
    tenths = (Fraction(tenth, 10) for tenth in range(10))
    marks = [start, *(mark for mark in tenths if start < mark < end), end]
    limit = deck.owed + total * phase.length * share
    phase_slack = total * phase.length * _PHASE_SLACK / len(phase.shares)
    tenth_slack = total / 10 * _TENTH_SLACK / len(phase.shares)
    hands = []
    for before, mark in pairwise(marks):
        quota = total * (mark - before) * share
        deck.owed += quota
        room = float(quota + tenth_slack) if mark < end else math.inf
        slack = min(tenth_slack, limit - deck.owed + phase_slack)
        hands.append(deck.deal(float(slack), room=room, limit=float(limit + phase_slack)))
    return np.concatenate(hands)


class _Deck:
    """A source's documents in seeded order. It is shuffled again only when all have been dealt."""

    def __init__(self, sizes: Ids, seed: int, source: str) -> None:
        self.owed = Fraction(0)  # the sum of its quotas so far
        self._dealt = 0
        self._sizes, self._seed, self._source, self._passes = sizes, seed, source, 0
        self._rest = self._shuffled()
        self._typical = float(np.median(sizes[self._rest[:TYPICAL_OF]]))

    def deal(self, slack: float, *, room: float, limit: float) -> Ids:
        """Deal up to `owed`. A long document that would end over `slack` past it waits for the next deal.

        One that is longer than `room` fits in no deal, so it opens the next, if it ends within `limit`.
        """
        target, before = math.ceil(self.owed), self._dealt
        hands = [self._rest[:0]]
        while self._dealt < target:
            if len(self._rest) == 0:
                self._rest = self._shuffled()
            whole = int(np.searchsorted(np.cumsum(self._sizes[self._rest]), target - self._dealt))
            hands.append(self._take(np.arange(whole)))
            if len(self._rest):
                size = int(self._sizes[self._rest[0]])
                opens = self._dealt == before and room < size <= limit - before
                hands.append(self._take(np.arange(1) if opens else self._fillers(target, slack)))
        return np.concatenate(hands)

    def _fillers(self, target: int, slack: float) -> Ids:
        """The places of the next documents that reach the target, or of the shortest if none fits."""
        ceiling = target + max(slack, 2 * self._typical)
        places, reached = [], self._dealt
        for place, size in enumerate(map(int, self._sizes[self._rest])):
            if reached + size <= ceiling:
                places.append(place)
                reached += size
                if reached >= target:
                    break
        return np.array(places or [int(self._sizes[self._rest].argmin())])

    def _take(self, places: Ids) -> Ids:
        hand, self._rest = self._rest[places], np.delete(self._rest, places)
        self._dealt += int(self._sizes[hand].sum())
        return hand

    def _shuffled(self) -> Ids:
        order = np.argsort(deck_keys(self._seed, self._source, len(self._sizes)), kind="stable")
        order = order[self._sizes[order] > 0]
        if self._passes:
            # Only neighbours swap: a document's repeats stay a pass apart, and the text is read in order.
            keys = random_numbers(self._seed, f"mix/{self._source}/{self._passes}", len(order))
            order = order[np.lexsort((keys, np.cumsum(self._sizes[order]) // _NEIGHBOURHOOD))]
        self._passes += 1
        return order


def _budget_missed(
    totals: Mapping[str, int], phases: list[Phase], budget: int, max_repeats: float, setting: str, unit: str
) -> CorpusmillError:
    passes, name = max(
        (budget * share / totals[name], name) for name, share in overall_shares(phases).items()
    )
    most = math.floor(largest_budget(totals, phases, max_repeats))
    return CorpusmillError(
        f"params.yaml: {setting}.{unit} is {budget}, but {name} ran out: its {totals[name]} {unit} would be "
        f"read {math.ceil(passes * 100) / 100:g} times, and max_repeats is {max_repeats:g}. Lower "
        f"{setting}.{unit} to {most}, lower the weight of {name}, or raise {setting}.max_repeats."
    )
