"""Move a project to the installed corpusmill, and say what that will rerun.

The whole upgrade is planned before anything is written, so `--dry-run` tells exactly what it does.
The first release's `init` copied the whole repository into a project. first_release.json has a fingerprint of
each file and each stanza that it wrote, which tells them from the user's edits.
"""

import argparse
import json
import shutil
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from corpusmill.core import layout
from corpusmill.core.errors import REQUIREMENTS, CorpusmillError
from corpusmill.core.files import read_json, write_bytes
from corpusmill.core.terminal import print_wrapped
from corpusmill.hub import cache
from corpusmill.matching.choices import choices_bytes
from corpusmill.project import carry_over, init, revisions
from corpusmill.project.dvc_yaml import (
    HEADING,
    body_of,
    edit_block,
    frozen_stages,
    is_our_stage,
    read_pipeline,
    stages_in,
    synced,
    without_users_keys,
)
from corpusmill.project.editing import REMOVED, inline, save, with_changes
from corpusmill.project.lock import Entries, lock_bytes, read_lock, read_locked_stages
from corpusmill.project.recipes import without_sources
from corpusmill.project.stanzas import output_paths, pipeline
from corpusmill.project.sync import (
    fingerprint,
    is_copy_of_library,
    is_edited,
    our_scripts,
    refuse_dates,
    script_path,
)
from corpusmill.project.unsafe import unsafe_values
from corpusmill.readers.splits import include_filter
from corpusmill.settings.params import Params, load_params, parse_params
from corpusmill.settings.scored import held_out_requests, set_aside_requests, sets_text_aside

# Python can't import from this folder, and the suffix keeps DVC and the sources' patterns off its files.
_SET_ASIDE, _SET_ASIDE_SUFFIX = Path("before-upgrade"), ".edited"
_PACKAGE = Path("corpusmill")
# The fingerprints of the files beside the scripts, as release 0.2.0 wrote them.
_SECOND_RELEASE = {Path("Makefile"): "6d7383f99d20", Path("README.md"): "39e1dc29a970"}
_FIRST_RELEASE = Path(__file__).with_name("first_release.json")
# Files of the first release that every project has, and that are edited in place if at all.
_STAYING = (".dvc/.gitignore", ".dvcignore", ".gitattributes", ".gitignore", "dvc.yaml", "requirements.txt")
_DOWNLOADS = ("fetch", "pretrained")
_FIRST_HEADING = """\
# The pipeline, top to bottom. docs/design.md explains the choices that look odd:
# every stage depends on data/checked, and a stage that mixes sources depends on a folder of cards.
"""
_ATTRIBUTES = Path(".gitattributes")
_OLD_ATTRIBUTE_RULE = b"* text=auto eol=lf"
_OLD_ATTRIBUTE_COMMENTS = (
    b"# DVC hashes the scripts, so they must not vary by system.",
    b"# DVC hashes the code and the docs, so their bytes must be the same on every system.",
)


@dataclass
class _Plan:
    """All that an upgrade will do."""

    params: Params  # as they will be, like the pipeline and the lock
    pipeline: str
    lock: Entries
    written: dict[Path, bytes] = field(default_factory=dict)
    removed: set[Path] = field(default_factory=set)  # whether or not they are on disk
    set_aside: dict[Path, Path] = field(default_factory=dict)  # where each edited file is copied to
    notes: list[str] = field(default_factory=list)
    reruns: tuple[list[str], list[str]] = ([], [])

    def write(self, path: Path, content: bytes) -> None:
        if not path.is_file() or path.read_bytes() != content:
            self.written[path] = content

    def keep_copy(self, path: Path) -> None:
        """Set a file aside, under a name that no earlier upgrade has used for another version."""
        for number in count(1):
            suffix = _SET_ASIDE_SUFFIX if number == 1 else f"{_SET_ASIDE_SUFFIX}-{number}"
            copy = _SET_ASIDE / f"{path}{suffix}"
            if not is_edited(copy, fingerprint(path.read_bytes())):
                self.set_aside[path] = copy
                return


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="say what would change, and change nothing")
    parser.add_argument(
        "--choose-anew",
        action="store_true",
        help="don't keep the test split, held-out text and validation parts that an earlier release built",
    )


