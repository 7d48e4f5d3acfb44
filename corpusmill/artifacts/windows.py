"""Build windows of a fixed length, one a document: BOS and the document's first tokens.

    windows = encode_heads(source, tokenizer, 127).add_bos().drop_repeats()
    windows.take(500, "holdout.test_rows").save(path)

The steps are lazy. `take` runs them on the source's pieces in parallel, and stops once it has enough rows.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from corpusmill.artifacts.streams import SeenDigests
from corpusmill.artifacts.token_files import write_windows
from corpusmill.artifacts.validation import set_aside_missed
from corpusmill.core import layout
from corpusmill.core.arrays import Ids, as_text_array, digests, slices, text_buffers, to_arrow
from corpusmill.core.documents import Tally
from corpusmill.core.errors import CorpusmillError, budget_missed
from corpusmill.core.origins import MIXED_FROM, origins_of, write_origins
from corpusmill.core.snapshots import Piece, Snapshot
from corpusmill.matching.held_out import NOTHING_HELD_OUT, HeldOut, Screen, is_scored_reason
from corpusmill.matching.leaks import Likeness
from corpusmill.matching.ngrams import NGRAM, NgramIndex, token_ngrams
from corpusmill.matching.passages import COMPARED
from corpusmill.tokens.tokenizer import Tokenizer, count_unknown, refuse_skipped_text, refuse_unknown

Rows = NDArray[np.int32]
_Step = Callable[["_PieceWindows"], None]

_KEPT = "kept"

_BYTES_PER_TOKEN = 5.5  # enough for most English at the first try
_LOOKAHEAD = 24  # bytes searched for a place to cut

# Bytes that can't be the last of a white-space character in UTF-8.
_ENDS_WORD = np.ones(256, bool)
_ENDS_WORD[[*range(0x21), *range(0x80, 0x8F), 0x9F, 0xA0, 0xA8, 0xA9, 0xAF]] = False


def encode_heads(source: Snapshot, tokenizer: Tokenizer, tokens: int) -> "LazyWindows":
    """Encode the first `tokens` tokens of each document, and drop the documents that have fewer."""
    refuse_skipped_text(tokenizer, source)
    return LazyWindows(source, tokenizer, tokens)


@dataclass(frozen=True)
class LazyWindows:
    """A source's windows, as the steps that will make them. `add_bos` comes before the other steps."""

    source: Snapshot
    tokenizer: Tokenizer
    head_tokens: int
    steps: tuple[_Step, ...] = ()
    held_out: HeldOut = NOTHING_HELD_OUT
    test_rows: int = 0
    drops_repeats: bool = False

    def add_bos(self) -> "LazyWindows":
        return replace(self, steps=(*self.steps, partial(_add_bos, self.tokenizer.bos_id)))

    def drop_held_out(self, held_out: HeldOut) -> "LazyWindows":
        """Drop a window if it, or its whole document, is like held-out text."""
        if not held_out:
            return self
        # A mix has been screened as whole documents, but not as windows.
        screen = held_out.screen_for(self.source)
        step = partial(_drop_held_out, self.tokenizer, screen if screen.held else held_out.screen)
        return replace(self, steps=(*self.steps, step), held_out=held_out)

    def drop_test_rows(self, test: Rows, max_overlap: float | None) -> "LazyWindows":
        """Drop a window that equals a test row, or has `max_overlap` of its n-grams in the test split."""
        steps: tuple[_Step, ...] = (*self.steps, partial(_drop_equal, _RowSet(test)))
        if max_overlap:
            steps += (partial(_drop_near, NgramIndex.of(token_ngrams(test[:, 1:])), max_overlap),)
        return replace(self, steps=steps, test_rows=len(test))

    def drop_repeats(self) -> "LazyWindows":
        """Drop a window that equals an earlier one. That depends on the order, so `take` decides it."""
        return replace(self, drops_repeats=True)

    def take(self, rows: int | None, setting: str) -> "Windows":
        """Run the steps until `rows` windows have passed, or to the end. `setting` names that budget."""
        missed = set_aside_missed if "set" in self.source.manifest else budget_missed
        if not self.source.pieces:
            raise missed(setting, rows or 1, 0, "windows")
        # A small split seldom needs a whole piece encoded, so try the first few documents alone.
        likely = 2 * (rows + self.test_rows) if rows else len(self.source)
        is_small = likely < self.source.pieces[0].documents
        windows = self._first(self.source.head(likely) if is_small else self.source, rows, setting)
        if is_small and windows.tally.kept != rows:
            windows = self._first(self.source, rows, setting)
        tally = windows.tally
        if rows is not None and tally.kept < rows:
            detail = f"windows ({tally.read} documents; dropped: {dict(+tally.dropped) or 'none'})"
            raise missed(setting, rows, tally.kept, detail)
        if tally.kept == 0:
            raise CorpusmillError(
                f"params.yaml: {self.source.name} gave no windows (dropped: {dict(+tally.dropped)}). "
                "Lower windows.seq_len, or give it more text."
            )
        return windows

    def _first(self, source: Snapshot, rows: int | None, label: str) -> "Windows":
        """Return up to `rows` windows, with the counts of the documents up to the last of them."""
        columns = COMPARED if self.held_out else ["text"]
        run = partial(_run_steps, self.tokenizer, self.head_tokens, columns, self.steps)
        seen, tally, tokens, places = SeenDigests(), Tally(), [], []
        for piece, hashes in source.map(run, label):
            if self.drops_repeats:
                piece.drop(piece.documents[~seen.add(hashes)], "dup_internal")
            kept = piece.documents[: None if rows is None else rows - tally.kept]
            tally.kept += len(kept)
            outcomes = piece.outcomes[: kept[-1] + 1] if tally.kept == rows else piece.outcomes
            tally.read += len(outcomes)
            tally.dropped.update(outcomes[outcomes != _KEPT].tolist())
            tokens.append(piece.tokens[: len(kept)])
            places.append(piece.table.take(to_arrow(kept)))
            if tally.kept == rows:
                break
        chosen = np.concatenate(tokens)
        origins = origins_of(source.name, pa.concat_tables(places), chosen.shape[1])
        return Windows(chosen, origins, tally, self)


