"""Errors and warnings meant for the user: where, what, and how to mend it."""

import os
import re
import sys
from collections.abc import Callable
from pathlib import Path

# Controls and bidirectional overrides in a file name or a document could rewrite the user's terminal.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class CorpusmillError(Exception):
    """A problem that the user can mend. Its message is shown without a traceback."""


def printable(text: str) -> str:
    r"""Escape control characters other than tab and newline: ESC becomes `\x1b`."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def warn(message: str) -> None:
    print(f"warning: {printable(message)}", file=sys.stderr)


def first_line(error: Exception) -> str:
    """Enough of a library's message to quote in one of ours."""
    return str(error).partition("\n")[0][:200]


def budget_missed(setting: str, wanted: int, reached: int, unit: str) -> CorpusmillError:
    return CorpusmillError(
        f"params.yaml: {setting} is {wanted}, but the source ran out at {reached} {unit}. "
        f"Lower {setting}, or give it more text."
    )


def run_for_user(main: Callable[[], int | None]) -> None:
    """Run a stage or a command and exit with its status. The user's mistakes get no traceback."""
    if sys.stdout is None:  # closed, as by `>&-`
        sys.stdout = Path(os.devnull).open("w")  # noqa: SIM115
    try:
        status = main()
        sys.stdout.flush()
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 141
    except (CorpusmillError, OSError) as error:
        sys.exit(f"error: {printable(str(error))}")
    except KeyboardInterrupt:
        status = 130
    sys.exit(status)
