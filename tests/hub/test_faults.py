import hashlib
import math
import os
import shutil
import socket
import subprocess
import sys
import time
from email.utils import formatdate
from pathlib import Path

import pytest
from huggingface_hub import HfFileSystem, constants

from corpusmill.core.errors import CorpusmillError
from corpusmill.core.snapshots import open_snapshot
from corpusmill.hub.client import HubClient
from tests.helpers import ROOT, folder_bytes, run_module, write_params
from tests.hub.repositories import card, noise, parquet, shards
from tests.hub.standin import STORAGE, TOKEN, Fault
from tests.readers.reading import column

TEXTS = noise(40)
FILES = {"README.md": card({"default": {"train": "data/*"}})} | shards("data/{}.parquet", {"text": TEXTS}, 5)


def forget(hub):
    shutil.rmtree(hub.home, ignore_errors=True)
    HfFileSystem.clear_instance_cache()
    hub.log.clear()
    Path("commits.json").unlink()


@pytest.mark.parametrize("kind", [429, 503, "cut", "drop"])
def test_a_fault_on_every_route_gives_the_same_bytes(hub, fetch, kind):
    hub.publish("acme/web", FILES)
    fetch()
    clean, requests = folder_bytes(Path.cwd()), len(hub.log)
    forget(hub)
    hub.fail_each_request_once = kind
    fetch()
    assert folder_bytes(Path.cwd()) == clean
    assert len(hub.log) > requests


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        (lambda: {"Retry-After": "30"}, 30),
        (lambda: {"Retry-After": formatdate(time.time() + 300, usegmt=True)}, 300),
        (lambda: {"RateLimit": '"resolvers";r=0;t=99'}, 100),
    ],
)
def test_waits_as_long_as_the_hub_asks(hub, monkeypatch, headers, seconds):
    hub.publish("acme/web", FILES)
    hub.faults.append(Fault(429, headers=headers()))
    waits = []
    with HubClient() as client:
        monkeypatch.setattr(client.retries.finished, "wait", waits.append)
        assert client.get(f"{hub.url}/api/datasets/acme/web").json()["id"] == "acme/web"
    assert waits == [pytest.approx(seconds, rel=0.1)]


@pytest.mark.parametrize("route", ["/revision/", "README", "/tree/", "cursor=", STORAGE])
def test_a_lasting_fault_is_an_error_and_the_next_run_is_whole(hub, fetch, route):
    hub.publish("acme/web", FILES)
    hub.faults.append(Fault(503, route, times=math.inf))
    with pytest.raises(CorpusmillError, match=r"can't be reached \(HTTP 503, 10 tries"):
        fetch()
    assert not Path("data/raw/web").exists()
    hub.faults.clear()
    HfFileSystem.clear_instance_cache()
    assert column(fetch()) == TEXTS


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dataset": "acme/none"}, "acme/none, which is not on the Hub"),
        ({"revision": "v9"}, r"web\.revision is v9, but acme/web has no such"),
        ({"revision": "0" * 39 + "a"}, r"web\.revision is 0+a, but acme/web has no such"),
        ({"config": "de"}, r"web\.config is de, but acme/web needs one of: default"),
        ({"dataset": "acme/two"}, r"web\.config is not set, but acme/two needs one of: en, fr"),
        ({"split": "test"}, r"web\.split is test.*one of: train"),
        ({"include": ["*.csv"]}, r"no files to read.*data/0\.parquet"),
        ({"text_field": "story"}, r"data/0\.parquet: no field 'story' \(fields found: text\)"),
        ({"dataset": "acme/gated"}, "gated. Accept its terms.*HF_TOKEN"),
        ({"dataset": "acme/private"}, "If it is private, set HF_TOKEN"),
        ({"dataset": "acme/script"}, "loader script, and remote code is never run"),
        ({"dataset": "acme/empty"}, "no usable data files"),
        ({"dataset": "acme/images"}, "format is imagefolder"),
        ({"dataset": "acme/outside"}, "acme/outside.*(belong|outside it)"),
        ({"dataset": "acme/cut"}, r"train\.parquet: this parquet file is cut off"),
    ],
)
def test_one_clear_error_each(hub, fetch, tmp_path, settings, message):
    hub.publish("acme/web", FILES)
    hub.publish("acme/two", FILES | {"README.md": card({name: {"train": "data/*"} for name in ("en", "fr")})})
    hub.publish("acme/gated", FILES, access="gated")
    hub.publish("acme/private", FILES, access="private")
    hub.publish("acme/script", {"script.py": b"open('ran', 'w')"})
    hub.publish("acme/empty", {"README.md": b"Soon."})
    hub.publish("acme/images", {"train/a.png": b"\x89PNG"})
    hub.publish("acme/cut", {"train.parquet": FILES["data/0.parquet"][:-9]})
    (tmp_path / "mine.parquet").write_bytes(FILES["data/0.parquet"])
    hub.publish("acme/outside", {"README.md": card({"default": {"train": str(tmp_path / "mine.parquet")}})})
    with pytest.raises(CorpusmillError, match=message):
        fetch(**settings)
    assert not Path("ran").exists()


