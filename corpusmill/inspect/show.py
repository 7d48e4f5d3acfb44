"""Print rows with their origins, a text's places, or what was dropped or changed: `corpusmill show`."""

import argparse
import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError, printable, warn
from corpusmill.core.files import require
from corpusmill.core.snapshots import open_source
from corpusmill.core.terminal import one_line, prepare_output, wants_color
from corpusmill.curate.drops import DROPPED
from corpusmill.inspect.changes import Changes
from corpusmill.inspect.documents import DroppedDocument, Drops, draw
from corpusmill.inspect.printing import (
    change_as_json,
    change_as_text,
    drop_as_json,
    drop_as_text,
    excerpt_as_text,
    pair_as_text,
)
from corpusmill.inspect.views import CHARACTERS_PER_TOKEN, TextView, TokenView, View, list_views
from corpusmill.project.lock import read_lock
from corpusmill.settings.base import suggestion
from corpusmill.settings.params import load_params, names_meant
from corpusmill.sft.store import group_size

MAX_ROWS = 10_000
MAX_FIND_CHARACTERS = 2000
_FIRST_ROWS = 3
_CONTEXT = 200  # tokens on each side of a position
_MATCH_CONTEXT = 20
_NOT_SEARCHED = 2  # The status is grep's, so that no script takes an error for "it is not in the data".
# The arguments that each flag rules out.
_APART = {
    "find": ("row", "split", "random", "dropped", "changed"),
    "changed": ("row", "split", "dropped"),
    "dropped": ("row", "split"),
    "random": ("row",),
}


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
    add("--dropped", nargs="?", const="", metavar="REASON", help="what a source or a chat set dropped")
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
    if arguments.find is None:
        _check_flags(arguments)
        if arguments.changed:
            return _changed(arguments)
        return _show(arguments) if arguments.dropped is None else _dropped(arguments)
    try:
        _check_flags(arguments)
        return _find(arguments)
    except CorpusmillError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        return _NOT_SEARCHED


def _check_flags(arguments: argparse.Namespace) -> None:
    given = [name for name, value in vars(arguments).items() if value is not None and value is not False]
    for flag, others in _APART.items():
        if flag in given and (clashing := [name for name in others if name in given]):
            names = " and ".join("ROW" if name == "row" else f"--{name}" for name in clashing)
            quoting = " Put a text of several words in quotes." if flag == "find" and "row" in given else ""
            raise CorpusmillError(f"--{flag} does not go with {names}. Leave one out.{quoting}")
    if arguments.random is None and arguments.seed is not None:
        raise CorpusmillError("--seed chooses the draw of --random. Add --random N.")
    if arguments.random is not None and not 1 <= arguments.random <= MAX_ROWS:
        raise CorpusmillError(f"--random takes a number from 1 to {MAX_ROWS}.")
    arguments.seed = arguments.seed or 0


def _views(word: str | None) -> dict[str, View]:
    views = list_views(load_params())
    if not word:
        return views
    if "held_out" not in word:  # A source's bare name means all of it, not its held-out part.
        views = {name: view for name, view in views.items() if view.path.parent != layout.HELD_OUT}
    return {name: views[name] for name in names_meant(word, {name: v.path for name, v in views.items()})}


def _one_view(word: str | None) -> View:
    if not (views := _views(word)):
        raise CorpusmillError("params.yaml names no source and no artifact. Add one under `sources`.")
    if len(views) > 1:
        raise CorpusmillError(f"Name one artifact, or give --find TEXT. The names are: {', '.join(views)}.")
    return next(iter(views.values()))


def _show(arguments: argparse.Namespace) -> int:
    view = _one_view(arguments.artifact)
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
    if arguments.json:
        _print_json({}, (each.as_json() for each in excerpts))
    elif view.unit == "pair":
        pairs = zip(excerpts[::2], excerpts[1::2], strict=True)
        _print(pair_as_text(*pair, color=arguments.color) for pair in pairs)
    else:
        _print(excerpt_as_text(each, color=arguments.color) for each in excerpts)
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


def _find(arguments: argparse.Namespace) -> int:
    """Search the views, and return 0 if the text was found, 1 if not, and 2 if that is unknown."""
    text, views = arguments.find, _views(arguments.artifact)
    if re.search("[\ud800-\udfff]", text):  # what Python makes of an argument's undecodable bytes
        raise CorpusmillError("The text of --find is not UTF-8. Convert it, or set your terminal to UTF-8.")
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
    if arguments.json:
        _print_json({"matches": counts, "not_searched": unsearched}, (each.as_json() for each in excerpts))
    else:
        _print(excerpt_as_text(each, color=arguments.color) for each in excerpts)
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
    view, reason = _one_view(arguments.artifact), arguments.dropped
    listed, read = _drops_of(view)
    if reason and reason not in listed.counts:
        advice = suggestion(reason, listed.counts) if listed.counts else "It kept every document."
        if isinstance(view, TokenView):
            advice += " What was dropped before the set is listed by its sources."
        raise CorpusmillError(f"{view.name} dropped nothing as {reason!r}. {advice}")
    reasons = [reason] if reason else list(listed.counts)
    if arguments.random:
        drops = listed.random(reasons, arguments.random, arguments.seed)
    else:
        drops = listed.first(reasons, arguments.limit)
    if reason and arguments.limit and not drops:
        raise CorpusmillError(
            f"{view.name} counts {listed.counts[reason]:,} as {reason}, but does not list them."
        )
    _warn_of_other_sources(view.path, listed.manifest, drops)
    characters = CHARACTERS_PER_TOKEN * (_CONTEXT if arguments.context is None else arguments.context)
    if arguments.json:
        cut = None if arguments.context is None else characters
        _print_json({"dropped": listed.counts}, (drop_as_json(view.name, drop, cut) for drop in drops))
    else:
        _print(drop_as_text(view.name, drop, characters, color=arguments.color) for drop in drops)
        print(f"Dropped from {read:,}: {_summary(listed)}")
    return 0


