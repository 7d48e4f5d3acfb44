"""What readers yield, and how it is gathered into tables of documents. A batch may span many small files."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from corpusmill.chat.chat import UnusableChat
from corpusmill.core.arrays import as_text_array, offsets_of, to_arrow
from corpusmill.core.documents import (
    TURNS,
    WHOLE_FILE,
    Tally,
    Turn,
    documents,
    join_documents,
    with_chat,
    with_column,
)
from corpusmill.readers.fields import document_of, picked_columns
from corpusmill.readers.files import MAX_DOCUMENT_BYTES, ReadOptions, Unreadable, too_large
from corpusmill.readers.html import Page

TOO_DEEP = "nested deeper than the limit of about 1,000 levels. Flatten or remove it."
UNLISTED = ("not_a_page", "http_error", "no_main_text", "skipped_record")  # a crawl has too many to name

# Each with its line: a parsed row, a bare text, the `Unreadable` that parsing gave, or a class from below.
Rows = Iterator[tuple[int, object]]

_SURROGATE = re.compile("[\ud800-\udfff]")


class Event(NamedTuple):
    """Something that gives no document: a "drop" is a row, a "note" is only counted, a "doubt" only warns."""

    kind: str
    reason: str
    detail: str = ""


class Texts(NamedTuple):
    """Many plain rows at once, from a reader's fast path."""

    texts: pa.Array
    lines: np.ndarray
    blank: int  # the rows left out between them
    fields: list[dict[str, Any]]  # each text's row, if columns are wanted


class JsonLines(NamedTuple):
    """Whole lines of JSON, each with its newline. They are left unparsed, so that any core can take them."""

    content: bytes


class FileEnd:
    """The end of a file's rows."""


class BlockEnd(NamedTuple):
    """The end of some rows of a table, where a budget may end before more is downloaded."""

    fields: tuple[str, ...]  # all of the table's, of which only some were read


class Record(NamedTuple):
    """A page of a crawl, or its text."""

    content: Page | str
    fields: dict[str, Any]


class NullFilled(dict[str, Any]):
    """A row of a table, in which each nested object has the keys of all the others, as nulls."""


@dataclass
class Batch:
    """Its counts join the source's only if the source gets as far as this."""

    tables: list[pa.Table] = field(default_factory=list)
    pages: dict[int, Page] = field(default_factory=dict)  # by row: the HTML from which its text will come
    page_rows: set[int] = field(default_factory=set)  # those, and the pages that came as text
    fields: set[str] = field(default_factory=set)  # those that its rows had, if columns are wanted
    own_columns: set[str] = field(default_factory=set)  # kept without a setting
    tally: Tally = field(default_factory=Tally)
    doubts: Tally = field(default_factory=Tally)
    fault: str | None = None  # what ended the reading after these rows


def place(name: str, line: int | None) -> str:
    return name if line in (None, WHOLE_FILE) else f"{name}, line {line}"


