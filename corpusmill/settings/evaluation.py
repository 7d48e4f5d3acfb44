"""Declare the settings of `compare` and `probe`."""

from collections.abc import Iterator
from typing import Annotated, Self

from pydantic import AfterValidator, Field

from corpusmill.settings.base import (
    Count,
    Fraction,
    Input,
    Kind,
    Location,
    Product,
    Section,
    Size,
    SourceNames,
    Stage,
)
from corpusmill.settings.selected import folder_of_model

BYTES = "bytes"  # This stands in place of a tokenizer.
FEWEST_TOKENS, MOST_TOKENS = 2000, 10**8
HEAD_WIDTH = 16


def _distinct(names: list[str]) -> list[str]:
    if len(set(names)) < len(names):
        raise ValueError("that names a source twice. Name each once.")
    return names


def _several(names: list[str]) -> list[str]:
    if len(names) < 2:
        raise ValueError("there is nothing to compare. Name two sources or more.")
    return names


def _whole_heads(width: int) -> int:
    if width % HEAD_WIDTH:
        raise ValueError(f"each attention head is {HEAD_WIDTH} wide. Set it to a multiple of {HEAD_WIDTH}.")
    return width


Names = Annotated[list[str], AfterValidator(_distinct)]


class CompareSettings(Kind):
    """A comparison of the models that several sources train."""

    STAGES = (
        Stage(
            name="compare",
            plots={
                "metrics/compare_{name}.csv": {
                    "template": "bar_horizontal",
                    "x": "difference",
                    "y": "comparison",
                }
            },
            trains=True,
        ),
    )
    PRODUCT = Product(name="compare/{name}", reader="metrics", reported="files")

    candidates: Annotated[Names, AfterValidator(_several)]
    """Two or more sources to train on, or with a chat model also chat sets. The first is the baseline."""
    targets: Names = []
    """The sources to score. Each counts equally in the mean. `[]` is `held_out` without its benchmarks, and
    for a chat model [else the candidates' own chats](compare.md#chats)."""
    others: Names = []
    """Sources that are no target, and are scored to show the cost elsewhere. They are not in the mean."""
    worth: bool = False
    """Find how many of the baseline's tokens each candidate is [worth](compare.md#the-evidence)."""
    tokens: Annotated[Size, Field(ge=FEWEST_TOKENS, le=MOST_TOKENS)] | None = None
    """What each candidate trains on. `null` is what the smallest has, up to a
    [quick budget](compare.md#compare)."""
    model: Location = "ngram"
    """`ngram`, `transformer` (the probe's default model), or a chat model to tune: OWNER/NAME or a folder."""
    revision: str = "main"
    """The chat model's branch, tag or commit."""
    tokenizer: Location | None = None
    """`null` is that of a candidate mix, else of the shards, else `data/tokenizer`, else a pretrained one,
    and never the vocab bundle. With none of those, or with `bytes`, the models read UTF-8 bytes and `tokens`
    counts bytes."""

    @property
    def tunes_model(self) -> bool:
        """Whether `model` is a published chat model, and none of our own."""
        return self.model not in ("ngram", "transformer")

    def named(self, setting: str) -> str:
        """Name a setting for an error. Settings with no key come from the command's flags."""
        return f"{self.key}.{setting}" if self.key else f"--{'on' if setting == 'targets' else setting}"

    def inputs(self, stage: Stage) -> Iterator[Input]:
        """Yield the model if it is a folder. Only params.py can tell a source from a chat set."""
        if self.tunes_model and folder_of_model(self.model):
            yield from self.named_by("model", "file")

    def problems(self) -> Iterator[str]:
        """Yield the settings that don't go together."""
        model = self.named("model")
        for name in sorted({*self.targets} & {*self.others}):
            yield f"{self.key} has {name} under both `targets` and `others`. Remove one."
        if self.worth and self.model != "ngram":
            yield f"{self.named('worth')} needs the n-gram model's learning curve. Remove it, or {model}."
        if self.tunes_model and self.tokenizer:
            yield f"{model} names a model that has its own tokenizer. Remove {self.named('tokenizer')}."
        if self.tunes_model and "/" not in self.model and not folder_of_model(self.model):
            yield f"{model} is {self.model}. Name `ngram`, `transformer`, OWNER/NAME or a model's folder."


class Budget(Section):
    """The size of the tiny transformers, and how long they train."""

    seeds: Annotated[Count, Field(ge=2, le=100)] = 4
    """How many models to train."""
    steps: Annotated[Count, Field(le=10**6)] = 800
    """The updates of each model."""
    batch_size: Annotated[Count, Field(le=1024)] = 16
    """The rows in a step."""
    context: Annotated[Count, Field(le=4096)] = 64
    """The tokens in a row."""
    width: Annotated[Count, Field(le=2048), AfterValidator(_whole_heads)] = 64
    """The model's width, a multiple of 16."""
    layers: Annotated[Count, Field(le=24)] = 2
    """The model's depth."""
    learning_rate: Fraction = 0.005
    """AdamW's rate. It warms up over 5% of the steps, and then falls linearly to zero."""

    @classmethod
    def for_one_pass(cls, tokens: int) -> Self:
        """Return the default model, with the steps for one pass over this many tokens."""
        return cls(steps=(tokens - 1) // cls(steps=1).tokens)

    @property
    def tokens(self) -> int:
        """The predictions that one seed trains on."""
        return self.steps * self.batch_size * self.context


class ProbeSettings(Kind, Budget):
    """Tiny training runs that score an artifact."""

    STAGES = (
        Stage(
            name="probe",
            reads={"artifact": "artifact", "tokenizer": "tokenizer", "source": "source"},
            plots={"metrics/probe_{name}_loss.csv": {"x": "tokens", "y": "training_bits_per_byte"}},
        ),
    )
    PRODUCT = Product(name="probe/{name}", reader="metrics")

    artifact: Location
    """Windows (`.npz`), a stream (`.pt`), `data/sft` or `data/shards/NAME`. Of a folder, the train part is
    used."""
    tokenizer: Location
    """The one that made the artifact."""
    source: SourceNames
    """The source whose first documents are scored."""
    scored_bytes: Annotated[Size, Field(le=10**8)] = 100_000
    """The budget of text to score."""
