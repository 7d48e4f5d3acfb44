"""Declare the settings of windows, streams, chat sets and shards."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, JsonValue, TypeAdapter, field_validator

from corpusmill.core import layout
from corpusmill.settings.base import (
    OUR_TOKENIZER,
    REQUIRED_MARKERS,
    RESERVED_ARGS,
    Amount,
    Count,
    Fraction,
    Kind,
    Location,
    Name,
    Product,
    Seed,
    Size,
    SizeOrZero,
    SourceNames,
    Stage,
    Whole,
)
from corpusmill.settings.tokenizers import TokenizerSettings

CHAT_SETS = Path("data/chat_sets")

# These formats store ids as uint16.
_UINT16_FORMATS, _UINT16_IDS = ("nanogpt", "llmc"), 1 << 16

Repeats = dict[Name, Annotated[Amount, Field(le=1000)]]


class WindowSettings(Kind):
    """What `holdout` and `corpus` share."""

    STAGES = ()

    source: SourceNames
    """The text of both splits and the corpus."""
    tokenizer: Location = OUR_TOKENIZER
    """A [tokenizer](#tokenizers)."""
    seq_len: Annotated[Whole, Field(ge=2, le=2**20)] = 128
    """The tokens in a row, BOS included."""
    max_test_overlap: Fraction | None = 0.5
    """Drop a window that has this share of its 13-grams, or more, in the test split. `null` drops identical
    rows only."""

    def tokenizer_problems(self, trained: TokenizerSettings) -> Iterator[str]:
        """Report that the project's own tokenizer has no token to start a row with."""
        yield from trained.lacks_end_token(self.key, bos_will_do=True)


class HoldoutSettings(Kind):
    """A test split and a small train split of windows."""

    STAGES = (
        Stage(
            name="holdout",
            outs=("data/{name}_tokens.npz", "data/origins/{name}_tokens.parquet"),
            also_uses=("windows",),
            trains=True,
        ),
    )
    PRODUCT = Product(
        name="{name}",
        reader="windows",
        reported="files",
        splits={"test": "Held-out windows of token ids", "train": "The first windows of the corpus"},
    )

    test_rows: Size = 500
    """The rows of the test split."""
    train_rows: Size = 1000
    """The rows of the train split."""

    def watched_key(self, split: str | None) -> str:
        """Return a split's own budget if both are written out, as DVC can't watch a missing key."""
        return (
            f"{self.key}.{split}_rows" if {"test_rows", "train_rows"} <= self.model_fields_set else self.key
        )


class CorpusSettings(Kind):
    """Training windows that avoid the test split."""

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

    rows: Size | None = None
    """The budget, at least `holdout.train_rows`."""
    test_split: Location = layout.TEST_SPLIT.as_posix()
    """The rows to avoid, in an `.npz` of up to 4 GB."""


class _StreamSettings(Kind):
    """What the two streams share."""

    tokenizer: Location = OUR_TOKENIZER
    """A [tokenizer](#tokenizers). That of `quality` must have made its base."""
    template: Literal["plain"] | None = "plain"
    """`plain` starts each turn of a chat with its role, as in `User: Hi`. `null` leaves the roles out."""

    def tokenizer_problems(self, trained: TokenizerSettings) -> Iterator[str]:
        """Report that the project's own tokenizer has no token to end a document with."""
        yield from trained.lacks_end_token(self.key)


class CommunicationSettings(_StreamSettings):
    """Documents joined into one stream of tokens."""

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
    min_chars: SizeOrZero = 0
    """Drop shorter documents."""
    max_chars: Size | None = None
    """Cut each document to this length."""

    @field_validator("sources")
    @classmethod
    def _uses_one(cls, sources: dict[str, int]) -> dict[str, int]:
        if not any(sources.values()):
            raise ValueError("the stream would be empty. Give one source a count of 1 or more.")
        return sources


class QualitySettings(_StreamSettings):
    """A stream with more sources added."""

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
    """The `.pt` stream to add to."""
    sources: Annotated[Repeats, Field(min_length=1)]
    """How many times each source is repeated. To add nothing, keep one with 0."""
    shuffle: Literal["documents", "none", "tokens"] = "documents"
    """What to shuffle. `tokens` destroys the text."""
    seed: Seed = 42
    """Decides the order."""


WrittenAs = Literal["template", "as_text"]


class SFTSettings(Kind):
    """Chats with their loss masks."""

    STAGES = (
        Stage(
            name="sft",
            reads={"sources": "source", "tokenizer": "tokenizer", "validation": "source"},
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
    examples: Count | None = None
    """The exact size of the train split, in pairs for `dpo`. They are [drawn](chat.md#splits-and-weights)
    after every drop, and none repeats."""
    tokenizer: Location = OUR_TOKENIZER
    """A [tokenizer](#tokenizers) that has the template's markers."""
    template: Literal["auto", "chatml", "tags", "tokenizer"] = "auto"
    """The [chat template](chat-formats.md#templates). `tokenizer` is the tokenizer's own. `auto` takes that
    if there is one, and else the built-in one that the tokenizer has markers for."""
    block_size: Annotated[Whole, Field(ge=1, le=2**24)] = 1024
    """An example has up to `block_size + 1` tokens."""
    too_long: Literal["truncate", "drop", "drop_turns"] = "drop_turns"
    """`drop_turns` ends a longer chat at the last whole answer that fits. `drop` leaves it out, as a set of
    preferences always does. `truncate` cuts it, and so loses the end marker."""
    loss: Literal["assistant", "last_turn", "all"] = "assistant"
    """The targets: every answer, only the last, or every token but the first."""
    template_args: dict[str, JsonValue] = {}
    """Variables for the tokenizer's template, such as `{enable_thinking: false}`. A row's
    `chat_template_kwargs` override them."""
    calls: WrittenAs = "template"
    """`as_text` keeps tools and calls [as text](chat-formats.md#templates-without-tools-or-reasoning)
    where the template has no form for them."""
    reasoning: WrittenAs = "template"
    """`as_text` does the same for reasoning, between `<think>` tags."""
    default_system: Annotated[str, Field(min_length=1)] | None = None
    """The system prompt of each chat that has none."""
    split_by: Literal["chat", "prompt"] = "prompt"
    """Chats share a split if they are equal up to the first answer, or with `chat` throughout."""
    validation_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.02
    """The share of each source's prompts for validation."""
    validation: Name | None = None
    """Your own validation chats, in place of `validation_fraction`."""
    seed: Seed = 42
    """Decides the samples and the order."""

    @field_validator("sources")
    @classmethod
    def _trains_on_one(cls, sources: dict[str, float]) -> dict[str, float]:
        if not any(sources.values()):
            raise ValueError("the train split would be empty. Give one source a weight above 0.")
        return sources

    def problems(self) -> Iterator[str]:
        """Yield what keeps the template from being written."""
        key = self.key
        if self.template_args and self.template in REQUIRED_MARKERS:
            yield (
                f"{key}.template_args is set, but the template {self.template} takes no arguments. "
                f"Set {key}.template to tokenizer, or remove them."
            )
        for name in sorted(RESERVED_ARGS.intersection(self.template_args)):
            yield f"{key}.template_args.{name} is no argument that a template can be given. Remove it."
        yield from _bundle_lacks_markers(key, self.tokenizer)

    def tokenizer_problems(self, trained: TokenizerSettings) -> Iterator[str]:
        """Report the markers of the template that the project's own tokenizer lacks."""
        yield from trained.lacks_markers(self.key, self.template)


class ChatSetSettings(SFTSettings):
    """A named set of chats or of preferences."""

    STAGES = (replace(SFTSettings.STAGES[0], name="chat_sets", outs=("data/chat_sets/{name}",)),)
    PRODUCT = Product(
        name="chat_sets/{name}",
        reader="sft",
        description="Chats and preferences, a folder for each set",
        reported="files",
    )

    kind: Literal["sft", "dpo", "kto"] = "sft"
    """`dpo` keeps a chosen and a rejected answer, and `kto` each answer with its label."""

    def problems(self) -> Iterator[str]:
        """Also yield the settings that make no sense for preferences."""
        yield from super().problems()
        if self.kind != "sft" and self.loss == "all":
            yield f"{self.key}.loss is all, but a {self.kind} set judges only an answer. Remove the setting."
        if self.kind != "sft" and self.too_long == "drop_turns" and "too_long" in self.model_fields_set:
            yield f"{self.key}.too_long is drop_turns, which cuts off the judged answer. Set it to drop."


class ShardSettings(Kind):
    """Token files in one trainer's layout."""

    STAGES = (
        Stage(
            name="shards",
            reads={"source": "source", "tokenizer": "tokenizer", "validation": "source"},
            outs=("data/shards/{name}", "data/origins/shards/{name}.parquet"),
            persists=True,  # A trainer may be reading them.
            trains=True,
        ),
    )
    PRODUCT = Product(
        name="shards/{name}",
        reader="shards",
        description="Token files for existing trainers, a folder for each entry",
        reported="settings",
    )

    source: SourceNames
    """The text to encode."""
    tokenizer: Location = OUR_TOKENIZER
    """A [tokenizer](#tokenizers)."""
    format: Literal["nanogpt", "llmc", "megatron", "nanochat"] = "nanogpt"
    """The [layout](artifacts.md#shards) of the files."""
    validation_tokens: SizeOrZero = 0
    """The budget to [set aside](mixing.md#how-scored-text-is-chosen) for validation. 0 takes the source's
    `held_out` text, if any."""
    validation: Name | None = None
    """Your own validation text, up to `validation_tokens` unless that is 0."""
    train_tokens: Size | None = None
    """The budget of the train part."""
    # llm.c can't seek past 2^30 tokens, and a last file may take 2^19 more than the others.
    shard_tokens: Annotated[Size, Field(le=2**30 - 2**19)] = 10**8
    """The tokens in each file of `llmc`, and roughly of `nanochat`."""
    document_tokens: Annotated[Count, Field(ge=16)] | Literal["auto"] | None = "auto"
    """[Cut](artifacts.md#long-documents) longer documents of the train part into sections. `auto` is 1,024
    for `nanochat`, 896 for modded-nanogpt, and else `null`."""
    prefix: Name | None = None
    """Starts the names of `llmc` files. modded-nanogpt needs `fineweb`."""
    template: Literal["auto", "chatml", "tags", "tokenizer", "plain"] | None = "auto"
    """How chats [keep their roles](artifacts.md#chats-among-other-documents). `auto` takes the tokenizer's
    template or markers, and else `plain`, which writes `User: Hi`. `null` leaves the roles out."""

    @property
    def chat_template(self) -> str | None:
        """The `template` that applies. nanochat reads text, which can hold no markers."""
        return "plain" if self.format == "nanochat" and self.template == "auto" else self.template

    @field_validator("document_tokens", mode="before")
    @classmethod
    def _is_a_count(cls, value: object) -> object:
        count: TypeAdapter[int] = TypeAdapter(Annotated[Count, Field(ge=16)])  # A union gives two messages.
        return value if value in ("auto", None) else count.validate_python(value, strict=True)

    @property
    def is_for_modded_nanogpt(self) -> bool:
        """Whether the files have the names that modded-nanogpt looks for."""
        return (self.prefix or "").removesuffix("_") == "fineweb"

    @property
    def most_document_tokens(self) -> int | None:
        """The `document_tokens` that applies. The other trainers read across documents, and crop none."""
        if self.document_tokens != "auto":
            return self.document_tokens
        return 1024 if self.format == "nanochat" else 896 if self.is_for_modded_nanogpt else None

    @property
    def _needs_markers(self) -> bool:
        return self.template not in (None, "auto", "plain")

    def problems(self) -> Iterator[str]:
        """Yield the settings that the format has no use for."""
        key = self.key
        if self._needs_markers:
            yield from _bundle_lacks_markers(key, self.tokenizer)
        if self.prefix and self.format != "llmc":
            yield f"{key}.prefix is for the file names of llmc, but the format is {self.format}. Remove it."
        if self.format == "nanochat" and self._needs_markers:
            yield f"{key}.template needs token ids for its markers, but nanochat reads text. Remove it."

    def tokenizer_problems(self, trained: TokenizerSettings) -> Iterator[str]:
        """Yield what keeps the project's own tokenizer from writing these shards."""
        yield from trained.lacks_end_token(self.key)
        if self.format in _UINT16_FORMATS and trained.most_entries > _UINT16_IDS:
            yield (
                f"{self.key}.format is {self.format}, whose ids end at 65535, but tokenizer.vocab_size "
                f"is {trained.vocab_size}. Use megatron, or a smaller tokenizer."
            )
        if self._needs_markers:
            yield from trained.lacks_markers(self.key, str(self.template))


# Each of these names a `tokenizer`, and knows what it needs of one that the project trains.
TokenArtifact = WindowSettings | _StreamSettings | SFTSettings | ShardSettings


def _bundle_lacks_markers(key: str, tokenizer: str) -> Iterator[str]:
    if Path(tokenizer).is_relative_to(layout.VOCAB_BUNDLE):
        yield (
            f"{key}.tokenizer is the vocab bundle, which has no markers for turns. Set it to data/tokenizer."
        )
