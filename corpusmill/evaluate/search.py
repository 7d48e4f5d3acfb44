"""Search the weights of a mix, or how much of a scored source to keep.

A trial is a scale model of the real run: it trains on a part of the budget, from the same part of each
source, so that text repeats as it would. The search sees half of the scored text, and its outcome is judged
on the other half.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import permutations
from typing import Any

import numpy as np

from corpusmill.chat.roles import ChatWriter, chat_writer
from corpusmill.core.arrays import Floats
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.snapshots import Snapshot
from corpusmill.curate.select import selected_flags
from corpusmill.evaluate.compare import compare_samples
from corpusmill.evaluate.measure import ngram_model, quick_tokens, require_text
from corpusmill.evaluate.ngram_model import Counts, NgramModel
from corpusmill.evaluate.outcomes import Metrics
from corpusmill.evaluate.passages import Passages
from corpusmill.evaluate.targets import Encoding, Sample, Targets, draw, training_passages
from corpusmill.mix.plan import budget_of, overall_shares
from corpusmill.settings.evaluation import BYTES, FEWEST_TOKENS
from corpusmill.settings.mixed import MixedSource
from corpusmill.settings.params import Params
from corpusmill.settings.selected import SelectedSource

Parts = tuple[int, ...]  # a weight for each source, in ten-thousandths
PRESENT, TUNED = "present", "tuned"

_KEEP_PERCENTS = (100, 80, 60, 50, 40, 30, 25, 20, 15, 10, 7, 5, 3, 2, 1, 0.5, 0.2, 0.1)
_USUAL_REPEATS = 4
_SAFE_SHARE = 0.98  # A source's size is an estimate, and the tuned settings must still build.
_WHOLE = 10_000
_STEPS = (1600, 800, 400, 200, 100)  # The search moves this much weight at a time, and then less.
_MOVES_TRIED = 3
_LEAST_GAIN = 1e-5  # Fewer bits per byte than this are not worth a change.
_TOKENS_FOR_SIZE = 2_000_000  # At least this many are drawn to estimate a source's size.
_PREFIXES_KEPT = 6


@dataclass(frozen=True)
class _Supply:
    """The first tokens of a source, and the size of the whole source."""

    sample: Sample
    size: float  # in the encoding's unit, without layout; an estimate, unless the sample is all of it

    @classmethod
    def of(cls, passages: Passages, targets: Targets, tokens: int) -> "_Supply":
        """Draw `tokens` tokens, and estimate the source's size from them."""
        sample = draw(passages, targets, tokens)
        # A budget in bytes counts no delimiters.
        kept = sample.drawn_tokens if targets.encoding.tokenizer else sample.drawn_bytes - sample.leaked_bytes
        return cls(sample, int(passages.sizes.sum()) * kept / max(sample.drawn_bytes, 1))

    def scaled(self, scale: float) -> Sample:
        """Take the part of the source that a trial on this part of the budget may use."""
        if scale == 1:
            return self.sample
        return self.sample.head(min(self.sample.tokens, max(1, round(self.size * scale))))


class _Judge:
    """A scorer that uses one half of the targets for trials, and the other for the outcome."""

    def __init__(self, targets: Targets) -> None:
        self._searched, self._unseen = targets.halves()
        self._weights = self._searched.weights()
        self.model = ngram_model(self._searched)

    def bits_per_byte(self, counts: Counts) -> float:
        """Score a trial's counts on the half that the search sees."""
        return float((self._searched.by_unit(self.model.bits(counts)) * self._weights).sum())

    def gain(self, present: Sample, tuned: Sample) -> Metrics:
        """Compare the tuned sample with the present one, on the half that the search did not see."""
        return compare_samples({PRESENT: present, TUNED: tuned}, self._unseen)


@dataclass(frozen=True)
class Demand:
    """The tokens that a mix or a set of shards takes from a source."""

    setting: str
    budget: int
    max_repeats: float
    tokenizer: str


@dataclass(frozen=True)
class Trial:
    """The result of one value of `keep`."""

    bits_per_byte: float
    passes: float


@dataclass(frozen=True)
class TunedKeep:
    """The best `keep` that was found, with every trial."""

    present: float
    keep: float
    trials: dict[float, Trial]
    budget: int
    max_repeats: float
    gain: Metrics


def demand_on(params: Params, source: str) -> Demand | None:
    """Find the first set of shards or mix that takes a fixed budget from this source."""
    for shards in params.shards.values():
        if shards.source == source and shards.train_tokens:
            budget = shards.train_tokens + shards.validation_tokens
            return Demand(shards.key, budget, 1, shards.tokenizer)
    for mix in params.sources.mixed.values():
        if taken := round(overall_shares(mix).get(source, 0) * (budget_of(mix) or 0)):
            return Demand(mix.key, taken, mix.max_repeats, mix.tokenizer or BYTES)
    return None


