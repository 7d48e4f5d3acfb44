"""Settings of `sft`."""

from typing import Annotated, Literal

from pydantic import Field

from corpusmill.project.settings.base import Count, Location, Name, Section, Seed


class SFTSettings(Section):
    sources: Annotated[dict[Name, Annotated[float, Field(ge=0, le=1000)]], Field(min_length=1)]
    tokenizer: Location
    template: Literal["chatml", "tags", "tokenizer"] = "chatml"
    block_size: Count = 1024
    too_long: Literal["truncate", "drop"] = "truncate"
    validation_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.02
    seed: Seed = 42
