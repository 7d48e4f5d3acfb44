"""`compare`: which of several sources trains the better model."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import AfterValidator, Field

from corpusmill.project import layout
from corpusmill.project.kinds.base import Entry, Input, Kind, Product, Stage
from corpusmill.project.settings.base import OUR_TOKENIZER, Count, Location, Name

if TYPE_CHECKING:
    from corpusmill.project.table import Params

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
