"""The documents that a learned filter learns from: a seeded sample of a source, without held-out text."""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from corpusmill.core.arrays import Ids, as_text_array, to_arrow
from corpusmill.core.documents import COLUMN_PREFIX, column_values
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.held_out import Screen, is_dropped
from corpusmill.core.ngrams import Hashes
from corpusmill.core.order import permutation
from corpusmill.core.parallel import ordered_map
from corpusmill.core.snapshots import Piece, Snapshot
from corpusmill.curate.duplicates import short_digests
from corpusmill.curate.linear import Scores, heads_of
from corpusmill.curate.rule import QUOTED_CHARS, Flags, as_booleans


@dataclass(frozen=True)
class Examples:
    texts: pa.Array  # as much of each as the model reads
    digests: Hashes  # of the whole texts
    labels: Scores
    held_out: int = 0  # documents that were drawn and left out
    unlabelled: int = 0

    def __len__(self) -> int:
        return len(self.digests)

    def where(self, flags: Flags) -> "Examples":
        texts = self.texts.filter(as_booleans(flags))
        return Examples(texts, self.digests[flags], self.labels[flags], self.held_out, self.unlabelled)


def draw_examples(
    source: Snapshot, count: int, screen: Screen, seed: int, label: str | None = None
) -> Examples:
    """Up to `count` different texts from all over the source. Without `label`, each label is 0."""
    order, unlabelled = permutation(len(source), seed, "examples"), 0
    if label:
        labelled = np.concatenate(list(source.map(partial(_has_label, label), f"labels of {source.name}")))
        order, unlabelled = order[labelled[order]], int((~labelled).sum())
    rows = np.sort(order[:count])
    if not len(rows):
        return Examples(as_text_array([]), np.zeros(0, np.uint64), np.zeros(0))
    shares = np.split(rows, np.searchsorted(rows, [piece.first for piece in source.pieces[1:]]))
    work = [
        (piece, share - piece.first) for piece, share in zip(source.pieces, shares, strict=True) if len(share)
    ]
    drawn = joined_examples(list(ordered_map(partial(_read_examples, screen, label), work)))
    is_first = np.zeros(len(drawn), bool)
    is_first[np.unique(drawn.digests, return_index=True)[1]] = True
    return replace(drawn.where(is_first), unlabelled=unlabelled)


def joined_examples(parts: list[Examples]) -> Examples:
    return Examples(
        pa.concat_arrays([part.texts for part in parts]),
        np.concatenate([part.digests for part in parts]),
        np.concatenate([part.labels for part in parts]),
        sum(part.held_out for part in parts),
    )


def _has_label(label: str, piece: Piece) -> Flags:
    values = column_values(piece.read([COLUMN_PREFIX + label]), label)
    return np.array(
        [value not in (None, "") and value == value for value in values]
    )  # NaN differs from itself


def _read_examples(screen: Screen, label: str | None, work: tuple[Piece, Ids]) -> Examples:
    piece, places = work
    table = piece.read().take(to_arrow(places))
    texts, labels = as_text_array(table["text"]), np.zeros(len(table))
    for place, value in enumerate(column_values(table, label) if label else ()):
        labels[place] = _grade(value)
        if not abs(labels[place]) < 1e15:
            raise CorpusmillError(
                f"{table['file'][place]}, line {table['line'][place]}: the column {label!r} is "
                f"{repr(value)[:QUOTED_CHARS]}, which is no grade. Give `label` a column of numbers."
            )
    is_held = is_dropped(screen.of_documents(table))
    return Examples(heads_of(texts), short_digests(texts), labels, int(is_held.sum())).where(~is_held)


def _grade(value: Any) -> float:
    """A CSV holds its numbers and truth values as text."""
    try:
        return float({"true": 1, "false": 0}.get(str(value).strip().lower(), value))
    except (TypeError, ValueError, OverflowError):
        return math.nan
