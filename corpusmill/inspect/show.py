"""Print rows with their origins, find a text, or list what a step dropped, for `corpusmill show`."""

import argparse
import json
import re
import shutil
import sys
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from corpusmill.core import layout
from corpusmill.core.documents import WHOLE_FILE
from corpusmill.core.errors import CorpusmillError, printable, warn
from corpusmill.core.origins import Origin
from corpusmill.core.snapshots import Snapshot
from corpusmill.core.terminal import one_line, paint, prepare_output, wants_color
from corpusmill.curate.step import DROPPED
from corpusmill.inspect.documents import (
    DroppedDocument,
    FoundDocument,
    drop_counts,
    first_drops,
)
from corpusmill.inspect.views import CHARACTERS_PER_TOKEN, Excerpt, TextView, View, list_views
from corpusmill.project.lock import read_lock
from corpusmill.settings.base import suggestion
from corpusmill.settings.params import load_params, names_meant

MAX_ROWS = 10_000
MAX_FIND_CHARACTERS = 2000
_FIRST_ROWS = 3
_CONTEXT = 200  # tokens on each side of a position
_MATCH_CONTEXT = 20
_NOT_SEARCHED = 2  # The status is grep's, so that no script takes an error for "it is not in the data".

# ANSI styles for even and odd tokens, whose backgrounds differ to show the boundaries.
_STYLES = {
    "plain": ("", "48;5;238;97"),
    "target": ("48;5;22;97", "48;5;28;97"),
    "marked": ("30;103", "30;43"),
}

_LEAST_WIDTH = 40  # columns, for a pair's two answers

_NO_TEXT = "(its text can't be told from the source as it is here)"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "artifact", nargs="?", metavar="ARTIFACT", help="a name, such as corpus, sft or raw/NAME, or its path"
    )
    add(
        "row",
        nargs="?",
        metavar="ROW",
        help="a row from 0, or rows such as 5:8; in a stream, a token position",
    )
    add("--split", help="of chat data or shards: train (the default) or validation")
    add("--find", metavar="TEXT", help="search ARTIFACT, or all the token artifacts that are here")
    add("-i", "--ignore-case", action="store_true", help="with --find, in any letter case")
    add("--dropped", nargs="?", const="", metavar="REASON", help="the documents that a source's step dropped")
    add(
        "--limit",
        type=_amount,
        default=5,
        metavar="N",
        help="matches of each artifact, or drops of each reason (5)",
    )
    add(
        "--context", type=_amount, metavar="N", help="tokens on each side of a position (200) or a match (20)"
    )
    add("--color", choices=["auto", "always", "never"], default="auto", help="auto: only on a terminal")
    add("--json", action="store_true", help="print one JSON object, with ids and masks")


def run(arguments: argparse.Namespace) -> int:
    """Print rows, matches or drops, and return the exit status."""
    prepare_output()
    arguments.color = wants_color() if arguments.color == "auto" else arguments.color == "always"
    if arguments.dropped is not None:
        return _dropped(arguments)
    if arguments.find is None:
        return _show(_views(arguments.artifact), arguments)
    try:
        return _find(_views(arguments.artifact), arguments)
    except CorpusmillError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return _NOT_SEARCHED


def _views(word: str | None) -> dict[str, View]:
    views = list_views(load_params())
    if not word:
        return views
    if "held_out" not in word:  # A source's bare name means all of it, not its held-out part.
        views = {name: view for name, view in views.items() if view.path.parent != layout.HELD_OUT}
    return {name: views[name] for name in names_meant(word, {name: v.path for name, v in views.items()})}


def _show(views: Mapping[str, View], arguments: argparse.Namespace) -> int:
    if not views:
        raise CorpusmillError("params.yaml names no source and no artifact. Add one under `sources`.")
    if len(views) > 1:
        raise CorpusmillError(f"Name one artifact, or give --find TEXT. The names are: {', '.join(views)}.")
    (view,) = views.values()
    split = arguments.split or "train"
    if split in ("val", "validation"):  # Shards call it `val`, and chat data `validation`.
        split = "val" if view.unit == "position" else "validation"
    rows = _rows(arguments.row, view.count(split), view.unit)
    excerpts = view.show(split, rows, _CONTEXT if arguments.context is None else arguments.context)
    if view.unit == "pair" and not arguments.json:
        for pair in zip(excerpts[::2], excerpts[1::2], strict=True):
            print(_pair_as_text(*pair, color=arguments.color), end="\n\n")
    else:
        _print(excerpts, arguments, {})
    return 0


