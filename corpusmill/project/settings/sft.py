"""Settings of `sft`."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from corpusmill.project.settings.base import Location, Name, Section, Seed, Whole


class SFTSettings(Section):
    sources: Annotated[dict[Name, Annotated[float, Field(ge=0, le=1000)]], Field(min_length=1)]
    tokenizer: Location
    template: Literal["chatml", "tags", "tokenizer"] = "chatml"
    block_size: Annotated[Whole, Field(ge=1, le=2**24)] = 1024
    too_long: Literal["truncate", "drop"] = "truncate"
    validation_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.02
    seed: Seed = 42

    @field_validator("sources")
    @classmethod
    def _trains_on_one(cls, sources: dict[str, float]) -> dict[str, float]:
        if not any(sources.values()):
            raise ValueError("the train split would be empty. Give one source a weight above 0.")
        return sources
