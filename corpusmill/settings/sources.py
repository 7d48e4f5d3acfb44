"""Declare the settings of curated and custom sources, and of `held_out`."""

import zlib
from collections.abc import Iterator
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
)

from corpusmill.core import layout
from corpusmill.core.urls import blocked_domain
from corpusmill.settings.base import (
    SOURCE,
    SOURCE_OUTS,
    Count,
    Input,
    Kind,
    Location,
    Name,
    Product,
    Size,
    SourceNames,
    Stage,
)
from corpusmill.settings.inputs import Where
from corpusmill.settings.thresholds import C4, FineWebQuality, GopherQuality, GopherRepetition


def _as_list(value: Any) -> Any:
    if value is None:
        return []
    return [value] if isinstance(value, str) else value


def _in_order_of_repair(kinds: list[str]) -> list[str]:
    return [kind for kind in get_args(Damage) if kind in kinds]


def _python_file(path: str) -> str:
    if not path.endswith(".py"):
        raise ValueError("a script is a Python file that defines `process`. Name one that ends in .py.")
    return path


def _held_out_count(value: Any, check: ValidatorFunctionWrapHandler) -> Any:
    """Give one message for a bad count, where pydantic would give one for each type of the union."""
    try:
        return check(value)
    except ValidationError:
        raise ValueError("it is a number of documents from 1, `auto`, or null for all of them.") from None


Damage = Literal["markup", "mojibake", "control_characters", "replacement_characters"]  # in order of repair
KeepOrDrop = Literal["keep", "drop"]
Words = Annotated[Count, Field(le=64)]
# `check` tests the codes themselves, since that needs the optional language detector.
Languages = Annotated[list[str], BeforeValidator(_as_list), Field(min_length=1)]
HeldOutCount = Annotated[Size | Literal["auto"] | None, WrapValidator(_held_out_count)]


