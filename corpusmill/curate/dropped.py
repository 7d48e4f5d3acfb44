"""The file that lists why each document was dropped and what it matched."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from corpusmill.core.arrays import Ids, to_arrow
from corpusmill.core.origins import origins_of
from corpusmill.core.parallel import thread_map
from corpusmill.core.progress import progress
from corpusmill.core.snapshots import Piece, Snapshot

DROPPED = "_dropped.jsonl"  # part of the snapshot's format, whose version is in its manifest


def dropped_line(file: str, line: int, reason: str, row: int, details: Mapping[str, Any]) -> bytes:
    """`row` is the document's place in the source, as several documents can share a file and a line."""
    return json.dumps({"file": file, "line": line, "reason": reason, **details, "row": row}).encode() + b"\n"


def read_dropped(folder: Path) -> Iterator[dict[str, Any]]:
    """The entries, in reading order. Those of older snapshots have no `row` and no `found`."""
    if (folder / DROPPED).is_file():
        with (folder / DROPPED).open("rb") as file:
            yield from map(json.loads, file)


@dataclass(frozen=True)
class Matches:
    """Where the documents that others may match came from."""

    rows: Ids  # sorted
    origins: pa.Table

    def details(self, row: int) -> dict[str, Any]:
        place = int(np.searchsorted(self.rows, row))
        return {"matched": self.origins.slice(place, 1).to_pylist()[0]}


def find_matches(snapshots: Sequence[Snapshot], rows: Ids) -> Matches:
    """`rows` is sorted, and counts through all the snapshots."""
    wanted: list[tuple[str, Piece, Ids]] = []
    first = 0
    for snapshot in snapshots:
        for piece in snapshot.pieces:
            start, stop = np.searchsorted(rows, [first, first + piece.documents])
            if stop > start or not wanted:
                wanted.append((snapshot.name, piece, rows[start:stop] - first))
            first += piece.documents
    origins = []
    with progress("origins of matches", total=len(wanted), unit="file") as bar:
        for table in thread_map(_origins, wanted):
            origins.append(table)
            bar.update()
    return Matches(rows, pa.concat_tables(origins).combine_chunks())


def _origins(wanted: tuple[str, Piece, Ids]) -> pa.Table:
    name, piece, places = wanted
    return origins_of(name, piece.read(["file", "line"]).take(to_arrow(places)), 0).drop_columns("tokens")
