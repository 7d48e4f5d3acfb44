"""Numbers shaped for the page's charts. Coordinates are rounded, so that the bytes never vary."""

import csv
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass

_POINTS_A_DECADE = 12


@dataclass(frozen=True)
class Bar:
    label: str
    count: int
    size: float  # as a percentage of the longest bar


def bars(counts: dict[str, int]) -> list[Bar]:
    most = max([1, *counts.values()])
    return [Bar(label, count, round(100 * count / most, 1)) for label, count in counts.items()]


def doubling_bars(counts: Sequence[int]) -> list[Bar]:
    """A bar for each doubling from the first in use, labelled with its lower bound."""
    first = next((power for power, count in enumerate(counts) if count), 0)
    labels = (f"{1 << power % 10}{['', 'k', 'M', 'G'][power // 10]}" for power in range(first, len(counts)))
    return bars(dict(zip(labels, counts[first:], strict=True)))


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
