import shutil

import numpy as np
import pytest

from corpusmill.core.arrays import Ragged
from corpusmill.core.errors import CorpusmillError
from corpusmill.curate import language_model, weights
from corpusmill.curate.language_model import load_language_model
from tests.tiny_models import swapped, toy_chats

SIZES = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("gpt2", {}),
        # These two change their logits after the output layer.
        ("gemma2", {"final_logit_softcapping": 0.5, "intermediate_size": 8, "num_key_value_heads": 2}),
        ("granite", {"logits_scaling": 0.1, "intermediate_size": 8}),
    ],
)
def test_losses_and_gradients_are_those_of_transformers(tmp_path, monkeypatch, kind, more):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **SIZES, **more, initializer_range=0.3)
    reference = AutoModelForCausalLM.from_config(config).eval()
    reference.save_pretrained(tmp_path)
    monkeypatch.setitem(language_model._LOGITS_AT_ONCE, "cpu", 7 * SIZES["vocab_size"])
    monkeypatch.setitem(weights._BATCH_TOKENS, "cpu", 60)
    random = np.random.default_rng(0)
    rows = [random.integers(50, size=length).tolist() for length in random.integers(3, 30, 12)]
    masks = [[0, 1, *random.integers(2, size=len(row) - 2).tolist()] for row in rows]
    expected = []
    for row, mask in zip(map(torch.tensor, rows), masks, strict=True):
        labels = row.masked_fill(torch.tensor(mask) == 0, -100)
        expected.append(reference(row[None], labels=labels[None]).loss * sum(mask))
    sum(expected).backward()

    ours, tokens, mask = load_language_model(tmp_path, "--model"), *map(Ragged.from_lists, (rows, masks))
    assert ours.losses(tokens, mask.ids) == pytest.approx([each.item() for each in expected], rel=1e-5)
    ours.batch_losses(tokens, mask.ids).sum().backward()
    for own, theirs in zip(ours.model.parameters(), reference.parameters(), strict=True):
        assert torch.allclose(own.grad, theirs.grad, atol=1e-3, rtol=1e-3)
    assert ours.model(torch.tensor([[1, 2, 3]])).logits.shape == (1, 3, 50)


def test_the_tiny_model_has_learned_its_task(chat_model, source):
    good = toy_chats(40)
    turns = [
        [turn | {"train": turn["role"] == "assistant"} for turn in row["messages"]]
        for row in good + swapped(good)
    ]
    chats = source("chats", ["text"] * 80, turns=turns)
    model = load_language_model(chat_model, "--model")
    encoded = model.encoder([chats]).encode(chats.pieces[0].read(["turns", "chat"]))
    mask = np.zeros(len(encoded.tokens.ids), bool)
    for start, stop in zip(encoded.starts, encoded.stops, strict=True):
        mask[start:stop] = True
    losses = model.losses(encoded.tokens, mask)
    assert losses[:40].max() < 1.5 < 4 < losses[40:].min()


def test_a_model_without_a_template_is_refused(chat_model, tmp_path, gpt2):
    shutil.copytree(gpt2, tmp_path / "base")
    for name in ("config.json", "model.safetensors"):
        shutil.copyfile(chat_model / name, tmp_path / "base" / name)
    with pytest.raises(CorpusmillError, match=r"^--model has no chat template"):
        load_language_model(tmp_path / "base", "--model").encoder([])
