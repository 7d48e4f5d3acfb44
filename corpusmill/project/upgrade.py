"""Move a project to the installed corpusmill, and say what that will rerun."""

import argparse
import hashlib
import json
import shutil
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError, printable
from corpusmill.core.files import read_json, write_bytes
from corpusmill.hub import cache as commits
from corpusmill.project import init as starter
from corpusmill.project import revisions
from corpusmill.project.dvc_yaml import (
    HEADING,
    body_of,
    edit_block,
    read_pipeline,
    script_of,
    stages_in,
    synced,
    without_users_keys,
)
from corpusmill.project.editing import REMOVED, inline, with_changes
from corpusmill.project.lock import lock_bytes, read_locked_stages
from corpusmill.project.stanzas import pipeline, stage_names
from corpusmill.project.sync import fingerprint, is_copy_of_library, is_edited, our_scripts, script_path
from corpusmill.readers.local import include_filter
from corpusmill.settings.params import Params, load_params, parse_params

# MERGED Move a project to the installed corpusmill. `plan_upgrade` only looks, and `Upgrade.apply` writes.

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
    upgrade = Upgrade(params, lock=read_locked_stages())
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
    if upgrade.lock and upgrade.lock != read_locked_stages():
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
    renewed = starter.requirements(upgrade.params, current)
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


# MERGED Upgrade a project of the first release, whose `init` copied the whole repository.
#
# first_release.json has a fingerprint of each file and each stanza that it wrote.

_STAYING = (".dvc/.gitignore", ".dvcignore", ".gitattributes", ".gitignore", "dvc.yaml", "requirements.txt")
_README = Path("README.md")
_DOWNLOADS = ("fetch", "pretrained")
_HEADING = """\
# The pipeline, top to bottom. docs/design.md explains the choices that look odd:
# every stage depends on data/checked, and a stage that mixes sources depends on a folder of cards.
"""


def stanza_fingerprint(stanza: dict[str, Any]) -> str:
    return fingerprint(json.dumps(without_users_keys(stanza), sort_keys=True).encode())


def plan_first_upgrade() -> Upgrade:
    released, text, before = read_json(Path(__file__).with_suffix(".json")), read_pipeline(), load_params()
    files = {Path(name): digest for name, digest in released["files"].items() if name not in _STAYING}
    upgrade = Upgrade(before)
    if is_edited(_README, files[_README]):
        del files[_README]
        upgrade.notes.append("README.md has your edits, so it stays as it is.")
    scripts = our_scripts(pipeline(before)["stages"])
    new = {script_path(name): content for name, content in scripts.items()}
    new |= {Path(name): content.encode() for name, content in starter.FILES.items() if Path(name) in files}
    edited = [
        path.as_posix()
        for path in {*files, *new, *Path("corpusmill").rglob("*.py")}
        if is_edited(path, files.get(path)) and not (path in new and path.read_bytes() == new[path])
    ]
    stanzas = {name: stanza for name, stanza in stages_in(text).items() if name in released["stanzas"]}
    edited += [
        f"dvc.yaml: the stage {name}"
        for name, stanza in stanzas.items()
        if stanza_fingerprint(stanza) != released["stanzas"][name]
    ]
    refuse_edits(edited)
    upgrade.removed = [path for path in files if path not in new and path.is_file()]
    for path, content in new.items():
        upgrade.write(path, content)

    removed = set(files) - set(new)
    upgrade.params = _mend_settings(upgrade, removed)
    text = _mend_users_stages(upgrade, text.replace(_HEADING, HEADING), set(stanzas), removed)
    blocks = pipeline(upgrade.params)
    upgrade.lock = dict(_carried_over(upgrade, set(stanzas), removed))
    _record_commits(upgrade)
    renew(upgrade, synced(text, blocks, lambda name, _: name in stanzas), blocks["stages"], scripts, {})
    return upgrade


def _is_gone(path: Path, removed: set[Path], include: list[str] | None = None) -> bool:
    """Whether the path was ours, and nothing in it will be left to read."""
    if not any(each.is_relative_to(path) for each in removed) or path == layout.STAGES:
        return False
    is_included = include_filter(include)
    left = (each.relative_to(path) for each in path.rglob("*") if each.is_file() and each not in removed)
    return not any(
        is_included(each.as_posix()) and "__pycache__" not in each.parts and each.name[0] != "."
        for each in left
    )


def _mend_settings(upgrade: Upgrade, removed: set[Path]) -> Params:
    content = layout.PARAMS.read_bytes()
    changes = starter.without_sources(
        content, lambda source: _is_gone(Path(source.path), removed, source.include)
    )
    for key, value in changes.items():
        change = "is removed" if value is REMOVED else f"becomes {inline(value)}"
        upgrade.notes.append(f"params.yaml: {key} {change}, as the files that it read are removed.")
        upgrade.stale.add(f"ingest@{key.rpartition('.')[2]}" if key.startswith("sources.") else "quality")
    content = with_changes(content, changes) if changes else content
    upgrade.write(layout.PARAMS, content)
    return parse_params(content)


