"""`corpusmill pin`: replace each moving revision in params.yaml by the commit that it stands for now.

The file is edited as text, at positions that the YAML parser gives, so all else stays byte for byte.
"""

import argparse
import re
from collections.abc import Iterator
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import Node

from corpusmill.core.errors import CorpusmillError, printable, warn
from corpusmill.core.files import read_json, write_bytes
from corpusmill.project import layout
from corpusmill.project.settings.params import Params, load_params, parse_params

_ALIAS_OR_ANCHOR = re.compile(r"\s*:\s*(?:(?P<alias>\*[^\s,}]+)|&[^\s,}]+\s+)?")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="print the commits, and change nothing")


def run(arguments: argparse.Namespace) -> None:
    from corpusmill.sources.hub.client import hub_client
    from corpusmill.sources.hub.listing import is_commit, resolve_revision

    params = load_params()
    revisions = {setting: revision for setting, _, _, revision in _repositories(params)}
    commits = {}
    with hub_client():
        for setting, repo_type, repo, revision in _repositories(params):
            if not is_commit(revision):
                _, commits[setting] = resolve_revision(repo, revision, repo_type=repo_type, setting=setting)
    if not commits:
        print("Every revision is already a commit.")
        return
    pinned = _pinned(layout.PARAMS.read_bytes(), commits, revisions | commits)
    if not arguments.dry_run:
        write_bytes(layout.PARAMS.resolve(), pinned)
    for setting, commit in commits.items():
        print(printable(f"{setting}.revision: {revisions[setting]} -> {commit}"))
    _warn_of_older_snapshots(params, commits)


def _repositories(params: Params) -> Iterator[tuple[str, str, str, str]]:
    for name, source in params.sources.hub.items():
        yield f"sources.hub.{name}", "dataset", source.dataset, source.revision
    for name, tokenizer in params.pretrained.items():
        yield f"pretrained.{name}", "model", tokenizer.repo, tokenizer.revision


def _pinned(content: bytes, commits: dict[str, str], expected: dict[str, str]) -> bytes:
    """The edited file, which is read back before it is trusted."""
    try:
        text = content.decode()
        root = YAML(typ="safe", pure=True).compose(text)
        edits = {_edit(text, root, setting, commit) for setting, commit in commits.items()}
        for start, end, replacement in sorted(edits, reverse=True):
            text = text[:start] + replacement + text[end:]
        if {setting: revision for setting, _, _, revision in _repositories(parse_params(text))} == expected:
            return text.encode()
    except (KeyError, IndexError, UnicodeError, YAMLError, CorpusmillError):
        pass
    lines = "".join(f"\n  {setting}.revision: {commit}" for setting, commit in commits.items())
    raise CorpusmillError(
        f"params.yaml can't be edited safely, perhaps as entries share an anchor. Set these by hand:{lines}"
    )


def _edit(text: str, root: Node, setting: str, commit: str) -> tuple[int, int, str]:
    """Where to write the commit, and what to write there."""
    entry: Any = root
    for part in setting.split("."):
        entry = _pairs(entry)[part][1]
    value = f'"{commit}"' if re.fullmatch(r"\d+(e\d+)?", commit) else commit  # or YAML would see a number
    if pair := _pairs(entry).get("revision"):
        key, old = pair
        before = _ALIAS_OR_ANCHOR.match(text, key.end_mark.index)
        assert before
        return (
            (*before.span("alias"), value) if before["alias"] else (before.end(), old.end_mark.index, value)
        )
    # A new key goes under the first one, unless the first value runs on or is written elsewhere.
    key, first = entry.value[0]
    newline = "\r\n" if "\r\n" in text else "\n"
    gap = ", " if entry.flow_style else newline + " " * key.start_mark.column
    if first.end_mark.line != key.start_mark.line:
        return key.start_mark.index, key.start_mark.index, f"revision: {value}{gap}"
    end = first.end_mark.index if entry.flow_style else (text + newline).index(newline, first.end_mark.index)
    return end, end, f"{gap}revision: {value}"


def _pairs(mapping: Node) -> dict[str, tuple[Node, Node]]:
    return {key.value: (key, value) for key, value in mapping.value}


def _warn_of_older_snapshots(params: Params, commits: dict[str, str]) -> None:
    for name, source in params.sources.hub.items():
        metrics, commit = layout.metrics_path("fetch", name), commits.get(f"sources.hub.{name}")
        built = read_json(metrics) if commit and metrics.is_file() else {}
        if (built.get("dataset"), built.get("revision")) == (source.dataset, source.revision) and built[
            "commit"
        ] != commit:
            warn(f"{name} was fetched at {built['commit']}, and has moved. Pin that to keep its data.")
