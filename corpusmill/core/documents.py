"""Define the one record type: documents travel as Arrow tables with the columns of `DOCUMENTS`.

A table may have more: `column.NAME` for each of the user's columns, and `chat`. Both are absent where nothing
needs them, so tables may differ in which they have, and in a user's column's type.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypedDict

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from corpusmill.core.arrays import (
    Texts,
    as_text_array,
    scramble,
    text_hashes,
    to_arrow,
    to_booleans,
    to_numpy,
)

MAX_LISTED = 1000  # entries of one list, so that metrics stay small enough for git

TURNS = pa.list_(pa.struct([("role", pa.string()), ("content", pa.large_string()), ("train", pa.bool_())]))

WHOLE_FILE = 0  # the `line` of a document that is all of its file
CHAT = "chat"  # one JSON string a row, for what `turns` can't hold
COLUMN_PREFIX = "column."

DOCUMENTS = pa.schema(
    [
        ("text", pa.large_string()),
        ("file", pa.large_string()),  # forward slashes, from the project's root or the dataset's
        ("line", pa.int64()),  # from 1: the line where it starts, or its row in a table
        ("turns", TURNS),  # null unless the document is a chat
    ]
)


class Turn(TypedDict):
    """One turn of a chat, as the column `turns` stores it."""

    role: str  # system, user, assistant or tool
    content: str
    train: bool  # whether the content is a target


TextPlace = tuple[Any, Any]  # a list or a mapping, and an index or a key at which it has a text


@dataclass(slots=True)  # so that an edit of a mistyped field is an error
class Document:
    """One document as a Python object, for the API and for users' scripts, which may edit it."""

    text: str  # A chat's is made from its turns, with their calls and reasoning written out.
    file: str
    line: int  # from 1: where it starts, or its row in a table. 0 for a whole file
    turns: list[dict[str, Any]] | None = None  # a chat's messages in OpenAI's form, each with `train`
    columns: dict[str, Any] = field(default_factory=dict)
    tools: list[Any] | None = None
    template_args: dict[str, Any] | None = None  # the row's `chat_template_kwargs`
    rejected: list[dict[str, Any]] | None = None  # the turns of a pair's worse answer, or of a bad one
    chosen: list[dict[str, Any]] | None = None  # those of its better one, if `turns` ends with a third
    label: bool | None = None  # whether the last answer is marked as good
    has_own_text: bool = field(default=False, repr=False)  # whether its row had a text beside its chat

    def map_texts(self, change: Callable[[str], str]) -> "Document":
        """Apply `change` to every text of the document but its columns, in place, and return the document."""
        if self.has_own_text or not self.turns:
            self.text = change(self.text)
        for holder, key in text_places(
            [self.turns, self.tools, self.template_args, self.rejected, self.chosen]
        ):
            if (text := str(holder[key])) and (changed := change(text)) != text:
                holder[key] = changed
        return self


@dataclass(frozen=True)
class Drop:
    """What a user's script returns to drop a document, which is then counted and listed under `reason`."""

    reason: str

    def __post_init__(self) -> None:
        # A reason becomes a key of the metrics and a word of a command.
        if not isinstance(self.reason, str) or not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", self.reason):
            raise ValueError(
                f"{self.reason!r:.80} is no reason to count by. Give up to 40 lower-case letters, digits and "
                'underscores that start with a letter, as in Drop("off_topic").'
            )
        if self.reason == "low_score":
            raise ValueError("low_score is the reason of a selection, which stores scores. Choose another.")


def text_places(holder: Any, *, is_data: bool = False) -> Iterator[TextPlace]:
    """Yield where parts of a chat have texts, and whole numbers, which may be a phone's digits.

    The format's own words, such as a role, are left out. A call's arguments have none.
    """
    if isinstance(holder, dict | list):
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            if type(value) not in (str, int):
                yield from text_places(value, is_data=is_data or key == "arguments")
            elif is_data or key not in ("role", "train", "type", "id", "tool_call_id"):
                yield holder, key


@dataclass
class Tally:
    """Counts that add up: rows read = rows kept + rows dropped, by reason."""

    read: int = 0
    kept: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    noted: Counter[str] = field(default_factory=Counter)  # outside the sum: skipped files, repairs
    listed: dict[str, list[str]] = field(default_factory=dict)

    def drop(self, reason: str, count: int = 1) -> None:
        self.dropped[reason] += int(count)

    def note(self, event: str, count: int = 1) -> None:
        """Count an event that is no drop, such as a repair."""
        self.noted[event] += int(count)

    def name(self, kind: str, entry: str) -> None:
        """List one thing by name, such as a bad row's file and line."""
        entries = self.listed.setdefault(kind, [])
        if len(entries) < MAX_LISTED:
            entries.append(entry)

    def add(self, other: "Tally") -> None:
        self.read += other.read
        self.kept += other.kept
        self.dropped.update(other.dropped)
        self.noted.update(other.noted)
        for kind, entries in other.listed.items():
            for entry in entries:
                self.name(kind, entry)

    def as_metrics(self) -> dict[str, Any]:
        """Return `read`, `kept` and `dropped`, with `noted` and `listed` where there are any."""
        if self.read != self.kept + self.dropped.total():
            raise RuntimeError(f"rows went missing: {self}")
        extras = {"noted": dict(sorted((+self.noted).items())), "listed": dict(sorted(self.listed.items()))}
        counts = {"read": self.read, "kept": self.kept, "dropped": dict(sorted((+self.dropped).items()))}
        return counts | {key: value for key, value in extras.items() if value}


