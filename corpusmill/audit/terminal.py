"""Print users' text so that it stays text, in colour only where that is wanted."""

import io
import os
import re
import sys

from corpusmill.core.errors import printable


def prepare_output() -> None:
    """Escape what the terminal's encoding lacks, instead of failing on it."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def wants_color() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def paint(text: str, style: str) -> str:
    """`style` is ANSI parameters, such as `1;31`. A background would spill past a painted line break."""
    return "\n".join(f"\x1b[{style}m{line}\x1b[0m" if line and style else line for line in text.split("\n"))


def one_line(text: str) -> str:
    """Escape whatever would let a text pass for another line or column of the output."""
    return re.sub("[\n\t\u2028\u2029]", lambda match: ascii(match[0])[1:-1], printable(text))
