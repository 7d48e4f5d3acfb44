"""Read dvc.lock: the settings that each stage ran with, and the hashes of what it read and wrote."""

import hashlib
import json
import re
import subprocess
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from io import BytesIO
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError, first_line
from corpusmill.core.files import has_receipt, write_receipts
from corpusmill.project import revisions
from corpusmill.project.dvc_yaml import RETIRED_SCRIPTS, is_our_stage, read_pipeline, script_of, stages_in
from corpusmill.project.stanzas import stage_names
from corpusmill.settings.params import Params

# MERGED dvc.lock: the settings that each stage ran with, and the hashes of the files that it read and wrote.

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


# MERGED What DVC knows of the project: the stages that dvc.yaml spells out, and what dvc.lock says they
# built.

_LOCKED_OUTS = re.compile(r"^    outs:\n((?:    [- ] .*\n)+)", re.MULTILINE)
_LOCKED_OUT = re.compile(r"- path:\s+(\S+)\s+hash: md5\s+md5: (\S+)\s+size: (\d+)(?:\s+nfiles: (\d+))?")
_RETIRED_CARDS = layout.CARDS.with_name("inputs")  # earlier releases wrote a second card here
_LITTER = re.compile(r"\.DS_Store|\..+\.unfinished")
_QUICKLY_HASHED_BYTES = 1 << 22
_MOST_DAMAGED_BYTES = 1 << 12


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


def read_locked_stages() -> dict[str, Any]:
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
    ours, present = {*revisions.installed(), *layout.UNREVISED, *RETIRED_SCRIPTS}, stage_names(params)
    theirs = _stanzas_of_user()
    return [
        name
        for name, run in lock.items()
        if script_of(run) in ours and name not in present and name.partition("@")[0] not in theirs
    ]


def leftovers(params: Params) -> tuple[list[str], list[Path]]:
    """The stages that have gone, and their outputs that nothing makes or reads."""
    locked = read_locked_stages()
    gone, copies = gone_stages(params, locked), list(_RETIRED_CARDS.glob("*.json"))
    if not gone and not copies:
        return [], []
    with dvc_index() as index:
        in_use = [Path(str(each)) for each in (*index.outs, *index.deps)]
    paths = sorted({*copies, *(Path(out["path"]) for name in gone for out in locked[name].get("outs", []))})
    return gone, [
        path
        for path in paths
        if path.exists()
        and path.parts[0] in (layout.DATA.name, layout.METRICS.name)
        and ".." not in path.parts
        and not any(used.is_relative_to(path) for used in in_use)
    ]


def foreign_files(outputs: Iterable[Path]) -> list[Path]:
    """Find the files at these output paths that we did not write, and that nothing could bring back."""
    evidence = _Evidence()
    try:
        return sorted({file for output in outputs for file in evidence.foreign_files(output)})
    except OSError as error:
        raise CorpusmillError(
            f"{error.filename} can't be read ({error.strerror}). Mend that, and run this again."
        ) from None


def remove_output(output: Path) -> list[Path]:
    """Remove what we wrote at an output path, and return the files that stay."""
    if output.is_symlink():
        output.unlink()
        return []
    kept = foreign_files([output])
    spared = {each for file in kept for each in (file, *file.parents)}
    for path in sorted({output, *output.rglob("*")} - spared, reverse=True):
        path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()
    return kept


@dataclass(frozen=True)
class _LockedOutput:
    md5: str
    size: int
    file_count: int | None  # A single file has none.


