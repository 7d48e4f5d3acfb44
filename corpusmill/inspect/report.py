"""Fill in the report's page and its charts."""

import csv
import io
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from corpusmill.core.errors import printable
from corpusmill.inspect.diff_contents import piece_label
from corpusmill.inspect.report_facts import Facts, funnel, held_out_drops

# MERGED Numbers shaped for the page's charts. Coordinates are rounded, so that the bytes never vary.

_POINTS_A_DECADE = 12


@dataclass(frozen=True)
class Bar:
    label: str
    count: int
    size: float  # as a percentage of the longest bar


def bars(labels: Iterable[str], counts: Sequence[int]) -> list[Bar]:
    most = max([1, *counts])
    return [
        Bar(label, count, round(100 * count / most, 1)) for label, count in zip(labels, counts, strict=True)
    ]


def doubling_bars(counts: Sequence[int]) -> list[Bar]:
    """A bar for each doubling from the first in use, labelled with its lower bound."""
    first = next((power for power, count in enumerate(counts) if count), 0)
    labels = (f"{1 << power % 10}{['', 'k', 'M', 'G'][power // 10]}" for power in range(first, len(counts)))
    return bars(labels, counts[first:])


@dataclass(frozen=True)
class Axis:
    low: float
    high: float

    def place(self, value: float) -> float:
        """As a percentage of the axis."""
        return round(100 * (value - self.low) / (self.high - self.low), 1) if self.high > self.low else 50.0


def interval_axis(candidates: Iterable[Mapping[str, Any]]) -> Axis:
    """One that holds zero and every interval of a comparison, with a margin."""
    scores = [score for candidate in candidates for score in (candidate, *candidate["targets"].values())]
    ends = [0, *(score[end] for score in scores for end in ("low", "difference", "high"))]
    margin = (max(ends) - min(ends)) / 20
    return Axis(min(ends) - margin, max(ends) + margin)


@dataclass(frozen=True)
class ScorePlot:
    bars: list[Bar]
    dropped_bars: int  # how many lie wholly under the threshold
    threshold: float  # its place


def score_plot(histogram: Mapping[str, Any], threshold: float) -> ScorePlot:
    edges = histogram["edges"]
    return ScorePlot(
        bars((f"{edge:.3g}" for edge in edges[:-1]), histogram["counts"]),
        sum(edge <= threshold for edge in edges[1:-1]),
        Axis(edges[0], edges[-1]).place(threshold),
    )


@dataclass(frozen=True)
class RankPlot:
    """Count against rank on log axes, in a box of 100 by 100."""

    lines: dict[str, str]  # the points of an SVG polyline
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def rank_plot(ranked: dict[str, list[int]]) -> RankPlot:
    wide = max(len(str(len(counts))) for counts in ranked.values())
    tall = max(len(str(counts[0])) for counts in ranked.values())
    lines = {}
    for name, counts in ranked.items():
        steps = range(wide * _POINTS_A_DECADE + 1)
        ranks = sorted({min(len(counts), round(10 ** (step / _POINTS_A_DECADE))) for step in steps})
        lines[name] = " ".join(
            f"{100 * math.log10(rank) / wide:.1f},{100 - 100 * math.log10(counts[rank - 1]) / tall:.1f}"
            for rank in ranks
        )
    return RankPlot(lines, _decades(wide), _decades(tall))


def _decades(count: int) -> list[tuple[float, str]]:
    return [
        (round(100 * power / count, 1), f"{10 ** (power % 3)}{['', 'k', 'M', 'G', 'T'][power // 3]}")
        for power in range(count + 1)
    ]


def coverage_csv(ranked: dict[str, list[int]]) -> str:
    """For DVC's plots: the share of each artifact's tokens that its 2^k most frequent entries make up."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["log2_entries", *ranked])
    for power in range((max(map(len, ranked.values())) - 1).bit_length() + 1 if ranked else 0):
        shares = (f"{sum(counts[: 1 << power]) / sum(counts):.4f}" for counts in ranked.values())
        writer.writerow([power, *shares])
    return text.getvalue()


# MERGED Fill in the page. Every value is escaped, and the page's own policy forbids scripts and requests.

# Each has a template of its name, which gives nothing if the project has nothing for it.
_SECTIONS = {
    "artifacts": "Artifacts",
    "comparisons": "Comparisons",
    "sources": "Sources",
    "cleaning": "Cleaning",
    "mixes": "Mixes",
    "held_out": "Held out",
    "lengths": "Lengths",
    "frequencies": "Token frequencies",
    "tokenizers": "Tokenizers",
    "overlap": "Overlap",
    "chats": "Chats",
    "samples": "Samples",
    "cite": "Citing",
}


def render(facts: Facts) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # each template runs once, so optimizing it costs more than it saves
    )
    filters: dict[str, Any] = {
        "number": "{:,}".format,
        "percent": "{:.1%}".format,
        "size": _size,
        "doubling_bars": doubling_bars,
        "rank_plot": rank_plot,
        "piece_label": piece_label,
    }
    environment.filters.update(filters)
    environment.globals |= vars(facts) | {
        "measured": [artifact for artifact in facts.artifacts.values() if artifact.usage],
        "ranked": facts.ranked(),
        "interval_axis": interval_axis,
        "score_plot": score_plot,
        "funnel": partial(funnel, facts),
        "held_out_drops": held_out_drops(facts),
    }
    environment.globals["parts"] = environment.get_template("parts.html").module
    bodies = {name: environment.get_template(f"{name}.html").render().strip() for name in _SECTIONS}
    sections = [(name, _SECTIONS[name], Markup(body)) for name, body in bodies.items() if body]
    return printable(environment.get_template("page.html").render(sections=sections)) + "\n"


def _size(count: int) -> str:
    """1234567 -> 1.2 MB"""
    power = min(4, (len(str(count)) - 1) // 3)
    return f"{count / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{count} B"
