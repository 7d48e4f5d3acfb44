"""Carry dvc.lock over to a project's upgraded stanzas and scripts, and foresee which stages will rerun.

An entry is only ever put into the new pipeline's terms. It keeps the hashes and settings that it ran with,
so a stage that was out of date before the upgrade is out of date after it.
"""

import json
import tempfile
from collections.abc import Collection, Iterable, Mapping
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from corpusmill.core import layout
from corpusmill.project import revisions
from corpusmill.project.lock import Entries, md5_of

# Earlier releases kept more copies of each manifest here, for stages that could not list their sources.
_INPUT_CARDS, _REFERENCE_CARDS = layout.CARDS.with_name("inputs"), layout.CARDS.with_name("references")
_RETIRED_CARDS = (
    _INPUT_CARDS,
    _REFERENCE_CARDS,
    *map(layout.CARDS.with_name, ("communication", "quality", "sft")),
)


@dataclass(frozen=True)
class ResolvedStage:
    """One stage of ours as DVC sees it, with `foreach` and `${...}` spelled out."""

    command: str
    deps: list[Path]
    params: dict[str, dict[str, Any]]  # the value of each key that it follows, by file


def resolve_stages(stanzas: Mapping[str, Any], settings: bytes) -> dict[str, ResolvedStage]:
    """Let DVC spell out our stanzas for these settings, in a folder of their own."""
    from dvc.repo import Repo

    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        layout.PARAMS.write_bytes(settings)
        YAML(typ="safe").dump(revisions.installed(), revisions.RECORD)
        layout.PIPELINE.write_text(json.dumps({"stages": stanzas}))
        with Repo(".", uninitialized=True) as repo:
            return {
                stage.addressing: ResolvedStage(
                    stage.cmd,
                    [Path(dep.def_path) for dep in stage.deps if dep not in stage.params],
                    {dep.def_path: dep.read_params() for dep in stage.params},
                )
                for stage in repo.index.stages
            }


def retired_cards(lock: Entries) -> set[Path]:
    """Return the cards that this lock's stages wrote and that no stage writes in this release."""
    return {path for entry in lock.values() for path in _records(entry, "outs") if _is_retired(path)}


def replace_cards(lock: Entries, stages: Mapping[str, ResolvedStage]) -> None:
    """Make each stage depend on the snapshots that its cards stood for, and drop the cards' own stages."""
    written = _written(lock, stages)
    snapshots = {layout.snapshot_path(path.stem) for path in written if path.parent == layout.CARDS}
    for name in lock.keys() & stages.keys():
        deps = _records(lock[name], "deps")
        cards = [path for path in deps if _is_retired(path)]
        if cards and all(_was_current(card, name, lock, stages) for card in cards):
            lacking = (snapshots & set(stages[name].deps)) - deps.keys()
            lock[name]["deps"] += [dict(written[path]) for path in lacking]
            lock[name]["deps"].sort(key=lambda dep: dep["path"])
    for name, entry in list(lock.items()):
        outs = _records(entry, "outs")
        if outs and all(map(_is_retired, outs)):
            del lock[name]
            continue
        for role in {"deps", "outs"} & entry.keys():
            entry[role] = [each for each in entry[role] if not _is_retired(Path(each["path"]))]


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
    lock: Entries, stages: Mapping[str, ResolvedStage], users: Collection[str], changes: Mapping[Path, bytes]
) -> tuple[list[str], list[str]]:
    """Return the stages that will run, and those that will if what they read then differs.

    `users` are the user's own stages. `changes` has each file's new bytes, and none for a removed one.
    """
    present = [name for name in (*stages, *users) if name != "check"]
    written = _written(lock, present)

    def is_stale(name: str) -> bool:
        if name not in lock or (name in stages and not _has_run_as(lock[name], stages[name])):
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


def _has_run_as(entry: Any, stage: ResolvedStage) -> bool:
    """Return whether an entry has a stage's command, all of its deps, and its settings and revision."""
    recorded = entry.get("params", {})
    return (
        entry["cmd"] == stage.command
        and _records(entry, "deps").keys() >= set(stage.deps)
        and all(
            values.items() <= dict(recorded.get(file, {})).items() for file, values in stage.params.items()
        )
    )


def _was_current(card: Path, reader: str, lock: Entries, stages: Mapping[str, ResolvedStage]) -> bool:
    """Return whether the cards that a stage last read were those of the snapshots that the lock records."""
    written = _written(lock, stages)
    read = _records(lock[reader], "deps")[card].get("md5")
    if card.parent == _REFERENCE_CARDS:
        # This card was made from the cards of all inputs, by a stage of its own.
        writer = f"curate_references@{card.stem}"
        return (
            read == _written(lock, [writer]).get(card, {}).get("md5")
            and _INPUT_CARDS in _records(lock.get(writer, {}), "deps")
            and _was_current(_INPUT_CARDS, writer, lock, stages)
        )
    if card == _INPUT_CARDS:
        sources = [name.partition("@")[2] for name in stages if name.startswith(("fetch@", "ingest@"))]
    else:
        sources = [path.name for path in stages[reader].deps if path == layout.snapshot_path(path.name)]
    # DVC hashes a folder by this listing of its files.
    files = sorted(map(layout.card_path, sources), key=lambda file: file.name)
    listing = [{"md5": written.get(file, {}).get("md5"), "relpath": file.name} for file in files]
    return bool(read == md5_of(json.dumps(listing).encode()) + ".dir")


def _is_retired(path: Path) -> bool:
    return any(map(path.is_relative_to, _RETIRED_CARDS))


def _records(entry: Any, role: str) -> dict[Path, Any]:
    return {Path(each["path"]): each for each in entry.get(role, [])}


def _written(lock: Entries, stages: Iterable[str]) -> dict[Path, Any]:
    return {path: out for name in stages for path, out in _records(lock.get(name, {}), "outs").items()}


def _overlap(some: Collection[Path], others: Collection[Path]) -> bool:
    return any(one.is_relative_to(other) or other.is_relative_to(one) for one in some for other in others)
