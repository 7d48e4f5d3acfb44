"""Read what `compare` and `tune` are given: their flags, the sources, the tokenizer and the targets."""

import argparse
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path

from corpusmill.core.errors import CorpusmillError
from corpusmill.core.layout import source_names
from corpusmill.core.snapshots import Snapshot, open_source
from corpusmill.evaluate.targets import Encoding, Targets, TargetSource, choose_targets
from corpusmill.matching.held_out import HeldOut, load_scored
from corpusmill.project.record import Failed, Skipped
from corpusmill.project.stale import quick_checks
from corpusmill.settings.base import size_argument, suggestion
from corpusmill.settings.evaluation import BYTES, FEWEST_TOKENS, MOST_TOKENS
from corpusmill.settings.params import Params
from corpusmill.tokens.tokenizer import load_tokenizer

SCORED_SHARE = 0.2  # At most this share is scored of a source that is trained on and not held out.


def add_shared_arguments(parser: argparse.ArgumentParser, *, tokens: str) -> None:
    """Declare the flags that `compare` and `tune` share. `tokens` describes the default budget."""
    parser.add_argument(
        "--on",
        action="extend",
        type=lambda names: names.replace(",", " ").split(),
        default=[],
        metavar="SOURCE,...",
        help="the sources whose held-out text is scored (default: held_out, but for benchmarks)",
    )
    parser.add_argument(
        "--tokens",
        type=partial(size_argument, least=FEWEST_TOKENS, most=MOST_TOKENS),
        metavar="N",
        help=f"for each model (default: {tokens})",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def require_sources(params: Params, names: Sequence[str], *, or_chat_sets: bool = False) -> None:
    """Refuse a name that is no source of the project, or that is given twice. `a+b` is a list."""
    known = params.sources.names()
    for name in names:
        listed = source_names(name)
        if params.chat_set(name):
            if not or_chat_sets:
                raise CorpusmillError(f"{name} is a chat set, which needs `compare --model OWNER/NAME`.")
        elif unknown := [each for each in listed if each not in known]:
            if params.chat_set(unknown[0]):
                raise CorpusmillError(f"{name} joins the chat set {unknown[0]}, and `+` takes only sources.")
            choices = [*known, *params.chat_sets] if or_chat_sets else known
            raise CorpusmillError(
                f"params.yaml has no source {unknown[0]!r}. {suggestion(unknown[0], choices)}"
            )
        if names.count(name) > 1 or len(set(listed)) < len(listed):
            raise CorpusmillError(f"{name} is named twice. Name each source once.")


def open_sources(params: Params, names: Sequence[str]) -> dict[str, Snapshot]:
    require_sources(params, names)
    return {name: open_source(name) for name in names}


def built_tokenizer(params: Params, sources: Sequence[str]) -> str:
    """Pick the likeliest tokenizer that has been built, or bytes. The command prints which it took."""
    return next(path for path in params.usual_tokenizers(sources) if path == BYTES or Path(path).exists())


def open_encoding(path: str, sources: Mapping[str, Snapshot]) -> Encoding:
    """Load the tokenizer at `path`, checked on text of these sources, or count in bytes."""
    if path == BYTES:
        return Encoding(None)
    sample = [text for source in sources.values() for text in source.sample(16)]
    return Encoding(load_tokenizer(path, sample=sample))


def open_targets(
    params: Params,
    names: Sequence[str],
    trained: Iterable[str],
    encoding: Encoding,
    others: Sequence[str] = (),
) -> Targets:
    """Choose the scored text from the named sources, or by default from `held_out` without its benchmarks.

    `trained` names the sources that the models will read. `others` are scored too, outside the mean.
    """
    scored = load_scored(params)
    require_sources(params, names)
    names = names or usual_targets(params, scored, others)
    if not names:
        raise CorpusmillError(
            "There is no text to score, as `held_out` in params.yaml sets none aside, benchmarks apart. "
            f"Name the sources that the model should be good at, such as `--on {params.sources.names()[-1]}`."
        )
    trained_on = params.sources_behind(trained)
    sources = {name: open_target(params, name, trained_on, scored) for name in [*names, *others]}
    return choose_targets(sources, encoding, kept_out=scored, others=others)


def usual_targets(params: Params, scored: HeldOut, others: Sequence[str]) -> list[str]:
    """List the sources of `held_out`. A choice by a benchmark's score spoils it, so it must be named."""
    return sorted(name for name in scored.snapshots if params.held_out[name] and name not in others)


def open_target(params: Params, name: str, trained_on: set[str], scored: HeldOut) -> TargetSource:
    """Open a source's held-out documents, or else all. Refuse what a selection has learned from."""
    if name in scored.snapshots:
        return TargetSource(scored.snapshots[name])
    for selection, selected in params.sources.selected.items():
        if selection in trained_on and params.made_from(list(selected.targets)) & params.made_from(name):
            raise CorpusmillError(
                f"{selection} was selected by examples that may be among the scored text of {name}, which "
                f"flatters it. Add {name} to `held_out` in params.yaml, and run `corpusmill build`."
            )
    return TargetSource(open_source(name), SCORED_SHARE if params.made_from(name) & trained_on else 1)


def refuse_changed(params: Params, names: Iterable[str]) -> None:
    """Refuse sources and chat sets, and the held-out text, if what they were built from has changed since."""
    listed = [each for name in names for each in source_names(name)]
    outputs = [
        source.output() if (source := params.source(each)) else params.chat_set(each) for each in listed
    ]
    outputs += [each for each in params.outputs() if each.reader == "held_out"]
    checks = quick_checks(params)
    for output, check in product(filter(None, outputs), (checks.settings, checks.inputs)):
        try:
            with suppress(Skipped):  # A clone need not have the files that its data was made from.
                check(output)
        except Failed as failure:
            raise CorpusmillError(
                f"{output.name} is stale, so this would measure old data. {failure}"
            ) from None