def run(arguments: argparse.Namespace) -> None:
    """Plan the upgrade, describe it, and carry it out."""
    if revisions.holds_library():
        raise CorpusmillError(
            "This is corpusmill's own repository, which has nothing to upgrade to. Run `make`."
        )
    plan = _plan_upgrade(arguments.choose_anew)
    is_up_to_date = not plan.written and not plan.removed
    lines = ["This project is up to date."] if is_up_to_date else _describe(plan)
    for line in [*lines, *unsafe_values(plan.params)]:
        print_wrapped(line)
    if is_up_to_date:
        return
    if arguments.dry_run:
        print("Nothing was changed.")
    else:
        _apply(plan)
        print("Upgraded. Run `corpusmill build`, and commit the result.")


def _plan_upgrade(choose_anew: bool) -> _Plan:
    plan = _Plan(load_params(), read_pipeline(), read_locked_stages())
    refuse_dates()
    recorded, scripts = revisions.read_record()
    if any(number > revisions.installed().get(stage, 0) for stage, number in recorded.items()):
        raise CorpusmillError(
            "This project is from a newer corpusmill than the installed one. "
            "Run `pip install -r requirements.txt`."
        )
    plan.removed = carry_over.retire_cards(plan.lock)
    if is_copy_of_library(plan.pipeline):
        ours, released = _leave_first_release(plan)
    else:
        ours = {name for name, stanza in stages_in(plan.pipeline).items() if is_our_stage(name, stanza)}
        released = {script_path(name): digest for name, digest in scripts.items()}
        if revisions.has_old_scripts():
            _retire_files(plan, released | _SECOND_RELEASE)

    blocks = pipeline(plan.params)
    stages = list(output_paths(plan.params))
    _renew_scripts(plan, blocks["stages"], stages, released)
    _keep_hub_snapshots(plan, recorded)
    _record_scored_text(plan, choose_anew)
    _renew_requirements(plan)
    _mend_git_attributes(plan)
    _mend_users_stages(plan, ours)
    plan.write(layout.PIPELINE, synced(plan.pipeline, blocks, lambda name, _: name in ours).encode())
    if plan.lock != read_locked_stages():
        plan.write(layout.LOCK, lock_bytes(plan.lock))

    stanzas = stages_in(plan.pipeline)
    users = [name for name in plan.lock if name.partition("@")[0] in stanzas.keys() - ours]
    frozen = frozen_stages(plan.pipeline)
    thawed = [name for name in stages if name.partition("@")[0] not in frozen]
    changes = dict.fromkeys(plan.removed, b"") | plan.written
    plan.reruns = carry_over.foresee_reruns(plan.lock, thawed, users, changes)
    return plan


def _describe(plan: _Plan) -> list[str]:
    lines = []
    if removed := [path for path in plan.removed if path.is_file()]:
        lines.append(f"It removes {len(removed)} files of ours: {_places(removed)}.")
    lines += [f"It writes {_places(plan.written)}.", *plan.notes]
    for path, copy in sorted(plan.set_aside.items()):
        lines.append(f"{path.as_posix()} has your edits. Your version is set aside as {copy.as_posix()}.")
    certain, possible = plan.reruns
    if certain:
        lines.append(f"These stages will rerun: {', '.join(certain)}.")
    else:
        lines.append("No stage that builds data will rerun.")
    if possible:
        lines.append(f"These will rerun if what they read then differs: {', '.join(possible)}.")
    return lines


