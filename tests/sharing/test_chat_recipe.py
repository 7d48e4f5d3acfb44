"""`init` fits the `chat` recipe to the chats and the model, and docs/guides/chats.md runs as written."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from corpusmill import Project
from corpusmill.project import revisions
from corpusmill.project.editing import load
from corpusmill.project.history import flatten
from corpusmill.settings.params import load_params
from tests.helpers import ROOT, folder_bytes, read_metrics, write_jsonl
from tests.hub.conftest import hub  # noqa: F401
from tests.tiny_models import CONTEXT, chat, swapped, toy_chats

QUESTION = "A miller has three sacks of flour and sells half of each of them, so how many sacks are left?"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    write_jsonl(Path("chats/good.jsonl"), toy_chats(40))


def test_the_guide_runs_as_written(chat_model, command, monkeypatch, tmp_path):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    page = (ROOT / "docs/guides/chats.md").read_text("utf-8").replace("count: 1000", "count: 30")
    page = page.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(chat_model))
    blocks = {kind: re.findall(rf"```{kind}\n(.*?)```", page, re.DOTALL) for kind in ("sh", "yaml", "python")}
    init, *building, training = "".join(blocks["sh"]).splitlines()
    assert len(building) == 3 and training == "python train.py"

    rows = toy_chats(80)
    refusal = chat("Help me.", "I'm sorry, but I can't help with that.")
    write_jsonl(Path("chats/bad.jsonl"), [rows[0], *swapped(rows[40:60]), refusal, chat(QUESTION, "Half.")])
    pairs = zip(rows[60:], swapped(rows[60:]), strict=True)
    write_jsonl(
        Path("chats/pairs.jsonl"), [{"chosen": a["messages"], "rejected": b["messages"]} for a, b in pairs]
    )
    write_jsonl(Path("test.jsonl"), [{"text": QUESTION}])
    files = " ".join(sorted(map(str, Path("chats").iterdir())))
    status, said, warned = command(*shlex.split(init.replace("chats/*", files))[1:])
    assert not status and not warned and "`refusals: keep`" in said

    settings = Path("params.yaml").read_text().replace("count: 1000", "count: 30")
    settings = re.sub(r"# (?=benchmark:|decontaminate:|selected:|chat_sets:|  )", "", settings)
    Path("params.yaml").write_text(settings.replace("{chats: 1.0}", "{best: 1.0}", 1))
    assert flatten(load(blocks["yaml"][0])).items() <= flatten(load(Path("params.yaml").read_text())).items()

    for line in [*building, "corpusmill verify"]:
        status, said, warned = command(*shlex.split(line)[1:])
        assert not status and "Lost" not in said and "WARNING" not in said, said + warned
        assert "warning" not in warned
    assert not Path("data/tokenizer").exists()
    dropped = read_metrics("curate_chats")["dropped"]
    assert dropped == {"exact_duplicate": 1, "refusal": 1, "contaminated": 1}
    best = [(document.file, document.line) for document in Project().documents("best")]
    assert len(best) == 30 and not {("chats/bad.jsonl", line) for line in range(2, 22)} & set(best)

    write_jsonl(Path("chats/good.jsonl"), toy_chats(41))
    refusal = command("compare", "chats", "sft", "--model", chat_model)[0]
    assert "raw/chats is stale, so this would measure old data" in refusal

    exec(blocks["python"][0], {})
    stages = [load_file(Path(each, "model.safetensors")) for each in (chat_model, "after-sft", "after-dpo")]
    first, second, third = (weights["lm_head.weight"] for weights in stages)
    assert not torch.equal(first, second) and not torch.equal(second, third)


def test_each_input_of_any_kind_is_a_source_and_all_are_cleaned_together(command):
    Path("null.jsonl").touch()
    data = ["chats", "null.jsonl", "--data", "org/good", "s3://bucket/good", "--data", "chats"]
    assert not command("init", "p", "--recipe", "chat", "--data", *data)[0]
    sources = load_params(Path("p/params.yaml")).sources
    assert sources.curated["chats"].source == ["my_chats", "null", "good", "good_2"]
    assert (sources.hub["good"].dataset, sources.remote["good_2"].url) == ("org/good", "s3://bucket/good")


@pytest.mark.parametrize("typed", ["acme/chat", "https://huggingface.co/acme/chat"])
def test_a_published_model_brings_its_tokenizer(hub, chat_model, command, monkeypatch, typed):  # noqa: F811
    hub.publish("acme/chat", folder_bytes(chat_model))
    monkeypatch.setattr(revisions, "installed_version", lambda library: None)
    _, said, warned = command("init", "p", "--model", typed)
    assert "chat template of acme/chat" in said and "sft needs the extra `chat`" in said and not warned
    params = load_params(Path("p/params.yaml"))
    assert (params.pretrained["model"].repo, params.sft.tokenizer) == ("acme/chat", "data/pretrained/model")
    assert (params.tokenizer, params.sft.calls, params.sft.reasoning) == (None, "as_text", "as_text")
    assert params.sft.block_size == CONTEXT - 1


def test_a_model_that_cannot_be_fetched_yet_is_named(hub, command):  # noqa: F811
    status, _, warned = command("init", "p", "--model", "acme/absent")
    assert not status and "acme/absent can't be fetched yet" in warned


def test_a_model_with_only_the_markers_gets_chatml(chat_model, command):
    shutil.copytree(chat_model, "base", ignore=shutil.ignore_patterns("*.jinja"))
    assert "base has no chat template. The chats get `chatml`" in command("init", "p", "--model", "base")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "gpt2"], "--model is gpt2, which has no chat template"),
        (["--model", "chats"], "chats is not a tokenizer"),
        (["--model", "chats/typo"], "which is no folder"),
        (["--model", "gpt2/tokenizer.json"], "which is no folder"),
        (["--model", "gpt2", "--recipe", "pretrain"], "takes no --model. Leave it out, or choose chat."),
    ],
)
def test_a_model_that_cannot_serve_writes_nothing(gpt2, command, arguments, message):
    shutil.copytree(gpt2, "gpt2")
    assert message in command("init", "p", "--data", "chats", *arguments)[0]
    assert not Path("p").exists()


def test_the_folder_may_follow_one_value_of_a_flag(command):
    assert "Name the project's folder first" in command("init", "--data", "chats")[0]
    assert not command("init", "--data", "chats", "p")[0]
    assert load_params(Path("p/params.yaml")).sources.local["text"].path == str(Path("chats").absolute())
