"""Find the text and the chat in a row. Every format with rows comes through here."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from corpusmill.core.arrays import as_text_array, offsets_of, to_arrow
from corpusmill.core.counts import Tally
from corpusmill.core.documents import documents, with_chat
from corpusmill.core.turns import TURNS, Turn
from corpusmill.sources.fields import document_of
from corpusmill.sources.messages import UnusableChat
from corpusmill.sources.options import BLOCK_BYTES, ReadOptions, Unreadable

TOO_DEEP = "nested deeper than the limit of about 1,000 levels. Flatten or remove it."

_SURROGATE = re.compile("[\ud800-\udfff]")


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
        self.columnar = columnar
        self._clear()

    def _clear(self) -> None:
        self.texts: list[str] = []
        self.lines: list[int] = []
        self.chats: dict[int, list[Turn]] = {}
        self.extras: list[str | None] = []
        self.bad_rows: list[Unreadable] = []
        self.tally, self.size = Tally(), 0

    def add(self, row: object, line: int) -> None:
        """Take a parsed row, a bare text, or the `Unreadable` that parsing it gave."""
        self.tally.read += 1
        self.size += 64
        try:
            text, turns, chat = document_of(row, self.options, self.tally, null_filled=self.columnar)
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
            self.extras.append(chat)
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
        return with_chat(documents(self.texts, self.name, self.lines, turns), self.extras)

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
