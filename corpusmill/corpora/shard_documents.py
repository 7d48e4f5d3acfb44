"""From a source to the documents of a shard set: leave out the held-out ones, encode and delimit the rest."""

from collections.abc import Callable, Generator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from corpusmill.core.arrays import Ids, Ragged, to_arrow
from corpusmill.core.counts import Tally
from corpusmill.core.held_out import COMPARED, Screen, count_drops, is_dropped
from corpusmill.core.origins import MIXED_FROM, origins_of
from corpusmill.core.snapshots import PIECE_BYTES, Piece, Snapshot
from corpusmill.corpora.shard_formats import ShardFormat
from corpusmill.corpora.streams import Stream
from corpusmill.tokens.tokenizer import Tokenizer

Result = TypeVar("Result")

_HUGE_BYTES = 2 * PIECE_BYTES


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
        encode = partial(self._encode, source.name, screen)
        encoded = source.map(partial(_unless_among, _huge_pieces(source), encode), label, holds_gil=holds_gil)
        with closing(encoded):
            for piece, result in zip(source.pieces, encoded, strict=True):
                part, drops = result or encode(piece)  # a huge piece is encoded here, alone, to save memory
                tally.add(drops)
                if len(part.documents):
                    yield part
                del part  # free its ids before the next piece is encoded

    def _encode(self, source: str, screen: Screen, piece: Piece) -> tuple[Stream, Tally]:
        drops = Tally()
        is_plain = screen.held is None and self.chats is None
        table = piece.read([*(["text"] if is_plain else COMPARED), "file", "line", MIXED_FROM])
        if table[MIXED_FROM].null_count:  # not from a mix
            table = table.drop_columns([MIXED_FROM])
        likeness = screen.of_documents(table)
        count_drops(likeness, drops)
        table = _with_rows(table, np.flatnonzero(~is_dropped(likeness)))
        dtype, before = self.format.dtype(self.tokenizer.vocab_size), self.format.delimiter_first
        if self.chats is None:
            documents = self.tokenizer.encode_delimited(table["text"], dtype, before=before)
        else:
            rows, encoded = self.chats.documents(table, drops)
            table = _with_rows(table, rows)
            documents = encoded.astype(dtype).delimited(self.tokenizer.eos_id, before=before)
        origins = origins_of(source, table, documents.lengths)
        if self.format.needs_text:
            origins = origins.append_column("text", table["text"])
        part = Stream(documents, origins).without_empty(drops)
        drops.read = drops.dropped.total()
        return part, drops


def _huge_pieces(source: Snapshot) -> set[Path]:
    """Those that a very long document makes several times the usual size."""
    huge = set[Path]()
    if 2 ** len(source.manifest.get("length_histogram", ())) > _HUGE_BYTES:
        for piece in source.pieces:
            with suppress(OSError, pa.ArrowException):  # reading the piece gives the better error
                if pq.read_metadata(piece.path).row_group(0).total_byte_size > _HUGE_BYTES:
                    huge.add(piece.path)
    return huge


def _unless_among(paths: set[Path], work: Callable[[Piece], Result], piece: Piece) -> Result | None:
    return None if piece.path in paths else work(piece)


def _with_rows(table: pa.Table, rows: Ids) -> pa.Table:
    return table if len(rows) == len(table) else table.take(to_arrow(np.asarray(rows, np.int64)))
