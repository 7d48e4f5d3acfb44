"""Say which outputs a build would make again, and why, without running DVC or reading large files."""

from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

from corpusmill.core import layout
from corpusmill.project.lock import read_locked_stages
from corpusmill.project.record import Failed, LockChecks, Skipped, dvc_hash, files_seen_by_dvc
from corpusmill.settings.params import Params

_MOST_HASHED_BYTES = 256 << 20  # of one input


def stale_outputs(params: Params) -> dict[str, str]:
    """Return the reason for each output that is not built or not current, by the output's name."""
    locked, outputs = read_locked_stages(), {output.path: output for output in params.outputs()}
    checks = quick_checks(params)

    @cache
    def reason(path: Path) -> str | None:
        output, entry = outputs[path], outputs[path].entry
        if output.stage not in locked:
            return "not built"
        if not path.exists():
            return "not here; `dvc pull` may have it"
        for check in (checks.settings, checks.code, checks.inputs):
            try:
                with suppress(Skipped):
                    check(output)
            except Failed as fault:
                return str(fault).removeprefix("params.yaml: ").rpartition(". Run `")[0]
        read = [each.path for each in entry.inputs()]
        read += [folder for stage in entry.settings.STAGES for folder in params.scored_for(stage)]
        made = (part for each in read for part in (each, *each.parents) if part in outputs and part != path)
        earlier = next(filter(reason, made), None)
        return f"It is made from {outputs[earlier].name}, which is out of date" if earlier else None

    return {output.name: why for path, output in outputs.items() if (why := reason(path))}


def quick_checks(params: Params) -> LockChecks:
    """Return the checks against dvc.lock, which here hash no large input."""
    deps = {
        Path(dep["path"]): dep for stage in read_locked_stages().values() for dep in stage.get("deps", [])
    }
    return LockChecks(params, partial(_quick_hash, deps))


def _quick_hash(deps: dict[Path, dict[str, Any]], path: Path) -> str:
    """Hash an input. A large one is taken as recorded if it has that size, and is older than the record."""
    files = [path / name for name in files_seen_by_dvc(path)] if path.is_dir() else [path]
    stats = [file.stat() for file in files]
    if (size := sum(stat.st_size for stat in stats)) <= _MOST_HASHED_BYTES:
        return dvc_hash(path)
    is_older = max(stat.st_mtime for stat in stats) <= layout.LOCK.stat().st_mtime
    return str(deps[path].get("md5")) if is_older and deps.get(path, {}).get("size") == size else "changed"
