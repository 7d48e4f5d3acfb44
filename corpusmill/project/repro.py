"""Run `dvc repro` in this process, without the costs that it pays again for every stage.

DVC decides what runs and records it, so the outputs and dvc.lock are those of a plain `dvc repro`.
Four of its inner functions are replaced meanwhile:

| For each stage, DVC would | Here |
|---|---|
| parse and write all of dvc.lock | the entries of quick stages are written together |
| parse params.yaml about ten times | it is parsed again only if its text has changed |
| lock and unlock its paths about ten times | they are locked once |
| start Python, which imports the library | our stages are forked from `corpusmill.stage_server` |
"""

import gc
import json
import logging
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from copy import deepcopy
from functools import lru_cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

from corpusmill.project.stanzas import stage_names
from corpusmill.settings.params import Params

# How DVC's log starts the line about a stage, and the summary's word for that outcome.
OUTCOMES = {
    "Running stage '%s'": "built",
    "Stage '%s' is cached": "restored",
    "Stage '%s' didn't change": "up to date",
}
_UNRECORDED_SECONDS = 30  # the most finished work that dvc.lock lacks if the build is killed
# A command that a shell would only split at its spaces.
_SCRIPT_COMMAND = re.compile(r"python -m (stages\.[\w .,/:@=+-]+)")
_PLAIN_KEY = re.compile(r"[\w.-]+")  # DVC takes other characters as a pattern.


def repro(targets: Sequence[str], params: Params) -> tuple[int, dict[str, str]]:
    """Run `dvc repro`, and return its status and the outcome of each stage."""
    from dvc import rwlock
    from dvc.cli import main as dvc
    from dvc.dependency import param
    from dvc.dvcfile import ProjectFile
    from dvc.stage import run

    ours, reproduce = stage_names(params), import_module("dvc.repo.reproduce")
    reproduce_all, run_command, read_settings = reproduce._reproduce, run._run, param.read_param_file
    recorder, logger, entries = _OutcomeRecorder(), logging.getLogger("dvc"), _LockEntries()

    def reproduce_and_record(*arguments: Any, **options: Any) -> Any:
        try:
            return reproduce_all(*arguments, **options)
        finally:  # DVC still holds its lock here, and has yet to stage dvc.lock or to advise that.
            entries.write()

    def run_stage(executable: str | None, command: str, **options: Any) -> None:
        if options["env"]["DVC_STAGE"] not in ours:
            entries.write()  # The user's stage may read dvc.lock, as `verify` and `export` do.
            run_command(executable, command, **options)
        # A fork is not safe with the system libraries of macOS, and Windows has none.
        elif sys.platform == "linux" and (script := _SCRIPT_COMMAND.fullmatch(command)):
            server.run(command, script[1].split(), options["env"])
        else:
            run_command(executable, command, **options)

    with ExitStack() as stack:
        stack.enter_context(_this_python_first())
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(200_000)  # At the default pace, the collector slows the parsing of a long dvc.lock.
        server = stack.enter_context(_StageServer())
        for owner, name, replacement in (
            (reproduce, "_reproduce", reproduce_and_record),
            (ProjectFile, "_dump_lockfile", lambda file, stages: entries.add(file, stages)),
            (param, "read_param_file", partial(_read_settings, read_settings)),
            (rwlock, "rwlock", partial(_lock_paths, rwlock.rwlock, set())),
            (run, "_run", run_stage),
        ):
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, replacement)
        logger.addHandler(recorder)
        stack.callback(logger.removeHandler, recorder)
        status = dvc(["repro", *targets])
    recorder.outcomes.pop("check", None)  # it runs every time, and builds nothing
    return status, recorder.outcomes


class _OutcomeRecorder(logging.Handler):
    """A reader of DVC's log, which is the only place that tells a restored stage from one that ran."""

    def __init__(self) -> None:
        super().__init__()
        self.outcomes: dict[str, str] = {}

    def emit(self, record: logging.LogRecord) -> None:
        for start, outcome in OUTCOMES.items():
            if str(record.msg).startswith(start) and isinstance(record.args, tuple):
                self.outcomes[str(record.args[0])] = outcome


