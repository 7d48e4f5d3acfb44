"""All that an exported output was made from, as its card tells it."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from corpusmill.core.errors import CorpusmillError
from corpusmill.outputs.lock import read_lock
from corpusmill.project import layout
from corpusmill.project.kinds.base import Output


def lineage(output: Output) -> list[Output]:
    """The output, and each that it reads, directly or not, in the order of params.yaml."""
    outputs, found, pending = output.entry.params.outputs(), {output.name}, [output]
    while pending:
        paths = [each.path for each in pending.pop().entry.inputs()]
        read = [each for each in outputs if any(path.is_relative_to(each.path) for path in paths)]
        pending += [each for each in read if each.name not in found]
        found |= {each.name for each in read}
    return [each for each in outputs if each.name in found or each.reader == "held_out"]


def refuse_stale(outputs: Iterable[Output]) -> None:
    """The card would give settings or revisions that did not make the data."""
    runs = read_lock()
    written = {path: md5 for run in runs.values() for path, md5 in run.outs.items()}
    for output in outputs:
        if run := runs.get(output.stage):
            changed = [change.key for change in run.changes(output.entry.params)]
            changed += [path.as_posix() for path, md5 in run.deps.items() if written.get(path, md5) != md5]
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
