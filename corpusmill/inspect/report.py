"""Fill in the report's page and its charts. Coordinates are rounded, so that the bytes never vary."""

import csv
import io
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from corpusmill.core.errors import printable
from corpusmill.inspect.flow import flow_of, nodes_of
from corpusmill.inspect.measure import piece_label
from corpusmill.inspect.overlap import scored_sets
from corpusmill.inspect.problems import problems_of
from corpusmill.inspect.report_facts import Facts, drops_in, screened
from corpusmill.inspect.selections import topic_shifts
from corpusmill.matching.held_out import BENCHMARK_REASON, REASONS
from corpusmill.project.evidence import describe_worth, wording_of

_POINTS_A_DECADE = 12  # on a line of the rank plot

# Each section has a template of its name, which writes nothing if the project has nothing to put there.
_SECTIONS = {
    "problems": "Problems",
    "flow": "Flow",
    "comparisons": "Evidence",
    "topics": "Topics",
    "artifacts": "Artifacts",
    "cleaning": "Cleaning",
    "mixes": "Mixes",
    "sources": "Sources",
    "held_out": "Held out",
    "lengths": "Lengths",
    "frequencies": "Token frequencies",
    "tokenizers": "Tokenizers",
    "overlap": "Overlap",
    "chats": "Chats",
    "samples": "Samples",
    "cite": "Citing",
}


@dataclass(frozen=True)
class Axis:
    """The range of a linear axis."""

    low: float
    high: float

    def place(self, value: float) -> float:
        """Return a value's place as a percentage of the axis."""
        return round(100 * (value - self.low) / (self.high - self.low), 1) if self.high > self.low else 50.0


@dataclass(frozen=True)
class RankPlot:
    """Count against rank on log axes, in a box of 100 by 100."""

    lines: dict[str, str]  # the points of an SVG polyline
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def render(facts: Facts) -> str:
    """Fill in the page. Every value is escaped, and the page's own policy forbids scripts and requests."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        optimized=False,  # Each template runs once, so optimizing it costs more than it saves.
    )
    filters: dict[str, Any] = {
        "number": "{:,}".format,
        "percent": "{:.1%}".format,
        "size": _size,
        "short": _short,
        "elided": _elided,
        "rank_plot": _rank_plot,
        "piece_label": piece_label,
        "describe_worth": describe_worth,
        "wording_of": wording_of,
    }
    environment.filters.update(filters)
    nodes = nodes_of(facts)
    environment.globals |= vars(facts) | {
        "measured": [artifact for artifact in facts.artifacts.values() if artifact.usage],
        "ranked": facts.ranked(),
        "interval_axis": _interval_axis,
        "Axis": Axis,
        "problems": problems_of(facts, nodes),
        "flow": flow_of(nodes),
        "topic_shifts": topic_shifts(facts),
        "drops": drops_in,
        "screened": screened(facts),
        "held_out_reasons": REASONS.values(),
        "benchmark_reason": BENCHMARK_REASON,
        "scored_sets": scored_sets(facts.held_out),
    }
    environment.globals["parts"] = environment.get_template("parts.html").module
    bodies = {name: environment.get_template(f"{name}.html").render().strip() for name in _SECTIONS}
    sections = [(name, _SECTIONS[name], Markup(body)) for name, body in bodies.items() if body]
    return printable(environment.get_template("page.html").render(sections=sections)) + "\n"


def coverage_csv(ranked: dict[str, list[int]]) -> str:
    """Tabulate, for `dvc plots`, the share of each artifact's tokens in its 2^k most frequent entries."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["log2_entries", *ranked])
    for power in range((max(map(len, ranked.values())) - 1).bit_length() + 1 if ranked else 0):
        shares = (f"{sum(counts[: 1 << power]) / sum(counts):.4f}" for counts in ranked.values())
        writer.writerow([power, *shares])
    return text.getvalue()


def _elided(text: str) -> str:
    """Leave out the middle of a long run of a sample."""
    return text if len(text) <= 400 else f"{text[:300]} […] {text[-100:]}"


def _interval_axis(candidates: Iterable[Mapping[str, Any]]) -> Axis:
    """Return an axis of gains that holds zero and every interval of a comparison, with a margin."""
    scores = [
        score
        for each in candidates
        for score in (each, *each["targets"].values(), *each.get("others", {}).values())
    ]
    ends = [0, *(-score[end] for score in scores for end in ("low", "difference", "high"))]
    margin = (max(ends) - min(ends)) / 20
    return Axis(min(ends) - margin, max(ends) + margin)


def _rank_plot(ranked: dict[str, list[int]]) -> RankPlot:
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


def _short(count: int) -> str:
    """Write a count for people: 1234567 -> 1.2M."""
    power = min(4, (len(str(count)) - 1) // 3)
    digits = 1 if count < 10 * 1000**power else 0
    return f"{count / 1000**power:.{digits}f}{' kMBT'[power]}" if power else str(count)


def _size(count: int) -> str:
    """Write a number of bytes for people: 1234567 -> 1.2 MB."""
    power = min(4, (len(str(count)) - 1) // 3)
    return f"{count / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{count} B"
