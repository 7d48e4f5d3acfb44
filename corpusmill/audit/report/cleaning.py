"""What a curated, custom or selected source lost to each rule, with documents from both sides of each cut."""

import heapq
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow.compute as pc

from corpusmill.audit.documents import Document, documents_at
from corpusmill.audit.drops import Drop, drop_counts, first_drops, with_texts
from corpusmill.core.arrays import as_text_array, to_numpy
from corpusmill.core.documents import COLUMN_PREFIX
from corpusmill.core.order import permutation
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import Snapshot
from corpusmill.curate.dropped import read_dropped
from corpusmill.curate.masking import mask_texts
from corpusmill.outputs.tracing import Origin
from corpusmill.project import layout

_PER_SIDE = 2
_CHARACTERS = 400
_LINES = 12


@dataclass(frozen=True)
class Quote:
    origin: Origin
    text: str
    notes: list[str]


@dataclass(frozen=True)
class Cut:
    reason: str
    count: int
    left: int  # documents, after it
    dropped: list[Quote]
    kept: list[Quote]
    kept_label: str


def cuts(snapshot: Snapshot) -> list[Cut]:
    """In the order that the rules ran."""
    counts, left, found = drop_counts(snapshot), snapshot.manifest["read"], []
    if "threshold" in snapshot.manifest:
        drops = _best_dropped(snapshot)
    else:
        drops = first_drops(snapshot, dict.fromkeys(counts, _PER_SIDE))
    sides = {reason: _kept_rows(snapshot, reason) for reason in counts}
    kept = documents_at(snapshot, (row for _, rows in sides.values() for row in rows))
    for reason, count in counts.items():
        left, dropped = left - count, [drop for drop in drops if drop.reason == reason]
        label, rows = sides[reason]
        others = [_quote(kept[row].origin, kept[row], _judged_by(kept[row], reason)) for row in rows]
        if reason.endswith("_duplicate"):
            label = "Their originals"
            others = [_quote(drop.matched, drop.matched_document, {}) for drop in dropped if drop.matched]
        found.append(Cut(reason, count, left, list(map(_quote_drop, dropped)), others, label))
    return found


def _best_dropped(snapshot: Snapshot) -> list[Drop]:
    entries = read_dropped(layout.snapshot_path(snapshot.name))
    return with_texts(snapshot, heapq.nlargest(_PER_SIDE, entries, key=lambda entry: entry["score"]))


def _kept_rows(snapshot: Snapshot, reason: str) -> tuple[str, list[int]]:
    """A label, and kept rows to quote: the nearest to a score's or length's limit, else random ones."""
    if "threshold" in snapshot.manifest:
        column = f"{COLUMN_PREFIX}score"
        scores = thread_map(lambda piece: to_numpy(piece.read([column])[column]), snapshot.pieces)
        return "Kept, with the lowest scores", _lowest(np.concatenate(list(scores)))
    first = snapshot.pieces[0]
    if reason in ("too_short", "too_long"):
        lengths = to_numpy(pc.utf8_length(first.texts()))
        return "Kept, near the limit", _lowest(lengths if reason == "too_short" else -lengths)
    return "Kept", permutation(first.documents, 0, f"report/{reason}")[:_PER_SIDE].tolist()


def _lowest(values: np.ndarray) -> list[int]:
    rows: list[int] = np.argsort(values, kind="stable")[:_PER_SIDE].tolist()
    return rows


def _judged_by(document: Document, reason: str) -> dict[str, Any]:
    """What a rule looked at, where a kept document still shows it."""
    if reason in ("too_short", "too_long"):
        return {"found": f"{len(document.text)} characters"}
    return {name: value for name, value in document.columns.items() if name in reason.split("_")}


def _quote_drop(drop: Drop) -> Quote:
    details = dict(drop.details)
    if drop.matched and not drop.reason.endswith("_duplicate"):
        line = f", line {drop.matched.line}" * bool(drop.matched.line)
        details["matched"] = f"{drop.matched.source}: {drop.matched.file}{line}"
    return _quote(drop.origin, drop.document, details)


def _quote(origin: Origin, document: Document | None, details: dict[str, Any]) -> Quote:
    notes = [
        str(value) if name == "found" else f"{name} {f'{value:.4g}' if isinstance(value, float) else value}"
        for name, value in details.items()
    ]
    # A dropped document never reached the masks, and the page may be passed on. The margin keeps an
    # address at the cut whole until it is masked.
    texts = as_text_array([each[: 2 * _CHARACTERS] for each in [document.text if document else "", *notes]])
    masked = mask_texts(mask_texts(texts, "emails"), "phones").to_pylist()
    text, *notes = map(_shortened, masked)
    return Quote(origin, text, notes)


def _shortened(text: str) -> str:
    head = "\n".join(text[:_CHARACTERS].split("\n")[:_LINES])
    return head if head == text else f"{head} […]"