def _places(paths: Iterable[Path]) -> str:
    """Name files by their top folder. In data/, name the very folder, so that nobody fears for the rest."""
    places = set()
    for path in paths:
        folder = path.parent if path.is_relative_to(layout.DATA) else Path(path.parts[0])
        places.add(f"{folder.as_posix()}/" if len(path.parts) > 1 else path.name)
    return ", ".join(sorted(places))


def _apply(plan: _Plan) -> None:
    """Write the files in an order that lets a second try finish an upgrade that was cut short.

    The lock comes before the scripts, as it is carried over by the old ones. The two files that tell the
    project's release come last.
    """

    def write(paths: Iterable[Path]) -> None:
        for path in paths:
            if path in plan.written:
                save(path, plan.written[path])

    for path, copy in plan.set_aside.items():
        write_bytes(copy, path.read_bytes())
        shutil.copymode(path, copy)
    last = (layout.PIPELINE, revisions.RECORD)
    write([layout.LOCK, *sorted(plan.written.keys() - {layout.LOCK, *last})])
    for path in plan.removed:
        path.unlink(missing_ok=True)
    for folder in sorted({folder for path in plan.removed for folder in path.parents[:-1]}, reverse=True):
        shutil.rmtree(folder / "__pycache__", ignore_errors=True)
        if folder.is_dir() and not folder.is_symlink() and not any(folder.iterdir()):
            folder.rmdir()
    write(last)


def _retire_files(plan: _Plan, released: Mapping[Path, str | None]) -> None:
    """Renew or remove the files of an earlier release, apart from the scripts that the project still runs.

    Edited code can't run on this release, so it is set aside. Any other edited file stays where it is.
    """
    needed = set(map(script_path, our_scripts(pipeline(plan.params)["stages"])))
    for path in sorted(released.keys() - needed):
        renewed = init.FILES.get(path.as_posix())
        if is_edited(path, released[path]):
            if path.parts[0] not in (_PACKAGE.name, layout.STAGES.name):
                plan.notes.append(f"{path.as_posix()} has your edits, so it stays as it is.")
                continue
            plan.keep_copy(path)
        if renewed is None:
            plan.removed.add(path)
        elif path.is_file():
            plan.write(path, renewed.encode())


def _renew_scripts(
    plan: _Plan, stanzas: Mapping[str, Any], stages: Collection[str], released: Mapping[Path, str | None]
) -> None:
    """Replace each script that has changed in corpusmill, and record the scripts and the revisions.

    The lock is told of the new script only if the old one was ours. So what an edited one built is rebuilt.
    """
    recorded = {
        path.stem: digest
        for path, digest in released.items()
        if digest and path.parent == layout.STAGES and path not in plan.removed
    }
    for name, content in our_scripts(stanzas).items():
        path, earlier = script_path(name), recorded.get(name)
        recorded[name] = fingerprint(content)
        if path.is_file():
            if earlier == recorded[name]:
                continue
            if is_edited(path, earlier) and is_edited(path, recorded[name]):
                plan.keep_copy(path)
            else:
                carry_over.enter_script(plan.lock, stages, path, content)
        plan.write(path, content)
    plan.write(revisions.RECORD, revisions.record_bytes(stanzas, recorded))


def _keep_hub_snapshots(plan: _Plan, recorded: Mapping[str, int]) -> None:
    """Enter the installed revision for each download, since an upgraded project must build offline."""
    for source in plan.params.sources.hub:
        ran = plan.lock.get(f"fetch@{source}", {}).get("params", {}).get(revisions.RECORD.name, {})
        is_ours = script_path("fetch") not in plan.set_aside
        if is_ours and ran and ran.get("fetch") == recorded.get("fetch") != revisions.installed()["fetch"]:
            ran["fetch"] = revisions.installed()["fetch"]
            _note_download(plan, source)


def _note_download(plan: _Plan, source: str) -> None:
    plan.notes.append(
        f"{source} stays as it was downloaded, though this release may read it otherwise and drops rows with "
        f"secrets. `dvc repro -fs fetch@{source}` reads it anew."
    )


