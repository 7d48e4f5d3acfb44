"""Every output has the same bytes at any worker count and on a Ray cluster."""

import gzip
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path

import pytest

from corpusmill.core.errors import CorpusmillError
from corpusmill.core.parallel import ordered_map
from tests.cluster.disturbed_build import KILLED
from tests.helpers import ROOT, folder_bytes, make_snapshot, run, write_params
from tests.readers.crawling import page, response
from tests.readers.reading import jsonl

HERE = Path(__file__).parent
BUILD = HERE / "disturbed_build.py"
ISOLATED = ["unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
# Every budget ends inside a piece.
SETTINGS = {
    "sources.curated.clean": {"source": "speeches", "dedup": "near"},
    "sources.local.crawl": {"path": "pages.warc"},
    "sources.local.packed": {"path": "packed", "shuffle": {"seed": 1, "buffer": 40}},
    # On Linux, the same folder by a path that leads elsewhere in a worker.
    "sources.local.private": {"path": "/proc/self/cwd/packed" if sys.platform == "linux" else "packed"},
    "held_out": {"speeches": 5},
    "sources.mixed": {
        "blend": {
            "sources": {"speeches": 0.7, "chats": 0.3},
            "tokenizer": "data/pretrained/gpt2",
            "tokens": 90_001,
            "dedup": "near",
            "anneal": {"share": 0.1, "sources": {"chats": 1}},
        }
    },
    "sources.curated.web": {
        "source": "speeches",
        "language": "en",
        "dedup_lines": 2,
        "c4": "fineweb",
        "fineweb_quality": True,
        "dedup": "near",
    },
    "sources.selected": {
        "best": {"source": "web", "like": "chats", "keep": 0.5},
        "picked": {"source": "web", "like": "chats", "tokens": 9000, "tokenizer": "data/tokenizer"},
    },
    "sources.custom": {"loud": {"source": "speeches", "script": "loud.py"}},
    "tokenizer.vocab_size": 600,
    "tokenizer.documents": 251,
    "vocab_bundle.vocab_size": 200,
    "vocab_bundle.bpe_train_chars": 250_001,
    "vocab_bundle.final_token_budget": 150_001,
    "windows.source": "clean",
    "windows.tokenizer": "data/vocab_bundle",
    "holdout.test_rows": 21,
    "holdout.train_rows": 33,
    "corpus.rows": 203,
    "communication.tokenizer": "data/tokenizer",
    "quality.tokenizer": "data/tokenizer",
    "quality.sources": {"clean": 2},
    "sft.sources": {"chats": 1.5},
    "shards.pretrain.validation_tokens": 5001,
    "shards.pretrain.train_tokens": 120_001,
}
# One driver does both, since each costs the cluster new workers.
FROM_OUTSIDE = f"""
import runpy, sys
from corpusmill.core.edited import where
from corpusmill.core.parallel import ordered_map
sys.argv[1:] = ["", "curate clean"]
runpy.run_path("{BUILD.as_posix()}", run_name="__main__")
print(len(set(ordered_map(where, range(8)))))
"""
EDITED = """
import os, time, ray
def where(_):
    time.sleep(0.5)
    assert not os.path.exists("params.yaml")
    return ray.get_runtime_context().get_node_id()
"""


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, prose, gpt2):
    folder = tmp_path_factory.mktemp("inputs")
    shutil.copytree(gpt2, folder / "data/pretrained/gpt2")
    write_params(folder, SETTINGS)
    (folder / "loud.py").write_text("def process(document):\n    return document.text.upper()\n")
    (folder / "pages.warc").write_bytes(b"".join(response(page(f"<p>{text}</p>")) for text in prose[:50]))
    (folder / "packed").mkdir()
    for index in range(3):
        rows = jsonl({"text": text} for text in prose[index::3])
        (folder / f"packed/{index}.jsonl.gz").write_bytes(gzip.compress(rows.encode(), 1))
    chats = [
        [
            {"role": "user", "content": text[:99], "train": False},
            {"role": "assistant", "content": text, "train": True},
        ]
        for text in prose[:200]
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("corpusmill.core.snapshots.PIECE_BYTES", 60_000)
        make_snapshot(
            folder / "data/raw/speeches", [*prose[:300], *(f"By me. {text}" for text in prose[:30])]
        )
        make_snapshot(folder / "data/raw/chats", prose[:200], chats)
    return folder


def outputs(project):
    return folder_bytes(project / "data") | folder_bytes(project / "metrics")


def build_locally(inputs, project, workers):
    shutil.copytree(inputs, project)
    run(project, sys.executable, BUILD, env={"CORPUSMILL_WORKERS": str(workers), "PYTHONPATH": str(ROOT)})
    return outputs(project)


@pytest.fixture(scope="module")
def with_one_worker(inputs, tmp_path_factory):
    built = build_locally(inputs, tmp_path_factory.mktemp("one") / "project", 1)
    assert {"raw/blend/_dropped.jsonl", "held_out/speeches/_snapshot.json"} < built.keys()
    assert {"raw/blend/_set_aside/_snapshot.json", "set_aside/test/clean/_snapshot.json"} < built.keys()
    assert {"corpus_300k.npz", "sft/train/mask.npy", "shards/pretrain/train.bin"} < built.keys()
    return built


def test_more_workers_change_no_byte(inputs, with_one_worker, tmp_path):
    assert build_locally(inputs, tmp_path / "project", 3) == with_one_worker


def can_isolate():
    tools = shutil.which("unshare") and shutil.which("ip")
    return tools and subprocess.run([*ISOLATED, "true"], capture_output=True).returncode == 0


def test_a_cluster_that_loses_workers_changes_no_byte(inputs, with_one_worker, tmp_path):
    if not os.environ.get("CI") and not can_isolate():
        pytest.skip("a test cluster needs `ip`, `unshare` and the right to make namespaces")
    project, graves = shutil.copytree(inputs, tmp_path / "project"), tmp_path / "graves"
    graves.mkdir()
    # A module that only this project's copy of the package has.
    for package in ("corpusmill", "stages"):
        shutil.copytree(ROOT / package, project / package)
    (project / "corpusmill/core/edited.py").write_text(EDITED)
    (project / "outside.py").write_text(FROM_OUTSIDE)
    shutil.copytree(inputs / "data", tmp_path / "private")
    outside = "export CORPUSMILL_RAY_ADDRESS=ray://127.0.0.1:10001"
    # The stage sees another folder at the path where the workers see the project's data.
    unshared = f'unshare --mount sh -c "mount --bind {tmp_path}/private data && python outside.py"'
    remembered = "CORPUSMILL_MEMO=1GB python -m stages.tokenizer"
    script = f"python {BUILD} {graves} && {outside} && {remembered} && {unshared}"
    memo = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "PYTHONPATH": str(project)}
    with tempfile.TemporaryDirectory() as short:  # Ray's socket paths have a length limit
        env = {"RAY_TMPDIR": short, "CORPUSMILL_RAY_ADDRESS": "127.0.0.1:6379", **memo}
        result = run(project, *ISOLATED, sys.executable, HERE / "two_nodes.py", script, env=env)
    assert outputs(project) == with_one_worker
    assert folder_bytes(tmp_path / "private/raw/clean") == folder_bytes(project / "data/raw/clean")
    assert result.stderr.count("Not every Ray node can write") == 1
    # One machine finds all that the workers have remembered. A second thread would read past the budget.
    alone = memo | {"CORPUSMILL_MEMO": "1GB", "CORPUSMILL_WORKERS": "1"}
    again = run(project, sys.executable, "-m", "stages.tokenizer", env=alone)
    assert re.search(r"tokenizer: (\d+) of \1 pieces of work were remembered", again.stderr)
    runs = Counter((graves / "tasks.txt").read_text().split())
    assert runs - Counter(set(runs)) == Counter((graves / kind).read_text() for kind in KILLED)
    assert re.findall(r"(\w+) read packed/.* here", result.stdout) == ["private"] * 3
    assert re.findall(r"(\w+): a Ray worker can't reach packed/0", result.stderr) == ["private"]
    assert result.stdout.split()[-1] == "2"  # both nodes worked, also for a driver outside the cluster


@pytest.mark.parametrize("address", ["127.0.0.1:{port}", "ray://127.0.0.1:{port}", "local", "auto"])
def test_an_unreachable_cluster_is_a_clear_error(monkeypatch, address):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        monkeypatch.setenv("CORPUSMILL_RAY_ADDRESS", address.format(port=unused.getsockname()[1]))
        with pytest.raises(CorpusmillError, match=r"CORPUSMILL_RAY_ADDRESS is .* unset it"):
            list(ordered_map(abs, [1]))


def test_a_server_that_is_not_ray_is_a_clear_error(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:

        def answer():
            with server.accept()[0] as connection:
                connection.recv(99)
                connection.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

        threading.Thread(target=answer, daemon=True).start()
        monkeypatch.setenv("CORPUSMILL_RAY_ADDRESS", f"127.0.0.1:{server.getsockname()[1]}")
        with pytest.raises(CorpusmillError, match="not Ray"):
            list(ordered_map(abs, [1]))