def _rows(typed: str | None, count: int, unit: str) -> range:
    """Parse the ROW argument: a number, a negative one from the end, or a range."""
    if count == 0:
        raise CorpusmillError(f"This split has no {unit}s.")
    if typed is None:
        return range(count)[: 1 if unit == "position" else _FIRST_ROWS]
    if not (match := re.fullmatch(r"(-?\d{1,18})|(\d{0,18}):(\d{0,18})", typed.replace(",", ""))):
        raise CorpusmillError(f"{typed!r} is no {unit}. Give a number, or a range such as 5:8.")
    if match[1]:
        row = int(match[1])
        rows = range(count)[row:][:1] if row >= -count else range(0)
    else:
        rows = range(count)[int(match[2] or 0) : int(match[3] or count)]
    if not rows:
        raise CorpusmillError(f"There is no {unit} {typed}. They run from 0 to {count - 1}.")
    if len(rows) > MAX_ROWS:
        raise CorpusmillError(f"{typed} is {len(rows)} {unit}s, over the limit of {MAX_ROWS}. Ask for fewer.")
    return rows


def _find(views: Mapping[str, View], arguments: argparse.Namespace) -> int:
    """Search the views, and return 0 if the text was found, 1 if not, and 2 if that is unknown."""
    text = arguments.find
    if re.search("[\ud800-\udfff]", text):  # what Python makes of an argument's undecodable bytes
        raise CorpusmillError("The text of --find is not UTF-8. Convert it, or set your terminal to UTF-8.")
    if arguments.split:
        raise CorpusmillError("--find searches every split. Leave out --split.")
    if arguments.row is not None:
        raise CorpusmillError("--find takes no ROW. Put a text of several words in quotes.")
    if not text.strip() or len(text) > MAX_FIND_CHARACTERS:
        raise CorpusmillError(f"--find takes a text of 1 to {MAX_FIND_CHARACTERS} characters, not all blank.")
    if not arguments.artifact:
        views = {name: view for name, view in views.items() if not isinstance(view, TextView)} or views
    context = _MATCH_CONTEXT if arguments.context is None else arguments.context
    counts, unsearched, excerpts = {}, {}, []
    for name, view in views.items():
        try:
            counts[name], found = view.find(
                text, ignore_case=arguments.ignore_case, limit=arguments.limit, context=context
            )
            excerpts += found
        except CorpusmillError as error:
            if len(views) == 1:
                raise
            unsearched[name] = str(error)
            if view.path.exists():
                warn(f"{name} was not searched: {error}")
    if not counts:
        raise CorpusmillError(
            "There is nothing to search. Get the artifacts with `dvc pull` or `corpusmill build`."
        )
    _print(excerpts, arguments, {"matches": counts, "not_searched": unsearched})
    if not arguments.json:
        lines = {
            "Found in": [f"{name} ({count:,})" for name, count in counts.items() if count],
            "Not found in": [name for name, count in counts.items() if not count],
            "Not searched": list(unsearched),
        }
        print("\n".join(f"{label}: {', '.join(names)}" for label, names in lines.items() if names))
    if any(counts.values()):
        return 0
    return _NOT_SEARCHED if any(arguments.artifact or views[name].path.exists() for name in unsearched) else 1


def _dropped(arguments: argparse.Namespace) -> int:
    if not arguments.artifact or arguments.row or arguments.split or arguments.find is not None:
        raise CorpusmillError(
            "Write `show SOURCE --dropped [REASON]`, with no ROW, --split or --find. --limit prints more."
        )
    views = _views(arguments.artifact)
    sources = [view for view in views.values() if isinstance(view, TextView)]
    if len(sources) != 1:
        raise CorpusmillError(
            f"--dropped takes one curated, custom, selected or mixed source, not {', '.join(views)}. "
            "An artifact counts its drops in its file under metrics/."
        )
    name, snapshot = sources[0].name, sources[0].snapshot
    counts = drop_counts(snapshot)
    summary = ", ".join(f"{reason} ({count:,})" for reason, count in counts.items()) or "nothing"
    if sources[0].path.parent == layout.HELD_OUT or not (sources[0].path / DROPPED).is_file():
        raise CorpusmillError(
            f"{name} only counts what it dropped: {summary}. A source that is made from others keeps a list."
        )
    if (reason := arguments.dropped) and reason not in counts:
        advice = suggestion(reason, counts) if counts else "It kept every document."
        raise CorpusmillError(f"{name} dropped nothing as {reason!r}. {advice}")
    drops = first_drops(snapshot, dict.fromkeys([reason] if reason else counts, arguments.limit))
    if reason and arguments.limit and not drops:
        raise CorpusmillError(f"{name} counts {counts[reason]:,} as {reason}, but does not list them.")
    _warn_of_other_sources(snapshot, drops)
    characters = CHARACTERS_PER_TOKEN * (_CONTEXT if arguments.context is None else arguments.context)
    if arguments.json:
        excerpts = [_drop_as_json(name, d, None if arguments.context is None else characters) for d in drops]
        print(json.dumps({"format_version": 1, "dropped": counts, "excerpts": excerpts}))
        return 0
    for drop in drops:
        print(_drop_as_text(name, drop, characters, color=arguments.color), end="\n\n")
    print(one_line(f"Dropped from {snapshot.manifest['read']:,}: {summary}"))
    return 0


