"""All that an exported output was made from, as its card tells it."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from corpusmill.core.errors import CorpusmillError
from corpusmill.outputs.lock import read_lock
from corpusmill.project import layout
from corpusmill.project.kinds.base import Output
from corpusmill.project.kinds.curated import CuratedSource


def lineage(output: Output) -> list[Output]:
    """The output, the held-out text, and all that they read, directly or not, in the order of params.yaml."""
    outputs = output.entry.params.outputs()
    pending = [output, *(each for each in outputs if each.reader == "held_out")]
    found = {each.name for each in pending}
    while pending:
        entry = pending.pop().entry
        paths = [each.path for each in entry.inputs()]
        if isinstance(entry.settings, CuratedSource):  # not all of its references are deps
            paths += map(layout.snapshot_path, entry.settings.decontaminate)
        read = [each for each in outputs if any(path.is_relative_to(each.path) for path in paths)]
        pending += [each for each in read if each.name not in found]
        found |= {each.name for each in read}
    return [each for each in outputs if each.name in found]


def refuse_stale(outputs: Iterable[Output]) -> None:
    """The card would give settings or revisions that did not make the data."""
    runs = read_lock()
    written = {path: md5 for run in runs.values() for path, md5 in run.outs.items()}
    for output in outputs:
        entry = output.entry
        for stage in entry.settings.STAGES:
            if not (run := runs.get(f"{stage.name}@{entry.name}" if entry.name else stage.name)):
                continue
            changed = [change.key for change in run.changes(entry.params)]
            changed += [path.as_posix() for path, md5 in run.deps.items() if written.get(path, md5) != md5]
            # A chat set from before the section was added still has the held-out text.
            if stage.trains and bool(entry.params.held_out) != (layout.HELD_OUT in run.deps):
                changed.append("held_out")
            if changed:
                raise CorpusmillError(
                    f"{changed[0]} has changed since {output.path.as_posix()} was built. Run `dvc repro`."
                )


def settings_of(outputs: Iterable[Output]) -> dict[str, Any]:
    """Their part of params.yaml, with the defaults written out, and with no path of this machine."""
    tree: dict[str, Any] = {}
    for entry in (output.entry for output in outputs):
        *parents, last = entry.key.split(".")
        section = tree
        for parent in parents:
            section = section.setdefault(parent, {})
        values = entry.params.held_out if entry.key == "held_out" else entry.settings.model_dump(mode="json")
        section[last] = _portable(values, {each.value for each in entry.inputs() if each.path.is_absolute()})
    return tree


def _portable(value: Any, paths: set[str]) -> Any:
    if isinstance(value, Mapping):
        return {key: _portable(inner, paths) for key, inner in value.items()}
    if isinstance(value, list):
        return [_portable(inner, paths) for inner in value]
    return layout.portable(Path(value)) if isinstance(value, str) and value in paths else value
