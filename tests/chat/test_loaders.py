import json
import pickle
import re
import shutil

import pytest
import torch
from torch.utils.data import DataLoader
from transformers import DataCollatorWithFlattening, LlamaConfig, LlamaForCausalLM

from corpusmill.core.errors import CorpusmillError
from corpusmill.loaders import PackedCollator, PackedSFTDataset, SFTDataset
from corpusmill.sft.store import open_split
from tests.chat.chats import build, chat, numbered
from tests.helpers import ROOT

BLOCK = 96
both_attentions = pytest.mark.parametrize("attention", ["sdpa", "eager"])


@pytest.fixture(scope="module")
def data(tmp_path_factory, ours):
    """Read-only, as DVC may leave it. One chat is longer than the block."""
    folder = tmp_path_factory.mktemp("project") / "data"
    rows = [*numbered(30), chat("Go on", "and on " * 99)]
    build(folder, ours["chatml"], rows, block_size=BLOCK, too_long="truncate", validation_fraction=0.1)
    for file in (folder / "sft").rglob("*.*"):
        file.chmod(0o444)
    return folder / "sft"


def llama(attention="sdpa"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    # Large weights, so that a leak between examples moves the loss.
    config = LlamaConfig(vocab_size=800, initializer_range=0.3, attn_implementation=attention, **sizes)
    return LlamaForCausalLM(config).eval()


def test_padded_items_are_the_stored_examples_shifted(data):
    dataset, split = SFTDataset(data), open_split(data)
    assert len(dataset) == 28 and len(SFTDataset(str(data), "validation")) == 3
    assert split.tokens.lengths.max() == BLOCK + 1
    for index, (x, y, mask) in enumerate(dataset):
        ids, targets = (part.tolist() for part in split.example(index))
        ids, targets = ids + [dataset.pad_id] * BLOCK, targets + [0] * BLOCK
        assert x.dtype == y.dtype == mask.dtype == torch.int64
        assert x.tolist() == ids[:BLOCK]
        assert mask.tolist() == targets[1 : BLOCK + 1]
        assert y.tolist() == [ids[at] if targets[at] else -100 for at in range(1, BLOCK + 1)]
    assert torch.equal(dataset[-1][0], x)


def test_the_end_marker_is_a_target_when_it_is_also_the_pad(tmp_path, ours, references):
    folder = shutil.copytree(ours["chatml"], tmp_path / "tokenizer")
    (folder / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<|im_end|>"}))
    build(tmp_path, folder, [chat("Hi", "blue")], block_size=40)
    x, y, mask = SFTDataset(tmp_path / "sft")[0]
    assert references["chatml"].decode(x[-1]) == "<|im_end|>"
    assert references["chatml"].decode(y[mask == 1]) == "blue<|im_end|>"


def test_ids_past_sixteen_bits_do_not_wrap(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({f"w{number}": number for number in range(70_000)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<|user|>", "<|assistant|>", "<|end|>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    build(tmp_path, tmp_path / "tokenizer.json", [chat("w1", "w69999")], template="tags")
    assert PackedSFTDataset(tmp_path / "sft")[0]["labels"].tolist() == [-100] * 4 + [69_999, 70_002]


def test_packed_rows_hold_every_example_whole(data):
    split, found = open_split(data), []
    for row in PackedSFTDataset(data):
        assert len(row["input_ids"]) <= BLOCK + 1
        starts = torch.where(row["position_ids"] == 0)[0][1:]
        for ids, labels, positions in zip(*(part.tensor_split(starts) for part in row.values()), strict=True):
            assert positions.tolist() == list(range(len(ids))) and labels[0] == -100
            assert torch.equal(labels[labels != -100], ids[labels != -100])
            found.append((ids.tolist(), (labels != -100).tolist()))
    assert sorted(found) == sorted(zip(split.tokens.to_lists(), split.mask.to_lists(), strict=True))


@both_attentions
@pytest.mark.parametrize("flash_attention", [False, True])
def test_packed_loss_equals_unpacked_loss(data, attention, flash_attention):
    model = llama(attention)
    x, y, _ = next(iter(DataLoader(SFTDataset(data), batch_size=100)))
    batch = PackedCollator(model, flash_attention=flash_attention)(list(PackedSFTDataset(data)))
    with torch.no_grad():
        unpacked = torch.nn.functional.cross_entropy(model(x).logits.flatten(0, 1), y.flatten()).item()
        assert model(**batch).loss.item() == pytest.approx(unpacked, abs=1e-5)
        leaky = model(**batch, attention_mask=torch.ones_like(batch["input_ids"])).loss
    assert leaky.item() != pytest.approx(unpacked, abs=1e-3)


@both_attentions
def test_changing_one_example_does_not_move_the_next(data, attention):
    model = llama(attention)
    row = next(row for row in PackedSFTDataset(data) if (row["position_ids"] == 0).sum() > 1)
    second = int(torch.where(row["position_ids"] == 0)[0][1])
    with torch.no_grad():
        before = model(**PackedCollator(model)([row])).logits[0]
        row["input_ids"][3] += 1
        after = model(**PackedCollator(model)([row])).logits[0]
    assert torch.equal(before[second:], after[second:])
    assert not torch.equal(before[second - 1], after[second - 1])


def test_the_flash_attention_batch_equals_that_of_transformers(data):
    split, dataset = open_split(data), PackedSFTDataset(data)
    examples = [split.example(index) for row in range(4) for index in split.packed_row(row)]
    features = [
        {"input_ids": ids.tolist(), "labels": [int(t) if m else -100 for t, m in zip(ids, mask, strict=True)]}
        for ids, mask in examples
    ]
    expected = DataCollatorWithFlattening(return_flash_attn_kwargs=True)(features)
    batch = PackedCollator(None, flash_attention=True)([dataset[row] for row in range(4)])
    torch.testing.assert_close(batch, expected | {"use_cache": False})


@pytest.mark.filterwarnings("ignore:.*pin_memory")
def test_the_documented_trainer_example_trains(data, monkeypatch):
    page = (ROOT / "docs/reference/chat.md").read_text("utf-8")
    [example] = [
        block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "PackedCollator" in block
    ]
    monkeypatch.chdir(data.parent.parent)
    model = llama()
    batch = PackedCollator(model)(list(PackedSFTDataset(data)))
    before, names = model(**batch).loss, {"model": model}
    exec(example, names)
    assert model.cpu()(**batch).loss < before
    assert names["trainer"].evaluate()["eval_loss"] > 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_give_the_same_items(data, method):
    both = torch.utils.data.ConcatDataset([SFTDataset(data), PackedSFTDataset(data)])
    loader = DataLoader(both, batch_size=None, num_workers=1, multiprocessing_context=method)
    torch.testing.assert_close(list(loader), list(DataLoader(both, batch_size=None)))


def test_a_dataset_pickles_as_its_path(data, monkeypatch):
    monkeypatch.chdir(data.parent)
    dataset = SFTDataset("sft")
    monkeypatch.chdir(data)
    pickled = pickle.dumps(dataset)
    assert len(pickled) < 500
    torch.testing.assert_close(pickle.loads(pickled)[5], dataset[5])


def test_a_wrong_or_damaged_folder_is_a_clear_error(tmp_path, data):
    with pytest.raises(CorpusmillError, match="dvc pull"):
        SFTDataset(tmp_path / "sft")
    with pytest.raises(CorpusmillError, match="train or validation"):
        SFTDataset(data, "test")
    copy = shutil.copytree(data, tmp_path / "sft", copy_function=shutil.copyfile)
    tokens = copy / "train/tokens.npy"
    for damaged in (b"", tokens.read_bytes()[:-2], (copy / "validation/tokens.npy").read_bytes()):
        tokens.write_bytes(damaged)
        with pytest.raises(CorpusmillError, match=r"tokens\.npy can't be read"):
            SFTDataset(copy)
    (copy / "manifest.json").write_text(json.dumps({"format_version": 3, "splits": {}}))
    with pytest.raises(CorpusmillError, match="format version 3"):
        SFTDataset(copy)
