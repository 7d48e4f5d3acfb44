"""`sources.mixed`: a source that draws on several, by their shares of tokens."""

from typing import Annotated

from pydantic import Field

from corpusmill.project.kinds.base import SOURCE, SOURCE_OUTS, Kind, Stage
from corpusmill.project.settings.base import Location, Name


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

    sources: Annotated[dict[Name, Annotated[float, Field(gt=0)]], Field(min_length=1)]
    tokenizer: Location | None = None
