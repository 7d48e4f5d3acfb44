"""Print to the user's terminal: progress, and users' text that stays text."""

import io
import os
import re
import sys
import textwrap
from collections.abc import Sequence
from contextlib import closing
from time import monotonic
from typing import Any

from corpusmill.core.errors import printable

_SECONDS_TO_BAR = 2
_SECONDS_BETWEEN_LINES = 30


def prepare_output() -> None:
    """Escape what the terminal's encoding lacks, instead of failing on it."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def wants_color() -> bool:
    """Tell whether the output is a terminal that shows colour, and the user has not turned it off."""
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def paint(text: str, style: str) -> str:
    """Colour a text by ANSI parameters, such as `1;31`, line by line, so that no background runs on."""
    return "\n".join(f"\x1b[{style}m{line}\x1b[0m" if line and style else line for line in text.split("\n"))


def one_line(text: str) -> str:
    """Escape whatever would let a text pass for another line or column of the output."""
    return re.sub("[\n\t\u2028\u2029]", lambda match: ascii(match[0])[1:-1], printable(text))


def print_wrapped(text: str) -> None:
    """Print a paragraph in lines of 100 characters. A path or a name is never split."""
    lines = textwrap.wrap(printable(text), 100, break_on_hyphens=False, break_long_words=False)
    print("\n    ".join(lines), flush=True)


def table_lines(rows: Sequence[Sequence[str]], *, right: Sequence[int]) -> list[str]:
    """Lay out rows in columns, of which those in `right` are aligned to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(f"{cell:{'>' if n in right else '<'}{widths[n]}}" for n, cell in enumerate(row)).rstrip()
        for row in rows
    ]


def print_table(rows: Sequence[Sequence[str]], *, right: Sequence[int]) -> None:
    print(*table_lines(rows, right=right), sep="\n")


class Progress:
    """A count of work done, with its rate and the time left: a bar on a terminal, and lines in a log.

    It imports tqdm only once it has something to show, since most work is over before then.
    """

    def __init__(self, label: str, total: int | None, unit: str) -> None:
        self._look: dict[str, Any] = {"total": total, "unit": unit, "unit_scale": True}
        self._label, self._done, self._start = printable(label), 0, monotonic()
        self._is_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._due = self._start + (_SECONDS_TO_BAR if self._is_terminal else _SECONDS_BETWEEN_LINES)
        self._bar: Any = None

    def update(self, count: int = 1) -> None:
        """Count more work as done, and show it if that is due."""
        self._done += count
        if self._bar is not None:
            self._bar.update(count)
        elif (now := monotonic()) >= self._due:
            from tqdm import tqdm

            if self._is_terminal:
                self._bar = tqdm(desc=self._label, initial=self._done, leave=False, **self._look)
            else:
                spent, self._due = now - self._start, now + _SECONDS_BETWEEN_LINES
                line = tqdm.format_meter(self._done, elapsed=spent, prefix=self._label, ncols=0, **self._look)
                print(line, file=sys.stderr, flush=True)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def progress(label: str, *, total: int | None = None, unit: str = "doc") -> "closing[Progress]":
    return closing(Progress(label, total, unit))
