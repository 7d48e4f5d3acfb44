"""Compare an output with dvc.lock: its bytes, the settings that made it, and the files that it read.

This is the one place that notices any edit without a rebuild, for `verify` and for `export`. DVC wrote the
record, so it also covers what earlier releases built, and what was pulled.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path

from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import file_hash, read_json
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import open_snapshot
from corpusmill.project import revisions
from corpusmill.project.guard import damaged_with_cache
from corpusmill.project.lock import Run, as_written, md5_of, read_lock
from corpusmill.settings.params import Output, Params

# New code is no fault of the data. A setting may still name one of these as a source's text.
_CODE = (layout.STAGES, Path("corpusmill"), Path("requirements.txt"), layout.CHECKED)
# The locks of earlier releases name these stamps, which are copies of manifests, in place of some sources.
_STAMPS = layout.CARDS.parent
_REFERENCE_STAMPS = _STAMPS / "references"
_MOST_NAMED = 3
_REBUILD = "Run `corpusmill build`, or undo the change."


class Failed(Exception):
    """The outcome of a check that found a fault."""


class Skipped(Exception):
    """The outcome of a check that can't be made here. The message says why."""


def expect(condition: object, problem: str) -> None:
    """Fail the check with `problem` unless the condition holds."""
    if not condition:
        raise Failed(problem)


class LockChecks:
    """The checks of a whole project against dvc.lock, which hash each file only once."""

    def __init__(self, params: Params, hash_of: Callable[[Path], str] | None = None) -> None:
        self._params = params
        self._outputs = {output.path: output for output in params.outputs()}
        self._on_disk = cache(hash_of or dvc_hash)
        self._stale: dict[str, bool] = {}

    @cached_property
    def _lock(self) -> dict[str, Run]:
        return read_lock()

    def is_unbuilt(self, output: Output) -> bool:
        """Tell whether dvc.lock records other stages, and not this output's."""
        with suppress(CorpusmillError):
            return bool(self._lock) and output.stage not in self._lock
        return False

    def checksum(self, output: Output) -> str:
        """Check that each file that the output's stages wrote has its recorded hash."""
        written = {path: md5 for run in self._runs(output) for path, md5 in run.outs.items() if path.exists()}
        changed = {path: md5 for path, md5 in written.items() if self._on_disk(path) != md5}
        advice = "Restore them with `dvc checkout --force` (metrics with git), or run `corpusmill build`."
        if damaged := [file for path, md5 in changed.items() for file in damaged_with_cache(path, md5)]:
            advice = (
                f"DVC's cache is damaged, and would bring the damage back. Delete {', '.join(damaged)}. "
                "Then run `dvc pull`, or `corpusmill build`."
            )
        names = _listed([path.as_posix() for path in changed])
        expect(not changed, f"The bytes of {names} are not those that dvc.lock records. {advice}")
        return f"every byte of its {len(written)} outputs is as dvc.lock records"

    def is_unchanged(self, output: Output) -> bool:
        """Tell whether an output has the hash that dvc.lock records. Its metrics don't count."""
        return any(run.outs.get(output.path) == self._on_disk(output.path) for run in self._runs(output))

    def settings(self, output: Output) -> str:
        """Check that params.yaml still has the settings that the output was built with."""
        runs = self._runs(output)
        changes = [
            f"{change.key} is {as_written(change.now)}, but it was built with {as_written(change.built)}"
            for run in runs
            for change in run.changes(self._params)
        ]
        entry = output.entry
        due = {folder for stage in entry.settings.STAGES for folder in self._params.scored_for(stage)}
        if not layout.SET_ASIDE_RECORD.exists():  # as in a project of an earlier release
            due.discard(layout.SET_ASIDE)
        read = {layout.HELD_OUT, layout.SET_ASIDE}.intersection(path for run in runs for path in run.deps)
        for folder in sorted(due ^ read):
            changes.append(f"{folder.name} was {'added' if folder in due else 'removed'} after the build")
        words = {word for run in runs for word in run.command.split()}
        changes += [
            f"another section now needs it built with --{w}" for w in entry.remarks() if f"--{w}" not in words
        ]
        expect(not changes, f"params.yaml: {_listed(list(dict.fromkeys(changes)), '; ')}. {_REBUILD}")
        if entry.is_frozen:
            return "it is frozen with these settings, so it may have seen text that was held out since"
        return "it was built with the settings in params.yaml"

    def inputs(self, output: Output) -> str:
        """Check that nothing which the output was made from has changed, or is itself out of date."""
        read = {path: md5 for run in self._runs(output) for path, md5 in run.deps.items()}
        named = {each.path for each in output.entry.inputs()}
        paths = [path for path in read if path in named or not any(map(path.is_relative_to, _CODE))]
        now = {path: self._hash_now(path) for path in paths}
        if (stamps := _STAMPS / output.stage) in now:
            now[stamps] = self._hash_of_stamps(output)
        changed = [path.as_posix() for path in paths if now[path] not in (None, read[path])]
        for stamp in (path for path in paths if path.parent == _REFERENCE_STAMPS and path.exists()):
            changed += _changed_references(stamp)
        expect(not changed, f"{_listed(changed)} changed after it was built. {_REBUILD}")
        for earlier in self._made_from(output, [*paths, *sorted(named)]):
            problem = f"It is made from {earlier.name}, which is out of date. {_REBUILD}"
            expect(not self._is_stale(earlier), problem)
        if absent := [path.as_posix() for path in paths if now[path] is None]:
            raise Skipped(f"{_listed(absent)} can't be compared: not here. No other input has changed.")
        return f"none of its {len(paths)} inputs has changed" if paths else "it reads no file of the project"

    def code(self, output: Output) -> None:
        """Check that the output's stages still have the scripts and the revisions that they ran with."""
        recorded, _ = revisions.read_record()
        for run in self._runs(output):
            script = run.stage.partition("@")[0]
            path = layout.STAGES / f"{script}.py"
            is_edited = path in run.deps and path.is_file() and self._on_disk(path) != run.deps[path]
            expect(not is_edited, f"{path.as_posix()} changed after it was built. {_REBUILD}")
            is_revised = run.revision is not None and run.revision != recorded.get(script, run.revision)
            expect(not is_revised, f"An upgrade has changed the stage {script}. Run `corpusmill build`.")

    def _runs(self, output: Output) -> list[Run]:
        """Return the last run of the output's stage, and of the stages of its entry that come before."""
        if output.stage not in self._lock:
            for run in self._lock.values():
                made_otherwise = f"{run.stage} built it, but params.yaml now asks for {output.stage}."
                expect(output.path not in run.outs, f"{made_otherwise} {_REBUILD}")
            raise Skipped(f"dvc.lock has no record of {output.stage}. Run `corpusmill build`.")
        _, at, name = output.stage.partition("@")
        stages = (f"{stage.name}{at}{name}" for stage in output.entry.settings.STAGES)
        return [self._lock[stage] for stage in stages if stage in self._lock]

    def _hash_now(self, path: Path) -> str | None:
        """Return an input's hash, if known. dvc.lock gives a snapshot's, as its own checks hash its files."""
        maker = self._outputs.get(path)
        run = self._lock.get(maker.stage) if maker else None
        recorded = run.outs.get(path) if run else None
        if not path.exists() or (maker and maker.reader == "snapshot" and recorded):
            return recorded
        return self._on_disk(path)

    def _hash_of_stamps(self, output: Output) -> str | None:
        """Return the hash that a folder of the cards of the output's sources would have, by dvc.lock."""
        cards = {}
        for name in getattr(output.entry.settings, "sources", ()):
            run = self._lock.get(self._outputs[layout.snapshot_path(name)].stage)
            cards[f"{name}.json"] = run.outs.get(layout.card_path(name), "") if run else ""
        return _folder_hash(cards) if all(cards.values()) else None

    def _made_from(self, output: Output, paths: list[Path]) -> Iterator[Output]:
        for path in dict.fromkeys(part for read in paths for part in (read, *read.parents)):
            if path in self._outputs and path != output.path:
                yield self._outputs[path]

    def _is_stale(self, output: Output) -> bool:
        if output.name not in self._stale:
            self._stale[output.name] = False
            try:
                with suppress(Skipped):
                    self.settings(output)
                    self.inputs(output)
            except (Failed, CorpusmillError):
                self._stale[output.name] = True
        return self._stale[output.name]


