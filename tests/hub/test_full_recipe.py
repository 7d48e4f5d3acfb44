"""recipes/full.yaml, with smaller budgets, through `dvc repro` against the stand-in."""

import json

import numpy as np

from tests.helpers import run
from tests.hub.repositories import publish_full_recipe
from tests.hub.standin import StandInHub
from tests.projects import copy_project

SMALLER = {
    "sources.hub.openwebtext.max_documents": 340,
    "sources.hub.openwebtext.shuffle.buffer": 30,
    "sources.hub.fineweb_edu.max_documents": 50,
    "sources.hub.fineweb_10bt.max_documents": 80,
    "sources.hub.smoltalk.max_documents": 50,
    "tokenizer.documents": 40,
    "tokenizer.vocab_size": 600,
    "vocab_bundle.vocab_size": 200,
    "vocab_bundle.bpe_train_chars": 30_000,
    "vocab_bundle.final_token_budget": 30_000,
    "holdout.test_rows": 5,
    "holdout.train_rows": 10,
    "corpus.rows": 300,
    "held_out": {"openwebtext": 6, "fineweb_edu": 2},
}


def test_the_full_recipe_builds_its_corpus_from_the_hub(tmp_path, prose):
    project = copy_project(tmp_path / "project", SMALLER, recipe="full")
    chats = [
        [{"role": "user", "content": text[:100]}, {"role": "assistant", "content": text[100:400]}]
        for text in prose[:60]
    ]
    run(project, "python", "-m", "corpusmill", "sync")
    run(project, "dvc", "repro", "pretrained@gpt2")  # the real tokenizer, which the stand-in lacks
    with StandInHub() as hub:
        publish_full_recipe(
            hub, openwebtext=prose[:400], fineweb=prose[400:500], fineweb_sample=prose[500:], chats=chats
        )
        run(project, "dvc", "repro", env=hub.environment(tmp_path / "huggingface"))

    def metrics(stage):
        return json.loads((project / "metrics" / f"{stage}_info.json").read_text())

    assert np.load(project / "data/corpus_300k.npz")["tokens"].shape == (300, 128)
    corpus = metrics("corpus")
    assert (corpus["dataset"], corpus["seed"], corpus["shuffle_buffer"]) == ("Skylion007/openwebtext", 42, 30)
    assert metrics("fetch_fineweb_10bt")["commit"] == hub.repos["HuggingFaceFW/fineweb-edu"].refs["main"]
    assert metrics("fetch_smoltalk")["kept"] == 50
