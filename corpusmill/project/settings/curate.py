"""Settings of `sources.curated`."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator

from corpusmill.project.settings.base import Count, Name, Section


def _as_list(value: Any) -> Any:
    return [] if value is None else [value] if isinstance(value, str) else value


Words = Annotated[Count, Field(le=64)]


class CuratedSource(Section):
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

    def sources_read(self) -> dict[str, str]:
        """Each setting that names another source, and that source."""
        references = {f"decontaminate.{index}": name for index, name in enumerate(self.decontaminate)}
        return {"source": self.source, **references}


def curation_problems(curated: Mapping[str, CuratedSource]) -> Iterator[str]:
    """Links between sources that no build could follow."""
    for name, settings in curated.items():
        key = f"sources.curated.{name}"
        chain = [name]
        while chain[-1] in curated and chain[-1] not in chain[:-1]:
            chain.append(curated[chain[-1]].source)
        if chain[-1] == name:
            yield f"{key}.source leads back to itself ({' -> '.join(chain)}). Name another source."
        for reference in settings.decontaminate:
            if reference in curated:
                yield (
                    f"{key}.decontaminate names {reference!r}, which is curated. "
                    "Name a source under `hub` or `local`, such as the one that it is made from."
                )
            elif reference in chain:
                yield (
                    f"{key}.decontaminate names {reference!r}, which is where its documents come from, "
                    "so each would match itself. Name the source of the test questions."
                )