def _drops_of(view: View) -> tuple[Drops, int]:
    """Open the list of what a source or a chat set dropped, and count the documents that it read."""
    if isinstance(view, TextView):
        drops = Drops(view.path, view.snapshot.manifest)
        if view.path.parent != layout.HELD_OUT and (view.path / DROPPED).is_file():
            return drops, drops.manifest["read"]
        raise CorpusmillError(
            f"{view.name} only counts what it dropped: {_summary(drops)}. "
            "A source that is made from others keeps a list."
        )
    if view.kind != "sft":
        raise CorpusmillError(
            f"--dropped takes a chat set, or a curated, custom, selected or mixed source. {view.name} counts "
            "its drops in its file under metrics/."
        )
    if "dropped" not in view.about:
        raise CorpusmillError(
            f"{view.name} only counts its drops, under metrics/, as an earlier release built it. "
            "For the list, run `corpusmill upgrade` and `corpusmill build`."
        )
    kept = sum(view.about["sources"].values()) // group_size(view.about["kind"])
    return Drops(require(view.path / DROPPED).parent, view.about), kept + sum(view.about["dropped"].values())


def _summary(drops: Drops) -> str:
    return one_line(", ".join(f"{reason} ({count:,})" for reason, count in drops.counts.items()) or "nothing")


def _changed(arguments: argparse.Namespace) -> int:
    view, kinds = _one_view(arguments.artifact), load_params().sources
    steps = {layout.snapshot_path(name): name for name in (*kinds.curated, *kinds.custom)}
    if view.path not in steps:
        raise CorpusmillError(
            f"--changed takes one curated or custom source, since no other step edits documents. "
            f"{suggestion(view.name, steps.values())}"
        )
    snapshot = open_source(steps[view.path])
    changes = Changes(snapshot, open_source(snapshot.manifest["source"]))
    _warn_of_other_sources(view.path, snapshot.manifest, [])
    count, before, after = len(changes.rows), changes.bytes_before, snapshot.manifest["text_bytes"]
    chosen = draw(count, arguments.random, arguments.seed) if arguments.random else slice(arguments.limit)
    shown = changes.at(changes.rows[chosen])
    if arguments.json:
        counts = {"kept": len(snapshot), "changed": count, "bytes_before": before, "bytes": after}
        _print_json(counts, (change_as_json(view.name, change) for change in shown))
        return 0
    reach = CHARACTERS_PER_TOKEN * (_MATCH_CONTEXT if arguments.context is None else arguments.context)
    _print(change_as_text(view.name, change, reach, color=arguments.color) for change in shown)
    sizes = f", from {before:,} bytes in all to {after:,}" if count else ""
    print(f"Changed {count:,} of the {len(snapshot):,} documents kept{sizes}.")
    return 0


def _print(texts: Iterable[str]) -> None:
    for text in texts:
        print(text, end="\n\n")


def _print_json(summary: dict[str, Any], excerpts: Iterable[dict[str, Any]]) -> None:
    print(json.dumps({"format_version": 1, **summary, "excerpts": list(excerpts)}))


def _amount(typed: str) -> int:
    if not typed.isdecimal() or int(typed) > 10**9:
        raise argparse.ArgumentTypeError("give a whole number from 0")
    return int(typed)


def _warn_of_other_sources(made: Path, manifest: Mapping[str, Any], drops: list[DroppedDocument]) -> None:
    """Warn if a source of the dropped texts is absent, or is not what the step read."""
    names, runs = layout.source_names(manifest.get("source") or manifest["sources"]), read_lock().values()
    for source in map(layout.snapshot_path, names):
        read = {run.deps[source] for run in runs if made in run.outs and source in run.deps}
        written = {run.outs[source] for run in runs if source in run.outs}
        lost = (drop.origin.source for drop in drops if drop.row is not None and not drop.document)
        if not source.exists():
            warn(f"{source.as_posix()} has the texts. Get it with `dvc pull {source.as_posix()}`.")
        elif source.name in layout.source_names("+".join(lost)) or (read and written and not read & written):
            problem = f"{source.name} changed after {made.name} was made, so texts may differ."
            warn(f"{problem} Run `corpusmill build`.")
