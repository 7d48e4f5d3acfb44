"""Each format is read here as its trainer reads it, with none of the writer's code."""

import json
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from corpusmill.audit.artifacts import open_artifact
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.origins import read_origins
from corpusmill.corpora.shard_formats import megatron
from stages import shards
from tests.helpers import make_snapshot, read_metrics, reference_encoder, write_params

END = 50256
FOLDER = Path("data/shards/pretrain")


def build(texts, **settings):
    make_snapshot(Path("data/raw/speeches"), texts)
    settings = {
        "source": "speeches",
        "tokenizer": "data/pretrained/gpt2",
        "validation_tokens": 5000,
    } | settings
    write_params(Path(), {"shards.pretrain": settings})
    shards.main("pretrain")


def documents_until(documents, budget):
    return documents[: next(n for n in range(9999) if sum(len(ids) + 1 for ids in documents[:n]) >= budget)]


@pytest.fixture
def expected(workspace, prose, gpt2, small_pieces):
    """The texts, with a copy of a validation document, and the documents of each split."""
    documents = list(map(reference_encoder(gpt2), prose[:100]))
    validation = documents_until(documents, 5000)
    return [*prose[:50], prose[2], *prose[50:100]], {"val": validation, "train": documents[len(validation) :]}


def read_megatron(prefix):
    with Path(f"{prefix}.idx").open("rb") as index:
        assert index.read(9) == b"MMIDIDX\x00\x00"
        version, code, sequences, documents = struct.unpack("<QBQQ", index.read(25))
        lengths, offsets = np.fromfile(index, "<i4", sequences), np.fromfile(index, "<i8", sequences)
        assert (version, documents) == (1, sequences + 1)
        assert np.fromfile(index, "<i8").tolist() == list(range(documents))
    data, dtype = Path(f"{prefix}.bin").read_bytes(), {8: "<u2", 4: "<i4"}[code]
    return [np.frombuffer(data, dtype, *place).tolist() for place in zip(lengths, offsets, strict=True)]


def test_nanogpt(expected):
    texts, splits = expected
    build(texts, format="nanogpt")
    for split, documents in splits.items():
        tokens = np.memmap(FOLDER / f"{split}.bin", np.uint16, "r")
        assert tokens.tolist() == [token for ids in documents for token in [*ids, END]]
        assert read_metrics("shards_pretrain")["splits"][split]["tokens"] == len(tokens)
    assert pickle.loads((FOLDER / "meta.pkl").read_bytes())["vocab_size"] == 50257
    manifest = json.loads((FOLDER / "shards.json").read_text())
    assert (manifest["read"], manifest["kept"], manifest["dropped"]) == (101, 100, {"copy_of_validation": 1})
    origins, _ = read_origins(Path("data/origins/shards/pretrain.parquet"))
    assert origins["line"].to_pylist() == [*range(1, 51), *range(52, 102)]


def test_llmc(expected):
    texts, splits = expected
    build(texts, format="llmc", shard_tokens=3000)
    for split, documents in splits.items():
        files = []
        for path in sorted(FOLDER.glob(f"{split}_*.bin")):
            files.append(np.fromfile(path, "<u2", offset=1024).tolist())
            assert np.fromfile(path, "<i4", 256).tolist() == [20240520, 1, len(files[-1])] + [0] * 253
        assert {len(tokens) for tokens in files[:-1]} == {3000}
        assert np.concatenate(files).tolist() == [token for ids in documents for token in [END, *ids]]
        assert [tokens[:].tolist() for tokens in open_artifact(FOLDER).splits[split].files] == files


def test_a_last_llmc_file_too_short_for_a_batch_gets_a_warning(workspace, capsys):
    texts = [" cat" * 599_999, " dog" * 99, " end" * 599_000]
    build(texts, format="llmc", shard_tokens=600_000, validation_tokens=600_000)
    assert capsys.readouterr().err == ""
    build(texts, format="llmc", shard_tokens=600_000, validation_tokens=600_001)
    assert "val_000001.bin holds only 100 tokens" in capsys.readouterr().err


def test_megatron(expected, monkeypatch):
    monkeypatch.setattr(megatron, "_INDEX_ROWS_AT_ONCE", 7)
    texts, splits = expected
    build(texts, format="megatron")
    for split, documents in splits.items():
        assert read_megatron(FOLDER / split) == [[*ids, END] for ids in documents]


@pytest.mark.filterwarnings("ignore")
def test_megatron_with_its_own_reader(expected):
    reader = pytest.importorskip("megatron.core.datasets.indexed_dataset", reason="needs megatron-core")
    texts, splits = expected
    build(texts, format="megatron")
    dataset = reader.IndexedDataset(str(FOLDER / "train"))
    assert [dataset[row].tolist() for row in range(len(dataset))] == [[*ids, END] for ids in splits["train"]]


def test_the_document_that_crosses_the_train_budget_is_whole(expected):
    texts, splits = expected
    build(texts, format="megatron", train_tokens=9000)
    assert read_megatron(FOLDER / "train") == [[*ids, END] for ids in documents_until(splits["train"], 9000)]


@pytest.mark.parametrize("budget", ["train_tokens", "validation_tokens"])
def test_a_missed_budget_leaves_no_files(workspace, budget):
    with pytest.raises(CorpusmillError, match=f"shards.pretrain.{budget} is 99, .* at 5 tokens"):
        build(["one two", "three"], **{"validation_tokens": 0, budget: 99})
    assert list(FOLDER.parent.iterdir()) == []


def test_large_ids_never_wrap(workspace):
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(70_000)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(["<|eos|>"])
    tokenizer.save("large.json")
    settings = {"tokenizer": "large.json", "validation_tokens": 0}
    for narrow in ("nanogpt", "llmc"):
        with pytest.raises(CorpusmillError, match="ids end at 65535"):
            build(["w69999 w1"], format=narrow, **settings)
    build(["w69999 w1"], format="megatron", **settings)
    assert read_megatron(FOLDER / "train") == [[69999, 1, 70000]]
