"""Stages that are killed, run twice or out of room, as real processes."""

import os
import resource
import signal
import subprocess
import sys
import time

import psutil
import pytest

from corpusmill import Project
from tests.helpers import ROOT, make_snapshot, run_module

SETTINGS = """
sources:
  local: {text: {path: text.jsonl}}
  custom: {slow: {source: text, script: slow.py}}
"""
SLOW = """
import os, pathlib, time
def process(document):
    pathlib.Path(f"started-{os.getpid()}").touch()
    while not os.path.exists("go"):
        time.sleep(0.01)
    return document.text
"""


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def running(tmp_path, prose, small_pieces):
    """A stage whose workers wait for the file `go`."""
    (tmp_path / "params.yaml").write_text(SETTINGS)
    (tmp_path / "slow.py").write_text(SLOW)
    make_snapshot(tmp_path / "data/raw/text", prose[:100])
    environment = os.environ | {"PYTHONPATH": str(ROOT), "CORPUSMILL_WORKERS": "2"}
    command = [sys.executable, "-m", "stages.custom", "slow"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=subprocess.DEVNULL) as stage:
        try:
            wait_until(lambda: list(tmp_path.glob("started-*")) or stage.poll() is not None)
            yield stage
        finally:
            (tmp_path / "go").touch()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_stage_leaves_no_worker_and_no_output(running, tmp_path, number):
    children = psutil.Process(running.pid).children(recursive=True)
    assert len(children) >= 2 and list(tmp_path.rglob("*.unfinished"))
    running.send_signal(number)
    wait_until(lambda: running.poll() is not None and not any(map(is_alive, children)))
    assert running.returncode != 0
    assert not (tmp_path / "data/raw/slow").exists()
    if number == signal.SIGKILL:  # which gives it no time to clear up, so the next run does
        (tmp_path / "go").touch()
        run_module(tmp_path, "stages.custom", "slow")
    assert list(tmp_path.rglob("*.unfinished")) == []


def test_a_second_run_is_refused_and_the_first_is_whole(running, tmp_path):
    second = run_module(tmp_path, "stages.custom", "slow", check=False)
    assert second.returncode != 0 and "custom@slow is already running" in second.stderr
    (tmp_path / "go").touch()
    assert running.wait() == 0
    project = Project(tmp_path)
    assert list(project.documents("slow")) == list(project.documents("text"))


@pytest.mark.parametrize("stage", ["communication", "shards one", "vocab_bundle", "tokenizer"])
def test_no_room_gives_the_path_and_no_traceback(tmp_path, prose, gpt2, stage):
    """A limit on the size of files fails a write in the same place as a full disk, and needs no root."""
    (tmp_path / "params.yaml").write_text(
        f"sources: {{local: {{text: {{path: text.jsonl}}}}}}\n"
        f"communication: {{sources: {{text: 1}}, tokenizer: {gpt2}}}\n"
        f"shards: {{one: {{source: text, tokenizer: {gpt2}}}}}\n"
        "vocab_bundle: {source: text, vocab_size: 100}\ntokenizer: {source: text, vocab_size: 300}"
    )
    make_snapshot(tmp_path / "data/raw/text", prose[:50])
    result = subprocess.run(
        [sys.executable, "-B", "-m", *f"stages.{stage}".split()],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000)),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "error: data/" in result.stderr and "no space left" in result.stderr
    assert {path.parent.name for path in (tmp_path / "data").rglob("*") if path.is_file()} == {"text"}
