"""`sft` and `chat_sets`: chats with their loss masks."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, JsonValue, field_validator

from corpusmill.core.markers import REQUIRED_MARKERS
from corpusmill.core.template_args import RESERVED_ARGS
from corpusmill.project import layout
from corpusmill.project.kinds.base import Entry, Kind, Product, Stage
from corpusmill.project.kinds.tokenizer import trained_here
from corpusmill.project.settings.base import OUR_TOKENIZER, Location, Name, Seed, Whole

if TYPE_CHECKING:
    from corpusmill.project.table import Params

CHAT_SETS = Path("data/chat_sets")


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
    """Each source's [weight](chat.md#splits-and-weights): 1 takes each chat once, 0.5 half of them, and 2
    each twice."""
    tokenizer: Location = OUR_TOKENIZER
    """A [tokenizer](#tokenizers) that has the template's markers."""
    template: Literal["chatml", "tags", "tokenizer"] = "chatml"
    """The [chat template](chat-formats.md#templates). `tokenizer` is the tokenizer's own."""
    block_size: Annotated[Whole, Field(ge=1, le=2**24)] = 1024
    """An example has up to `block_size + 1` tokens."""
    too_long: Literal["truncate", "drop", "drop_turns"] = "truncate"
    """`truncate` cuts a longer chat, whose last answer then has no end marker. `drop` leaves it out.
    `drop_turns` ends it at the last whole answer that fits."""
    loss: Literal["assistant", "last_turn", "all"] = "assistant"
    """The targets: every answer, only the last, or every token but the first."""
    template_args: dict[str, JsonValue] = {}
    """Variables for the tokenizer's template, such as `{enable_thinking: false}`. Their keys are sorted. A
    row's `chat_template_kwargs` override them."""
    default_system: Annotated[str, Field(min_length=1)] | None = None
    """The system prompt of each chat that has none."""
    split_by: Literal["chat", "prompt"] = "chat"
    """`prompt` keeps chats in one split if their turns are equal up to the first answer."""
    validation_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.02
    """The share of each source that goes to the validation split."""
    seed: Seed = 42
    """Decides the split, the samples and the order."""

    @field_validator("sources")
    @classmethod
    def _trains_on_one(cls, sources: dict[str, float]) -> dict[str, float]:
        if not any(sources.values()):
            raise ValueError("the train split would be empty. Give one source a weight above 0.")
        return sources

    def as_options(self) -> dict[str, Any]:
        """The keyword arguments of `build_sft`."""
        return self.model_dump(exclude={"sources", "tokenizer", "template", "too_long"}) | {
            # DVC can't see the order of keys, so it must not reach the ids.
            "template_args": json.loads(json.dumps(self.template_args, sort_keys=True)),
            "tokenizer_path": Path(self.tokenizer),
            "template_name": self.template,
            "truncate": self.too_long == "truncate",
            "drop_turns": self.too_long == "drop_turns",
        }

    def problems(self, entry: Entry) -> Iterator[str]:
        key = entry.key
        if self.template_args and self.template != "tokenizer":
            yield (
                f"{key}.template_args is set, but the template {self.template} takes no arguments. "
                f"Set {key}.template to tokenizer, or remove them."
            )
        for name in sorted(RESERVED_ARGS.intersection(self.template_args)):
            yield f"{key}.template_args.{name} is no argument that a template can be given. Remove it."
        yield from lacks_markers(entry, self.tokenizer, self.template)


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
    """`dpo` keeps a chosen and a rejected answer, and `kto` each answer with its label."""

    def problems(self, entry: Entry) -> Iterator[str]:
        yield from super().problems(entry)
        if self.kind != "sft" and self.loss == "all":
            yield f"{entry.key}.loss is all, but a {self.kind} set judges only an answer. Remove the setting."
        if self.kind != "sft" and self.too_long == "drop_turns":
            yield f"{entry.key}.too_long is drop_turns, which cuts off the judged answer. Set it to drop."


def feeds_kto(params: "Params", source: str | None) -> bool:
    """Whether a KTO set reads the source's documents. Only then does it keep the answers marked as bad."""
    names = (name for each in params.chat_sets.values() if each.kind == "kto" for name in each.sources)
    return any(source in params.made_from(name) for name in names)


def lacks_markers(entry: Entry, tokenizer: str, template: str) -> Iterator[str]:
    """What shows, from the settings alone, that the tokenizer can't write this template."""
    key = entry.key
    if Path(tokenizer).is_relative_to(layout.VOCAB_BUNDLE):
        yield (
            f"{key}.tokenizer is the vocab bundle, which has no markers for turns. Set it to data/tokenizer."
        )
    if trained := trained_here(entry, tokenizer):
        # The trained tokenizer's own template is whichever of the two it has the markers for.
        options = [markers for name, markers in REQUIRED_MARKERS.items() if template in (name, "tokenizer")]
        lacking = ([name for name in markers if name not in trained.special_tokens] for markers in options)
        if missing := min(lacking, key=len):
            yield (
                f"{key}.template is {template}, but tokenizer.special_tokens lacks the markers "
                f"{', '.join(missing)}. Add them, or choose another template."
            )
