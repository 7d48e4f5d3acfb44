"""`corpusmill show`: print rows with their origins, or find a text."""

import argparse
import json
import re
import sys
from collections.abc import Mapping
from typing import Any

from corpusmill.audit.names import names_meant
from corpusmill.audit.show.excerpts import Excerpt
from corpusmill.audit.show.views import View, list_views
from corpusmill.audit.terminal import prepare_output, wants_color
from corpusmill.core.errors import CorpusmillError, printable, warn
from corpusmill.project.settings.params import load_params

MAX_ROWS = 10_000
MAX_FIND_CHARACTERS = 2000
_FIRST_ROWS = 3
_NOT_SEARCHED = 2  # as with grep, so that no script takes an error for "it is not in the data"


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
    add("--split", help="of sft or shards: train (the default) or validation")
    add("--find", metavar="TEXT", help="search ARTIFACT, or all the token artifacts that are here")
    add("-i", "--ignore-case", action="store_true", help="with --find, in any letter case")
    add(
        "--limit", type=_amount, default=5, metavar="N", help="matches to print for each artifact (default 5)"
    )
    add(
        "--context", type=_amount, metavar="N", help="tokens on each side of a position (200) or a match (20)"
    )
    add("--color", choices=["auto", "always", "never"], default="auto", help="auto: only on a terminal")
    add("--json", action="store_true", help="print one JSON object, with ids and masks")


def run(arguments: argparse.Namespace) -> int:
    prepare_output()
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
    return {name: views[name] for name in names_meant(word, {name: v.path for name, v in views.items()})}


def _show(views: Mapping[str, View], arguments: argparse.Namespace) -> int:
    if len(views) > 1:
        raise CorpusmillError(f"Name one artifact, or give --find TEXT. The names are: {', '.join(views)}.")
    (view,) = views.values()
    split = arguments.split or "train"
    if split in ("val", "validation"):  # each trainer's own word is on disk
        split = "val" if view.unit == "position" else "validation"
    rows = _rows(arguments.row, view.count(split), view.unit)
    excerpts = view.show(split, rows, 200 if arguments.context is None else arguments.context)
    _print(excerpts, arguments, {})
    return 0


def _rows(typed: str | None, count: int, unit: str) -> range:
    if count == 0:
        raise CorpusmillError(f"This split has no {unit}s.")
    if typed is None:
        return range(count)[: 1 if unit == "position" else _FIRST_ROWS]
    if not (match := re.fullmatch(r"(-?\d{1,18})|(\d{0,18}):(\d{0,18})", typed.replace(",", ""))):
        raise CorpusmillError(f"{typed!r} is no {unit}. Give a number, or a range such as 5:8.")
    if match[1]:
        rows = range(count)[int(match[1]) :][: int(match[1]) >= -count]
    else:
        rows = range(count)[int(match[2] or 0) : int(match[3] or count)]
    if not rows:
        raise CorpusmillError(f"There is no {unit} {typed}. They run from 0 to {count - 1}.")
    if len(rows) > MAX_ROWS:
        raise CorpusmillError(f"{typed} is {len(rows)} {unit}s, over the limit of {MAX_ROWS}. Ask for fewer.")
    return rows


def _find(views: Mapping[str, View], arguments: argparse.Namespace) -> int:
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
        views = {name: view for name, view in views.items() if not name.startswith("raw/")}
    context = 20 if arguments.context is None else arguments.context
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
        raise CorpusmillError("There is nothing to search. Get the artifacts with `dvc pull` or `dvc repro`.")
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


def _print(excerpts: list[Excerpt], arguments: argparse.Namespace, summary: dict[str, Any]) -> None:
    if arguments.json:
        print(json.dumps({"format_version": 1, **summary, "excerpts": [e.as_json() for e in excerpts]}))
        return
    for excerpt in excerpts:
        color = wants_color() if arguments.color == "auto" else arguments.color == "always"
        print(excerpt.as_text(color=color), end="\n\n")


def _amount(typed: str) -> int:
    if not typed.isdecimal() or int(typed) > 10**9:
        raise argparse.ArgumentTypeError("give a whole number from 0")
    return int(typed)