def dvc_hash(path: Path) -> str:
    """Hash a file or a folder as DVC does, but from its bytes, where DVC would trust a file's date."""
    if not path.is_dir():
        return file_hash(path, "md5")
    names = files_seen_by_dvc(path)
    hashes = thread_map(partial(file_hash, algorithm="md5"), (path / name for name in names))
    return _folder_hash(dict(zip(names, hashes, strict=True)))


def files_seen_by_dvc(path: Path) -> list[str]:
    """List the files in a folder that .dvcignore leaves, by their paths in it."""
    from dvc.fs import localfs
    from dvc.ignore import DvcIgnoreFilter

    folder = os.path.abspath(path)  # noqa: PTH100  # DVC's rules go by the path with its links.
    files = DvcIgnoreFilter(localfs, str(Path.cwd())).find(localfs, folder)
    return [Path(file).relative_to(folder).as_posix() for file in files]


def _folder_hash(files: Mapping[str, str]) -> str:
    """Hash a folder from the MD5 of each file, by its path in the folder."""
    listing = [{"md5": files[name], "relpath": name} for name in sorted(files)]
    return md5_of(json.dumps(listing).encode()) + ".dir"


def _changed_references(stamp: Path) -> Iterator[str]:
    """Yield each snapshot that is here, and has another hash than the stamp gives it."""
    for name, sha256 in read_json(stamp).items():
        folder = layout.snapshot_path(name)
        if folder.exists() and open_snapshot(folder).manifest["sha256"] != sha256:
            yield folder.as_posix()


def _listed(names: list[str], separator: str = ", ") -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return separator.join(names[:_MOST_NAMED]) + more
