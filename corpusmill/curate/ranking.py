"""Rank the passages that a selection by budget may pick, and store that ranking.

Scored text, the examples and copies are taken out before coverage.py ranks the rest. They would come first,
and the ranking would then pass over the text that they seem to supply.
"""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from corpusmill.core.arrays import (
    Flags,
    Ids,
    as_text_array,
    earlier_copies,
    random_numbers,
    text_hashes,
    to_arrow,
    to_booleans,
    to_numpy,
)
from corpusmill.core.documents import column_values, join_documents, with_column
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import atomic_folder
from corpusmill.core.snapshots import Piece, Snapshot, in_memory
from corpusmill.curate.coverage import Target, rank_passages
from corpusmill.curate.dedup import EXACT_COPY
from corpusmill.curate.passages import Passages, cut_passages, passage_texts
from corpusmill.curate.select import best_first, load_array, read_about, read_scores, write_about
from corpusmill.matching.boilerplate import find_boilerplate
from corpusmill.matching.held_out import HeldOut, Screen, is_dropped
from corpusmill.matching.leaks import HeldTexts, Likeness
from corpusmill.matching.ngrams import Hashes, NgramIndex
from corpusmill.matching.passages import scored_texts
from corpusmill.settings.selected import PASSAGE_CHARS, SelectedSource

Verdicts = NDArray[np.uint8]  # a `Likeness` that drops a text, one of the numbers below, or a lack of a score

RANKING = "ranking.npy"
PART = "selected_part"  # the column that says which part of its original a document is
BYTES_A_TOKEN = 4  # about, before a tokenizer is known

_VERDICTS = "verdicts.npy"
_OPEN, _BLANK, _COPY, _EXAMPLE = 0, 253, 254, 255
_REASONS = {_OPEN: "not_selected", _BLANK: "no_tokens", _COPY: EXACT_COPY, _EXAMPLE: "example"}
_EXAMPLE_BYTES = 8 << 20  # of all the targets together


@dataclass(frozen=True)
class Ranking:
    """The passages that may be picked, best first, and the verdict on each document that gives none."""

    passages: Passages
    verdicts: Verdicts
    reasons: dict[int, str]


@dataclass(frozen=True)
class _Examples:
    """What is kept of one target."""

    drawn: pa.Table
    learned: pa.Array  # the different texts among those, less the scored ones
    hashes: Hashes  # of all its documents, drawn or not


@dataclass(frozen=True)
class _Rules:
    """How a source is cut, and what may not be picked from it."""

    length: int | None
    scored: Screen
    examples: Screen = field(default_factory=Screen)  # the ones that were drawn
    example_hashes: NgramIndex | None = None  # of all, drawn or not