class _LockEntries:
    """The finished stages that their dvc.lock has yet to record."""

    def __init__(self) -> None:
        self._waiting: defaultdict[Any, list[Any]] = defaultdict(list)  # by their dvc.yaml
        self._written_at = time.monotonic()

    def add(self, pipeline: Any, stages: Sequence[Any]) -> None:
        self._waiting[pipeline] += stages
        if time.monotonic() - self._written_at > _UNRECORDED_SECONDS:
            self.write()

    def write(self) -> None:
        with _ignoring_interrupts():  # DVC writes the file in place.
            for pipeline in list(self._waiting):
                pipeline._lockfile.dump_stages(self._waiting.pop(pipeline))
        self._written_at = time.monotonic()


def _read_settings(usual: Any, fs: Any, path: str, keys: list[str] | None, flatten: bool) -> Any:
    """Return the values that DVC's `read_param_file` would, which searches the whole file for each key."""
    if not (keys and flatten and path.endswith(".yaml") and all(map(_PLAIN_KEY.fullmatch, keys))):
        return usual(fs, path, keys, flatten=flatten)
    settings, values = _parsed(Path(path).read_text("utf-8"), path), {}
    for key in keys:
        value = settings
        for part in key.split("."):
            if not (isinstance(value, dict) and part in value):  # It is missing, or a number.
                return usual(fs, path, keys, flatten=flatten)
            value = value[part]
        values[key] = value
    return deepcopy(values)  # or dvc.lock would have aliases where two stages list a key


@lru_cache(8)
def _parsed(text: str, path: str) -> Any:
    from dvc.utils.serialize import parse_yaml

    return parse_yaml(text, path)


@contextmanager
def _lock_paths(
    usual: Any,
    held: set[tuple[str, str]],
    folder: str,
    fs: Any,
    command: str,
    read: list[str],
    write: list[str],
    hardlink: bool,
) -> Iterator[None]:
    """Lock as DVC's `rwlock` does, unless an outer call holds it all. Each time costs two writes to disk."""
    wanted = {*(("read", path) for path in (*read, *write)), *(("write", path) for path in write)} - held
    with usual(folder, fs, command, read, write, hardlink) if wanted else nullcontext():
        held |= wanted
        try:
            yield
        finally:
            held -= wanted


class _StageServer(ExitStack):
    """The process that forks our stages. It starts with the first of them, and ends with the block."""

    _process: "subprocess.Popen[bytes] | None" = None

    def run(self, command: str, arguments: list[str], environment: dict[str, str]) -> None:
        """Run a stage as DVC would run its command."""
        from dvc.stage.exceptions import StageCmdFailedError

        if not self._process:
            self._channel, theirs = socket.socketpair()
            with theirs:
                server = [sys.executable, "-m", "corpusmill.stage_server", str(theirs.fileno())]
                self._process = self.enter_context(
                    subprocess.Popen(server, env=environment | {"DVC_STAGE": ""}, pass_fds=[theirs.fileno()])
                )
            self.enter_context(self._channel)
        with _ignoring_interrupts():  # Ctrl-C is the stage's to answer.
            try:
                self._channel.sendall(json.dumps([environment["DVC_STAGE"], *arguments]).encode() + b"\n")
                status = int(self._channel.recv(16))
            except (ConnectionError, ValueError):  # The server has ended, and has said why if it could.
                status = self._process.wait() or 1
        if status:
            raise StageCmdFailedError(command, status)


@contextmanager
def _ignoring_interrupts() -> Iterator[None]:
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)


@contextmanager
def _this_python_first() -> Iterator[None]:
    """Make `python` in a stage's command mean this interpreter, even if its environment is not active."""
    before = os.environ.get("PATH", os.defpath)
    folders = [str(Path(sys.executable).parent)]
    with ExitStack() as stack:
        beside = shutil.which("python", path=folders[0])
        if os.name == "posix" and not (beside and Path(beside).samefile(sys.executable)):
            # A system's Python may go only by `python3`. A link would lose a virtual environment.
            launcher = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "python"
            launcher.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
            launcher.chmod(0o700)
            folders.insert(0, str(launcher.parent))
        os.environ["PATH"] = os.pathsep.join([*folders, before])
        stack.callback(os.environ.update, PATH=before)
        yield
