"""Print rows with their origins, a text's places, or what a step dropped or changed: `corpusmill show`."""

import argparse
import json
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError, printable, warn
from corpusmill.core.snapshots import Snapshot, open_source
from corpusmill.core.terminal import one_line, prepare_output, wants_color
from corpusmill.curate.drops import DROPPED
from corpusmill.inspect.changes import Changes
from corpusmill.inspect.documents import DroppedDocument, draw, drop_counts, first_drops, random_drops
from corpusmill.inspect.printing import (
    change_as_json,
    change_as_text,
    drop_as_json,
    drop_as_text,
    excerpt_as_text,
    pair_as_text,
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
    add("--changed", action="store_true", help="what a source's step did inside the documents that it kept")
    add("--random", type=_amount, metavar="N", help="N rows, drops or changes at random, not the first")
    add("--seed", type=_amount, metavar="N", help="another draw for --random (0)")
    add(
        "--limit",
        type=_amount,
        default=5,
        metavar="N",
        help="matches of each artifact, drops of each reason, or changed documents (5)",
    )
    add("--context", type=_amount, metavar="N", help="tokens around a position (200), match or change (20)")
    add("--color", choices=["auto", "always", "never"], default="auto", help="auto: only on a terminal")
    add("--json", action="store_true", help="print one JSON object, with ids and masks")


def run(arguments: argparse.Namespace) -> int:
    """Print rows, matches, drops or changes, and return the exit status."""
    prepare_output()
    arguments.color = wants_color() if arguments.color == "auto" else arguments.color == "always"
    _check_random(arguments)
    if arguments.changed:
        return _changed(arguments)
    if arguments.dropped is not None:
        return _dropped(arguments)
    if arguments.find is None:
        return _show(_views(arguments.artifact), arguments)
    try:
        return _find(_views(arguments.artifact), arguments)
    except CorpusmillError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return _NOT_SEARCHED


def _check_random(arguments: argparse.Namespace) -> None:
    if arguments.random is None:
        if arguments.seed is not None:
            raise CorpusmillError("--seed chooses the draw of --random. Add --random N.")
    elif arguments.row is not None:
        raise CorpusmillError("--random chooses the rows. Leave out ROW.")
    elif not 1 <= arguments.random <= MAX_ROWS:
        raise CorpusmillError(f"--random takes a number from 1 to {MAX_ROWS}.")
    arguments.seed = arguments.seed or 0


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
    if not (count := view.count(split)):
        raise CorpusmillError(f"This split has no {view.unit}s.")
    if arguments.random:
        rows: Sequence[int] = draw(count, arguments.random, arguments.seed)
    else:
        rows = _rows(arguments.row, count, view.unit)
    excerpts = view.show(split, rows, _CONTEXT if arguments.context is None else arguments.context)
    if view.unit == "pair" and not arguments.json:
        for pair in zip(excerpts[::2], excerpts[1::2], strict=True):
            print(pair_as_text(*pair, color=arguments.color), end="\n\n")
    else:
        _print(excerpts, arguments, {})
    return 0


def _rows(typed: str | None, count: int, unit: str) -> range:
    """Parse the ROW argument: a number, a negative one from the end, or a range."""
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
    if arguments.split or arguments.random:
        raise CorpusmillError("--find searches all of every split. Leave out --split and --random.")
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
    if arguments.random:
        drops = random_drops(snapshot, reason, arguments.random, arguments.seed)
    else:
        drops = first_drops(snapshot, dict.fromkeys([reason] if reason else counts, arguments.limit))
    if reason and arguments.limit and not drops:
        raise CorpusmillError(f"{name} counts {counts[reason]:,} as {reason}, but does not list them.")
    _warn_of_other_sources(snapshot, drops)
    characters = CHARACTERS_PER_TOKEN * (_CONTEXT if arguments.context is None else arguments.context)
    if arguments.json:
        excerpts = [drop_as_json(name, d, None if arguments.context is None else characters) for d in drops]
        print(json.dumps({"format_version": 1, "dropped": counts, "excerpts": excerpts}))
        return 0
    for drop in drops:
        print(drop_as_text(name, drop, characters, color=arguments.color), end="\n\n")
    print(one_line(f"Dropped from {snapshot.manifest['read']:,}: {summary}"))
    return 0


def _changed(arguments: argparse.Namespace) -> int:
    others = arguments.row, arguments.split, arguments.find, arguments.dropped
    if not arguments.artifact or any(other is not None for other in others):
        raise CorpusmillError("Write `show SOURCE --changed`, with no ROW, --split, --find or --dropped.")
    kinds = load_params().sources
    steps = {layout.snapshot_path(name): name for name in (*kinds.curated, *kinds.custom)}
    views = list(_views(arguments.artifact).values())
    if len(views) != 1 or views[0].path not in steps:
        raise CorpusmillError(
            f"--changed takes one curated or custom source, since no other step edits documents. "
            f"{suggestion(arguments.artifact, steps.values())}"
        )
    name, snapshot = views[0].name, open_source(steps[views[0].path])
    source = open_source(snapshot.manifest["source"])
    changes = Changes(snapshot, source)
    _warn_of_other_sources(snapshot, [])
    rows = changes.rows
    chosen = (
        rows[draw(len(rows), arguments.random, arguments.seed)]
        if arguments.random
        else rows[: arguments.limit]
    )
    shown = changes.at(chosen.tolist())
    if arguments.json:
        counts = {"kept": len(snapshot), "changed": len(rows), "bytes_before": changes.bytes_before}
        counts["bytes"] = snapshot.manifest["text_bytes"]
        print(
            json.dumps({"format_version": 1, **counts, "excerpts": [change_as_json(name, c) for c in shown]})
        )
        return 0
    reach = CHARACTERS_PER_TOKEN * (_MATCH_CONTEXT if arguments.context is None else arguments.context)
    for change in shown:
        print(change_as_text(name, change, reach, color=arguments.color), end="\n\n")
    before, after = changes.bytes_before, snapshot.manifest["text_bytes"]
    sizes = f", from {before:,} bytes in all to {after:,}" if len(rows) else ""
    print(f"Changed {len(rows):,} of the {len(snapshot):,} documents kept{sizes}.")
    return 0


def _print(excerpts: list[Excerpt], arguments: argparse.Namespace, summary: dict[str, Any]) -> None:
    if arguments.json:
        print(json.dumps({"format_version": 1, **summary, "excerpts": [e.as_json() for e in excerpts]}))
        return
    for excerpt in excerpts:
        print(excerpt_as_text(excerpt, color=arguments.color), end="\n\n")


def _amount(typed: str) -> int:
    if not typed.isdecimal() or int(typed) > 10**9:
        raise argparse.ArgumentTypeError("give a whole number from 0")
    return int(typed)


def _warn_of_other_sources(snapshot: Snapshot, drops: list[DroppedDocument]) -> None:
    """Warn if a source of the dropped texts is absent, or is not what the step read."""
    made, runs = layout.snapshot_path(snapshot.name), read_lock().values()
    names = layout.source_names(snapshot.manifest.get("source") or snapshot.manifest["sources"])
    for source in map(layout.snapshot_path, names):
        read = {run.deps[source] for run in runs if made in run.outs and source in run.deps}
        written = {run.outs[source] for run in runs if source in run.outs}
        lost = [
            drop
            for drop in drops
            if not drop.document and source.name in layout.source_names(drop.origin.source)
        ]
        if not source.exists():
            warn(f"{source.as_posix()} has the texts. Get it with `dvc pull {source.as_posix()}`.")
        elif any(drop.row is not None for drop in lost) or (read and written and not read & written):
            problem = f"{source.name} changed after {made.name} was made, so texts may differ."
            warn(f"{problem} Run `corpusmill build`.")
