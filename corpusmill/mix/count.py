"""Read a mix's source once: judge every document, and count and spool those that the mix may take.

A mix takes a source's documents in shuffled order. A document's depth is its place in that order, from 0 to
1. Counting tokens is the slow part, so a source is counted only as deep as its quota should reach.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from corpusmill.chat.roles import ChatWriter
from corpusmill.core.arrays import Ids, Texts, text_buffers, to_arrow, to_numpy
from corpusmill.core.memo import NO_MEMO, Memo
from corpusmill.core.origins import MIXED_FROM
from corpusmill.core.outlines import outlined
from corpusmill.core.snapshots import Piece, Snapshot
from corpusmill.curate.dedup import Fingerprints, fingerprints
from corpusmill.matching.held_out import Screen, is_dropped
from corpusmill.mix.ids import PieceEncoder, as_documents
from corpusmill.mix.plan import TYPICAL_OF, overall_shares, shuffle_keys
from corpusmill.mix.spool import DOCUMENT_BYTES, DocumentSpool
from corpusmill.settings.mixed import MixedSource
from corpusmill.settings.sources import CuratedSource
from corpusmill.tokens.tokenizer import Tokenizer

KEPT = 0  # a document's verdict is its place in its scan's `reasons`

_SHINGLE_WORDS = CuratedSource.model_fields["shingle_words"].default
_MARGIN = 1.03  # on an estimate of how deep a quota reaches; falling short costs another read
_SPARE_DOCUMENTS = 3 * TYPICAL_OF  # counted beyond the estimate, so that the typical size is known
_BUCKETS_BYTES = 32 << 20  # of one bucket of each source, together
_LEAST_BUCKET_BYTES = 2 << 20


@dataclass(frozen=True)
class _Pass:
    """The work of one read of a source, as a worker gets it."""

    source: str
    seed: int
    depths: tuple[float, float]  # it counts the documents between these depths
    tokenizer: Tokenizer | None
    chats: ChatWriter | None
    screen: Screen
    dedup: str | None

    @cached_property
    def judgements(self) -> Memo:
        """The memo of `_judged`, in the process that does the work."""
        return Memo(_judged, self.screen, self.dedup) if self.screen.held or self.dedup else NO_MEMO

    @cached_property
    def encoder(self) -> PieceEncoder | None:
        """The encoder of texts that shards take as they are."""
        return PieceEncoder(self.tokenizer) if self.tokenizer and not self.chats else None


@dataclass(frozen=True)
class _PieceScan:
    """What a pass found in one piece."""

    text_bytes: Ids
    likeness: NDArray[np.uint8]
    prints: Fingerprints | None  # of the documents that are not held out
    rows: Ids  # those that were counted, in shuffled order
    depths: NDArray[np.float64]
    sizes: Ids
    table: pa.Table
    ids: pa.Table | None  # as `as_documents` gives them


class SourceScan:
    """The verdict on each document of one source, and the sizes and spool of those that are counted."""

    def __init__(
        self,
        name: str,
        source: Snapshot,
        settings: MixedSource,
        tokenizer: Tokenizer | None,
        chats: ChatWriter | None,
        scratch: Path,
    ) -> None:
        self.name, self.source = name, source
        self.spool = DocumentSpool(scratch / name, len(source), compressed=settings.compress)
        self.id_spool = None
        if tokenizer and not chats:  # Shards write chats themselves, to count what a template loses.
            self.id_spool = DocumentSpool(scratch / f"{name} ids", len(source))
        self.reasons = ["kept"]
        self.verdicts = np.zeros(len(source), np.uint8)
        self.text_bytes = np.zeros(len(source), np.uint32)
        self.sizes = np.zeros(len(source), np.uint32)  # 0 where it is dropped or not counted
        self.depth = 0.0  # the part of the shuffled order that is counted
        self._seed, self._tokenizer = settings.seed, tokenizer
        self._chats = chats if chats and (source.has_chats or chats.is_named) else None
        stored = source.manifest["text_bytes"] + DOCUMENT_BYTES * len(source)
        share = overall_shares(settings)[name]
        self._buckets = math.ceil(stored / max(share * _BUCKETS_BYTES, _LEAST_BUCKET_BYTES))

    def read(self, depth: float, screen: Screen, dedup: str | None) -> Iterator[tuple[Ids, Fingerprints]]:
        """Count down to `depth`, and yield the rows and fingerprints of all that `screen` passes."""
        this_pass = _Pass(
            self.name, self._seed, (self.depth, depth), self._tokenizer, self._chats, screen, dedup
        )
        holds_gil = self._chats is not None and self._chats.holds_gil
        results = self.source.map(partial(_read_piece, this_pass), f"count {self.name}", holds_gil=holds_gil)
        for piece, found in zip(self.source.pieces, results, strict=True):
            self.text_bytes[piece.first : piece.first + piece.documents] = found.text_bytes
            for likeness, reason in screen.reasons.items():
                self.drop(piece.first + np.flatnonzero(found.likeness == likeness), reason)
            rows = piece.first + found.rows
            self.sizes[rows] = np.where(self.verdicts[rows] == KEPT, found.sizes, 0)
            self.drop(rows[found.sizes == 0], "no_tokens")
            buckets = (found.depths * self._buckets).astype(np.int32)
            self.spool.add(found.table, rows, buckets)
            if self.id_spool and found.ids is not None:
                self.id_spool.add(found.ids, rows, buckets)
            if found.prints:
                yield piece.first + np.flatnonzero(~is_dropped(found.likeness)), found.prints
        for spool in filter(None, (self.spool, self.id_spool)):
            spool.flush()
        self.depth = depth

    def drop(self, rows: Ids, reason: str) -> None:
        """Drop these documents. The first reason given for a document stands."""
        if reason not in self.reasons:
            self.reasons.append(reason)
        self.verdicts[rows[self.verdicts[rows] == KEPT]] = self.reasons.index(reason)
        self.sizes[rows] = 0

    def guess_total(self, sample: list[str]) -> int:
        """Guess the source's size from a sample of its texts."""
        ratio = int(_sizes(sample, self._tokenizer).sum()) / max(1, len(text_buffers(sample)[0]))
        return math.ceil(ratio * int(self.source.manifest["text_bytes"]))

    def estimated_total(self) -> int:
        """Estimate the size of all that the mix may take. It is exact at a depth of 1."""
        return math.ceil(int(self.sizes.sum()) / Fraction(self.depth))

    def covers(self, quota: Fraction) -> bool:
        """Tell whether counting more could not change what this quota takes."""
        spare = int(self.sizes.sum()) - quota
        is_enough = spare >= 2 * int(self.sizes.max()) and np.count_nonzero(self.sizes) >= TYPICAL_OF
        return self.depth == 1 or bool(is_enough)

    def depth_for(self, quota: Fraction, total: int) -> float:
        """Choose how deep to count for a quota, if the source's size is about `total`."""
        needed = float(quota + 2 * int(self.sizes.max())) / total if total else 1
        return min(1.0, max(needed, self.depth) * _MARGIN + _SPARE_DOCUMENTS / len(self.source))


