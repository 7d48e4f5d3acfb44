"""`sources.curated`: a cleaned copy of a source."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo, field_validator

from corpusmill.project.kinds.base import SOURCE, SOURCE_OUTS, Entry, Input, Kind, Stage
from corpusmill.project.kinds.inputs import Where
from corpusmill.project.settings.base import Count, Location, Name


def _as_list(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str) else value


def _language(code: str) -> str:
    from corpusmill.curate.language import known_languages

    if code not in (known := known_languages()):
        raise ValueError(
            f"a language is named by its ISO 639 code, such as en. Choose from: {', '.join(known)}."
        )
    return code


_REFERENCES = "data/cards/references/{name}.json"
Words = Annotated[Count, Field(le=64)]
Languages = Annotated[
    list[Annotated[str, AfterValidator(_language)]], BeforeValidator(_as_list), Field(min_length=1)
]


class CuratedSource(Kind):
    STAGES = (
        Stage(name="curate_references", deps=("data/cards/inputs",), outs=(_REFERENCES,), has_metrics=False),
        Stage(name="curate", reads={"source": "source"}, deps=(_REFERENCES,), outs=SOURCE_OUTS),
    )
    PRODUCT = SOURCE

    source: Name
    """The source to clean."""
    dedup: Literal["exact", "near"] | None = None
    """`exact` drops identical texts. `near` drops those and [near copies](curate.md#duplicates)."""
    dedup_by: Literal["text", "prompt"] = "text"
    """`prompt` compares chats up to their first answer. Without `dedup`, it drops identical prompts."""
    # Lower than this, a band of the signature is too short to tell documents apart.
    jaccard: Annotated[float, Field(ge=0.5, le=1)] = 0.8
    """The similarity from which a document is a near copy."""
    shingle_words: Words = 5
    """The length of the word n-grams that `near` compares."""
    decontaminate: Annotated[list[Name], BeforeValidator(_as_list)] = []
    """Sources, such as benchmarks, whose [text must stay out](curate.md#decontamination). One name needs no
    list."""
    decontaminate_words: Words = 13
    """A document is dropped if it shares this many words in a row with one of those."""
    min_chars: Count | None = None
    """Drop shorter documents."""
    max_chars: Count | None = None
    """Drop longer documents. Nothing is cut."""
    gopher_quality: bool | Literal["fineweb"] = False
    """Apply [Gopher's quality rules](curate.md#gopher-rules). `fineweb` counts words as FineWeb did."""
    gopher_repetition: bool = False
    """Apply Gopher's repetition rules."""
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
    c4: bool | Literal["fineweb"] = False
    """Apply [C4's rules](curate.md#c4-rules). `fineweb` keeps lines that end without punctuation."""
    fineweb_quality: bool = False
    """Apply [FineWeb's own rules](curate.md#fineweb-rules)."""

    # These three check first, since pydantic would give a message for each type of a union.
    @field_validator("block_urls", mode="before")
    @classmethod
    def _domains_or_file(cls, value: Any) -> Any:
        if isinstance(value, list) and all(isinstance(each, str) for each in value):
            from corpusmill.curate.urls import blocked_domain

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

    @field_validator("c4", "gopher_quality", mode="before")
    @classmethod
    def _switch_or_variant(cls, value: Any) -> Any:
        if not isinstance(value, bool) and value != "fineweb":
            raise ValueError("it is true, false, or `fineweb`, for the rule as FineWeb applied it.")
        return value

    @field_validator("max_chars")
    @classmethod
    def _not_under_minimum(cls, value: int | None, info: ValidationInfo) -> int | None:
        if value is not None and value < (minimum := info.data.get("min_chars") or 0):
            raise ValueError(f"min_chars is {minimum}, so no document would pass. Raise it.")
        return value

    def inputs(self, entry: Entry, stage: Stage) -> Iterator[Input]:
        yield from super().inputs(entry, stage)
        if stage.name == "curate":
            if isinstance(self.block_urls, str):
                yield from self.named_by(entry.key, "block_urls", "file")
            # References from outside come through `curate_references`, so that a new one needs no sync.
            outside = {*entry.params.sources.hub, *entry.params.sources.local}
            references = self.named_by(entry.key, "decontaminate", "source")
            yield from (each for each in references if each.value not in outside)

    def problems(self, entry: Entry) -> Iterator[str]:
        for reference in set(self.decontaminate) & entry.params.made_from(self.source):
            yield (
                f"{entry.key}.decontaminate names {reference!r}, which is where its documents come from, "
                "so each would match itself. Name the source of the test questions."
            )
