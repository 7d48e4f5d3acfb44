"""Read a mix's source once: judge every document, and count and set aside those that the mix may take.

A source's deck is its documents in seeded order, and the mix takes them from the top. Counting tokens is the
slow part, so the deck is counted only as deep as the source's quota should reach.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids, Texts, text_buffers, to_arrow, to_numpy
from corpusmill.core.held_out import REASONS, Screen, is_dropped
from corpusmill.core.origins import MIXED_FROM
from corpusmill.core.snapshots import Piece, Snapshot
from corpusmill.curate.copies import Fingerprints, fingerprints
from corpusmill.mix.plan import TYPICAL_OF, deck_keys
from corpusmill.mix.spill import ROW_BYTES, Spill
from corpusmill.tokens.tokenizer import Tokenizer

# A document's verdict is its place in this list.
VERDICTS = ["kept", *REASONS.values(), "exact_duplicate", "near_duplicate", "no_tokens"]
KEPT = 0

_SHINGLE_WORDS = 5  # as in a curated source
_MARGIN = 1.03  # on an estimate of how deep a quota reaches; falling short costs another read
_SPARE_DOCUMENTS = 3 * TYPICAL_OF
_BUCKETS_BYTES = 48 << 20  # of one bucket of each source, together
_LEAST_BUCKET_BYTES = 2 << 20


@dataclass(frozen=True)
class _Reading:
    """What one read of a source does."""

    source: str
    seed: int
    depths: tuple[float, float]  # it counts the documents between these parts of the deck
    tokenizer: Tokenizer | None
    screen: Screen
    dedup: str | None


@dataclass(frozen=True)
class _Findings:
    text_bytes: Ids
    likeness: NDArray[np.uint8]
    prints: Fingerprints | None  # of the documents that are not held out
    rows: Ids  # those that were counted, from the top of the deck
    depths: NDArray[np.float64]
    sizes: Ids
    table: pa.Table


class Survey:
    """What is known of each document of one source."""

    def __init__(
        self,
        name: str,
        source: Snapshot,
        folder: Path,
        share: Fraction,
        *,
        seed: int,
        tokenizer: Tokenizer | None,
    ) -> None:
        self.name, self.source, self.spill = name, source, Spill(folder, len(source))
        self.verdicts = np.zeros(len(source), np.uint8)
        self.text_bytes = np.zeros(len(source), np.uint32)
        self.sizes = np.zeros(len(source), np.uint32)  # 0 where it is dropped or not counted
        self.depth = 0.0  # the part of the deck that is counted
        self._seed, self._tokenizer = seed, tokenizer
        stored = source.manifest["text_bytes"] + ROW_BYTES * len(source)
        self._buckets = math.ceil(stored / max(share * _BUCKETS_BYTES, _LEAST_BUCKET_BYTES))

    def read(self, depth: float, screen: Screen, dedup: str | None) -> Iterator[tuple[Ids, Fingerprints]]:
        """Count down to `depth`, and yield the rows and fingerprints of all that `screen` passes."""
        reading = _Reading(self.name, self._seed, (self.depth, depth), self._tokenizer, screen, dedup)
        results = self.source.map(partial(_read_piece, reading), f"count {self.name}")
        for piece, found in zip(self.source.pieces, results, strict=True):
            self.text_bytes[piece.first : piece.first + piece.documents] = found.text_bytes
            for likeness, reason in REASONS.items():
                self.drop(piece.first + np.flatnonzero(found.likeness == likeness), reason)
            rows = piece.first + found.rows
            self.sizes[rows] = found.sizes * (self.verdicts[rows] == KEPT)
            self.drop(rows[found.sizes == 0], "no_tokens")
            self.spill.add(found.table, rows, (found.depths * self._buckets).astype(np.int32))
            if found.prints:
                yield piece.first + np.flatnonzero(~is_dropped(found.likeness)), found.prints
        self.spill.flush()
        self.depth = depth

    def drop(self, rows: Ids, reason: str) -> None:
        """The first reason given for a document stands."""
        self.verdicts[rows[self.verdicts[rows] == KEPT]] = VERDICTS.index(reason)
        self.sizes[rows] = 0

    def guess_total(self, sample: list[str]) -> int:
        """The source's size, from a sample of its texts."""
        ratio = int(_sizes(sample, self._tokenizer).sum()) / max(1, len(text_buffers(sample)[0]))
        return math.ceil(ratio * int(self.source.manifest["text_bytes"]))

    def estimated_total(self) -> int:
        """The size of all that the mix may take. It is exact if the whole deck is counted."""
        return math.ceil(int(self.sizes.sum()) / Fraction(self.depth))

    def covers(self, quota: Fraction) -> bool:
        """Whether counting more could not change what this quota takes."""
        spare = int(self.sizes.sum()) - quota
        is_enough = spare >= 2 * int(self.sizes.max()) and np.count_nonzero(self.sizes) >= TYPICAL_OF
        return self.depth == 1 or bool(is_enough)

    def depth_for(self, quota: Fraction, total: int) -> float:
        """How deep to count for a quota, if the source has about `total`."""
        needed = float(quota + 2 * int(self.sizes.max())) / total if total else 1
        return min(1.0, max(needed, self.depth) * _MARGIN + _SPARE_DOCUMENTS / len(self.source))


def _read_piece(reading: _Reading, piece: Piece) -> _Findings:
    table = piece.read()
    table = table.select([name for name in table.column_names if name != MIXED_FROM])
    likeness, prints = reading.screen.of_documents(table), None
    passed = np.flatnonzero(~is_dropped(likeness))
    if reading.dedup:
        compared = table if len(passed) == len(table) else table.take(to_arrow(passed))
        prints = fingerprints(compared, near=reading.dedup == "near", shingle_words=_SHINGLE_WORDS)
    # The top 53 bits, which a float holds exactly, so that no depth is rounded up to 1.
    depths = (deck_keys(reading.seed, reading.source, len(table), start=piece.first) >> np.uint64(11)) / 2**53
    top, bottom = reading.depths
    rows = passed[(top <= depths[passed]) & (depths[passed] < bottom)]
    rows = rows[np.argsort(depths[rows])]
    counted = table.take(to_arrow(rows))
    text_bytes = to_numpy(pc.binary_length(table["text"]))
    sizes = _sizes(counted["text"], reading.tokenizer)
    return _Findings(text_bytes, likeness, prints, rows, depths[rows], sizes, counted)


def _sizes(texts: Texts, tokenizer: Tokenizer | None) -> Ids:
    """Bytes, or tokens as shards hold them: with a delimiter, and none for a text that gives no others."""
    if tokenizer is None or len(texts) == 0:
        return np.diff(text_buffers(texts)[1])
    lengths = tokenizer.encode(texts).lengths
    return lengths + (lengths > 0)
