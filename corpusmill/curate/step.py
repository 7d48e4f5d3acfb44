"""Run a step from source to source: apply rules to each piece, and account for every document.

A rule is a pure function from a batch of documents to what it finds:

    def shouting(batch: Batch) -> Findings:
        yield Failure("shouting", to_flags(pc.utf8_is_upper(batch.texts)))

A rule sees only the documents that the rules before it kept, with their changes. Each of its findings has a
value for every document of the batch. It must pickle: a module's function, or a `partial` of one.

Curation, a user's script and a learned filter differ only in their rules. Counting, the list of drops,
origins, carried columns, the companion and parallelism are here.
"""

import json
import pickle
import shutil
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.core.arrays import Flags, Ids, Texts, as_text_array, to_arrow, to_flags, to_numpy
from corpusmill.core.bulk import Bulk
from corpusmill.core.documents import Tally
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import atomic_file
from corpusmill.core.outlines import outlined
from corpusmill.core.parallel import storage_map
from corpusmill.core.snapshots import Piece, Snapshot, write_snapshot
from corpusmill.core.terminal import progress
from corpusmill.curate.companion import open_companion, write_companion
from corpusmill.curate.drops import DROPPED, drop_entry, with_row

Details = Callable[[int], Mapping[str, Any]]

QUOTED_CHARS = 80  # of what a rule matched, in the list of drops
_MOST_REASONS = 100

# The keys of a source's manifest that still hold for what is made from it.
_INHERITED = ("dataset", "config", "split", "revision", "commit", "seed", "shuffle_buffer")


@dataclass(frozen=True)
class Batch:
    """The documents of one piece that are still kept."""

    table: pa.Table
    rows: Ids  # each one's place in the source
    piece: Piece
    notes: Mapping[str, Ids] = field(default_factory=dict)
    changed: bool = False  # whether a rule has rewritten the table

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def texts(self) -> pa.Array:
        return as_text_array(self.table["text"])

    def as_read(self, columns: Sequence[str] | None = None) -> pa.Table:
        """Read the same documents from the source again, as they were before any rule."""
        return self.piece.read(columns).take(to_arrow(self.rows - self.piece.first))


class Failure(NamedTuple):
    """The documents to drop for one reason. The first reason given for a document stands."""

    reason: str
    failed: Flags
    details: Details | None = None  # from a place in the batch to more keys for its entry in the list


class Rewrite(NamedTuple):
    """The same documents in the same order, with other texts, turns or columns."""

    table: pa.Table


class Note(NamedTuple):
    """A count for each document. The metrics give its sum over those that are kept in the end."""

    event: str
    counts: Ids | Flags


class Histogram(NamedTuple):
    """A value for each document. The metrics count each value, whether or not its document is kept."""

    key: str
    values: Sequence[str]


Findings = Iterable[Failure | Rewrite | Note | Histogram]
Rule = Callable[[Batch], Findings]


class Decision(NamedTuple):
    """A verdict that needs the whole source, such as which documents are copies."""

    measure: Callable[[pa.Table], Any]  # on the workers, for the documents that the rules kept
    decide: Callable[[Iterator[tuple[Ids, Any]]], Rule]  # on the driver, from all rows and measures


@dataclass
class _Outcome:
    """What the rules made of one piece. Rows count from the piece's start, so it holds wherever that lies.

    It pickles without the text and the turns that the source has, since it may be remembered or wait on disk.
    """

    rows: Ids
    table: pa.Table | None = None  # None where `table_of` has to make it again
    edits: "_Edits | None" = None  # None if no rule has rewritten the table
    notes: Mapping[str, Ids] = field(default_factory=dict)
    dropped: dict[int, bytes] = field(default_factory=dict)  # each row's line in the list, without its `row`
    reasons: Counter[str] = field(default_factory=Counter)
    histograms: defaultdict[str, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"table": None}

    def table_of(self, piece: Piece) -> pa.Table:
        """Return the documents that are kept, as the rules left them."""
        if self.table is not None:
            return self.table
        table = _taken(piece.read(), self.rows)
        return self.edits.applied_to(table) if self.edits else table


@dataclass(frozen=True)
class _Edits:
    """How a table differs from the same documents as they were read."""

    places: Ids  # of the texts that differ
    texts: pa.Array
    columns: dict[str, pa.ChunkedArray | None]  # all that it has, with None for those that are as they were

    @classmethod
    def between(cls, old: pa.Table, new: pa.Table) -> "_Edits":
        places = np.flatnonzero(to_flags(pc.not_equal(old["text"], new["text"])))
        columns = {
            name: None
            if name == "text" or (name in old.column_names and column.equals(old[name]))
            else column
            for name, column in zip(new.column_names, new.columns, strict=True)
        }
        return cls(places, as_text_array(new["text"].take(to_arrow(places))), columns)

    def applied_to(self, old: pa.Table) -> pa.Table:
        if len(self.places):
            order = np.arange(len(old))
            order[self.places] = len(old) + np.arange(len(self.places))
            texts = pa.concat_arrays([*old["text"].chunks, self.texts])
            old = with_field(old, "text", texts.take(to_arrow(order)))
        columns = [old[name] if column is None else column for name, column in self.columns.items()]
        return pa.Table.from_arrays(columns, list(self.columns))


