"""Find the text and the chat in a row. Every format with rows comes through here."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import numpy as np
import pyarrow as pa

from corpusmill.core.arrays import as_text_array, offsets_of, to_arrow
from corpusmill.core.counts import Tally
from corpusmill.core.documents import documents
from corpusmill.core.turns import TURNS, Turn, text_of_turns
from corpusmill.sources.chats import is_rejected, may_be_chat, parse_chat
from corpusmill.sources.messages import UnusableChat
from corpusmill.sources.options import BLOCK_BYTES, ReadOptions, Unreadable

TEXT_FIELDS = ("text", "content", "body", "document", "raw_content", "message", "contents")
TOO_DEEP = "nested deeper than the limit of about 1,000 levels. Flatten or remove it."
# How the texts that `sft` parses as chats begin. Python and Arrow both read this pattern.
RENDERED_START = r"(?i)^[^!-~]*(<[\w|]+>[^!-~]*)?<\|(im_start|system|developer|user|assistant|tool)\|>"

ChatParser = Callable[[object], list[Turn] | None]

_RENDERED = re.compile(RENDERED_START)
_SURROGATE = re.compile("[\ud800-\udfff]")
_KINDS = {bool: "true or false", int: "a number", float: "a number", list: "a list", dict: "an object"}


@dataclass
class Batch:
    """Some rows of one file. Its counts join the source's only if the source gets as far as this."""

    table: pa.Table
    tally: Tally
    bad_rows: list[Unreadable] = field(default_factory=list)


def left_out(name: str, reason: str) -> Batch:
    """A file that would have been a document."""
    tally = Tally(read=1)
    tally.drop(reason)
    tally.name(reason, name)
    return Batch(documents([], name, []), tally)


class BatchBuilder:
    def __init__(self, name: str, options: ReadOptions, *, columnar: bool = False) -> None:
        self.name, self.options = name, options
        self.parse_chat = partial(parse_chat, null_filled=True) if columnar else parse_chat
        self._clear()

    def _clear(self) -> None:
        self.texts: list[str] = []
        self.lines: list[int] = []
        self.chats: dict[int, list[Turn]] = {}
        self.bad_rows: list[Unreadable] = []
        self.tally, self.size = Tally(), 0

    def add(self, row: object, line: int) -> None:
        """Take a parsed row, a bare text, or the `Unreadable` that parsing it gave."""
        self.tally.read += 1
        self.size += 64
        try:
            text, turns = _document_of(row, self.options, self.parse_chat)
        except UnusableChat as error:
            self.tally.drop(error.reason)
        except (Unreadable, RecursionError) as error:
            self.bad_rows.append(Unreadable(str(error) if isinstance(error, Unreadable) else TOO_DEEP, line))
        else:
            if not text or text.isspace():
                self.tally.drop("blank")
                return
            if turns:
                self.chats[len(self.texts)] = turns
            self.texts.append(text)
            self.lines.append(line)
            self.size += len(text)

    def finish(self) -> Batch:
        try:
            table = self._table()
        except UnicodeEncodeError:
            self._replace_surrogates()
            table = self._table()
        batch = Batch(table, self.tally, self.bad_rows)
        self._clear()
        return batch

    def _table(self) -> pa.Table:
        turns = _turns_column(self.chats, len(self.texts)) if self.chats else None
        return documents(self.texts, self.name, self.lines, turns)

    def _replace_surrogates(self) -> None:
        """JSON can spell half of a surrogate pair, which UTF-8 can't hold."""
        for index, text in enumerate(self.texts):
            self.texts[index], replaced = _SURROGATE.subn("\ufffd", text)
            for turn in self.chats.get(index, ()):
                turn["content"], in_turn = _SURROGATE.subn("\ufffd", turn["content"])
                replaced += in_turn
            self.tally.note("rows_with_lone_surrogates", replaced > 0)


def _turns_column(chats: dict[int, list[Turn]], rows: int) -> pa.Array:
    """Built from its parts, since `pa.array` would import pandas."""
    flat = [turn for turns in chats.values() for turn in turns]
    parts = [
        as_text_array([turn["role"] for turn in flat]).cast(pa.string()),
        as_text_array([turn["content"] for turn in flat]),
        to_arrow(np.array([turn["train"] for turn in flat], np.uint8)).cast(pa.bool_()),
    ]
    lengths = np.zeros(rows, np.int32)
    lengths[list(chats)] = [len(turns) for turns in chats.values()]
    present = pa.py_buffer(np.packbits(lengths > 0, bitorder="little"))
    buffers = [present, pa.py_buffer(offsets_of(lengths).astype(np.int32))]
    children = [pa.StructArray.from_arrays(parts, fields=list(TURNS.value_type))]
    return pa.Array.from_buffers(TURNS, rows, buffers, children=children)


