"""Declare the settings of `sources.hub`, `.local` and `.remote`: text from outside the project."""

import re
from collections.abc import Iterator
from functools import partial
from itertools import takewhile
from pathlib import Path, PurePath
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field

from corpusmill.core import layout
from corpusmill.core.urls import SECRET_ADVICE, holds_secret
from corpusmill.settings.base import (
    HUB_REPO,
    SOURCE,
    SOURCE_OUTS,
    Amount,
    Kind,
    Location,
    Section,
    Seed,
    Size,
    Stage,
    Whole,
    one_or_several,
)

# The setting that says where a source lies, and the kind of source that has it.
KIND_OF_PLACE = {"path": "local", "url": "remote", "dataset": "hub"}


def pattern_advice(path: str) -> str | None:
    """Say how to write a source whose `path` is a glob, such as `web/*.jsonl`, or else return None."""
    parts = PurePath(path).parts
    plain = list(takewhile(lambda part: not re.search(r"[*?\[]", part), parts))
    if len(plain) == len(parts):
        return None
    folder, pattern = PurePath(*plain).as_posix() if plain else "FOLDER", "/".join(parts[len(plain) :])
    return f'A path takes no pattern. Write `path: {folder}` and `include: ["/{pattern}"]`.'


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
    from corpusmill.core.where import checked_condition  # It imports Arrow, which `check` can spare.

    return checked_condition(value)


def _dataset(value: str) -> str:
    if not HUB_REPO.fullmatch(value):
        raise ValueError("a dataset is named OWNER/NAME, as on its page. Files go under sources.local.")
    return value


def _url(value: str) -> str:
    if holds_secret(value):
        raise ValueError(SECRET_ADVICE)
    if not re.fullmatch(r"(s3|gs|gcs|https?)://([\w.-]+|\[[\da-f:]+\])(:\d{1,5})?(/[^\x00-\x1f]*)?", value):
        raise ValueError(
            "a URL starts with s3://, gs://, https:// or http://, and the name of a bucket or a host. "
            "Files on this machine go under sources.local."
        )
    return value


def _delimiter(value: str) -> str:
    if len(value := value.replace("\\t", "\t")) != 1 or value in '"\\\r\n':
        raise ValueError('a delimiter is one character, such as ";" or "\\t". Fix or remove it.')
    return value


Text = Annotated[str, AfterValidator(_filled)]
Url = Annotated[str, AfterValidator(_url)]
Names = Annotated[list[Text], Field(min_length=1)]
Where = Annotated[
    dict[Text, Annotated[Any, AfterValidator(_condition)]],
    Field(min_length=1),
    # The first column that fails is the reason, and DVC is blind to the order of keys.
    AfterValidator(lambda where: dict(sorted(where.items()))),
]


class ChatFields(Section):
    """The fields of a row that hold the turns of a chat."""

    user: Text
    """The user's turn."""
    assistant: Text
    """The answer."""
    system: Text | None = None
    """The system prompt."""


class Shuffle(Section):
    """A seeded shuffle of a source while it is read."""

    seed: Seed = 42
    """Decides the order."""
    buffer: Size = 30000
    """The documents held in memory."""


