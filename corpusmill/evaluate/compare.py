"""Train the same model on each candidate, and say which did better than the first.

This is both `corpusmill compare` and the `compare` stage. chat_comparison.py does it with a published model.
"""

import argparse
import json
from collections.abc import Mapping

import numpy as np

from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.snapshots import Snapshot
from corpusmill.core.terminal import prepare_output
from corpusmill.evaluate.inputs import (
    add_shared_arguments,
    built_tokenizer,
    open_encoding,
    open_sources,
    open_targets,
    refuse_changed,
)
from corpusmill.evaluate.measure import (
    measure_ngrams,
    measure_transformer,
    ngram_model,
    quick_tokens,
    require_text,
    tokens_to_equal,
)
from corpusmill.evaluate.outcomes import Metrics, as_json, by_target, print_comparison, score_of
from corpusmill.evaluate.passages import Passages
from corpusmill.evaluate.targets import FEWEST_DOCUMENTS, Sample, Targets, draw, training_passages
from corpusmill.evaluate.worth import worth_of
from corpusmill.project.evidence import print_evidence
from corpusmill.settings.evaluation import CompareSettings
from corpusmill.settings.params import Params, load_params

_NEARLY_ALL = 0.98  # A mix of just the tokens asked for loses a few lines to the leak check.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "candidates",
        nargs="+",
        metavar="SOURCE",
        help="two or more; the first is the baseline. With --model OWNER/NAME, chat sets too",
    )
    add_shared_arguments(parser, tokens="what the smallest has, up to a quick budget")
    parser.add_argument(
        "--model",
        default="ngram",
        help="`ngram` takes seconds (the default), and `transformer` minutes. A chat model, as OWNER/NAME or "
        "a folder, is tuned on each candidate's chats. Both use a GPU if there is one",
    )
    parser.add_argument("--tokenizer", metavar="PATH", help="or `bytes` (default: the project's, else bytes)")
    parser.add_argument(
        "--worth", action="store_true", help="find how many of the baseline's tokens each candidate is worth"
    )


def run(arguments: argparse.Namespace) -> None:
    """Compare the named candidates, and print the verdicts."""
    prepare_output()
    params, names = load_params(), arguments.candidates
    settings = CompareSettings.model_construct(targets=arguments.on, **vars(arguments))
    if len(names) < 2:
        raise CorpusmillError(f"Name a second source to compare: corpusmill compare {names[0]} OTHER")
    if problem := next(settings.problems(), None):
        raise CorpusmillError(problem)
    refuse_changed(params, [*names, *settings.targets])
    comparison = compare_sources(params, settings)
    if arguments.json:
        listed = [{"name": name, **as_json(outcome)} for name, outcome in comparison["candidates"].items()]
        print(json.dumps({"format_version": 1, **comparison, "candidates": listed}, indent=2))
    elif settings.worth:
        print_evidence(comparison)
    else:
        print_comparison(comparison)


def compare_sources(params: Params, settings: CompareSettings) -> Metrics:
    """Make the comparison that the command, or an entry of `compare` in params.yaml, asks for."""
    if settings.tunes_model:
        from corpusmill.evaluate.chat_comparison import compare_chats

        return compare_chats(params, settings)
    names, candidates = settings.candidates, open_sources(params, settings.candidates)
    if all(2 * source.manifest.get("chats", 0) > len(source) for source in candidates.values()):
        warn(
            "These are chats, and this model can't see whether an answer fits its prompt. To judge that, "
            f"give {settings.named('model')} the model that you will tune, as OWNER/NAME or a folder."
        )
    # DVC builds a stage's tokenizer first, whereas the command must make do with what is there.
    usual = params.tokenizer_of(settings) if settings.key else built_tokenizer(params, names)
    encoding = open_encoding(settings.tokenizer or usual, candidates)
    return compare(
        candidates,
        open_targets(params, settings.targets, names, encoding, settings.others),
        tokens=settings.tokens,
        model=settings.model,
        worth=settings.worth,
        setting=settings.named("tokens"),
    )


def compare(
    candidates: Mapping[str, Snapshot],
    targets: Targets,
    *,
    tokens: int | None = None,
    model: str = "ngram",
    worth: bool = False,
    setting: str = "--tokens",
) -> Metrics:
    """Draw a sample of equal size from each candidate, and compare them.

    Without `tokens`, the size is what the smallest candidate has, up to a quick budget. `setting` is the flag
    or key that errors name for `tokens`.
    """
    budget, samples = tokens or quick_tokens(targets.encoding, model), {}
    passages = {name: training_passages(source) for name, source in candidates.items()}
    for name in sorted(candidates, key=lambda name: candidates[name].manifest["text_bytes"]):
        sample = samples[name] = draw(passages[name], targets, budget)
        require_text(name, sample)
        if tokens and sample.tokens < budget:
            stored = round(sample.tokens * targets.encoding.growth_by_layout(candidates[name]))
            if stored < tokens * _NEARLY_ALL:
                raise CorpusmillError(
                    f"{setting} is {tokens}, but {name} has {stored} tokens apart from the scored text. "
                    f"Lower {setting}, or leave it out to train on what the smallest candidate has."
                )
        budget = sample.tokens
    if tokens and budget < tokens:
        warn(
            f"{setting} is {tokens}, but a candidate has only {budget}, less its layout and the scored text. "
            "Each trains on that many."
        )
    samples = {name: samples[name].head(budget) for name in candidates}
    return compare_samples(samples, targets, model, next(iter(passages.values())) if worth else None)


def compare_samples(
    samples: Mapping[str, Sample], targets: Targets, model: str = "ngram", whole: Passages | None = None
) -> Metrics:
    """Train a model on each sample, and score it against that of the first.

    With `whole`, which is all that the first was drawn from, the others also get their worth.
    """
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
    baseline = next(iter(measured.values()))
    rows = [None, *range(len(targets.names))]  # the mean, and then each scored source
    scores = {
        name: [score_of(baseline, own, targets, row, "bits_per_byte") for row in rows]
        for name, own in measured.items()
    }
    if whole:
        _, *rivals = scores.values()
        valued = [score for own in rivals for score in own]
        goals = np.array([score["bits_per_byte"] for score in valued])
        weights = np.array([targets.weights(row) for row in rows] * len(rivals))
        worths = worth_of(goals, weights, whole, sample.tokens, counter, targets)
        for score, worth in zip(valued, worths, strict=True):
            score["worth"] = worth
    outcomes = {}
    for name, sample in samples.items():
        mean, *each = scores[name]
        is_better = mean["verdict"] == "better"
        needed = tokens_to_equal(baseline, measured[name], sample.tokens, targets) if is_better else None
        leaked = round(sample.leaked_bytes / sample.drawn_bytes, 4)
        outcomes[name] = {
            **mean,
            "tokens_to_equal": needed,
            "leaked_share": leaked,
            **by_target(targets, each),
        }
    return {
        "model": model,
        "tokens": sample.tokens,
        "tokenizer": targets.encoding.name,
        "baseline": next(iter(samples)),
        **by_target(targets, targets.sizes()),
        "candidates": outcomes,
    }
