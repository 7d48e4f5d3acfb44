import hashlib
import json
import pickle
import sys
from types import SimpleNamespace

import psutil
import pytest
import sentencepiece
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from corpusmill.bpe import gigatoken
from corpusmill.bpe.gigatoken import FastEngine
from corpusmill.bpe.tokenizer_json import byte_characters
from corpusmill.core.arrays import Ragged
from corpusmill.core.errors import CorpusmillError
from corpusmill.tokens.tokenizer import count_unknown, load_tokenizer, refuse_skipped_text, refuse_unknown
from corpusmill.tokens.train import pre_tokenizer
from tests.helpers import download_tokenizer, make_snapshot, reference_encoder


@pytest.fixture(scope="module")
def pair(gpt2):
    return load_tokenizer(gpt2), reference_encoder(gpt2)


def test_gpt2_runs_on_the_fast_engine(pair, gpt2, prose):
    ours, reference = pair
    assert (ours.fast, ours.bos_id, ours.eos_id, ours.vocab_size) == (True, 50256, 50256, 50257)
    assert ours.sha256 == hashlib.sha256((gpt2 / "tokenizer.json").read_bytes()).hexdigest()
    assert ours.encode(prose).to_lists() == [reference(text) for text in prose]


@given(st.lists(st.lists(st.text() | st.sampled_from(["<|endoftext|>", " ", "'s", "\n"])).map("".join)))
def test_any_text_gets_the_reference_ids_and_no_marker(pair, texts):
    ours, reference = pair
    rows = pickle.loads(pickle.dumps(ours)).encode(texts).to_lists()
    assert rows == [reference(text) for text in texts]
    assert not any(50256 in row for row in rows)
    assert [ours.decode(row) for row in rows] == texts


@pytest.fixture(scope="module")
def smollm2():
    folder = download_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    return load_tokenizer(folder), reference_encoder(folder)


NUMERALS = st.text(st.characters(categories=["Nd", "Nl", "No"]) | st.sampled_from("0123456789 \n."))
ODD_BITS = st.sampled_from(
    ["<|im_end|>", "<repo_name>", "  ", "\n\n", "\r\t", "'s", "\x04", "\u088f", "\xa0"]
)


@given(st.lists(st.lists(st.text() | NUMERALS | ODD_BITS).map("".join), max_size=5))
def test_smollm2_gets_the_reference_ids_on_the_fast_engine(smollm2, texts):
    ours, reference = smollm2
    assert ours.fast
    assert ours.encode(texts).to_lists() == [reference(text) for text in texts]


def test_a_fast_engine_that_disagrees_on_the_sample_is_dropped(gpt2, monkeypatch, capsys):
    right = FastEngine.encode

    def wrong_on_zebras(engine, texts, reference):
        rows = right(engine, texts, reference)
        return Ragged(rows.ids + ("zebra" in texts.to_pylist()), rows.offsets)

    monkeypatch.setattr(FastEngine, "encode", wrong_on_zebras)
    assert load_tokenizer(gpt2, sample=["horse"]).fast
    tokenizer = load_tokenizer(gpt2, sample=["zebra"])
    assert tokenizer.encode(["zebra"]).to_lists() == [reference_encoder(gpt2)("zebra")]
    assert "gigatoken can't be used" in capsys.readouterr().err


def test_every_code_point_gets_the_reference_ids(tmp_path):
    """The merges join a character to its neighbours, so each end of a word shows in the ids."""
    spelled = byte_characters()
    pairs = [(near, spelled[byte]) for near in "aA1" for byte in range(0xC2, 0xF5)]
    pairs += [(spelled[byte], near) for near in "A!" for byte in range(0x80, 0xC0)]
    vocab = {entry: token for token, entry in enumerate([*spelled, *map("".join, pairs)])}
    definition = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, pairs))
    definition.pre_tokenizer, definition.normalizer = pre_tokenizer("o200k"), tokenizers.normalizers.NFC()
    definition.save(str(tmp_path / "tokenizer.json"))
    # The other planes are empty or private, but for the tags at E0000.
    codes = [*range(0xD800), *range(0xE000, 0x34000), *range(0xE0000, 0xE0200)]
    texts = [f"a{character}A1{character}!\u0301{character}\u0323" for character in map(chr, codes)]
    fast, reference = load_tokenizer(tmp_path), load_tokenizer(tmp_path, fast=False)
    ours, theirs = fast.encode(texts), reference.encode(texts)
    assert fast.fast
    assert (ours.offsets == theirs.offsets).all() and (ours.ids == theirs.ids).all()


