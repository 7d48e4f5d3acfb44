"""Keep a stage's result and its record in step while the user goes on editing.

DVC spells out commands and deps once, when a build starts. It reads the values of settings and the hashes of
deps after each stage, and files the output under those, in dvc.lock and in its run cache. It records nothing
of a stage that fails. So a stage fails if any of these has changed, and other edits do no harm.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ruamel.yaml.error import YAMLError

from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError, printable
from corpusmill.core.files import write_bytes
from corpusmill.project import revisions
from corpusmill.project.editing import load
from corpusmill.project.lock import setting_at
from corpusmill.project.spelling import spelled_out
from corpusmill.settings.params import parse_params

_BUILD = Path(".dvc/tmp/corpusmill-build")  # a line that names DVC's process, and then params.yaml


class Watch:
    """What one of our stages reads, as it was when the stage started."""

    def __init__(self, script: str, name: str | None) -> None:
        content, self._stage = layout.PARAMS.read_bytes(), f"{script}@{name}" if name else script
        plan = spelled_out(content, self._stage)
        if (first := _settings_of_build()) not in (None, content) and spelled_out(first, self._stage) != plan:
            raise CorpusmillError(
                f"params.yaml has changed what {self._stage} reads since this build started, and DVC goes by "
                "the earlier settings. Run `corpusmill build` again."
            )
        self.outs = plan.outs if plan else []
        deps, self._keys = (plan.deps, plan.keys) if plan else ([], [])
        # `ingest` watches the very files that it takes, and a second walk would cost as much as reading them.
        source = parse_params(content).source(str(name)) if script == "ingest" else None
        own = [each.path for each in source.inputs()] if source else []
        self._versions = {dep: _versions(dep) for dep in deps if dep not in own}
        self._values = self._read_values()

    def refuse_changes(self) -> None:
        """Stop the stage if DVC would now record other settings or inputs than those that it has used."""
        values = self._read_values()
        changed = [
            f"{file.as_posix()}: {key}"
            for file, key in values
            if values[file, key] != self._values[file, key]
        ]
        changed += [
            file.as_posix() for dep, before in self._versions.items() for file in _changed(dep, before)
        ]
        if changed:
            raise changed_meanwhile(changed[0], self._stage)

    def before_publishing(self, finished: Path, path: Path) -> None:
        """Let an output through only while nothing has changed. So too a record that the stage adds to."""
        if path in self.outs or path in self._versions:
            self.refuse_changes()
        if path in self._versions:
            self._versions[path] = {str(path): _versions(finished)[str(finished)]}  # A rename keeps it.

    def _read_values(self) -> dict[tuple[Path, str], Any]:
        """Read the settings as DVC does, with no checks, so that a mistake in another section may stay."""
        files = {}
        for file in {file for file, _ in self._keys}:
            try:
                files[file] = load(file.read_bytes().decode()) if file.exists() else {}
            except (YAMLError, ValueError):
                raise changed_meanwhile(f"{file.as_posix()} is not valid YAML, as it", self._stage) from None
        return {(file, key): setting_at(files[file], key) for file, key in self._keys}


def changed_meanwhile(what: str, stage: str) -> CorpusmillError:
    """Word the error of a stage whose settings or inputs have moved under it."""
    return CorpusmillError(
        f"{printable(what)} changed while {stage} was running, so its result would not match its record. "
        "Finish your edits, and run `corpusmill build` again."
    )


def read_ahead(script: str) -> None:
    """Read what each stage of a script will, so that those forked from this process find it done."""
    spelled_out(layout.PARAMS.read_bytes(), script)
    revisions.refuse_other_behaviour([script])
    revisions.installed_version("pyarrow")  # The first look-up lists every installed library.


def note_start_of_build() -> None:
    """Keep the settings that DVC has just read, for the later stages of this build."""
    if process := _dvc_process():
        write_bytes(_BUILD, process + b"\n" + layout.PARAMS.read_bytes())


def _settings_of_build() -> bytes | None:
    """Return params.yaml as it was when this build started, if the build began with `check`."""
    if "DVC_STAGE" not in os.environ or not _BUILD.is_file():
        return None
    process, _, content = _BUILD.read_bytes().partition(b"\n")
    # Most builds see no edit, and are spared the search for the process.
    return content if content == layout.PARAMS.read_bytes() or process == _dvc_process() else None


def _dvc_process() -> bytes | None:
    """Name the process that has started this stage: the nearest one above it that is no part of the stage."""
    if stage := os.environ.get("DVC_STAGE"):
        import psutil

        with suppress(psutil.Error):
            for parent in psutil.Process().parents():
                if parent.environ().get("DVC_STAGE") not in (stage, ""):  # It is empty in the stage server.
                    return f"{parent.pid} {parent.create_time()}".encode()
    return None


def _versions(dep: Path) -> dict[str, tuple[int, int, int]]:
    """Return, for each file of a dep, what DVC goes by to tell whether it must hash the file again."""
    files = [str(dep)]
    if dep.is_dir():
        folders = (each for each in os.walk(dep) if "__pycache__" not in each[0])
        files = [f"{folder}/{name}" for folder, _, names in folders for name in names]
    versions = {}
    for file in files:
        with suppress(OSError):  # A file that is missing has no version, and reading it gives the message.
            status = os.stat(file)  # noqa: PTH116
            versions[file] = status.st_size, status.st_ino, status.st_mtime_ns
    return versions


def _changed(dep: Path, before: Mapping[str, tuple[int, int, int]]) -> Iterator[Path]:
    """Yield the files of a dep that have changed, come or gone, apart from those that DVC ignores."""
    if changed := {Path(file) for file, _ in before.items() ^ _versions(dep).items()}:
        from dvc.fs import localfs
        from dvc.ignore import DvcIgnoreFilter

        rules = DvcIgnoreFilter(localfs, str(Path.cwd()))
        yield from (file for file in sorted(changed) if not rules.is_ignored_file(str(file.absolute())))