class _Judged(NamedTuple):
    """A piece's outcome, with all that a decision needs of it."""

    outcome: Bulk[_Outcome]
    rows: Ids
    measure: Any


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
    remember: bool = False,
    reads: Sequence[Path] = (),
    companion: tuple[Snapshot, Sequence[Rule]] | None = None,
) -> dict[str, Any]:
    """Write the new snapshot and its list of dropped documents, and return the manifest.

    `about` joins the manifest, and `tally` may bring notes. `holds_gil` runs the rules in processes.
    `remember` and `reads` are as in `Snapshot.map`, for rules that need no document's place in the source.
    The source's companion goes through the same rules, unless `companion` gives other documents and theirs.
    It is spared the decision, since its documents are distinct and none is a copy of one that is trained on.
    """
    tally = tally or Tally()
    tally.read = len(source)
    described = inherited(source) | dict(about or {})
    folder.parent.mkdir(parents=True, exist_ok=True)
    scored, their_rules = companion or (open_companion(source), rules)
    carry = partial(_judge, their_rules, None)
    carrying = scored.map(carry, "scored text", holds_gil=holds_gil)
    carried = [
        each.outcome.get().table_of(piece) for piece, each in zip(scored.pieces, carrying, strict=True)
    ]
    # Files without a name, so that a killed stage leaves none behind.
    with TemporaryFile(dir=folder.parent) as listed, TemporaryFile(dir=folder.parent) as waiting:
        judge = partial(_judge, rules, decision.measure if decision else None)
        judged = source.map(
            judge, f"judge {source.name}", holds_gil=holds_gil, remember=remember, reads=reads
        )
        outcomes = _finished(source, judged, decision, waiting)
        if runs := source.manifest.get("runs"):
            outcomes = _counted_by_source(outcomes, runs, described)
        tables = _accounted(outcomes, tally, described, listed, setting)
        manifest = write_snapshot(folder, tables, tally=tally, about=described, setting=setting)
        listed.seek(0)
        with atomic_file(folder / DROPPED) as file:
            shutil.copyfileobj(listed, file)
    write_companion(folder, carried, setting)
    return manifest


def inherited(source: Snapshot) -> dict[str, Any]:
    """Return what the manifest of a snapshot says of the source that it is made from."""
    return {key: source.manifest[key] for key in _INHERITED if key in source.manifest} | {
        "source": source.name
    }


def _judge(rules: Sequence[Rule], measure: Callable[[pa.Table], Any] | None, piece: Piece) -> _Judged:
    """Apply the rules to one piece, and measure the documents that are left for the decision."""
    as_read, outcome = piece.read(), _Outcome(np.arange(piece.documents))
    batch = Batch(as_read, piece.first + outcome.rows, piece)
    for rule in rules:
        batch = _apply(rule, batch, outcome)
    outcome.table = batch.table
    if batch.changed:
        outcome.edits = _Edits.between(_taken(as_read, outcome.rows), batch.table)
    measured = measure(batch.table) if measure and len(batch) else None
    return _Judged(Bulk(outcome), outcome.rows, measured)


def _apply(rule: Rule, batch: Batch, outcome: _Outcome) -> Batch:
    """Record what a rule finds, and return the documents that it keeps."""
    if not len(batch):
        return batch
    kept, after = np.ones(len(batch), bool), batch
    for finding in rule(batch):
        match finding:
            case Failure(reason, failed, details):
                places = np.flatnonzero(failed & kept)
                kept[places] = False
                outcome.reasons[reason] += len(places)
                origins = batch.table.select(["file", "line"]).take(to_arrow(places))
                files, lines = origins["file"].to_pylist(), to_numpy(origins["line"]).tolist()
                for place, file, line in zip(places.tolist(), files, lines, strict=True):
                    entry = drop_entry(file, line, reason, details(place) if details else {})
                    outcome.dropped[int(outcome.rows[place])] = entry
            case Rewrite(table):
                after = replace(after, table=table, changed=True)
            case Note(event, counts):
                after = replace(after, notes={**after.notes, event: counts + after.notes.get(event, 0)})
            case Histogram(key, values):
                outcome.histograms[key].update(values)
    if not kept.all():
        table = after.table.take(to_arrow(np.flatnonzero(kept)))
        notes = {event: counts[kept] for event, counts in after.notes.items()}
        after = replace(after, table=table, rows=after.rows[kept], notes=notes)
    outcome.rows, outcome.notes = outcome.rows[kept], after.notes
    return after