def write_ranking(
    folder: Path, source: Snapshot, likes: Mapping[str, Snapshot], settings: SelectedSource, held_out: HeldOut
) -> dict[str, Any]:
    """Store the ranking of the source's passages by what they add for the targets, and return the metrics."""
    kept = {
        name: _draw(like, _EXAMPLE_BYTES // len(likes), settings, held_out) for name, like in likes.items()
    }
    examples = in_memory("examples", [each.drawn for each in kept.values()])
    boilerplate = find_boilerplate(examples, source)
    rules = _Rules(
        settings.passage_chars,
        _screen_of_parts(source, held_out),
        Screen(HeldTexts.of(scored_texts(examples, boilerplate)[0], boilerplate)),
        NgramIndex.of(np.concatenate([each.hashes for each in kept.values()])),
    )
    allowed = _survey(source, rules, settings.key)
    del rules
    weights = settings.targets
    targets = [Target(each.learned, weights[name]) for name, each in kept.items()]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        texts_of = partial(_texts_in, allowed.passages)
        order = rank_passages(source, texts_of, targets, settings.tokens or 0, Path(scratch))
    scorer = {
        "passages": len(order),
        "targets": {
            name: {
                "weight": weights[name],
                "examples": len(each.learned),
                "bytes": _bytes(each.learned).sum().item(),
            }
            for name, each in kept.items()
        },
    }
    with atomic_folder(folder) as unfinished:
        np.save(unfinished / RANKING, allowed.passages[order])
        np.save(unfinished / _VERDICTS, allowed.verdicts)
        return write_about(unfinished, source, scorer, reasons=allowed.reasons)


def read_ranking(folder: Path, source: Snapshot, settings: SelectedSource, held_out: HeldOut) -> Ranking:
    """Open the stored ranking. Where a filter gave scores instead, rank whole documents by those."""
    if settings.ranks_passages:
        reasons = {int(verdict): reason for verdict, reason in read_about(folder, source)["reasons"].items()}
        return Ranking(load_array(folder / RANKING), load_array(folder / _VERDICTS), reasons)
    scores = read_scores(folder, source, settings.sign)
    allowed = _survey(source, _Rules(None, held_out.screen_for(source)), settings.key)
    for verdict, (reason, rows) in enumerate(read_about(folder).get("unscored", {}).items(), 1):
        allowed.verdicts[rows], allowed.reasons[_BLANK - verdict] = _BLANK - verdict, reason
    passages = allowed.passages[~np.isnan(scores[allowed.passages["row"]])]
    return replace(allowed, passages=passages[best_first(scores[passages["row"]])])


def in_piece(passages: Passages, piece: Piece) -> slice:
    """Find a piece's passages among some that are in their source's order."""
    return slice(*np.searchsorted(passages["row"], [piece.first, piece.first + piece.documents]).tolist())


def passage_documents(table: pa.Table, first: int, passages: Passages) -> pa.Table:
    """Make a document of each passage, with the origin and the columns of the one that it is from."""
    wholes = as_text_array(table["text"])
    texts, is_part = passage_texts(wholes, first, passages)
    rows = to_arrow(passages["row"] - first)
    taken = table.drop_columns("text").take(rows).add_column(0, "text", texts)
    if not is_part.any():
        return taken
    starts = passages["start"]
    ends, lengths = starts + to_numpy(pc.utf8_length(texts)), to_numpy(pc.utf8_length(wholes).take(rows))
    parts = column_values(taken, PART)  # which an earlier selection may have written
    for row in np.flatnonzero(is_part).tolist():
        parts[row] = f"characters {starts[row]}:{ends[row]} of {lengths[row]}"
    return with_column(taken, PART, parts)


def _texts_in(passages: Passages, piece: Piece) -> pa.Array:
    return passage_texts(piece.texts(), piece.first, passages[in_piece(passages, piece)])[0]


def _bytes(texts: pa.Array) -> Ids:
    return to_numpy(pc.binary_length(texts))


def _screen_of_parts(source: Snapshot, held_out: HeldOut) -> Screen:
    """Return the screen also for a source that has passed it, since a part may yet fail it."""
    screen = held_out.screen_for(source)
    return screen if screen.held else held_out.screen


def _draw(like: Snapshot, most: int, settings: SelectedSource, held_out: HeldOut) -> _Examples:
    """Draw a target's examples. Of a source with over `most` bytes, it takes passages from all over."""
    share = most / like.manifest["text_bytes"]
    draw = partial(_draw_from, _screen_of_parts(like, held_out), share, settings.seed)
    tables, is_scored, hashes = zip(*like.map(draw, f"examples of {like.name}"), strict=True)
    drawn = join_documents(tables)
    texts = as_text_array(drawn["text"]).filter(to_booleans(~np.concatenate(is_scored)))
    if not len(texts):
        raise CorpusmillError(
            f"params.yaml: {settings.key}.like names {like.name}, but all its documents are scored text, "
            "from which nothing is learned. Hold fewer of them out, or name other examples."
        )
    learned = texts.filter(to_booleans(earlier_copies(text_hashes(texts)) == 0))
    return _Examples(drawn, learned, np.concatenate(hashes))


def _draw_from(screen: Screen, share: float, seed: int, piece: Piece) -> tuple[pa.Table, Flags, Hashes]:
    """Return a piece's drawn examples, flags for those that are scored, and the hashes of its documents."""
    table = piece.read()
    passages = cut_passages(table, 0, PASSAGE_CHARS if share < 1 else None)
    if share < 1:
        draws = random_numbers(seed, f"examples/{piece.first}", len(passages))
        passages = passages[np.sort(np.argsort(draws)[: int(share * len(passages)) + 1])]
    rows, places = np.unique(passages["row"], return_inverse=True)
    is_scored = is_dropped(screen.of_documents(table.take(to_arrow(rows))))[places]
    drawn = passage_documents(table, 0, passages)
    if share < 1:
        is_scored |= is_dropped(screen.of_texts(drawn["text"]))
    return drawn, is_scored, text_hashes(table["text"])


def _survey(source: Snapshot, rules: _Rules, setting: str) -> Ranking:
    """Cut a source, and return the passages that may be picked, in its own order."""
    found = source.map(partial(_survey_piece, rules), f"passages of {source.name}")
    passages, verdicts, hashes = map(np.concatenate, zip(*found, strict=True))
    allowed = np.flatnonzero(verdicts == _OPEN)
    verdicts[allowed[earlier_copies(hashes[allowed]) > 0]] = _COPY
    of_documents = np.minimum.reduceat(verdicts, np.flatnonzero(passages["start"] == 0))
    reasons = {int(level): reason for level, reason in rules.scored.reasons.items()} | _REASONS
    if not len(allowed):
        counts = zip(*np.unique(of_documents, return_counts=True), strict=True)
        raise CorpusmillError(
            f"params.yaml: {setting} has nothing to pick from {source.name} (dropped: "
            f"{', '.join(f'{count} {reasons[verdict]}' for verdict, count in counts)}). The examples and "
            "scored text are never picked, so give it a source with other text."
        )
    return Ranking(passages[verdicts == _OPEN], of_documents, reasons)


def _survey_piece(rules: _Rules, piece: Piece) -> tuple[Passages, Verdicts, Hashes]:
    table = piece.read()
    passages = cut_passages(table, piece.first, rules.length)
    texts, is_part = passage_texts(as_text_array(table["text"]), piece.first, passages)
    passages["bytes"], rows = _bytes(texts), passages["row"] - piece.first

    def likeness(screen: Screen) -> tuple[Verdicts, Verdicts]:
        """Return that of each passage's document, and its own if that document shares any text."""
        whole = screen.of_documents(table)[rows]
        own, suspects = whole.copy(), np.flatnonzero(is_part & (whole > Likeness.NONE))
        own[suspects] = screen.of_texts(texts.take(to_arrow(suspects)))
        return whole, own

    verdicts = np.where(passages["bytes"] == 0, _BLANK, _OPEN).astype(np.uint8)
    if rules.example_hashes:
        whole, own = likeness(rules.examples)
        # A book that has an example in it loses just the passages that share its words.
        is_example = (whole >= Likeness.NEAR) | is_dropped(own) | (is_dropped(whole) & (own > Likeness.NONE))
        verdicts[is_example | rules.example_hashes.has(text_hashes(table["text"]))[rows]] = _EXAMPLE
    scored = np.maximum(*likeness(rules.scored))
    return passages, np.where(is_dropped(scored), scored, verdicts), text_hashes(texts)