def _read_piece(this_pass: _Pass, piece: Piece) -> _PieceScan:
    detached = piece.detached()
    table = detached.read()
    judge = partial(_judged, this_pass.screen, this_pass.dedup, table)
    likeness, prints = this_pass.judgements.apply(lambda _: judge(), detached)
    table = table.select([name for name in table.column_names if name != MIXED_FROM])
    passed = np.flatnonzero(~is_dropped(likeness))
    # The top 53 bits, which a float holds exactly, so that no depth is rounded up to 1.
    depths = (
        shuffle_keys(this_pass.seed, this_pass.source, len(table), start=piece.first) >> np.uint64(11)
    ) / 2**53
    top, bottom = this_pass.depths
    rows = passed[(top <= depths[passed]) & (depths[passed] < bottom)]
    rows = rows[np.argsort(depths[rows])]
    counted = table.take(to_arrow(rows))
    text_bytes = to_numpy(pc.binary_length(table["text"]))
    ids = this_pass.encoder.encode(detached, rows, counted["text"]) if this_pass.encoder else None
    sizes = (
        sizes_of(counted, this_pass.tokenizer, this_pass.chats)
        if ids is None
        else _with_delimiter(ids.lengths)
    )
    stored = None if ids is None else outlined(as_documents(ids))
    return _PieceScan(text_bytes, likeness, prints, rows, depths[rows], sizes, outlined(counted), stored)


def _judged(
    screen: Screen, dedup: str | None, table: pa.Table
) -> tuple[NDArray[np.uint8], Fingerprints | None]:
    """Return each document's likeness to scored text, and the fingerprints of those that it leaves."""
    likeness = screen.of_documents(table)
    if not dedup:
        return likeness, None
    passed = np.flatnonzero(~is_dropped(likeness))
    compared = table if len(passed) == len(table) else table.take(to_arrow(passed))
    return likeness, fingerprints(compared, near=dedup == "near", shingle_words=_SHINGLE_WORDS)


def sizes_of(table: pa.Table, tokenizer: Tokenizer | None, chats: ChatWriter | None) -> Ids:
    """Count each document's bytes, or its tokens as shards hold them, with a chat's roles."""
    return _with_delimiter(chats.lengths(table)) if chats and len(table) else _sizes(table["text"], tokenizer)


def _sizes(texts: Texts, tokenizer: Tokenizer | None) -> Ids:
    """Count bytes, or tokens as shards hold them."""
    if tokenizer is None or len(texts) == 0:
        return np.diff(text_buffers(texts)[1])
    return _with_delimiter(tokenizer.encode(texts).lengths)


def _with_delimiter(lengths: Ids) -> Ids:
    """Add the delimiter to each document that has other tokens."""
    return np.where(lengths > 0, lengths + 1, 0)
