"""`windows`, `holdout` and `corpus`: rows of a fixed length, in a test split and two disjoint train sets."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated

from pydantic import Field

from corpusmill.project import layout
from corpusmill.project.kinds.base import Entry, Input, Kind, Output, Product, Stage
from corpusmill.project.kinds.tokenizer import lacks_end_token
from corpusmill.project.settings.base import OUR_TOKENIZER, Count, Fraction, Location, Name, Whole

SPLITS = {"test": layout.TEST_SPLIT, "train": layout.TRAIN_SPLIT}


class WindowSettings(Kind):
    """What `holdout` and `corpus` share. It builds nothing by itself."""

    STAGES = ()

    source: Name
    """The text of both splits and the corpus."""
    tokenizer: Location = OUR_TOKENIZER
    """A [tokenizer](#tokenizers)."""
    seq_len: Annotated[Whole, Field(ge=2, le=2**20)] = 128
    """The tokens in a row, BOS included."""
    max_test_overlap: Fraction | None = 0.5
    """Drop a window that has this share of its 13-grams, or more, in the test split. `null` drops identical
    rows only."""

    def problems(self, entry: Entry) -> Iterator[str]:
        yield from lacks_end_token(entry, self.tokenizer, bos_will_do=True)


class _Windows(Kind):
    def inputs(self, entry: Entry, stage: Stage) -> Iterator[Input]:
        if windows := entry.params.windows:
            yield from windows.named_by("windows", "source", "source")
            yield from windows.named_by("windows", "tokenizer", "tokenizer")
        yield from super().inputs(entry, stage)

    def problems(self, entry: Entry) -> Iterator[str]:
        if not entry.params.windows:
            yield f"{entry.key} has no text to cut its rows from. Add `windows: {{source: NAME}}`."


class HoldoutSettings(_Windows):
    STAGES = (
        Stage(
            name="holdout",
            outs=("data/{name}_tokens.npz", "data/origins/{name}_tokens.parquet"),
            also_uses=("windows",),
            trains=True,
        ),
    )
    PRODUCT = Product(name="{name}", reader="windows", reported="files")

    test_rows: Count = 500
    """The rows of the test split."""
    train_rows: Count = 1000
    """The rows of the train split."""

    def outputs(self, entry: Entry) -> Iterator[Output]:
        for split in SPLITS:
            for output in super().outputs(Entry(entry.section, split, self, entry.params)):
                yield replace(output, entry=entry)


class CorpusSettings(_Windows):
    STAGES = (
        Stage(
            name="corpus",
            reads={"test_split": "split"},
            outs=("data/corpus_300k.npz", "data/origins/corpus_300k.parquet"),
            also_uses=("windows",),
            trains=True,
        ),
    )
    PRODUCT = Product(
        name="corpus",
        reader="windows",
        description="Training windows that are disjoint from the test split",
        reported="files",
    )

    rows: Count | None = None
    """The budget, at least `holdout.train_rows`."""
    test_split: Location = layout.TEST_SPLIT.as_posix()
    """The rows to avoid: the test split, or your own `.npz` of up to 4 GB."""

    def inputs(self, entry: Entry, stage: Stage) -> Iterator[Input]:
        yield from super().inputs(entry, stage)
        if entry.params.holdout:
            yield Input("holdout", layout.TRAIN_SPLIT.as_posix(), "artifact")

    def problems(self, entry: Entry) -> Iterator[str]:
        yield from super().problems(entry)
        holdout = entry.params.holdout
        if holdout and self.rows is not None and self.rows < holdout.train_rows:
            yield (
                f"corpus.rows is {self.rows}, but the corpus holds the train split of {holdout.train_rows}. "
                "Raise it, or lower holdout.train_rows."
            )