class _Evidence:
    """Tell our files from the user's by the cheapest sign that settles it: sizes first, and hashes last."""

    def __init__(self) -> None:
        # The YAML parser would take longer than all the rest of `check`. An entry that these patterns miss
        # is looked for in DVC's cache instead.
        text = layout.LOCK.read_text("utf-8", "replace") if layout.LOCK.is_file() else ""
        self._locked: dict[Path, list[_LockedOutput]] = {}
        for path, md5, size, count in _LOCKED_OUT.findall("".join(_LOCKED_OUTS.findall(text))):
            locked = _LockedOutput(md5, int(size), int(count) if count else None)
            self._locked.setdefault(Path(path), []).append(locked)

    def foreign_files(self, output: Path) -> list[Path]:
        locked = self._locked.get(output, [])
        if output.is_dir():
            return self._foreign_in_folder(output, locked)
        if not output.is_file() or _LITTER.fullmatch(output.name) or has_receipt(output):
            return []
        status = output.stat()
        # Another array of the same shape has the same size, so a large file must also predate its record.
        if (
            status.st_size > _QUICKLY_HASHED_BYTES
            and any(each.size == status.st_size for each in locked)
            and status.st_ctime_ns <= layout.LOCK.stat().st_mtime_ns
        ):
            return []
        return [] if self._is_replaceable(output, [each.md5 for each in locked]) else [output]

    def _foreign_in_folder(self, folder: Path, locked: list[_LockedOutput]) -> list[Path]:
        files = [
            file
            for file in folder.rglob("*")
            if file.is_file() and not any(map(_LITTER.fullmatch, file.relative_to(folder).parts))
        ]
        size = sum(file.stat().st_size for file in files)
        if any((each.file_count, each.size) == (len(files), size) for each in locked):
            return []
        listed = {folder / name: md5 for each in locked for name, md5 in self._listing(each.md5).items()}
        doubted = (file for file in files if file not in listed or _could_be_handwritten(file))
        return [
            file
            for file in doubted
            if not has_receipt(file)
            and not self._is_replaceable(file, [listed[file]] if file in listed else [])
        ]

    def _is_replaceable(self, file: Path, expected_md5s: list[str]) -> bool:
        with file.open("rb") as content:
            md5 = hashlib.file_digest(content, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
        if md5 in expected_md5s or self._cached(md5).is_file():
            write_receipts(file, file)  # The next build need not hash it again.
            return True
        is_damaged = any(_is_damaged_copy(file, self._cached(each)) for each in expected_md5s)
        return is_damaged or _is_stamp(file) or (file.is_relative_to(layout.METRICS) and _came_from_git(file))

    def _listing(self, folder_md5: str) -> dict[str, str]:
        try:
            return {
                each["relpath"]: each["md5"] for each in json.loads(self._cached(folder_md5).read_bytes())
            }
        except (OSError, ValueError, KeyError, TypeError):
            return {}

    def _cached(self, md5: str) -> Path:
        return self._cache_folder / "files" / "md5" / md5[:2] / md5[2:]

    @cached_property
    def _cache_folder(self) -> Path:
        from dvc.config import Config

        return Path(Config(".dvc").get("cache", {}).get("dir") or ".dvc/cache")


def _could_be_handwritten(file: Path) -> bool:
    """Tell a template or a whole JSON file, which people do replace, from what only damage would change."""
    if file.suffix == ".json":
        with suppress(ValueError, RecursionError):
            return bool(json.loads(file.read_bytes()))
    return file.suffix == ".jinja"


def _is_stamp(file: Path) -> bool:
    """Tell a stamp by its content, since an upgrade drops those of the first release from dvc.lock."""
    if file.parent.parent == layout.CARDS.parent:
        with suppress(ValueError, AttributeError, RecursionError):
            return bool(json.loads(file.read_bytes()).keys() >= {"format_version", "sha256"})
    return False


def _is_damaged_copy(file: Path, original: Path) -> bool:
    """Tell whether a file is the original cut short, or with a few bytes changed."""
    size = file.stat().st_size
    if not size or not original.is_file():
        return not size
    allowed = min(max(size // 100, 1), _MOST_DAMAGED_BYTES)
    with file.open("rb") as found, original.open("rb") as expected:
        while allowed >= 0 and (block := found.read(1 << 16)):
            if block != (other := expected.read(len(block))):
                allowed -= len(block) - sum(left == right for left, right in zip(block, other, strict=False))
    return allowed >= 0


def _came_from_git(file: Path) -> bool:
    """Tell whether git holds these bytes, or has marked a merge conflict in them."""
    if re.search(rb"^<{7} ", file.read_bytes(), re.MULTILINE):
        return True
    try:
        blob = subprocess.run(["git", "hash-object", "--", file], capture_output=True, text=True, check=True)
        subprocess.run(["git", "cat-file", "-e", blob.stdout.strip()], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return False
    return True
