"""The `pretrained` stage, through the real client against a loopback Hub."""

import hashlib
from pathlib import Path

import pytest
from huggingface_hub import constants
from tokenizers import Tokenizer, models

from corpusmill.core.errors import CorpusmillError
from stages import pretrained
from tests.helpers import folder_bytes, read_metrics, write_params
from tests.hub.conftest import hub  # noqa: F401
from tests.hub.standin import Fault

FOLDER = Path("data/pretrained/tiny")


def tokenizer_files(*words):
    definition = Tokenizer(models.WordLevel({word: token for token, word in enumerate(words)}, words[0]))
    return {"tokenizer.json": definition.to_str().encode(), "tokenizer_config.json": b"{}"}


FILES = tokenizer_files("a", "b")


@pytest.fixture
def server(hub, monkeypatch):  # noqa: F811
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    hub.first = hub.publish("acme/tiny", FILES | {"model.safetensors": b"weights", "model.py": b"code"})
    return hub


def download(**settings):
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
        "tokenizer_sha256": hashlib.sha256(FILES["tokenizer.json"]).hexdigest(),
        "vocab_size": 2,
    }
    assert not [entry for entry in server.log if "/model." in entry.route]
    assert download() == newer
    assert read_metrics("pretrained_tiny")["commit"] == latest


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
        ({"repo": "acme/none"}, "there is no model acme/none. Correct pretrained.tiny.repo"),
        ({"repo": "acme/private"}, "set HF_TOKEN if it is private"),
        ({"repo": "acme/gated"}, "acme/gated is gated"),
        ({"repo": "acme/weights"}, "has no tokenizer.json"),
        ({"revision": "v9"}, "has no revision v9. Set pretrained.tiny.revision"),
        ({"revision": "f" * 40}, "has no revision fff"),
    ],
)
def test_a_wrong_name_is_a_clear_error(server, settings, message):
    server.publish("acme/private", FILES, access="private")
    server.publish("acme/gated", FILES, access="gated")
    server.publish("acme/weights", {"config.json": b"{}"})
    with pytest.raises(CorpusmillError, match=message):
        download(**settings)
    assert not FOLDER.exists()


def test_a_hub_that_stays_down_is_a_clear_error(server):
    server.faults.append(Fault(503, times=float("inf")))
    with pytest.raises(CorpusmillError, match=r"acme/tiny can't be downloaded .* Check the network"):
        download()


def test_offline_a_cached_tokenizer_is_used_and_another_is_a_clear_error(server, monkeypatch):
    download()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert download() == download(revision=server.first) == FILES
    with pytest.raises(CorpusmillError, match="HF_HUB_OFFLINE is set"):
        download(repo="acme/other")