class ReadSettings(Kind):
    """How files become documents, wherever they come from."""

    PRODUCT = SOURCE
    REQUIRES_COLUMNS: ClassVar[bool] = True  # whether it is an error that no row has one of `columns`

    include: Annotated[list[Annotated[str, AfterValidator(_pattern)]], Field(min_length=1)] | None = None
    """The files to read, as `.gitignore` patterns from the source's top: `["*.md", "!drafts/"]`. Letter case
    is ignored."""
    text_field: Annotated[Text | Names, BeforeValidator(partial(one_or_several, Text))] | None = None
    """The field with a row's text or messages. `article.body` names a nested one, and a list's texts are
    joined. `null` tries [the usual names](formats.md#rows)."""
    max_documents: Size | None = None
    """Stop at this many documents. Raising it only appends, shuffled or not."""
    shuffle: Shuffle | None = None
    """Reorder the files, and then the documents through a buffer. `{}` takes the defaults."""
    max_bad_rows: Amount = 0
    """How many unparsable rows may be skipped and listed."""
    chat_fields: ChatFields | None = None
    """Read each row as a chat from these fields, where no [known layout](chat-formats.md#layouts) fits."""
    columns: Names | None = None
    """Fields to keep with each document."""
    where: Where | None = None
    """[Conditions](formats.md#columns-and-conditions) that a row must meet, by field."""
    html: Literal["main_text", "careful"] | None = None
    """Take the [main text](formats.md#html) out of HTML. `careful` uses trafilatura. WARC and HTML files
    get `main_text` by default, and rows only with this setting."""
    format: Literal["auto", "text", "json", "csv", "html"] = "auto"
    """`auto` judges a text file by content, and then by name. Other values keep [what `auto`
    skips](formats.md#files-that-can-be-read-in-two-ways)."""
    rows_field: Text | None = None
    """A JSON file's list of rows, such as `result.hits`."""
    header: Names | None = None
    """Column names for a CSV without them."""
    delimiter: Annotated[str, AfterValidator(_delimiter)] | None = None
    """A CSV's delimiter. `null` detects a comma, semicolon, tab or `|`."""
    quoting: Literal["auto", "double", "backslash", "none"] = "auto"
    """How a CSV escapes a quotation mark."""
    encoding: Annotated[str, AfterValidator(_encoding)] | None = None
    """The encoding of files with no byte order mark, such as `windows-1252`. `null` is UTF-8."""
    separator: Text | None = None
    """Cut text files, PDFs, books and pages into documents at this string, which is removed."""
    section_chars: Annotated[Whole, Field(ge=16)] | None = None
    """Cut them into documents of at most this many characters."""
    secrets: Literal["drop", "keep"] = "drop"
    """What becomes of documents with [keys, tokens or passwords](formats.md#keys-and-tokens)."""
    base64: Literal["drop", "keep"] = "drop"
    """What becomes of [base64 data](formats.md#junk) in the text."""

    @property
    def text_fields(self) -> tuple[str, ...]:
        """The distinct fields that `text_field` names, in its order."""
        named = [self.text_field] if isinstance(self.text_field, str) else self.text_field
        return tuple(dict.fromkeys(named or ()))


class FileSource(ReadSettings):
    """Files whose splits are told by their names, or by a card among them."""

    split: Text | None = None
    """Read only [this split's](formats.md#splits) files, or this key of a JSON file. `null` leaves out test
    and validation files that lie beside others, and `all` reads them too."""


class LocalSource(FileSource):
    """A file or a folder of the user's."""

    STAGES = (
        Stage(name="ingest", reads={"path": "file"}, deps=(layout.IGNORED.as_posix(),), outs=SOURCE_OUTS),
    )

    path: Annotated[Location | list[Location], BeforeValidator(partial(one_or_several, Location))]
    """The files or folders to read."""
    gitignore: bool = True
    """Skip what `.gitignore` files list."""

    def each_path(self) -> Iterator[tuple[Path, Self]]:
        """Yield each path, with the settings of a source that reads it alone."""
        for path in [self.path] if isinstance(self.path, str) else self.path:
            yield Path(path), self.model_copy(update={"path": path})


class RemoteSource(FileSource):
    """Files on S3, on Google Cloud Storage or on a web server."""

    STAGES = (Stage(name="download", deps=(layout.listing_path("{name}").as_posix(),), outs=SOURCE_OUTS),)

    url: Annotated[Url | list[Url], BeforeValidator(partial(one_or_several, Url))]
    """Files, folders or patterns such as `s3://bucket/raw/*.jsonl.gz`."""

    @property
    def urls(self) -> list[str]:
        """The URLs, as a list also where there is one."""
        return [self.url] if isinstance(self.url, str) else self.url

    @property
    def place(self) -> str:
        """What outputs call the source's URLs, of which there may be thousands."""
        first, *others = self.urls
        return f"{first} and {len(others)} more" if others else first


class HubSource(ReadSettings):
    """A dataset on the Hugging Face Hub."""

    STAGES = (Stage(name="fetch", outs=SOURCE_OUTS),)

    dataset: Annotated[str, AfterValidator(_dataset)]
    """Its `OWNER/NAME`."""
    config: Text | None = None
    """Required if the dataset has several and no default."""
    split: Text = "train"
    """The split. For a slice, use `max_documents`."""
    revision: Text = "main"
    """A branch, a tag or a commit."""
    ignore_card_options: bool = False
    """Read on despite [options](hub.md#a-cards-reading-options) that can't be followed."""