class CuratedSource(Kind):
    """A cleaned copy of a source."""

    STAGES = (Stage(name="curate", reads={"source": "source", "decontaminate": "source"}, outs=SOURCE_OUTS),)
    PRODUCT = SOURCE

    source: SourceNames
    """The source to clean."""
    dedup: Literal["exact", "near"] | None = None
    """Drop identical texts, or also [near copies](curate.md#duplicates)."""
    dedup_by: Literal["text", "prompt"] = "text"
    """`prompt` compares chats up to their first answer. Without `dedup`, it drops identical prompts."""
    # Lower than this, a band of the signature is too short to tell documents apart.
    jaccard: Annotated[float, Field(ge=0.5, le=1)] = 0.8
    """The similarity from which a document is a near copy."""
    shingle_words: Words = 5
    """The length of the word n-grams that `near` compares."""
    decontaminate: Annotated[list[Name], BeforeValidator(_as_list)] = []
    """Sources, such as benchmarks, whose [text must stay out](curate.md#decontamination)."""
    decontaminate_words: Words = 13
    """Drop a document that shares this many consecutive words with those."""
    min_chars: Size | None = None
    """Drop shorter documents."""
    max_chars: Size | None = None
    """Drop longer documents."""
    refusals: KeepOrDrop = "keep"
    """`drop` drops a chat with [an answer](curate.md#answers) that only declines."""
    other_assistants: KeepOrDrop = "keep"
    """Likewise for an answer that names another assistant, or its maker, as its author."""
    looping_answers: KeepOrDrop = "keep"
    """Likewise for an answer that says the same words over and over."""
    unfinished_answers: KeepOrDrop = "keep"
    """Likewise for an answer that stops in mid-sentence."""
    min_answer_chars: Size | None = None
    """Drop a chat that has a shorter answer."""
    repair: Annotated[list[Damage], BeforeValidator(_as_list), AfterValidator(_in_order_of_repair)] = []
    """The [damage to repair](curate.md#damaged-text)."""
    mask_emails: bool = False
    """[Replace](curate.md#masking) e-mail addresses with `[EMAIL]`."""
    mask_phones: bool = False
    """Replace phone numbers with `[PHONE]`."""
    where: Where | None = None
    """[Conditions](formats.md#columns-and-conditions) that a document's columns must meet."""
    block_urls: list[str] | Location | None = None
    """[Domains to drop](curate.md#blocked-domains), or a file of them."""
    language: Languages | None = None
    """The [languages](curate.md#language) to keep, by ISO 639 code: `[en, de]`."""
    dedup_lines: bool | int = False
    """Remove [lines that recur](curate.md#recurring-lines) in this many documents, from 2. `true` is 10."""
    keep_code: bool | Literal["all"] = False
    """Let the rules [judge and change only prose](curate.md#code-and-formulas), and keep paragraphs. `all`
    also spares the documents that are source code."""
    gopher_quality: Annotated[
        bool | Literal["fineweb"] | GopherQuality, BeforeValidator(GopherQuality.checked)
    ] = False
    """Apply [Gopher's quality rules](curate.md#gopher-rules). A mapping changes
    [thresholds](curate.md#thresholds)."""
    gopher_repetition: Annotated[bool | GopherRepetition, BeforeValidator(GopherRepetition.checked)] = False
    """Apply Gopher's repetition rules."""
    c4: Annotated[bool | Literal["fineweb"] | C4, BeforeValidator(C4.checked)] = False
    """Apply [C4's rules](curate.md#c4-rules)."""
    fineweb_quality: Annotated[bool | FineWebQuality, BeforeValidator(FineWebQuality.checked)] = False
    """Apply [FineWeb's own rules](curate.md#fineweb-rules)."""

    # These three check first, since pydantic would give a message for each type of a union.
    @field_validator("block_urls", mode="before")
    @classmethod
    def _domains_or_file(cls, value: Any) -> Any:
        if isinstance(value, list) and all(isinstance(each, str) for each in value):
            for entry in value:
                blocked_domain(entry)
        elif value is not None and not isinstance(value, str):
            raise ValueError("that is neither a list of domains nor the path of a file. Give it one of them.")
        return value

    @field_validator("dedup_lines", mode="before")
    @classmethod
    def _switch_or_count(cls, value: Any) -> Any:
        if not isinstance(value, bool) and not (
            isinstance(value, int | float) and value >= 2 and value % 1 == 0
        ):
            raise ValueError("it is true, false, or the number of documents that a line must be in, from 2.")
        return value if isinstance(value, bool) else int(value)

    @field_validator("keep_code", mode="before")
    @classmethod
    def _switch_or_all(cls, value: Any) -> Any:
        if not isinstance(value, bool) and value != "all":
            raise ValueError("it is true, false, or `all`, which also spares whole documents of code.")
        return value

    @field_validator("max_chars")
    @classmethod
    def _not_under_minimum(cls, value: int | None, info: ValidationInfo) -> int | None:
        if value is not None and value < (minimum := info.data.get("min_chars") or 0):
            raise ValueError(f"min_chars is {minimum}, so no document would pass. Raise it.")
        return value

    def inputs(self, stage: Stage) -> Iterator[Input]:
        """Yield the sources, and the file of blocked domains if there is one."""
        yield from super().inputs(stage)
        if isinstance(self.block_urls, str):
            yield from self.named_by("block_urls", "file")


class CustomSource(Kind):
    """A source that the user's own script makes from another."""

    STAGES = (
        Stage(name="custom", reads={"source": "source", "script": "file", "deps": "file"}, outs=SOURCE_OUTS),
    )
    PRODUCT = SOURCE

    source: SourceNames
    """The script's input."""
    script: Annotated[Location, AfterValidator(_python_file)]
    """A Python file that defines `process`. Editing it reruns the step."""
    options: dict[str, Any] = {}
    """Keyword arguments for `process`. Changing the keys of a mapping among them needs a sync. Write a date
    in quotes."""
    deps: list[Location] = []
    """Other files or folders that the script reads or imports."""

    def remarks(self) -> list[str]:
        """Return a hash of the order of the keys within the options, which a script sees and DVC does not."""
        orders = list(_key_orders([self.options[name] for name in sorted(self.options)]))
        return [f"order-{zlib.crc32(repr(orders).encode()):08x}"] if orders else []


class HeldOutSettings(Kind):
    """The stage of `held_out`. That section is a plain mapping, so this kind has no settings of its own."""

    STAGES = (
        Stage(name="held_out", deps=(layout.HELD_OUT_RECORD.as_posix(),), outs=(layout.HELD_OUT.as_posix(),)),
    )
    PRODUCT = Product(name="held_out", reader="held_out", reported="files")


def _key_orders(value: Any) -> Iterator[list[Any]]:
    """Yield the keys of each mapping within a value that has several."""
    if isinstance(value, dict):
        if len(value) > 1:
            yield list(value)
        value = list(value.values())
    if isinstance(value, list):
        for inner in value:
            yield from _key_orders(inner)
