"""Say what a source, a chat set or some files hold, for `corpusmill profile`."""

import argparse
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import yaml
from pydantic import ValidationError
from rich.cells import cell_len, set_cell_size

from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError, needs_extras
from corpusmill.core.snapshots import MANIFEST, open_snapshot
from corpusmill.core.terminal import one_line, paint, prepare_output, table_lines, wants_color
from corpusmill.core.urls import is_url
from corpusmill.inspect.chat_profile import ChatProfile, profile_of_set
from corpusmill.inspect.profile_facts import (
    BYTES_A_TOKEN,
    Example,
    Problem,
    Profile,
    as_yaml,
    percent,
    profile_of,
)
from corpusmill.settings.base import explain, refuse, suggestion
from corpusmill.settings.inputs import LocalSource, RemoteSource
from corpusmill.settings.params import load_params
from corpusmill.sft.store import read_manifest

FORMAT_VERSION = 1
_KEY = "SOURCE"  # what the readers' messages call the settings of a path
_LISTED = 8  # languages and hosts
_LEAST_WIDTH = 60


class _Files(LocalSource):
    """Files that may or may not have a `url`."""

    REQUIRES_COLUMNS = False


class _RemoteFiles(RemoteSource):
    """The same at a URL."""

    REQUIRES_COLUMNS = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "sources",
        nargs="+",
        metavar="SOURCE_OR_PATH",
        help="a built source or chat set, a file, a folder or a URL",
    )
    add(
        "-S",
        "--set",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="read a path with this setting of a local source, such as text_field=body",
    )
    add("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> int:
    """Print the profile of a chat set, or of all the sources and paths together."""
    prepare_output()
    settings = dict(map(_setting, arguments.set))
    if sets := [folder for folder in map(_chat_set, arguments.sources) if folder]:
        if settings or len(arguments.sources) > 1:
            raise CorpusmillError(f"{sets[0].as_posix()} is a chat set. Profile it alone, and without --set.")
        facts, sections = _of_set(sets[0])
    else:
        profile = profile_of(chain.from_iterable([_tables(word, settings) for word in arguments.sources]))
        facts, sections = asdict(profile), _sections(profile)
    if arguments.json:
        print(json.dumps({"format_version": FORMAT_VERSION, **facts}, indent=2))
        return 0
    for heading, lines in sections.items():
        if lines:
            print(paint(heading, "1" if wants_color() else ""))
            print(*(f"  {line}" for line in lines), "", sep="\n")
    return 0


def _chat_set(word: str) -> Path | None:
    """Return the folder of the chat set that a name or a path means. A built source of that name wins."""
    if is_url(word) or (layout.snapshot_path(word) / MANIFEST).is_file():
        return None
    folders = (layout.DATA / word, layout.DATA / "chat_sets" / word, Path(word).expanduser())
    return next((folder for folder in folders if (folder / "train" / "mask.npy").is_file()), None)


def _of_set(folder: Path) -> tuple[dict[str, Any], dict[str, list[str]]]:
    """Return a chat set's facts and sections. The problems are those of its sources that are here."""
    manifest, chats = read_manifest(folder), profile_of_set(folder)
    names = [
        name for name in manifest.get("sources", ()) if (layout.snapshot_path(name) / MANIFEST).is_file()
    ]
    tables = (table for name in names for table in _tables(name, {}))
    problems = profile_of(tables, in_full=False).problems if names else []
    counts = {"splits": manifest["splits"], "dropped": manifest.get("dropped")}
    sizes = [
        "{}: {examples:,} examples, {tokens:,} tokens, {target_tokens:,} targets".format(name, **split)
        for name, split in counts["splits"].items()
    ]
    if dropped := ", ".join(f"{reason} ({count:,})" for reason, count in (counts["dropped"] or {}).items()):
        sizes.append(f"Dropped: {dropped}. `corpusmill show {folder.name} --dropped` prints them.")
    sections = {"Size": sizes, **_chat_sections(chats, "pairs" if manifest.get("kind") == "dpo" else "chats")}
    if names:
        sections[f"Problems of {', '.join(names)}"] = list(_problems(problems)) or ["None found."]
    return counts | {"chat_profile": asdict(chats), "problems": list(map(asdict, problems))}, sections


def _setting(typed: str) -> tuple[str, Any]:
    name, equals, value = typed.partition("=")
    try:
        if equals:
            return name, yaml.safe_load(value)
    except yaml.YAMLError:
        pass
    raise CorpusmillError(f"--set {typed}: write a name and a value in YAML, as in text_field=body.")


def _tables(word: str, settings: dict[str, Any]) -> Iterator[pa.Table]:
    """Open a built source, or else a path or a URL."""
    if is_url(word):
        return _read(word, settings)
    name, path = word.removeprefix("raw/"), Path(word).expanduser()
    for folder in (layout.snapshot_path(name), path):
        if (folder / MANIFEST).is_file():
            if settings:
                raise CorpusmillError(
                    f"--set says how to read files, and {word} is a built source. Remove it."
                )
            return (piece.read() for piece in open_snapshot(folder).pieces)
    if path.exists():
        return _read(str(path), settings)
    if not layout.PARAMS.is_file():
        raise CorpusmillError(f"{word} is no file or folder. Check the path.")
    params = load_params()
    names = [*params.sources.names(), *(["sft"] if params.sft else []), *params.chat_sets]
    if name.removeprefix("chat_sets/") in names:
        raise CorpusmillError(f"{name} is not built. Run `corpusmill build` or `dvc pull`.")
    raise CorpusmillError(f"{word} is no file, folder, source or chat set. {suggestion(name, names)}")


def _read(place: str, given: dict[str, Any]) -> Iterator[pa.Table]:
    from corpusmill.readers.local import read_path
    from corpusmill.readers.remote import read_url

    given = given | {"columns": ["url"]}
    try:
        if is_url(place):
            tables = read_url(_RemoteFiles.model_validate(given | {"url": place}).at(_KEY))
        else:
            # The path is a placeholder, since its checks exist for DVC's sake.
            settings = _Files.model_validate(given | {"path": "any"})
            tables = read_path(settings.model_copy(update={"path": place}).at(_KEY))
    except ValidationError as error:
        refuse([explain(detail, LocalSource) for detail in error.errors()], "--set")
    try:
        yield from tables
    except CorpusmillError as error:
        advice = f" Here, give {_KEY}.NAME as --set NAME=VALUE." if _KEY in str(error) else ""
        raise CorpusmillError(str(error).removeprefix("params.yaml: ") + advice) from None


def _sections(profile: Profile) -> dict[str, list[str]]:
    """Return the lines under each heading."""
    topics = [
        line
        for topic in profile.topics
        for line in (
            _fitted(f"{percent(topic.share):>5}  {', '.join(topic.words)}"),
            _quote(topic.examples[0]),
        )
    ]
    damage = {kind.replace("_", " "): share for kind, share in profile.damaged.items() if share}
    return {
        "Size": list(_size(profile)),
        **(_chat_sections(profile.chat_profile, "chats") if profile.chat_profile else {}),
        "Languages": list(_languages(profile)),
        "Hosts": [_listed(profile.hosts) or "Unknown: no document has a `url` column."],
        "Topics": topics or ["None: the texts are too few, or share no words."],
        f"Repeated lines (texts that have each, of {profile.sampled:,})": [
            _fitted(f"{line.documents:>5,}  {line.text}") for line in profile.repeated_lines
        ],
        "Copies": [f"{percent(profile.exact_copies)} exact, and {percent(profile.near_copies)} near"],
        "Damaged text": [_listed(damage) or "None found."],
        "Problems": list(_problems(profile.problems)) or ["None found."],
    }


def _chat_sections(chats: ChatProfile, counted: str) -> dict[str, list[str]]:
    is_set = chats.block_size is not None
    row, target = ("examples", "targets") if is_set else ("chats", "answers")
    lengths = [[row, *chats.lengths.values()], [target, *chats.target_lengths.values()]]
    heading = "Lengths in the train split, in tokens" if is_set else "Lengths of chats, in bytes"
    sections = {heading: _table(["", *chats.lengths], lengths)}
    for grouping, parts in chats.parts.items():
        rows = [
            [part.name, percent(part.target_share), part.targets, part.chats]
            + [part.lengths[key] for key in ("p50", "p95", "max")]
            for part in parts
        ]
        headings = ["", "share", chats.unit, row, "p50", "p95", "max"]
        sections[f"Share of the {target}, by {grouping.replace('_', ' ')}"] = _table(headings, rows)
    rows = [[block.block_size, percent(block.kept_share), block.kept, block.whole] for block in chats.blocks]
    if not is_set:
        heading = f"What each block_size would hold whole, estimated at {BYTES_A_TOKEN} bytes a token"
        return sections | {heading: _table(["", "share", counted], (row[:-1] for row in rows))}
    unknown = ["Unknown, as an earlier release built it. Run `corpusmill upgrade` and `corpusmill build`."]
    heading = f"What each block_size would keep, of both splits (it is set to {chats.block_size:,})"
    return sections | {heading: _table(["", "share", counted, "uncut"], rows) if rows else unknown}


def _table(headings: list[str], rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [[f"{cell:,}" if isinstance(cell, int) else one_line(str(cell)) for cell in row] for row in rows]
    return table_lines([headings, *cells], right=range(1, len(headings)))


def _size(profile: Profile) -> Iterator[str]:
    kinds = [f"{profile.chats:,} of them chats"] if profile.chats else []
    kinds += [f"{percent(profile.code)} of them code"] if profile.code else []
    documents = f"{profile.documents:,} document{'s' * (profile.documents > 1)}"
    yield ", ".join([f"{profile.text_bytes:,} bytes in {documents}", *kinds])
    if profile.shortest < profile.longest:
        between = (f"{share}% up to {size:,}" for share, size in profile.length_percentiles.items())
        yield f"Bytes a document: {profile.shortest:,} to {profile.longest:,}; {', '.join(between)}"
    if profile.sampled < profile.documents:
        yield f"All shares are estimates, from {profile.sampled:,} random documents."
    if limit := profile.sampled_bytes_each:
        yield f"Of a text over {limit:,} bytes, the two ends stand for the whole."


def _languages(profile: Profile) -> Iterator[str]:
    if profile.languages:
        yield _listed(profile.languages)
    elif profile.languages is None:
        yield f"About {percent(profile.not_english)} are not English, to judge by scripts and common words."
        yield needs_extras("Naming languages, or keeping some with `language`,", ["language"])


def _problems(problems: list[Problem]) -> Iterator[str]:
    for problem in problems:
        yield f"{problem.summary}  ->  {as_yaml(problem.setting)}"
        if problem.example:
            yield _quote(problem.example)
    if problems:
        repairs = [kind for problem in problems for kind in problem.setting.get("repair", [])]
        settings = {name: value for problem in problems for name, value in problem.setting.items()}
        yield "To mend them all, add under sources.curated in params.yaml:"
        yield f"  clean: {{source: NAME, {as_yaml(settings | ({'repair': repairs} if repairs else {}))}}}"


def _listed(shares: Mapping[str, float]) -> str:
    return one_line(", ".join(f"{name} {percent(share)}" for name, share in islice(shares.items(), _LISTED)))


def _quote(example: Example) -> str:
    origin = Path(example.file).name + (f":{example.line}" if example.line else "")
    return _fitted(f"       {origin}  {example.text}")


def _fitted(text: str) -> str:
    """Make a user's text one line that fits the terminal."""
    line, width = one_line(text), max(shutil.get_terminal_size((110, 0)).columns, _LEAST_WIDTH) - 2
    return line if cell_len(line) <= width else set_cell_size(line, width - 1) + "…"
