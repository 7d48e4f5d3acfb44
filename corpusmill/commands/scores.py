"""The arguments and the printing that `compare` and `tune` share."""

import argparse
from collections.abc import Sequence
from typing import Any

from corpusmill.audit.terminal import one_line
from corpusmill.evaluate.comparison import Comparison, Outcome, Score
from corpusmill.project.kinds.compare import BYTES, FEWEST_TOKENS, MOST_TOKENS

_MODELS = {"ngram": "An n-gram model", "transformer": "A tiny transformer"}


def add_shared_arguments(parser: argparse.ArgumentParser, *, tokens: str) -> None:
    parser.add_argument(
        "--on",
        action="append",
        default=[],
        metavar="SOURCE,...",
        help="the sources whose held-out text is scored (default: all of held_out)",
    )
    parser.add_argument(
        "--tokens", type=_token_count, metavar="N", help=f"for each model (default: {tokens})"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def sources_on(arguments: argparse.Namespace) -> list[str]:
    return [name for names in arguments.on for name in names.replace(",", " ").split()]


def score_as_json(outcome: Outcome) -> dict[str, Any]:
    def figures(score: Score) -> dict[str, Any]:
        return {
            "bits_per_byte": score.bits_per_byte,
            "difference": score.difference,
            "interval": [score.low, score.high],
            "verdict": score.verdict,
        }

    return {
        **figures(outcome.overall),
        "tokens_to_equal": outcome.tokens_to_equal,
        "leaked_share": outcome.leaked_share,
        "targets": {name: figures(score) for name, score in outcome.targets.items()},
    }


def unit_of(comparison: Comparison) -> str:
    return "bytes" if comparison.tokenizer == BYTES else "tokens"


def print_comparison(comparison: Comparison) -> None:
    unit, (baseline, *others) = unit_of(comparison), comparison.candidates
    counted = "" if unit == "bytes" else f" ({one_line(comparison.tokenizer)})"
    model = _MODELS[comparison.model]
    print(f"{model}, trained on {comparison.tokens:,} {unit} of each{counted}. Lower is better.\n")
    rows = [["target", "candidate", "bits/byte", "difference", "95% interval", "verdict"]]
    outcomes = comparison.candidates.items()
    for target, size in comparison.targets.items():
        rows += _rows(
            f"{target} ({size['documents']} documents)",
            {name: each.targets[target] for name, each in outcomes},
        )
    if len(comparison.targets) > 1:
        rows += _rows("mean", {name: each.overall for name, each in outcomes})
    print_table(rows, right=(2, 3))
    print()
    for name in others:
        outcome = comparison.candidates[name]
        if needed := outcome.tokens_to_equal:
            share = f"{needed / comparison.tokens:.0%} of the {unit}"
            print(f"{name} is better than {baseline}, and equals it with {share} ({needed:,}).")
        elif outcome.overall.verdict == "worse":
            print(f"{name} is worse than {baseline}.")
        else:
            print(f"{name} is within noise of {baseline}: the difference may be chance.")


def print_table(rows: Sequence[Sequence[str]], *, right: Sequence[int]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (f"{cell:{'>' if n in right else '<'}{widths[n]}}" for n, cell in enumerate(row))
        print("  ".join(cells).rstrip())


def _rows(target: str, scores: dict[str, Score]) -> list[list[str]]:
    rows: list[list[str]] = []
    for name, score in scores.items():
        compared = [f"{score.difference:+.4f}", f"{score.low:+.4f} to {score.high:+.4f}"]
        figures = [f"{score.bits_per_byte:.4f}", *(["", ""] if score.verdict == "baseline" else compared)]
        rows.append(["" if rows else target, name, *figures, score.verdict])
    return rows


def _token_count(text: str) -> int:
    try:
        count = float(text)
    except ValueError:
        count = 0
    if not FEWEST_TOKENS <= count <= MOST_TOKENS or count % 1:
        raise argparse.ArgumentTypeError(
            f"give a whole number from {FEWEST_TOKENS} to {MOST_TOKENS}, such as 2e6"
        )
    return int(count)