class BatchBuilder:
    def __init__(self, options: ReadOptions) -> None:
        self.options, self.bad_rows = options, 0
        self.wanted = list(dict.fromkeys([*(options.columns or ()), *(options.where or ())]))
        self.batch, self.size, self.documents = Batch(), 0, 0
        # The documents that are not yet in a table: text, file, line, turns, chat and columns.
        self.held: list[tuple[str, str, int, list[Turn] | None, str | None, dict[str, Any]]] = []

    def add(self, name: str, line: int, row: object) -> None:
        """Take one of a reader's `Rows`. A fault that ends the reading is raised."""
        if isinstance(row, Event):
            tally = self.batch.doubts if row.kind == "doubt" else self.batch.tally
            (tally.drop if row.kind == "drop" else tally.note)(row.reason)
            tally.read += row.kind == "drop"
            if row.reason not in UNLISTED:
                tally.name(row.reason, place(name, line) + (row.detail and f" ({row.detail})"))
        elif isinstance(row, Texts):
            self._add_texts(name, row)
        elif isinstance(row, BlockEnd):
            self.batch.fields.update(row.fields)
        else:
            self._add_row(name, line, row)
            self.batch.tally.read += 1
            self.size += 64

    def _add_texts(self, name: str, rows: Texts) -> None:
        self._close_table()
        table = documents(rows.texts, name, rows.lines)
        self.batch.tables.append(_with_columns(table, [self._columns(row) for row in rows.fields]))
        self.batch.tally.read += len(table) + rows.blank
        self.batch.tally.drop("blank", rows.blank)
        self.documents += len(table)
        self.size += rows.texts.nbytes + 64 * (len(table) + rows.blank)

    def _add_row(self, name: str, line: int, row: object) -> None:
        content, turns, chat, tally = None, None, None, self.batch.tally
        try:
            if isinstance(row, Record):
                content, columns = row.content, self._columns(row.fields, "url")
            else:
                columns = self._columns(row)
                content, turns, chat = document_of(
                    row, self.options, tally, null_filled=type(row) is NullFilled
                )
        except UnusableChat as error:
            return tally.drop(error.reason)
        except (Unreadable, RecursionError) as error:
            return self._add_bad_row(name, line, str(error) if isinstance(error, Unreadable) else TOO_DEEP)
        if not content or (isinstance(content, str) and content.isspace()):
            return tally.drop("blank")
        if self.options.html and isinstance(row, dict) and isinstance(content, str) and not turns:
            content = Page(self._without_surrogates(content, None))
        if isinstance(content, Page) or isinstance(row, Record):
            self.batch.page_rows.add(self.documents)
        if isinstance(content, Page):
            self.batch.pages[self.documents] = content
            self.size += len(content.body)
            content = ""
        elif (
            len(content) > MAX_DOCUMENT_BYTES // 4
            and len(content.encode(errors="replace")) > MAX_DOCUMENT_BYTES
        ):
            raise too_large(line)
        self.held.append((content, name, line, turns, chat, columns))
        self.documents += 1
        self.size += len(content)
        return None

    def _add_bad_row(self, name: str, line: int, problem: str) -> None:
        key, allowed = f"{self.options.setting}.max_bad_rows", self.options.max_bad_rows
        if self.bad_rows == allowed:
            too_many = f"That is more bad rows than the {allowed} that {key} allows."
            raise Unreadable(f"{problem} {too_many if allowed else f'To skip such rows, set {key}.'}", line)
        self.bad_rows += 1
        self.batch.tally.drop("bad_row")
        self.batch.tally.name("bad_row", f"{place(name, line)}: {problem.partition('. ')[0]}")

    def _columns(self, row: object, *always: str) -> dict[str, Any]:
        if not (self.wanted or always) or not isinstance(row, dict):
            return {}
        columns = picked_columns(row, [*always, *self.wanted])
        self.batch.fields.update(row, columns)
        self.batch.own_columns.update(always)
        return columns

    def finish(self, fault: str | None = None) -> Batch:
        self._close_table()
        batch, self.batch, self.size, self.documents = self.batch, Batch(), 0, 0
        batch.tables, batch.fault = [join_documents(batch.tables)] if batch.tables else [], fault
        return batch

    def _close_table(self) -> None:
        if not self.held:
            return
        texts, names, lines, chats, extras, columns = map(list, zip(*self.held, strict=True))
        try:
            table = documents(texts, "", lines, _turns_column(chats))
        except UnicodeEncodeError:
            texts = list(map(self._without_surrogates, texts, chats))
            table = documents(texts, "", lines, _turns_column(chats))
        table = table.set_column(1, "file", as_text_array(names))
        self.batch.tables.append(_with_columns(with_chat(table, extras), columns))
        self.held = []

    def _without_surrogates(self, text: str, turns: list[Turn] | None) -> str:
        """JSON can spell half of a surrogate pair, which UTF-8 can't hold. The turns are mended in place."""
        text, replaced = _SURROGATE.subn("\ufffd", text)
        for turn in turns or ():
            turn["content"], in_turn = _SURROGATE.subn("\ufffd", turn["content"])
            replaced += in_turn
        self.batch.tally.note("rows_with_lone_surrogates", replaced > 0)
        return text


def _with_columns(table: pa.Table, rows: list[dict[str, Any]]) -> pa.Table:
    for name in {name for row in rows for name in row}:
        table = with_column(table, name, [row.get(name) for row in rows])
    return table


def _turns_column(chats: list[list[Turn] | None]) -> "pa.Array | None":
    """Built from its parts, since `pa.array` would import pandas."""
    if not (flat := [turn for turns in chats if turns for turn in turns]):
        return None
    parts = [
        as_text_array([turn["role"] for turn in flat]).cast(pa.string()),
        as_text_array([turn["content"] for turn in flat]),
        to_arrow(np.array([turn["train"] for turn in flat], np.uint8)).cast(pa.bool_()),
    ]
    lengths = np.array([len(turns or ()) for turns in chats])
    present = pa.py_buffer(np.packbits(lengths > 0, bitorder="little"))
    buffers = [present, pa.py_buffer(offsets_of(lengths).astype(np.int32))]
    children = [pa.StructArray.from_arrays(parts, fields=list(TURNS.value_type))]
    return pa.Array.from_buffers(TURNS, len(chats), buffers, children=children)
