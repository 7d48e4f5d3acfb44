"""Bring dvc.yaml, the stage scripts and the revisions in line with params.yaml.

A project has copies of our scripts, which the user may edit and `upgrade` renews.
"""

import argparse
import datetime
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError, printable
from corpusmill.core.files import write_bytes
from corpusmill.matching.choices import write_choices
from corpusmill.project import revisions
from corpusmill.project.dvc_yaml import (
    body_of,
    dvc_index,
    read_pipeline,
    script_of,
    stages_in,
    stages_of_user,
    stale_stages,
    synced,
)
from corpusmill.project.editing import save
from corpusmill.project.guard import remove_output
from corpusmill.project.lock import lock_bytes, read_locked_stages
from corpusmill.project.stanzas import pipeline, stage_names
from corpusmill.readers.listings import start_listing
from corpusmill.settings.base import refuse
from corpusmill.settings.params import Params, load_params

_PACKAGE = Path(__file__).resolve().parent.parent
_IGNORED = b"/data/*\n!/data/checked\n!/data/*.dvc\n/.venv*/\n/dvc_plots/\n.*.unfinished\n__pycache__/\n"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prune", action="store_true", help="remove the outputs that no stage makes any more"
    )


def run(arguments: argparse.Namespace) -> None:
    """Sync, and list or remove the outputs that no stage makes any more."""
    params = load_params()
    changed = sync(params)
    print(f"dvc.yaml: updated {', '.join(changed)}." if changed else "dvc.yaml is up to date.")
    stages, paths = _leftovers(params)
    if not arguments.prune:
        if paths:
            print(f"No stage makes these any more. `corpusmill sync --prune` removes them:{_listing(paths)}")
        return
    foreign = [file for path in paths for file in remove_output(path)]
    if stages:
        kept = {name: stage for name, stage in read_locked_stages().items() if name not in stages}
        save(layout.LOCK, lock_bytes(kept))
    removed = [path for path in paths if path not in foreign]
    print(
        f"Removed what no stage makes any more:{_listing(removed)}"
        if removed
        else "There is nothing to remove."
    )
    if foreign:
        print(f"Kept these files, which corpusmill did not write:{_listing(foreign)}")


def sync(params: Params) -> list[str]:
    """Write what is out of date, and return the names of the stanzas that changed."""
    refuse_dates()
    text, wanted = read_pipeline(), pipeline(params)
    if is_copy_of_library(text):
        raise CorpusmillError(
            "This project holds its own copy of corpusmill. Run `corpusmill upgrade` first."
        )
    revisions.refuse_other_behaviour(wanted["stages"])
    revisions.refuse_other_versions(params)
    edited = synced(text, wanted)
    if not revisions.holds_library():
        _write_scripts(wanted["stages"], text)
    if not layout.GITIGNORE.exists():
        write_bytes(layout.GITIGNORE, _IGNORED)
    start_records(params)
    if edited != text or not layout.PIPELINE.exists():
        save(layout.PIPELINE, edited.encode())
    return stale_stages(text, wanted["stages"])


def start_records(params: Params) -> None:
    """Write an empty record for each stage that lacks its own, since DVC refuses a dep that is missing."""
    deps = {Path(dep) for entry in params.entries() for stage in entry.settings.STAGES for dep in stage.deps}
    for record in deps.intersection(layout.RECORDS):
        if not record.exists():
            write_choices(record, {})
    for source in params.sources.remote:
        start_listing(source)


def refuse_unsynced(params: Params) -> None:
    """Stop a build whose dvc.yaml, revisions or libraries don't fit the settings."""
    text, stages = read_pipeline(), pipeline(params)["stages"]
    revisions.refuse_other_behaviour(stages)
    if advice := revisions.missing_extras(params):
        raise CorpusmillError("\n".join(advice))
    revisions.refuse_other_versions(params)
    # A `demo` that nothing reads does no harm, so pointing a path at one's own data needs no sync.
    stale = [name for name in stale_stages(text, stages) if name != "demo" or name in stages]
    if stale and layout.PIPELINE.exists():
        raise CorpusmillError(
            f"dvc.yaml does not fit params.yaml in these stages: {', '.join(stale)}. "
            "Run `corpusmill build`, which syncs and builds, or `corpusmill sync` and then build again."
        )