def _mend_users_stages(upgrade: Upgrade, text: str, ours: set[str], removed: set[Path]) -> str:
    """Those modelled on ours list the package's folders as deps."""
    mended = {}
    for name, stanza in stages_in(text).items():
        body = body_of(stanza)
        gone = [dep for dep in body.get("deps", []) if isinstance(dep, str) and _is_gone(Path(dep), removed)]
        if gone and name not in ours:
            body["deps"] = [dep for dep in body["deps"] if dep not in gone]
            mended[name] = stanza | {"do": body} if "do" in stanza else body
            upgrade.notes.append(f"dvc.yaml: your stage {name} stops depending on {', '.join(gone)}.")
    return edit_block(text, "stages", mended, lambda name, _: name in mended)


def _carried_over(upgrade: Upgrade, ours: set[str], removed: set[Path]) -> Iterator[tuple[str, Any]]:
    """The runs of dvc.lock as if the new stanzas had made them, at revision 1."""
    for name, run in read_locked_stages().items():
        stanza, _, entry = name.partition("@")
        script = script_of(run) if stanza in ours else None
        if script == "card":  # now `stamp`, which takes no time to run again
            continue
        run["deps"] = [dep for dep in run.get("deps", []) if not _is_gone(Path(dep["path"]), removed)]
        if script in revisions.installed():
            run["cmd"] = run["cmd"].replace(" # ", " ")
            run["deps"] = [dep for dep in run["deps"] if Path(dep["path"]) != starter.REQUIREMENTS]
            revision = revisions.installed()[script] if script in _DOWNLOADS else 1
            run.setdefault("params", {})[revisions.RECORD.name] = {script: revision}
        if script == "fetch" and entry in upgrade.params.sources.hub:
            upgrade.notes.append(f"{entry} stays as it was downloaded. `dvc repro -fs {name}` reads it anew.")
        yield name, run


def _record_commits(upgrade: Upgrade) -> None:
    params, found = upgrade.params, {}
    for name, source in params.sources.hub.items():
        built = _metrics("fetch", name)
        if (built.get("dataset"), built.get("revision")) == (source.dataset, source.revision):
            found[commits.key_of(source.dataset, source.revision, "dataset")] = built["commit"]
    for name, tokenizer in params.pretrained.items():
        asked = upgrade.lock.get(f"pretrained@{name}", {}).get("params", {}).get(layout.PARAMS.name, {})
        built = _metrics("pretrained", name)
        if (
            built.get("repo") == tokenizer.repo
            and asked.get(f"pretrained.{name}", {}).get("revision", "main") == tokenizer.revision
        ):
            found[commits.key_of(tokenizer.repo, tokenizer.revision, "model")] = built["commit"]
    if moving := {key: commit for key, commit in found.items() if not key.endswith(commit)}:
        upgrade.write(commits.FILE, (json.dumps(moving, indent=2, sort_keys=True) + "\n").encode())


def _metrics(stage: str, name: str) -> dict[str, Any]:
    path = layout.metrics_path(stage, name)
    return dict(read_json(path)) if path.is_file() else {}


# MERGED `corpusmill upgrade`: move a project to the installed corpusmill, and say what that will rerun.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="say what would change, and change nothing")


def run(arguments: argparse.Namespace) -> None:
    if revisions.holds_library():
        raise CorpusmillError(
            "This is corpusmill's own repository, which has nothing to upgrade to. Run `make`."
        )
    upgrade = plan_first_upgrade() if is_copy_of_library(read_pipeline()) else plan_upgrade()
    if not upgrade.written and not upgrade.removed:
        print("This project is up to date.")
        return
    certain, possible = upgrade.reruns()
    lines = [f"It writes {_places(upgrade.written)}.", *upgrade.notes]
    if upgrade.removed:
        lines.insert(
            0, f"It removes {len(upgrade.removed)} unchanged files of ours: {_places(upgrade.removed)}."
        )
    lines.append(
        f"These stages will rerun: {', '.join(certain)}."
        if certain
        else "No stage that builds data will rerun."
    )
    if possible:
        lines.append(f"These will rerun if what they read then differs: {', '.join(possible)}.")
    for line in lines:
        print(textwrap.fill(printable(line), 100, subsequent_indent="  ", break_on_hyphens=False), flush=True)
    if arguments.dry_run:
        print("Nothing was changed.")
    else:
        upgrade.apply()
        print("Upgraded. Run `dvc repro`, and commit the result.")


def _places(paths: Iterable[Path]) -> str:
    return ", ".join(sorted({path.parts[0] + "/" * (len(path.parts) > 1) for path in paths}))
