"""Find single documents of a snapshot, and those that a source or a chat set dropped."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from corpusmill.core import layout
from corpusmill.core.arrays import Ids, as_text_array, random_numbers, to_arrow, to_numpy
from corpusmill.core.documents import CHAT, Turn, columns_by_row, join_documents
from corpusmill.core.origins import MIXED_FROM, Origin
from corpusmill.core.snapshots import MANIFEST, Piece, Snapshot, open_source
from corpusmill.curate.drops import read_dropped

Place = tuple[Origin, int | None]  # with the row in that source, where it is known


@dataclass(frozen=True)
class FoundDocument:
    """A document's text, with its origin and the user's columns."""

    text: str
    origin: Origin
    columns: dict[str, Any]
    turns: list[Turn] | None  # of a chat
    chat: str | None  # what a chat has beside its turns, such as a rejected answer, in JSON


@dataclass(frozen=True)
class DroppedDocument:
    """An entry in a step's list of drops, with its text from the source that the step read."""

    reason: str
    row: int | None  # in the source; validation chats and older lists don't have it
    origin: Origin
    details: dict[str, Any]  # what the rule found, such as `found`, `score` or `jaccard`
    matched: Origin | None  # the original of a copy, or the reference
    # These two are None if their snapshot is absent, or was built again without them.
    document: FoundDocument | None = None
    matched_document: FoundDocument | None = None


def table_at(snapshot: Snapshot, rows: Ids, read: Callable[[Piece], pa.Table] = Piece.read) -> pa.Table:
    """Read these rows, which are sorted. Rows past the end are left out."""
    tables = []
    for piece in snapshot.pieces:
        start, stop = np.searchsorted(rows, [piece.first, piece.first + piece.documents])
        if start < stop:
            tables.append(read(piece).take(to_arrow(rows[start:stop] - piece.first)))
    return join_documents(tables) if tables else pa.table({})


def documents_in(source: str, table: pa.Table) -> list[FoundDocument]:
    """Convert a table's rows. A document that came through a mix keeps its earlier origin."""
    return [
        FoundDocument(
            row["text"],
            Origin(row.get(MIXED_FROM) or source, row["file"], row["line"]),
            {name: value for name, value in columns.items() if value is not None},
            row["turns"],
            row.get(CHAT),
        )
        for row, columns in zip(table.to_pylist(), columns_by_row(table), strict=True)
    ]


def documents_at(snapshot: Snapshot, rows: Iterable[int]) -> dict[int, FoundDocument]:
    """Read the documents at these rows, in order. Rows past the end are left out."""
    wanted = sorted(set(rows))
    table = table_at(snapshot, np.array(wanted, np.int64))
    return dict(zip(wanted, documents_in(snapshot.name, table), strict=False))


def draw(count: int, wanted: int, seed: int) -> list[int]:
    """Choose distinct numbers below `count`, sorted. Floyd's method need not list all the numbers."""
    tops, chosen = range(max(0, count - wanted), count), set[int]()
    for top, number in zip(tops, random_numbers(seed, "show", len(tops)).tolist(), strict=True):
        chosen.add(top if number % (top + 1) in chosen else number % (top + 1))
    return sorted(chosen)


