"""Find what a step did inside the documents that it kept, by holding them against the source that it read.

A step keeps its documents in order and lists the row of each that it drops. So the k-th document is the k-th
row of the source that is not listed, even where several share a file and a line.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import lru_cache
from itertools import takewhile
from operator import eq

import numpy as np
import pyarrow.compute as pc

from corpusmill.core import layout
from corpusmill.core.arrays import Ids, to_flags
from corpusmill.core.documents import chat_values
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.snapshots import Piece, Snapshot
from corpusmill.core.terminal import progress
from corpusmill.curate.drops import read_dropped
from corpusmill.inspect.documents import FoundDocument, documents_in, table_at

Runs = list[tuple[str, bool]]  # text, and whether it is what differs
Line = tuple[str, Runs]  # its sign is `-`, `+`, a space for context, or `@` for a heading
Block = tuple[bool, slice, slice]  # whether it is the same, and where it lies before and after

_WINDOW = 1000  # lines or words
_CHANGED_REACHES = 3  # A stretch that differs is shown this many times as far as its context.


@dataclass(frozen=True)
class Change:
    """A kept document, before and after the step."""

    row: int
    before: FoundDocument
    after: FoundDocument

    @property
    def compared(self) -> tuple[str, str]:
        """The two texts, or the rest of the two chats if only that differs."""
        if self.before.text != self.after.text:
            return self.before.text, self.after.text
        return self.before.chat or "", self.after.chat or ""


class Changes:
    """The rows of a step's snapshot that differ from those of its source."""

    def __init__(self, snapshot: Snapshot, source: Snapshot) -> None:
        self._snapshot, self._source = snapshot, source
        self._read = lru_cache(1)(Piece.read)  # A piece of the source often feeds two of the step's.
        dropped = [entry.get("row", -1) for entry in read_dropped(layout.snapshot_path(snapshot.name))]
        self._source_rows = np.setdiff1d(np.arange(len(source)), np.array(dropped, np.int64), True)
        self._require(len(self._source_rows) == len(snapshot))
        self.bytes_before, changed = 0, []
        with progress(snapshot.name, total=len(snapshot)) as bar:
            for piece in snapshot.pieces:
                changed.append(self._changed_in(piece))
                bar.update(piece.documents)
        self.rows: Ids = np.concatenate(changed)

    def at(self, rows: Ids) -> list[Change]:
        """Read both sides of some rows, which are sorted."""
        sides = table_at(self._source, self._source_rows[rows]), table_at(self._snapshot, rows)
        return list(map(Change, rows.tolist(), *(documents_in(self._source.name, side) for side in sides)))

    def _changed_in(self, piece: Piece) -> Ids:
        rows = np.arange(piece.first, piece.first + piece.documents)
        before, after = table_at(self._source, self._source_rows[rows], self._read), piece.read()
        self._require(all(before[name].equals(after[name]) for name in ("file", "line")))
        self.bytes_before += pc.sum(pc.binary_length(before["text"])).as_py()
        chats = [np.array(chat_values(side), object) for side in (before, after)]
        is_changed = to_flags(pc.not_equal(before["text"], after["text"])) | np.not_equal(*chats)
        return piece.first + np.flatnonzero(is_changed)

    def _require(self, agrees: bool) -> None:
        if not agrees:
            raise CorpusmillError(
                f"The documents of {self._snapshot.name} can't be traced to {self._source.name}, which "
                "changed after it was made, unless an earlier release made it. Run `corpusmill build`."
            )


def differing_lines(before: str, after: str, reach: int) -> Iterator[Line]:
    """Yield the lines that differ, in groups with a line of context. `reach` characters flank a change."""
    old, new = before.split("\n"), after.split("\n")
    blocks = _blocks(old, new)
    for index, (is_same, went, came) in enumerate(blocks):
        if not is_same:
            if index == 0:
                yield "@", [("line 1", False)]
            yield from _replaced(old[went], new[came], reach)
            continue
        lines, is_last = old[went], index == len(blocks) - 1
        if index and not is_last and len(lines) <= 3:
            yield from ((" ", [(_shortened(line, reach, 0), False)]) for line in lines)
            continue
        if index:
            yield " ", [(_shortened(lines[0], reach, 0), False)]
        if not is_last:
            yield "@", [(f"line {went.stop}", False)]
            yield " ", [(_shortened(lines[-1], 0, reach), False)]


def _replaced(old: list[str], new: list[str], reach: int) -> Iterator[Line]:
    """Yield both sides of a stretch of lines, and leave out the middle of what is long and the same."""
    words = [re.findall(r"\w+ ?|\W", "\n".join(lines)) for lines in (old, new)]
    blocks = _blocks(*words)
    for side, (sign, lines) in enumerate((("-", old), ("+", new))):
        shown: list[Runs] = [[]]
        for index, (is_same, *spans) in enumerate(blocks):
            parts = "".join(words[side][spans[side]]).split("\n")
            for number, part in enumerate(parts):
                if number:
                    shown.append([])
                if is_same:
                    follows, leads = index > 0 or number > 0, index < len(blocks) - 1
                    shown[-1].append((_shortened(part, reach * follows, reach * leads), False))
                else:
                    # A change of white space alone would not show.
                    part = part if part.strip() else part.replace(" ", "␣").replace("\t", "→")
                    shown[-1].append((_shortened(part, _CHANGED_REACHES * reach, reach), bool(old and new)))
        yield from ((sign, runs) for runs in shown if lines)


def _blocks(old: list[str], new: list[str]) -> list[Block]:
    """Cut two lists into stretches that are the same in both, and those between them."""
    blocks: list[Block] = []
    for is_same, went, came in _matched(old, new):
        if blocks and blocks[-1][0] == is_same:
            _, earlier, other = blocks.pop()
            went, came = slice(earlier.start, went.stop), slice(other.start, came.stop)
        if went.start < went.stop or came.start < came.stop:
            blocks.append((is_same, went, came))
    return blocks


def _matched(old: list[str], new: list[str]) -> Iterator[Block]:
    """Match what lies between the common ends a window at a time, since matching takes quadratic time."""
    i = j = _common(old, new)
    end = _common(old[i:][::-1], new[j:][::-1])
    old, new = old[: len(old) - end], new[: len(new) - end]
    yield True, slice(0, i), slice(0, j)
    while i < len(old) or j < len(new):
        opcodes = SequenceMatcher(None, old[i : i + _WINDOW], new[j : j + _WINDOW]).get_opcodes()
        is_cut = i + _WINDOW < len(old) or j + _WINDOW < len(new)
        if is_cut and len(opcodes) > 1 and opcodes[-1][0] != "equal":  # Its match may be in the next window.
            opcodes.pop()
        for tag, a, b, c, d in opcodes:
            yield tag == "equal", slice(i + a, i + b), slice(j + c, j + d)
        i, j = i + b, j + d
    yield True, slice(i, i + end), slice(j, j + end)


def _common(old: list[str], new: list[str]) -> int:
    return sum(takewhile(bool, map(eq, old, new)))


def _shortened(text: str, head: int, tail: int) -> str:
    return text if len(text) <= head + tail + 1 else f"{text[:head]}…{text[len(text) - tail :]}"
