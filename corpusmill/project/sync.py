"""Bring dvc.yaml, the stage scripts and the revisions in line with params.yaml."""

from typing import Any

from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import write_bytes
from corpusmill.project import layout, revisions
from corpusmill.project.pipeline import body_of, read_pipeline, stages_in, stale_stages, synced
from corpusmill.project.scripts import fingerprint, is_edited, our_scripts, script_path
from corpusmill.project.stanzas import pipeline
from corpusmill.project.table import Params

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
    # A `demo` that nothing reads does no harm, so pointing a path at one's own data needs no sync.
    stale = [name for name in stale_stages(text, stages) if name != "demo" or name in stages]
    if stale and layout.PIPELINE.exists():
        raise CorpusmillError(
            f"dvc.yaml does not fit params.yaml in these stages: {', '.join(stale)}. "
            "Run `corpusmill sync`, then build again."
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
