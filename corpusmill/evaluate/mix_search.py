"""Search the weights of a mix, by moving weight from the source that misses it least to another."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import permutations
from typing import Any

import numpy as np

from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.snapshots import Snapshot
from corpusmill.evaluate.comparison import Comparison, quick_tokens
from corpusmill.evaluate.ngram_model import Counts, NgramModel
from corpusmill.evaluate.passages import Passages
from corpusmill.evaluate.samples import Sample, training_passages
from corpusmill.evaluate.targets import Targets
from corpusmill.evaluate.tuning import Judge, Supply
from corpusmill.project.kinds.compare import FEWEST_TOKENS
from corpusmill.project.kinds.mixed import MixedSource

Parts = tuple[int, ...]  # a weight for each source, in ten-thousandths

_WHOLE = 10_000
_STEPS = (1600, 800, 400, 200, 100)
_MOVES_TRIED = 3
_LEAST_GAIN = 1e-5  # in bits per byte; less is not worth a change
_SAFE = 0.98  # of a source's size, which is an estimate, and the mix must build
_TOKENS_FOR_SIZE = 2_000_000  # drawn at least, for that estimate
_PREFIXES_KEPT = 6


@dataclass(frozen=True)
class TunedMix:
    present: dict[str, float]  # scaled to 1
    weights: dict[str, float]
    passes: dict[str, float]  # over each source, at the new weights
    budget: int
    max_repeats: float
    gain: Comparison


def tune_mix(
    mix: MixedSource,
    sources: Mapping[str, Snapshot],
    targets: Targets,
    *,
    tokens: int | None = None,
    built: Mapping[str, Any] | None = None,
    setting: str,
) -> TunedMix:
    """`built` is the `sources` of the built mix's manifest, which knows of near copies too."""
    tokens, budget = tokens or quick_tokens(targets.encoding), mix.tokens or mix.bytes
    usable = _usable(sources, mix)
    drawn = max(min(tokens, budget or tokens), _TOKENS_FOR_SIZE)
    supplies = {name: Supply.of(usable[name], targets, drawn) for name in sources}
    sizes = {name: _size(supplies[name], usable[name], (built or {}).get(name)) for name in sources}
    names, present = list(mix.sources), _shares(mix.sources)
    annealed = mix.anneal.share if mix.anneal else 0
    last = _shares(mix.anneal.sources) if mix.anneal else {}

    def overall(weights: Mapping[str, float]) -> dict[str, float]:
        return {
            name: (1 - annealed) * weights.get(name, 0) + annealed * last.get(name, 0) for name in sources
        }

    used = {name: share for name, share in overall(present).items() if share}
    if empty := [name for name in used if not sizes[name]]:
        raise CorpusmillError(
            f"params.yaml: {setting} has nothing to take from {empty[0]}, as all of it is held out, scored "
            "or in another source too. Set its weight to 0."
        )
    # With no budget the mix ends where a source does, and the new weights must not make it smaller.
    repeats = mix.max_repeats if budget else 1
    budget = budget or int(min(sizes[name] / share for name, share in used.items()))
    if (tokens := min(tokens, budget)) < FEWEST_TOKENS:
        raise CorpusmillError(
            f"params.yaml: {setting} has {budget} tokens, and tuning needs {FEWEST_TOKENS}."
        )
    most = {name: (repeats * sizes[name] / budget - overall({})[name]) / (1 - annealed) for name in names}
    limits = [_limit(most[name], present[name]) for name in names]
    if sum(limits) < _WHOLE - len(names):
        raise CorpusmillError(
            f"params.yaml: no weights give {setting} its budget of {budget}: its sources have about "
            f"{sum(sizes.values()):.0f}, and max_repeats is {repeats:g}. "
            "Lower the budget, or raise max_repeats."
        )
    if over := [name for name in names if present[name] * _SAFE > most[name]]:
        warn(f"{setting}: the present weights read {over[0]} more often than max_repeats allows.")

    judge = Judge(targets)
    samples = {name: supply.scaled(tokens / budget) for name, supply in supplies.items()}
    prefixes = {name: _Prefixes(judge.model, sample) for name, sample in samples.items()}

    def weights_of(parts: Parts) -> dict[str, float]:
        return {name: part / _WHOLE for name, part in zip(names, parts, strict=True)}

    def quotas(weights: Mapping[str, float]) -> dict[str, int]:
        return {name: round(share * tokens) for name, share in overall(weights).items() if share}

    @cache
    def loss(parts: Parts) -> float:
        counts = (prefixes[name].counts(quota) for name, quota in quotas(weights_of(parts)).items())
        return judge.bits_per_byte(sum(counts, judge.model.untrained()))

    def mixed(weights: Mapping[str, float]) -> Sample:
        return Sample.concatenate([samples[name].head(quota) for name, quota in quotas(weights).items()])

    found = descend(loss, _start([present[name] for name in names], limits), limits)
    unchanged = tuple(round(present[name] * _WHOLE) for name in names)
    weights = weights_of(found if over or loss(found) < loss(unchanged) - _LEAST_GAIN else unchanged)
    passes = {name: overall(weights)[name] * budget / max(sizes[name], 1) for name in names}
    gain = judge.gain(mixed(present), mixed(weights))
    return TunedMix(weights_of(unchanged), weights, passes, budget, repeats, gain)


