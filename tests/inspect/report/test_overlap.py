from collections import Counter

import numpy as np
import pytest

from corpusmill.artifacts.open import Contents, TokenSplit
from corpusmill.core.arrays import Ragged
from corpusmill.inspect import overlap


def count(texts, contents):
    return overlap.count_by_overlap({"": Ragged.from_lists(texts)}, contents)[""]


def ngrams(ids):
    return [tuple(ids[start : start + 13]) for start in range(len(ids) - 12)]


@pytest.mark.parametrize("length", [5, 13, 139, 140, 141, 300, 312, 313, 2000])
def test_overlap_with_a_stream_matches_sets_of_ngrams(length, monkeypatch):
    monkeypatch.setattr(overlap, "BATCH_TOKENS", 300)
    monkeypatch.setattr(overlap, "_TOKENS_AT_ONCE", 128)
    random = np.random.default_rng(length)
    stream = random.integers(0, 1000, length)
    test = random.integers(1000, 2000, (200, 33))
    for row in test:
        size = min(length, random.choice([5, 13, 20, 22, 32]))
        start = random.choice([0, length - size, random.integers(length - size + 1)])
        row[1 : 1 + size] = stream[start : start + size]
    known = set(ngrams(stream.tolist()))
    texts = [row[1 : random.choice([1, 13, 14, 33, 33])].tolist() for row in test]
    shares = [np.mean([ngram in known for ngram in ngrams(text)]) for text in texts if len(text) >= 13]
    names = {0: "none", 1: "all"}
    expected = Counter(names.get(share, "under_half" if share < 0.5 else "half_or_more") for share in shares)
    found = count(texts, Contents("stream", {"train": TokenSplit((stream,))}))
    assert +Counter(found) == expected


def test_an_ngram_does_not_span_two_windows():
    halves = np.array([[0, *range(100, 110), *range(1, 10)], [*range(10, 20), *range(200, 210)]])
    contents = Contents("windows", {"train": TokenSplit((halves.ravel(),), np.array([0, 20, 40]))}, {}, 20)
    assert count([range(1, 20)], contents)["none"] == 1


def test_a_lone_ngram_is_found_at_every_place_in_a_stream():
    stream = np.arange(50, dtype=np.uint16)
    texts = [range(start, start + 13) for start in range(38)]
    contents = Contents("stream", {"train": TokenSplit((stream,))})
    assert all(count([text], contents)["all"] == 1 for text in texts)
