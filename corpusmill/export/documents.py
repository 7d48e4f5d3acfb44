"""A source's documents as rows of one schema, though its pieces may differ in their columns."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.core.documents import CHAT, COLUMN_PREFIX, column_values
from corpusmill.core.origins import MIXED_FROM
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import Piece, Snapshot

_MESSAGE = [("role", pa.string()), ("content", pa.string())]


@dataclass(frozen=True)
class Column:
    name: str
    stored: str  # its name in a snapshot
    type: pa.DataType
    meaning: str


def choose_columns(sources: Sequence[Snapshot]) -> list[Column]:
    """Those that hold a value in any of the documents."""
    types, has_untrained_answer = defaultdict[str, set[pa.DataType]](set), False
    names = sorted({name for source in sources for name in source.columns})
    optional = ["turns", CHAT, MIXED_FROM, *(COLUMN_PREFIX + name for name in names)]
    for source in sources:
        for table in thread_map(lambda piece: piece.read(optional), source.pieces):
            for stored in optional:
                if table[stored].null_count < len(table):
                    types[stored].add(table[stored].type)
            turns = pc.list_flatten(table["turns"])
            is_answer = pc.equal(pc.struct_field(turns, "role"), "assistant")
            has_untrained_answer |= bool(
                pc.any(pc.and_not(is_answer, pc.struct_field(turns, "train"))).as_py()
            )

    def ours(name: str, type: pa.DataType, meaning: str) -> Column:
        return Column(f"origin_{name}" if name in names else name, name, type, meaning)

    columns = [Column("text", "text", pa.string(), "the document")]
    if "turns" in types:
        fields = [*_MESSAGE, ("train", pa.bool_())] if has_untrained_answer else _MESSAGE
        columns.append(Column("messages", "turns", pa.list_(pa.struct(fields)), "its turns, if it is a chat"))
    if CHAT in types:
        columns.append(
            ours(CHAT, pa.string(), "as JSON, what turns can't hold: tools, calls, rejected answers")
        )
    if MIXED_FROM in types:
        columns.append(ours(MIXED_FROM, pa.string(), "the source that the mix took it from"))
    columns.append(ours("file", pa.string(), "the file that it was first read from"))
    columns.append(ours("line", pa.int64(), "its line or row there, from 1; a whole file has 0"))
    for name in names:
        stored, is_taken = COLUMN_PREFIX + name, any(column.name == name for column in columns)
        own_name = f"column_{name}" if is_taken else name
        columns.append(Column(own_name, stored, _common_type(types[stored]), "kept from the source"))
    return columns


def _common_type(types: set[pa.DataType]) -> pa.DataType:
    if types <= {pa.large_string()}:
        return pa.string()
    if types == {pa.int64(), pa.float64()}:
        return pa.float64()
    only, *others = types
    return pa.json_() if others or isinstance(only, pa.JsonType) else only


def document_rows(name: str, source: Snapshot, columns: list[Column]) -> Iterator[pa.Table]:
    return thread_map(partial(_rows, name, columns), source.pieces)


def _rows(source: str, columns: list[Column], piece: Piece) -> pa.Table:
    table = piece.read([column.stored for column in columns])
    arrays: dict[str, Any] = {}
    for column in columns:
        array = table[column.stored]
        if array.null_count == len(array):
            is_name = column.stored == MIXED_FROM  # a held-out document has not been through the mix
            array = pa.repeat(source, len(array)) if is_name else pa.nulls(len(array), column.type)
        elif isinstance(column.type, pa.JsonType):
            values = column_values(table, column.stored.removeprefix(COLUMN_PREFIX))
            array = pa.array([None if value is None else json.dumps(value) for value in values], pa.string())
        arrays[column.name] = array.cast(column.type)
    return pa.table(arrays)
