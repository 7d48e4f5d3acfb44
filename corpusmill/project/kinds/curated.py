"""`sources.curated`: a cleaned copy of a source."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from corpusmill.project.kinds.base import SOURCE, SOURCE_OUTS, Entry, Input, Kind, Stage
from corpusmill.project.settings.base import Count, Name


def _as_list(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str) else value


_REFERENCES = "data/cards/references/{name}.json"
Words = Annotated[Count, Field(le=64)]


class CuratedSource(Kind):
    STAGES = (
        Stage(name="curate_references", deps=("data/cards/inputs",), outs=(_REFERENCES,), has_metrics=False),
        Stage(name="curate", reads={"source": "source"}, deps=(_REFERENCES,), outs=SOURCE_OUTS),
    )
    PRODUCT = SOURCE

    source: Name
    dedup: Literal["exact", "near"] | None = None
    # Lower than this, a band of the signature is too short to tell documents apart.
    jaccard: Annotated[float, Field(ge=0.5, le=1)] = 0.8
    shingle_words: Words = 5
    decontaminate: Annotated[list[Name], BeforeValidator(_as_list)] = []
    decontaminate_words: Words = 13
    min_chars: Count | None = None
    max_chars: Count | None = None
    gopher_quality: bool = False
    gopher_repetition: bool = False
    mask_emails: bool = False
    mask_phones: bool = False

    @field_validator("max_chars")
    @classmethod
    def _not_under_minimum(cls, value: int | None, info: ValidationInfo) -> int | None:
        if value is not None and value < (minimum := info.data.get("min_chars") or 0):
            raise ValueError(f"min_chars is {minimum}, so no document would pass. Raise it.")
        return value

    def inputs(self, entry: Entry, stage: Stage) -> Iterator[Input]:
        yield from super().inputs(entry, stage)
        if stage.name == "curate":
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