def _record_scored_text(plan: _Plan, choose_anew: bool) -> None:
    """Write each record that the project has never had, before a build replaces what it is read from."""
    from corpusmill.project.built_choices import built_choices  # It imports the readers of all artifacts.

    params, lock = plan.params, read_lock()
    for record, requests, has_stage in (
        (layout.HELD_OUT_RECORD, held_out_requests(params), bool(params.held_out)),
        (layout.SET_ASIDE_RECORD, set_aside_requests(params), sets_text_aside(params)),
    ):
        if has_stage and not record.exists():
            is_open = choose_anew or any(record in run.deps for run in lock.values())
            choices = {} if is_open else built_choices(requests, params, lock)
            plan.write(record, choices_bytes(choices))
            if choices:
                plan.notes.append(f"{record.name} keeps the documents of {', '.join(choices)}. Commit it.")


def _renew_requirements(plan: _Plan) -> None:
    try:
        current = REQUIREMENTS.read_text("utf-8-sig") if REQUIREMENTS.is_file() else ""
    except UnicodeError:
        raise CorpusmillError(
            "requirements.txt is not UTF-8. Save it as UTF-8, and run this again."
        ) from None
    renewed = init.requirements(plan.params, current)
    if lost := [line for line in current.splitlines() if line not in renewed.splitlines() and line[0] != "#"]:
        plan.notes.append(f"requirements.txt: newer lines take the place of {', '.join(lost)}.")
    plan.write(REQUIREMENTS, renewed.encode())


def _mend_git_attributes(plan: _Plan) -> None:
    """Replace the rule of earlier releases where it stands, so that the user's later lines still win."""
    lines = _ATTRIBUTES.read_bytes().splitlines(keepends=True) if _ATTRIBUTES.is_file() else []
    rules = [line.strip() for line in lines]
    if _OLD_ATTRIBUTE_RULE not in rules or b"* -text" in rules:
        return
    replacements = dict.fromkeys(_OLD_ATTRIBUTE_COMMENTS, b"")
    replacements[_OLD_ATTRIBUTE_RULE] = init.GIT_ATTRIBUTES.encode()
    plan.write(_ATTRIBUTES, b"".join(replacements.get(line.strip(), line) for line in lines))
    plan.notes.append(
        ".gitattributes: `* -text` takes the place of `* text=auto eol=lf`, which let git alter line ends "
        "in your inputs. Your own lines stay. Where the original inputs are, run `git add --renormalize .` "
        "to commit them as they are."
    )


def _mend_users_stages(plan: _Plan, ours: Collection[str]) -> None:
    """Take what the upgrade removes out of the deps of the user's stages, which may be modelled on ours."""
    mended = {}
    for name, stanza in stages_in(plan.pipeline).items():
        body = body_of(stanza)
        gone = [dep for dep in body.get("deps", []) if isinstance(dep, str) and _is_gone(Path(dep), plan)]
        if gone and name not in ours:
            body["deps"] = [dep for dep in body["deps"] if dep not in gone]
            mended[name] = stanza | {"do": body} if "do" in stanza else body
            plan.notes.append(f"dvc.yaml: your stage {name} stops depending on {', '.join(gone)}.")
    plan.pipeline = edit_block(plan.pipeline, "stages", mended, lambda name, _: name in mended)


def _is_gone(path: Path, plan: _Plan, include: list[str] | None = None) -> bool:
    """Return whether the path was ours, and nothing in it will be left to read."""
    if not any(each.is_relative_to(path) for each in plan.removed) or path == layout.STAGES:
        return False
    is_included = include_filter(include)
    left = (each.relative_to(path) for each in path.rglob("*") if each.is_file() and each not in plan.removed)
    return not any(
        is_included(each.as_posix()) and "__pycache__" not in each.parts and each.name[0] != "."
        for each in left
    )


