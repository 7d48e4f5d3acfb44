"""Build fixed windows, one a document: BOS and its first tokens."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids, as_text_array, digests, slices, text_buffers, to_arrow
from corpusmill.core.documents import Tally
from corpusmill.core.errors import CorpusmillError, budget_missed
from corpusmill.core.origins import origins_of
from corpusmill.core.snapshots import Piece, Snapshot
from corpusmill.matching.held_out import (
    COMPARED,
    NOTHING_HELD_OUT,
    REASONS,
    HeldOut,
    Screen,
    count_drops,
    is_dropped,
)
from corpusmill.matching.leaks import Likeness
from corpusmill.matching.ngrams import NGRAM, NgramIndex, token_ngrams
from corpusmill.tokens.tokenizer import Tokenizer

# MERGED The first tokens of each document, without encoding the rest of it.
#
# GPT-2's pattern always ends a word just before a space or LF that follows a non-space character, so a
# head cut there has the tokens of the whole text. Other cuts are wrong, and other tokenizers get it whole.

_BYTES_PER_TOKEN = 5.5  # enough for most English at the first try
_LOOKAHEAD = 24  # bytes searched for a place to cut

# Bytes that can't be the last of a white-space character in UTF-8.
_ENDS_WORD = np.ones(256, bool)
_ENDS_WORD[[*range(0x21), *range(0x80, 0x8F), 0x9F, 0xA0, 0xA8, 0xA9, 0xAF]] = False


def first_tokens(
    tokenizer: Tokenizer, texts: pa.Array, count: int
) -> tuple[NDArray[np.int32], NDArray[np.intp]]:
    """The first `count` ids of each text that has as many, and the indices of those texts."""
    data, offsets = text_buffers(texts)
    found: list[tuple[Ids, Ids]] = []
    pending = np.arange(len(texts))
    size = int(count * _BYTES_PER_TOKEN) if tokenizer.cuts_at_spaces else len(data)
    while not found or len(pending):
        starts, ends = offsets[pending], offsets[pending + 1]
        cuts = np.maximum(_cuts(data, starts + size, ends), starts)  # no cut: nothing, this round
        heads = tokenizer.encode(slices(data, starts, cuts))
        enough = heads.lengths >= count
        found.append((pending[enough], heads.ids[heads.offsets[:-1][enough, None] + np.arange(count)]))
        pending, size = pending[~enough & (cuts < ends)], size * 3
    rows, tokens = (np.concatenate(parts) for parts in zip(*found, strict=True))
    order = np.argsort(rows)
    return tokens[order], rows[order]


def _cuts(data: NDArray[np.uint8], targets: Ids, ends: Ids) -> Ids:
    """A safe cut just after each target, or the text's end if that is near. -1 where there is neither."""
    cuts = ends.copy()
    far = np.flatnonzero(targets + _LOOKAHEAD < ends)
    nearby = data[targets[far, None] + np.arange(-1, _LOOKAHEAD)]
    safe = ((nearby[:, 1:] == ord(" ")) | (nearby[:, 1:] == ord("\n"))) & _ENDS_WORD[nearby[:, :-1]]
    cuts[far] = np.where(safe.any(axis=1), targets[far] + safe.argmax(axis=1), -1)
    return cuts


# MERGED Fixed windows, one a document: BOS and its first tokens, distinct and disjoint from the test split.

Rows = NDArray[np.int32]


@dataclass(frozen=True)
class Windows:
    tokens: Rows
    origins: pa.Table
    tally: Tally  # drops: too_short, dup_of_test, dup_internal, near_test, and those of `held_out`


@dataclass(frozen=True)
class _Candidates:
    """The windows of one piece."""

    tokens: Rows
    documents: NDArray[np.intp]  # each window's index in the piece
    digests: list[bytes]
    shared_ngrams: NDArray[np.int64]
    origins: pa.Table
    likeness: NDArray[np.uint8]  # of each document of the piece, to the held-out text


def build_windows(
    source: Snapshot,
    tokenizer: Tokenizer,
    *,
    seq_len: int,
    rows: int | None,
    setting: str,
    test: Rows | None = None,
    max_test_overlap: float | None = None,
    held_out: HeldOut = NOTHING_HELD_OUT,
) -> Windows:
    """The first `rows` windows that are not in `test`, not near it, not held out and not repeats."""
    index = NgramIndex.of(token_ngrams(test[:, 1:])) if test is not None and max_test_overlap else None
    in_test = set(row_digests(test)) if test is not None else set()
    find = partial(_candidates, tokenizer, seq_len, index, held_out.screen)
    choose = partial(_choose, in_test=in_test, rows=rows, max_test_overlap=max_test_overlap)
    # A small split seldom needs a whole piece encoded, so try the first few documents alone.
    likely = 2 * (rows + len(in_test)) if rows else len(source)
    for part in [source.head(likely), source] if likely < source.pieces[0].documents else [source]:
        windows = choose(part, part.map(find, setting))
        if windows.tally.kept == rows:
            break
    tally = windows.tally
    if rows is not None and tally.kept < rows:
        detail = f"windows ({tally.read} documents; dropped: {dict(+tally.dropped) or 'none'})"
        raise budget_missed(setting, rows, tally.kept, detail)
    if tally.kept == 0:
        raise CorpusmillError(
            f"params.yaml: {source.name} gave no windows (dropped: {dict(+tally.dropped)}). "
            "Lower windows.seq_len, or give it more text."
        )
    return windows


