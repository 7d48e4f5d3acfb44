"""Move a project to the installed corpusmill. `plan_upgrade` only looks, and `Upgrade.apply` writes."""

import hashlib
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import write_bytes
from corpusmill.project import layout, revisions, starter
from corpusmill.project.built import lock_bytes, read_lock
from corpusmill.project.pipeline import read_pipeline, script_of, stages_in, synced
from corpusmill.project.scripts import fingerprint, is_edited, our_scripts, script_path
from corpusmill.project.settings.params import load_params
from corpusmill.project.stanzas import pipeline, stage_names
from corpusmill.project.table import Params

_ATTRIBUTES = Path(".gitattributes")
_OLD_ATTRIBUTE_RULE = b"* text=auto eol=lf"
_OLD_ATTRIBUTE_COMMENTS = (
    b"# DVC hashes the scripts, so they must not vary by system.",
    b"# DVC hashes the code and the docs, so their bytes must be the same on every system.",
)


@dataclass
class Upgrade:
    params: Params  # as they will be
    written: dict[Path, bytes] = field(default_factory=dict)
    removed: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    lock: dict[str, Any] = field(default_factory=dict)  # as it will be
    stale: set[str] = field(default_factory=set)  # stages whose settings it changes
    users_stanzas: set[str] = field(default_factory=set)

    def write(self, path: Path, content: bytes) -> None:
        if not path.is_file() or path.read_bytes() != content:
            self.written[path] = content

    def reruns(self) -> tuple[list[str], list[str]]:
        """The stages that will run again, and those that will if what they read then differs."""
        present, certain = stage_names(self.params), []
        runs = {
            name: run
            for name, run in self.lock.items()
            if name in present or name.partition("@")[0] in self.users_stanzas
        }
        for name, run in runs.items():
            recorded = run.get("params", {}).get(revisions.RECORD.name, {})
            has_risen = any(number != revisions.installed().get(stage) for stage, number in recorded.items())
            reads = set(_paths(run, "deps")) - {script_path(str(script_of(run))), layout.PARAMS}
            if has_risen or name in self.stale or _overlap(reads, {*self.written, *self.removed}):
                certain.append(name)
        affected, pending = set(certain), list(certain)
        while pending:
            made = set(_paths(self.lock[pending.pop()], "outs"))
            readers = {name for name, run in runs.items() if _overlap(set(_paths(run, "deps")), made)}
            pending += readers - affected
            affected |= readers
        return certain, [name for name in self.lock if name in affected and name not in certain]

    def apply(self) -> None:
        """dvc.yaml comes last: until then, a second try finds the same work to do."""
        for path, content in self.written.items():
            if path != layout.PIPELINE:
                write_bytes(path.resolve(), content)
        for path in self.removed:
            path.unlink()
        for folder in sorted({folder for path in self.removed for folder in path.parents[:-1]}, reverse=True):
            shutil.rmtree(folder / "__pycache__", ignore_errors=True)
            if not any(folder.iterdir()):
                folder.rmdir()
        if layout.PIPELINE in self.written:
            write_bytes(layout.PIPELINE.resolve(), self.written[layout.PIPELINE])


def plan_upgrade() -> Upgrade:
    """For a small project: new revisions, scripts, stanzas and requirements."""
    params = load_params()
    blocks, (recorded, written) = pipeline(params), revisions.read_record()
    if any(number > revisions.installed().get(stage, 0) for stage, number in recorded.items()):
        raise CorpusmillError(
            "This project is from a newer corpusmill than the installed one. "
            "Run `pip install -r requirements.txt`."
        )
    scripts = our_scripts(blocks["stages"])
    renewed = {
        name: content for name, content in scripts.items() if written.get(name) != fingerprint(content)
    }
    refuse_edits(
        [
            script_path(name).as_posix()
            for name, content in renewed.items()
            if all(is_edited(script_path(name), ours) for ours in (written.get(name), fingerprint(content)))
        ]
    )
    upgrade = Upgrade(params, lock=read_lock())
    renewed |= {name: content for name, content in scripts.items() if not script_path(name).exists()}
    renew(upgrade, synced(read_pipeline(), blocks), blocks["stages"], renewed, written)
    return upgrade


