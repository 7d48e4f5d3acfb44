"""Find single documents of a snapshot, kept or dropped."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from corpusmill.core import layout
from corpusmill.core.arrays import to_arrow, to_numpy
from corpusmill.core.documents import columns_by_row
from corpusmill.core.origins import MIXED_FROM, Origin
from corpusmill.core.snapshots import MANIFEST, Snapshot, open_snapshot
from corpusmill.curate.rules import reason_order
from corpusmill.curate.step import DROPPED, read_dropped

# MERGED Single documents of a snapshot, by their row or by where they came from.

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


# MERGED The documents that a step dropped, with their text, which is still in the source that it read.


@dataclass(frozen=True)
class Drop:
    reason: str
    row: int | None  # in the source; older lists don't have it
    origin: Origin
    details: dict[str, Any]  # what the rule found, such as `found`, `score` or `jaccard`
    matched: Origin | None  # the original of a copy, or the reference
    # None where their snapshot is absent, or no longer has them.
    document: Document | None = None
    matched_document: Document | None = None


def lists_drops(snapshot: Snapshot) -> bool:
    return (layout.snapshot_path(snapshot.name) / DROPPED).is_file()


def sources_read(snapshot: Snapshot) -> list[str]:
    return [snapshot.manifest["source"]] if "source" in snapshot.manifest else [*snapshot.manifest["sources"]]


def drop_counts(snapshot: Snapshot) -> dict[str, int]:
    """In the order that the rules ran."""
    counts = snapshot.manifest["dropped"]
    return {reason: counts[reason] for reason in sorted(counts, key=reason_order) if counts[reason]}


def first_drops(snapshot: Snapshot, wanted: Mapping[str, int]) -> list[Drop]:
    """The first so many under each of these reasons, in their order."""
    counts = snapshot.manifest["dropped"]
    room = Counter({reason: min(count, counts.get(reason, 0)) for reason, count in wanted.items()})
    entries: dict[str, list[dict[str, Any]]] = {reason: [] for reason in wanted}
    left = room.total()
    for entry in read_dropped(layout.snapshot_path(snapshot.name)):
        if left == 0:
            break
        if room[entry["reason"]]:
            entries[entry["reason"]].append(entry)
            room[entry["reason"]] -= 1
            left -= 1
    return with_texts(snapshot, (entry for listed in entries.values() for entry in listed))


def with_texts(snapshot: Snapshot, entries: Iterable[dict[str, Any]]) -> list[Drop]:
    drops = [_drop(snapshot.manifest.get("source"), dict(entry)) for entry in entries]
    by_row: dict[tuple[str, int], Document] = {}
    for name in {drop.origin.source for drop in drops}:
        if source := _if_here(name):
            rows = (drop.row for drop in drops if drop.origin.source == name and drop.row is not None)
            by_row |= {(name, row): document for row, document in documents_at(source, rows).items()}
    origins = {drop.origin for drop in drops if drop.row is None} | {d.matched for d in drops if d.matched}
    by_origin = _documents_by_origin(origins)

    def completed(drop: Drop) -> Drop:
        document = (
            by_origin.get(drop.origin) if drop.row is None else by_row.get((drop.origin.source, drop.row))
        )
        if document and _place(document.origin) != _place(drop.origin):  # the source was built again
            document = None
        return replace(
            drop,
            origin=document.origin if document else drop.origin,
            document=document,
            matched_document=by_origin.get(drop.matched) if drop.matched else None,
        )

    return list(map(completed, drops))


def _drop(source: str | None, entry: dict[str, Any]) -> Drop:
    source = entry.pop("source", source)  # a mix names it in each entry
    origin, matched = Origin(source, entry.pop("file"), entry.pop("line")), entry.pop("matched", None)
    return Drop(entry.pop("reason"), entry.pop("row", None), origin, entry, matched and Origin(**matched))


def _documents_by_origin(origins: set[Origin]) -> dict[Origin, Document]:
    found: dict[Origin, Document] = {}
    for name, group in groupby(sorted(origins, key=lambda each: each.source), key=lambda each: each.source):
        if snapshot := _if_here(name):
            documents = documents_from(snapshot, set(map(_place, group)))
            found |= {Origin(name, *place): document for place, document in documents.items()}
    return found


def _place(origin: Origin) -> Place:
    return origin.file, origin.line


def _if_here(source: str) -> Snapshot | None:
    folder = layout.snapshot_path(source)
    return open_snapshot(folder) if (folder / MANIFEST).is_file() else None
