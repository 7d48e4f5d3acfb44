"""The Python names that the docs promise, called as the docs call them, on what each release stored."""

import runpy
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import corpusmill
from corpusmill.ascii.bundle import load_bundle
from corpusmill.ascii.folding import fold
from corpusmill.loaders import PackedCollator, PackedSFTDataset, SFTDataset, TokenDataset, packing_leaks
from corpusmill.sft.store import open_split
from tests.released.frozen import SECOND, recorded
from tests.released.observe import TEXT


def test_read_gives_the_documents_that_a_source_stored(released):
    documents = list(corpusmill.read(path="inputs/table.csv", text_field="body"))
    assert documents == list(corpusmill.Project(root=released).documents(name="table"))
    assert isinstance(documents[0], corpusmill.Document)
    assert (documents[0].file, documents[0].turns, documents[0].columns) == ("inputs/table.csv", None, {})
    with pytest.raises(corpusmill.CorpusmillError, match="tabel"):
        corpusmill.Project().documents("tabel")


def test_a_tokenizer_gives_the_ids_that_the_release_gave(released, release):
    ids = recorded("content", release)["tokenizer"]["ids"]
    tokenizer = corpusmill.Project().tokenizer(path="data/tokenizer")
    assert isinstance(tokenizer, corpusmill.Tokenizer)
    assert tokenizer.encode(text=TEXT) == ids
    assert tokenizer.encode_batch(texts=[TEXT, ""]) == [ids, []]
    assert tokenizer.decode(ids=ids) == TEXT
    assert (tokenizer.vocab_size, tokenizer.bos_id, tokenizer.eos_id) == (400, 1, 2)


def test_a_verification_tells_sound_data_from_damaged(released):
    found = corpusmill.Project().verify("shards/megatron")
    assert isinstance(found, corpusmill.Verification)
    assert (bool(found), found.ok, found.failures) == (True, True, [])
    assert "passed" in {check.status for check in found.checks}
    file = Path("data/shards/megatron/train.bin")
    file.write_bytes(file.read_bytes()[:-2])
    found = corpusmill.Project().verify("shards/megatron")
    assert not found
    assert all(each.artifact == "shards/megatron" and each.check and each.detail for each in found.failures)


def test_the_loaders_serve_the_stored_ids(released):
    stream = torch.load("data/quality_corpus.pt", weights_only=True)
    block = TokenDataset(path="data/quality_corpus.pt", block_size=8, split="train")[1]
    assert block["input_ids"].tolist() == block["labels"].tolist() == stream[8:16].tolist()
    stored = open_split("data/sft", split="validation")
    ids, mask = stored.example(0)
    assert len(ids) == len(mask)
    assert len(stored.origins()) == len(stored)
    inputs, _, _ = SFTDataset(path="data/sft", split="validation")[0]
    assert inputs[: len(ids) - 1].tolist() == ids[:-1].tolist()
    rows = list(PackedSFTDataset(path="data/sft", split="validation"))
    batch = PackedCollator(None, flash_attention=True)(rows)
    assert int((batch["position_ids"] == 0).sum()) == len(stored)


@pytest.mark.parametrize("leaks", [False, True])
def test_packing_leaks_tells_whether_a_model_looks_across_examples(leaks):
    class Model(torch.nn.Module):
        device = "cpu"

        def forward(self, input_ids, **_):
            return SimpleNamespace(logits=(input_ids.cumsum(1) if leaks else input_ids).float()[..., None])

    assert packing_leaks(model=Model()) is leaks


def test_the_bundle_decodes_to_the_folded_text(released):
    bundle, text = load_bundle("data/vocab_bundle"), "The CAFÉ in Łódź"
    assert bundle.decode(bundle.encode(text)) == fold(text) == "the cafe in lodz"
    assert [list(ids) for ids in bundle.encode_batch([text])] == [bundle.encode(text)]


def test_the_module_that_rewrites_the_folding_table_is_where_the_docs_say():
    assert find_spec("corpusmill.ascii.make_table")


@pytest.mark.parametrize("release", [SECOND])
def test_a_users_own_stage_writes_what_it_wrote(released):
    output = Path("data/mentions.txt")
    old = output.read_text()
    output.unlink()
    runpy.run_path("mentions.py")
    assert output.read_text() == old != "0\n"
