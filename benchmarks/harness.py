"""Run whole processes in scratch projects, and print their time and memory side by side."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
from ruamel.yaml import YAML

from corpusmill.core.errors import CorpusmillError

ROOT = Path(__file__).resolve().parent.parent
PEER_PYTHON = ROOT / ".venv-peers" / "bin" / "python"


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mb: float  # resident memory of the process and its children
    output: str

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.peak_mb:.0f} MB"


def measure(folder: Path, *command: str | Path, env: dict[str, str] | None = None) -> Run:
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PATH": path, "HF_HUB_OFFLINE": "1"} | (env or {})
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start, peak = time.perf_counter(), 0
        child = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=errors)
        process = psutil.Process(child.pid)
        while True:
            try:
                status = child.wait(0.03)
                break
            except subprocess.TimeoutExpired:
                with suppress(psutil.Error):
                    peak = max(peak, sum(p.memory_info().rss for p in (process, *process.children(True))))
        seconds = time.perf_counter() - start
        output.seek(0)
        errors.seek(0)
        if status:
            raise CorpusmillError(f"{' '.join(map(str, command))} failed:\n{errors.read()[-3000:]}")
        return Run(seconds, peak / 1e6, output.read())


def stage(project: Path, name: str, *arguments: str) -> Run:
    return measure(project, sys.executable, "-m", f"stages.{name}", *arguments)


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


def report(task: str, ours: Run, beside: str, theirs: Run) -> None:
    """Print a row of the results table. The ratio is their time over ours."""
    print(f"| {task} | {ours} | {beside} | {theirs} | {theirs.seconds / ours.seconds:.2f} |", flush=True)
