"""Tune a published chat model on each candidate, and say which gives the lower loss on other chats' answers.

Each candidate's chats are divided among several runs. The runs' spread then shows both the luck of the draw
and that of the training, for the price of one pass.

Without a target, the candidates give the scored chats in equal shares, so their order favours none. But a
model that was tuned on faulty answers is better at predicting more of them. So answers that don't fit their
prompts are not scored, and no candidate wins unless it is also ahead on its rival's chats.
"""

import sys
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from corpusmill.chat.encoder import ChatEncoder
from corpusmill.core.arrays import Floats, Ids, row_sums, text_hashes, to_arrow
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.snapshots import in_memory
from corpusmill.core.terminal import one_line, progress
from corpusmill.curate.answer_scores import answer_fits
from corpusmill.curate.language_model import LanguageModel, load_language_model
from corpusmill.curate.weights import fetch_model
from corpusmill.evaluate.chat_samples import (
    Drawn,
    Examples,
    apart_from,
    draw_chats,
    draw_target,
    encode,
    once_each,
    prompt_hashes,
)
from corpusmill.evaluate.inputs import require_sources, usual_targets
from corpusmill.evaluate.intervals import ENOUGH_UNITS, FEWEST_UNITS, Measurement, Units
from corpusmill.evaluate.outcomes import Metrics, by_target, score_of
from corpusmill.matching.held_out import load_scored
from corpusmill.matching.ngrams import Hashes
from corpusmill.settings.evaluation import CompareSettings
from corpusmill.settings.params import Params

OWN_CHATS = "their own"  # No source has a space in its name.

_RUNS = 4
_QUICK_TOKENS = 50_000
_FEWEST_SCORED, _MOST_SCORED, _TOKENS_A_SCORED = 60, 2000, 1000  # chats of a target
_FEWEST_STEPS, _STEP_TOKENS = 8, 4096
_LEAST_FIT = 2.0  # in nats: the prompt must make the start of its answer seven times as likely


