"""Mixes and filters of the pool, each with the same number of tokens."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.harness import stage
from benchmarks.inputs import reorder_words
from benchmarks.proxy.projects import start_project, texts_of
from benchmarks.proxy.reference import Reference
from benchmarks.proxy.texts import DOMAINS, shuffled
from corpusmill.core.arrays import as_text_array

MIXES = {
    "pool": {"pool": 1.0},
    "web": {"web": 1.0},
    "six_equal": dict.fromkeys(DOMAINS, 1 / 6),
    "half_encyclopedia": {"web": 0.5, "encyclopedia": 0.5},
    "code_and_science": {"web": 0.5, "code": 0.25, "science": 0.25},
    "books_and_forum": {"web": 0.5, "books": 0.25, "forum": 0.25},
    "half_web": {"web": 0.5, **dict.fromkeys(DOMAINS[1:], 0.1)},
    "foreign_30": {"pool": 0.7, "languages": 0.3},
}


def make_candidates(reference: Reference, tokens: int, work: Path) -> Iterator[tuple[str, list[str]]]:
    def take(texts: Sequence[str], share: float = 1.0) -> list[str]:
        """The first texts that hold this share of the tokens, starting again if they run out."""
        lengths = reference.tokenizer.encode(texts).lengths + 1
        passes = int(share * tokens // lengths.sum()) + 1
        return (list(texts) * passes)[
            : np.searchsorted(np.cumsum(np.tile(lengths, passes)), share * tokens) + 1
        ]

    for name, shares in MIXES.items():
        parts = [take(shuffled(reference.texts.read(part), part), share) for part, share in shares.items()]
        yield name, [text for part in parts for text in part]
    pool = shuffled(reference.texts.read("pool"), "pool")
    yield "gopher_rules", take(_curated(reference.texts.path("pool"), work / "curated"))
    yield "long_documents", take([text for text in pool if len(text) >= 8000])
    jumbled = reorder_words(as_text_array(take(pool[::-1], 0.3)), 1).to_pylist()
    yield "shuffled_30", take(pool, 0.7) + jumbled
    yield "repeated_8", take(take(pool, 1 / 8))


def _curated(pool: Path, folder: Path) -> list[str]:
    rules = {"source": "pool", "gopher_quality": True, "gopher_repetition": True}
    start_project(folder, {"pool": pool}, sources={"curated": {"clean": rules}})
    if not (folder / "data/raw/clean").exists():
        stage(folder, "curate", "clean")
    return texts_of(folder, "clean")
