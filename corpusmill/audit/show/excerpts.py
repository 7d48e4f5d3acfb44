"""A stretch of an artifact or a snapshot, and its two printed forms."""

import codecs
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from corpusmill.audit.terminal import one_line, paint
from corpusmill.core.documents import WHOLE_FILE
from corpusmill.core.errors import printable
from corpusmill.outputs.tracing import Origin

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
