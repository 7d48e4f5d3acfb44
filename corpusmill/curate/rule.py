"""What a rule is: a pure function from a batch of documents to what it finds.

    def shouting(batch: Batch) -> Findings:
        yield Failure("shouting", flags_of(pc.utf8_is_upper(batch.texts)))

A rule sees only the documents that the rules before it kept, with their changes. Each of its findings
has a value for every document of the batch. It must pickle: a module's function, or a `partial` of one.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids, Texts, as_text_array, offsets_of, to_arrow, to_numpy
from corpusmill.core.snapshots import Piece

Flags = NDArray[np.bool_]
Details = Callable[[int], Mapping[str, Any]]

QUOTED_CHARS = 80  # of what a rule matched, in the list of drops


@dataclass(frozen=True)
class Batch:
    """The documents of one piece that are still kept."""

    table: pa.Table
    rows: Ids  # each one's place in the source
    piece: Piece
    notes: Mapping[str, Ids] = field(default_factory=dict)
    changed: bool = False

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def texts(self) -> pa.Array:
        return as_text_array(self.table["text"])

    def as_read(self, columns: Sequence[str] | None = None) -> pa.Table:
        """The same documents as the source has them."""
        return self.piece.read(columns).take(to_arrow(self.rows - self.piece.first))


class Failure(NamedTuple):
    """Drop these documents. The first reason given for one stands."""

    reason: str
    failed: Flags
    details: Details | None = None  # from a place in the batch to more keys for its entry in the list


class Change(NamedTuple):
    """The same documents in the same order, with other texts, turns or columns."""

    table: pa.Table


class Note(NamedTuple):
    """A count for each document. The metrics give its sum over those that are kept in the end."""

    event: str
    counts: Ids | Flags


class Census(NamedTuple):
    """A value for each document. The metrics count each value, whether or not its document is kept."""

    key: str
    values: Sequence[str]


Findings = Iterable[Failure | Change | Note | Census]
Rule = Callable[[Batch], Findings]


def new_texts(batch: Batch, texts: Texts) -> Change:
    return Change(with_field(batch.table, "text", as_text_array(texts)))


def with_field(table: pa.Table, name: str, values: pa.Array) -> pa.Table:
    return table.set_column(table.column_names.index(name), name, values)


def found(describe: Callable[[int], str]) -> Details:
    """Details that say in a few words what a rule matched, such as `31 words`."""
    return lambda place: {"found": describe(place)}


def over(reason: str, percent: int, part: Ids, whole: Ids, unit: str) -> Failure:
    """Thresholds are whole percentages, so that no verdict rests on a worker's float arithmetic."""
    return Failure(reason, 100 * part > percent * whole, found(lambda i: f"{part[i]} of {whole[i]} {unit}"))


def joined_failures(failures: Sequence[Failure]) -> Failure:
    """One reason's failure for a whole batch, from those for its consecutive parts."""
    offsets = offsets_of([len(failure.failed) for failure in failures]).tolist()

    def details(place: int) -> Mapping[str, Any]:
        part = bisect_right(offsets, place) - 1
        describe = failures[part].details
        return describe(place - offsets[part]) if describe else {}

    return Failure(failures[0].reason, np.concatenate([failure.failed for failure in failures]), details)


def flags_of(booleans: "pa.Array | pa.ChunkedArray") -> Flags:
    return to_numpy(booleans.cast(pa.uint8())).astype(bool)


def as_booleans(flags: Flags) -> pa.Array:
    return to_arrow(flags.astype(np.uint8)).cast(pa.bool_())