@dataclass(frozen=True)
class Windows:
    """Finished windows, in memory."""

    tokens: Rows
    origins: pa.Table
    tally: Tally
    recipe: LazyWindows

    def save(self, path: Path) -> None:
        """Write the .npz file and its origins, unless many tokens are unknown to the tokenizer."""
        tokenizer = self.recipe.tokenizer
        unknown = count_unknown(tokenizer, self.tokens)
        refuse_unknown(tokenizer, unknown, self.tokens.size, "windows.tokenizer")
        write_windows(path, self.tokens)
        write_origins(layout.origins_path(path), self.origins, **tokenizer.as_metrics())

    def split_metrics(self) -> dict[str, Any]:
        """Return the metrics of the test split or the train split."""
        return self._shared_metrics() | self.tally.as_metrics()

    def corpus_metrics(self, test: Rows, train: Rows, test_path: Path) -> dict[str, Any]:
        """Return the corpus's metrics. Both overlaps are counted afresh, on the finished array."""
        counts, (sequences, seq_len) = self.tally.as_metrics(), self.tokens.shape
        reasons = ["dup_of_test", "near_test", "dup_internal"]
        reasons += filter(is_scored_reason, counts["dropped"])
        return {
            **{key: self.recipe.source.manifest[key] for key in ("dataset", "seed", "shuffle_buffer")},
            **self._shared_metrics(),
            "documents_pulled": counts["read"],
            "documents_too_short": self.tally.dropped["too_short"],
            **{f"dropped_{reason}": self.tally.dropped[reason] for reason in reasons},
            "sequences": sequences,
            "read_positions": sequences * (seq_len - 1),
            "overlap_with_test": count_rows_in(self.tokens, test),
            "overlap_with_old_train": count_rows_in(self.tokens, train),
            "test_split": layout.portable(test_path),
        }

    def _shared_metrics(self) -> dict[str, Any]:
        return {
            "seq_len": self.tokens.shape[1],
            **self.recipe.tokenizer.as_metrics(),
            **self.recipe.held_out.as_metrics(),
            "unknown_tokens": count_unknown(self.recipe.tokenizer, self.tokens),
        }


@dataclass
class _PieceWindows:
    """The windows of one piece, which each step changes in place."""

    table: pa.Table  # the piece's documents
    outcomes: NDArray[np.object_]  # of each document: `_KEPT`, or the reason for its drop
    tokens: Rows  # the windows that are still kept
    documents: Ids  # the row of `table` that each of them came from

    def drop(self, documents: ArrayLike, reason: str) -> None:
        """Record why these documents are dropped, and remove their windows."""
        self.outcomes = self.outcomes.copy()  # An array that comes from a Ray worker is read-only.
        self.outcomes[np.asarray(documents, np.intp)] = reason
        if not (is_kept := self.outcomes[self.documents] == _KEPT).all():
            self.tokens, self.documents = self.tokens[is_kept], self.documents[is_kept]


