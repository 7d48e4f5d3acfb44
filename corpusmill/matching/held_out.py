"""Set held-out documents aside, and keep them out of every mix, artifact and tokenizer.

The stage `held_out` sets them aside with `write_held_out`. Every other stage opens them with `load_held_out`,
and then either reads its source through `HeldOut.keep_out`, or applies a `Screen` to the pieces that it reads
anyway. leaks.py decides what is too like them, and docs/reference/mixing.md gives the rule.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.chat.chat import text_of_turns
from corpusmill.core import layout
from corpusmill.core.arrays import Ids, Texts, as_text_array, to_arrow
from corpusmill.core.documents import CHAT, Tally, Turn
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import read_json, require
from corpusmill.core.snapshots import Piece, Snapshot, open_snapshot
from corpusmill.matching.leaks import HeldTexts, Likeness
from corpusmill.settings.params import Params
from corpusmill.settings.scored import sets_text_aside

# Each likeness that drops a document, and the reason under which it is counted.
REASONS = {
    Likeness.SAME: "held_out",
    Likeness.NEAR: "near_held_out",
    Likeness.CONTAINS: "contains_held_out",
}
COMPARED = ["text", "turns", CHAT]  # the columns that are searched, where a table has them

_LABELS = frozenset({"role", "type", "id", "tool_call_id"})  # keys in `chat` whose values are not its text


def load_held_out(params: Params) -> "HeldOut":
    """Open what the stage `held_out` set aside. It is empty if params.yaml has no such section."""
    # `auto` takes nothing from a source of one document.
    names = [
        name
        for name, count in params.held_out.items()
        if count != "auto" or (require(layout.HELD_OUT) / name).exists()
    ]
    return open_held_out(layout.HELD_OUT, names)


def load_scored(params: Params) -> "HeldOut":
    """Open all that a model is scored on: `held_out`, the test split and every set's validation text."""
    set_aside: dict[str, dict[str, Snapshot]] = {}
    # A project of an earlier release has no record, and has set nothing aside.
    if sets_text_aside(params) and layout.SET_ASIDE_RECORD.exists():
        for name in read_json(layout.SET_ASIDE / layout.SET_ASIDE_LIST)["snapshots"]:
            set_name, _, source = name.partition("/")
            set_aside.setdefault(set_name, {})[source] = open_snapshot(layout.SET_ASIDE / name)
    return HeldOut(load_held_out(params).snapshots, set_aside)


def open_held_out(folder: Path, names: Sequence[str]) -> "HeldOut":
    return HeldOut({name: open_snapshot(require(folder / name)) for name in sorted(names)})


@dataclass(frozen=True)
class HeldOut:
    """A project's scored documents. There may be none."""

    snapshots: dict[str, Snapshot] = field(default_factory=dict)  # those of `held_out`, by their source
    set_aside: dict[str, dict[str, Snapshot]] = field(default_factory=dict)  # by their set, then their source

    def __bool__(self) -> bool:
        return any(self.sets.values())

    @property
    def sets(self) -> dict[str, dict[str, Snapshot]]:
        """Each set's snapshots by source. The sets have names such as `held_out`, `test` and `shards.web`."""
        return {"held_out": self.snapshots, **self.set_aside}

    @property
    def scored(self) -> list[Snapshot]:
        """The snapshots of all the sets."""
        return [snapshot for sources in self.sets.values() for snapshot in sources.values()]

    @property
    def sha256(self) -> str:
        hashes = sorted(snapshot.manifest["sha256"] for snapshot in self.scored)
        return hashlib.sha256("".join(hashes).encode()).hexdigest()

    def as_metrics(self) -> dict[str, str]:
        """Return the key by which an output records the held-out text that it was kept from."""
        return {"held_out_sha256": self.sha256} if self else {}

    def drop_metrics(self, drops: Tally) -> dict[str, Any]:
        """Return the metrics of a stage whose only drops are the ones that `keep_out` counted."""
        return {"dropped": drops.as_metrics()["dropped"], **self.as_metrics()} if self else {}

    @cached_property
    def screen(self) -> "Screen":
        """The screen for these documents. Its index is built on first use."""
        if not self:
            return Screen()
        texts = [_held_texts(snapshot) for snapshot in self.scored]
        return Screen(HeldTexts.of(pa.concat_arrays(texts)))

    def screen_for(self, source: Snapshot) -> "Screen":
        """Return `screen`, or one that passes all if `source` is a mix that has been through it."""
        return Screen() if source.manifest.get("held_out_sha256") == self.sha256 else self.screen

    def keep_out(self, source: Snapshot, tally: Tally | None = None, *, head: int | None = None) -> Snapshot:
        """Return a view of `source` without the held-out documents and their near copies.

        No text is copied. The drops go into the view's manifest, and into `tally` as both read and dropped.
        With `head`, the view is the first `head` documents that are left, and the rest of the source is not
        read.
        """
        screen = self.screen_for(source)
        if screen.held is None:
            return source.head(head)
        drops, pieces, count = Tally(), [], 0
        found = source.map(partial(_piece_likeness, screen), f"held-out text in {source.name}")
        for piece, likeness in zip(source.pieces, found, strict=True):
            rows = np.flatnonzero(~is_dropped(likeness))
            if head is not None:
                rows = rows[: head - count]
            if len(rows):
                pieces.append(_PieceSubset(piece.path, count, len(rows), whole=piece, rows=rows))
            count += len(rows)
            if count == head and len(rows):
                likeness = likeness[: rows[-1]]  # what follows the last document counts as not read
            count_drops(likeness, drops)
            if count == head:
                break
        if not pieces:
            raise all_held_out(source.name)
        drops.read = drops.dropped.total()
        if tally is not None:
            tally.add(drops)
        dropped = dict(sorted((Counter(source.manifest["dropped"]) + drops.dropped).items()))
        counts = {"kept": source.manifest["kept"] - drops.read, "dropped": dropped}
        return replace(source, manifest=source.manifest | counts | self.as_metrics(), pieces=tuple(pieces))


