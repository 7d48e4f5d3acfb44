"""From a source to the documents of a shard set: leave out the held-out ones, encode and delimit the rest."""

from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np
import pyarrow as pa

from corpusmill.core.arrays import Ids, Ragged, to_arrow
from corpusmill.core.counts import Tally
from corpusmill.core.held_out import COMPARED, Screen, count_drops, is_dropped
from corpusmill.core.origins import MIXED_FROM, origins_of
from corpusmill.core.snapshots import Piece, Snapshot
from corpusmill.corpora.shard_formats import ShardFormat
from corpusmill.corpora.streams import Stream
from corpusmill.tokens.tokenizer import Tokenizer


class ChatEncoder(Protocol):
    """Encodes chats with their roles, and other documents as plain text."""

    @property
    def holds_gil(self) -> bool: ...

    def documents(self, table: pa.Table, tally: Tally) -> tuple[Ids, Ragged]:
        """The rows that it could encode, and their ids. It counts the others as dropped."""


@dataclass(frozen=True)
class ShardEncoder:
    tokenizer: Tokenizer
    format: ShardFormat
    chats: ChatEncoder | None

    def parts(
        self, source: Snapshot, screen: Screen, tally: Tally, label: str
    ) -> Generator[Stream, None, None]:
        """Each piece's documents. `tally` counts those that are left out, as read and as dropped."""
        holds_gil = self.chats is not None and self.chats.holds_gil
        encoded = source.map(partial(self._encode, source.name, screen), label, holds_gil=holds_gil)
        with closing(encoded):
            for part, drops in encoded:
                tally.add(drops)
                if len(part.documents):
                    yield part

    def _encode(self, source: str, screen: Screen, piece: Piece) -> tuple[Stream, Tally]:
        drops = Tally()
        is_plain = screen.held is None and self.chats is None
        table = piece.read([*(["text"] if is_plain else COMPARED), "file", "line", MIXED_FROM])
        if table[MIXED_FROM].null_count:  # not from a mix
            table = table.drop_columns([MIXED_FROM])
        likeness = screen.of_documents(table)
        count_drops(likeness, drops)
        table = _with_rows(table, np.flatnonzero(~is_dropped(likeness)))
        if self.chats is None:
            encoded = self.tokenizer.encode(table["text"])
        else:
            rows, encoded = self.chats.documents(table, drops)
            table = _with_rows(table, rows)
        ids = encoded.ids.astype(self.format.dtype(self.tokenizer.vocab_size), copy=False)
        documents = Ragged(ids, encoded.offsets).delimited(
            self.tokenizer.eos_id, before=self.format.delimiter_first
        )
        origins = origins_of(source, table, documents.lengths)
        if self.format.needs_text:
            origins = origins.append_column("text", table["text"])
        part = Stream(documents, origins).without_empty(drops)
        drops.read = drops.dropped.total()
        return part, drops


def _with_rows(table: pa.Table, rows: Ids) -> pa.Table:
    return table if len(rows) == len(table) else table.take(to_arrow(np.asarray(rows, np.int64)))
