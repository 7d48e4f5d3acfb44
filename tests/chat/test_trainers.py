"""Exports in TRL's trainers, and packing in real architectures, with tiny random models."""

import math
from contextlib import nullcontext

import pytest
import torch
import transformers

from corpusmill.core.errors import CorpusmillError
from corpusmill.loaders import PackedCollator, packing_leaks
from tests.chat.published import ROWS, source_of, write_tokenizer
from tests.chat.trainers import CHATS, PAIRS, exported, first_sft_losses, losses

SIZES = {"vocab_size": 300, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
INNER = {"intermediate_size": 32, "num_key_value_heads": 2}


@pytest.fixture(autouse=True)
def one_thread():
    """Threads only wait for each other on such small tensors, and for long on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def tiny(kind, **more):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **more, bos_token_id=0, eos_token_id=0)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A model, and a tokenizer with a template that writes tools, and its folder."""
    folder = write_tokenizer(tmp_path_factory.mktemp("llama"), [source_of("llama3_1")])
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, eos_token="<|eot_id|>")
    return tiny("llama", **INNER, initializer_range=0.5), tokenizer, folder


def test_the_first_loss_is_that_of_trls_own_preparation(tmp_path, llama):
    ours, packed, theirs = first_sft_losses(*llama, tmp_path, [*CHATS, ROWS["tools string"]])
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert ours == pytest.approx(packed, rel=1e-5)


@pytest.mark.parametrize(("kind", "untrained"), [("dpo", math.log(2)), ("kto", 0.5)])
def test_preferences_train(tmp_path, llama, kind, untrained):
    model, tokenizer, folder = llama
    asked, called = ROWS["tools dict"]["messages"]
    with_tools = {
        "prompt": [asked],
        "chosen": [called],
        "rejected": "No",
        "tools": ROWS["tools dict"]["tools"],
    }
    dataset = exported(tmp_path, folder, [*PAIRS, with_tools | {"chat_template_kwargs": {"a": 1}}], kind=kind)
    assert [called] in [row.get("chosen") or row["completion"] for row in dataset]
    first, second = losses(kind.upper(), model, tokenizer, dataset, tmp_path, max_length=1024)
    assert first == pytest.approx(untrained, abs=1e-3) and second != first


@pytest.mark.parametrize(
    ("kind", "more", "leaks"),
    [
        ("llama", INNER, False),
        ("qwen2", INNER, False),
        ("gpt2", {}, False),
        ("bloom", {}, True),
        ("mpt", {}, True),
    ],
)
def test_the_check_of_packing_knows_which_models_leak(kind, more, leaks):
    model = tiny(kind, **more).train()
    assert packing_leaks(model) == leaks
    assert model.training
    with pytest.raises(CorpusmillError, match="see each other") if leaks else nullcontext():
        PackedCollator(model)