def _print(excerpts: list[Excerpt], arguments: argparse.Namespace, summary: dict[str, Any]) -> None:
    if arguments.json:
        print(json.dumps({"format_version": 1, **summary, "excerpts": [e.as_json() for e in excerpts]}))
        return
    for excerpt in excerpts:
        print(_excerpt_as_text(excerpt, color=arguments.color), end="\n\n")


def _amount(typed: str) -> int:
    if not typed.isdecimal() or int(typed) > 10**9:
        raise argparse.ArgumentTypeError("give a whole number from 0")
    return int(typed)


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


def _runs(mask: list[int]) -> list[list[int]]:
    """Find the runs of ones: [0, 1, 1, 0, 1] -> [[1, 3], [4, 5]]."""
    edges = np.flatnonzero(np.diff(np.array([0, *mask, 0]) > 0))
    return [edges[start : start + 2].tolist() for start in range(0, len(edges), 2)]


def _pair_as_text(chosen: Excerpt, rejected: Excerpt, *, color: bool) -> str:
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


def _warn_of_other_sources(snapshot: Snapshot, drops: list[DroppedDocument]) -> None:
    """Warn if a source of the dropped texts is absent, or is not what the step read."""
    made, runs = layout.snapshot_path(snapshot.name), read_lock().values()
    names = [snapshot.manifest["source"]] if "source" in snapshot.manifest else snapshot.manifest["sources"]
    for source in map(layout.snapshot_path, names):
        read = {run.deps[source] for run in runs if made in run.outs and source in run.deps}
        written = {run.outs[source] for run in runs if source in run.outs}
        lost = [drop for drop in drops if drop.origin.source == source.name and drop.document is None]
        if not source.exists():
            warn(f"{source.as_posix()} has the texts. Get it with `dvc pull {source.as_posix()}`.")
        elif any(drop.row is not None for drop in lost) or (read and written and not read & written):
            problem = f"{source.name} changed after {made.name} was made, so texts may differ."
            warn(f"{problem} Run `corpusmill build`.")


def _drop_as_json(artifact: str, drop: DroppedDocument, characters: int | None) -> dict[str, Any]:
    def content(document: FoundDocument | None) -> dict[str, Any]:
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


def _drop_as_text(artifact: str, drop: DroppedDocument, characters: int, *, color: bool) -> str:
    def content(document: FoundDocument | None) -> str:
        if document is None:
            return _NO_TEXT
        return printable(document.text[:characters]) + ("…" if len(document.text) > characters else "")

    lines = [_heading(f"{artifact} dropped as {drop.reason}: {_describe_origin(drop.origin)}", color=color)]
    lines += _column_lines((drop.document.columns if drop.document else {}) | drop.details, color=color)
    lines.append(content(drop.document))
    if drop.matched:
        lines.append(_heading(f"matched {_describe_origin(drop.matched)}", color=color))
        same = drop.document and drop.matched_document and drop.document.text == drop.matched_document.text
        lines.append("(the same text)" if same else content(drop.matched_document))
    return "\n".join(lines)


def _excerpt_as_text(excerpt: Excerpt, *, color: bool) -> str:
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
        lines += [f"target: {one_line(''.join(texts[start:stop]))}" for start, stop in _runs(excerpt.mask)]
    return "\n".join(lines)


def _style(excerpt: Excerpt, index: int) -> str:
    is_target = excerpt.mask and excerpt.mask[index]
    kind = "marked" if index in excerpt.marked else "target" if is_target else "plain"
    return _STYLES[kind][index % 2 if excerpt.ids else 0]


def _heading(text: str, *, color: bool) -> str:
    return paint(one_line(text), "1" if color else "")
