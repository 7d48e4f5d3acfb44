"""dvc.lock: the settings that each stage ran with, and the hashes of the files that it read and wrote."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from corpusmill.core.errors import CorpusmillError
from corpusmill.project import layout

LOCK = Path("dvc.lock")


@dataclass(frozen=True)
class Change:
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

    def changes(self, params: BaseModel) -> list[Change]:
        """The settings that mean something else now. Writing a default out, or removing it, is no change."""
        pairs = ((key, built, setting_at(params, key)) for key, built in self.settings.items())
        return [change for pair in pairs for change in self._changes(*pair)]

    def _changes(self, key: str, built: Any, now: Any) -> Iterator[Change]:
        if isinstance(now, BaseModel) and isinstance(built, dict):
            try:
                built = type(now).model_validate(built)
            except ValidationError:  # built with settings that this version refuses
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
        """DVC is blind to a mapping's order, so a stage whose bytes follow it has the keys in its command."""
        return built != now and all(f"--{name}" in self.command.split() for name in built)


def setting_at(params: BaseModel, key: str) -> Any:
    """The value at a dotted key, or None if its section or entry is absent."""
    value: Any = params
    for part in key.split("."):
        value = dict(value).get(part) if isinstance(value, BaseModel | dict) else None
    return value


def read_lock() -> dict[str, Run]:
    return parse_lock(LOCK.read_bytes() if LOCK.is_file() else b"")


def parse_lock(content: bytes, name: str = LOCK.name) -> dict[str, Run]:
    """By stage. It also keeps the runs of stages that are gone, so look an output's stage up by its name."""
    try:
        stages = (YAML(typ="safe").load(content) or {}).get("stages", {})
        return {
            stage: Run(
                stage,
                str(entry["cmd"]),
                dict(entry.get("params", {}).get(layout.PARAMS.name, {})),
                _hashes(entry.get("deps", [])),
                _hashes(entry.get("outs", [])),
            )
            for stage, entry in stages.items()
        }
    except (YAMLError, AttributeError, KeyError, TypeError, ValueError, RecursionError):
        raise CorpusmillError(
            f"{name} can't be read. Look for a merge conflict in it, or restore it from git."
        ) from None


def _hashes(files: list[Mapping[str, Any]]) -> dict[Path, str]:
    return {Path(file["path"]): str(file["md5"]) for file in files if "md5" in file}
