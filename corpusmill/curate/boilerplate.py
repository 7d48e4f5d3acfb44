"""Remove the lines that recur across many documents, such as menus and footers, and keep the rest.

Lines are counted in a pass of their own, through a file, so that memory does not grow with the source.
"""

from functools import partial
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import pyarrow.compute as pc

from corpusmill.core.arrays import Ids, offsets_of, to_arrow, to_numpy
from corpusmill.core.ngrams import Hashes
from corpusmill.core.snapshots import Piece, Snapshot
from corpusmill.curate.duplicates import short_digests
from corpusmill.curate.parts import joined_lines, lines_of
from corpusmill.curate.rule import Batch, Failure, Findings, Flags, Note, Rule, flags_of, found, new_texts

DEFAULT_DOCUMENTS = 10  # that a line must be in

_PAIR = np.dtype([("line", np.uint64), ("document", np.uint64)])
_RANGE_BITS = 10
_PAIRS_AT_ONCE = 1 << 20


def boilerplate_removal(source: Snapshot, documents: int, scratch: Path) -> Rule:
    return partial(_remove_lines, _recurring_lines(source, documents, scratch))


def _recurring_lines(source: Snapshot, documents: int, scratch: Path) -> Hashes:
    """The sorted hashes of the lines that so many different texts have. Identical texts count as one."""
    range_starts = np.arange(1 << _RANGE_BITS, dtype=np.uint64) << np.uint64(64 - _RANGE_BITS)
    scratch.mkdir(parents=True, exist_ok=True)
    with TemporaryFile(dir=scratch) as file:
        bounds, written = [], 0  # for each piece, where each range of hashes starts in the file
        for pairs in source.map(_line_pairs, f"count lines of {source.name}"):
            file.write(pairs.tobytes())
            bounds.append(written + np.append(np.searchsorted(pairs["line"], range_starts), len(pairs)))
            written += len(pairs)
        step = max(1, len(range_starts) * _PAIRS_AT_ONCE // max(written, 1))
        recurring = []
        for first in range(0, len(range_starts), step):
            chunks = []
            for places in bounds:
                start, stop = places[first], places[min(first + step, len(range_starts))]
                file.seek(start * _PAIR.itemsize)
                chunks.append(file.read((stop - start) * _PAIR.itemsize))
            recurring.append(_frequent(np.frombuffer(b"".join(chunks), _PAIR), documents))
    return np.concatenate(recurring)


def _line_pairs(piece: Piece) -> np.ndarray:
    table = piece.read(["text", "turns"])
    texts = table["text"].filter(table["turns"].is_null()).combine_chunks()
    lines = lines_of(texts)
    # A closing bracket or a table's rule recurs too, but belongs to its document.
    counted = lines.matching(r"[\pL\pN]") & ~lines.matching("^(?:```|~~~)")
    pairs = np.empty(counted.sum(), _PAIR)
    pairs["line"] = short_digests(lines.distinct)[lines.ids[counted]]
    pairs["document"] = short_digests(texts)[lines.document[counted]]
    return pairs[np.argsort(pairs["line"])]


def _frequent(pairs: np.ndarray, documents: int) -> Hashes:
    _, firsts = np.unique(pairs["line"] ^ pairs["document"] * np.uint64(3), return_index=True)
    lines, counts = np.unique(pairs["line"][firsts], return_counts=True)
    return lines[counts >= documents]


def _remove_lines(recurring: Hashes, batch: Batch) -> Findings:
    if not len(recurring):
        return
    split = pc.split_pattern(batch.texts, "\n")
    lines, document = split.flatten(), to_numpy(pc.list_parent_indices(split))
    trimmed = pc.utf8_trim_whitespace(lines)
    hashes = short_digests(trimmed)
    removed = recurring.take(np.searchsorted(recurring, hashes), mode="clip") == hashes
    removed &= flags_of(batch.table["turns"].is_null())[document]
    if not removed.any():
        return
    content = (to_numpy(pc.binary_length(trimmed)) > 0) & ~removed
    kept = content | _blanks_to_keep(content, removed, document)
    lost, left, counts = (
        np.bincount(document[flags], minlength=len(batch)) for flags in (removed, content, kept)
    )
    yield new_texts(batch, joined_lines(lines.take(to_arrow(np.flatnonzero(kept))), counts))
    yield Note("recurring_lines_removed", lost)
    yield Failure(
        "only_recurring_lines", (lost > 0) & (left == 0), found(lambda place: f"{lost[place]} lines")
    )


def _blanks_to_keep(content: Flags, removed: Flags, document: Ids) -> Flags:
    """Where lines go from between two that stay, one blank line may remain. At a text's edge, none does."""
    starts_text = np.diff(document, prepend=-1) > 0
    gap = np.cumsum(content | starts_text) - 1  # a gap runs from a line of content, or from a text's start
    starts = np.flatnonzero(content | starts_text)
    inner = content[starts] & ~np.append(starts_text[starts[1:]], True)
    blank = ~content & ~removed
    blanks_before = offsets_of(blank)
    is_first = blanks_before[:-1] == blanks_before[starts][gap]
    untouched = np.bincount(gap[removed], minlength=len(starts)) == 0
    keep: Flags = blank & (untouched[gap] | inner[gap] & is_first)
    return keep
