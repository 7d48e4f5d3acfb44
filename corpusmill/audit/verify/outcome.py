"""How a check ends: it returns what it found, or raises one of these."""

from pathlib import Path


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


class Warned(Skipped):
    """It found what the settings allow, and few would want."""


class NotAsked(Exception):
    """The settings make no such promise, so the check gets no line."""


def expect(holds: object, problem: str) -> None:
    if not holds:
        raise Failed(problem)


def pulled(path: Path) -> Path:
    if not path.exists():
        raise Skipped(f"{path.as_posix()} is not here. Get it with `dvc pull {path.as_posix()}`.")
    return path
