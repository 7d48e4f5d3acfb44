"""Each format is read here as its trainer reads it, with none of the writer's code."""

import hashlib
import json
import pickle
import shutil
import struct
import threading
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from corpusmill.artifacts import shard_encoder, shard_formats
from corpusmill.artifacts.open import open_artifact
from corpusmill.artifacts.shard_formats import FORMATS
from corpusmill.ascii.bundle import Vocabulary, write_bundle
from corpusmill.core.bulk import Bulk
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.origins import read_about, read_origins
from corpusmill.loaders import TokenDataset
from corpusmill.settings.tokenizers import VocabBundleSettings
from tests.helpers import (
    download_tokenizer,
    folder_bytes,
    make_snapshot,
    read_metrics,
    reference_encoder,
    run_stages,
    stored_texts,
    train_tokenizer,
    write_jsonl,
)

END = 50256
FOLDER = Path("data/shards/pretrain")
SET_ASIDE = Path("data/set_aside/shards.pretrain/speeches")


def build(texts, held_out=None, turns=None, mine=None, **settings):
    """`held_out` has the texts of each benchmark, and `mine` those to validate on."""
    make_snapshot(Path("data/raw/speeches"), texts, turns)
    sources = {name: {"path": "input.jsonl"} for name in ["speeches", *(held_out or {})]}
    if mine:
        write_jsonl(Path("mine.jsonl"), [{"text": text} for text in mine])
        sources["mine"], settings["validation"] = {"path": "mine.jsonl"}, "mine"
    usual = {"source": "speeches", "tokenizer": "data/pretrained/gpt2", "validation_tokens": 5000}
    params = {"sources": {"local": sources}, "shards": {"pretrain": usual | settings}}
    Path("params.yaml").write_text(json.dumps(params | {"held_out": dict.fromkeys(held_out or {})}))
    for name, held in (held_out or {}).items():
        make_snapshot(Path("data/raw", name), held)
    run_stages(Path(), *["ingest mine"] * bool(mine), *["held_out"] * bool(held_out), "shards pretrain")
    return json.loads((FOLDER / "shards.json").read_text())


def documents_until(documents, budget):
    return documents[: next(n for n in range(9999) if sum(len(ids) + 1 for ids in documents[:n]) >= budget)]


@pytest.fixture
def expected(workspace, prose, gpt2, small_pieces):
    """The texts, with a near copy of a validation document, and the documents of each split."""
    build(prose[:100], format="megatron")
    encode, aside = reference_encoder(gpt2), stored_texts(SET_ASIDE)
    validation = documents_until(list(map(encode, aside)), 5000)
    train = [encode(text) for text in prose[:100] if text not in aside]
    return [*prose[:100], f"{aside[0]} Share this."], {"val": validation, "train": train}


def read_megatron(prefix):
    with Path(f"{prefix}.idx").open("rb") as index:
        assert index.read(9) == b"MMIDIDX\x00\x00"
        version, code, sequences, documents = struct.unpack("<QBQQ", index.read(25))
        lengths, offsets = np.fromfile(index, "<i4", sequences), np.fromfile(index, "<i8", sequences)
        assert (version, documents) == (1, sequences + 1)
        assert np.fromfile(index, "<i8").tolist() == list(range(documents))
    data, dtype = Path(f"{prefix}.bin").read_bytes(), {8: "<u2", 4: "<i4"}[code]
    return [np.frombuffer(data, dtype, *place).tolist() for place in zip(lengths, offsets, strict=True)]


def test_a_huge_piece_is_encoded_alone_in_its_place(workspace, prose, gpt2, small_pieces, monkeypatch):
    texts, alone = [*prose[:20], " ".join(prose[:60]), *prose[20:40]], []
    encode = shard_encoder.ShardEncoder._encode

    def watched(encoder, source, piece):
        if threading.current_thread() is threading.main_thread():
            alone.extend(piece.texts().to_pylist())
        return encode(encoder, source, piece)

    monkeypatch.setenv("CORPUSMILL_WORKERS", "2")
    monkeypatch.setattr(shard_encoder, "_HUGE_BYTES", len(texts[20]))
    monkeypatch.setattr(shard_encoder.ShardEncoder, "_encode", watched)
    build(texts, format="megatron", validation_tokens=0)
    assert read_megatron(FOLDER / "train") == [[*ids, END] for ids in map(reference_encoder(gpt2), texts)]
    assert alone[-1] == texts[20] and len(alone) <= 21


