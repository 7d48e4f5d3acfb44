"""Drop documents that are too short or too long."""

from corpusmill.curate.parts import lengths_of
from corpusmill.curate.rule import Batch, Failure, Findings, found


def length(least: int | None, most: int | None, batch: Batch) -> Findings:
    characters = lengths_of(batch.texts)
    details = found(lambda i: f"{characters[i]} characters")
    if least:
        yield Failure("too_short", characters < least, details)
    if most:
        yield Failure("too_long", characters > most, details)
