"""Cut a selection's ranking at its budget of tokens, and write the passages in a shuffled order.

Joined neighbours have other tokens than their passages had apart. So the cut is found by trials, each of
which counts the documents that it would give, and encodes only those that no earlier trial had.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.chat.roles import ChatWriter, chat_writer
from corpusmill.core.arrays import Ids, as_text_array, offsets_of, permutation, to_arrow, to_numpy
from corpusmill.core.documents import MAX_LISTED, Tally, with_column
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import atomic_file
from corpusmill.core.outlines import outlined
from corpusmill.core.parallel import ordered_map, storage_map
from corpusmill.core.snapshots import Piece, Snapshot, write_snapshot
from corpusmill.curate.companion import write_companion
from corpusmill.curate.drops import DROPPED, dropped_line, find_origins
from corpusmill.curate.linear import Scores
from corpusmill.curate.passages import PASSAGE, Passages, joined_passages
from corpusmill.curate.ranking import BYTES_A_TOKEN, Ranking, in_piece, passage_documents, read_ranking
from corpusmill.curate.select import read_about, read_scores
from corpusmill.curate.step import inherited
from corpusmill.matching.held_out import HeldOut, Screen, is_dropped
from corpusmill.mix.count import sizes_of
from corpusmill.mix.spool import DOCUMENT_BYTES, DocumentSpool, gather
from corpusmill.settings.selected import SelectedSource
from corpusmill.tokens.tokenizer import Tokenizer, load_tokenizer

_UNSPENT = 0.001  # of the budget; while more is left, a passage that does not fit is passed over
_MOST_PASSED_OVER = 8  # times
_BUCKET_BYTES = 32 << 20  # of the shuffled order, which are in memory at once


def select_by_budget(
    folder: Path,
    source: Snapshot,
    aside: Snapshot,
    scores_folder: Path,
    settings: SelectedSource,
    held_out: HeldOut,
    template: str | None = "auto",
) -> dict[str, Any]:
    """Write the selected snapshot, its list of dropped documents and its companion, and return the manifest.

    Chats count as `template` writes them. All the scored documents in `aside` go to the companion.
    """
    assert settings.tokens and settings.tokenizer
    ranking = read_ranking(scores_folder, source, settings, held_out)
    tokenizer = load_tokenizer(settings.tokenizer, sample=[text[:5000] for text in source.sample()])
    tokenizer.expect(BYTES_A_TOKEN * settings.tokens)
    chats = chat_writer(template, tokenizer, [source], settings.key)
    counter = _Counter(source, _Measure(tokenizer, chats, held_out.screen))
    picked = _within_budget(ranking.passages, counter, settings.tokens, settings.key)
    joined = joined_passages(picked)
    sizes = counter.sizes(joined)
    joined, sizes = joined[sizes > 0], sizes[sizes > 0]
    scores = None if settings.ranks_passages else read_scores(scores_folder, sign=settings.sign)
    left = np.delete(np.arange(len(source)), joined["row"])
    about = inherited(source) | {
        "seed": settings.seed,
        "shuffle_buffer": None,
        "scorer": read_about(scores_folder)["scorer"],
        "budget": settings.tokens,
        "tokens": int(sizes.sum()),
        "passages": len(picked),
        "tokens_by_source": _tokens_by_source(source, joined, sizes),
        **tokenizer.as_metrics(),
        **({"template": template} if chats else {}),
        **held_out.as_metrics(),
    }
    tables, tally = _shuffled(source, joined, scores, settings.seed), _tally(ranking, left, len(joined))
    manifest = write_snapshot(folder, tables, tally=tally, about=about, setting=settings.key)
    with atomic_file(folder / DROPPED) as file:
        file.writelines(_dropped_lines(source, ranking, left))
    write_companion(folder, (piece.read() for piece in aside.pieces), settings.key)
    return manifest


def write_head(folder: Path, source: Snapshot, ranking: Ranking, size: int, settings: SelectedSource) -> None:
    """Write the head of a ranking that reaches `size` bytes, for a tokenizer that has yet to count it."""
    count = np.searchsorted(offsets_of(ranking.passages["bytes"]), size)
    joined = joined_passages(ranking.passages[:count])
    tables, tally = _shuffled(source, joined, None, settings.seed), Tally(read=len(joined))
    write_snapshot(folder, tables, tally=tally, about=inherited(source), setting=settings.key)


@dataclass(frozen=True)
class _Measure:
    """The work of counting tokens, as a worker gets it."""

    tokenizer: Tokenizer
    chats: ChatWriter | None
    screen: Screen

    def __call__(self, work: tuple[Piece, Passages]) -> Ids:
        piece, joined = work
        table = passage_documents(piece.read(), piece.first, joined)
        # Passages that each passed the screen may fail it once they are joined. Those count as nothing.
        is_scored = is_dropped(self.screen.of_texts(table["text"]))
        return np.where(is_scored, 0, sizes_of(table, self.tokenizer, self.chats))


class _Counter:
    """The tokens of joined passages, as shards hold them. It remembers the last that it was asked for."""

    def __init__(self, source: Snapshot, measure: _Measure) -> None:
        self._source, self._measure = source, measure
        self._known: Passages = np.zeros(1, PASSAGE)  # One that matches nothing spares an empty case.
        self._sizes: Ids = np.zeros(1, np.int64)

    def sizes(self, joined: Passages) -> Ids:
        places = np.searchsorted(_keys(self._known), _keys(joined)).clip(max=len(self._known) - 1)
        sizes: Ids = self._sizes[places]
        is_new = self._known[places] != joined
        if is_new.any():
            holds_gil = self._measure.chats is not None and self._measure.chats.holds_gil
            counted = ordered_map(self._measure, _by_piece(self._source, joined[is_new]), holds_gil=holds_gil)
            sizes[is_new] = np.concatenate(list(counted))
            self._known, self._sizes = joined, sizes
        return sizes

    def total(self, passages: Passages) -> int:
        return int(self.sizes(joined_passages(passages)).sum()) if len(passages) else 0


def _keys(passages: Passages) -> Ids:
    """Return a number for each passage that rises in the source's order."""
    keys: Ids = passages["row"].astype(np.uint64) << np.uint64(32) | passages["start"]
    return keys