def tune_keep(
    selected: SelectedSource,
    source: Snapshot,
    scores: Floats,
    targets: Targets,
    *,
    demand: Demand | None = None,
    tokens: int | None = None,
) -> TunedKeep:
    """Try each share to keep. Keeping less gives better text, but repeats it sooner.

    The budget is that of `demand`, or else `tokens`, or else the size of the present selection.
    """
    passages, present, judge = training_passages(source), selected.keep or 1.0, _Judge(targets)

    def supply(keep: float, tokens: int) -> _Supply:
        flags = selected_flags(scores, keep=keep, min_score=selected.min_score)
        return _Supply.of(passages[flags[passages.rows]], targets, tokens)

    quick = tokens or quick_tokens(targets.encoding)
    now = supply(present, quick)
    require_text(selected.key, now.sample)
    growth = targets.encoding.growth_by_layout(source)
    budget = demand.budget if demand else tokens or int(now.size * growth)
    repeats, tokens = demand.max_repeats if demand else _USUAL_REPEATS, min(quick, budget)

    def trained(supply: _Supply) -> Sample:
        return supply.scaled(tokens / budget).head(round(tokens / growth))

    trials, best = {}, None
    for keep in sorted({present, *(percent / 100 for percent in _KEEP_PERCENTS)}, reverse=True):
        found = now if keep == present else supply(keep, tokens)
        size = found.size * growth
        if budget > repeats * size * (1 if keep == present else _SAFE_SHARE):
            if keep > present:
                continue
            break
        sample = trained(found)
        trials[keep] = Trial(judge.bits_per_byte(judge.model.count(sample.passages.ids)), budget / size)
        # Trials tie where `min_score` cuts deeper than `keep` does. The present setting wins a tie.
        rank = trials[keep].bits_per_byte, keep != present
        if best is None or rank < best[0]:
            best = rank, keep, sample
    if best is None:
        asker = demand.setting if demand else "--tokens"
        raise CorpusmillError(
            f"No `keep` gives {selected.key} the {budget} tokens that {asker} asks "
            f"for, in {repeats:g} passes at most. Lower that budget."
        )
    return TunedKeep(present, best[1], trials, budget, repeats, judge.gain(trained(now), best[2]))


@dataclass(frozen=True)
class TunedMix:
    """The best weights that were found."""

    present: dict[str, float]  # scaled to 1
    weights: dict[str, float]
    passes: dict[str, float]  # over each source, at the new weights
    budget: int
    max_repeats: float
    gain: Metrics


def tune_mix(
    mix: MixedSource,
    sources: Mapping[str, Snapshot],
    targets: Targets,
    *,
    tokens: int | None = None,
    built: Mapping[str, Any] | None = None,
    template: str | None = "auto",
) -> TunedMix:
    """Search a mix's weights, by moving weight from the source that misses it least to another.

    `built` is the `sources` of the built mix's manifest, whose sizes also account for near copies. The mix
    counts chats in `template`, so roles take a part of a share, as layout does. The trials leave both out.
    """
    tokens, budget = tokens or quick_tokens(targets.encoding), budget_of(mix)
    usable = _usable_passages(sources, mix)
    drawn = max(min(tokens, budget or tokens), _TOKENS_FOR_SIZE)
    supplies = {name: _Supply.of(usable[name], targets, drawn) for name in sources}
    sizes = {name: _usable_size(supplies[name], usable[name], (built or {}).get(name)) for name in sources}
    tokenizer = targets.encoding.tokenizer
    chats = chat_writer(template, tokenizer, list(sources.values()), mix.key) if tokenizer else None
    growth = {
        name: _growth_by_roles(source, chats) * targets.encoding.growth_by_layout(source)
        for name, source in sources.items()
    }
    sizes = {name: size * growth[name] for name, size in sizes.items()}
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
            f"params.yaml: {mix.key} has nothing to take from {empty[0]}, as all of it is held out, scored "
            "or in another source too. Set its weight to 0."
        )
    # With no budget the mix ends where a source does, and the new weights must not make it smaller.
    repeats = mix.max_repeats if budget else 1
    budget = budget or int(min(sizes[name] / share for name, share in used.items()))
    if (tokens := min(tokens, budget)) < FEWEST_TOKENS:
        raise CorpusmillError(
            f"params.yaml: {mix.key} has {budget} tokens, and tuning needs {FEWEST_TOKENS}."
        )
    # A source's weight is limited by its repeats, less what the anneal takes from it.
    most = {name: (repeats * sizes[name] / budget - overall({})[name]) / (1 - annealed) for name in names}
    limits = [_highest_weight(most[name], present[name]) for name in names]
    if sum(limits) < _WHOLE - len(names):
        raise CorpusmillError(
            f"params.yaml: no weights give {mix.key} its budget of {budget}: its sources have about "
            f"{sum(sizes.values()):.0f}, and max_repeats is {repeats:g}. "
            "Lower the budget, or raise max_repeats."
        )
    if over := [name for name in names if present[name] * _SAFE_SHARE > most[name]]:
        warn(f"{mix.key}: the present weights read {over[0]} more often than max_repeats allows.")

    judge = _Judge(targets)
    samples = {name: supply.scaled(tokens / budget) for name, supply in supplies.items()}
    prefixes = {name: _PrefixCounts(judge.model, sample) for name, sample in samples.items()}

    def weights_of(parts: Parts) -> dict[str, float]:
        return {name: part / _WHOLE for name, part in zip(names, parts, strict=True)}

    def quotas(weights: Mapping[str, float]) -> dict[str, int]:
        return {
            name: round(share * tokens / growth[name]) for name, share in overall(weights).items() if share
        }

    @cache
    def loss(parts: Parts) -> float:
        counts = (prefixes[name].counts(quota) for name, quota in quotas(weights_of(parts)).items())
        return judge.bits_per_byte(sum(counts, judge.model.untrained()))

    def mixed(weights: Mapping[str, float]) -> Sample:
        return Sample.concatenate([samples[name].head(quota) for name, quota in quotas(weights).items()])

    found = descend(loss, _starting_weights([present[name] for name in names], limits), limits)
    unchanged = tuple(round(present[name] * _WHOLE) for name in names)
    weights = weights_of(found if over or loss(found) < loss(unchanged) - _LEAST_GAIN else unchanged)
    passes = {name: overall(weights)[name] * budget / max(sizes[name], 1) for name in names}
    gain = judge.gain(mixed(present), mixed(weights))
    return TunedMix(weights_of(unchanged), weights, passes, budget, repeats, gain)


