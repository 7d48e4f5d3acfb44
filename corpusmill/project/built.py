"""What DVC knows of the project: the stages that dvc.yaml spells out, and what dvc.lock says they built."""

from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from corpusmill.core.errors import CorpusmillError, first_line
from corpusmill.project import layout, revisions
from corpusmill.project.pipeline import is_our_stage, read_pipeline, script_of, stages_in


@contextmanager
def dvc_index() -> Iterator[Any]:
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    try:
        with Repo(".") as repo:
            yield repo.index
    except DvcException as error:
        raise CorpusmillError(f"DVC can't read this project: {error}") from None


def outputs_of_user() -> list[Path]:
    """What the user's own stages make."""
    theirs = {name for name, stanza in stages_in(read_pipeline()).items() if not is_our_stage(name, stanza)}
    if not theirs:
        return []
    with dvc_index() as index:
        return [Path(str(out)) for out in index.outs if out.stage.addressing.partition("@")[0] in theirs]


def read_lock() -> dict[str, Any]:
    try:
        lock = YAML().load(layout.LOCK) if layout.LOCK.is_file() else None
        return dict((lock or {}).get("stages", {}))
    except (YAMLError, AttributeError, ValueError) as error:
        raise CorpusmillError(
            f"dvc.lock can't be read ({first_line(error)}). Look for a merge conflict in it."
        ) from None


def lock_bytes(stages: dict[str, Any]) -> bytes:
    content = BytesIO()
    YAML().dump({"schema": "2.0", "stages": stages}, content)
    return content.getvalue()


def leftovers() -> tuple[list[str], list[Path]]:
    """Our stages that dvc.lock has and dvc.yaml has not, and their outputs that nothing makes or reads."""
    ours = {*revisions.installed(), "stamp", "card", "curate_references"}
    locked = {name: stage for name, stage in read_lock().items() if script_of(stage) in ours}
    if not locked:
        return [], []
    with dvc_index() as index:
        present = {stage.addressing for stage in index.stages}
        in_use = [Path(str(each)) for each in (*index.outs, *index.deps)]
    gone = [name for name in locked if name not in present]
    paths = sorted({Path(out["path"]) for name in gone for out in locked[name].get("outs", [])})
    return gone, [
        path
        for path in paths
        if path.exists()
        and path.parts[0] in (layout.DATA.name, layout.METRICS.name)
        and ".." not in path.parts
        and not any(used.is_relative_to(path) for used in in_use)
    ]
