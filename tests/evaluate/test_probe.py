import csv
import json
import math
from pathlib import Path

import pytest
import torch

from corpusmill.core.errors import CorpusmillError
from stages import probe, quality, sft, shards, tokenizer, vocab_bundle
from tests.evaluate.conftest import SETTINGS, SMALL
from tests.helpers import (
    folder_bytes,
    make_snapshot,
    read_metrics,
    reference_encoder,
    run,
    run_stages,
    stored_texts,
    write_params,
)


def run_probe(artifact="data/quality_corpus.pt", *, changes=None, **settings):
    entry = {"artifact": artifact, "tokenizer": "data/tokenizer", "source": "speeches", **SMALL, **settings}
    write_params(Path(), SETTINGS | (changes or {}) | {"probe": {"p": entry}})
    probe.main("p")
    return read_metrics("probe_p")


def test_shuffled_tokens_score_worse_than_documents_beyond_the_spread(streams):
    scores = {}
    for shuffle in ("documents", "tokens"):
        write_params(streams, SETTINGS | {"quality.shuffle": shuffle})
        quality.main()
        scores[shuffle] = run_probe(steps=200, batch_size=16, width=32, learning_rate=0.01)
    documents, tokens = scores["documents"], scores["tokens"]
    assert tokens["bits_per_byte"] - documents["bits_per_byte"] > 3 * (tokens["spread"] + documents["spread"])
    assert documents["spread"] > 0
    assert tokens["scored"] == documents["scored"]
    assert tokens["training"]["tokens"] == documents["training"]["tokens"] == 200 * 16 * 16
    assert tokens["training"]["documents"]["dropped"]["shares_scored_text"] > 0


def test_an_untrained_model_needs_the_bits_of_a_blind_guess(streams, prose):
    write_params(streams, SETTINGS | {"tokenizer.vocab_size": 400})
    tokenizer.main()
    write_params(streams, {"shards.pretrain.validation_tokens": 0})
    shards.main("pretrain")
    metrics = run_probe("data/shards/pretrain", learning_rate=1e-9, scored_bytes=20_000)
    texts = [text[:2000] for text in prose[: metrics["scored"]["documents"]]]
    tokens = sum(len(reference_encoder(streams / "data/tokenizer")(text)) for text in texts)
    size = len("".join(texts).encode())
    assert metrics["scored"] == {
        "documents": len(texts),
        "bytes": size,
        "tokens": tokens,
        "changed_by_tokenizer": 0,
    }
    assert metrics["bits_per_byte"] == pytest.approx(tokens * math.log2(400) / size, rel=0.01)
    with Path("metrics/probe_p_loss.csv").open() as file:
        curve = list(csv.DictReader(file))
    assert [int(point["tokens"]) for point in curve] == [64, 128]
    assert float(curve[0]["loss"]) == pytest.approx(math.log(400), rel=0.01)


def test_every_kind_of_artifact_is_read_and_loses_the_scored_documents(streams):
    formats = ("nanogpt", "llmc", "megatron")
    entry = {"source": "speeches", "tokenizer": "data/tokenizer", "shard_tokens": 30_000}
    changes = {"shards": {name: entry | {"format": name} for name in formats}, "corpus.rows": None}
    changes |= {"windows.tokenizer": "data/tokenizer", "holdout": {"test_rows": 2, "train_rows": 20}}
    write_params(streams, SETTINGS | changes | {"sft": None})
    run_stages(streams, "holdout test", "holdout train", "corpus", *(f"shards {name}" for name in formats))
    torch.save(torch.load("data/communication_corpus.pt").long(), "mine.pt")
    aside = len(stored_texts("data/set_aside/test/speeches"))
    read = dict.fromkeys(["data/corpus_300k.npz", *(f"data/shards/{name}" for name in formats)], 200 - aside)
    read |= {"data/communication_corpus.pt": 200, "mine.pt": 200, "data/train_tokens.npz": 20}
    for artifact, documents in read.items():
        metrics = run_probe(artifact, changes=changes, steps=1, batch_size=256, context=32, seeds=10)
        scored = metrics["scored"]["documents"] - (0 if artifact.endswith(".pt") else aside)
        assert scored > 0
        expected = {"read": documents, "kept": documents - scored, "dropped": {"shares_scored_text": scored}}
        assert metrics["training"]["documents"] == expected, artifact