def _leave_first_release(plan: _Plan) -> tuple[set[str], dict[Path, str | None]]:
    """Plan the removal of a project's copy of corpusmill. Return our stanzas, and our files' fingerprints."""
    release = read_json(_FIRST_RELEASE)
    # A module that the user added to the package has no fingerprint, and so counts as edited.
    files: dict[Path, str | None] = dict.fromkeys(_PACKAGE.rglob("*.py"))
    files |= {Path(name): digest for name, digest in release["files"].items() if name not in _STAYING}
    _retire_files(plan, files)
    _mend_settings(plan)

    plan.pipeline = plan.pipeline.replace(_FIRST_HEADING, HEADING)
    stanzas = {name: each for name, each in stages_in(plan.pipeline).items() if name in release["stanzas"]}
    edited = [name for name, each in stanzas.items() if _stanza_fingerprint(each) != release["stanzas"][name]]
    if edited:
        plan.keep_copy(layout.PIPELINE)
        plan.notes.append(f"dvc.yaml: our stanzas take the place of your edited {', '.join(edited)}.")
    for name, entry in plan.lock.items():
        script, _, source = name.partition("@")
        deps = {Path(dep["path"]): dep for dep in entry.get("deps", [])}
        gone = {path for path in deps if path.parts[:1] != layout.DATA.parts and _is_gone(path, plan)}
        # No entry of that release names a revision, so its stage runs again. Only the downloads get one.
        if script in _DOWNLOADS and script not in edited:
            gone.add(REQUIREMENTS)
            entry.setdefault("params", {})[revisions.RECORD.name] = {script: revisions.installed()[script]}
            if script == "fetch" and source in plan.params.sources.hub:
                _note_download(plan, source)
        entry["deps"] = [dep for path, dep in deps.items() if path not in gone]
    _record_commits(plan)
    return set(stanzas), files


def _stanza_fingerprint(stanza: dict[str, Any]) -> str:
    return fingerprint(json.dumps(without_users_keys(stanza), sort_keys=True).encode())


def _mend_settings(plan: _Plan) -> None:
    """Remove or redirect the sources that read the removed folders."""
    content = layout.PARAMS.read_bytes()
    changes = without_sources(
        content, lambda source: all(_is_gone(path, plan, source.include) for path, _ in source.each_path())
    )
    for key, value in changes.items():
        change = "is removed" if value is REMOVED else f"becomes {inline(value)}"
        plan.notes.append(f"params.yaml: {key} {change}, as the files that it read are removed.")
    if changes:
        plan.write(layout.PARAMS, with_changes(content, changes))
        plan.params = parse_params(plan.written[layout.PARAMS])


def _record_commits(plan: _Plan) -> None:
    """Keep each download on the commit that its metrics name."""
    params, found = plan.params, {}
    for name, source in params.sources.hub.items():
        built = _metrics("fetch", name)
        if (built.get("dataset"), built.get("revision")) == (source.dataset, source.revision):
            found[cache.key_of(source.dataset, source.revision, "dataset")] = built["commit"]
    for name, tokenizer in params.pretrained.items():
        asked = plan.lock.get(f"pretrained@{name}", {}).get("params", {}).get(layout.PARAMS.name, {})
        built = _metrics("pretrained", name)
        if (
            built.get("repo") == tokenizer.repo
            and asked.get(f"pretrained.{name}", {}).get("revision", "main") == tokenizer.revision
        ):
            found[cache.key_of(tokenizer.repo, tokenizer.revision, "model")] = built["commit"]
    if moving := {key: commit for key, commit in found.items() if not key.endswith(commit)}:
        plan.write(cache.FILE, (json.dumps(moving, indent=2, sort_keys=True) + "\n").encode())


def _metrics(stage: str, name: str) -> dict[str, Any]:
    path = layout.metrics_path(stage, name)
    return dict(read_json(path)) if path.is_file() else {}
