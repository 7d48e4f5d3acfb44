"""Excerpts of a snapshot: the documents as they were before any tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import pyarrow as pa

from corpusmill.audit.documents import Document, documents_at, documents_in
from corpusmill.audit.show.excerpts import Excerpt
from corpusmill.audit.show.pattern import Pattern
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import require
from corpusmill.core.parallel import thread_map
from corpusmill.core.progress import progress
from corpusmill.core.snapshots import Piece, Snapshot, open_snapshot

CHARACTERS_PER_TOKEN = 4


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
        documents = documents_at(self.snapshot, indices)
        return [self._excerpt(row, document, [document.text]) for row, document in documents.items()]

    def find(self, text: str, *, ignore_case: bool, limit: int, context: int) -> tuple[int, list[Excerpt]]:
        search = partial(self._search, Pattern.of(text, ignore_case=ignore_case), limit, context)
        total, excerpts, pieces = 0, list[Excerpt](), self.snapshot.pieces
        with progress(self.name, total=len(self.snapshot)) as bar:
            for piece, (count, found) in zip(pieces, thread_map(search, pieces), strict=True):
                total, excerpts = total + count, [*excerpts, *found][:limit]
                bar.update(piece.documents)
        return total, excerpts

    def _search(self, pattern: Pattern, limit: int, context: int, piece: Piece) -> tuple[int, list[Excerpt]]:
        reach, excerpts = context * CHARACTERS_PER_TOKEN, []
        count, spans = pattern.search(piece.texts().view(pa.large_binary()), limit)
        documents = (
            documents_in(self.snapshot.name, piece.read(), [span[0] for span in spans]) if spans else []
        )
        for (row, start, stop), document in zip(spans, documents, strict=True):
            text = document.text.encode()
            before, match, after = (part.decode() for part in (text[:start], text[start:stop], text[stop:]))
            parts = [before[max(0, len(before) - reach) :], match, after[:reach]]
            cut = len(before) > reach, len(after) > reach
            excerpts.append(replace(self._excerpt(piece.first + row, document, parts), cut=cut))
        return count, excerpts

    def _excerpt(self, row: int, document: Document, parts: list[str]) -> Excerpt:
        pieces = [part.encode() for part in parts]
        return Excerpt(
            self.name,
            None,
            self.unit,
            row,
            document.origin,
            pieces,
            marked=range(1, 2),
            columns=document.columns,
        )