def _growth_by_roles(source: Snapshot, chats: ChatWriter | None) -> float:
    """Estimate, from a source's first piece, how many tokens a mix counts for each token of its text."""
    if not chats or not source.has_chats:
        return 1
    table = source.pieces[0].read()
    return int((chats.lengths(table) + 1).sum()) / int(
        (chats.tokenizer.encode(table["text"]).lengths + 1).sum()
    )


def descend(loss: Callable[[Parts], float], parts: Parts, limits: list[int]) -> Parts:
    """Move weight between sources, within their limits, until no small move lowers the loss."""
    for step in _STEPS:
        while (better := _improve(loss, parts, limits, step)) != parts:
            parts = better
    return parts


def _improve(loss: Callable[[Parts], float], parts: Parts, limits: list[int], step: int) -> Parts:
    """Make one move of `step` that lowers the loss, and repeat it while it does."""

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


def _usable_passages(sources: Mapping[str, Snapshot], mix: MixedSource) -> dict[str, Passages]:
    """List each source's passages without copies. As in the mix, the smallest source keeps a shared one."""
    usable, seen = {}, np.zeros(0, np.uint64)
    for name in sorted(sources, key=lambda name: (sources[name].manifest["text_bytes"], name)):
        passages = training_passages(sources[name])
        usable[name] = passages[~np.isin(passages.documents, seen)].distinct() if mix.dedup else passages
        seen = np.concatenate([seen, passages.documents])
    return usable


def _usable_size(supply: _Supply, passages: Passages, built: Mapping[str, Any] | None) -> float:
    """Estimate a source's size, lowered to what the built mix found if that read the same snapshot."""
    if not built or built["sha256"] != passages.source.manifest["sha256"] or not supply.size:
        return supply.size
    sample = supply.sample
    estimated_bytes = int(passages.sizes.sum()) * (1 - sample.leaked_bytes / sample.drawn_bytes)
    estimated_bytes *= Encoding(None).growth_by_layout(passages.source)
    return supply.size * min(1.0, int(built["available_bytes"]) / estimated_bytes)


def _highest_weight(most: float, present: float) -> int:
    """Return the highest weight to try. `most` is an estimate, so a present weight just over it may stay."""
    allowed = max(most * _SAFE_SHARE, present if present * _SAFE_SHARE <= most else 0)
    return min(math.floor(allowed * _WHOLE + 1e-6), _WHOLE)


def _starting_weights(present: list[float], limits: list[int]) -> Parts:
    """Round the present weights, and give what is over a limit to the sources with most room."""
    parts = [
        min(round(weight * 100) * _WHOLE // 100, limit) for weight, limit in zip(present, limits, strict=True)
    ]
    for place in sorted(range(len(parts)), key=lambda place: parts[place] - limits[place]):
        parts[place] += max(-parts[place], min(_WHOLE - sum(parts), limits[place] - parts[place]))
    return tuple(parts)


class _PrefixCounts:
    """The n-gram counts of a sample's first tokens. Each is derived from the nearest recent one."""

    def __init__(self, model: NgramModel, sample: Sample) -> None:
        self._model, self._ids = model, sample.passages.ids
        self._known: dict[int, Counts] = {}
        self._whole: Counts | None = None

    def counts(self, tokens: int) -> Counts:
        """Count the first `tokens` tokens, repeating the sample if it is shorter."""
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
        self._known.pop(tokens, None)  # Putting it back makes it the newest.
        self._known[tokens] = counts
        if len(self._known) > _PREFIXES_KEPT:
            del self._known[next(iter(self._known))]
        return counts
