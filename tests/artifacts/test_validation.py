"""What a set is scored on has been through its own steps, and nothing trains on it."""

import json
import random
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer

from corpusmill.artifacts.open import open_artifact
from corpusmill.core.errors import CorpusmillError
from corpusmill.export.run import export
from corpusmill.project import checks
from corpusmill.settings.params import load_params
from corpusmill.verify.run import verify
from tests.helpers import read_metrics, run_stages, stored_texts, write_jsonl

GPT2, END = "data/pretrained/gpt2", 50256
WORDS = {
    "farm": "wheat barn cow field plough hay sheep gate milk corn",
    "sea": "ship wave sail harbour fish salt deck storm tide rope",
}


def letters(topic, count, seed=0):
    """Texts of 21 words, in the middle of which is an address."""
    choose = random.Random(f"{topic}{seed}").choices
    halves = ([" ".join(choose(WORDS[topic].split(), k=10)) for _ in "ab"] for _ in range(count))
    return [f"{first} {topic}{number}@example.com {last}" for number, (first, last) in enumerate(halves)]


def masked(text):
    return " ".join("[EMAIL]" if "@" in word else word for word in text.split())


def build(texts, *stages, sources=None, local=None, **sections):
    for name, own in texts.items():
        write_jsonl(Path(f"{name}.jsonl"), [{"text": text} for text in own])
    local = {name: {"path": f"{name}.jsonl", **(local or {})} for name in texts}
    Path("params.yaml").write_text(json.dumps({"sources": {"local": local, **(sources or {})}, **sections}))
    run_stages(Path(), *(f"ingest {name}" for name in texts), *stages)


def shard_set(source, **settings):
    return {"one": {"source": source, "tokenizer": GPT2, "format": "megatron", **settings}}


def shard_texts():
    decode, found = (
        Tokenizer.from_file(f"{GPT2}/tokenizer.json").decode,
        open_artifact(Path("data/shards/one")),
    )
    parts = found.splits | {f"held_out/{name}": part for name, part in found.held_out.items()}
    return {
        name: [decode(ids[:-1]) for batch in part.batches(END) for ids in batch.to_lists()]
        for name, part in parts.items()
    }


def failures():
    return [each for each in verify(load_params(), ["raw", "shards"]) if each.status == "failed"]


@pytest.mark.parametrize("mixed", [False, True])
def test_held_out_text_is_scored_as_the_set_masks_it(workspace, mixed):
    texts = {"mail": letters("farm", 60), "other": letters("sea", 20), "exam": letters("sea", 3, seed=1)}
    sources = {
        "mixed": {"blend": {"sources": {"mail": 1}}} if mixed else {},
        "curated": {"clean": {"source": "blend" if mixed else "mail", "mask_emails": True}},
    }
    stages = ["held_out", *["mix blend"] * mixed, "curate clean", "shards one"]
    held_out = {"mail": 10, "other": 5, "exam": None}
    build(texts, *stages, sources=sources, held_out=held_out, shards=shard_set("clean"))
    found, held = shard_texts(), list(map(masked, stored_texts("data/held_out/mail")))
    assert found["val"] == found["held_out/mail"] == held and len(held) == 10
    assert sorted(found["train"] + held) == sorted(map(masked, texts["mail"]))
    assert (found["held_out/other"], found["held_out/exam"]) == (
        stored_texts("data/held_out/other"),
        texts["exam"],
    )
    assert failures() == []


def test_a_benchmark_is_no_validation_part(workspace, capsys):
    texts, held_out = {"mail": letters("farm", 80), "exam": letters("sea", 3)}, {"exam": None}
    build(texts, "held_out", "shards one", held_out=held_out, shards=shard_set("mail", format="nanogpt"))
    assert "val" not in shard_texts() and "has no validation part" in capsys.readouterr().err
    assert failures() == []
    with pytest.raises(CorpusmillError, match="validation"):
        build(texts, "shards one", held_out=held_out, shards=shard_set("mail", format="nanochat"))


@pytest.mark.parametrize("held_out", [{}, {"exam": None}, {"exam": 1}, {"mail": 1}])
def test_check_refuses_nanochat_unless_its_own_text_is_held_out(workspace, monkeypatch, held_out):
    monkeypatch.setattr(checks, "refuse_unsynced", lambda _: None)
    monkeypatch.setattr(checks, "_refuse_files_at_outputs", lambda _: None)
    sources = {"curated": {"clean": {"source": "mail"}}}
    shards = shard_set("clean", format="nanochat")
    pretrained = {"gpt2": {"repo": "openai-community/gpt2"}}
    build(
        {"mail": ["a"], "exam": ["b"]},
        sources=sources,
        held_out=held_out,
        shards=shards,
        pretrained=pretrained,
    )
    refusal = pytest.raises(CorpusmillError, match="validates on the last file")
    with nullcontext() if "mail" in held_out else refusal:
        checks.refuse_known_faults(load_params())


