"""Upgrade a project of the first release, whose `init` copied the whole repository.

first_release.json has a fingerprint of each file and each stanza that it wrote.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from corpusmill.core.files import read_json
from corpusmill.project import commits, layout, revisions, starter
from corpusmill.project.built import read_lock
from corpusmill.project.editing import REMOVED, inline, with_changes
from corpusmill.project.pipeline import (
    HEADING,
    body_of,
    edit_block,
    read_pipeline,
    script_of,
    stages_in,
    synced,
    without_users_keys,
)
from corpusmill.project.scripts import fingerprint, is_edited, our_scripts, script_path
from corpusmill.project.settings.params import Params, load_params, parse_params
from corpusmill.project.stanzas import pipeline
from corpusmill.project.upgrade import Upgrade, refuse_edits, renew
from corpusmill.sources.folders import include_filter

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
    for name, run in read_lock().items():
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
