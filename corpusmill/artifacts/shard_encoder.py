"""Turn a source's pieces into the delimited ids of shards, without the scored documents."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from corpusmill.artifacts.shard_formats import ShardFormat, ShardPart
from corpusmill.artifacts.streams import rows_of
from corpusmill.chat.chat import with_role_names
from corpusmill.chat.roles import ChatWriter
from corpusmill.core.arrays import Flags, Ids, Ragged, Texts, as_text_array, to_arrow, to_flags
from corpusmill.core.bulk import Bulk
from corpusmill.core.documents import Tally
from corpusmill.core.memo import NO_MEMO, Memo
from corpusmill.core.origins import MIXED_FROM, origins_of
from corpusmill.core.snapshots import PIECE_BYTES, Piece, Snapshot
from corpusmill.matching.held_out import Screen, is_dropped
from corpusmill.matching.passages import COMPARED
from corpusmill.mix.ids import MixIds, PieceEncoder
from corpusmill.readers.formats.text import section_end
from corpusmill.tokens.tokenizer import Tokenizer, count_unknown

_Encoded = tuple[ShardPart, Tally]  # a piece's documents, and the counts of those left out

_HUGE_BYTES = 2 * PIECE_BYTES  # a piece this large is encoded alone
_GOLDEN = 0.6180339887  # whose multiples lie as evenly between 0 and 1 as any can
_LEAST_SHARE = 0.03  # of the limit, for a section of varied length
_FILL = 0.95  # of the limit, since some stretches of a text take more tokens than its mean


@dataclass(frozen=True)
class ShardEncoder:
    """The step from a source's pieces to delimited ids, without the held-out documents."""

    tokenizer: Tokenizer
    format: ShardFormat
    chats: ChatWriter | None
    most_tokens: int | None = None  # of a document, past which it is cut
    screen: Screen = field(default_factory=Screen)
    stored: MixIds | None = None  # the source's ids

    @cached_property
    def _likenesses(self) -> Memo:
        """The memo of the screen, in the process that does the work."""
        return Memo(Screen.of_documents, self.screen) if self.screen.held else NO_MEMO

    @cached_property
    def _texts(self) -> PieceEncoder:
        return PieceEncoder(self.tokenizer)

    def parts(self, source: Snapshot, tally: Tally, label: str) -> Generator[ShardPart, None, None]:
        """Yield each piece's documents. `tally` counts the ones left out, as read and as dropped."""
        holds_gil = self.chats is not None and self.chats.holds_gil
        # A copy has no memo yet, and so can go to any worker.
        work = partial(_unless_among, _huge_pieces(source), partial(replace(self)._encode, source.name))
        with closing(source.map(work, label, holds_gil=holds_gil, is_light=bool(self.stored))) as encoded:
            for piece, result in zip(source.pieces, encoded, strict=True):
                # A huge piece is encoded here, alone, to save memory.
                part, drops = result or self._encode(source.name, piece)
                tally.add(drops)
                if len(part.origins):
                    yield part
                del part  # free its ids before the next piece is encoded

    def _encode(self, source: str, piece: Piece) -> _Encoded:
        drops, screen = Tally(), self.screen
        ids, piece = self.stored.read(piece) if self.stored else None, piece.detached()
        needs_text = ids is None or self.format.needs_text or self.most_tokens
        columns = COMPARED if screen.held or self.chats else ["text"] if needs_text else []
        table = piece.read([*columns, "file", "line", MIXED_FROM])
        rows: Ids = np.arange(len(table))
        if screen.held:
            likeness = self._likenesses.apply(lambda _: screen.of_documents(table), piece)
            screen.count_drops(likeness, drops)
            rows = np.flatnonzero(~is_dropped(likeness))
        table = rows_of(table, rows)
        if ids is not None:
            ids = ids if len(rows) == len(ids) else ids.take(rows)
        elif self.chats:
            rows, ids = self.chats.encode(table, drops)
            table = rows_of(table, rows)
        elif table["text"].nbytes <= _HUGE_BYTES:  # The ids of a larger one are never copied.
            ids = self._texts.encode(piece, rows, table["text"])
        documents = self._delimited(table["text"] if ids is None else ids)
        if self.chats and (self.format.needs_text or self.most_tokens):
            table = with_role_names(table)
        if self.most_tokens and (documents.lengths > self.most_tokens).any():
            table, documents = self._cut(table, documents, self.most_tokens, drops)
        # Text in another script is only a delimiter to a vocab bundle.
        if len(rows := np.flatnonzero(documents.lengths > 1)) < len(documents):
            drops.drop("no_tokens", len(documents) - len(rows))
            table, documents = rows_of(table, rows), documents.take(rows)
        origins = origins_of(source, table, documents.lengths)
        if self.format.needs_text:
            origins = origins.append_column("text", table["text"])
        drops.read = drops.dropped.total()
        return ShardPart(Bulk(documents.ids), origins, count_unknown(self.tokenizer, documents.ids)), drops

    def _delimited(self, documents: "Ragged | Texts") -> Ragged:
        """Return ids or texts as the format's ids, with their delimiters."""
        dtype, before = self.format.dtype(self.tokenizer.vocab_size), self.format.delimiter_first
        if isinstance(documents, Ragged):
            return documents.astype(dtype).delimited(self.tokenizer.eos_id, before=before)
        return self.tokenizer.encode_delimited(documents, dtype, before=before)

    def _cut(self, table: pa.Table, documents: Ragged, most: int, drops: Tally) -> tuple[pa.Table, Ragged]:
        """Put its sections in the place of each long document. Chats that have markers stay whole."""
        has_markers = self.chats is not None and self.chats.encoder is not None
        may_cut = to_flags(table["turns"].is_null()) if has_markers else np.ones(len(table), bool)
        rows, texts, documents = self._in_sections(as_text_array(table["text"]), documents, may_cut, most)
        drops.note("extra_sections", len(rows) - len(table))
        # Scored text that is a small part of a long document can be most of one section.
        sections = np.flatnonzero(np.bincount(rows)[rows] > 1)
        likeness = self.screen.of_texts(texts.take(to_arrow(sections)))
        self.screen.count_drops(likeness, drops)
        kept = np.delete(np.arange(len(rows)), sections[is_dropped(likeness)])
        table = table.select(["file", "line", MIXED_FROM]).take(to_arrow(rows[kept]))
        return table.append_column("text", texts.take(to_arrow(kept))), documents.take(kept)

    def _in_sections(
        self, texts: pa.Array, documents: Ragged, may_cut: Flags, most: int
    ) -> tuple[Ids, pa.Array, Ragged]:
        """Cut texts at natural places until none has over `most` ids, and encode each section by itself.

        Return the row that each document or section came from, its text and its ids, all in the texts' order.
        """
        rows, vary = np.arange(len(texts)), self.format.packs_rows
        while True:
            long = np.flatnonzero((documents.lengths > most) & may_cut[rows])
            wholes = zip(
                texts.take(to_arrow(long)).to_pylist(), documents.lengths[long].tolist(), strict=True
            )
            cut = [list(_sections(text, len(text) * _FILL * most / ids, vary)) for text, ids in wholes]
            if sum(map(len, cut)) == len(long):  # none is left, or only single characters are
                return rows, texts, documents
            sections = as_text_array([section for each in cut for section in each])
            short = np.delete(np.arange(len(rows)), long)
            parents = np.concatenate([short, np.repeat(long, list(map(len, cut)))])
            order = np.argsort(parents, kind="stable")
            places = np.concatenate([short, len(rows) + np.arange(len(sections))])[order]
            texts = pa.concat_arrays([texts, sections]).take(to_arrow(places))
            documents = Ragged.concatenate([documents, self._delimited(sections)]).take(places)
            rows = rows[parents[order]]


def _sections(text: str, longest: float, vary: bool) -> Iterator[str]:
    """Yield sections that add up to the text. With `vary`, their limits are spread evenly up to `longest`."""
    start, share = 0, len(text) * _GOLDEN % 1
    while len(text) - start > max(1, longest):
        share = (share + _GOLDEN) % 1
        end = section_end(text, start, max(1, int(longest * (max(share, _LEAST_SHARE) if vary else 1))))
        yield text[start:end]
        start = end
    yield text[start:]


def _huge_pieces(source: Snapshot) -> set[Path]:
    """Find the pieces that a very long document makes several times the usual size."""
    huge = set[Path]()
    # The histogram's last entry counts the longest documents, which are shorter than this power of two.
    if 2 ** len(source.manifest.get("length_histogram", ())) > _HUGE_BYTES:
        for piece in source.pieces:
            with suppress(OSError, pa.ArrowException):  # reading the piece gives the better error
                if pq.read_metadata(piece.path).row_group(0).total_byte_size > _HUGE_BYTES:
                    huge.add(piece.path)
    return huge


def _unless_among(paths: set[Path], work: Callable[[Piece], _Encoded], piece: Piece) -> _Encoded | None:
    return None if piece.path in paths else work(piece)