@pytest.mark.parametrize("template", ["chatml", "tags"])
def test_a_scored_chat_of_short_turns_is_kept_out_of_chat_data(workspace, prose, template):
    chats = [
        [
            {"role": role, "content": " ".join(words[5 * turn : 5 * turn + 5]), "train": role == "assistant"}
            for turn, role in enumerate(["user", "assistant"] * 2)
        ]
        for words in (text.split()[40:] for text in prose[:30])
    ]
    make_snapshot(workspace / "data/raw/speeches", prose[:30])
    make_snapshot(workspace / "data/raw/chats", ["\n".join(t["content"] for t in c) for c in chats], chats)
    markers = ["<|eos|>", "<|unk|>", "<|im_start|>", "<|im_end|>", "<|user|>", "<|assistant|>", "<|end|>"]
    changes = {"sft.template": template, "sft.validation_fraction": 0.0, "tokenizer.special_tokens": markers}
    write_params(workspace, SETTINGS | changes)
    tokenizer.main()
    sft.main()
    metrics = run_probe("data/sft", source="chats", scored_bytes=500, steps=20)
    scored = metrics["scored"]["documents"]
    expected = {"read": 30, "kept": 30 - scored, "dropped": {"shares_scored_text": scored}}
    assert metrics["training"]["documents"] == expected


def test_the_result_is_the_same_at_any_worker_count(streams, monkeypatch):
    results = []
    for workers in ("1", "3"):
        monkeypatch.setenv("CORPUSMILL_WORKERS", workers)
        run_probe(steps=10, seeds=3)
        results.append(folder_bytes(streams / "metrics"))
    assert results[0] == results[1]


def test_a_lossy_tokenizer_and_a_small_artifact_are_pointed_out(streams, capsys):
    changes = {"vocab_bundle.vocab_size": 100, "shards.pretrain.tokenizer": "data/vocab_bundle"}
    write_params(
        streams, changes | {"shards.pretrain.train_tokens": 500, "shards.pretrain.validation_tokens": 0}
    )
    vocab_bundle.main()
    shards.main("pretrain")
    metrics = run_probe("data/shards/pretrain", tokenizer="data/vocab_bundle", source="docs", steps=50)
    assert metrics["scored"]["changed_by_tokenizer"] == metrics["scored"]["documents"]
    assert metrics["training"]["tokens"] == 50 * 4 * 16 and metrics["training"]["passes"] > 1
    warnings = capsys.readouterr().err
    assert "costs no bits" in warnings and "smaller than the budget" in warnings


def test_mistakes_name_their_setting(streams):
    torch.save(torch.tensor([5, 50_000] * 50), "foreign.pt")
    write_params(streams, {"shards.pretrain.validation_tokens": 0})
    shards.main("pretrain")
    wrong_tokenizer = {"tokenizer": "data/pretrained/gpt2"}
    torch.save(torch.load("data/communication_corpus.pt")[:200].clone(), "scored.pt")
    for settings, message in [
        (wrong_tokenizer, "probe.p.tokenizer is data/pretrained/gpt2, but another"),
        (wrong_tokenizer | {"artifact": str(streams / "data/quality_corpus.pt")}, "but another"),
        (wrong_tokenizer | {"artifact": "data/shards/pretrain"}, "but another"),
        ({"artifact": "foreign.pt"}, "Set probe.p.tokenizer to the one that made it"),
        ({"artifact": "scored.pt"}, "0 tokens left to train on"),
        ({"seeds": 1}, "probe.p.seeds is 1"),
        ({"width": 40}, "multiple of 16"),
    ]:
        with pytest.raises(CorpusmillError, match=message):
            run_probe(**settings)
    assert not Path("metrics/probe_p_info.json").exists()


def test_experiments_switch_the_probe_on_vary_it_and_are_ranked_by_it(project):
    entry = {"artifact": "data/shards/pretrain", "tokenizer": "data/tokenizer", "source": "speeches", **SMALL}
    switch_on = "+probe.p={" + ",".join(f"{key}:{value}" for key, value in entry.items()) + "}"
    for name, setting in [("brief", switch_on), ("longer", "probe.p.steps=40")]:
        run(project, "dvc", "exp", "run", "probe@p", "--name", name, "--set-param", setting)
    table = run(project, "dvc", "exp", "show", "--csv", "--sort-by", "bits_per_byte").stdout
    rows = list(csv.DictReader(table.splitlines()))
    assert [row["Experiment"] for row in rows if row["Experiment"]] == ["longer", "brief"]
    plots = json.loads(run(project, "dvc", "plots", "diff", "brief", "longer", "--json").stdout)["data"]
    (curve,) = plots["metrics/probe_p_loss.csv"]
    assert {point["rev"] for point in curve["content"]["data"]["values"]} == {"brief", "longer"}
    assert curve["content"]["encoding"]["x"]["field"] == "tokens"