def refuse_dates() -> None:
    """Stop at a date that params.yaml has without quotes, as DVC could then read none of the pipeline."""

    def dates(value: Any, key: str) -> Iterator[str]:
        if isinstance(value, datetime.date):
            yield f'{key[1:]} is a date, which DVC can\'t read. Write it in quotes: "{value.isoformat()}".'
        elif isinstance(value, dict | list):
            for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
                yield from dates(inner, f"{key}.{name}")

    if layout.PARAMS.is_file():
        refuse(list(dates(YAML(typ="safe").load(layout.PARAMS), "")))


def template_root() -> Path:
    """Return the folder that a wheel installs inside the package, else the checkout that holds it."""
    installed = _PACKAGE / "template"
    return installed if installed.is_dir() else _PACKAGE.parent


def script_path(name: str) -> Path:
    """Return the path of a stage script, from a project's root."""
    return layout.STAGES / f"{name}.py"


def our_scripts(stages: Mapping[str, Any]) -> dict[str, bytes]:
    """Return the installed scripts that these stanzas of ours run, by name."""
    names = dict.fromkeys(["__init__", *(str(script_of(stanza)) for stanza in stages.values())])
    return {name: (template_root() / script_path(name)).read_bytes() for name in names}


def fingerprint(content: bytes) -> str:
    """Hash a file so that it is the same if git checked it out with CRLF."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:12]


def is_edited(path: Path, ours: str | None) -> bool:
    """Tell whether a file is there, with another fingerprint than the one that we wrote."""
    return path.is_file() and fingerprint(path.read_bytes()) != ours


def is_copy_of_library(text: str) -> bool:
    """Tell whether this is the dvc.yaml of a project that holds its own copy of the package."""
    return "corpusmill/core" in body_of(stages_in(text).get("check", {})).get("deps", [])


def _write_scripts(stages: dict[str, Any], text: str) -> None:
    """Copy the scripts that our stanzas run, and remove unedited copies that no stanza in `text` needs."""
    _, written = revisions.read_record()
    ours = our_scripts(stages)
    for name, content in ours.items():
        if name not in (*written, "__init__") and is_edited(script_path(name), fingerprint(content)):
            raise CorpusmillError(
                f"{script_path(name).as_posix()} has a name that params.yaml now needs. Rename it."
            )
    for name, content in ours.items():
        if not script_path(name).exists():
            write_bytes(script_path(name), content)
            written[name] = fingerprint(content)
        written.setdefault(name, fingerprint(content))
    for name in set(written) - set(ours):
        if not is_edited(script_path(name), written[name]) and not _is_used_by_user(name, text):
            script_path(name).unlink(missing_ok=True)
            del written[name]
    record = revisions.record_bytes(stages, written)
    if not revisions.RECORD.is_file() or revisions.RECORD.read_bytes() != record:
        write_bytes(revisions.RECORD, record)


def _listing(paths: list[Path]) -> str:
    return printable("".join(f"\n  {path.as_posix()}" for path in paths))


def _is_used_by_user(script: str, text: str) -> bool:
    """Tell whether a stage of the user's runs or lists a script. A name with `${...}` could be any."""
    return bool(re.search(rf"\bstages[./]({script}\b|\w*\$)", json.dumps(stages_of_user(text), default=str)))


def _leftovers(params: Params) -> tuple[list[str], list[Path]]:
    """Return our stages that only dvc.lock still has, and the outputs that nothing makes or reads."""
    locked, present, theirs = read_locked_stages(), stage_names(params), stages_of_user(read_pipeline())
    scripts = {*revisions.installed(), *layout.UNREVISED}
    gone = [
        name
        for name, entry in locked.items()
        if script_of(entry) in scripts and name not in present and name.partition("@")[0] not in theirs
    ]
    paths = {Path(out["path"]) for name in gone for out in locked[name].get("outs", [])}
    if not paths:
        return gone, []
    with dvc_index() as index:
        in_use = [Path(str(each)) for each in (*index.outs, *index.deps)]
    return gone, [
        path
        for path in sorted(paths)
        if path.exists()
        and path.parts[0] in (layout.DATA.name, layout.METRICS.name)
        and ".." not in path.parts
        and not any(used.is_relative_to(path) for used in in_use)
    ]
