"""The training text of one candidate: its first passages in drawing order, without the scored text."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from corpusmill.core.arrays import Ids, Ragged, text_buffers, to_arrow
from corpusmill.core.ngrams import Hashes
from corpusmill.core.parallel import thread_map
from corpusmill.core.progress import progress
from corpusmill.core.snapshots import Snapshot
from corpusmill.evaluate.passages import Passages, shuffled_passages
from corpusmill.evaluate.targets import Targets

_PASSAGE_BYTES = 8192
_READ_AHEAD = 1.5  # a source may have more bytes to a token than the scored text has


@dataclass(frozen=True)
class Sample:
    passages: Ragged  # each starts with the delimiter
    documents: Hashes  # of each passage
    hashes: Hashes
    # Of all that was read for it, which may be more than it keeps.
    drawn_bytes: int
    leaked_bytes: int  # left out, as they are scored or held out
    drawn_tokens: int

    @classmethod
    def concatenate(cls, parts: Sequence["Sample"]) -> "Sample":
        nothing = np.zeros(0, np.uint64)
        return cls(
            Ragged.concatenate([part.passages for part in parts]),
            np.concatenate([nothing, *(part.documents for part in parts)]),
            np.concatenate([nothing, *(part.hashes for part in parts)]),
            sum(part.drawn_bytes for part in parts),
            sum(part.leaked_bytes for part in parts),
            sum(part.drawn_tokens for part in parts),
        )

    @property
    def tokens(self) -> int:
        return len(self.passages.ids)

    def head(self, tokens: int) -> "Sample":
        """Exactly this many tokens, starting again if they run out."""
        if tokens > self.tokens:
            passes, rest = divmod(tokens, self.tokens)
            return Sample.concatenate([*[self] * passes, self.head(rest)])
        count = int(np.searchsorted(self.passages.offsets, tokens))
        passages = Ragged(self.passages.ids[:tokens], np.append(self.passages.offsets[:count], tokens))
        return replace(self, passages=passages, documents=self.documents[:count], hashes=self.hashes[:count])


def training_passages(source: Snapshot) -> Passages:
    return shuffled_passages(source, _PASSAGE_BYTES, "trained")


def draw(passages: Passages, targets: Targets, tokens: int) -> Sample:
    """The first `tokens` tokens, or all if there are fewer."""
    bytes_per_token = targets.unit_bytes.sum() / len(targets.passages.ids)
    batches = passages.batches(tokens * bytes_per_token * _READ_AHEAD)
    parts, drawn = [], 0
    with (
        progress(f"draw {passages.source.name}", total=tokens, unit="token") as bar,
        closing(thread_map(partial(_encode, targets), batches)) as encoded,
    ):
        for part in encoded:
            parts.append(part)
            bar.update(part.tokens)
            if (drawn := drawn + part.tokens) >= tokens:
                break
    return Sample.concatenate(parts).head(min(drawn, tokens))


def _encode(targets: Targets, batch: tuple[Passages, pa.Array]) -> Sample:
    passages, texts = batch
    free: Ids = np.flatnonzero(~np.isin(passages.documents, targets.reserved))
    cleaned, rows = targets.leaks.clean(texts.take(to_arrow(free)))
    kept, drawn_bytes = passages[free[rows]], len(text_buffers(texts)[0])
    leaked_bytes = drawn_bytes - len(text_buffers(cleaned)[0])
    encoded = targets.encoding.encode(cleaned) if len(cleaned) else Ragged.from_lists([])
    return Sample(encoded, kept.documents, kept.hashes, drawn_bytes, leaked_bytes, len(encoded.ids))
