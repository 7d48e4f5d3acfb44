"""Train the same model on each candidate, and say which did better than the first."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.snapshots import Snapshot
from corpusmill.evaluate.encoding import Encoding
from corpusmill.evaluate.intervals import Measurement, Verdict, difference, tokens_to_equal
from corpusmill.evaluate.measuring import Model, measure_ngrams, measure_transformer, ngram_model
from corpusmill.evaluate.passages import FEWEST_DOCUMENTS
from corpusmill.evaluate.samples import Sample, draw, training_passages
from corpusmill.evaluate.targets import Targets
from corpusmill.project.kinds.compare import FEWEST_TOKENS

_DIGITS = 5
_MUCH_LEAKED = 0.3
_NEARLY_ALL = 0.98  # a mix of just the tokens asked for loses a few lines to the leak check


@dataclass(frozen=True)
class Score:
    bits_per_byte: float
    difference: float
    low: float
    high: float
    verdict: Verdict


@dataclass(frozen=True)
class Outcome:
    overall: Score  # over the mean of the targets
    targets: dict[str, Score]
    tokens_to_equal: int | None  # the baseline, for a candidate that is better
    leaked_share: float  # of the text drawn, which was left out

    def as_metrics(self) -> dict[str, Any]:
        return {
            **asdict(self.overall),
            "tokens_to_equal": self.tokens_to_equal,
            "leaked_share": self.leaked_share,
            "targets": {name: asdict(score) for name, score in self.targets.items()},
        }


@dataclass(frozen=True)
class Comparison:
    model: Model
    tokens: int
    tokenizer: str
    targets: dict[str, dict[str, int]]
    candidates: dict[str, Outcome]  # the baseline first

    def as_metrics(self) -> dict[str, Any]:
        """With mappings for lists, which DVC can't compare."""
        return {
            "model": self.model,
            "tokens": self.tokens,
            "tokenizer": self.tokenizer,
            "baseline": next(iter(self.candidates)),
            "targets": self.targets,
            "candidates": {name: outcome.as_metrics() for name, outcome in self.candidates.items()},
        }

    def as_rows(self) -> list[dict[str, Any]]:
        """For a plot. `comparison` is the label of a bar."""
        rows = []
        for name, outcome in self.candidates.items():
            scores = [*outcome.targets.items(), *[("the mean", outcome.overall)] * (len(self.targets) > 1)]
            for target, score in scores:
                rows.append(
                    {
                        "comparison": f"{name} on {target}",
                        "candidate": name,
                        "target": target,
                        **asdict(score),
                    }
                )
        return rows


def quick_tokens(encoding: Encoding, model: Model = "ngram") -> int:
    return 1_000_000 if model == "transformer" else 5_000_000 if encoding.tokenizer else 10_000_000


def compare(
    candidates: Mapping[str, Snapshot],
    targets: Targets,
    *,
    tokens: int | None = None,
    model: Model = "ngram",
    setting: str = "--tokens",
) -> Comparison:
    """`tokens` of None is what the smallest candidate has, up to a quick budget."""
    budget, samples = tokens or quick_tokens(targets.encoding, model), {}
    for name in sorted(candidates, key=lambda name: candidates[name].manifest["text_bytes"]):
        sample = samples[name] = draw(training_passages(candidates[name]), targets, budget)
        require_text(name, sample)
        if tokens and sample.tokens < min(budget, tokens * _NEARLY_ALL):
            raise CorpusmillError(
                f"{setting} is {tokens}, but {name} has {sample.tokens} tokens apart from the scored text. "
                f"Lower {setting}, or leave it out to train on what the smallest candidate has."
            )
        budget = sample.tokens
    if tokens and budget < tokens:
        warn(
            f"{setting} is {tokens}, but a candidate has only {budget} to train on. Each trains on that many."
        )
    return compare_samples({name: samples[name].head(budget) for name in candidates}, targets, model)


def compare_samples(samples: Mapping[str, Sample], targets: Targets, model: Model = "ngram") -> Comparison:
    counter, measured = ngram_model(targets), {}
    for name, sample in samples.items():
        if (documents := len(np.unique(sample.documents))) < FEWEST_DOCUMENTS:
            warn(
                f"{name} trains on {documents} documents, so its interval covers only the choice "
                "among their passages."
            )
        measured[name] = measure_ngrams(name, sample, counter, targets)
        if model == "transformer":
            measured[name] = measure_transformer(name, sample, measured[name], targets)
    baseline, outcomes = next(iter(measured.values())), {}
    for name, measurement in measured.items():
        sample, overall = samples[name], _score(baseline, measurement, targets, None)
        is_better = overall.verdict == "better"
        outcomes[name] = Outcome(
            overall,
            {target: _score(baseline, measurement, targets, n) for n, target in enumerate(targets.names)},
            tokens_to_equal(baseline, measurement, sample.tokens, targets) if is_better else None,
            round(sample.leaked_bytes / sample.drawn_bytes, 4),
        )
    return Comparison(model, sample.tokens, targets.encoding.name, targets.as_metrics(), outcomes)


def require_text(name: str, sample: Sample) -> None:
    share = sample.leaked_bytes / max(sample.drawn_bytes, 1)
    leaked = f"{share:.0%} of its text is scored, or is a copy of scored text, and is not trained on"
    mend = "Hold out fewer of its documents, or score another source."
    if sample.tokens < FEWEST_TOKENS:
        cause = f"{leaked}. {mend}" if share > _MUCH_LEAKED else "give it more text."
        raise CorpusmillError(
            f"{name} has {sample.tokens} tokens to train on, and needs {FEWEST_TOKENS}: {cause}"
        )
    if share > _MUCH_LEAKED:
        warn(f"{name}: {leaked}. {mend}")


def _score(baseline: Measurement, candidate: Measurement, targets: Targets, target: int | None) -> Score:
    found = difference(baseline, candidate, targets, target)
    bits_per_byte = float((candidate.bits.mean(axis=0) * targets.weights(target)).sum())
    figures = (bits_per_byte, found.value, found.low, found.high)
    bits_per_byte, value, low, high = (round(figure, _DIGITS) + 0.0 for figure in figures)  # never -0.0
    return Score(bits_per_byte, value, low, high, "baseline" if candidate is baseline else found.verdict)
