"""Declare the settings of `compare` and `probe`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import AfterValidator, Field

from corpusmill.core import layout
from corpusmill.settings.base import (
    OUR_TOKENIZER,
    Count,
    Entry,
    Fraction,
    Input,
    Kind,
    Location,
    Name,
    Product,
    Stage,
)

if TYPE_CHECKING:
    from corpusmill.settings.params import Params


# MERGED `compare`: which of several sources trains the better model.

BYTES = "bytes"  # in place of a tokenizer
FEWEST_TOKENS, MOST_TOKENS = 2000, 10**8


def _distinct(names: list[str]) -> list[str]:
    if len(set(names)) < len(names):
        raise ValueError("that names a source twice. Name each once.")
    return names


def _several(names: list[str]) -> list[str]:
    if len(names) < 2:
        raise ValueError("there is nothing to compare. Name two sources or more.")
    return names


Names = Annotated[list[Name], AfterValidator(_distinct)]


class CompareSettings(Kind):
    STAGES = (
        Stage(
            name="compare",
            reads={"candidates": "source", "targets": "source"},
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
    """Two or more sources to train on. The first is the baseline."""
    targets: Names = []
    """The sources to score. Each counts equally in the mean. `[]` is all of `held_out`."""
    tokens: Annotated[Count, Field(ge=FEWEST_TOKENS, le=MOST_TOKENS)] | None = None
    """What each candidate trains on. `null` is what the smallest has, up to 5 million tokens (1 million for
    the transformer) or 10 million bytes. A candidate with over 2% fewer is an error."""
    model: Literal["ngram", "transformer"] = "ngram"
    """`transformer` is the probe's default model with four seeds, on a GPU if there is one."""
    tokenizer: Location | None = None
    """`null` is that of a candidate mix, else of the shards, else `data/tokenizer`, else a pretrained one,
    and never the vocab bundle. With none of those, or with `bytes`, the models read UTF-8 bytes and `tokens`
    counts bytes."""

    def tokenizer_in(self, params: "Params") -> str:
        return self.tokenizer or usual_tokenizers(params, self.candidates)[0]

    def inputs(self, entry: Entry, stage: Stage) -> Iterator[Input]:
        yield from super().inputs(entry, stage)
        if (tokenizer := self.tokenizer_in(entry.params)) != BYTES:
            yield Input(f"{entry.key}.tokenizer", tokenizer, "tokenizer", is_written=bool(self.tokenizer))

    def remarks(self, entry: Entry, stage: Stage) -> list[str]:
        """DVC does not notice a dep that goes away, as the project's last tokenizer may."""
        return [BYTES] * (self.tokenizer is None and self.tokenizer_in(entry.params) == BYTES)

    def problems(self, entry: Entry) -> Iterator[str]:
        if not self.targets and not entry.params.held_out:
            yield f"{entry.key} has no text to score. Set {entry.key}.targets, or add `held_out`."


def usual_tokenizers(params: "Params", sources: Sequence[str]) -> list[str]:
    """The project's tokenizers, from the likeliest to be trained with on these sources. Bytes come last."""
    mixes = [mix for name, mix in params.sources.mixed.items() if name in sources]
    shards = sorted(params.shards.items(), key=lambda pair: (pair[1].source not in sources, pair[0]))
    paths = [
        *(mix.tokenizer for mix in mixes if mix.tokenizer),
        *(settings.tokenizer for _, settings in shards),
        *[OUR_TOKENIZER] * bool(params.tokenizer),
        *(layout.pretrained_path(name).as_posix() for name in sorted(params.pretrained)),
        BYTES,
    ]
    return [path for path in paths if not Path(path).is_relative_to(layout.VOCAB_BUNDLE)]  # it is lossy


# MERGED `probe`: tiny training runs that score an artifact.


def _whole_heads(width: int) -> int:
    if width % 16:
        raise ValueError("each attention head is 16 wide. Set it to a multiple of 16.")
    return width


class ProbeSettings(Kind):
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
    """The one that made the artifact. Its hash is checked; for a file of your own, only the range of the ids
    is."""
    source: Name
    """The source whose first documents are scored."""
    scored_bytes: Annotated[Count, Field(le=10**8)] = 100_000
    """How much text to score. A source with less is an error."""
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
