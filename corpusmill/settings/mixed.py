"""Declare the settings of a mixed source."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import (
    AfterValidator,
    Field,
)

from corpusmill.settings.base import (
    SOURCE,
    SOURCE_OUTS,
    Kind,
    Location,
    Name,
    Section,
    Seed,
    Size,
    Stage,
)


def _uses_one(weights: dict[str, float]) -> dict[str, float]:
    if not any(weights.values()):
        raise ValueError("that takes nothing. Give one source a weight above 0.")
    return weights


Weights = Annotated[dict[Name, Annotated[float, Field(ge=0)]], AfterValidator(_uses_one)]


class Anneal(Section):
    """The last part of a mix, which has weights of its own."""

    share: Annotated[float, Field(gt=0, lt=1)]
    """Its part of the whole mix."""
    sources: Weights
    """Each source's weight in that part."""


class MixedSource(Kind):
    """A source that draws on several, by their shares of tokens."""

    STAGES = (
        Stage(
            name="mix",
            reads={"sources": "source", "anneal.sources": "source", "tokenizer": "tokenizer"},
            outs=SOURCE_OUTS,
            trains=True,
        ),
    )
    PRODUCT = SOURCE

    sources: Weights
    """Each source's relative weight. 0 switches it off."""
    tokenizer: Location | None = None
    """The [tokenizer](#tokenizers) that counts the tokens. Without one, shares and the budget count UTF-8
    bytes."""
    tokens: Size | None = None
    """The budget, with a `tokenizer`. `null` is the most that needs no repeat."""
    bytes: Size | None = None
    """The budget, without a `tokenizer`."""
    max_repeats: Annotated[float, Field(ge=1, le=1000)] = 4
    """The most passes over a source that a budget may need."""
    dedup: Literal["exact", "near"] | None = "exact"
    """Drop copies within and across the sources, before counting. `near` is a curated source's, at its
    defaults."""
    anneal: Anneal | None = None
    """A last part of the mix with weights of its own."""
    seed: Seed = 42
    """Decides the samples and their order."""
    compress: bool = True
    """`false` skips zstd and builds sooner, in over twice the space."""

    def problems(self) -> Iterator[str]:
        """Report a budget that is in the wrong unit."""
        if self.tokens and not self.tokenizer:
            yield (
                f"{self.key}.tokens is {self.tokens}, but no tokenizer counts them. "
                f"Set {self.key}.tokenizer, or give the budget as `bytes`."
            )
        if self.bytes and self.tokenizer:
            yield (
                f"{self.key}.bytes is {self.bytes}, but with a tokenizer the mix is measured in tokens. "
                f"Give the budget as `tokens`, or remove {self.key}.tokenizer."
            )
