"""Compare two snapshots of a source by the text of their documents."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.audit.diff.rows import Change, Example, Keys, keys_of, place_of
from corpusmill.audit.documents import documents_at
from corpusmill.core.arrays import text_buffers, to_numpy
from corpusmill.core.order import scramble
from corpusmill.core.parallel import thread_map
from corpusmill.core.progress import progress
from corpusmill.core.snapshots import Piece, Snapshot, open_snapshot
from corpusmill.curate.dropped import read_dropped


def text_keys(texts: "pa.Array | pa.ChunkedArray | list[str]") -> Keys:
    data, offsets = text_buffers(texts)
    return keys_of(data, offsets[:-1], offsets[1:])


def column_keys(column: pa.ChunkedArray) -> Keys:
    """`text_keys` for a column with few distinct values."""
    encoded = pc.dictionary_encode(column.combine_chunks())
    return text_keys(encoded.dictionary)[to_numpy(encoded.indices)]


def place_keys(table: pa.Table) -> Keys:
    return scramble(column_keys(table["file"]) + to_numpy(table["line"]).astype(np.uint64))


@dataclass
class Documents:
    folder: Path

    @cached_property
    def _snapshot(self) -> Snapshot:
        return open_snapshot(self.folder)

    @cached_property
    def keys(self) -> tuple[Keys, Keys]:
        """Of each document's text, and of its file and line."""
        parts = []
        # Not `Snapshot.map`, which may use a cluster.
        with progress(self.folder.name, total=len(self._snapshot)) as bar:
            for part in thread_map(_piece_keys, self._snapshot.pieces):
                parts.append(part)
                bar.update(len(part[0]))
        texts, places = zip(*parts, strict=True)
        return np.concatenate(texts), np.concatenate(places)

    def texts_at(self, places: Keys) -> Keys:
        """The text key of the document at each place. Sections of one long line count as the first."""
        texts, known = self.keys
        order = np.argsort(known, kind="stable")
        found = order.take(np.searchsorted(known[order], places), mode="clip")
        return np.where(known[found] == places, texts[found], places)

    def example(self, row: int) -> Example:
        document = documents_at(self._snapshot, [row])[row]
        return place_of(document.origin.file, document.origin.line), document.text

    def drop_reason(self, place: str) -> str | None:
        """Why its step dropped the document at `place`, if it did."""
        listed = (each for each in read_dropped(self.folder) if place_of(each["file"], each["line"]) == place)
        return next((each["reason"] for each in listed), None)


def _piece_keys(piece: Piece) -> tuple[Keys, Keys]:
    table = piece.read(["text", "file", "line"])
    return text_keys(table["text"]), place_keys(table)


def document_changes(
    old: Documents, new: Documents, same_input: Callable[[Keys], bool], examples: int
) -> Iterator[str]:
    """A drop reason is kept by place, so it holds only where the step read the same text there both times."""

    def explained(ours: Documents, theirs: Documents, row: int, verb: str) -> Example:
        place, text = ours.example(row)
        reason = theirs.drop_reason(place)
        if reason and same_input(ours.keys[1][row : row + 1]):
            place += f" ({verb}: {reason})"
        return place, text

    change = Change.between(old.keys[0], new.keys[0])
    yield f"documents: {change}"
    yield from change.examples(
        lambda row: explained(old, new, row, "dropped"),
        lambda row: explained(new, old, row, "was dropped"),
        examples,
    )
