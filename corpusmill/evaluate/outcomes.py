"""Make the metrics of a comparison, and give them as JSON, as a plot and as a table.

The metrics have mappings in place of lists, which DVC can't compare. docs/reference/compare.md has the keys.
"""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from corpusmill.core.files import write_bytes
from corpusmill.core.terminal import one_line, print_table
from corpusmill.evaluate.intervals import Measurement, Units, difference
from corpusmill.project.evidence import wording_of
from corpusmill.settings.evaluation import BYTES

Metrics = dict[str, Any]

_DIGITS = 5


def score_of(
    baseline: Measurement, candidate: Measurement, targets: Units, target: int | None, key: str
) -> Metrics:
    """Return a candidate's score under `key`, on one target or the mean, and how the baseline's differs."""
    found = difference(baseline, candidate, targets, target)
    score = float((candidate.losses.mean(axis=0) * targets.weights(target)).sum())
    figures = {key: score, "difference": found.value, "low": found.low, "high": found.high}
    rounded = {name: round(figure, _DIGITS) + 0.0 for name, figure in figures.items()}  # -0.0 becomes 0.0
    return rounded | {"verdict": "baseline" if candidate is baseline else found.verdict}


def by_target(targets: Units, values: Sequence[Metrics]) -> Metrics:
    """Put a value for each scored source under `targets`, or under `others`."""
    parted: Metrics = {"targets": {}}
    for name, value in zip(targets.names, values, strict=True):
        parted.setdefault("others" if name in targets.others else "targets", {})[name] = value
    return parted


def as_json(outcome: Metrics) -> Metrics:
    """Return a candidate's scores as `--json` prints them, with each interval as a pair."""
    printed = outcome | {"interval": [outcome["low"], outcome["high"]]}
    for part in outcome.keys() & {"targets", "others"}:
        printed[part] = {name: as_json(score) for name, score in outcome[part].items()}
    return {key: value for key, value in printed.items() if key not in ("low", "high")}


def plot_rows(comparison: Metrics) -> list[Metrics]:
    """Return a row for each bar of the plot, labelled by its column `comparison`."""
    columns, rows = (wording_of(comparison).key, "difference", "low", "high", "verdict"), []
    for name, outcome in comparison["candidates"].items():
        mean = {"the mean": outcome} if len(outcome["targets"]) > 1 else {}
        for target, score in (outcome["targets"] | mean | outcome.get("others", {})).items():
            labels = {"comparison": f"{name} on {target}", "candidate": name, "target": target}
            rows.append(labels | {column: score[column] for column in columns})
    return rows


def print_comparison(comparison: Metrics) -> None:
    """Print the table of scores, and a sentence of verdict for each candidate."""
    words, tokens, outcomes = wording_of(comparison), comparison["tokens"], comparison["candidates"]
    is_plain = comparison["tokenizer"] in (BYTES, comparison["model"])
    counted = "" if is_plain else f" ({one_line(comparison['tokenizer'])})"
    untuned = f" Untuned, it has {comparison['untuned_loss']:.4f}." if "untuned_loss" in comparison else ""
    print(f"{words.model}, trained on {tokens:,} {words.unit} of each{counted}. Lower is better.{untuned}\n")
    rows = [["target", "candidate", words.heading, "difference", "95% interval", "verdict"]]
    for target, size in comparison["targets"].items():
        scores = {name: outcome["targets"][target] for name, outcome in outcomes.items()}
        rows += _rows(f"{target} ({size['documents']} {words.documents})", scores, words.key)
    if len(comparison["targets"]) > 1:
        rows += _rows("mean", outcomes, words.key)
    print_table(rows, right=(2, 3))
    print()
    baseline, *rivals = outcomes
    for name in rivals:
        if needed := outcomes[name].get("tokens_to_equal"):
            share = f"{needed / tokens:.0%} of the {words.unit}"
            print(f"{name} is better than {baseline}, and equals it with {share} ({needed:,}).")
        elif (verdict := outcomes[name]["verdict"]) == "within_noise":
            print(f"{name} is within noise of {baseline}: the difference may be chance.")
        elif verdict == "undecided":
            print(f"{name} and {baseline} each win on their own chats. Name good chats with --on.")
        else:
            print(f"{name} is {verdict} than {baseline}.")


def _rows(target: str, scores: Mapping[str, Metrics], key: str) -> list[list[str]]:
    rows: list[list[str]] = []
    for name, score in scores.items():
        compared = [f"{score['difference']:+.4f}", f"{score['low']:+.4f} to {score['high']:+.4f}"]
        figures = [f"{score[key]:.4f}", *(["", ""] if score["verdict"] == "baseline" else compared)]
        rows.append(["" if rows else target, name, *figures, score["verdict"]])
    return rows


def write_plot(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Write rows as the CSV file that `dvc plots` draws."""
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    write_bytes(path, text.getvalue().encode())
