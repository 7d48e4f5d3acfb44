"""Carry dvc.lock over to a project's upgraded stanzas and scripts, and foresee which stages will rerun.

An entry is only ever put into the new pipeline's terms. It keeps the hashes and settings that it ran with,
so a stage that was out of date before the upgrade is out of date after it.
"""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from corpusmill.core import layout
from corpusmill.project import revisions
from corpusmill.project.editing import load
from corpusmill.project.lock import Entries, md5_of, setting_at
from corpusmill.project.spelling import SpelledStage, spelled_out

# Earlier releases kept more copies of each manifest here, for stages that could not list their sources.
_RETIRED_CARDS = [
    layout.CARDS.with_name(name) for name in ("inputs", "references", "communication", "quality", "sft")
]


def retire_cards(lock: Entries) -> set[Path]:
    """Take out the cards that no stage writes any more, with their own stages, and return those files.

    A stage that read them now depends on the snapshots, which its entry lacks, and so it runs again.
    """
    cards = set(filter(_is_retired, _written(lock, lock)))
    for name, entry in list(lock.items()):
        outs = _records(entry, "outs")
        if outs and outs.keys() <= cards:
            del lock[name]
        for role in {"deps", "outs"} & entry.keys():
            entry[role] = [each for each in entry[role] if not _is_retired(Path(each["path"]))]
    return cards


def enter_script(lock: Entries, stages: Collection[str], path: Path, content: bytes) -> None:
    """Record a renewed script as the one that these stages ran, where they ran the one that is on disk.

    The user may have built with an edit and undone it since. That data must be built again.
    """
    on_disk = md5_of(path.read_bytes())
    for name in lock.keys() & stages:
        dep = _records(lock[name], "deps").get(path)
        if dep and dep.get("md5") == on_disk:
            dep.update(md5=md5_of(content), size=len(content))


def foresee_reruns(
    lock: Entries, ours: Collection[str], users: Collection[str], changes: Mapping[Path, bytes]
) -> tuple[list[str], list[str]]:
    """Return the stages that will run, and those that will if what they read then differs.

    `users` are the user's own stages. `changes` has each file's new bytes, and none for a removed one.
    """
    settings = changes.get(layout.PARAMS) or layout.PARAMS.read_bytes()
    present = [name for name in (*ours, *users) if name != "check"]
    written = _written(lock, present)

    def is_stale(name: str) -> bool:
        stage = spelled_out(settings, name) if name in ours else None
        if name not in lock or (stage and not _has_run_as(lock[name], stage, settings)):
            return True
        for path, dep in _records(lock[name], "deps").items():
            if path in changes:
                has_changed = md5_of(changes[path]) != dep.get("md5")
            elif path.parent == layout.STAGES and path.is_file():
                has_changed = md5_of(path.read_bytes()) != dep.get("md5")
            elif path in written:
                has_changed = written[path].get("md5") != dep.get("md5")
            else:
                has_changed = _overlap([path], changes)
            if has_changed:
                return True
        return False

    certain = list(filter(is_stale, present))
    reached, pending = set(certain), list(certain)
    while pending:
        made = _records(lock.get(pending.pop(), {}), "outs")
        readers = {name for name in present if _overlap(_records(lock.get(name, {}), "deps"), made)}
        pending += readers - reached
        reached |= readers
    return certain, [name for name in present if name in reached and name not in certain]


def _has_run_as(entry: Any, stage: SpelledStage, settings: bytes) -> bool:
    """Return whether an entry has a stage's command, all of its deps, and its settings and revision."""
    ran, now = entry.get("params", {}), {layout.PARAMS: load(settings.decode())}
    now[revisions.RECORD] = revisions.installed()
    return (
        entry["cmd"] == stage.command
        and _records(entry, "deps").keys() >= set(stage.deps)
        and all(
            ran.get(file.name, {}).get(key, ...) == setting_at(now[file], key) for file, key in stage.keys
        )
    )


def _is_retired(path: Path) -> bool:
    return any(map(path.is_relative_to, _RETIRED_CARDS))


def _records(entry: Any, role: str) -> dict[Path, Any]:
    return {Path(each["path"]): each for each in entry.get(role, [])}


def _written(lock: Entries, stages: Iterable[str]) -> dict[Path, Any]:
    return {path: out for name in stages for path, out in _records(lock.get(name, {}), "outs").items()}


def _overlap(some: Collection[Path], others: Collection[Path]) -> bool:
    return any(one.is_relative_to(other) or other.is_relative_to(one) for one in some for other in others)