def descend(loss: Callable[[Parts], float], parts: Parts, limits: list[int]) -> Parts:
    """Parts with the same sum, each within its limit, that no small move between two of them improves."""
    for step in _STEPS:
        while (better := _improve(loss, parts, limits, step)) != parts:
            parts = better
    return parts


def _improve(loss: Callable[[Parts], float], parts: Parts, limits: list[int], step: int) -> Parts:
    def changed(parts: Parts, changes: Mapping[int, int]) -> Parts:
        return tuple(part + changes.get(place, 0) for place, part in enumerate(parts))

    def slope(place: int, change: int) -> float:
        return (loss(changed(parts, {place: change})) - loss(parts)) / abs(change) if change else math.inf

    def moved(parts: Parts, giver: int, taker: int) -> Parts:
        amount = min(step, parts[giver], limits[taker] - parts[taker])
        return changed(parts, {giver: -amount, taker: amount})

    # Measure each source's slope down and up once, rank all pairs by the sum, and try only the best pairs.
    giving = [slope(place, -min(step, part)) for place, part in enumerate(parts)]
    taking = [slope(place, min(step, limits[place] - part)) for place, part in enumerate(parts)]
    pairs = sorted(permutations(range(len(parts)), 2), key=lambda pair: giving[pair[0]] + taking[pair[1]])
    for giver, taker in pairs[:_MOVES_TRIED]:
        best = parts
        while loss(further := moved(best, giver, taker)) < loss(best) - _LEAST_GAIN:
            best = further
        if best != parts:
            return best
    return parts


def _shares(weights: Mapping[str, float]) -> dict[str, float]:
    return {name: weight / sum(weights.values()) for name, weight in weights.items()}


def _usable(sources: Mapping[str, Snapshot], mix: MixedSource) -> dict[str, Passages]:
    """As in the mix, a copy stays in the smallest source that has it."""
    usable, seen = {}, np.zeros(0, np.uint64)
    for name in sorted(sources, key=lambda name: (sources[name].manifest["text_bytes"], name)):
        passages = training_passages(sources[name])
        usable[name] = passages[~np.isin(passages.documents, seen)].distinct() if mix.dedup else passages
        seen = np.concatenate([seen, passages.documents])
    return usable


def _size(supply: Supply, passages: Passages, built: Mapping[str, Any] | None) -> float:
    if not built or built["sha256"] != passages.source.manifest["sha256"] or not supply.size:
        return supply.size
    sample = supply.sample
    estimated_bytes = int(passages.sizes.sum()) * (1 - sample.leaked_bytes / sample.drawn_bytes)
    return supply.size * min(1.0, int(built["available_bytes"]) / estimated_bytes)


def _limit(most: float, present: float) -> int:
    """The highest weight to try. `most` is an estimate, so a present weight just over it may stay."""
    allowed = max(most * _SAFE, present if present * _SAFE <= most else 0)
    return min(math.floor(allowed * _WHOLE + 1e-6), _WHOLE)


def _start(present: list[float], limits: list[int]) -> Parts:
    """The present weights, with what is over a limit given to the sources that have most room."""
    parts = [
        min(round(weight * 100) * _WHOLE // 100, limit) for weight, limit in zip(present, limits, strict=True)
    ]
    for place in sorted(range(len(parts)), key=lambda place: parts[place] - limits[place]):
        parts[place] += max(-parts[place], min(_WHOLE - sum(parts), limits[place] - parts[place]))
    return tuple(parts)


class _Prefixes:
    """The counts of a sample's first tokens, found from those of the nearest number asked for before."""

    def __init__(self, model: NgramModel, sample: Sample) -> None:
        self._model, self._ids = model, sample.passages.ids
        self._known: dict[int, Counts] = {}
        self._whole: Counts | None = None

    def counts(self, tokens: int) -> Counts:
        passes, rest = divmod(tokens, len(self._ids))
        if not passes:
            return self._head(rest)
        if self._whole is None:
            self._whole = self._head(len(self._ids))
        return self._whole * np.int32(passes) + self._head(rest)

    def _head(self, tokens: int) -> Counts:
        nearest = min([*self._known, 0], key=lambda known: abs(known - tokens))
        counts = self._known[nearest] if nearest in self._known else self._model.untrained()
        if nearest != tokens:
            between = self._model.count(self._ids, min(nearest, tokens), max(nearest, tokens))
            counts = counts + between if tokens > nearest else counts - between
        self._known.pop(tokens, None)  # so that it is the newest
        self._known[tokens] = counts
        if len(self._known) > _PREFIXES_KEPT:
            del self._known[next(iter(self._known))]
        return counts
