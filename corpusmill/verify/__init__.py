"""Check every output of a project from its content, for `corpusmill verify`.

A check is a function of a `Subject`. It passes by returning a line on what it found, and otherwise raises one
of the exceptions below. `run.py` says which checks each output gets.

The checks count with their own matcher and arithmetic. They import none of the builders' filters, masks or
formulas, so that one mistake can't be made on both sides.
"""

from pathlib import Path

from corpusmill.project.record import Failed as Failed
from corpusmill.project.record import Skipped as Skipped
from corpusmill.project.record import expect as expect


class Warned(Skipped):
    """The outcome of a check that found something which the settings allow, and few would want."""


class NotAsked(Exception):
    """The outcome of a check of a promise that the settings don't make. No line is printed."""


def pulled(path: Path) -> Path:
    """Return `path`, or skip the check if this clone has not pulled it."""
    if not path.exists():
        raise Skipped(f"{path.as_posix()} is not here. Get it with `dvc pull {path.as_posix()}`.")
    return path