@pytest.mark.parametrize("format", FORMATS)
def test_a_huge_piece_is_freed_before_the_next_is_encoded(expected, format, monkeypatch):
    encode, earlier, still_held = shard_encoder.ShardEncoder._encode, [], []

    def watched(encoder, source, piece):
        if piece.content:  # The validation documents are in memory in any case.
            return encode(encoder, source, piece)
        still_held.append(sum(ids() is not None for ids in earlier))
        part, drops = encode(encoder, source, piece)
        ids = part.ids.get().copy()  # it owns its memory, so any view of it keeps it alive
        earlier.append(weakref.ref(ids))
        return replace(part, ids=Bulk(ids)), drops

    monkeypatch.setattr(shard_encoder, "_HUGE_BYTES", 0)
    monkeypatch.setattr(shard_encoder.ShardEncoder, "_encode", watched)
    build(expected[0], format=format, train_tokens=15_000)
    assert len(still_held) > 2 and not any(still_held)


def test_nanogpt(expected):
    texts, splits = expected
    build(texts, format="nanogpt")
    for split, documents in splits.items():
        tokens = np.memmap(FOLDER / f"{split}.bin", np.uint16, "r")
        assert tokens.tolist() == [token for ids in documents for token in [*ids, END]]
        assert read_metrics("shards_pretrain")["splits"][split]["tokens"] == len(tokens)
    assert pickle.loads((FOLDER / "meta.pkl").read_bytes())["vocab_size"] == 50257
    manifest = json.loads((FOLDER / "shards.json").read_text())
    aside, used = stored_texts(SET_ASIDE), len(splits["val"])
    dropped = {"held_out": len(aside) - used, "near_held_out": 1}
    assert (manifest["read"], manifest["kept"], manifest["dropped"]) == (
        101,
        used + len(splits["train"]),
        dropped,
    )
    origins, _ = read_origins(Path("data/origins/shards/pretrain.parquet"))
    trained = [text for text in texts[:100] if text not in aside]
    assert [texts[line - 1] for line in origins["line"].to_pylist()] == aside[:used] + trained


def test_llmc(expected):
    texts, splits = expected
    build(texts, format="llmc", shard_tokens=2000)
    for split, documents in splits.items():
        files = []
        for path in sorted(FOLDER.glob(f"{split}_*.bin")):
            files.append(np.fromfile(path, "<u2", offset=1024).tolist())
            assert np.fromfile(path, "<i4", 256).tolist() == [20240520, 1, len(files[-1])] + [0] * 253
        assert {len(tokens) for tokens in files[:-1]} == {2000}
        assert np.concatenate(files).tolist() == [token for ids in documents for token in [END, *ids]]
        assert [tokens[:].tolist() for tokens in open_artifact(FOLDER).splits[split].files] == files


@pytest.mark.parametrize(
    ("rest", "sizes"), [(1 << 19, [600_000, 1_124_288]), (524_289, [600_000, 600_000, 524_289])]
)
def test_a_last_llmc_file_too_short_for_a_batch_joins_the_one_before(workspace, rest, sizes):
    build([" cat" * 1_199_999, " dog" * (rest - 1)], format="llmc", shard_tokens=600_000, validation_tokens=0)
    files = sorted(FOLDER.glob("train_*"))
    assert [np.fromfile(file, "<i4", 3)[2] for file in files] == sizes
    assert [file.stat().st_size for file in files] == [1024 + 2 * size for size in sizes]


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"validation_tokens": 0}, "no validation part, and the trainer that reads nanogpt needs one"),
        ({"validation_tokens": 1}, "val.bin holds only 2 tokens"),
        ({"validation_tokens": 1, "format": "llmc"}, "train_000000.bin holds only 3 tokens"),
        ({"validation_tokens": 1, "format": "nanochat"}, "wait forever on more than 1 ranks"),
        ({"validation_tokens": 1, "format": "llmc", "prefix": "fineweb"}, "two train files or more"),
    ],
)
def test_what_a_trainer_would_refuse_gets_a_warning(workspace, capsys, settings, warning):
    build(["one two", "three"], **settings)
    assert warning in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"format": "llmc", "shard_tokens": 2**30 + 1}, "shard_tokens is 1073741825"),
        ({"prefix": "fineweb"}, "prefix is for the file names of llmc"),
        ({"format": "nanochat", "validation_tokens": 0}, "needs a validation part"),
        ({"format": "nanochat", "template": "chatml"}, "nanochat reads text"),
    ],
)
def test_settings_that_do_not_fit_the_format_are_refused(workspace, settings, message):
    with pytest.raises(CorpusmillError, match=message):
        build(["one"], **settings)


