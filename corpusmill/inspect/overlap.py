"""Measure, for the report, how much of the scored text each artifact trains on."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from corpusmill.artifacts.open import BATCH_TOKENS, Contents
from corpusmill.core.arrays import Ids, Ragged, as_text_array, offsets_of, scramble
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import Snapshot
from corpusmill.inspect.measure import ArtifactFacts
from corpusmill.matching.boilerplate import read_boilerplate
from corpusmill.matching.held_out import HeldOut
from corpusmill.matching.leaks import LeakCheck
from corpusmill.matching.ngrams import NGRAM, Hashes, NgramIndex, token_ngrams
from corpusmill.matching.passages import scored_texts
from corpusmill.settings.scored import OWN_TEST
from corpusmill.tokens.tokenizer import on_fast_engine

Overlap = dict[str, int] | str  # the texts in each of `_SHARES`, or why they were not counted

_SHARES = ("none", "under_half", "half_or_more", "all")
# Only the first texts of a large set are searched for, as the index takes about 60 bytes a token.
_SCORED_CHARACTERS = 1_000_000
_TOKENS_AT_ONCE = 1 << 15  # so that the hashes stay in the processor's cache
_BLOCK = (NGRAM + 1) // 2  # See `_near_known_blocks`.
_BLOCK_WEIGHTS = scramble(np.arange(1, _BLOCK + 1, dtype=np.uint64))
_WORTH_THE_FAST_ENGINE = 300_000  # characters, which take as long to encode as gigatoken takes to start


def measure_overlaps(
    scored: HeldOut, artifacts: Mapping[str, ArtifactFacts]
) -> dict[str, dict[str, Overlap]]:
    """Measure how much of each set of scored text each artifact trains on, by 13-token n-grams."""
    measured = {name: facts for name, facts in artifacts.items() if facts.usage and name != "test"}
    texts = {label: _first_texts(snapshots) for label, snapshots in scored_sets(scored).items() if measured}
    encoded, overlaps = dict[str, dict[str, Ragged]](), {label: dict[str, Overlap]() for label in texts}
    size = sum(len(text) for each in texts.values() for text in each)
    for name, facts in measured.items():
        if (sha256 := facts.tokenizer.sha256) not in encoded:
            tokenizer = facts.tokenizer
            if tokenizer.kind == "huggingface" and size > _WORTH_THE_FAST_ENGINE:
                tokenizer = on_fast_engine(tokenizer, [text for each in texts.values() for text in each[:4]])
            encoded[sha256] = {label: tokenizer.encode(each) for label, each in texts.items()}
        for label, overlap in count_by_overlap(encoded[sha256], facts.contents).items():
            overlaps[label][name] = overlap
    return overlaps


def scored_sets(scored: HeldOut) -> dict[str, list[Snapshot]]:
    """Group the scored snapshots under the names that the page gives them. Each benchmark stands alone."""
    labels = {"held_out": "the held-out documents", "test": "the test split", OWN_TEST: "your own test split"}
    sets: dict[str, list[Snapshot]] = {}
    for set_name, snapshots in scored.sets.items():
        for name, snapshot in snapshots.items():
            label = labels.get(set_name, f"the validation text of {set_name.replace('.', '/', 1)}")
            is_benchmark = snapshot.manifest.get("role") == "benchmark"
            sets.setdefault(f"the benchmark {name}" if is_benchmark else label, []).append(snapshot)
    return sets


def count_by_overlap(sets: Mapping[str, Ragged], contents: Contents) -> dict[str, Overlap]:
    """Count each set's texts by how many of their n-grams the train split holds, in one pass over it."""
    ngrams = {label: _ngrams_by_text(texts) for label, texts in sets.items()}
    index = NgramIndex.of(
        np.concatenate([np.zeros(0, np.uint64), *(hashes for hashes, _ in ngrams.values())])
    )
    found = np.zeros(len(index), bool)
    if len(index):
        ids = np.concatenate([texts.ids for texts in sets.values()])
        blocks = NgramIndex.of(_block_hashes(sliding_window_view(ids, _BLOCK)))
        for entries in thread_map(partial(_entries_in, index, blocks), _batches(contents)):
            found[entries] = True
    counted: dict[str, Overlap] = {}
    for label, (hashes, sizes) in ngrams.items():
        shared = np.diff(offsets_of(found[index.find(hashes)[1]]).take(offsets_of(sizes)))
        shares = np.select([shared == sizes, 2 * shared >= sizes, shared > 0], [3, 2, 1])  # in `_SHARES`
        counts = dict(zip(_SHARES, np.bincount(shares, minlength=len(_SHARES)).tolist(), strict=True))
        counted[label] = counts if len(sizes) else "the texts are too short"
    return counted


def _first_texts(snapshots: list[Snapshot]) -> list[str]:
    """Return the first texts of each snapshot, without the lines that have boilerplate."""
    texts: list[str] = []
    for snapshot in snapshots:
        room, own = _SCORED_CHARACTERS // len(snapshots), []
        boilerplate = NgramIndex.of(read_boilerplate(snapshot))
        for text in scored_texts(snapshot.head(snapshot.pieces[0].documents), boilerplate.hashes)[0]:
            own.append(text.as_py()[:_SCORED_CHARACTERS])
            if (room := room - len(own[-1])) <= 0:
                break
        lines = LeakCheck(boilerplate, np.ones(len(boilerplate), bool))
        texts += lines.clean(as_text_array(own))[0].to_pylist() if len(boilerplate) else own
    return texts


def _ngrams_by_text(texts: Ragged) -> tuple[Hashes, NDArray[np.int64]]:
    """Return all the texts' n-gram hashes, and each text's count. Too short a text is left out."""
    hashes = token_ngrams(texts.ids)
    ends = np.repeat(texts.offsets[1:], texts.lengths)[: len(hashes)]
    return hashes[np.arange(len(hashes)) + NGRAM <= ends], texts.lengths[texts.lengths >= NGRAM] - NGRAM + 1


def _batches(contents: Contents) -> Iterator[Ids]:
    """Yield rows of windows, or stretches of a stream, that together hold every n-gram of the train split."""
    split = contents.splits["train"]
    if contents.seq_len:
        return (batch.ids.reshape(-1, contents.seq_len)[:, 1:] for batch in split.batches())
    return (
        split.read(start, start + BATCH_TOKENS + NGRAM - 1) for start in range(0, len(split), BATCH_TOKENS)
    )


def _entries_in(index: NgramIndex, blocks: NgramIndex, ids: Ids) -> Ids:
    rows = ids if ids.ndim == 2 else _near_known_blocks(blocks, ids)
    parts = np.array_split(rows, 1 + rows.size // _TOKENS_AT_ONCE)
    return np.concatenate([index.find(token_ngrams(part))[1] for part in parts])


def _near_known_blocks(blocks: NgramIndex, ids: Ids) -> Ids:
    """Return the stretches of a stream where an n-gram may match, with a seventh of the look-ups.

    When the stream is cut into blocks of 7 tokens, every 13 tokens in a row hold a whole block.
    """
    width = 2 * NGRAM - _BLOCK
    if len(ids) < width:
        return ids[None]
    known, _ = blocks.find(_block_hashes(ids[: len(ids) // _BLOCK * _BLOCK].reshape(-1, _BLOCK)))
    return sliding_window_view(ids, width)[np.clip(known * _BLOCK - (NGRAM - _BLOCK), 0, len(ids) - width)]


def _block_hashes(blocks: Ids) -> Hashes:
    return scramble(np.einsum("ij,j->i", blocks, _BLOCK_WEIGHTS, dtype=np.uint64, casting="unsafe"))
