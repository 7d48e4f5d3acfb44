"""Revisions: a number for each kind of stage, which stands for its behaviour.

DVC can't see into an installed library. So a project records the revisions that built it, its stanzas
list them as params, and a stage refuses to run on a library that has another.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from corpusmill.core.errors import CorpusmillError, first_line
from corpusmill.core.files import check_version

FORMAT_VERSION = 1
RECORD = Path("revisions.yaml")
_IN_LIBRARY = Path("corpusmill/project/revisions.yaml")
_NOTHING_LOST = "`dvc checkout` brings back any output that DVC has just removed."
_HEADING = """\
# Written by `corpusmill sync` and `corpusmill upgrade`. Commit it.
# DVC reruns a stage when its revision rises. `scripts` tells our stage scripts from your edits of them.
"""


def holds_library() -> bool:
    """Whether this project is corpusmill's own repository, whose scripts and revisions are the originals."""
    return _IN_LIBRARY.is_file()


def project_file() -> Path:
    return _IN_LIBRARY if holds_library() else RECORD


@cache
def installed() -> dict[str, int]:
    return dict(YAML(typ="safe").load(Path(__file__).with_name(_IN_LIBRARY.name)))


def read_record() -> tuple[dict[str, int], dict[str, str]]:
    """The project's revisions, and the hash of each script as we wrote it."""
    if not (path := project_file()).is_file():
        return {}, {}
    try:
        record: dict[str, Any] = dict(YAML(typ="safe").load(path))
        check_version(path, record.pop("format_version", FORMAT_VERSION), FORMAT_VERSION)
        scripts = dict(record.pop("scripts", None) or {})
        return {stage: int(revision) for stage, revision in record.items()}, scripts
    except (YAMLError, TypeError, ValueError) as error:
        raise CorpusmillError(
            f"{path.as_posix()} can't be read ({first_line(error)}). Restore it from git."
        ) from None


def record_bytes(stages: Collection[str], scripts: Mapping[str, str]) -> bytes:
    """The record of a project that has these stages, at the installed revisions."""
    lines = [f"format_version: {FORMAT_VERSION}"]
    lines += [f"{stage}: {number}" for stage, number in installed().items() if stage in stages]
    lines += ["scripts:", *(f'  {name}: "{digest}"' for name, digest in sorted(scripts.items()))]
    return (_HEADING + "\n".join(lines) + "\n").encode()


def refuse_other_behaviour(stages: Iterable[str]) -> None:
    """Stop if the installed library would give these stages other bytes than the project's."""
    recorded, ours = read_record()[0], installed()
    stages = [stage for stage in dict.fromkeys(stages) if stage in recorded]
    if differing := [stage for stage in stages if recorded[stage] != ours.get(stage)]:
        changes = ", ".join(
            f"{stage} ({recorded[stage]} here, {ours.get(stage)} installed)" for stage in differing
        )
        is_older = any(ours.get(stage, 0) < recorded[stage] for stage in differing)
        upgrade = "" if is_older else " To rebuild with the installed one, run `corpusmill upgrade`."
        raise CorpusmillError(
            f"The installed corpusmill would give other data than this project's. "
            f"It has other revisions: {changes}. "
            f"To keep the data, run `pip install -r requirements.txt`.{upgrade} {_NOTHING_LOST}"
        )
    if stages and (unpinned := list(_other_libraries())):
        raise CorpusmillError(
            f"The installed libraries would give other data than this project's: {', '.join(unpinned)}. "
            f"Run `pip install -r requirements.txt`. {_NOTHING_LOST}"
        )


def _other_libraries() -> Iterator[str]:
    """We pin exactly the libraries that decide an output's bytes."""
    from importlib import metadata

    for ours in list(metadata.distributions(name="corpusmill"))[:1]:
        for requirement in ours.requires or []:
            name, _, pinned = requirement.partition("==")
            for library in (
                list(metadata.distributions(name=name))[:1] if pinned and ";" not in requirement else []
            ):
                if library.version != pinned:
                    yield f"{name} is {library.version}, not {pinned}"