NOTHING_HELD_OUT = HeldOut()


@dataclass(frozen=True)
class Screen:
    """The held-out rule for one piece at a time. It pickles, so it can go to any worker."""

    held: HeldTexts | None = None

    def of_texts(self, texts: Texts) -> NDArray[np.uint8]:
        """Return the `Likeness` of each text, for `is_dropped` and `count_drops`."""
        return np.zeros(len(texts), np.uint8) if self.held is None else self.held.likeness(texts)

    def of_documents(self, table: pa.Table) -> NDArray[np.uint8]:
        """Return each document's highest `Likeness`, over its text and all else that a chat trains on."""
        likeness = self.of_texts(table["text"])
        if self.held is not None and (others := list(_other_texts(table))):
            rows, texts = zip(*others, strict=True)
            np.maximum.at(likeness, np.array(rows), self.of_texts(texts))
        return likeness


def is_dropped(likeness: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Flag the documents that are too like held-out text to train on."""
    return likeness > Likeness.SOME


def count_drops(likeness: NDArray[np.uint8], tally: Tally) -> None:
    """Count the dropped documents in `tally`, by their reasons."""
    for level, reason in REASONS.items():
        tally.drop(reason, int(np.count_nonzero(likeness == level)))


def all_held_out(source: str) -> CorpusmillError:
    """Return the error for a source of which nothing is left to train on."""
    return CorpusmillError(
        f"params.yaml: held_out leaves nothing of {source} to train on, as each of its documents is held out "
        "or near one that is. Hold out fewer documents, or train on another source."
    )


@dataclass(frozen=True, kw_only=True)
class _PieceSubset(Piece):
    """Some rows of a piece."""

    whole: Piece
    rows: Ids

    def read(self, columns: Sequence[str] | None = None) -> pa.Table:
        table = self.whole.read(columns)
        return table if self.documents == len(table) else table.take(to_arrow(self.rows[: self.documents]))

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(_PieceSubset, whole=self.whole, rows=self.rows), (
            self.path,
            self.first,
            self.documents,
        )


def _piece_likeness(screen: Screen, piece: Piece) -> NDArray[np.uint8]:
    return screen.of_documents(piece.read(COMPARED))


def _held_texts(snapshot: Snapshot) -> pa.Array:
    """Return the texts to search for. A system turn that several documents share is no secret, and goes."""
    rows = [row for piece in snapshot.pieces for row in piece.read(COMPARED).to_pylist()]
    uses = Counter(
        text
        for row in rows
        for text in {turn["content"] for chat in _chats(row) for turn in chat if _is_system(turn)}
    )
    texts = []
    for row in rows:
        if row["text"] != text_of_turns(row["turns"] or []):
            texts.append(row["text"])
        for chat in _chats(row):
            own = [turn for turn in chat if not _is_system(turn) or uses[turn["content"]] == 1]
            texts.append(text_of_turns(own or chat))
    return as_text_array(texts)


def _other_texts(table: pa.Table) -> Iterator[tuple[int, str]]:
    """Yield each row's chats, with and without their system turns, and all the strings in its `chat` cell."""
    table = table.select([name for name in COMPARED if name in table.column_names])
    if all(column.null_count == len(table) for column in table.columns[1:]):
        return
    for number, row in enumerate(table.to_pylist()):
        texts = {"\n".join(_strings(json.loads(row[CHAT])))} if row.get(CHAT) else set()
        for chat in _chats(row):
            spoken = [turn for turn in chat if not _is_system(turn)]
            texts |= {text_of_turns(chat), text_of_turns(spoken or chat)}
        yield from ((number, text) for text in texts - {row["text"]})


def _chats(row: dict[str, Any]) -> list[list[Turn]]:
    """Return a document's turns, and those of each side of its preference pair."""
    cell = json.loads(row.get(CHAT) or "{}")
    chats = [row.get("turns"), *(cell[side]["turns"] for side in ("chosen", "rejected") if side in cell)]
    return [chat for chat in chats if chat]


def _is_system(turn: Turn) -> bool:
    return turn["role"] == "system"


def _strings(value: Any) -> Iterator[str]:
    """Yield the strings in a JSON value, without labels such as roles and ids."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        yield from _strings([item for key, item in value.items() if key not in _LABELS])
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item)