def _finished(
    source: Snapshot, judged: Iterable[_Judged], decision: Decision | None, waiting: IO[bytes]
) -> Iterator[tuple[Piece, _Outcome]]:
    """Give each outcome its table. Until a decision is made they wait on disk, so that no rule runs twice."""

    def measures() -> Iterator[tuple[Ids, Any]]:
        for piece, (outcome, rows, measure) in zip(source.pieces, judged, strict=True):
            pickle.dump(outcome, waiting, pickle.HIGHEST_PROTOCOL)
            if len(rows):
                yield piece.first + rows, measure

    last_rule, outcomes = None, (each.outcome for each in judged)
    if decision:
        last_rule, outcomes = decision.decide(measures()), (pickle.load(waiting) for _ in source.pieces)
        waiting.seek(0)
    finished = storage_map(partial(_finish, last_rule), zip(source.pieces, outcomes, strict=True))
    with progress(f"filter {source.name}", total=len(source)) as bar, closing(finished):
        for piece, (outcome, table) in zip(source.pieces, finished, strict=True):
            if decision:  # Without one, the judging shows the progress.
                bar.update(piece.documents)
            yield piece, replace(outcome, table=table)


def _finish(last_rule: Rule | None, work: tuple[Piece, Bulk[_Outcome]]) -> tuple[_Outcome, pa.Table]:
    piece, outcome = work[0], work[1].get()
    batch = Batch(outcome.table_of(piece), piece.first + outcome.rows, piece, outcome.notes)
    table = (_apply(last_rule, batch, outcome) if last_rule else batch).table
    return replace(outcome, table=None, edits=None), outlined(table)


def _taken(table: pa.Table, rows: Ids) -> pa.Table:
    return table if len(rows) == len(table) else table.take(to_arrow(rows))


def _accounted(
    outcomes: Iterable[tuple[Piece, _Outcome]],
    tally: Tally,
    about: dict[str, Any],
    listed: IO[bytes],
    setting: str,
) -> Iterator[pa.Table]:
    """Yield each piece's kept documents, and put the rest in `tally` and the list of drops.

    The histograms go into `about` at the end, which is before the manifest is written.
    """
    histograms: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for piece, outcome in outcomes:
        listed.writelines(with_row(line, piece.first + row) for row, line in sorted(outcome.dropped.items()))
        tally.dropped.update(outcome.reasons)
        require_few_reasons(+tally.dropped, setting)
        for event, counts in outcome.notes.items():
            tally.note(event, counts.sum())
        for key, counted in outcome.histograms.items():
            histograms[key].update(counted)
        if len(outcome.rows):
            yield outcome.table
    about |= {key: dict(counted.most_common()) for key, counted in histograms.items()}


def require_few_reasons(reasons: Collection[str], setting: str) -> None:
    """Refuse more reasons than the metrics and the report can list. Only a script can give so many."""
    if len(reasons) > _MOST_REASONS:
        raise CorpusmillError(
            f"{setting} drops documents for over {_MOST_REASONS} reasons, such as {min(reasons)} and "
            f"{max(reasons)}. A reason names a kind of drop, so leave counts and ids out of it."
        )


def _counted_by_source(
    outcomes: Iterable[tuple[Piece, _Outcome]], runs: list[tuple[str, int]], about: dict[str, Any]
) -> Iterator[tuple[Piece, _Outcome]]:
    """Pass the outcomes on, and at the end put into `about` what is left of each source of a list."""
    ends = list(accumulate(documents for _, documents in runs))
    drops = [Counter[str]() for _ in runs]
    for piece, outcome in outcomes:
        for row, line in outcome.dropped.items():
            drops[bisect_right(ends, piece.first + row)][json.loads(line)["reason"]] += 1
        yield piece, outcome
    tallies, about["runs"] = defaultdict[str, Tally](Tally), []
    for (name, read), dropped in zip(runs, drops, strict=True):
        tallies[name].add(Tally(read, read - dropped.total(), dropped))
        about["runs"].append([name, read - dropped.total()])
    about["by_source"] = {name: tally.as_metrics() for name, tally in tallies.items()}


def new_texts(batch: Batch, texts: Texts) -> Rewrite:
    return Rewrite(with_field(batch.table, "text", as_text_array(texts)))


def with_field(table: pa.Table, name: str, values: pa.Array) -> pa.Table:
    """Return the table with other values in one of its columns."""
    return table.set_column(table.column_names.index(name), name, values)


def found(describe: Callable[[int], str]) -> Details:
    """Return details that say in a few words what a rule matched, such as `31 words`."""
    return lambda place: {"found": describe(place)}


def over(reason: str, share: float | None, part: Ids, whole: Ids, unit: str) -> Failure:
    """Fail the documents in which `part` is more than `share` of `whole`."""
    failed = outside(part, whole, None, share)
    return Failure(reason, failed, found(lambda i: f"{part[i]} of {whole[i]} {unit}"))


def outside(part: Ids, whole: Ids | int, least: float | None, most: float | None) -> Flags:
    """Flag where `part` over `whole` passes a threshold. One that is None is off.

    Every machine rounds a quotient alike, and 57 of 100 equals 0.57, whereas 0.57 * 100 is not 57.
    """
    ratios = part / np.maximum(whole, 1)
    flags: Flags = (ratios < (least or 0)) | (ratios > (np.inf if most is None else most))
    return flags
