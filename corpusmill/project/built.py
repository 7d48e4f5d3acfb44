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
from corpusmill.project.stanzas import stage_names
from corpusmill.project.table import Params


@contextmanager
def dvc_index() -> Iterator[Any]:
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    try:
        with Repo(".") as repo:
            yield repo.index
    except DvcException as error:
        raise CorpusmillError(f"DVC can't read this project: {error}") from None


def _stanzas_of_user() -> set[str]:
    return {name for name, stanza in stages_in(read_pipeline()).items() if not is_our_stage(name, stanza)}


def outputs_of_user() -> list[Path]:
    """What the user's own stages make."""
    if not (theirs := _stanzas_of_user()):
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


def gone_stages(params: Params, lock: dict[str, Any]) -> list[str]:
    """Our stages that the settings do not ask for. DVC keeps them in dvc.lock."""
    ours, present = {*revisions.installed(), *layout.UNREVISED}, stage_names(params)
    theirs = _stanzas_of_user()
    return [
        name
        for name, run in lock.items()
        if script_of(run) in ours and name not in present and name.partition("@")[0] not in theirs
    ]


def leftovers(params: Params) -> tuple[list[str], list[Path]]:
    """The stages that have gone, and their outputs that nothing makes or reads."""
    locked = read_lock()
    if not (gone := gone_stages(params, locked)):
        return [], []
    with dvc_index() as index:
        in_use = [Path(str(each)) for each in (*index.outs, *index.deps)]
    paths = sorted({Path(out["path"]) for name in gone for out in locked[name].get("outs", [])})
    return gone, [
        path
        for path in paths
        if path.exists()
        and path.parts[0] in (layout.DATA.name, layout.METRICS.name)
        and ".." not in path.parts
        and not any(used.is_relative_to(path) for used in in_use)
    ]
