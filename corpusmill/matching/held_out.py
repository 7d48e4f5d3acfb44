"""Keep scored documents out of every mix, selection, artifact and tokenizer.

set_aside.py chooses them. A stage opens them with `load_scored`, or with `load_held_out` if it makes a
tokenizer. It then either reads its source through `HeldOut.keep_out`, or applies a `Screen` to the pieces
that it reads anyway. leaks.py decides what is too like them, and docs/reference/mixing.md gives the rule.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import product, starmap
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.core import layout
from corpusmill.core.arrays import (
    Ids,
    Texts,
    offsets_of,
    row_hashes,
    row_sums,
    text_buffers,
    to_arrow,
)
from corpusmill.core.documents import Tally, origin_hashes
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import read_json, require
from corpusmill.core.origins import MIXED_FROM
from corpusmill.core.snapshots import Piece, Snapshot, open_snapshot
from corpusmill.matching.boilerplate import read_boilerplate
from corpusmill.matching.leaks import HeldTexts, Likeness, ReferenceIndex, index_references
from corpusmill.matching.ngrams import FEWEST_WORDS, NGRAM, Hashes, NgramIndex, small_batches, words_of
from corpusmill.matching.passages import (
    COMPARED,
    as_reference,
    other_texts,
    prompts_in,
    scored_texts,
)
from corpusmill.settings.inputs import LocalSource, ReadSettings
from corpusmill.settings.params import Params
from corpusmill.settings.scored import sets_text_aside

# Each likeness that drops a document, and the reason under which it is counted.
REASONS = {
    Likeness.SAME: "held_out",
    Likeness.NEAR: "near_held_out",
    Likeness.CONTAINS: "contains_held_out",
}
BENCHMARK_REASON = "benchmark."  # and the benchmark's name
# The settings that decide which text a file's name and a line stand for.
_WHAT_A_LINE_IS = {
    *("dataset", "revision", "format", "rows_field"),
    *("text_field", "chat_fields", "separator", "section_chars"),
}
_MOST_BENCHMARKS = 200  # as a document's likeness, or a mix's verdict on it, is one byte


def load_held_out(params: Params) -> "HeldOut":
    """Open what the stage `held_out` set aside. It is empty if params.yaml has no such section."""
    # `auto` takes nothing from a source of one document.
    names = [
        name
        for name, count in params.held_out.items()
        if count != "auto" or (require(layout.HELD_OUT) / name).exists()
    ]
    snapshots = open_held_out(layout.HELD_OUT, names).snapshots
    for name in names:
        if params.held_out[name] is None:  # An earlier release recorded no role.
            held = as_reference(snapshots[name], params)
            snapshots[name] = replace(held, manifest=held.manifest | {"role": "benchmark"})
    return HeldOut(snapshots, readings={name: params.read_settings(name) for name in params.sources.names()})


def load_scored(params: Params) -> "HeldOut":
    """Open all that a model is scored on: `held_out`, the test split and every set's validation text."""
    set_aside: dict[str, dict[str, Snapshot]] = {}
    # A project of an earlier release has no record, and has set nothing aside.
    if sets_text_aside(params) and (layout.SET_ASIDE_RECORD.exists() or layout.SET_ASIDE.exists()):
        for name in read_json(layout.SET_ASIDE / layout.SET_ASIDE_LIST)["snapshots"]:
            snapshot = open_snapshot(layout.SET_ASIDE / name)
            set_aside.setdefault(name.partition("/")[0], {})[snapshot.name] = snapshot
    return replace(load_held_out(params), set_aside=set_aside)


def _read_alike(one: ReadSettings, other: ReadSettings) -> bool:
    """Tell whether equal origins mean one document in two sources, given how each was read."""
    if one.model_dump(include=_WHAT_A_LINE_IS) != other.model_dump(include=_WHAT_A_LINE_IS):
        return False
    if not (isinstance(one, LocalSource) and isinstance(other, LocalSource)):
        return True
    # Origins give only the last name of a path outside the project, so equal names prove nothing.
    paths = ([path.resolve() for path, _ in each.each_path()] for each in (one, other))
    return any(
        first.is_relative_to(second) or second.is_relative_to(first) for first, second in product(*paths)
    )