def test_new_letters_get_the_reference_ids_among_other_texts(pair):
    ours, reference = pair
    texts = ["\u088f's", "plain", "", "日本 \U000323b0's", "end"]
    assert ours.encode(texts).to_lists() == [reference(text) for text in texts]


def test_an_engine_is_kept_until_memory_has_grown(monkeypatch):
    memory = SimpleNamespace(rss=0)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: memory)
    monkeypatch.setattr(gigatoken, "_pool", gigatoken._Pool())
    monkeypatch.setenv("CORPUSMILL_WORKERS", "2")

    def engine_at(megabytes):
        memory.rss = megabytes << 20
        with gigatoken.borrowed_engine("key", object) as engine:
            return engine

    first = engine_at(500)
    assert engine_at(600) is first
    assert (second := engine_at(800)) is not first
    assert engine_at(550) is second
    assert engine_at(800) is not second
    small = engine_at(100)
    assert engine_at(500) is small


@pytest.mark.parametrize("splitter", ["ByteLevel", "Whitespace"])
def test_a_bpe_that_skips_unknown_text_is_refused(splitter, tmp_path, small_pieces):
    trained = tokenizers.Tokenizer(tokenizers.models.BPE())
    trained.pre_tokenizer = getattr(tokenizers.pre_tokenizers, splitter)()
    trained.train_from_iterator(["the mill"], tokenizers.trainers.BpeTrainer(show_progress=False))
    trained.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(tmp_path, sample=["the mill"], fast=False)
    share = {"ByteLevel": "40.0%", "Whitespace": "33.3%"}[splitter]
    with pytest.raises(CorpusmillError, match=f"{share} of a sample's tokens are left out"):
        load_tokenizer(tmp_path, sample=["the mill ж"], fast=False)
    known = ["the mill " * 99] * 60
    refuse_skipped_text(tokenizer, make_snapshot(tmp_path / "known", known))
    with pytest.raises(CorpusmillError, match="tokens are left out"):
        refuse_skipped_text(tokenizer, make_snapshot(tmp_path / "sorted", [*known, *["ж " * 99] * 9]))


def unknown_tokens(tokenizer, parts, setting):
    unknown = sum(count_unknown(tokenizer, ids) for ids in parts)
    refuse_unknown(tokenizer, unknown, sum(map(len, parts)), setting)
    return unknown


def test_unknown_tokens_are_counted_and_many_are_refused(pair, prose):
    folder = download_tokenizer("google-t5/t5-small")
    for tokenizer in (load_tokenizer(folder, fast=False), load_tokenizer(folder / "spiece.model")):
        assert unknown_tokens(tokenizer, [tokenizer.encode([prose[0], "है"]).ids], "a.tokenizer") == 1
        with pytest.raises(CorpusmillError, match=r"50.0% of the tokens \(4 of 8\)"):
            unknown_tokens(tokenizer, [tokenizer.encode(["घर है"]).ids] * 2, "a.tokenizer")
    assert unknown_tokens(pair[0], [pair[0].encode(["घर है"]).delimited(50256).ids], "a.tokenizer") == 0


@pytest.fixture
def two_parts(gpt2, tmp_path):
    tokenizers.Tokenizer.from_file(str(gpt2 / "tokenizer.json")).model.save(str(tmp_path))
    return tmp_path