def test_a_book_in_one_row_is_refused_and_a_scrap_of_text_builds(workspace, prose, capsys):
    sections = {"held_out": {"book": "auto"}, "shards": shard_set("book", format="nanogpt")}
    with pytest.raises(CorpusmillError, match=r"held_out\.book can spare none .* section_chars"):
        build({"book": [" ".join(prose[:100])]}, "held_out", "shards one", **sections)
    build({"book": prose[:2]}, "held_out", "shards one", **sections)
    assert "has no validation part" in capsys.readouterr().err


@pytest.mark.parametrize("parent", ["pool", "blend"])
@pytest.mark.parametrize("tokens", [0, 400])
def test_a_selection_has_no_scored_text_and_validates_on_what_it_would_keep(workspace, parent, tokens):
    pool = [text for pair in zip(letters("farm", 150), letters("sea", 150), strict=True) for text in pair]
    sources = {
        "mixed": {"blend": {"sources": {"pool": 1}}},
        "selected": {"best": {"source": parent, "like": "good", "keep": 0.25}},
        "custom": {"loud": {"source": "best", "script": "loud.py"}},
    }
    Path("loud.py").write_text("def process(document):\n    return document.text.upper()\n")
    stages = ["held_out", "mix blend", "score best", "selected best", "custom loud", "shards one"]
    shards = shard_set("loud", validation_tokens=tokens)
    texts = {"pool": pool, "good": letters("sea", 40, seed=1)}
    build(texts, *stages, sources=sources, held_out={"pool": 40}, shards=shards)
    found, held = shard_texts(), stored_texts("data/held_out/pool")
    scored = stored_texts("data/set_aside/shards.one/pool") if tokens else held
    assert not {*held, *scored} & set(stored_texts("data/raw/best"))
    assert len(found["val"]) > 4 and all(" SEA" in text for text in found["val"])
    assert found["val"] == [text.upper() for text in scored if text.upper() in found["val"]]
    counts = read_metrics("selected_best")
    assert counts["dropped"]["low_score"] == counts["read"] - round(0.25 * counts["read"])
    assert counts["kept"] == len(stored_texts("data/raw/best")) == len(found["train"])
    assert failures() == []


def test_the_validation_part_of_a_mix_has_its_shares(workspace):
    texts = {"farm": letters("farm", 400), "sea": letters("sea", 400)}
    sources = {"mixed": {"blend": {"sources": {"farm": 3, "sea": 1}, "tokenizer": GPT2}}}
    build(
        texts, "mix blend", "shards one", sources=sources, shards=shard_set("blend", validation_tokens=1200)
    )
    origins = open_artifact(Path("data/shards/one")).splits["val"].origins.table().to_pylist()
    assert sum(each["tokens"] for each in origins if each["source"] == "farm") == pytest.approx(900, abs=45)
    assert not set(shard_texts()["val"]) & set(stored_texts("data/raw/blend"))
    assert failures() == []


def test_a_set_validates_on_the_source_that_it_names(workspace):
    mail, mine = letters("farm", 30), letters("sea", 4)
    texts = {"mail": [*mail, f"{mine[0]} Share this."], "mine": mine}
    build(texts, "shards one", shards=shard_set("mail", validation="mine"))
    assert shard_texts() == {"train": mail, "val": mine}
    assert [export(load_params(), name, Path(f"out_{name}")) for name in texts] == [
        {"train": 30},
        {"validation": 4},
    ]
    assert failures() == []


def test_another_shuffle_keeps_the_test_split_which_is_masked_like_the_corpus(workspace):
    sections = {
        "sources": {"curated": {"clean": {"source": "mail", "mask_emails": True}}},
        "windows": {"source": "clean", "tokenizer": GPT2, "seq_len": 22},
        "holdout": {"test_rows": 10, "train_rows": 5},
        "corpus": {},
    }
    splits, stages = [], ["curate clean", "holdout test", "holdout train", "corpus"]
    for seed in (1, 2):
        build({"mail": letters("farm", 200)}, *stages, local={"shuffle": {"seed": seed}}, **sections)
        splits.append(
            [np.load(f"data/{name}.npz")["tokens"].tolist() for name in ("test_tokens", "corpus_300k")]
        )
    (test, corpus), (same, shuffled) = splits
    assert test == same and corpus != shuffled and not any(row in corpus + shuffled for row in test)
    assert all("[EMAIL]" in text for text in Tokenizer.from_file(f"{GPT2}/tokenizer.json").decode_batch(test))
