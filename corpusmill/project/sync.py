"""Bring dvc.yaml, the stage scripts and the revisions in line with params.yaml."""

import argparse
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError, printable
from corpusmill.core.files import write_bytes
from corpusmill.project import revisions
from corpusmill.project.dvc_yaml import body_of, read_pipeline, script_of, stages_in, stale_stages, synced
from corpusmill.project.lock import leftovers, lock_bytes, read_locked_stages, remove_output
from corpusmill.project.stanzas import pipeline
from corpusmill.settings.params import Params, load_params

# MERGED A project's stage scripts: copies of ours, which the user may edit and `upgrade` renews.

_PACKAGE = Path(__file__).resolve().parent.parent


def template_root() -> Path:
    """The folder that a wheel installs inside the package, else the checkout that holds it."""
    installed = _PACKAGE / "template"
    return installed if installed.is_dir() else _PACKAGE.parent


def script_path(name: str) -> Path:
    return layout.STAGES / f"{name}.py"


def our_scripts(stages: Mapping[str, Any]) -> dict[str, bytes]:
    """What these stanzas of ours run, by name."""
    names = dict.fromkeys(["__init__", *(str(script_of(stanza)) for stanza in stages.values())])
    return {name: (template_root() / script_path(name)).read_bytes() for name in names}


def fingerprint(content: bytes) -> str:
    """The same for a file that git checked out with CRLF."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:12]


def is_edited(path: Path, ours: str | None) -> bool:
    return path.is_file() and fingerprint(path.read_bytes()) != ours


_IGNORED = b"/data/*\n!/data/checked\n!/data/*.dvc\n/.venv*/\n/dvc_plots/\n.*.unfinished\n__pycache__/\n"


def is_copy_of_library(text: str) -> bool:
    """Whether this is the dvc.yaml of a project that holds its own copy of the package."""
    return "corpusmill/core" in body_of(stages_in(text).get("check", {})).get("deps", [])


def sync(params: Params) -> list[str]:
    """Write what is out of date, and return the names of the stanzas that changed."""
    text, wanted = read_pipeline(), pipeline(params)
    if is_copy_of_library(text):
        raise CorpusmillError(
            "This project holds its own copy of corpusmill. Run `corpusmill upgrade` first."
        )
    revisions.refuse_other_behaviour(wanted["stages"])
    revisions.refuse_other_versions(params)
    edited = synced(text, wanted)
    if not revisions.holds_library():
        _write_scripts(wanted["stages"])
    if not layout.GITIGNORE.exists():
        write_bytes(layout.GITIGNORE, _IGNORED)
    if edited != text or not layout.PIPELINE.exists():
        write_bytes(layout.PIPELINE.resolve(), edited.encode())
    return stale_stages(text, wanted["stages"])


def refuse_unsynced(params: Params) -> None:
    text, stages = read_pipeline(), pipeline(params)["stages"]
    revisions.refuse_other_behaviour(stages)
    revisions.refuse_missing_extras(params)
    revisions.refuse_other_versions(params)
    # A `demo` that nothing reads does no harm, so pointing a path at one's own data needs no sync.
    stale = [name for name in stale_stages(text, stages) if name != "demo" or name in stages]
    if stale and layout.PIPELINE.exists():
        raise CorpusmillError(
            f"dvc.yaml does not fit params.yaml in these stages: {', '.join(stale)}. "
            "Run `corpusmill build`, which syncs and builds, or `corpusmill sync` and then build again."
        )


def _write_scripts(stages: dict[str, Any]) -> None:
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
        if not is_edited(script_path(name), written[name]):
            script_path(name).unlink(missing_ok=True)
            del written[name]
    record = revisions.record_bytes(stages, written)
    if not revisions.RECORD.is_file() or revisions.RECORD.read_bytes() != record:
        write_bytes(revisions.RECORD, record)


# MERGED `corpusmill sync`: write our stanzas of dvc.yaml from the sections of params.yaml.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prune", action="store_true", help="remove the outputs that no stage makes any more"
    )


def run(arguments: argparse.Namespace) -> None:
    params = load_params()
    changed = sync(params)
    print(f"dvc.yaml: updated {', '.join(changed)}." if changed else "dvc.yaml is up to date.")
    stages, paths = leftovers(params)
    if not arguments.prune:
        if paths:
            print(f"No stage makes these any more. `corpusmill sync --prune` removes them:{_listing(paths)}")
        return
    foreign = [file for path in paths for file in remove_output(path)]
    if stages:
        kept = {name: stage for name, stage in read_locked_stages().items() if name not in stages}
        write_bytes(layout.LOCK, lock_bytes(kept))
    removed = [path for path in paths if path not in foreign]
    print(
        f"Removed what no stage makes any more:{_listing(removed)}"
        if removed
        else "There is nothing to remove."
    )
    if foreign:
        print(f"Kept these files, which corpusmill did not write:{_listing(foreign)}")


def _listing(paths: list[Path]) -> str:
    return printable("".join(f"\n  {path.as_posix()}" for path in paths))
