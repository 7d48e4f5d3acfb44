"""Turn rows into tables of documents, filter them, and account for all that is left out."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.chat.chat import UnusableChat
from corpusmill.chat.questions import COUNTS_FROM_ONE
from corpusmill.core.arrays import as_text_array, offsets_of, to_arrow, to_numpy
from corpusmill.core.documents import (
    COLUMN_PREFIX,
    TURNS,
    WHOLE_FILE,
    Tally,
    Turn,
    column_names,
    documents,
    join_documents,
    with_chat,
    with_column,
)
from corpusmill.core.where import NOT_A_NUMBER, where_failures
from corpusmill.readers.fields import (
    SPLIT_FIELDS,
    SPLITS,
    decoded_again,
    document_of,
    pick_columns,
    wanted_columns,
)
from corpusmill.readers.files import MAX_DOCUMENT_BYTES, TOO_DEEP, Unreadable, too_large
from corpusmill.readers.formats import holds_rows
from corpusmill.readers.formats.text import prose_rows
from corpusmill.readers.formats.wikipedia import WIKITEXT, article_text
from corpusmill.readers.html import page_text
from corpusmill.readers.junk import without_base64
from corpusmill.readers.responses import UnusablePage, page_content
from corpusmill.readers.rows import BadRow, Dropped, Html, Note, Parsed, Prose, TextBlock, WebPage
from corpusmill.readers.secrets import rows_with_secrets
from corpusmill.settings.inputs import ReadSettings

# A crawl has too many of these to name.
UNLISTED = ("not_a_page", "http_error", "no_main_text", "skipped_record")
_WHOLE_PAGE = r"(?is)^\s*(<\?xml[^>]*>\s*|<!--[^>]*-->\s*)*<(!doctype html|html)(\s[^>]*)?>\s*<"
_ROW_BYTES = 64  # Each row adds this to a batch's size, so that rows with little text fill a batch too.
# A page may have one U+FFFD in so many characters, or a few in all unless it has little else.
_CHARS_A_BAD_ONE, _STRAY_CHARS = 500, 2
_SURROGATE = re.compile("[\ud800-\udfff]")

_COUNTS_FROM_ONE = (
    "its answer is the number after that of its last choice, as choices are counted from 0. "
    "If the file counts them from 1, write its answers as letters."
)


@dataclass
class RowBatch:
    """The documents of about one block of input, which may span many small files.

    A batch keeps its own counts, since a budget may end the source before a batch that was read ahead.
    """

    table: pa.Table | None = None
    html: dict[int, Html] = field(default_factory=dict)  # By row, the page from which its text will come.
    page_rows: set[int] = field(default_factory=set)  # Those rows, and the pages that came as text.
    prose_rows: set[int] = field(default_factory=set)  # The rows that are text files, or their sections.
    fields: set[str] = field(default_factory=set)  # The fields that its rows had, if columns are wanted.
    own_columns: set[str] = field(default_factory=set)  # The columns that are kept without a setting.
    tally: Tally = field(default_factory=Tally)
    splits: set[str] = field(default_factory=set)  # Those that its rows name in a column `split`.
    fault: str | None = None  # What ended the reading after these rows.
    is_last: bool = False  # Whether it ends its group of files.
    is_filtered: bool = False


class BatchBuilder:
    """The batch that is being filled. Its methods raise `Unreadable` at a fault that ends the reading."""

    def __init__(self, settings: ReadSettings, keep_rejected: bool) -> None:
        self.batch, self.size, self.documents = RowBatch(), 0, 0
        self._settings, self._keep_rejected = settings, keep_rejected
        self._wanted = wanted_columns(settings)
        self.bad_rows = 0
        self._tables: list[pa.Table] = []
        # The documents that are not yet in a table: text, file, line, turns, chat and columns.
        self._held: list[tuple[str, str, int, list[Turn] | None, str | None, dict[str, Any]]] = []

    def add_parsed(self, name: str, row: Parsed) -> None:
        """Add the text or the chat that a row's fields hold."""
        settings = self._settings
        if (values := decoded_again(row.value, settings)) is not None:
            self.batch.tally.note("json_decoded_twice")
            for value in values:
                self.add_parsed(name, Parsed(row.line, value, row.null_filled))
            return
        if settings.html and isinstance(row.value, str):  # A bare string of JSON is a page too.
            row = Parsed(row.line, {next(iter(settings.text_fields), "text"): row.value})
        if isinstance(row.value, dict) and not row.value.keys().isdisjoint(SPLIT_FIELDS):
            self._note_splits(map(row.value.get, SPLIT_FIELDS))
        try:
            columns = self._columns(row.value)
            text, turns, chat = document_of(row, settings, self.batch.tally, self._keep_rejected)
        except UnusableChat as error:
            if error.reason == COUNTS_FROM_ONE:
                self.add_bad_row(name, BadRow(row.line, _COUNTS_FROM_ONE))
            else:
                self._drop(error.reason)
        except Unreadable as error:
            self.add_bad_row(name, BadRow(row.line, str(error)))
        except RecursionError:
            self.add_bad_row(name, BadRow(row.line, TOO_DEEP))
        else:
            if not text or text.isspace():
                self._drop("blank")
            elif settings.html and isinstance(row.value, dict) and not turns:
                self._mark_page(Html(text if _is_encodable(text) else self._without_surrogates(text, None)))
                self._hold("", name, row.line, columns, turns, chat)
            else:
                self._hold(text, name, row.line, columns, turns, chat)

    def add_prose(self, name: str, row: Prose) -> None:
        if row.text and not row.text.isspace():
            self.batch.prose_rows.add(self.documents)
            self._hold(row.text, name, row.line, {})
        else:
            self._drop("blank")

    def add_text_block(self, name: str, block: TextBlock) -> None:
        """Add many texts, with no loop over them unless columns are wanted."""
        self._close_table()
        table = documents(block.texts, name, block.lines)
        self._tables.append(_with_columns(table, [self._columns(row) for row in block.fields]))
        self._note_splits(block.splits)
        self._count_read(len(table) + block.blank)
        self.batch.tally.drop("blank", block.blank)
        self.documents += len(table)
        self.size += block.texts.nbytes

    def add_page(self, name: str, page: WebPage) -> None:
        """Add a page with its URL. If it is HTML, its text stays empty until `filter_batch` extracts it."""
        columns = self._columns(page.fields, "url")
        if isinstance(page.content, str) and not page.content.strip():
            self._drop("blank")
            return
        self._mark_page(page.content)
        self._hold(page.content if isinstance(page.content, str) else "", name, page.line, columns)

    def add_bad_row(self, name: str, row: BadRow) -> None:
        """Count and list a bad row, or end the reading if there are too many."""
        key, allowed = f"{self._settings.key}.max_bad_rows", self._settings.max_bad_rows
        if self.bad_rows == allowed:
            too_many = f"That is more bad rows than the {allowed} that {key} allows."
            advice = too_many if allowed else f"To skip such rows, set {key}."
            if not holds_rows(name) and self._settings.format == "auto" and "`format" not in row.problem:
                advice += " If the file is prose, set `format: text`."
            raise Unreadable(f"{row.problem} {advice}", row.line)
        self.bad_rows += 1
        self._drop("bad_row")
        self.batch.tally.name("bad_row", f"{place(name, row.line)}: {row.problem.partition('. ')[0]}")

    def count(self, name: str, event: Dropped | Note) -> None:
        """Count something that gives no document, and list where it is."""
        tally, where = self.batch.tally, place(name, event.line)
        if isinstance(event, Dropped):
            tally.read += 1
            tally.drop(event.reason)
        else:
            tally.note(event.reason)
            where += f" ({event.detail})" if event.detail else ""
        if event.reason not in UNLISTED:
            tally.name(event.reason, where)

    def finish(self, fault: str | None = None) -> RowBatch:
        """Return the batch, and begin the next."""
        self._close_table()
        batch, tables = self.batch, self._tables
        self.batch, self.size, self.documents, self._tables = RowBatch(), 0, 0, []
        batch.table, batch.fault = join_documents(tables) if tables else None, fault
        return batch

    def _hold(
        self,
        text: str,
        name: str,
        line: int,
        columns: dict[str, Any],
        turns: list[Turn] | None = None,
        chat: str | None = None,
    ) -> None:
        # A character takes four bytes at most, so a shorter text need not be encoded.
        if len(text) > MAX_DOCUMENT_BYTES // 4 and len(text.encode(errors="replace")) > MAX_DOCUMENT_BYTES:
            raise too_large(line)
        self._held.append((text, name, line, turns, chat, columns))
        self._count_read(1)
        self.documents += 1
        self.size += len(text)

    def _note_splits(self, values: Iterable[object]) -> None:
        words = (value.strip().lower() for value in values if isinstance(value, str))
        self.batch.splits.update(SPLITS[word] for word in words if word in SPLITS)

    def _mark_page(self, content: Html | str) -> None:
        """Record that the next document is a page."""
        self.batch.page_rows.add(self.documents)
        if isinstance(content, Html):
            self.batch.html[self.documents] = content
            self.size += len(content.body)

    def _drop(self, reason: str) -> None:
        self._count_read(1)
        self.batch.tally.drop(reason)

    def _count_read(self, rows: int) -> None:
        self.batch.tally.read += rows
        self.size += _ROW_BYTES * rows

    def _columns(self, row: object, *always: str) -> dict[str, Any]:
        if not (self._wanted or always) or not isinstance(row, dict):
            return {}
        columns = pick_columns(row, [*always, *self._wanted])
        self.batch.fields.update(row, columns)
        self.batch.own_columns.update(always)
        return columns

    def _close_table(self) -> None:
        if not self._held:
            return
        texts, names, lines, turns, chats, columns = map(list, zip(*self._held, strict=True))
        try:
            table = documents(texts, "", lines, _turns_column(turns))
        except UnicodeEncodeError:
            texts = list(map(self._without_surrogates, texts, turns))
            table = documents(texts, "", lines, _turns_column(turns))
        table = table.set_column(1, "file", as_text_array(names))
        self._tables.append(_with_columns(with_chat(table, chats), columns))
        self._held = []

    def _without_surrogates(self, text: str, turns: list[Turn] | None) -> str:
        """Replace halves of surrogate pairs, which JSON can spell and UTF-8 can't. Turns change in place."""
        text, replaced = _SURROGATE.subn("\ufffd", text)
        for turn in turns or ():
            turn["content"], in_turn = _SURROGATE.subn("\ufffd", turn["content"])
            replaced += in_turn
        if replaced:
            self.batch.tally.note("rows_with_lone_surrogates")
        return text


