"""Read dvc.lock: the settings that each stage ran with, and the hashes of what it read and wrote."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError


@dataclass(frozen=True)
class Change:
    """A setting whose value is not the one that a stage ran with."""

    key: str  # dotted
    built: Any
    now: Any


@dataclass(frozen=True)
class Run:
    """The last run of a stage. A hash is an MD5, and a folder's ends in `.dir`."""

    stage: str  # such as corpus or ingest@notes
    command: str
    settings: dict[str, Any]  # as params.yaml wrote them, by the dotted keys that the stage lists
    deps: dict[Path, str]
    outs: dict[Path, str]
    sizes: dict[Path, tuple[int | None, int | None]]  # each output's bytes, and a folder's number of files

    def changes(self, params: BaseModel) -> list[Change]:
        """List the settings that have changed. Writing a default out, or removing it, is no change."""
        pairs = ((key, built, setting_at(params, key)) for key, built in self.settings.items())
        return [change for pair in pairs for change in self._changes(*pair)]

    def _changes(self, key: str, built: Any, now: Any) -> Iterator[Change]:
        if isinstance(now, BaseModel) and isinstance(built, dict):
            try:
                built = type(now).model_validate(built)
            except ValidationError:  # It was built with settings that this version refuses.
                now = now.model_dump(exclude_unset=True)
        if not (isinstance(built, BaseModel | dict) and isinstance(now, BaseModel | dict)):
            if built != now:
                yield Change(key, built, now)
            return
        is_section, built, now = isinstance(now, BaseModel), dict(built), dict(now)
        if not is_section and (built.keys() != now.keys() or self._is_reordered(list(built), list(now))):
            yield Change(key, built, now)
        else:
            for name in built:
                yield from self._changes(f"{key}.{name}", built[name], now[name])

    def _is_reordered(self, built: list[str], now: list[str]) -> bool:
        """Tell whether the order has changed for a stage that minds it, which has the keys in its command."""
        return built != now and all(f"--{name}" in self.command.split() for name in built)


def read_lock() -> dict[str, Run]:
    """Return the project's runs by stage, or none if it has no dvc.lock."""
    return parse_lock(_content())


def parse_lock(content: bytes, name: str = layout.LOCK.name) -> dict[str, Run]:
    """Return a lock's runs by stage. DVC also keeps the runs of stages that are gone."""
    with _reading(name):
        return {
            stage: Run(
                stage,
                str(entry["cmd"]),
                dict(entry.get("params", {}).get(layout.PARAMS.name, {})),
                _hashes(entry.get("deps", [])),
                _hashes(entry.get("outs", [])),
                {Path(out["path"]): (out.get("size"), out.get("nfiles")) for out in entry.get("outs", [])},
            )
            for stage, entry in locked_stages(content, name).items()
        }


def read_locked_stages() -> dict[str, Any]:
    """Return the entries of dvc.lock as plain data, to change and pass to `lock_bytes`."""
    return locked_stages(_content())


def locked_stages(content: bytes, name: str = layout.LOCK.name) -> dict[str, Any]:
    """Return a lock's entries as plain data, by stage."""
    with _reading(name):
        return dict((YAML(typ="safe").load(content) or {}).get("stages", {}))


def lock_bytes(stages: dict[str, Any]) -> bytes:
    """Write entries as DVC would."""
    content = BytesIO()
    YAML().dump({"schema": "2.0", "stages": stages}, content)
    return content.getvalue()


def setting_at(params: BaseModel | dict[str, Any], key: str) -> Any:
    """Return the value at a dotted key, or None if its section or entry is absent."""
    value: Any = params
    for part in key.split("."):
        value = dict(value).get(part) if isinstance(value, BaseModel | dict) else None
    return value


def _content() -> bytes:
    return layout.LOCK.read_bytes() if layout.LOCK.is_file() else b""


def _hashes(files: list[Mapping[str, Any]]) -> dict[Path, str]:
    return {Path(file["path"]): str(file["md5"]) for file in files if "md5" in file}


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (YAMLError, AttributeError, KeyError, TypeError, ValueError, RecursionError):
        raise CorpusmillError(
            f"{name} can't be read. Look for a merge conflict in it, or restore it from git."
        ) from None