def compare_chats(params: Params, settings: CompareSettings) -> Metrics:
    """Make the comparison of `compare --model OWNER/NAME`."""
    require_sources(params, settings.candidates, or_chat_sets=True)
    require_sources(params, [*settings.targets, *settings.others], or_chat_sets=True)
    budget = settings.tokens or _QUICK_TOKENS
    drawn, scored_chats, shares = _draw(params, settings, budget)
    setting = settings.key or "--model"
    folder, about = fetch_model(settings.model, settings.revision, setting)
    model = load_language_model(folder, setting)
    encoder = model.encoder(in_memory(name, [each.train]) for name, each in drawn.items())
    samples = {name: _trained(name, each, scored_chats, model, encoder) for name, each in drawn.items()}
    tokens = _equal_budget(samples, settings, budget)
    samples = {name: each.head(tokens) for name, each in samples.items()}
    if (fewest := min(map(len, samples.values()))) < _RUNS:
        raise CorpusmillError(
            f"{settings.named('tokens')} is {tokens:,}, under {_RUNS} chats of a candidate. Raise it."
        )
    steps = min(fewest // _RUNS, max(_FEWEST_STEPS, tokens // _RUNS // _STEP_TOKENS))

    from corpusmill.evaluate.chat_tuning import Tuner, scoring_work  # It imports torch.

    tuner, scorings = Tuner(model), 1 + _RUNS * len(samples)

    def work_with(scored: Examples) -> int:
        return sum(len(each.tokens.ids) for each in samples.values()) + scorings * scoring_work(scored)

    at_most, _ = encode(pa.concat_tables(scored_chats.values()), encoder, model.context)
    seconds = work_with(at_most) * tuner.seconds_a_token(next(iter(samples.values())))
    print(
        f"Tuning {one_line(settings.model)} on {tokens:,} tokens of each will take about "
        f"{_in_words(seconds)} on the {'CPU' if model.model.device.type == 'cpu' else 'GPU'}. "
        f"{settings.named('tokens')} sets the size.",
        file=sys.stderr,
        flush=True,
    )
    if shares:
        scored_chats[OWN_CHATS] = _fitting(scored_chats[OWN_CHATS], shares, model, encoder)
    scored, losses = _Scored.of(scored_chats, settings, model, encoder), {}
    with progress("tune", total=work_with(scored.examples), unit="token") as bar:
        untuned = scored.by_unit(tuner.losses(scored.examples, bar.update))
        for name, sample in samples.items():
            runs = []
            for rows in np.array_split(np.arange(len(sample)), _RUNS):
                tuner.tune(sample.take(rows), steps, bar.update)
                runs.append(tuner.losses(scored.examples, bar.update))
            losses[name] = np.array(runs)
    outcomes = {
        name: _outcome(name, losses, scored, shares) | {"chats": len(samples[name])} for name in samples
    }
    return {
        **about,
        "tokens": tokens,
        "tokenizer": settings.model,
        "runs": _RUNS,
        "steps": steps,
        "untuned_loss": round(float((untuned * scored.weights()).sum()), 5),
        "baseline": settings.candidates[0],
        **by_target(scored, scored.sizes()),
        "candidates": outcomes,
    }


def _draw(
    params: Params, settings: CompareSettings, budget: int
) -> tuple[dict[str, Drawn], dict[str, pa.Table], dict[str, Hashes]]:
    """Draw each candidate's chats, those to score by target, and with no target each one's share of those."""
    held = load_scored(params)
    count = int(np.clip(budget // _TOKENS_A_SCORED, _FEWEST_SCORED, _MOST_SCORED))
    drawn = {name: draw_chats(params, name, held, 2 * budget) for name in settings.candidates}
    usual = [name for name in usual_targets(params, held, settings.others) if held.snapshots[name].has_chats]
    targets, trained_on = settings.targets or usual, params.sources_behind(settings.candidates)
    scored, shares = {}, {}
    if not targets:
        offers = [each.to_score(count // len(drawn)) for each in drawn.values()]
        offers = [each.slice(0, min(map(len, offers))) for each in offers]
        shares = {name: text_hashes(each["text"]) for name, each in zip(drawn, offers, strict=True)}
        scored[OWN_CHATS] = once_each(offers)
    for name in [*targets, *settings.others]:
        scored[name] = draw_target(params, name, held, trained_on, count)
    for name, chats in scored.items():
        _require_scored(name, len(chats), Counter(), settings)
    return drawn, scored, shares


def _trained(
    name: str, drawn: Drawn, scored: dict[str, pa.Table], model: LanguageModel, encoder: ChatEncoder
) -> Examples:
    """Encode the chats that a candidate may train on, and say so if it loses many."""
    chats = apart_from(scored, drawn.train)
    examples, dropped = encode(chats, encoder, model.context, drawn.loss)
    dropped["scored or like a scored one"] = len(drawn.train) - len(chats)
    has = f"{name} has {len(examples)} chats to tune on{_left_out(dropped)}"
    if len(examples) < _RUNS:
        raise CorpusmillError(f"{has}, and needs {_RUNS}. Give it more that the model can take.")
    if dropped.total() > len(examples):
        warn(f"{has}, so the verdict may not hold for the rest.")
    return examples


def _left_out(dropped: Counter[str]) -> str:
    counts = ", ".join(f"{count} {reason}" for reason, count in (+dropped).most_common())
    return f" (left out: {counts})" if counts else ""


def _fitting(
    chats: pa.Table, shares: dict[str, Hashes], model: LanguageModel, encoder: ChatEncoder
) -> pa.Table:
    """Keep the chats whose answers fit their prompts. Where most of a share don't, the rest fit by chance."""
    fits, hashes = answer_fits(chats, model, encoder), text_hashes(chats["text"])
    is_trusted = np.zeros(len(chats), np.bool_)
    for is_own in (np.isin(hashes, share) for share in shares.values()):
        if (fits[is_own] >= _LEAST_FIT).sum() >= (fits[is_own] < _LEAST_FIT).sum():
            is_trusted |= is_own
    return chats.take(to_arrow(np.flatnonzero(is_trusted & (fits >= _LEAST_FIT))))


def _outcome(name: str, losses: dict[str, Floats], scored: "_Scored", shares: dict[str, Hashes]) -> Metrics:
    """Score a candidate against the first. `losses` has a row for each run, and a column for each chat."""
    first = next(iter(losses))
    # The runs have different chats, so no jackknife has to stand in for other ones.
    no_shifts = np.zeros((1, len(scored.unit_sizes)))
    measured = {
        each: Measurement(np.array([*map(scored.by_unit, losses[each])]), no_shifts, _RUNS)
        for each in (first, name)
    }
    rows = [None, *range(len(scored.names))]
    mean, *each = (score_of(measured[first], measured[name], scored, row, "loss") for row in rows)
    if shares and mean["verdict"] in ("better", "worse"):
        winner, loser = (name, first) if mean["verdict"] == "better" else (first, name)
        if (losses[winner] - losses[loser])[:, np.isin(scored.hashes, shares[loser])].sum() > 0:
            mean["verdict"] = each[0]["verdict"] = "undecided"
    return mean | by_target(scored, each)


def _require_scored(name: str, count: int, dropped: Counter[str], settings: CompareSettings) -> None:
    if count < FEWEST_UNITS:
        consequence = f"{_left_out(dropped)}, and an interval takes {FEWEST_UNITS}"
        raise CorpusmillError(_too_few(name, count, consequence, settings))


def _too_few(name: str, count: int, consequence: str, settings: CompareSettings) -> str:
    has = "The candidates have" if name == OWN_CHATS else f"{name} has"
    return (
        f"{has} {count} chats to score{consequence}. "
        f"Give {settings.named('targets')} a larger source of good chats."
    )


def _equal_budget(samples: dict[str, Examples], settings: CompareSettings, budget: int) -> int:
    """Return the tokens that each candidate trains on."""
    for name, sample in samples.items():
        if settings.tokens and len(sample.tokens.ids) < budget:
            raise CorpusmillError(
                f"{settings.named('tokens')} is {budget}, but {name} has {len(sample.tokens.ids)} tokens "
                "apart from the scored chats. Lower it, or leave it out to train on what the smallest has."
            )
    return min(budget, *(len(sample.tokens.ids) for sample in samples.values()))


def _in_words(seconds: float) -> str:
    if seconds < 90:
        return f"{max(2, round(seconds))} seconds"
    return f"{seconds / 60:.0f} minutes" if seconds < 5400 else f"{seconds / 3600:.1f} hours"


@dataclass(frozen=True)
class _Scored(Units):
    """The scored chats. A unit is all that have one prompt, and its size is their target tokens."""

    examples: Examples
    unit_of_chat: Ids
    hashes: Hashes  # of each chat's text

    @classmethod
    def of(
        cls, chats: dict[str, pa.Table], settings: CompareSettings, model: LanguageModel, encoder: ChatEncoder
    ) -> "_Scored":
        parts, units, hashes, target_of_unit = [], [], [], list[int]()
        for number, (name, table) in enumerate(chats.items()):
            examples, dropped = encode(table, encoder, model.context)
            prompts, unit_of_chat = np.unique(prompt_hashes(table)[examples.rows], return_inverse=True)
            _require_scored(name, len(prompts), dropped, settings)
            if len(prompts) < ENOUGH_UNITS and name not in settings.others:
                warn(_too_few(name, len(prompts), ", so a verdict may hold for these alone", settings))
            parts.append(examples)
            hashes.append(text_hashes(table["text"])[examples.rows])
            units.append(len(target_of_unit) + unit_of_chat)
            target_of_unit += [number] * len(prompts)
        examples, unit_of_chat = Examples.concatenate(parts), np.concatenate(units)
        targets = row_sums(examples.mask.ids, examples.mask.offsets)
        return cls(
            names=list(chats),
            others=settings.others,
            target_of_unit=np.array(target_of_unit),
            unit_sizes=np.bincount(unit_of_chat, targets).astype(np.float64),
            examples=examples,
            unit_of_chat=unit_of_chat,
            hashes=np.concatenate(hashes),
        )

    def by_unit(self, losses: Floats) -> Floats:
        return np.bincount(self.unit_of_chat, losses).astype(np.float64)

    def sizes(self) -> list[dict[str, int]]:
        """Count the chats and the target tokens of each scored source."""
        chats = np.bincount(self.target_of_unit[self.unit_of_chat])
        tokens = np.bincount(self.target_of_unit, self.unit_sizes)
        return [
            {"documents": int(n), "target_tokens": int(size)} for n, size in zip(chats, tokens, strict=True)
        ]
