"""How much of each test window an artifact holds, by the 13-token n-grams that the corpus filter uses."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from corpusmill.audit.artifacts import BATCH_TOKENS, Contents
from corpusmill.core.arrays import Ids
from corpusmill.corpora.overlap import NGRAM, NgramIndex, ngram_hashes

_STRETCH = 128  # n-grams in each row that a stream is cut into


def windows_by_overlap(test: Ids, contents: Contents) -> dict[str, int]:
    """Count the test windows by how many of their n-grams the artifact holds."""
    index = NgramIndex.of(test[:, 1:])
    found = np.zeros(len(index.hashes), bool)
    for rows in _rows(contents):
        hashes = ngram_hashes(rows[index.shared(rows) > 0]).reshape(-1)
        places = np.minimum(np.searchsorted(index.hashes, hashes), len(found) - 1)
        found[places[index.hashes[places] == hashes]] = True
    each = found[np.searchsorted(index.hashes, ngram_hashes(test[:, 1:]))]
    shared, ngrams = each.sum(axis=1), each.shape[1]
    classes = (shared > 0).astype(int) + (2 * shared >= ngrams) + (shared == ngrams)
    names = ("none", "under_half", "half_or_more", "all")
    return dict(zip(names, np.bincount(classes, minlength=4).tolist(), strict=True))


def _rows(contents: Contents) -> Iterator[Ids]:
    """Rows that hold every n-gram of the train split between them."""
    split = contents.splits["train"]
    if contents.seq_len:
        yield from (batch.ids.reshape(-1, contents.seq_len)[:, 1:] for batch in split.batches())
        return
    width = _STRETCH + NGRAM - 1
    for start in range(0, len(split), BATCH_TOKENS):
        ids = split.read(start, start + BATCH_TOKENS + NGRAM - 1)
        if len(ids) >= width:
            yield sliding_window_view(ids, width)[::_STRETCH]
        yield ids[None, -width:]