def _choose(
    source: Snapshot,
    pieces: Iterable[_Candidates],
    *,
    in_test: set[bytes],
    rows: int | None,
    max_test_overlap: float | None,
) -> Windows:
    """There may be fewer than `rows`."""
    seen: set[bytes] = set()
    tally, tokens, origins = Tally(), [], []
    for piece, found in zip(source.pieces, pieces, strict=True):
        ngrams = max(1, found.tokens.shape[1] - NGRAM)
        near = (found.shared_ngrams / ngrams >= (max_test_overlap or np.inf)).tolist()
        kept, pulled, judged = [], piece.documents, len(near)
        for row, digest in enumerate(found.digests):
            if digest in in_test:
                tally.drop("dup_of_test")
            elif digest in seen:
                tally.drop("dup_internal")
            elif near[row]:
                tally.drop("near_test")
            else:
                seen.add(digest)
                kept.append(row)
                if len(seen) == rows:
                    pulled, judged = int(found.documents[row]) + 1, row + 1
                    break
        tally.read += pulled
        tally.kept += len(kept)
        count_drops(found.likeness[:pulled], tally)
        tally.drop("too_short", pulled - judged - int(is_dropped(found.likeness[:pulled]).sum()))
        tokens.append(found.tokens[kept])
        origins.append(found.origins.take(to_arrow(np.array(kept, np.int64))))
        if tally.kept == rows:
            break
    chosen = np.concatenate(tokens)
    return Windows(chosen, origins_of(source.name, pa.concat_tables(origins), chosen.shape[1]), tally)


def corpus_metrics(windows: Windows, test: Rows, train: Rows) -> dict[str, int]:
    """The corpus's counts under their released names. Both overlaps are counted on the finished array."""
    counts, (sequences, seq_len) = windows.tally.as_metrics(), windows.tokens.shape
    reasons = ["dup_of_test", "near_test", "dup_internal"]
    reasons += [reason for reason in REASONS.values() if reason in counts["dropped"]]
    return {
        "documents_pulled": counts["read"],
        "documents_too_short": windows.tally.dropped["too_short"],
        **{f"dropped_{reason}": windows.tally.dropped[reason] for reason in reasons},
        "sequences": sequences,
        "seq_len": seq_len,
        "read_positions": sequences * (seq_len - 1),
        "overlap_with_test": count_rows_in(windows.tokens, test),
        "overlap_with_old_train": count_rows_in(windows.tokens, train),
    }


def row_digests(rows: Rows) -> list[bytes]:
    return digests(rows.reshape(-1), np.arange(len(rows) + 1) * rows.shape[1])


def count_rows_in(rows: Rows, others: Rows) -> int:
    """How many of `rows` equal a row of `others`, token for token."""
    # Equal rows have equal sums, which leaves few to compare.
    candidates = rows[np.isin(rows.sum(axis=1, dtype=np.int32), others.sum(axis=1, dtype=np.int32))]
    known = {row.tobytes() for row in others}
    return sum(row.tobytes() in known for row in candidates)


def _candidates(
    tokenizer: Tokenizer, seq_len: int, index: NgramIndex | None, screen: Screen, piece: Piece
) -> _Candidates:
    table = piece.read([*(COMPARED if screen.held else ["text"]), "file", "line"])
    heads, documents = first_tokens(tokenizer, as_text_array(table["text"]), seq_len - 1)
    likeness = screen.of_documents(table)
    if screen.held:
        # A window can be mostly held-out text though its document is not.
        suspects = np.flatnonzero(likeness[documents] == Likeness.SOME)
        likeness[documents[suspects]] = screen.of_texts([tokenizer.decode(heads[row]) for row in suspects])
        passed = ~is_dropped(likeness[documents])
        heads, documents = heads[passed], documents[passed]
    tokens = np.empty((len(heads), seq_len), np.int32)
    tokens[:, 0], tokens[:, 1:] = tokenizer.bos_id, heads
    shared = index.shared(heads) if index else np.zeros(len(heads), np.int64)
    origins = table.select(["file", "line"]).take(to_arrow(documents))
    return _Candidates(tokens, documents, row_digests(tokens), shared, origins, likeness)
