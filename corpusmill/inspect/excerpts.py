"""Print excerpts, preference pairs and dropped documents, as text and as JSON."""

import codecs
import json
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from corpusmill.core import layout
from corpusmill.core.documents import WHOLE_FILE
from corpusmill.core.errors import printable, warn
from corpusmill.core.origins import Origin
from corpusmill.core.snapshots import Snapshot
from corpusmill.core.terminal import one_line, paint
from corpusmill.inspect.documents import Document, Drop, sources_read
from corpusmill.project.lock import read_lock

# MERGED A stretch of an artifact or a snapshot, and its two printed forms.

# Every second token has a background, which shows the boundaries.
_STYLES = {
    "plain": ("", "48;5;238;97"),
    "target": ("48;5;22;97", "48;5;28;97"),
    "marked": ("30;103", "30;43"),
}


@dataclass(frozen=True)
class Excerpt:
    artifact: str
    split: str | None  # where the artifact has several
    unit: str  # what `index` counts: row, example, position or document
    index: int
    origin: Origin | None
    pieces: list[bytes]  # one for each token; a snapshot's text is cut only where it is marked
    ids: list[int] | None = None
    first: int = 0  # where the ids start: in their row or example, or in the stream
    mask: list[int] | None = None
    marked: range = range(0)  # of the pieces: the position or the text asked for
    cut: tuple[bool, bool] = (False, False)  # whether its row or document goes on before it, and after
    columns: Mapping[str, Any] = field(default_factory=dict)  # the user's
    # In a DPO set: `pair`, `answer` and `prompt_tokens`. In a KTO set: `label`.
    preference: Mapping[str, Any] = field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        place = {"artifact": self.artifact, "split": self.split, self.unit: self.index}
        tokens = {"first_token": self.first, "ids": self.ids, "tokens": self.texts()} if self.ids else {}
        return {
            **place,
            "origin": self.origin and asdict(self.origin),
            "text": "".join(self.texts()),
            **tokens,
            **({"mask": self.mask} if self.mask else {}),
            **({"columns": self.columns} if self.columns else {}),
            **self.preference,
        }

    def as_text(self, *, color: bool) -> str:
        heading = " ".join(filter(None, [self.artifact, self.split, self.unit, str(self.index)]))
        if "pair" in self.preference:
            heading += f" (pair {self.preference['pair']}, {self.preference['answer']})"
        elif "label" in self.preference:
            heading += " (desirable)" if self.preference["label"] else " (undesirable)"
        heading = one_line(f"{heading}: {describe_origin(self.origin)}")
        texts = [printable(text) for text in self.texts()]
        if color:
            heading = paint(heading, "1")
            texts = [paint(text, self._style(index)) for index, text in enumerate(texts)]
        lines = [heading, *column_lines(self.columns, color=color)]
        lines.append("…" * self.cut[0] + "".join(texts) + "…" * self.cut[1])
        if self.mask and not color and not self.marked:
            lines += [f"target: {one_line(''.join(texts[a:b]))}" for a, b in _runs(self.mask)]
        return "\n".join(lines)

    def texts(self) -> list[str]:
        """A character that spans several tokens goes to the last of them."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        return [decoder.decode(piece, i == len(self.pieces)) for i, piece in enumerate(self.pieces, 1)]

    def _style(self, index: int) -> str:
        kind = "marked" if index in self.marked else "target" if self.mask and self.mask[index] else "plain"
        return _STYLES[kind][index % 2 if self.ids else 0]


def column_lines(columns: Mapping[str, Any], *, color: bool) -> list[str]:
    written = {
        name: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for name, v in columns.items()
    }
    return [paint(one_line(f"  {name}: {value}"), "2" if color else "") for name, value in written.items()]


def describe_origin(origin: Origin | None) -> str:
    if origin is None:
        return "origin unknown"
    is_own_stream = origin.source == "base" and origin.file.endswith(".pt")
    line = "" if origin.line == WHOLE_FILE else f", {'document' if is_own_stream else 'line'} {origin.line}"
    return f"source {origin.source}, {origin.file}{line}"


def _runs(mask: list[int]) -> list[list[int]]:
    """[0, 1, 1, 0, 1] -> [[1, 3], [4, 5]]"""
    edges = np.flatnonzero(np.diff(np.array([0, *mask, 0]) > 0))
    return [edges[start : start + 2].tolist() for start in range(0, len(edges), 2)]


# MERGED A preference pair as text: its prompt once, and its two answers side by side.

_LEAST_WIDTH = 40


def pair_as_text(chosen: Excerpt, rejected: Excerpt, *, color: bool) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    start = chosen.preference["prompt_tokens"]
    table = Table(box=box.MINIMAL, show_edge=False, pad_edge=False, expand=True)
    for side, style in ((chosen, "green"), (rejected, "red")):
        heading = f"{side.preference['answer']}, {len(side.pieces) - start:,} tokens"
        table.add_column(heading, header_style=f"bold {style}", ratio=1, overflow="fold")
    table.add_row(
        *(Text(printable("".join(side.texts()[start:])).rstrip("\n")) for side in (chosen, rejected))
    )
    width = max(_LEAST_WIDTH, shutil.get_terminal_size((120, 24)).columns)
    console = Console(
        width=width, height=24, color_system="standard" if color else None, force_terminal=color
    )
    with console.capture() as answers:
        console.print(table)
    heading = (
        f"{chosen.artifact} {chosen.split} pair {chosen.preference['pair']}: {describe_origin(chosen.origin)}"
    )
    prompt = printable("".join(chosen.texts()[:start])).rstrip("\n")
    lines = [line.rstrip() for line in answers.get().rstrip("\n").split("\n")]
    return "\n".join([paint(one_line(heading), "1" if color else ""), prompt, *lines])


# MERGED Dropped documents, as text and as JSON.

_NO_TEXT = "(its text can't be told from the source as it is here)"


def warn_of_other_sources(snapshot: Snapshot, drops: list[Drop]) -> None:
    """The texts come from the sources as they are now, which may not be what the step read."""
    made, runs = layout.snapshot_path(snapshot.name), read_lock().values()
    for source in map(layout.snapshot_path, sources_read(snapshot)):
        read = {run.deps[source] for run in runs if made in run.outs and source in run.deps}
        written = {run.outs[source] for run in runs if source in run.outs}
        lost = [drop for drop in drops if drop.origin.source == source.name and drop.document is None]
        if not source.exists():
            warn(f"{source.as_posix()} has the texts. Get it with `dvc pull {source.as_posix()}`.")
        elif any(drop.row is not None for drop in lost) or (read and written and not read & written):
            warn(f"{source.name} changed after {made.name} was made, so texts may differ. Run `dvc repro`.")


def drop_as_json(artifact: str, drop: Drop, characters: int | None) -> dict[str, Any]:
    def content(document: Document | None) -> dict[str, Any]:
        columns = {"columns": document.columns} if document and document.columns else {}
        return {"text": document and document.text[:characters], **columns}

    return {
        "artifact": artifact,
        "reason": drop.reason,
        "document": drop.row,
        "origin": asdict(drop.origin),
        **drop.details,
        **content(drop.document),
        "matched": drop.matched and {**asdict(drop.matched), **content(drop.matched_document)},
    }


def drop_as_text(artifact: str, drop: Drop, characters: int, *, color: bool) -> str:
    def heading(text: str) -> str:
        return paint(one_line(text), "1" if color else "")

    def content(document: Document | None) -> str:
        if document is None:
            return _NO_TEXT
        return printable(document.text[:characters]) + "…" * (len(document.text) > characters)

    lines = [heading(f"{artifact} dropped as {drop.reason}: {describe_origin(drop.origin)}")]
    lines += column_lines((drop.document.columns if drop.document else {}) | drop.details, color=color)
    lines.append(content(drop.document))
    if drop.matched:
        lines.append(heading(f"matched {describe_origin(drop.matched)}"))
        same = drop.document and drop.matched_document and drop.document.text == drop.matched_document.text
        lines.append("(the same text)" if same else content(drop.matched_document))
    return "\n".join(lines)