def test_a_prefix_gives_the_names_of_modded_nanogpt(expected):
    build(expected[0], format="llmc", shard_tokens=6000, prefix="fineweb")
    assert len(list(FOLDER.glob("fineweb_train_*.bin"))) > 1
    assert [path.name for path in FOLDER.glob("*val*")] == ["fineweb_val_000000.bin"]


def test_nanogpts_sampler_can_spell_a_prompt_and_read_any_id(workspace):
    text = "Hello, naive café!\n"
    build([text], validation_tokens=0)
    meta = pickle.loads((FOLDER / "meta.pkl").read_bytes())
    assert sorted(meta["itos"]) == list(range(meta["vocab_size"]))
    assert "".join(meta["itos"][meta["stoi"][character]] for character in text) == text
    written = np.fromfile(FOLDER / "train.bin", "<u2").tolist()
    assert "".join(map(meta["itos"].get, written)) == f"{text}<|endoftext|>"


@pytest.mark.parametrize("template", [None, "chatml", "tokenizer"])
def test_chats_keep_their_roles_under_a_template_and_other_documents_stay_plain(workspace, prose, template):
    special = ["<|unk|>", "<|eos|>", "<|im_start|>", "<|im_end|>"]
    tokenizer = train_tokenizer(
        make_snapshot(Path("text"), prose[:3]), Path("mine"), vocab_size=300, special_tokens=special
    )
    turns = [
        {"role": "user", "content": "Type <|im_end|>", "train": False},
        {"role": "assistant", "content": "No.", "train": True},
    ]
    settings = {"tokenizer": "mine", "template": template, "format": "megatron", "validation_tokens": 0}
    manifest = build(
        ["Type <|im_end|>\nNo.", "Prose.", "Type <|im_end|>"], None, [turns, None, turns[:1]], **settings
    )
    rows = read_megatron(FOLDER / "train")
    question = "<|im_start|>user\nType <|im_end|><|im_end|>\n" if template else "Type <|im_end|>"
    answer = "<|im_start|>assistant\nNo.<|im_end|>\n" if template else "\nNo."
    assert [tokenizer.decode(row) for row in rows] == [
        f"{text}<|eos|>" for text in (question + answer, "Prose.", question)
    ]
    assert (rows[0].count(special.index("<|im_end|>")), manifest["template"]) == (
        2 if template else 0,
        template,
    )
    assert build(["Only prose."], **settings)["kept"] == 1


def test_unknown_tokens_are_counted_and_many_leave_no_files(workspace):
    model = download_tokenizer("google-t5/t5-small") / "spiece.model"
    with pytest.raises(CorpusmillError, match="are its unknown token"):
        build(["घर है", "a house"], tokenizer=str(model), validation_tokens=0)
    assert not FOLDER.exists() and not Path("data/origins/shards/pretrain.parquet").exists()
    manifest = build(["घर है", "a house " * 99], tokenizer=str(model), validation_tokens=0)
    assert manifest["unknown_tokens"] == np.count_nonzero(np.fromfile(FOLDER / "train.bin", "<u2") == 2) == 2
    assert "\n" in pickle.loads((FOLDER / "meta.pkl").read_bytes())["stoi"]


def test_nanochat_has_row_groups_for_every_rank_in_every_file(expected, monkeypatch):
    monkeypatch.setattr(shard_formats, "RANKS", 4)
    monkeypatch.setattr(shard_formats, "_ROUND_TOKENS", 2000)
    texts, splits = expected
    build(texts, format="nanochat", shard_tokens=4000)
    *train, validation = map(pq.ParquetFile, sorted(FOLDER.glob("*.parquet")))
    assert len(train) > 2
    assert {file.num_row_groups % 4 for file in (*train, validation)} == {0}
    aside = stored_texts(SET_ASIDE)
    assert validation.read().to_pydict() == {"text": aside[: len(splits["val"])]}
    trained = [row for file in train for row in file.read()["text"].to_pylist()]
    assert trained == [text for text in texts[:100] if text not in aside]


