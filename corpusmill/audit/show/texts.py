"""Excerpts of a snapshot: the documents as they were before any tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import pyarrow as pa

from corpusmill.audit.show.excerpts import Excerpt
from corpusmill.audit.show.pattern import Pattern
from corpusmill.audit.tracing import Origin
from corpusmill.core.arrays import as_text_array
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import require
from corpusmill.core.parallel import thread_map
from corpusmill.core.progress import progress
from corpusmill.core.snapshots import Piece, Snapshot, open_snapshot

_CHARACTERS_PER_TOKEN = 4
_COLUMNS = ["text", "file", "line"]


@dataclass(frozen=True)
class TextView:
    name: str
    path: Path
    unit = "document"

    @cached_property
    def snapshot(self) -> Snapshot:
        return open_snapshot(require(self.path))

    def count(self, split: str) -> int:
        if split != "train":
            raise CorpusmillError(f"{self.name} has no splits. Leave out --split.")
        return len(self.snapshot)

    def show(self, split: str, indices: Sequence[int], context: int) -> list[Excerpt]:
        """Whole documents."""
        excerpts = []
        for piece in self.snapshot.pieces:
            if rows := [
                index - piece.first for index in indices if 0 <= index - piece.first < piece.documents
            ]:
                table = piece.read(_COLUMNS)
                excerpts += [self._excerpt(piece, table, row, [table["text"][row].as_py()]) for row in rows]
        return excerpts

    def find(self, text: str, *, ignore_case: bool, limit: int, context: int) -> tuple[int, list[Excerpt]]:
        search = partial(self._search, Pattern.of(text, ignore_case=ignore_case), limit, context)
        total, excerpts, pieces = 0, list[Excerpt](), self.snapshot.pieces
        with progress(self.name, total=len(self.snapshot)) as bar:
            for piece, (count, found) in zip(pieces, thread_map(search, pieces), strict=True):
                total, excerpts = total + count, [*excerpts, *found][:limit]
                bar.update(piece.documents)
        return total, excerpts

    def _search(self, pattern: Pattern, limit: int, context: int, piece: Piece) -> tuple[int, list[Excerpt]]:
        table, reach, excerpts = piece.read(_COLUMNS), context * _CHARACTERS_PER_TOKEN, []
        texts = as_text_array(table["text"]).view(pa.large_binary())
        count, spans = pattern.search(texts, limit)
        for row, start, stop in spans:
            text = texts[row].as_py()
            before, match, after = (part.decode() for part in (text[:start], text[start:stop], text[stop:]))
            parts = [before[max(0, len(before) - reach) :], match, after[:reach]]
            excerpts.append(
                self._excerpt(piece, table, row, parts, (len(before) > reach, len(after) > reach))
            )
        return count, excerpts

    def _excerpt(
        self,
        piece: Piece,
        table: pa.Table,
        row: int,
        parts: list[str],
        cut: tuple[bool, bool] = (False, False),
    ) -> Excerpt:
        origin = Origin(self.snapshot.name, table["file"][row].as_py(), table["line"][row].as_py())
        pieces = [part.encode() for part in parts]
        return Excerpt(
            self.name, None, self.unit, piece.first + row, origin, pieces, marked=range(1, 2), cut=cut
        )
