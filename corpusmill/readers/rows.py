"""Define the rows that a format's reader yields.

The loop in `gathering.py` takes each of these types. A `line` counts from 1. In a table or a crawl, the
number of the row or the record stands for it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from corpusmill.core.documents import WHOLE_FILE
from corpusmill.readers.files import SourceFile


@dataclass(slots=True)
class Parsed:
    """A row of JSON, CSV or a table, whose text or chat has yet to be found."""

    line: int
    value: object
    null_filled: bool = False  # In a table, each nested object has the keys of all the others, as nulls.


@dataclass(slots=True)
class Prose:
    """The text of a whole file, or of one section."""

    line: int
    text: str


@dataclass(slots=True)
class TextBlock:
    """Many plain rows at once, which a reader's fast path has left in Arrow."""

    texts: pa.Array
    lines: np.ndarray
    blank: int  # The number of blank rows that were left out between them.
    fields: list[dict[str, Any]]  # Each text's other fields, if columns are wanted.
    splits: list[object]  # The distinct values of the column `split`.


@dataclass(frozen=True)
class Html:
    """A page whose main text has yet to be extracted."""

    body: bytes | str
    is_response: bool = False  # Whether the body is an HTTP response, with its headers.
    media_type: str = ""  # For a response, the type that the crawler identified, if it did.


@dataclass(slots=True)
class WebPage:
    """A page of a crawl or an HTML file. A WET file holds the page's text in place of its HTML."""

    line: int
    content: Html | str
    fields: dict[str, Any]


@dataclass(slots=True)
class BadRow:
    """A row that can't be parsed, and so counts against `max_bad_rows`."""

    line: int
    problem: str


@dataclass(slots=True)
class Dropped:
    """A row that counts as read, and gives no document."""

    reason: str
    line: int = WHOLE_FILE


@dataclass(slots=True)
class Note:
    """Something that is counted though it is no row, such as a title above a CSV's header."""

    reason: str
    line: int = WHOLE_FILE
    detail: str = ""


@dataclass(slots=True)
class BlockEnd:
    """The end of a block of a table's rows, where a budget may stop before more is downloaded."""

    fields: tuple[str, ...]  # All of the table's fields, of which only some were read.


class FileEnd:
    """The end of a file's rows, where a budget may stop before the next file is opened."""


class GroupEnd:
    """The end of a group of files. It ends a batch, so batches are the same wherever the group is read."""


@dataclass(slots=True)
class JsonLines:
    """Whole lines of JSON, each with its newline. They are left unparsed, so that any core can take them."""

    line: int
    content: bytes


Row = Parsed | Prose | TextBlock | WebPage | BadRow | Dropped | Note | BlockEnd | FileEnd | GroupEnd
Rows = Iterator[Row | JsonLines]
FileRow = tuple[SourceFile, Row | JsonLines]
