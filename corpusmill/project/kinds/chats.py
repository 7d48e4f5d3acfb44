"""`sft` and `chat_sets`: chats with their loss masks."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, field_validator

from corpusmill.core.markers import REQUIRED_MARKERS
from corpusmill.project import layout
from corpusmill.project.kinds.base import Entry, Kind, Product, Stage
from corpusmill.project.kinds.tokenizer import trained_here
from corpusmill.project.settings.base import OUR_TOKENIZER, Location, Name, Seed, Whole

if TYPE_CHECKING:
    from corpusmill.project.table import Params


class SFTSettings(Kind):
    STAGES = (
        Stage(
            name="sft",
            reads={"sources": "source", "tokenizer": "tokenizer"},
            outs=("data/sft",),
            trains=True,
            ordered="sources",
            stamped=True,
        ),
    )
    PRODUCT = Product(
        name="sft", reader="sft", description="Chats with assistant-only loss masks", reported="files"
    )

    sources: Annotated[dict[Name, Annotated[float, Field(ge=0, le=1000)]], Field(min_length=1)]
    tokenizer: Location = OUR_TOKENIZER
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

    def problems(self, entry: Entry) -> Iterator[str]:
        key = entry.key
        if Path(self.tokenizer).is_relative_to(layout.VOCAB_BUNDLE):
            yield (
                f"{key}.tokenizer is the vocab bundle, which has no markers for turns. "
                "Set it to data/tokenizer."
            )
        if trained := trained_here(entry, self.tokenizer):
            # The trained tokenizer's own template is whichever of the two it has the markers for.
            options = [
                markers for name, markers in REQUIRED_MARKERS.items() if self.template in (name, "tokenizer")
            ]
            lacking = (
                [name for name in markers if name not in trained.special_tokens] for markers in options
            )
            if missing := min(lacking, key=len):
                yield (
                    f"{key}.template is {self.template}, but tokenizer.special_tokens lacks the markers "
                    f"{', '.join(missing)}. Add them, or choose another template."
                )


class ChatSetSettings(SFTSettings):
    STAGES = (
        replace(SFTSettings.STAGES[0], name="chat_sets", outs=("data/chat_sets/{name}",), stamped=False),
    )
    PRODUCT = Product(
        name="chat_sets/{name}",
        reader="sft",
        description="Chats and preferences, a folder for each set",
        reported="files",
    )

    kind: Literal["sft", "dpo", "kto"] = "sft"


def feeds_kto(params: "Params", source: str | None) -> bool:
    """Whether a KTO set reads the source's documents. Only then does it keep the answers marked as bad."""
    names = (name for each in params.chat_sets.values() if each.kind == "kto" for name in each.sources)
    return any(source in params.made_from(name) for name in names)