def filter_batch(settings: ReadSettings, batch: RowBatch) -> RowBatch:
    """Apply `where`, extract pages' text, and drop secrets and base64. Work in place, to free the HTML."""
    if (table := batch.table) is None or batch.is_filtered:
        return batch
    failures = where_failures(table, settings.where) if settings.where else []
    dropped = {row: reason for row, reason in enumerate(failures) if reason}
    only_in_where = set(column_names(table)) - batch.own_columns - set(settings.columns or ())
    table = table.drop_columns([COLUMN_PREFIX + name for name in only_in_where])
    if batch.html:
        texts = table["text"].to_pylist()
        for row in batch.html.keys() - dropped:
            try:
                texts[row] = _text_of(batch.html[row], settings)
            except UnusablePage as error:
                dropped[row] = str(error)
        table, batch.html = table.set_column(0, "text", as_text_array(texts)), {}
    if batch.page_rows:
        dropped = dict.fromkeys(_garbled_rows(table) & batch.page_rows, "garbled_page") | dropped
    if not settings.html and settings.format == "auto":
        dropped = dict.fromkeys(_rows_with_pages(table, batch), "html_page") | dropped
    if settings.secrets == "drop":
        dropped = dict.fromkeys(rows_with_secrets(table), "secret") | dropped
    if settings.base64 == "drop":  # Secrets come first, since a private key is base64 too.
        table, changed = without_base64(table)
        for row in (row for row in changed if row not in dropped):
            batch.tally.note("base64_removed")
            batch.tally.name("base64_removed", place(table["file"][row].as_py(), table["line"][row].as_py()))
            if not table["text"][row].as_py().strip():
                dropped[row] = "blank"
    for row, reason in sorted(dropped.items()):
        batch.tally.drop(reason)
        if reason.startswith("where_") and not reason.endswith(NOT_A_NUMBER):
            continue
        if (line := table["line"][row].as_py()) == WHOLE_FILE or reason not in UNLISTED:
            batch.tally.name(reason, place(table["file"][row].as_py(), line))
    if batch.page_rows and (settings.section_chars or settings.separator):
        table = _cut_pages(table, [row for row in range(len(table)) if row not in dropped], batch, settings)
    elif dropped:
        table = table.take(to_arrow(np.delete(np.arange(len(table)), list(dropped))))
    batch.table, batch.is_filtered = table, True
    return batch