def open_held_out(folder: Path, names: Sequence[str]) -> "HeldOut":
    return HeldOut({name: open_snapshot(require(folder / name)) for name in sorted(names)})


@dataclass(frozen=True)
class HeldOut:
    """A project's scored documents. There may be none."""

    snapshots: dict[str, Snapshot] = field(default_factory=dict)  # those of `held_out`, by their source
    set_aside: dict[str, dict[str, Snapshot]] = field(default_factory=dict)  # by their set, then their source
    # How each source was read. A mix of several has no such settings, as it has been screened.
    readings: Mapping[str, Sequence[ReadSettings]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return any(self.sets.values())

    @property
    def sets(self) -> dict[str, dict[str, Snapshot]]:
        """Each set's snapshots by source. The sets have names such as `held_out`, `test` and `shards.web`."""
        return {"held_out": self.snapshots, **self.set_aside}

    @property
    def scored(self) -> list[Snapshot]:
        """The snapshots of all the sets."""
        return [snapshot for sources in self.sets.values() for snapshot in sources.values()]

    @property
    def sha256(self) -> str:
        hashes = sorted(snapshot.manifest["sha256"] for snapshot in self.scored)
        return hashlib.sha256("".join(hashes).encode()).hexdigest()

    def as_metrics(self) -> dict[str, str]:
        """Return the key by which an output records the held-out text that it was kept from."""
        return {"held_out_sha256": self.sha256} if self else {}

    def drop_metrics(self, drops: Tally) -> dict[str, Any]:
        """Return the metrics of a stage whose only drops are the ones that `keep_out` counted."""
        return {"dropped": drops.as_metrics()["dropped"], **self.as_metrics()} if self else {}

    @cached_property
    def screen(self) -> "Screen":
        """The screen for these documents. Its index is built on first use."""
        if not self:
            return Screen()
        sought = (scored_texts(snapshot, read_boilerplate(snapshot)) for snapshot in self.scored)
        texts, prompts = map(pa.concat_arrays, zip(*sought, strict=True))
        held = HeldTexts.of(texts, np.concatenate([read_boilerplate(snapshot) for snapshot in self.scored]))
        hashes = _prompt_hashes(prompts)[1]
        benchmarks = [each for each in self.snapshots.values() if each.manifest.get("role") == "benchmark"]
        return Screen(held, NgramIndex.of(hashes), _Benchmarks.of(benchmarks) if benchmarks else None)

    def screen_for(self, source: Snapshot) -> "Screen":
        """Return `screen` with the origins that it can tell in `source`, whose tables must bring theirs.

        For a mix or a selection that has been through it already, return one that passes all.
        """
        if source.manifest.get("held_out_sha256") == self.sha256:
            return Screen()
        if not (origins := self._origins_in(source.name)):
            return self.screen
        listed = {name: self._origins_in(name) for name in source.manifest.get("by_source", ())}
        return replace(self.screen, origins=origins, listed=listed)

    def _origins_in(self, source: str) -> NgramIndex | None:
        """Index the origins of the scored documents that were read as a source's own were."""

        def readings(source: str) -> list[ReadSettings]:
            return [each for name in layout.source_names(source) for each in self.readings.get(name, ())]

        origins = [
            origin_hashes(piece.read(["file", "line"]))
            for each in self.scored
            if each.manifest.get("by_origin")
            if any(starmap(_read_alike, product(readings(source), readings(each.name))))
            for piece in each.pieces
        ]
        return NgramIndex.of(np.concatenate(origins)) if origins else None

    def keep_out(
        self,
        source: Snapshot,
        tally: Tally | None = None,
        *,
        head: int | None = None,
        listed: dict[int, str] | None = None,
    ) -> Snapshot:
        """Return a view of `source` without the held-out documents and their near copies.

        No text is copied. The drops go into the view's manifest, and into `tally` as both read and dropped.
        With `head`, the view is the first `head` documents that are left, and the rest of the source is not
        read. `listed` gets the reason of each dropped row.
        """
        screen = self.screen_for(source)
        if screen.held is None:
            return source.head(head)
        drops, pieces, count = Tally(), [], 0
        for piece, likeness in zip(source.pieces, screen.of_source(source), strict=True):
            rows = np.flatnonzero(~is_dropped(likeness))
            if head is not None:
                rows = rows[: head - count]
            if len(rows):
                pieces.append(_PieceSubset(piece.path, count, len(rows), whole=piece, rows=rows))
            count += len(rows)
            if count == head and len(rows):
                likeness = likeness[: rows[-1]]  # what follows the last document counts as not read
            screen.count_drops(likeness, drops)
            if listed is not None:
                lost, reasons = np.flatnonzero(is_dropped(likeness)).tolist(), screen.reasons
                listed |= {piece.first + row: reasons[likeness[row]] for row in lost}
            if count == head:
                break
        if not pieces:
            raise all_held_out(source.name)
        drops.read = drops.dropped.total()
        if tally is not None:
            tally.add(drops)
        dropped = dict(sorted((Counter(source.manifest["dropped"]) + drops.dropped).items()))
        counts = {"kept": source.manifest["kept"] - drops.read, "dropped": dropped}
        counts["runs"] = []  # They count the rows of the whole source.
        return replace(source, manifest=source.manifest | counts | self.as_metrics(), pieces=tuple(pieces))


NOTHING_HELD_OUT = HeldOut()


@dataclass(frozen=True)
class _Benchmarks:
    """The texts of all the benchmarks, in one index."""

    names: list[str]
    firsts: Ids  # the number that each one's first document has in the index
    index: ReferenceIndex

    @classmethod
    def of(cls, snapshots: Sequence[Snapshot]) -> "_Benchmarks":
        if len(snapshots) > _MOST_BENCHMARKS:
            raise CorpusmillError(
                f"params.yaml: held_out names {len(snapshots)} benchmarks, over {_MOST_BENCHMARKS}. "
                "Read several as one source."
            )
        firsts = offsets_of([len(each) for each in snapshots])
        return cls([each.name for each in snapshots], firsts, index_references(snapshots, NGRAM))


@dataclass(frozen=True)
class Screen:
    """The rule for scored text, for one piece at a time. It pickles, so it can go to any worker."""

    held: HeldTexts | None = None
    prompts: NgramIndex | None = None
    benchmarks: _Benchmarks | None = None
    origins: NgramIndex | None = None
    listed: Mapping[str, NgramIndex | None] = field(default_factory=dict)  # those of each source of a list

    @property
    def reasons(self) -> dict[int, str]:
        """Each likeness that drops a document, and the reason under which it is counted."""
        names = enumerate(self.benchmarks.names if self.benchmarks else [], Likeness.BENCHMARK)
        return dict([*REASONS.items(), *((level, BENCHMARK_REASON + name) for level, name in names)])

    def of_texts(self, texts: Texts) -> NDArray[np.uint8]:
        """Return the `Likeness` of each text, for `is_dropped` and `count_drops`."""
        if self.held is None:
            return np.zeros(len(texts), np.uint8)
        parts = []
        for batch in small_batches(texts):
            words = words_of(batch)
            parts.append(self.held.of_words(batch, words))
            if self.benchmarks:
                matches = self.benchmarks.index.matches(words)
                numbers = np.searchsorted(self.benchmarks.firsts, matches[matches >= 0], "right") - 1
                parts[-1][matches >= 0] = numbers + int(Likeness.BENCHMARK)
        return np.concatenate(parts)

    def of_documents(self, table: pa.Table) -> NDArray[np.uint8]:
        """Return each document's highest `Likeness`, over its text, its origin and all that a chat has."""
        likeness = self.of_texts(table["text"])
        if self.held is None or len(table) == 0:
            return likeness
        for rows, texts in other_texts(table):
            np.maximum.at(likeness, rows, self.of_texts(texts))
        if self.prompts:
            for rows, texts in prompts_in(table):
                places, hashes = _prompt_hashes(texts)
                np.maximum.at(likeness, rows[places[self.prompts.has(hashes)]], np.uint8(Likeness.NEAR))
        if self.origins:
            np.maximum.at(likeness, self._scored_origins(table, self.origins), np.uint8(Likeness.SAME))
        return likeness

    def of_source(self, source: Snapshot) -> Iterator[NDArray[np.uint8]]:
        """Yield what `of_documents` gives for each piece."""
        return source.map(partial(_piece_likeness, self), f"held-out text in {source.name}", remember=True)

    def _scored_origins(self, table: pa.Table, origins: NgramIndex) -> Ids:
        """Find the rows with a scored origin. Two sources of a list may have files of the same name."""
        hashes = origin_hashes(table)
        rows = origins.find(hashes)[0]
        if not self.listed or MIXED_FROM not in table.column_names:
            return rows
        names = table[MIXED_FROM].take(to_arrow(rows)).to_pylist()
        own = (self.listed.get(name, origins) for name in names)
        return rows[
            [bool(index and index.has(hashes[[row]])[0]) for row, index in zip(rows, own, strict=True)]
        ]

    def count_drops(self, likeness: NDArray[np.uint8], tally: Tally) -> None:
        """Count the dropped documents in `tally`, by their reasons."""
        for level, reason in self.reasons.items():
            tally.drop(reason, int(np.count_nonzero(likeness == level)))


def is_dropped(likeness: NDArray[np.uint8]) -> NDArray[np.bool_]:
    """Flag the documents that are too like scored text to train on."""
    return likeness > Likeness.SOME


def is_scored_reason(reason: str) -> bool:
    """Tell whether a `Screen` counts drops under this reason."""
    return reason in REASONS.values() or reason.startswith(BENCHMARK_REASON)


def all_held_out(source: str) -> CorpusmillError:
    """Return the error for a source of which nothing is left to train on."""
    return CorpusmillError(
        f"params.yaml: scored text leaves nothing of {source} to train on, as each of its documents is in "
        "held_out, the test split or a validation part, or is near one that is. Set fewer documents aside, "
        "or train on another source."
    )


@dataclass(frozen=True, kw_only=True)
class _PieceSubset(Piece):
    """Some rows of a piece."""

    whole: Piece
    rows: Ids

    def read(self, columns: Sequence[str] | None = None) -> pa.Table:
        table = self.whole.read(columns)
        return table if self.documents == len(table) else table.take(to_arrow(self.rows[: self.documents]))

    def detached(self) -> Piece:
        return replace(self, first=0, content=b"", whole=self.whole.detached())

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(_PieceSubset, whole=self.whole, rows=self.rows), (
            self.path,
            self.first,
            self.documents,
            self.content,
        )


def _piece_likeness(screen: Screen, piece: Piece) -> NDArray[np.uint8]:
    return screen.of_documents(piece.read([*COMPARED, "file", "line", MIXED_FROM]))


def _prompt_hashes(prompts: pa.Array) -> tuple[Ids, Hashes]:
    """Return the places of the prompts that are too long to be everyday phrases, and hash their words."""
    words, (data, offsets) = words_of(prompts), text_buffers(prompts)
    # A Chinese or Japanese character is a word, but says about half as much. Its first byte tells it.
    characters = row_sums((data >= 0xE3) & (data <= 0xE9), offsets)
    places = np.flatnonzero(words.counts - characters // 2 >= FEWEST_WORDS)
    return places, row_hashes(words.hashes, words.offsets)[places]