def documents(
    texts: Texts, file: str, lines: ArrayLike, turns: "Sequence[list[Turn] | None] | pa.Array | None" = None
) -> pa.Table:
    """Make a table of documents that come from one file."""
    text = as_text_array(texts)
    if turns is None:
        turns = pa.nulls(len(text), TURNS)
    elif not isinstance(turns, pa.Array):
        turns = pa.array(turns, TURNS)
    files = pa.repeat(as_text_array([file])[0], len(text))
    return pa.Table.from_arrays([text, files, to_arrow(np.asarray(lines, np.int64)), turns], schema=DOCUMENTS)


def column_names(table: pa.Table) -> list[str]:
    """Name the user's columns, without their prefix."""
    return [name.removeprefix(COLUMN_PREFIX) for name in table.column_names if name.startswith(COLUMN_PREFIX)]


def column_values(table: pa.Table, name: str) -> list[Any]:
    """Return a user's column as Python values, with None where a document lacks it."""
    return _values(table, COLUMN_PREFIX + name)


def columns_by_row(table: pa.Table) -> list[dict[str, Any]]:
    """Return each document's own columns, as in `{"url": "https://...", "score": 3}`."""
    columns = {name: column_values(table, name) for name in column_names(table)}
    return [{name: values[row] for name, values in columns.items()} for row in range(len(table))]


def with_column(table: pa.Table, name: str, values: "Sequence[Any] | np.ndarray") -> pa.Table:
    """Add or replace a user's column. A value is anything that JSON can hold."""
    listed = values.tolist() if isinstance(values, np.ndarray) else values
    return _with(table, COLUMN_PREFIX + name, _stored(listed))


def chat_values(table: pa.Table) -> list[str | None]:
    """Return the cells of the `chat` column, with None where a document has none."""
    return _values(table, CHAT)


def with_chat(table: pa.Table, chats: Sequence[str | None]) -> pa.Table:
    """Add or replace the `chat` column, which is left out if no row has one."""
    if any(chat is not None for chat in chats):
        return _with(table, CHAT, _stored(chats))
    return table.select([name for name in table.column_names if name != CHAT])


def join_documents(tables: Sequence[pa.Table]) -> pa.Table:
    """Concatenate tables whose optional columns may differ. No value changes."""
    if all(table.schema == tables[0].schema for table in tables):
        return pa.concat_tables(tables)
    joined = pa.concat_tables(table.select(DOCUMENTS.names) for table in tables)
    for name in sorted({name for table in tables for name in table.column_names} - set(DOCUMENTS.names)):
        joined = joined.append_column(name, _stored([v for table in tables for v in _values(table, name)]))
    return joined


def origin_hashes(table: pa.Table) -> NDArray[np.uint64]:
    """Hash each row's `file` and `line`."""
    files = as_text_array(table["file"]).dictionary_encode()
    lines = to_numpy(table["line"]).astype(np.uint64)
    return text_hashes(files.dictionary)[to_numpy(files.indices)] ^ scramble(lines)


def _with(table: pa.Table, name: str, column: pa.Array) -> pa.Table:
    """Set a column. The optional ones stay in sorted order, so that equal documents give equal bytes."""
    columns = dict(zip(table.column_names, table.columns, strict=True)) | {name: column}
    names = [name for name in DOCUMENTS.names if name in columns]
    names += sorted(columns.keys() - names)
    return pa.Table.from_arrays([columns[name] for name in names], names)


def _values(table: pa.Table, name: str) -> list[Any]:
    if name not in table.column_names:
        return [None] * len(table)
    values: list[Any] = table[name].to_pylist()
    if isinstance(table[name].type, pa.JsonType):
        return [value and json.loads(value) for value in values]
    return values


def _stored(values: Sequence[Any]) -> pa.Array:
    """Store values as text, numbers or booleans if all are of one such kind, and else as JSON.

    `pa.array` would do much of this, but it imports pandas.
    """
    present = [value for value in values if value is not None]
    kinds = set(map(type, present))
    if kinds <= {str}:
        array = as_text_array(present)
    elif kinds == {bool}:
        array = to_booleans(present)
    # A float holds a whole number exactly only up to 2^53.
    elif kinds <= {int, float} and all(type(value) is float or abs(value) <= 2**53 for value in present):
        array = to_arrow(np.array(present, np.float64 if float in kinds else np.int64))
    else:
        array = as_text_array([json.dumps(value) for value in present]).cast(pa.json_(pa.large_string()))
    if len(present) == len(values):
        return array
    filled = np.array([value is not None for value in values])
    places = np.where(filled, np.cumsum(filled) - 1, len(present))
    return pa.concat_arrays([array, pa.nulls(1, array.type)]).take(to_arrow(places))