def _run_steps(
    tokenizer: Tokenizer, head_tokens: int, columns: list[str], steps: tuple[_Step, ...], piece: Piece
) -> tuple[_PieceWindows, list[bytes]]:
    """Return a piece's windows after all the steps, and their digests. This runs on a worker."""
    table = piece.read([*columns, "file", "line", MIXED_FROM])
    tokens, documents = first_tokens(tokenizer, as_text_array(table["text"]), head_tokens)
    outcomes = np.full(len(table), "too_short", object)
    outcomes[documents] = _KEPT
    windows = _PieceWindows(table, outcomes, tokens, documents)
    for step in steps:
        step(windows)
    windows.table = table.select(["file", "line", MIXED_FROM])  # so that no text travels back
    return windows, _row_digests(windows.tokens)


def _add_bos(bos_id: int, windows: _PieceWindows) -> None:
    windows.tokens = np.insert(windows.tokens, 0, bos_id, axis=1)


def _drop_held_out(tokenizer: Tokenizer, screen: Screen, windows: _PieceWindows) -> None:
    likeness = screen.of_documents(windows.table)
    # A window can be mostly held-out text though its document is not.
    suspects = np.flatnonzero(likeness[windows.documents] == Likeness.SOME)
    heads = [tokenizer.decode(windows.tokens[row, 1:]) for row in suspects]
    likeness[windows.documents[suspects]] = screen.of_texts(heads)
    for level, reason in screen.reasons.items():
        windows.drop(np.flatnonzero(likeness == level), reason)


def _drop_equal(test: "_RowSet", windows: _PieceWindows) -> None:
    windows.drop(windows.documents[test.find(windows.tokens)], "dup_of_test")


def _drop_near(test: NgramIndex, max_overlap: float, windows: _PieceWindows) -> None:
    ngrams = max(1, windows.tokens.shape[1] - NGRAM)  # in a window without its BOS
    windows.drop(windows.documents[test.shared(windows.tokens[:, 1:]) / ngrams >= max_overlap], "near_test")


def count_rows_in(rows: Rows, others: Rows) -> int:
    """Count the rows that equal a row of `others`."""
    return len(_RowSet(others).find(rows))


class _RowSet:
    """A set of windows, in which many others can be looked up at once."""

    def __init__(self, rows: Rows) -> None:
        self._sums, self._digests = np.sort(rows.sum(axis=1, dtype=np.int32)), set(_row_digests(rows))

    def find(self, rows: Rows) -> Ids:
        """Return the indices of the rows that are in the set."""
        # Equal rows have equal sums, which leaves few to hash.
        sums = rows.sum(axis=1, dtype=np.int32)
        suspects = np.flatnonzero(self._sums.searchsorted(sums) < self._sums.searchsorted(sums, "right"))
        return suspects[[digest in self._digests for digest in _row_digests(rows[suspects])]]


def _row_digests(rows: Rows) -> list[bytes]:
    return digests(rows.reshape(-1), np.arange(len(rows) + 1) * rows.shape[1])


def first_tokens(tokenizer: Tokenizer, texts: pa.Array, count: int) -> tuple[Rows, Ids]:
    """Return the first `count` ids of each text that has as many, and the indices of those texts.

    GPT-2's pattern always ends a word just before a space or LF that follows a non-space character, so a
    head cut there has the tokens of the whole text. A head that gives too few is tried again at three
    times the length. Tokenizers with other patterns get the whole text.
    """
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
    """Return a safe cut just after each target, or the text's end if that is near, or else -1."""
    cuts = ends.copy()
    far = np.flatnonzero(targets + _LOOKAHEAD < ends)
    nearby = data[targets[far, None] + np.arange(-1, _LOOKAHEAD)]
    safe = ((nearby[:, 1:] == ord(" ")) | (nearby[:, 1:] == ord("\n"))) & _ENDS_WORD[nearby[:, :-1]]
    cuts[far] = np.where(safe.any(axis=1), targets[far] + safe.argmax(axis=1), -1)
    return cuts
