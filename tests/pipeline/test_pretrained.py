"""The `pretrained` stage, through the real client against a loopback Hub."""

import json
import shutil
import threading
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub import constants
from tokenizers import Tokenizer, models
from tokenizers.pre_tokenizers import ByteLevel

from corpusmill.core.errors import CorpusmillError
from corpusmill.hub.models import download_model
from stages import pretrained
from tests.helpers import folder_bytes, read_metrics, write_params
from tests.hub.conftest import hub  # noqa: F401
from tests.hub.standin import Fault

CACHES_LISTINGS = hasattr(huggingface_hub, "get_cached_repo_tree")
FOLDER = Path("data/pretrained/tiny")


def tokenizer_files(*words):
    definition = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, words[0]))
    return {"tokenizer.json": definition.to_str().encode(), "tokenizer_config.json": b"{}"}


FILES = tokenizer_files("a", "b")


@pytest.fixture
def server(hub):  # noqa: F811
    hub.first = hub.publish("acme/tiny", FILES | {"model.safetensors": b"weights", "model.py": b"code"})
    return hub


def download(**settings):
    Path("commits.json").unlink(missing_ok=True)
    write_params(Path(), {"pretrained.tiny": {"repo": "acme/tiny"} | settings})
    pretrained.main("tiny")
    return folder_bytes(FOLDER)


def test_only_the_tokenizer_of_the_pinned_commit_is_fetched(server):
    newer = tokenizer_files("a", "b", "c")
    latest = server.publish("acme/tiny", newer)
    assert download(revision=server.first) == FILES
    assert read_metrics("pretrained_tiny") == {
        "repo": "acme/tiny",
        "commit": server.first,
        "vocab_size": 2,
    }
    assert not [entry for entry in server.log if "/model." in entry.route]
    assert download() == newer
    assert read_metrics("pretrained_tiny")["commit"] == latest


@pytest.mark.skipif(not CACHES_LISTINGS, reason="it caches no listing")
def test_a_cached_commit_needs_no_client_until_a_file_is_lost(server, monkeypatch):
    download(revision=server.first)
    with monkeypatch.context() as patched:
        patched.delattr("corpusmill.hub.models._download")
        assert download(revision=server.first) == FILES
    (server.home / "hub/models--acme--tiny/snapshots" / server.first / "tokenizer.json").unlink()
    assert download(revision=server.first) == FILES


@pytest.mark.parametrize("route", ["/revision/", "/tree/", "^HEAD ", "^GET .*/resolve/"])
@pytest.mark.parametrize("kind", [429, 500, "drop"])
def test_a_passing_fault_on_any_route_is_waited_out(server, kind, route):
    server.faults.append(fault := Fault(kind, route, times=2))
    assert download() == FILES
    assert fault.times == 0


def test_a_passing_fault_does_not_give_a_branchs_older_commit(server):
    download()
    newer = tokenizer_files("a", "b", "c")
    server.publish("acme/tiny", newer)
    server.faults.append(Fault(500, "/revision/"))
    assert download() == newer


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"repo": "acme/none"}, "pretrained.tiny names acme/none, which is not on the Hub"),
        ({"repo": "acme/private"}, "If it is private, set HF_TOKEN"),
        ({"repo": "acme/gated"}, "acme/gated, which is gated"),
        ({"repo": "acme/weights"}, "has no tokenizer.json"),
        ({"revision": "v9"}, "pretrained.tiny.revision is v9, but acme/tiny has no such"),
        ({"revision": "f" * 40}, "revision is f+, but acme/tiny has no such"),
    ],
)
def test_a_wrong_name_is_a_clear_error(server, settings, message):
    server.publish("acme/private", FILES, access="private")
    server.publish("acme/gated", FILES, access="gated")
    server.publish("acme/weights", {"config.json": b"{}"})
    with pytest.raises(CorpusmillError, match=message):
        download(**settings)
    assert not FOLDER.exists()


def test_a_recorded_commit_holds_though_the_branch_has_moved(server):
    download()
    server.publish("acme/tiny", tokenizer_files("a", "b", "c"))
    server.log.clear()
    pretrained.main("tiny")
    assert folder_bytes(FOLDER) == FILES
    assert server.log == [] or not CACHES_LISTINGS


def test_vocab_and_merges_are_fetched_only_where_there_is_nothing_else(server):
    vocab = {character: token for token, character in enumerate([*ByteLevel.alphabet(), "ab"])}
    parts = {"vocab.json": json.dumps(vocab).encode(), "merges.txt": b"a b\n"}
    server.publish("acme/both", FILES | parts)
    server.publish("acme/parts", parts)
    assert (download(repo="acme/both"), download(repo="acme/parts")) == (FILES, parts)
    assert read_metrics("pretrained_tiny")["vocab_size"] == 257


def test_a_rate_limit_on_a_branch_is_waited_out(server, monkeypatch):
    server.faults.append(Fault(429, "/revision/", headers={"RateLimit": '"api";r=0;t=199'}))
    waits, wait = [], threading.Event.wait
    monkeypatch.setattr(
        threading.Event, "wait", lambda self, s=None: waits.append(s) if s == 200 else wait(self, s)
    )
    assert download() == FILES
    assert waits == [200]


@pytest.mark.parametrize("most_held", [1, 1 << 20])
def test_a_model_gives_the_chosen_files_only(server, monkeypatch, most_held):
    monkeypatch.setattr("corpusmill.hub.client._MOST_BYTES_HELD", most_held)
    commit = server.publish("acme/big", {"a[1].safetensors": b"weights", "a1.safetensors": b"other"})
    folder, found = download_model("acme/big", "main", lambda names: names[-1:], setting="x")
    assert (folder_bytes(folder), found) == ({"a[1].safetensors": b"weights"}, commit)


def test_a_hub_that_stays_down_is_a_clear_error(server):
    server.faults.append(Fault(503, times=float("inf")))
    with pytest.raises(CorpusmillError, match=r"can't be reached .HTTP 503, 10 tries.. Check the network"):
        download()


def test_offline_a_cached_tokenizer_is_used_and_another_is_a_clear_error(server, monkeypatch):
    download()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert download() == download(revision=server.first) == FILES
    # `from_pretrained` leaves no listing in the cache.
    shutil.rmtree(server.home / "hub/models--acme--tiny/trees", ignore_errors=True)
    assert download() == FILES
    with pytest.raises(CorpusmillError, match="HF_HUB_OFFLINE is set"):
        download(repo="acme/other")
