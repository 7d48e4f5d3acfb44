"""Declare the settings of windows, streams, chat sets and shards."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import Field, JsonValue, field_validator

from corpusmill.core import layout
from corpusmill.settings.base import (
    OUR_TOKENIZER,
    REQUIRED_MARKERS,
    RESERVED_ARGS,
    Amount,
    Count,
    Entry,
    Fraction,
    Input,
    Kind,
    Location,
    Name,
    Output,
    Product,
    Seed,
    Stage,
    Whole,
)
from corpusmill.settings.tokenizers import lacks_end_token, trained_here

if TYPE_CHECKING:
    from corpusmill.settings.params import Params


# MERGED `windows`, `holdout` and `corpus`: rows of a fixed length, in a test split and two disjoint train
# sets.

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


# MERGED `communication` and `quality`: documents joined into one stream of tokens.

Repeats = dict[Name, Annotated[Amount, Field(le=1000)]]


class CommunicationSettings(Kind):
    STAGES = (
        Stage(
            name="communication",
            reads={"sources": "source", "tokenizer": "tokenizer"},
            outs=("data/communication_corpus.pt", "data/origins/communication_corpus.parquet"),
            trains=True,
            ordered="sources",
        ),
    )
    PRODUCT = Product(
        name="communication",
        reader="stream",
        description="Dialogue and prose as one token stream",
        reported="files",
    )

    sources: Repeats
    """How many times each source is repeated. They are joined in this order."""
    tokenizer: Location = OUR_TOKENIZER
    """A [tokenizer](#tokenizers)."""
    min_chars: Amount = 40
    """Drop shorter documents."""
    max_chars: Count | None = None
    """Cut each document to this length."""

    @field_validator("sources")
    @classmethod
    def _uses_one(cls, sources: dict[str, int]) -> dict[str, int]:
        if not any(sources.values()):
            raise ValueError("the stream would be empty. Give one source a count of 1 or more.")
        return sources

    def problems(self, entry: Entry) -> Iterator[str]:
        yield from lacks_end_token(entry, self.tokenizer)


class QualitySettings(Kind):
    STAGES = (
        Stage(
            name="quality",
            reads={"sources": "source", "tokenizer": "tokenizer", "base": "stream"},
            outs=("data/quality_corpus.pt", "data/origins/quality_corpus.parquet"),
            trains=True,
            ordered="sources",
        ),
    )
    PRODUCT = Product(
        name="quality",
        reader="stream",
        description="A token stream with this project's code and docs added",
        reported="files",
    )

    base: Location = layout.COMMUNICATION.as_posix()
    """The stream to add to: that of `communication`, or your own `.pt`."""
    sources: Annotated[Repeats, Field(min_length=1)]
    """How many times each source is repeated. To add nothing, keep one with 0."""
    tokenizer: Location = OUR_TOKENIZER
    """The [tokenizer](#tokenizers) that made the base."""
    shuffle: Literal["documents", "none", "tokens"] = "documents"
    """Shuffle whole documents, nothing, or single tokens. The last destroys the text."""
    seed: Seed = 42
    """Decides the order."""

    def inputs(self, entry: Entry, stage: Stage) -> Iterator[Input]:
        yield from super().inputs(entry, stage)
        if entry.params.communication:  # whether or not it is the base, so that changing that needs no sync
            yield Input("communication", layout.origins_path(layout.COMMUNICATION).as_posix(), "artifact")

    def problems(self, entry: Entry) -> Iterator[str]:
        yield from lacks_end_token(entry, self.tokenizer)
        base = entry.params.communication
        if base and Path(self.base) == layout.COMMUNICATION and Path(self.tokenizer) != Path(base.tokenizer):
            yield (
                f"quality.tokenizer is {self.tokenizer}, but communication.tokenizer made its base. "
                f"Set it to {base.tokenizer}."
            )


# MERGED `sft` and `chat_sets`: chats with their loss masks.

CHAT_SETS = Path("data/chat_sets")


class SFTSettings(Kind):
    STAGES = (
        Stage(
            name="sft",
            reads={"sources": "source", "tokenizer": "tokenizer"},
            outs=("data/sft",),
            trains=True,
            ordered="sources",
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
    STAGES = (replace(SFTSettings.STAGES[0], name="chat_sets", outs=("data/chat_sets/{name}",)),)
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


# MERGED `shards`: token files for existing trainers.

# As corpora/shard_formats says, which is too slow to import for a check of params.yaml.
_UINT16_FORMATS, _UINT16_IDS = ("nanogpt", "llmc"), 1 << 16


class ShardSettings(Kind):
    STAGES = (
        Stage(
            name="shards",
            reads={"source": "source", "tokenizer": "tokenizer"},
            outs=("data/shards/{name}", "data/origins/shards/{name}.parquet"),
            trains=True,
        ),
    )
    PRODUCT = Product(
        name="shards/{name}",
        reader="shards",
        description="Token files for existing trainers, a folder for each entry",
        reported="settings",
    )

    source: Name
    """The text to encode."""
    tokenizer: Location = OUR_TOKENIZER
    """A [tokenizer](#tokenizers)."""
    format: Literal["nanogpt", "llmc", "megatron", "nanochat"] = "nanogpt"
    """The [layout](artifacts.md#shards) of the files."""
    validation_tokens: Amount = 0
    """The budget of the validation part, which takes the source's first documents. With 0, that part is the
    `held_out` text, if there is any."""
    train_tokens: Count | None = None
    """The budget of the train part."""
    shard_tokens: Annotated[Count, Field(lt=2**31)] = 10**8
    """The tokens in each file of `llmc`, and roughly of `nanochat`."""
    prefix: Name | None = None
    """Starts the names of `llmc` files. modded-nanogpt needs `fineweb`."""
    template: Literal["chatml", "tags", "tokenizer"] | None = None
    """Write chats with their roles, in this [chat template](chat-formats.md#templates)."""

    def problems(self, entry: Entry) -> Iterator[str]:
        yield from lacks_end_token(entry, self.tokenizer)
        key, trained = entry.key, trained_here(entry, self.tokenizer)
        if trained and self.format in _UINT16_FORMATS and trained.most_entries > _UINT16_IDS:
            yield (
                f"{key}.format is {self.format}, whose ids end at 65535, but tokenizer.vocab_size "
                f"is {trained.vocab_size}. Use megatron, or a smaller tokenizer."
            )
        if self.template:
            yield from lacks_markers(entry, self.tokenizer, self.template)
        if self.prefix and self.format != "llmc":
            yield f"{key}.prefix is for the file names of llmc, but the format is {self.format}. Remove it."
        if self.format == "nanochat" and self.template:
            yield f"{key}.template needs token ids for its markers, but nanochat reads text. Remove it."
        if self.format == "nanochat" and not (self.validation_tokens or entry.params.held_out):
            yield (
                f"{key}.format is nanochat, which validates on the last file. "
                f"Set {key}.validation_tokens, or add a `held_out` section."
            )
