"""Every step from source to source: apply rules to each piece, and account for every document.

Curation, a user's script and a learned filter differ only in their rules. Counting, the list of drops,
origins, carried columns and parallelism are here.
"""

import pickle
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from corpusmill.core.arrays import Ids, to_arrow, to_numpy
from corpusmill.core.counts import Tally
from corpusmill.core.files import atomic_file
from corpusmill.core.parallel import thread_map
from corpusmill.core.progress import progress
from corpusmill.core.snapshots import Piece, Snapshot, write_snapshot
from corpusmill.curate.dropped import DROPPED, dropped_line
from corpusmill.curate.rule import Batch, Census, Change, Failure, Note, Rule

_INHERITED = ("dataset", "config", "split", "revision", "commit", "seed", "shuffle_buffer")


class Decision(NamedTuple):
    """A verdict that needs the whole source, such as which documents are copies."""

    measure: Callable[[Batch], Any]  # on the workers, for the documents that the rules kept
    decide: Callable[[Iterator[tuple[Ids, Any]]], Rule]  # on the driver, from all rows and measures


@dataclass
class _Outcome:
    """What the rules made of one piece."""

    rows: Ids
    table: pa.Table | None = None  # None while it can be read from the source again
    notes: Mapping[str, Ids] = field(default_factory=dict)
    dropped: dict[int, bytes] = field(default_factory=dict)  # each row's line in the list
    reasons: Counter[str] = field(default_factory=Counter)
    censuses: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))


def run_step(
    folder: Path,
    source: Snapshot,
    rules: Sequence[Rule],
    *,
    setting: str,
    decision: Decision | None = None,
    about: Mapping[str, Any] | None = None,
    tally: Tally | None = None,
    holds_gil: bool = False,
) -> dict[str, Any]:
    """Write the new snapshot and its list of dropped documents, and return the manifest.

    `about` joins the manifest, and `tally` may bring notes. `holds_gil` runs the rules in processes.
    """
    tally = tally or Tally()
    tally.read = len(source)
    described = {key: source.manifest[key] for key in _INHERITED if key in source.manifest}
    described |= {"source": source.name, **(about or {})}
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Files without a name, so that a killed stage leaves none behind.
    with TemporaryFile(dir=folder.parent) as listed, TemporaryFile(dir=folder.parent) as waiting:
        judge = partial(_judge, rules, decision.measure if decision else None)
        judged = source.map(judge, f"judge {source.name}", holds_gil=holds_gil)
        outcomes = _decided(source, judged, decision, waiting) if decision else (each for each, _ in judged)
        tables = _accounted(outcomes, tally, described, listed)
        manifest = write_snapshot(folder, tables, tally=tally, about=described, setting=setting)
        listed.seek(0)
        with atomic_file(folder / DROPPED) as file:
            shutil.copyfileobj(listed, file)
    return manifest


def _judge(
    rules: Sequence[Rule], measure: Callable[[Batch], Any] | None, piece: Piece
) -> tuple[_Outcome, Any]:
    batch = Batch(piece.read(), np.arange(piece.first, piece.first + piece.documents), piece)
    outcome = _Outcome(batch.rows)
    for rule in rules:
        batch = _apply(rule, batch, outcome)
    outcome.table = batch.table if batch.changed or not measure else None
    return outcome, measure(batch) if measure and len(batch) else None


def _apply(rule: Rule, batch: Batch, outcome: _Outcome) -> Batch:
    """Record what a rule finds, and return the documents that it keeps."""
    kept, after = np.ones(len(batch), bool), batch
    for finding in rule(batch) if len(batch) else ():
        match finding:
            case Failure(reason, failed, details):
                places = np.flatnonzero(failed & kept)
                kept[places] = False
                outcome.reasons[reason] += len(places)
                origins = batch.table.select(["file", "line"]).take(to_arrow(places))
                files, lines = origins["file"].to_pylist(), to_numpy(origins["line"]).tolist()
                for place, file, line in zip(places.tolist(), files, lines, strict=True):
                    row = int(batch.rows[place])
                    more = details(place) if details else {}
                    outcome.dropped[row] = dropped_line(file, line, reason, row, more)
            case Change(table):
                after = replace(after, table=table, changed=True)
            case Note(event, counts):
                after = replace(after, notes={**after.notes, event: counts + after.notes.get(event, 0)})
            case Census(key, values):
                outcome.censuses[key].update(values)
    if not kept.all():
        table = after.table.take(to_arrow(np.flatnonzero(kept)))
        notes = {event: counts[kept] for event, counts in after.notes.items()}
        after = replace(after, table=table, rows=after.rows[kept], notes=notes)
    outcome.rows, outcome.notes = after.rows, after.notes
    return after


def _decided(
    source: Snapshot, judged: Iterable[tuple[_Outcome, Any]], decision: Decision, waiting: IO[bytes]
) -> Iterator[_Outcome]:
    """Keep the outcomes on disk until the decision is made, so that no rule runs twice."""

    def measures() -> Iterator[tuple[Ids, Any]]:
        for outcome, measure in judged:
            pickle.dump(outcome, waiting, pickle.HIGHEST_PROTOCOL)
            if len(outcome.rows):
                yield outcome.rows, measure

    def finish(work: tuple[Piece, _Outcome]) -> _Outcome:
        piece, outcome = work
        table = piece.read() if outcome.table is None else outcome.table
        if len(table) > len(outcome.rows):
            table = table.take(to_arrow(outcome.rows - piece.first))
        outcome.table = _apply(last_rule, Batch(table, outcome.rows, piece, outcome.notes), outcome).table
        return outcome

    last_rule = decision.decide(measures())
    waiting.seek(0)
    finished = thread_map(finish, ((piece, pickle.load(waiting)) for piece in source.pieces))
    with progress(f"filter {source.name}", total=len(source)) as bar, closing(finished):
        for piece, outcome in zip(source.pieces, finished, strict=True):
            bar.update(piece.documents)
            yield outcome


def _accounted(
    outcomes: Iterable[_Outcome], tally: Tally, about: dict[str, Any], listed: IO[bytes]
) -> Iterator[pa.Table]:
    censuses: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for outcome in outcomes:
        listed.writelines(line for _, line in sorted(outcome.dropped.items()))
        tally.dropped.update(outcome.reasons)
        for event, counts in outcome.notes.items():
            tally.note(event, counts.sum())
        for key, counted in outcome.censuses.items():
            censuses[key].update(counted)
        if len(outcome.rows):
            yield outcome.table
    about |= {key: dict(counted.most_common()) for key, counted in censuses.items()}