def renew(
    upgrade: Upgrade, text: str, stages: dict[str, Any], scripts: dict[str, bytes], written: dict[str, str]
) -> None:
    """Add what every upgrade writes. New scripts are entered in dvc.lock, so only revisions cause reruns."""
    for name, content in scripts.items():
        upgrade.write(script_path(name), content)
        for run in upgrade.lock.values():
            for dep in run.get("deps", []):
                if (
                    script_of(run) == name
                    and Path(dep["path"]) == script_path(name)
                    and _was_run_as_written(dep)
                ):
                    dep.update(md5=_md5(content), size=len(content))
    written = written | {name: fingerprint(content) for name, content in scripts.items()}
    upgrade.write(revisions.RECORD, revisions.record_bytes(stages, written))
    _renew_requirements(upgrade)
    _mend_git_attributes(upgrade)
    if upgrade.lock and upgrade.lock != read_lock():
        upgrade.write(layout.LOCK, lock_bytes(upgrade.lock))
    upgrade.write(layout.PIPELINE, text.encode())
    upgrade.users_stanzas = set(stages_in(text)) - set(stages)


def _renew_requirements(upgrade: Upgrade) -> None:
    try:
        current = starter.REQUIREMENTS.read_text("utf-8-sig") if starter.REQUIREMENTS.is_file() else ""
    except UnicodeError:
        raise CorpusmillError(
            "requirements.txt is not UTF-8. Save it as UTF-8, and run this again."
        ) from None
    renewed = starter.requirements(current)
    if lost := [line for line in current.splitlines() if line not in renewed.splitlines() and line[0] != "#"]:
        upgrade.notes.append(f"requirements.txt: newer lines take the place of {', '.join(lost)}.")
    upgrade.write(starter.REQUIREMENTS, renewed.encode())


def _mend_git_attributes(upgrade: Upgrade) -> None:
    """Replace the rule of earlier releases where it stands, so that the user's later lines still win."""
    lines = _ATTRIBUTES.read_bytes().splitlines(keepends=True) if _ATTRIBUTES.is_file() else []
    rules = [line.strip() for line in lines]
    if _OLD_ATTRIBUTE_RULE not in rules or b"* -text" in rules:
        return
    replacements = dict.fromkeys(_OLD_ATTRIBUTE_COMMENTS, b"")
    replacements[_OLD_ATTRIBUTE_RULE] = starter.GIT_ATTRIBUTES.encode()
    upgrade.write(_ATTRIBUTES, b"".join(replacements.get(line.strip(), line) for line in lines))
    upgrade.notes.append(
        ".gitattributes: `* -text` takes the place of `* text=auto eol=lf`, which let git alter line ends "
        "in your inputs. Your own lines stay. Where the original inputs are, run `git add --renormalize .` "
        "to commit them as they are."
    )


def refuse_edits(edited: list[str]) -> None:
    if edited:
        listing = "".join(f"\n  {name}" for name in sorted(edited))
        raise CorpusmillError(
            f"You have changed these, which the upgrade would replace or remove:{listing}\n"
            "Nothing was changed. Keep your version elsewhere, restore or delete each, and run this again."
        )


def _was_run_as_written(dep: dict[str, Any]) -> bool:
    """Whether the script on disk built the data. The user may have built with an edit, and undone it."""
    path = Path(dep["path"])
    return path.is_file() and _md5(path.read_bytes()) == dep.get("md5")


def _md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


def _paths(run: dict[str, Any], role: str) -> list[Path]:
    return [Path(each["path"]) for each in run.get(role, [])]


def _overlap(some: set[Path], others: set[Path]) -> bool:
    return any(a.is_relative_to(b) or b.is_relative_to(a) for a in some for b in others)
