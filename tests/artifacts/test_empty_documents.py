"""A vocab bundle folds text in another script to nothing. Such a document leaves no bare delimiter."""

from pathlib import Path

import numpy as np
import pytest
import torch

from corpusmill.ascii.bundle import load_bundle
from corpusmill.core.errors import CorpusmillError
from stages import communication, quality, shards, vocab_bundle
from tests.helpers import make_snapshot, read_metrics, write_params

END = 2
FOREIGN = ["日本語" * 20, "Привет " * 10]


@pytest.fixture
def bundle(tmp_path, monkeypatch, prose):
    monkeypatch.chdir(tmp_path)
    make_snapshot(Path("data/raw/speeches"), prose[:5])
    sections = ("communication", "quality", "shards.pretrain")
    changes = {f"{section}.tokenizer": "data/vocab_bundle" for section in sections}
    changes |= {"communication.sources": {"chats": 1}, "quality.sources": {"chats": 1}}
    changes |= {"shards.pretrain.source": "chats", "shards.pretrain.validation_tokens": 0}
    write_params(tmp_path, changes | {"vocab_bundle.vocab_size": 100, "quality.shuffle": "none"})
    vocab_bundle.main()
    return load_bundle("data/vocab_bundle")


def test_they_are_dropped_and_counted(bundle, prose):
    make_snapshot(Path("data/raw/chats"), [FOREIGN[0], prose[0], FOREIGN[1], prose[1]])
    first, second = ([*bundle.encode(text), END] for text in prose[:2])
    communication.main()
    quality.main()
    shards.main("pretrain")
    assert torch.load("data/quality_corpus.pt").tolist() == (first + second) * 2
    assert np.fromfile("data/shards/pretrain/train.bin", "<u2").tolist() == first + second
    streams = [read_metrics(name)["sources"]["chats"] for name in ("communication", "quality")]
    for counts in (*streams, read_metrics("shards_pretrain")):
        assert (counts["read"], counts["kept"], counts["dropped"]) == (4, 2, {"no_tokens": 2})


@pytest.mark.parametrize("stage", [communication.main, lambda: shards.main("pretrain")])
def test_a_source_with_nothing_else_is_an_error(bundle, stage):
    make_snapshot(Path("data/raw/chats"), FOREIGN)
    with pytest.raises(CorpusmillError, match="tokenizer is data/vocab_bundle, which gives no tokens"):
        stage()
