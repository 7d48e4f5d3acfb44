"""`sources.hub` and `sources.local`: text that comes from outside the project."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from corpusmill.project.kinds.base import SOURCE, SOURCE_OUTS, Entry, Kind, Stage
from corpusmill.project.kinds.chats import feeds_kto
from corpusmill.project.settings.base import HUB_REPO, Amount, Count, Location, Section, Seed, Whole

_OUTS = (*SOURCE_OUTS, "data/cards/inputs/{name}.json")


def _filled(value: str) -> str:
    if not value:
        raise ValueError("it can't be empty. Give it a value, or remove it.")
    return value


def _encoding(value: str) -> str:
    try:
        "a".encode(value)
    except (LookupError, ValueError):
        raise ValueError("that is no known encoding. Use a name such as windows-1252 or shift_jis.") from None
    return value


def _pattern(value: str) -> str:
    if "\\" in value or not value.strip("!/ "):
        raise ValueError('a pattern is a path with forward slashes, such as "**/*.md". Fix or remove it.')
    return value


def _condition(value: Any) -> Any:
    from corpusmill.core.where import checked_condition  # it brings Arrow, which most stages can spare

    return checked_condition(value)


def _dataset(value: str) -> str:
    if not HUB_REPO.fullmatch(value):
        raise ValueError("a dataset is named OWNER/NAME, as on its page. Files go under sources.local.")
    return value


def _delimiter(value: str) -> str:
    if len(value := value.replace("\\t", "\t")) != 1 or value in '"\\\r\n':
        raise ValueError('a delimiter is one character, such as ";" or "\\t". Fix or remove it.')
    return value


Text = Annotated[str, AfterValidator(_filled)]
Names = Annotated[list[Text], Field(min_length=1)]
Where = Annotated[
    dict[Text, Annotated[Any, AfterValidator(_condition)]],
    Field(min_length=1),
    # The first column that fails is the reason, and DVC is blind to the order of keys.
    AfterValidator(lambda where: dict(sorted(where.items()))),
]


class ChatFields(Section):
    user: Text
    assistant: Text
    system: Text | None = None


class Shuffle(Section):
    seed: Seed = 42
    buffer: Count = 30000


class ReadSettings(Kind):
    PRODUCT = SOURCE

    include: Annotated[list[Annotated[str, AfterValidator(_pattern)]], Field(min_length=1)] | None = None
    text_field: Text | None = None
    max_documents: Count | None = None
    shuffle: Shuffle | None = None
    max_bad_rows: Amount = 0
    chat_fields: ChatFields | None = None
    columns: Names | None = None
    where: Where | None = None
    html: Literal["main_text", "careful"] | None = None
    format: Literal["auto", "text", "json", "csv", "html"] = "auto"
    rows_field: Text | None = None
    header: Names | None = None
    delimiter: Annotated[str, AfterValidator(_delimiter)] | None = None
    quoting: Literal["auto", "double", "backslash", "none"] = "auto"
    encoding: Annotated[str, AfterValidator(_encoding)] | None = None
    separator: Text | None = None
    section_chars: Annotated[Whole, Field(ge=16)] | None = None
    secrets: Literal["drop", "keep"] = "drop"

    def remarks(self, entry: Entry, stage: Stage) -> list[str]:
        return ["keep-rejected"] if feeds_kto(entry.params, entry.name) else []


class LocalSource(ReadSettings):
    STAGES = (Stage(name="ingest", reads={"path": "file"}, deps=("data/cards/ignored.txt",), outs=_OUTS),)

    path: Location
    gitignore: bool = True
    split: Text | None = None


class HubSource(ReadSettings):
    STAGES = (Stage(name="fetch", outs=_OUTS),)

    dataset: Annotated[str, AfterValidator(_dataset)]
    config: Text | None = None
    split: Text = "train"
    revision: Text = "main"
    secrets: Literal["drop", "keep"] = "keep"  # a published dataset is read as published
