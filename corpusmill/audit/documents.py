"""Single documents of a snapshot, by their row or by where they came from."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from corpusmill.core.arrays import to_arrow, to_numpy
from corpusmill.core.documents import columns_by_row
from corpusmill.core.origins import MIXED_FROM
from corpusmill.core.snapshots import Snapshot
from corpusmill.outputs.tracing import Origin

Place = tuple[str, int]  # a file and a line


@dataclass(frozen=True)
class Document:
    text: str
    origin: Origin
    columns: dict[str, Any]


def documents_in(source: str, table: pa.Table, rows: list[int]) -> list[Document]:
    """A document that came through a mix has the origin that it had before."""
    taken = table.take(to_arrow(np.array(rows, np.int64)))
    return [
        Document(
            row["text"],
            Origin(row.get(MIXED_FROM) or source, row["file"], row["line"]),
            {name: value for name, value in columns.items() if value is not None},
        )
        for row, columns in zip(taken.to_pylist(), columns_by_row(taken), strict=True)
    ]


def documents_at(snapshot: Snapshot, rows: Iterable[int]) -> dict[int, Document]:
    """By row, in order. Rows past the end are left out."""
    found, wanted = dict[int, Document](), sorted(set(rows))
    for piece in snapshot.pieces:
        if inside := [row for row in wanted if 0 <= row - piece.first < piece.documents]:
            documents = documents_in(snapshot.name, piece.read(), [row - piece.first for row in inside])
            found |= dict(zip(inside, documents, strict=True))
    return found


def documents_from(snapshot: Snapshot, places: Collection[Place]) -> dict[Place, Document]:
    """A place that several documents share, as the sections of one long line do, is left out."""
    rows, uses, lines = {}, Counter[Place](), [line for _, line in places]
    for piece in snapshot.pieces if places else ():
        table = piece.read(["file", "line"])
        near = np.flatnonzero(np.isin(to_numpy(table["line"]), lines))
        for row, found in zip(near.tolist(), table.take(to_arrow(near)).to_pylist(), strict=True):
            if (place := (found["file"], found["line"])) in places:
                rows[place] = piece.first + row
                uses[place] += 1
    documents = documents_at(snapshot, rows.values())
    return {place: documents[row] for place, row in rows.items() if uses[place] == 1}
