"""`communication` and `quality`: documents joined into one stream of tokens."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, field_validator

from corpusmill.project import layout
from corpusmill.project.kinds.base import Entry, Input, Kind, Product, Stage
from corpusmill.project.kinds.tokenizer import lacks_end_token
from corpusmill.project.settings.base import OUR_TOKENIZER, Amount, Count, Location, Name, Seed

Repeats = dict[Name, Annotated[Amount, Field(le=1000)]]


class CommunicationSettings(Kind):
    STAGES = (
        Stage(
            name="communication",
            reads={"sources": "source", "tokenizer": "tokenizer"},
            outs=("data/communication_corpus.pt", "data/origins/communication_corpus.parquet"),
            trains=True,
            ordered="sources",
            stamped=True,
        ),
    )
    PRODUCT = Product(
        name="communication",
        reader="stream",
        description="Dialogue and prose as one token stream",
        reported="files",
    )

    sources: Repeats
    """How many times each source is repeated. They are joined in this order."""
    tokenizer: Location = OUR_TOKENIZER
    """A [tokenizer](#tokenizers)."""
    min_chars: Amount = 40
    """Drop shorter documents."""
    max_chars: Count | None = None
    """Cut each document to this length."""

    @field_validator("sources")
    @classmethod
    def _uses_one(cls, sources: dict[str, int]) -> dict[str, int]:
        if not any(sources.values()):
            raise ValueError("the stream would be empty. Give one source a count of 1 or more.")
        return sources

    def problems(self, entry: Entry) -> Iterator[str]:
        yield from lacks_end_token(entry, self.tokenizer)


class QualitySettings(Kind):
    STAGES = (
        Stage(
            name="quality",
            reads={"sources": "source", "tokenizer": "tokenizer", "base": "stream"},
            outs=("data/quality_corpus.pt", "data/origins/quality_corpus.parquet"),
            trains=True,
            ordered="sources",
            stamped=True,
        ),
    )
    PRODUCT = Product(
        name="quality",
        reader="stream",
        description="A token stream with this project's code and docs added",
        reported="files",
    )

    base: Location = layout.COMMUNICATION.as_posix()
    """The stream to add to: that of `communication`, or your own `.pt`."""
    sources: Annotated[Repeats, Field(min_length=1)]
    """How many times each source is repeated. To add nothing, keep one with 0."""
    tokenizer: Location = OUR_TOKENIZER
    """The [tokenizer](#tokenizers) that made the base."""
    shuffle: Literal["documents", "none", "tokens"] = "documents"
    """Shuffle whole documents, nothing, or single tokens. The last destroys the text."""
    seed: Seed = 42
    """Decides the order."""

    def inputs(self, entry: Entry, stage: Stage) -> Iterator[Input]:
        yield from super().inputs(entry, stage)
        if entry.params.communication:  # whether or not it is the base, so that changing that needs no sync
            yield Input("communication", layout.origins_path(layout.COMMUNICATION).as_posix(), "artifact")

    def problems(self, entry: Entry) -> Iterator[str]:
        yield from lacks_end_token(entry, self.tokenizer)
        base = entry.params.communication
        if base and Path(self.base) == layout.COMMUNICATION and Path(self.tokenizer) != Path(base.tokenizer):
            yield (
                f"quality.tokenizer is {self.tokenizer}, but communication.tokenizer made its base. "
                f"Set it to {base.tokenizer}."
            )
