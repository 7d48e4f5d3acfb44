"""Run whole processes in scratch projects, and print their time and memory side by side."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any

import psutil
from ruamel.yaml import YAML

from benchmarks.table import Run as Run
from benchmarks.table import Table
from corpusmill.core.errors import CorpusmillError

ROOT = Path(__file__).resolve().parent.parent
PEER_PYTHON = ROOT / ".venv-peers" / "bin" / "python"
TABLE = Table()


def environment_with(changes: dict[str, str]) -> dict[str, str]:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PATH": path, "HF_HUB_OFFLINE": "1"}
    environment["CORPUSMILL_MEMO"] = "off"  # or a second round would time no work
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package is compiled once
    return environment | changes


def measure(folder: Path, *command: str | Path, env: dict[str, str] | None = None) -> Run:
    environment = environment_with(env or {})
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start, has_ended = time.perf_counter(), threading.Event()
        child = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=errors)
        with ThreadPoolExecutor(1) as sampler:
            peak = sampler.submit(_peak_memory, psutil.Process(child.pid), has_ended)
            try:
                status, seconds = child.wait(), time.perf_counter() - start
            finally:
                has_ended.set()
        output.seek(0)
        errors.seek(0)
        if status:
            raise CorpusmillError(f"{' '.join(map(str, command))} failed:\n{errors.read()[-3000:]}")
        return Run(seconds, peak.result() / 1e6, output.read())


def _peak_memory(process: psutil.Process, has_ended: threading.Event) -> int:
    """The search for children is slow, and would take a share of the cores if it ran at every sample."""
    peak, samples, children = 0, count(), list[psutil.Process]()
    while not has_ended.wait(0.03):
        with suppress(psutil.Error):
            if next(samples) % 8 == 0:
                children = process.children(recursive=True)
            peak = max(peak, sum(map(_memory, (process, *children))))
    return peak


def _memory(process: psutil.Process) -> int:
    try:
        return int(process.memory_info().rss)
    except psutil.Error:  # it has ended
        return 0


def in_cpu_time(work: Callable[[], Run]) -> Run:
    """Time the work by what its processes took of all cores, and not by the clock."""
    before = sum(os.times()[2:4])  # the user and system time of the children that have ended
    run = work()
    return replace(run, seconds=sum(os.times()[2:4]) - before)


def stage(project: Path, name: str, *arguments: str) -> Run:
    return measure(project, sys.executable, "-m", f"stages.{name}", *arguments)


def copy_working_tree(folder: Path) -> None:
    """This repository's files as they stand, as a project of their own."""
    names = measure(ROOT, "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard").output
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    measure(folder, "git", "init")


def peer(folder: Path, name: str, *arguments: str | Path | int) -> Run:
    """Run benchmarks/peers/NAME.py."""
    if not PEER_PYTHON.exists():
        raise CorpusmillError("The peers are not installed. `make bench` installs them in .venv-peers.")
    return measure(folder, PEER_PYTHON, "-m", f"benchmarks.peers.{name}", *map(str, arguments))


def project(folder: Path, changes: dict[str, Any]) -> Path:
    """A scratch project with the default settings, changed by dotted key. What it has built stays."""
    yaml = YAML()
    params = yaml.load(ROOT / "recipes" / "demo.yaml")
    for key, value in changes.items():
        *parents, last = key.split(".")
        section = params
        for parent in parents:
            section = section[parent]
        section[last] = value
    folder.mkdir(parents=True, exist_ok=True)
    yaml.dump(params, folder / "params.yaml")
    return folder


def agree(same: bool, what: str) -> None:
    if not same:
        raise CorpusmillError(f"The outputs disagree: {what}.")


def report(task: str, ours: Run, beside: str = "", theirs: Run | None = None, *, part: float = 1.0) -> None:
    """Add this round's timings to a row of the table. `part` is the share of the work that the peer did."""
    if theirs and part < 1:
        beside += f" (timed on {100 * part:.2g}%, scaled up)"
        theirs = replace(theirs, seconds=theirs.seconds / part)
    TABLE.add(task, ours, beside, theirs)


def total(*runs: Run) -> Run:
    """Of runs that follow one another."""
    return Run(sum(run.seconds for run in runs), max(run.peak_mb for run in runs))
