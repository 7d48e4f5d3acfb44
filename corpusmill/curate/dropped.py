"""Why each document was dropped and what it matched, and the file that lists this."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from corpusmill.core.arrays import Ids, to_arrow
from corpusmill.core.files import atomic_file
from corpusmill.core.origins import origins_of
from corpusmill.core.snapshots import Snapshot

DROPPED = "_dropped.jsonl"  # part of the snapshot's format, whose version is in its manifest

_KEPT = 0
_BATCH = 50_000


class Verdicts:
    """A verdict for each document of a snapshot. The first reason given for one stands."""

    def __init__(self, documents: int) -> None:
        self.reasons = ["kept"]
        self.reason = np.full(documents, _KEPT, np.uint8)  # its place in `reasons`
        self.matched = np.full(documents, -1)  # counting through the source, then the references
        self.similarity = np.zeros(documents, np.float32)

    def drop(self, rows: Ids, reason: str, *, matched: Ids | None = None) -> None:
        new = self.reason[rows] == _KEPT
        self.reason[rows[new]] = self._number(reason)
        if matched is not None:
            self.matched[rows[new]] = matched[new]

    def drop_near(self, copy: int, original: int, similarity: float) -> None:
        self.reason[copy] = self._number("near_duplicate")
        self.matched[copy], self.similarity[copy] = original, similarity

    def drop_exact(self, copies: Ids, originals: Ids) -> None:
        """A copy of a near-duplicate shares its verdict, so that a match is always a kept document."""
        for column in (self.reason, self.matched, self.similarity):
            column[copies] = column[originals]
        self.drop(copies, "exact_duplicate", matched=originals)

    def kept(self) -> Ids:
        return np.flatnonzero(self.reason == _KEPT)

    def counts(self) -> dict[str, int]:
        return dict(zip(self.reasons[1:], np.bincount(self.reason).tolist()[1:], strict=False))

    def _number(self, reason: str) -> int:
        if reason not in self.reasons:
            self.reasons.append(reason)
        return self.reasons.index(reason)


def write_dropped(path: Path, verdicts: Verdicts, snapshots: Sequence[Snapshot]) -> None:
    """One line a dropped document, in reading order. `snapshots` is the source, then the references."""
    origins = _origins(snapshots)
    dropped = np.flatnonzero(verdicts.reason != _KEPT)
    with atomic_file(path) as file:
        for start in range(0, len(dropped), _BATCH):
            rows = dropped[start : start + _BATCH]
            entries: list[dict[str, Any]] = origins.select(["file", "line"]).take(to_arrow(rows)).to_pylist()
            matches = origins.take(to_arrow(np.maximum(verdicts.matched[rows], 0))).to_pylist()
            for row, entry, match in zip(rows.tolist(), entries, matches, strict=True):
                entry["reason"] = verdicts.reasons[verdicts.reason[row]]
                if verdicts.matched[row] >= 0:
                    entry["matched"] = match
                if verdicts.similarity[row]:
                    entry["jaccard"] = round(float(verdicts.similarity[row]), 2)
                file.write(json.dumps(entry).encode() + b"\n")


def _origins(snapshots: Sequence[Snapshot]) -> pa.Table:
    tables = (
        origins_of(snapshot.name, piece.read(["file", "line"]), 0).drop_columns("tokens")
        for snapshot in snapshots
        for piece in snapshot.pieces
    )
    return pa.concat_tables(tables).combine_chunks()
