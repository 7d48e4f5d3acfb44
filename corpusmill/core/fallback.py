"""Encode with gigatoken only where it agrees with `tokenizers`."""

from collections.abc import Callable
from typing import TypeVar

from corpusmill.core.errors import first_line, warn

Engine = TypeVar("Engine")


def checked_engine(name: str, build: Callable[[], Engine], agrees: Callable[[Engine], bool]) -> Engine | None:
    """The fast engine, or None after a warning that says why the tokenizer `name` can't have it."""
    try:
        if agrees(fast := build()):
            return fast
        reason = "its ids differ from those of `tokenizers` on a sample"
    except Exception as error:  # it refuses in many ways
        reason = first_line(error)
    warn(f"{name}: gigatoken can't be used ({reason}). Encoding with `tokenizers`, which is slower.")
    return None
