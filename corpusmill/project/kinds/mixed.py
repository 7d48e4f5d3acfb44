"""`sources.mixed`: a source that draws on several, by their shares of tokens."""

from collections.abc import Iterator
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from corpusmill.project.kinds.base import SOURCE, SOURCE_OUTS, Entry, Kind, Stage
from corpusmill.project.settings.base import Count, Location, Name, Section, Seed


def _uses_one(weights: dict[str, float]) -> dict[str, float]:
    if not any(weights.values()):
        raise ValueError("that takes nothing. Give one source a weight above 0.")
    return weights


Weights = Annotated[dict[Name, Annotated[float, Field(ge=0)]], AfterValidator(_uses_one)]


class Anneal(Section):
    share: Annotated[float, Field(gt=0, lt=1)]
    sources: Weights


class MixedSource(Kind):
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
    tokenizer: Location | None = None
    tokens: Count | None = None
    bytes: Count | None = None
    max_repeats: Annotated[float, Field(ge=1, le=1000)] = 4
    dedup: Literal["exact", "near"] | None = "exact"
    anneal: Anneal | None = None
    seed: Seed = 42
    compress: bool = False

    def problems(self, entry: Entry) -> Iterator[str]:
        if self.tokens and not self.tokenizer:
            yield (
                f"{entry.key}.tokens is {self.tokens}, but no tokenizer counts them. "
                f"Set {entry.key}.tokenizer, or give the budget as `bytes`."
            )
        if self.bytes and self.tokenizer:
            yield (
                f"{entry.key}.bytes is {self.bytes}, but with a tokenizer the mix is measured in tokens. "
                f"Give the budget as `tokens`, or remove {entry.key}.tokenizer."
            )
