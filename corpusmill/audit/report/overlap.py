"""How much of the text that a model is scored on each artifact trains on, by 13-token n-grams."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from corpusmill.audit.report.artifacts import ArtifactFacts
from corpusmill.core.arrays import Ids, Ragged, offsets_of
from corpusmill.core.held_out import HeldOut
from corpusmill.core.ngrams import NGRAM, Hashes, NgramIndex, token_ngrams
from corpusmill.core.order import scramble
from corpusmill.core.parallel import thread_map
from corpusmill.corpora.token_files import read_windows
from corpusmill.outputs.artifacts import BATCH_TOKENS, Contents
from corpusmill.project import layout
from corpusmill.project.settings.params import Params
from corpusmill.tokens.tokenizer import Tokenizer

Overlap = dict[str, int] | str  # the texts in each of `SHARES`, or why they were not counted

SHARES = ("none", "under_half", "half_or_more", "all")
TEST_SPLIT = "the test split"
# Only the first texts of a large set are searched for, as the index takes about 60 bytes a token.
_VALIDATION_TOKENS = 1_000_000
_HELD_OUT_CHARACTERS = 2_000_000
_TOKENS_AT_ONCE = 1 << 15  # so that the hashes stay in the processor's cache
_BLOCK = (NGRAM + 1) // 2
_BLOCK_WEIGHTS = scramble(np.arange(1, _BLOCK + 1, dtype=np.uint64))


def measure_overlaps(
    params: Params, held_out: HeldOut, artifacts: Mapping[str, ArtifactFacts]
) -> dict[str, dict[str, Overlap]]:
    """By the scored text, then by artifact."""
    scored = dict(_scored_ids(params, artifacts))
    held_texts, held_ids = _held_texts(held_out), dict[str, Ragged]()
    overlaps: dict[str, dict[str, Overlap]] = {}
    for name, facts in artifacts.items():
        if not facts.usage or facts.output.path == layout.TEST_SPLIT:
            continue
        sha256 = facts.tokenizer.sha256
        wanted = {label: ids for label, (tokenizer, ids) in scored.items() if tokenizer.sha256 == sha256}
        if held_texts:
            if sha256 not in held_ids:
                held_ids[sha256] = facts.tokenizer.encode(held_texts)
            wanted["held_out"] = held_ids[sha256]
        counted = count_by_overlap(wanted, facts.contents)
        for label in [*scored, *["held_out"] * bool(held_texts)]:
            overlaps.setdefault(label, {})[name] = counted.get(label, "it has another tokenizer")
    return overlaps


def _scored_ids(
    params: Params, artifacts: Mapping[str, ArtifactFacts]
) -> Iterator[tuple[str, tuple[Tokenizer, Ragged]]]:
    if windows := next((facts for facts in artifacts.values() if facts.contents.seq_len), None):
        assert params.windows
        path = Path(params.corpus.test_split) if params.corpus else layout.TEST_SPLIT
        test = read_windows(path, windows.tokenizer, seq_len=params.windows.seq_len)[:, 1:]
        yield TEST_SPLIT, (windows.tokenizer, Ragged(test.ravel(), np.arange(len(test) + 1) * test.shape[1]))
    for name, facts in artifacts.items():
        if "val" in facts.contents.splits and facts.metrics.get("validation") != "held_out":
            ids = facts.contents.splits["val"].read(0, _VALIDATION_TOKENS)
            is_text = ids != facts.metrics["delimiter_id"]
            offsets = np.unique([0, *offsets_of(is_text)[np.flatnonzero(~is_text)], is_text.sum()])
            yield f"the validation part of {name}", (facts.tokenizer, Ragged(ids[is_text], offsets))


def _held_texts(held_out: HeldOut) -> list[str]:
    """The first documents of each source."""
    texts = []
    for snapshot in held_out.snapshots.values():
        room = _HELD_OUT_CHARACTERS // len(held_out.snapshots)
        for text in snapshot.pieces[0].texts():
            texts.append(text.as_py()[:_HELD_OUT_CHARACTERS])
            if (room := room - len(texts[-1])) <= 0:
                break
    return texts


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
        shares = (shared > 0).astype(int) + (2 * shared >= sizes) + (shared == sizes)
        counts = dict(zip(SHARES, np.bincount(shares, minlength=len(SHARES)).tolist(), strict=True))
        counted[label] = counts if len(sizes) else "the texts are too short"
    return counted


def _ngrams_by_text(texts: Ragged) -> tuple[Hashes, NDArray[np.int64]]:
    """All the texts' n-gram hashes, and each text's count. A text too short for one is left out."""
    hashes = token_ngrams(texts.ids)
    ends = np.repeat(texts.offsets[1:], texts.lengths)[: len(hashes)]
    return hashes[np.arange(len(hashes)) + NGRAM <= ends], texts.lengths[texts.lengths >= NGRAM] - NGRAM + 1


def _batches(contents: Contents) -> Iterator[Ids]:
    """Rows of windows, or stretches of a stream, that hold every n-gram of the train split between them."""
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
    """The stretches of a stream where an n-gram may match, found with a seventh of the look-ups.

    Cut the stream into blocks of 7 tokens: every 13 in a row hold a whole one.
    """
    width = 2 * NGRAM - _BLOCK
    if len(ids) < width:
        return ids[None]
    known, _ = blocks.find(_block_hashes(ids[: len(ids) // _BLOCK * _BLOCK].reshape(-1, _BLOCK)))
    return sliding_window_view(ids, width)[np.clip(known * _BLOCK - (NGRAM - _BLOCK), 0, len(ids) - width)]


def _block_hashes(blocks: Ids) -> Hashes:
    return scramble(np.einsum("ij,j->i", blocks, _BLOCK_WEIGHTS, dtype=np.uint64, casting="unsafe"))