def _by_piece(source: Snapshot, passages: Passages) -> Iterator[tuple[Piece, Passages]]:
    """Yield the pieces that have any of these passages, each with its own."""
    return ((piece, own) for piece in source.pieces if len(own := passages[in_piece(passages, piece)]))


def _within_budget(ranked: Passages, counter: _Counter, budget: int, setting: str) -> Passages:
    """Return the head of the ranking that fills the budget, less the passages that were too long for it."""
    count, total = _longest_head(ranked, counter, budget, 0, 0)
    if count == len(ranked) and total < budget:
        raise CorpusmillError(
            f"params.yaml: {setting}.tokens is {budget}, but the source has only {total} tokens that may be "
            "picked, without copies, the examples and scored text. Lower it, or give it more text."
        )
    for _ in range(_MOST_PASSED_OVER):
        if count == len(ranked) or budget - total <= _UNSPENT * budget:
            break
        rest, room = ranked[count + 1 :], BYTES_A_TOKEN * (budget - total)
        ranked = np.concatenate([ranked[:count], rest[rest["bytes"] < min(room, ranked["bytes"][count])]])
        count, total = _longest_head(ranked, counter, budget, count, total)
    if not total:
        raise CorpusmillError(
            f"params.yaml: {setting}.tokens is {budget}, which is less than one passage has. Raise it."
        )
    return ranked[:count]


def _longest_head(ranked: Passages, counter: _Counter, budget: int, fits: int, total: int) -> tuple[int, int]:
    """Return how many passages fit, and their tokens. The first `fits` are known to, and have `total`."""
    depths, too_many = offsets_of(ranked["bytes"]), len(ranked) + 1
    count, found = fits, total
    while too_many - fits > 1:
        bytes_a_token = depths[count] / found if found else BYTES_A_TOKEN / 2
        guess = np.searchsorted(depths, depths[count] + (budget - found) * bytes_a_token, "right") - 1
        count = min(max(int(guess), fits + 1), too_many - 1)
        if (found := counter.total(ranked[:count])) <= budget:
            fits, total = count, found
        else:
            too_many = count
    return fits, total


def _shuffled(source: Snapshot, joined: Passages, scores: Scores | None, seed: int) -> Iterator[pa.Table]:
    """Yield the documents in a seeded order, a few pieces at a time."""
    order, buckets = permutation(len(joined), seed, "selection"), np.zeros(len(joined), np.int32)
    buckets[order] = offsets_of(joined["bytes"][order] + DOCUMENT_BYTES)[:-1] // _BUCKET_BYTES
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        spool, first = DocumentSpool(Path(scratch, "spool"), len(joined)), 0
        for table in storage_map(partial(_documents, scores), _by_piece(source, joined)):
            places = np.argsort(buckets[first : first + len(table)], kind="stable")
            spool.add(table.take(to_arrow(places)), first + places, buckets[first + places])
            first += len(table)
        spool.flush()
        spool.expect(order)
        for rows in np.split(order, np.flatnonzero(np.diff(buckets[order])) + 1):
            yield gather([spool], np.zeros_like(rows), rows)


def _documents(scores: Scores | None, work: tuple[Piece, Passages]) -> pa.Table:
    piece, joined = work
    table = passage_documents(piece.read(), piece.first, joined)
    return outlined(table if scores is None else with_column(table, "score", scores[joined["row"]]))


def _tokens_by_source(source: Snapshot, joined: Passages, sizes: Ids) -> dict[str, int]:
    origins = find_origins([source], joined["row"]).origins
    names = pc.dictionary_encode(as_text_array(origins["source"]))
    totals = np.bincount(to_numpy(names.indices), sizes).astype(np.int64).tolist()
    return dict(sorted(zip(names.dictionary.to_pylist(), totals, strict=True)))


def _tally(ranking: Ranking, left: Ids, kept: int) -> Tally:
    """Count the source's documents. One that gives several counts as read again for each further one."""
    tally = Tally(read=len(left) + kept)
    tally.note("extra_parts", tally.read - len(ranking.verdicts))
    for verdict, count in zip(*np.unique(ranking.verdicts[left], return_counts=True), strict=True):
        tally.drop(ranking.reasons[verdict], count)
    return tally


def _dropped_lines(source: Snapshot, ranking: Ranking, left: Ids) -> Iterator[bytes]:
    """List up to `MAX_LISTED` documents of each reason, from all over the source."""
    verdicts = ranking.verdicts[left]
    groups = (left[verdicts == verdict] for verdict in np.unique(verdicts))
    rows = np.sort(np.concatenate([left[:0], *(each[:: len(each) // MAX_LISTED + 1] for each in groups)]))
    origins = find_origins([source], rows).origins
    for row, origin in zip(rows.tolist(), origins.to_pylist(), strict=True):
        yield dropped_line(origin["file"], origin["line"], ranking.reasons[ranking.verdicts[row]], row, {})
