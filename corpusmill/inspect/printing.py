"""Lay out what `corpusmill show` prints: excerpts, preference pairs, dropped documents and changed ones."""

import json
import shutil
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from corpusmill.core.documents import WHOLE_FILE
from corpusmill.core.errors import printable
from corpusmill.core.origins import Origin
from corpusmill.core.terminal import one_line, paint
from corpusmill.inspect.changes import Change, differing_lines
from corpusmill.inspect.documents import DroppedDocument, FoundDocument
from corpusmill.inspect.views import Excerpt

# ANSI styles for even and odd tokens, whose backgrounds differ to show the boundaries.
_STYLES = {
    "plain": ("", "48;5;238;97"),
    "target": ("48;5;22;97", "48;5;28;97"),
    "marked": ("30;103", "30;43"),
}
# For each sign of a difference, the style of its line, and of the words that differ within it.
_SIGN_STYLES = {"-": ("31", "31;7"), "+": ("32", "32;7"), " ": ("2", ""), "@": ("36", "")}
_MOST_LINES = 60  # of one document's difference

_LEAST_WIDTH = 40  # columns, for a pair's two answers

_NO_TEXT = "(its text can't be told from the source as it is here)"


def excerpt_as_text(excerpt: Excerpt, *, color: bool) -> str:
    """Lay out a row or a match under its origin."""
    heading = " ".join(filter(None, [excerpt.artifact, excerpt.split, excerpt.unit, str(excerpt.index)]))
    if "pair" in excerpt.preference:
        heading += f" (pair {excerpt.preference['pair']}, {excerpt.preference['answer']})"
    elif "label" in excerpt.preference:
        heading += " (desirable)" if excerpt.preference["label"] else " (undesirable)"
    texts = [printable(text) for text in excerpt.texts()]
    if color:
        texts = [paint(text, _style(excerpt, index)) for index, text in enumerate(texts)]
    head, tail = ("…" if is_cut else "" for is_cut in excerpt.cut)
    lines = [
        _heading(f"{heading}: {_describe_origin(excerpt.origin)}", color=color),
        *_column_lines(excerpt.columns, color=color),
        head + "".join(texts) + tail,
    ]
    if excerpt.mask and not color and not excerpt.marked:
        lines += [f"target: {one_line(text)}" for text, is_target in excerpt.runs() if is_target]
    return "\n".join(lines)


def pair_as_text(chosen: Excerpt, rejected: Excerpt, *, color: bool) -> str:
    """Lay out a preference pair: its prompt once, and its two answers side by side."""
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
    place = f"{chosen.artifact} {chosen.split} pair {chosen.preference['pair']}"
    heading = f"{place}: {_describe_origin(chosen.origin)}"
    prompt = printable("".join(chosen.texts()[:start])).rstrip("\n")
    lines = [line.rstrip() for line in answers.get().rstrip("\n").split("\n")]
    return "\n".join([_heading(heading, color=color), prompt, *lines])


def drop_as_text(artifact: str, drop: DroppedDocument, characters: int, *, color: bool) -> str:
    """Lay out a dropped document, with what the rule found and what it matched."""

    def head(text: str) -> str:
        return printable(text[:characters]) + ("…" if len(text) > characters else "")

    def content(document: FoundDocument | None) -> str:
        if document is None:
            return _NO_TEXT
        if not document.turns or document.text != "\n".join(turn["content"] for turn in document.turns):
            return head(document.text)
        # Each turn is cut by itself, so that a long prompt does not hide its answer.
        parts = [(turn["role"], turn["content"]) for turn in document.turns] + [("chat", document.chat)]
        return "\n".join(_heading(f"{name}: ", color=color) + head(text) for name, text in parts if text)

    lines = [_heading(f"{artifact} dropped as {drop.reason}: {_describe_origin(drop.origin)}", color=color)]
    lines += _column_lines((drop.document.columns if drop.document else {}) | drop.details, color=color)
    lines.append(content(drop.document))
    if drop.matched:
        lines.append(_heading(f"matched {_describe_origin(drop.matched)}", color=color))
        same = drop.document and drop.matched_document and drop.document.text == drop.matched_document.text
        lines.append("(the same text)" if same else content(drop.matched_document))
    return "\n".join(lines)


def drop_as_json(artifact: str, drop: DroppedDocument, characters: int | None) -> dict[str, Any]:
    """Return a dropped document as `show --json` prints it."""

    def content(document: FoundDocument | None) -> dict[str, Any]:
        if document is None:
            return {"text": None}
        others = {"columns": document.columns, "turns": document.turns, "chat": document.chat}
        return {"text": document.text[:characters], **{key: each for key, each in others.items() if each}}

    return {
        "artifact": artifact,
        "reason": drop.reason,
        "document": drop.row,
        "origin": asdict(drop.origin),
        **drop.details,
        **content(drop.document),
        "matched": drop.matched and {**asdict(drop.matched), **content(drop.matched_document)},
    }


def change_as_text(artifact: str, change: Change, reach: int, *, color: bool) -> str:
    """Lay out what a step did to a document: the lines that went with `-`, and those that came with `+`."""
    heading = f"{artifact} document {change.row}: {_describe_origin(change.after.origin)}"
    lines = [_heading(heading, color=color), *_column_lines(change.after.columns, color=color)]
    differences = list(differing_lines(*change.compared, reach))
    for sign, runs in differences[:_MOST_LINES]:
        plain, marked = _SIGN_STYLES[sign] if color else ("", "")
        texts = (paint(printable(text), marked if differs else plain) for text, differs in runs)
        lines.append(paint(f"{sign} ", plain) + "".join(texts))
    if more := sum(sign in "+-" for sign, _ in differences[_MOST_LINES:]):
        lines.append(f"… and {more:,} more changed lines. --json has both texts whole.")
    return "\n".join(lines)


def change_as_json(artifact: str, change: Change) -> dict[str, Any]:
    """Return a changed document as `show --json` prints it."""
    before, after = change.before, change.after
    return {
        "artifact": artifact,
        "document": change.row,
        "origin": asdict(after.origin),
        "before": before.text,
        "text": after.text,
        **({"columns": after.columns} if after.columns else {}),
        **({"chat_before": before.chat, "chat": after.chat} if before.chat or after.chat else {}),
    }


def _heading(text: str, *, color: bool) -> str:
    return paint(one_line(text), "1" if color else "")


def _column_lines(columns: Mapping[str, Any], *, color: bool) -> list[str]:
    written = {
        name: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for name, v in columns.items()
    }
    return [paint(one_line(f"  {name}: {value}"), "2" if color else "") for name, value in written.items()]


def _describe_origin(origin: Origin | None) -> str:
    if origin is None:
        return "origin unknown"
    is_own_stream = origin.source == "base" and origin.file.endswith(".pt")
    line = "" if origin.line == WHOLE_FILE else f", {'document' if is_own_stream else 'line'} {origin.line}"
    return f"source {origin.source}, {origin.file}{line}"


def _style(excerpt: Excerpt, index: int) -> str:
    is_target = excerpt.mask and excerpt.mask[index]
    kind = "marked" if index in excerpt.marked else "target" if is_target else "plain"
    return _STYLES[kind][index % 2 if excerpt.ids else 0]
