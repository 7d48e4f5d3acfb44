"""`corpusmill compare`: which source trains the better model, with an interval and a verdict."""

import argparse
import json

from corpusmill.audit.terminal import prepare_output
from corpusmill.commands.scores import add_shared_arguments, print_comparison, score_as_json, sources_on
from corpusmill.core.errors import CorpusmillError
from corpusmill.evaluate.comparison import compare
from corpusmill.evaluate.inputs import (
    built_tokenizer,
    open_encoding,
    open_sources,
    open_targets,
    warn_if_stale,
)
from corpusmill.project.settings.params import load_params


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "candidates", nargs="+", metavar="SOURCE", help="two or more; the first is the baseline"
    )
    add_shared_arguments(parser, tokens="what the smallest has, up to a quick budget")
    parser.add_argument(
        "--model",
        choices=["ngram", "transformer"],
        default="ngram",
        help="ngram takes seconds (the default); transformer takes minutes, on a GPU if there is one",
    )
    parser.add_argument("--tokenizer", metavar="PATH", help="or `bytes` (default: the project's, else bytes)")


def run(arguments: argparse.Namespace) -> None:
    prepare_output()
    params, names, on = load_params(), arguments.candidates, sources_on(arguments)
    if len(names) < 2:
        raise CorpusmillError(f"Name a second source to compare: corpusmill compare {names[0]} OTHER")
    candidates = open_sources(params, names)
    warn_if_stale(params, [*names, *on])
    encoding = open_encoding(arguments.tokenizer or built_tokenizer(params, names), candidates)
    targets = open_targets(params, on, names, encoding)
    comparison = compare(candidates, targets, tokens=arguments.tokens, model=arguments.model)
    if arguments.json:
        listed = [{"name": name, **score_as_json(outcome)} for name, outcome in comparison.candidates.items()]
        print(json.dumps({"format_version": 1, **comparison.as_metrics(), "candidates": listed}, indent=2))
    else:
        print_comparison(comparison)