def spread_pieces(snapshot: Snapshot, most_bytes: int) -> tuple[Piece, ...]:
    """Return pieces from all over a snapshot, with about this much text at most."""
    step = min(1 + snapshot.manifest["text_bytes"] // most_bytes, len(snapshot.pieces))
    return snapshot.pieces[(step - 1) // 2 :: step]


def masked(texts: Iterable[str], characters: int) -> list[str]:
    """Mask the addresses and phone numbers in the starts of texts, as a page or a log may be passed on."""
    from corpusmill.curate.masking import mask_texts  # It is slow to import, and `show` needs none of it.

    heads = as_text_array([text[: 2 * characters] for text in texts])  # An address at the cut stays whole.
    return [text[:characters] for text in mask_texts(mask_texts(heads, "emails"), "phones").to_pylist()]


@dataclass(frozen=True)
class Drops:
    """The list of what a step or a chat set dropped."""

    folder: Path
    manifest: Mapping[str, Any]

    @cached_property
    def counts(self) -> dict[str, int]:
        """The documents dropped for each reason, in the order that the rules ran."""
        from corpusmill.curate.rules import reason_order  # The rules are slow to import.

        counts = self.manifest["dropped"]
        return {reason: counts[reason] for reason in sorted(counts, key=reason_order) if counts[reason]}

    def first(self, reasons: Iterable[str], limit: int) -> list[DroppedDocument]:
        """Return the first drops under each of these reasons."""
        entries: dict[str, list[dict[str, Any]]] = {reason: [] for reason in reasons}
        room = {reason: min(limit, self.counts[reason]) for reason in entries}
        for entry in takewhile(lambda _: any(room.values()), read_dropped(self.folder)):
            if room.get(entry["reason"]):
                entries[entry["reason"]].append(entry)
                room[entry["reason"]] -= 1
        return self.with_texts(chain.from_iterable(entries.values()))

    def random(self, reasons: Collection[str], count: int, seed: int) -> list[DroppedDocument]:
        """Draw from the listed drops under these reasons."""

        def entries() -> Iterator[dict[str, Any]]:
            return (entry for entry in read_dropped(self.folder) if entry["reason"] in reasons)

        # The manifest also counts drops that are not listed, so the list is counted first.
        chosen = set(draw(sum(1 for _ in entries()), count, seed))
        return self.with_texts(entry for place, entry in enumerate(entries()) if place in chosen)

    def with_texts(self, entries: Iterable[dict[str, Any]]) -> list[DroppedDocument]:
        """Complete entries with their texts, and with those of the documents that they matched."""
        drops = []
        for entry in map(dict, entries):
            source = entry.pop("source", self.manifest.get("source"))  # A mix or a set names it each time.
            origin, matched = Origin(source, entry.pop("file"), entry.pop("line")), entry.pop("matched", None)
            reason, row = entry.pop("reason"), entry.pop("row", None)
            drops.append(DroppedDocument(reason, row, origin, entry, matched and Origin(**matched)))
        places = {(drop.origin, drop.row) for drop in drops}
        found = _documents_from(places | {(drop.matched, None) for drop in drops if drop.matched})
        return [
            replace(
                drop,
                document=(document := found.get((drop.origin, drop.row))),
                origin=document.origin if document else drop.origin,
                matched_document=found.get((drop.matched, None)) if drop.matched else None,
            )
            for drop in drops
        ]


def _documents_from(places: set[Place]) -> dict[Place, FoundDocument]:
    """Read the documents that are here, and that are still where they were when the places were listed."""
    found = {}
    for name in {origin.source for origin, _ in places}:
        if not all((layout.snapshot_path(each) / MANIFEST).is_file() for each in layout.source_names(name)):
            continue
        source, own = open_source(name), [place for place in places if place[0].source == name]
        sought = _rows_from(source, {origin for origin, row in own if row is None})
        rows = {(origin, row): sought.get(origin) if row is None else row for origin, row in own}
        documents = documents_at(source, (row for row in rows.values() if row is not None))
        for place, row in rows.items():
            if row in documents and replace(documents[row].origin, source=name) == place[0]:
                found[place] = documents[row]
    return found


def _rows_from(source: Snapshot, origins: set[Origin]) -> dict[Origin, int | None]:
    """Find the row of each origin. One that several documents share, as a long line's do, has None."""
    rows, lines = dict[Origin, int | None](), [origin.line for origin in origins]
    for piece in source.pieces if origins else ():
        table = piece.read(["file", "line"])
        near = np.flatnonzero(np.isin(to_numpy(table["line"]), lines))
        for row, place in zip(near.tolist(), table.take(to_arrow(near)).to_pylist(), strict=True):
            if (origin := Origin(source.name, **place)) in origins:
                rows[origin] = None if origin in rows else piece.first + row
    return rows
