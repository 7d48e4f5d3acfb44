"""The table of results: rows gather over a benchmark's rounds, and print as medians with their range."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median

HEADING = "| Task | corpusmill | Beside | Its time and memory | Its time / ours |\n|---|---|---|---|---|"


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mb: float  # resident memory of the process and its children
    output: str = ""
    megabytes: float = 0  # of its input, where the table is to give a speed

    def __str__(self) -> str:
        return _summary([self])


@dataclass
class Table:
    _timings: dict[tuple[str, ...], list[tuple[Run, Run | None]]] = field(default_factory=dict)

    def add(self, task: str, ours: Run, beside: str = "", theirs: Run | None = None) -> None:
        self._timings.setdefault((task, beside), []).append((ours, theirs))

    def add_fact(self, *cells: object) -> None:
        """A row with no timing, such as an accuracy. Rounds that agree on it print it once."""
        self._timings.setdefault(tuple(map(str, cells)), [])

    def take_lines(self) -> list[str]:
        rows = [_cells(key[0], key[1], pairs) if pairs else key for key, pairs in self._timings.items()]
        self._timings.clear()
        return ["| " + " | ".join([*row, *[""] * (5 - len(row))]) + " |" for row in rows]


def _cells(task: str, beside: str, pairs: Sequence[tuple[Run, Run | None]]) -> tuple[str, ...]:
    ours = _summary([run for run, _ in pairs])
    if not (both := [(run, theirs) for run, theirs in pairs if theirs]):
        return task, ours
    # The ratio is taken within each round, so that the machine's drift between rounds cancels.
    ratios = [theirs.seconds / run.seconds for run, theirs in both]
    return task, ours, beside, _summary([theirs for _, theirs in both]), _spread(ratios)


def _summary(runs: Sequence[Run]) -> str:
    seconds = _spread([run.seconds for run in runs], " s")
    if runs[0].megabytes:
        seconds += f", {_figure(median(run.megabytes / run.seconds for run in runs))} MB/s"
    return f"{seconds}, {peak:,.0f} MB" if (peak := median(run.peak_mb for run in runs)) else seconds


def _spread(values: Sequence[float], unit: str = "") -> str:
    """As in `4.41 s (4.30–4.62)`."""
    middle = f"{_figure(median(values))}{unit}"
    return middle if len(values) == 1 else f"{middle} ({_figure(min(values))}–{_figure(max(values))})"


def _figure(value: float) -> str:
    return f"{value:,.{2 if value < 10 else 1 if value < 100 else 0}f}"