def batches_of(rows: Iterable[tuple[int, object]], name: str, options: ReadOptions) -> Iterator[Batch]:
    """Batch (line, row) pairs. Rows before a fault still come out, as the budget may end among them."""
    builder = BatchBuilder(name, options)
    try:
        for line, row in rows:
            builder.add(row, line)
            if builder.size >= BLOCK_BYTES:
                yield builder.finish()
    except Unreadable:
        yield builder.finish()
        raise
    if builder.tally.read:
        yield builder.finish()


@lru_cache(maxsize=1024)
def fields_to_read(fields: tuple[str, ...], text_field: str | None) -> tuple[tuple[str, ...], bool]:
    """The fields that may hold the text, best first, and whether the row may be a chat."""
    if text_field is None:
        wanted: Iterable[str] = TEXT_FIELDS
    elif text_field in fields:
        return (text_field,), may_be_chat(fields)
    else:
        wanted = dict.fromkeys([text_field.lower(), text_field.lower().partition(".")[0]])
    ordered = sorted(fields, reverse=True)  # `text` before `Text`, wherever each stands
    found = tuple(name for candidate in wanted for name in ordered if name.strip().lower() == candidate)
    return found, may_be_chat(fields)


def no_text_field(fields: Iterable[str], options: ReadOptions, line: int | None = None) -> Unreadable:
    found = ", ".join(name[:40] for name in list(fields)[:30]) or "none"
    missing = f"no field {options.text_field!r}" if options.text_field else "no known text field"
    return Unreadable(
        f"{missing} (fields found: {found}). Set {options.setting}.text_field to the one with the text, "
        f"or leave the file out with {options.setting}.include. `format: text` reads files as they are.",
        line,
    )


def _document_of(row: Any, options: ReadOptions, chat_of: ChatParser) -> tuple[str | None, list[Turn] | None]:
    if not isinstance(row, dict):
        return _bare_document(row)
    names, chat_like = fields_to_read(tuple(row), options.text_field)
    text = misfit = None
    for name in names:
        value = _follow(row[name], name, options.text_field) if options.text_field else row[name]
        if isinstance(value, str):
            if value and not value.isspace():
                text = value
                break
        elif value is not None and value == value:  # NaN is how pandas says null
            misfit = misfit or (name, value)
    if text is not None:
        return text, _chat_beside_text(text, row, chat_of if chat_like else None)
    if options.text_field is None:
        if chat_like and (turns := chat_of(row)) is not None:
            return text_of_turns(turns), turns
        if chat_like and not names and None in row.values():
            return None, None
    elif misfit and isinstance(misfit[1], list) and (turns := chat_of(misfit[1])) is not None:
        return text_of_turns(turns), turns
    if misfit:
        raise Unreadable(f"the field {misfit[0]!r} is {_kind(misfit[1])}, not text. Fix the row.")
    if not names:
        raise no_text_field(row, options)
    return None, None


def _bare_document(row: object) -> tuple[str | None, list[Turn] | None]:
    if isinstance(row, str) or row is None:
        return row, None
    if isinstance(row, Unreadable):
        raise row
    if isinstance(row, list) and (turns := parse_chat(row)) is not None:
        return text_of_turns(turns), turns
    raise Unreadable(f"the row is {_kind(row)}, not an object or a list of messages. Fix the row.")


def _follow(value: Any, name: str, text_field: str) -> Any:
    """The rest of a dotted `text_field`, such as `article.body`."""
    for part in text_field[len(name.strip()) :].lower().split(".")[1:]:
        if not isinstance(value, dict):
            return None
        value = next((inner for key, inner in value.items() if key.lower() == part), None)
    return value


def _chat_beside_text(text: str, row: dict[str, Any], chat_of: ChatParser | None) -> list[Turn] | None:
    """Plain text outlives an unusable chat. Rendered text does not, since `sft` would train on it."""
    try:
        turns = chat_of(row) if chat_of else None
    except UnusableChat:
        if _RENDERED.match(text):
            raise
        return None
    if turns is None and _RENDERED.match(text) and is_rejected(row):
        raise UnusableChat("rejected_answer")
    return turns


def _kind(value: object) -> str:
    return _KINDS.get(type(value), f"of type {type(value).__name__}")