@pytest.mark.parametrize("token", [TOKEN + "x", TOKEN + "é", TOKEN + "\x0bx"])
def test_a_wrong_token_is_not_shown(hub, fetch, monkeypatch, token):
    hub.publish("acme/web", FILES, access="gated")
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(CorpusmillError, match="HF_TOKEN") as raised:
        fetch()
    assert TOKEN not in str(raised.value)


def test_no_network(hub, fetch, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(CorpusmillError, match=r"can't be reached .*3 tries\)\. Check the network"):
            fetch()


def test_offline_mode_uses_the_cache_of_a_known_commit_only(hub, fetch, monkeypatch):
    commit = hub.publish("acme/web", FILES)
    fetch()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert column(fetch(revision=commit)) == TEXTS
    assert column(fetch()) == TEXTS
    Path("commits.json").unlink()
    with pytest.raises(CorpusmillError, match="HF_HUB_OFFLINE is set"):
        fetch()


def cached_bytes(hub):
    return sum(path.stat().st_size for path in hub.home.glob("assets/*/*/*/*/*/[0-9]*"))


def test_a_killed_fetch_downloads_only_what_is_missing(hub, fetch):
    texts = noise(2000, size=1000)
    files = shards("train-{}.parquet", {"text": texts}, 2)
    first, second = files.values()
    hub.publish("acme/web", files)
    hub.faults.append(Fault("stall", STORAGE + hashlib.sha1(second).hexdigest(), times=math.inf))
    write_params(Path.cwd(), {"sources.hub": {"web": {"dataset": "acme/web"}}})
    command, environment = [sys.executable, "-m", "stages.fetch", "web"], {"PYTHONPATH": str(ROOT)}
    with subprocess.Popen(command, env=os.environ | environment) as child:
        while child.poll() is None and cached_bytes(hub) < len(first):
            time.sleep(0.05)
        child.kill()
    hub.faults.clear()
    hub.log.clear()
    assert column(fetch()) == texts
    assert hub.served(first) == []
    assert sum(map(len, hub.served(second))) == len(second)


def test_a_fetch_that_stops_early_exits_with_status_0_every_time(hub, fetch):
    texts = noise(14_000, size=1000)
    hub.publish("acme/web", {"train.parquet": parquet({"text": texts}, rows_per_group=len(texts))})
    fetch(max_documents=10)
    for _ in range(2):
        # One row group, so the budget ends while later parts of it are still on their way.
        for blocks in hub.home.glob("assets/*/*/*/*/*/"):
            shutil.rmtree(blocks, ignore_errors=True)
        assert "Traceback" not in run_module(Path.cwd(), "stages.fetch", "web").stderr
    assert column(open_snapshot(Path("data/raw/web"))) == texts[:10]
