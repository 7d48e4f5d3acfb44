"""Print a comparison as evidence for each candidate: what it gains, what it is worth, and what it costs.

It reads the metrics of the stage `compare`, so a build can print them without running anything.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from corpusmill.core.terminal import one_line, print_table
from corpusmill.settings.evaluation import BYTES

_PROXIES = {"ngram": "An n-gram model", "transformer": "A tiny transformer"}


class Wording(NamedTuple):
    """What a comparison's model and figures are called."""

    model: str
    unit: str  # of its budget
    key: str = "bits_per_byte"  # of a score in the metrics
    heading: str = "bits/byte"
    measure: str = "bits per byte"
    documents: str = "documents"


def wording_of(metrics: Mapping[str, Any]) -> Wording:
    if proxy := _PROXIES.get(metrics["model"]):
        return Wording(proxy, "bytes" if metrics["tokenizer"] == BYTES else "tokens")
    return Wording(one_line(metrics["model"]), "tokens", "loss", "loss", "nats per target token", "chats")


def print_evidence(metrics: Mapping[str, Any]) -> None:
    """Print a table for each candidate but the baseline, with a row for each scored source."""
    baseline, tokens = metrics["baseline"], metrics["tokens"]
    words = wording_of(metrics)
    sizes = metrics["targets"] | metrics.get("others", {})
    for name, outcome in metrics["candidates"].items():
        if name == baseline:
            continue
        print(f"\n{name} against {baseline}, in {words.measure} saved on text that neither has seen.")
        print(f"{words.model} judged, trained on {tokens:,} {words.unit} of each.\n")
        scores = [(each, sizes[each]["documents"], score) for each, score in outcome["targets"].items()]
        scores += [("mean", "", outcome)] if len(scores) > 1 else []
        others = outcome.get("others", {}).items()
        scores += [(f"{each} (no target)", sizes[each]["documents"], score) for each, score in others]
        worth = f"worth in {words.unit} of {baseline}" if "worth" in outcome else ""
        rows = [["  scored on", words.documents, "gain", "95% interval", "verdict", worth]]
        rows += [[f"  {label}", str(count), *_cells(score, tokens)] for label, count, score in scores]
        print_table(rows, right=(1, 2))


def _cells(score: Mapping[str, Any], tokens: int) -> list[str]:
    gain, low, high = (f"{0 - score[key]:+.3f}" for key in ("difference", "high", "low"))
    worth = describe_worth(score["worth"], tokens) if "worth" in score else ""
    return [gain, f"{low} to {high}", score["verdict"].replace("_", " "), worth]


def describe_worth(worth: Mapping[str, Any], tokens: int) -> str:
    """Word what so many tokens are worth: about 3.7M (6.3x)."""
    count = worth["tokens"]
    amount = f"{count / 1e6:.1f}M" if count >= 1e6 else f"{count / 1e3:.1f}k"
    return f"{worth['bound'].replace('_', ' ')} {amount} ({count / tokens:.1f}x)"
