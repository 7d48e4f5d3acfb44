"""Draw passages from a source of any size, in an order that follows from their text.

So candidates that share documents draw the same ones, and what differs between them is what the recipes
changed. Copies of a document are drawn together: a sample repeats itself as much as the whole source does.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids, digests, slices, text_buffers, to_arrow
from corpusmill.core.ngrams import MULTIPLIER, Hashes
from corpusmill.core.order import random_numbers, scramble
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import Piece, Snapshot
from corpusmill.core.words import ranks_within
from corpusmill.evaluate.ngram_model import earlier_copies

# More copies are drawn apart, or a page that fills a tenth of a source would be all of a sample or none.
_COPIES_TOGETHER = 16
_BYTES_AT_ONCE = 1 << 20
FEWEST_DOCUMENTS = 10  # with fewer, an interval has to treat their passages as independent


@dataclass(frozen=True)
class Passages:
    """Passage `i` is part `parts[i]` of the document in row `rows[i]`, cut every `length` bytes."""

    source: Snapshot
    length: int
    rows: Ids
    parts: Ids
    sizes: Ids  # in bytes, give or take a character
    documents: Hashes  # of the whole document's text

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, chosen: slice | Ids | NDArray[np.bool_]) -> "Passages":
        return replace(
            self,
            rows=self.rows[chosen],
            parts=self.parts[chosen],
            sizes=self.sizes[chosen],
            documents=self.documents[chosen],
        )

    @property
    def hashes(self) -> Hashes:
        return scramble(self.documents + self.parts.astype(np.uint64))

    def distinct(self) -> "Passages":
        return self[np.sort(np.unique(self.hashes, return_index=True)[1])]

    def reaching(self, text_bytes: float) -> "Passages":
        """The first passages, up to and with the one that reaches this size."""
        return self[: int(np.searchsorted(np.cumsum(self.sizes), text_bytes)) + 1]

    def read(self) -> pa.Array:
        order = np.lexsort((self.parts, self.rows))
        stored = self[order]
        bounds = np.searchsorted(
            stored.rows, [*(piece.first for piece in self.source.pieces), len(self.source)]
        )
        wanted = [(piece, stored[bounds[n] : bounds[n + 1]]) for n, piece in enumerate(self.source.pieces)]
        texts = thread_map(lambda pair: _read(*pair), [pair for pair in wanted if len(pair[1])])
        return pa.concat_arrays([pa.array([], pa.large_string()), *texts]).take(to_arrow(np.argsort(order)))

    def batches(self, expected_bytes: float) -> Iterator[tuple["Passages", pa.Array]]:
        """The passages with their texts, in order. Each `expected_bytes` cost one pass over the source."""
        rest = self
        while len(rest):
            band = rest.reaching(max(expected_bytes, _BYTES_AT_ONCE))
            rest, texts = rest[len(band) :], band.read()
            while len(band):
                batch = band.reaching(_BYTES_AT_ONCE)
                yield batch, texts[: len(batch)]
                band, texts = band[len(batch) :], texts[len(batch) :]


def shuffled_passages(source: Snapshot, length: int, purpose: str) -> Passages:
    documents, sizes = hashes_and_sizes(source)
    counts = -(-sizes // length)
    rows, parts = np.repeat(np.arange(len(sizes)), counts), ranks_within(counts)
    passages = Passages(
        source, length, rows, parts, np.minimum(sizes[rows] - parts * length, length), documents[rows]
    )
    bundles = (earlier_copies(documents) // _COPIES_TOGETHER).astype(np.uint64)
    keys = scramble(passages.hashes + bundles[rows] * MULTIPLIER + random_numbers(0, purpose, 1))
    return passages[np.argsort(keys, kind="stable")]


def hashes_and_sizes(source: Snapshot) -> tuple[Hashes, Ids]:
    hashes, sizes = zip(*source.map(_hash_documents, f"read {source.name}"), strict=True)
    return np.concatenate(hashes), np.concatenate(sizes)


def independent_units(documents: Hashes, passages: Hashes) -> Hashes:
    """What an interval may treat as drawn independently: each passage's document, if there are enough."""
    return documents if len(np.unique(documents)) >= FEWEST_DOCUMENTS else passages


def _hash_documents(piece: Piece) -> tuple[Hashes, Ids]:
    data, offsets = text_buffers(piece.texts())
    return np.frombuffer(b"".join(digests(data, offsets)), "<u8")[::2], np.diff(offsets)


def _read(piece: Piece, passages: Passages) -> pa.Array:
    data, offsets = text_buffers(piece.texts())
    starts = offsets[passages.rows - piece.first] + passages.parts * passages.length
    bounds = np.stack([starts, starts + passages.sizes])
    for _ in range(3):  # move each cut past the rest of its character
        bounds += (bounds < len(data)) & (data.take(bounds, mode="clip") & 0xC0 == 0x80)
    return slices(data, *bounds)