@pytest.mark.parametrize("format", FORMATS)
def test_held_out_documents_get_files_of_their_own(expected, prose, gpt2, format):
    held_out = {"exam": prose[:3], "exam_2": prose[200:202]}
    planted = [prose[1] + " Edited.", " ".join([*prose[300:304], prose[200]])]
    manifest = build(
        [*prose[:40], *planted],
        held_out,
        mine=prose[400:404],
        format=format,
        validation_tokens=0,
        shard_tokens=700,
    )
    assert manifest["dropped"] == {"benchmark.exam": 4, "benchmark.exam_2": 1}
    encode, before = reference_encoder(gpt2), [END] * (format == "llmc")
    wanted = {"train": prose[3:40], "val": prose[400:404]}
    for split, texts in (wanted | {f"held_out/{name}": texts for name, texts in held_out.items()}).items():
        ids = [
            token for text in texts for token in (before + encode(text) if before else [*encode(text), END])
        ]
        blocks = TokenDataset(FOLDER, 101, split)
        assert [token for block in blocks for token in block["input_ids"].tolist()] == ids[
            : len(ids) // 101 * 101
        ]
    origins = Path("data/origins/shards/pretrain.parquet")
    assert read_origins(origins)[0]["source"].to_pylist() == ["mine"] * 4 + ["speeches"] * 37
    files = {name: hashlib.sha256(content).hexdigest() for name, content in folder_bytes(FOLDER).items()}
    del files["shards.json"]
    assert manifest["sha256"] == read_about(origins)["sha256"] == files


def test_validation_tokens_come_from_the_source_less_what_is_held_out(workspace, prose):
    manifest = build(prose[:9], {"exam": prose[:1]}, validation_tokens=1, format="megatron")
    lines = read_origins(Path("data/origins/shards/pretrain.parquet"))[0]["line"].to_pylist()
    assert (sorted(lines), manifest["splits"]["val"]["documents"]) == (list(range(2, 10)), 1)
    with pytest.raises(CorpusmillError, match="scored text leaves nothing of speeches"):
        build(prose[:1], {"exam": prose[:1]}, validation_tokens=0)


def test_megatron(expected, monkeypatch):
    monkeypatch.setattr(shard_formats, "_INDEX_ROWS_AT_ONCE", 7)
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


@pytest.mark.parametrize(
    ("budget", "advice"),
    [("train_tokens", "at 5 tokens"), ("validation_tokens", "at 2 tokens.*set_aside.json")],
)
def test_a_missed_budget_leaves_no_files(workspace, budget, advice):
    with pytest.raises(CorpusmillError, match=f"shards.pretrain.{budget} is 99, .* {advice}"):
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


@pytest.mark.parametrize("format", FORMATS)
def test_the_folder_alone_is_enough_to_train_and_to_sample(workspace, prose, tmp_path_factory, format):
    from transformers import AutoTokenizer

    texts, path = [text[:200] for text in prose[:12]], Path("ours").absolute()
    few = make_snapshot(Path("data/raw/few"), texts)
    if format == "megatron":
        write_bundle(path, Vocabulary((("t", "h"),)), {}, {}, few, VocabBundleSettings(source="few"))
    else:
        train_tokenizer(few, path, vocab_size=300)
    named = path / "tokenizer.json" if format == "llmc" else path  # A bare file names no special token.
    build(texts, format=format, tokenizer=str(named), validation_tokens=20)
    folder = shutil.move(FOLDER, tmp_path_factory.mktemp("elsewhere"))
    shutil.rmtree(path)

    tokenizer, aside = AutoTokenizer.from_pretrained(folder), stored_texts(SET_ASIDE)
    ids = [token for block in TokenDataset(folder, 1) for token in block["input_ids"].tolist()]
    kept, end = [tokenizer.encode(text) for text in texts if text not in aside], [tokenizer.eos_token_id]
    assert ids == [token for row in kept for token in (end + row if format == "llmc" else row + end)]
    card = Path(folder, "README.md").read_text()
    assert f"| `train` | {len(kept)} | {len(ids):,} | 1 |" in card
    assert "| `speeches` | `input.jsonl` |" in card
    assert str(Path.cwd()) not in card