def place(name: str, line: int | None) -> str:
    """Name a file, and the line if there is one."""
    return name if line in (None, WHOLE_FILE) else f"{name}, line {line}"


def _text_of(page: Html, settings: ReadSettings) -> str:
    is_wikitext = page.media_type == WIKITEXT and isinstance(page.body, str)
    content = article_text(str(page.body)) if is_wikitext else page_content(page, settings.encoding)
    if isinstance(content, Html):
        return page_text(content, settings)
    if not content.strip():
        raise UnusablePage("no_main_text")
    return content


def _garbled_rows(table: pa.Table) -> set[int]:
    """Find the texts in which more than a stray character could not be decoded."""
    bad = to_numpy(pc.count_substring(table["text"], "\ufffd"))
    length = to_numpy(pc.utf8_length(table["text"]))
    allowed = np.maximum(length // _CHARS_A_BAD_ONE, np.minimum(_STRAY_CHARS, length // 5))
    return set(np.flatnonzero(bad > allowed).tolist())


def _is_encodable(text: str) -> bool:
    """Tell a text with no lone surrogates, several times as fast as a search for them."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def _rows_with_pages(table: pa.Table, batch: RowBatch) -> set[int]:
    """Find the rows of tables whose text is a whole page of HTML. A chat may quote one."""
    found = pc.and_(pc.match_substring_regex(table["text"], _WHOLE_PAGE), table["turns"].is_null())
    return set(pc.indices_nonzero(found).to_pylist()) - batch.prose_rows - batch.page_rows


def _cut_pages(table: pa.Table, rows: list[int], batch: RowBatch, settings: ReadSettings) -> pa.Table:
    """Take these rows, and cut each page among them into sections. A section counts as a row read."""
    settings = settings.model_copy(update={"secrets": "keep"})  # The pages were searched whole.
    texts, origins = [], []
    for row in rows:
        sections = [table["text"][row].as_py()]
        if row in batch.page_rows:
            sections = [each.text for each in prose_rows(sections.copy, settings) if isinstance(each, Prose)]
            if sections:
                batch.tally.read += len(sections) - 1
            else:
                batch.tally.drop("blank")
        texts += sections
        origins += [row] * len(sections)
    return table.take(to_arrow(np.array(origins, np.int64))).set_column(0, "text", as_text_array(texts))


def _with_columns(table: pa.Table, rows: list[dict[str, Any]]) -> pa.Table:
    for name in {name for row in rows for name in row}:
        table = with_column(table, name, [row.get(name) for row in rows])
    return table


def _turns_column(chats: list[list[Turn] | None]) -> "pa.Array | None":
    """Build the column from its parts, since `pa.array` would import pandas."""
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