def test_vocab_and_merges_give_the_ids_of_the_whole_file(pair, two_parts, prose):
    merges = two_parts / "merges.txt"
    merges.write_bytes(b"\xef\xbb\xbf" + merges.read_bytes().replace(b"\n", b" \r\n"))
    (two_parts / "added_tokens.json").write_text('{"<|b|>": 50258, "<|a|>": 50257}')
    (two_parts / "special_tokens_map.json").write_text('{"additional_special_tokens": ["<|b|>", "<|a|>"]}')
    tokenizer, texts = load_tokenizer(two_parts), [*prose[:9], "## é <|endoftext|><|a|>"]
    assert tokenizer.markers == {"<|endoftext|>": 50256, "<|a|>": 50257, "<|b|>": 50258}
    assert (tokenizer.fast, tokenizer.eos_id) == (True, 50256)
    assert tokenizer.encode(texts).to_lists() == pair[0].encode(texts).to_lists()


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("tokenizer_config.json", '{"tokenizer_class": "Qwen2Tokenizer"}', "does not split text as GPT-2"),
        ("vocab.json", '{"a</w>": 0}', "not those of a byte-level BPE"),
        ("merges.txt", "h e\n", "may be cut off"),
    ],
)
def test_vocab_and_merges_of_another_kind_are_refused(two_parts, name, content, reason):
    (two_parts / name).write_text(content)
    with pytest.raises(CorpusmillError, match=reason):
        load_tokenizer(two_parts)


def test_saved_truncation_and_padding_are_ignored(gpt2, tmp_path, prose):
    saved = tokenizers.Tokenizer.from_file(str(gpt2 / "tokenizer.json"))
    saved.enable_truncation(4)
    saved.enable_padding(length=4)
    saved.save(str(tmp_path / "tokenizer.json"))
    rows = load_tokenizer(tmp_path / "tokenizer.json", fast=False).encode([prose[0], "a"]).to_lists()
    assert rows == [reference_encoder(gpt2)(prose[0]), [64]]


def test_a_unigram_model_keeps_a_typed_marker_as_text(prose):
    folder = download_tokenizer("google-t5/t5-small")
    model = sentencepiece.SentencePieceProcessor(model_file=str(folder / "spiece.model"))
    for tokenizer in (load_tokenizer(folder), load_tokenizer(folder / "spiece.model")):
        assert tokenizer.eos_id == 1
        assert tokenizer.encode(["one</s> two", prose[0]]).to_lists() == model.encode(
            ["one</s> two", prose[0]]
        )


@pytest.mark.parametrize(
    ("name", "content"),
    [("t.json", b"{"), ("t.json", b"[]"), ("t.json", b"{}"), ("t.model", b"x"), ("t.model", b"")],
)
def test_another_kind_of_file_is_refused(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CorpusmillError, match=f"{name} is not a tokenizer"):
        load_tokenizer(tmp_path / name)


def test_a_tokenizer_without_an_end_token_says_how_to_name_one(gpt2, tmp_path):
    definition = json.loads((gpt2 / "tokenizer.json").read_bytes()) | {"added_tokens": []}
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    with pytest.raises(CorpusmillError, match="set eos_token"):
        _ = load_tokenizer(tmp_path, fast=False).eos_id


def small_folder(folder, special, config):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "END": 1}, "a"))
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def test_bos_and_pad_need_no_end_token(tmp_path):
    tokenizer = load_tokenizer(small_folder(tmp_path, ["<s>", "<pad>"], {}), fast=False)
    assert (tokenizer.bos_id, tokenizer.pad_id) == (2, 3)


@pytest.mark.parametrize("named", ["END", "<|typo|>", ["</s>"]])
def test_a_configured_end_token_that_cannot_be_used_is_not_swapped_for_another(tmp_path, named):
    tokenizer = load_tokenizer(small_folder(tmp_path, ["</s>"], {"eos_token": named}), fast=False)
    with pytest.raises(CorpusmillError, match="one of its special tokens: </s>"):
        _ = tokenizer.eos_id


def test_the_configuration_outranks_a_sentencepiece_models_own_end_token(tmp_path):
    (tmp_path / "a.model").write_bytes(
        (download_tokenizer("google-t5/t5-small") / "spiece.model").read_bytes()
    )
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<pad>"}')
    assert load_tokenizer(tmp_path).eos_id == 0


def test_a_template_in_another_encoding_is_a_clear_error(tmp_path):
    (small_folder(tmp_path, [], {}) / "chat_template.jinja").write_bytes("é".encode("cp1252"))
    with pytest.raises(CorpusmillError, match="jinja is not UTF-8"):
        load_tokenizer(tmp_path)


def test_a_missing_library_is_not_blamed_on_the_model(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    (tmp_path / "any.model").write_bytes(b"any")
    with pytest.raises(ModuleNotFoundError, match="sentencepiece"):
        load_tokenizer(tmp_path / "any.model")
