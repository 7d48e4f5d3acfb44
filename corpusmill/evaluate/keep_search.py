"""Search how much of a scored source to keep. Keeping less gives better text, and repeats it sooner."""

from dataclasses import dataclass

from corpusmill.core.errors import CorpusmillError
from corpusmill.core.snapshots import Snapshot
from corpusmill.curate.selection import selected_flags
from corpusmill.evaluate.comparison import Comparison, quick_tokens, require_text
from corpusmill.evaluate.ngram_model import Floats
from corpusmill.evaluate.samples import Sample, training_passages
from corpusmill.evaluate.targets import Targets
from corpusmill.evaluate.tuning import Judge, Supply
from corpusmill.project.kinds.compare import BYTES
from corpusmill.project.kinds.selected import SelectedSource
from corpusmill.project.table import Params

_KEEPS = (
    1.0,
    0.8,
    0.6,
    0.5,
    0.4,
    0.3,
    0.25,
    0.2,
    0.15,
    0.1,
    0.07,
    0.05,
    0.03,
    0.02,
    0.01,
    0.005,
    0.002,
    0.001,
)
_USUAL_REPEATS = 4
_SAFE = 0.98  # of a size, which is an estimate, and whatever reads the source must build


@dataclass(frozen=True)
class Demand:
    """How much a mix or a set of shards takes from a source."""

    setting: str
    budget: int
    max_repeats: float
    tokenizer: str


@dataclass(frozen=True)
class Trial:
    bits_per_byte: float
    passes: float


@dataclass(frozen=True)
class TunedKeep:
    present: float
    keep: float
    trials: dict[float, Trial]
    budget: int
    max_repeats: float
    gain: Comparison


def demand_on(params: Params, source: str) -> Demand | None:
    for name, shards in params.shards.items():
        if shards.source == source and shards.train_tokens:
            budget = shards.train_tokens + shards.validation_tokens
            return Demand(f"shards.{name}", budget, 1, shards.tokenizer)
    for name, mix in params.sources.mixed.items():
        annealed, last = (mix.anneal.share, mix.anneal.sources) if mix.anneal else (0, mix.sources)
        phases = ((1 - annealed, mix.sources), (annealed, last))
        share = sum(length * weights.get(source, 0) / sum(weights.values()) for length, weights in phases)
        if taken := round(share * (mix.tokens or mix.bytes or 0)):
            return Demand(f"sources.mixed.{name}", taken, mix.max_repeats, mix.tokenizer or BYTES)
    return None


def tune_keep(
    selected: SelectedSource,
    source: Snapshot,
    scores: Floats,
    targets: Targets,
    *,
    demand: Demand | None = None,
    tokens: int | None = None,
    setting: str,
) -> TunedKeep:
    """The budget is the `demand`, or else `tokens`, or else the size of the present selection."""
    passages, present, judge = training_passages(source), selected.keep or 1.0, Judge(targets)

    def supply(keep: float, tokens: int) -> Supply:
        flags = selected_flags(scores, keep=keep, min_score=selected.min_score)
        return Supply.of(passages[flags[passages.rows]], targets, tokens)

    quick = tokens or quick_tokens(targets.encoding)
    now = supply(present, quick)
    require_text(setting, now.sample)
    budget = demand.budget if demand else tokens or int(now.size)
    repeats, tokens = demand.max_repeats if demand else _USUAL_REPEATS, min(quick, budget)

    def trained(supply: Supply) -> Sample:
        return supply.scaled(tokens / budget).head(tokens)

    trials, best = {}, None
    for keep in sorted({*_KEEPS, present}, reverse=True):
        found = now if keep == present else supply(keep, tokens)
        if budget > repeats * found.size * (1 if keep == present else _SAFE):
            if keep > present:
                continue
            break
        sample = trained(found)
        trials[keep] = Trial(judge.bits_per_byte(judge.model.count(sample.passages.ids)), budget / found.size)
        # Of equals, as under a `min_score` that cuts deeper, the present one stays.
        rank = trials[keep].bits_per_byte, keep != present
        if best is None or rank < best[0]:
            best = rank, keep, sample
    if best is None:
        asker = demand.setting if demand else "--tokens"
        raise CorpusmillError(
            f"No `keep` gives {setting} the {budget} tokens that {asker} asks "
            f"for, in {repeats:g} passes at most. Lower that budget."
        )
    return TunedKeep(present, best[1], trials, budget, repeats, judge.gain(trained(now), best[2]))
