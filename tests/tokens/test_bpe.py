import json
import random
from pathlib import Path

import gigatoken
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from corpusmill.bpe.tokenizer_json import byte_characters
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.snapshots import open_snapshot
from corpusmill.tokens.tokenizer import load_tokenizer
from corpusmill.tokens.train import bytes_per_token
from stages import held_out, vocab_bundle
from stages import held_out as held_out_stage
from stages import tokenizer as stage
from tests.helpers import make_snapshot, read_metrics, reference_encoder

SPECIALS = ["<|pad|>", "<|bos|>", "<|eos|>", "<|unk|>", "<|im_start|>", "<|im_end|>"]


# As the tokenizer.json files of Llama 3 and gpt-oss have them.
SPLITS = {
    "gpt4": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
    "o200k": r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+"
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+",
}
HINDI = ["यह किताब अच्छी है और वह घर बड़ा है", "राम कहाँ है और सीता कहाँ है"] * 10


def trained_by_tokenizers(texts, vocab_size, split="gpt2"):
    tokenizer = Tokenizer(models.BPE(unk_token="<|unk|>"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    if split in SPLITS:
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        words = pre_tokenizers.Split(Regex(SPLITS[split]), "isolated")
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return json.loads(tokenizer.to_str())


def train(texts, compare=False, **settings):
    make_snapshot(Path("data/raw/speeches"), texts)
    sections = {"pretrained": {"gpt2": {"repo": "openai-community/gpt2"}}} if compare else {}
    sections |= {"sources": {"local": {"speeches": {"path": "input.jsonl"}}}}
    Path("params.yaml").write_text(json.dumps(sections | {"tokenizer": {"source": "speeches"} | settings}))
    stage.main()
    return json.loads(Path("data/tokenizer/tokenizer.json").read_bytes())


def test_the_file_equals_bpetrainers_on_the_first_documents(workspace, prose, small_pieces, gpt2, capfd):
    texts = ["naïve 日本語 <|im_end|> 🙂\x00" * 40, *prose]
    assert train(texts, True, vocab_size=2000, documents=333) == trained_by_tokenizers(texts[:333], 2000)
    assert capfd.readouterr() == ("", "")
    metrics, ours = read_metrics("tokenizer"), reference_encoder(workspace / "data/tokenizer")
    assert metrics["unused_tokens"] == 2000 - 6 - len({token for text in texts[:333] for token in ours(text)})
    assert metrics["training_tokens"] == sum(len(ours(text)) for text in texts[:333])
    assert metrics["measured_on"] == "held_out_text"
    unseen = texts[333 : 333 + metrics["measured_documents"]]
    for key, encode in (("bytes_per_token", ours), ("gpt2_bytes_per_token", reference_encoder(gpt2))):
        tokens = sum(len(encode(text)) for text in unseen)
        assert metrics[key] == round(len("".join(unseen).encode()) / tokens, 4)


def test_the_default_tokenizer_equals_bpetrainers(built):
    texts = [json.loads(line)["text"] for line in (built / "data/demo/speeches.jsonl").open("rb")]
    saved = json.loads((built / "data/tokenizer/tokenizer.json").read_bytes())
    assert saved == trained_by_tokenizers(texts, 8192)
    assert len(saved["model"]["vocab"]) == 8192


@pytest.mark.parametrize("seed", range(3))
def test_a_vocabulary_that_cannot_be_filled_gives_the_size_reached(workspace, seed):
    generator = random.Random(seed)
    texts = ["".join(generator.choices("aab c\né", k=150)) for _ in range(4)]
    reached = len(trained_by_tokenizers(texts, 1000)["model"]["vocab"])
    with pytest.raises(CorpusmillError, match=f"tokenizer.vocab_size is 1000, .* at {reached} entries"):
        train(texts, vocab_size=1000)
    assert not Path("data/tokenizer").exists()
    assert train(texts, vocab_size=reached) == trained_by_tokenizers(texts, reached)
    assert train(texts, vocab_size="auto") == trained_by_tokenizers(texts, reached)
    assert read_metrics("tokenizer")["vocab_size"] == reached


@pytest.mark.parametrize("split", SPLITS)
def test_another_split_gives_bpetrainers_file_and_stays_on_the_fast_engine(workspace, prose, split, capsys):
    texts = [*prose[:40], Path(__file__).read_text("utf-8"), "Year 1234567, I'LL GO\r\n\n  "]
    assert train(texts, vocab_size=900, split=split) == trained_by_tokenizers(texts, 900, split)
    assert capsys.readouterr().err == ""
    assert "gpt2_bytes_per_token" not in read_metrics("tokenizer")
    ours, reference = load_tokenizer("data/tokenizer"), reference_encoder(Path("data/tokenizer"))

    @given(st.lists(st.text() | st.sampled_from([" ", "'S", "\n", "\r", "/", "12", "aB", "है"])).map("".join))
    def agrees(text):
        assert ours.encode([text]).to_lists() == [reference(text)]

    assert ours.fast
    agrees()


def test_by_default_the_split_suits_the_script(workspace, prose, capsys):
    for texts, split in ((HINDI, "o200k"), ([*prose[:9], HINDI[0][:30]], "gpt2")):
        assert train(texts, vocab_size=280) == trained_by_tokenizers(texts, 280, split)
        assert (read_metrics("tokenizer")["split"], capsys.readouterr().err) == (split, "")


def test_compression_is_measured_on_the_sources_held_out_text(workspace, prose):
    sources = {name: {"path": "input.jsonl"} for name in ("speeches", "exam")}
    make_snapshot(Path("data/raw/speeches"), prose[:30])
    make_snapshot(Path("data/raw/exam"), prose[40:42])
    params = {"sources": {"local": sources}, "tokenizer": {"source": "speeches", "vocab_size": 400}}
    Path("params.yaml").write_text(json.dumps(params | {"held_out": {"speeches": 3, "exam": None}}))
    held_out_stage.main()
    stage.main()
    unseen = open_snapshot(Path("data/held_out/speeches")).sample()
    tokens = sum(map(len, map(reference_encoder(Path("data/tokenizer")), unseen)))
    metrics = read_metrics("tokenizer")
    assert (metrics["measured_on"], metrics["measured_documents"]) == ("held_out_text", 3)
    assert metrics["bytes_per_token"] == round(len("".join(unseen).encode()) / tokens, 4)


@pytest.mark.parametrize("split", ["gpt2", "gpt4", "o200k"])
def test_vowel_signs_join_their_letters_or_a_warning_names_the_split(workspace, split, capsys):
    train(HINDI, vocab_size=280, split=split)
    is_one_token = len(reference_encoder(Path("data/tokenizer"))(" है")) == 1
    assert is_one_token == (split == "o200k") != ("Set tokenizer.split to auto" in capsys.readouterr().err)


def test_a_marker_that_a_word_could_spell_is_refused(workspace):
    with pytest.raises(CorpusmillError, match="ordinary text could encode to '#end'"):
        train(HINDI, split="gpt4", special_tokens=["<|unk|>", "#end"])


def test_a_marker_that_the_merges_spell_is_refused(workspace):
    with pytest.raises(CorpusmillError, match="special_tokens has 'Ã©', which is also a token"):
        train(["été"], vocab_size="auto", special_tokens=["<|unk|>", "Ã©"])


def with_odd_and_long_words(prose):
    generator = random.Random(0)
    long = ["".join(generator.choices(letters, k=6000)) for letters in ("ACGT", " \n\u00a0", "=-\x01", "กิา")]
    return [*prose[:20], *HINDI, *(f"1{word}1 and" for word in long), "a" * 5001, "É'ſ ǅ\x85\x00²٣ 👩‍👧" * 30]


@pytest.mark.parametrize("split", ["gpt2", "gpt4", "o200k"])
def test_odd_and_very_long_words_give_bpetrainers_file(workspace, prose, small_pieces, split):
    texts = [*with_odd_and_long_words(prose), " a\u088fb" * 500]  # a letter only from Unicode 17 on
    assert train(texts, vocab_size=1500, split=split) == trained_by_tokenizers(texts, 1500, split)
    ours = load_tokenizer("data/tokenizer", fast=False)
    assert read_metrics("tokenizer")["training_tokens"] == len(ours.encode(texts).ids)
    assert bytes_per_token(ours, texts, split=split) == bytes_per_token(ours, texts)


def test_the_merges_equal_those_of_gigatoken_which_trained_the_first_release(workspace, prose):
    texts = with_odd_and_long_words(prose)
    Path("text").write_bytes(b"\xff".join(text.encode() for text in texts))
    _, merges = gigatoken.train_bpe(Path("text"), 1500 - len(SPECIALS), [], separator=b"\xff")
    spelled = [[token.decode("latin-1").translate(byte_characters()) for token in merge] for merge in merges]
    assert train(texts, vocab_size=1500, split="gpt2")["model"]["merges"] == spelled


def test_held_out_documents_teach_neither_the_tokenizer_nor_the_bundle(workspace, prose, small_pieces):
    secret = "qzx " * 3000
    make_snapshot(Path("data/raw/web"), [secret, *prose[:30], f"{secret}!", *prose[30:50]])
    make_snapshot(Path("data/raw/kept"), [secret])
    params = {
        "sources": {"local": {"web": {"path": "input.jsonl"}, "kept": {"path": "kept.jsonl"}}},
        "held_out": {"kept": 1},
        "tokenizer": {"source": "web", "vocab_size": 400, "documents": 40},
        "vocab_bundle": {"source": "web", "vocab_size": 100},
    }
    Path("params.yaml").write_text(json.dumps(params))
    for script in (held_out, stage, vocab_bundle):
        script.main()
    assert json.loads(Path("data/tokenizer/tokenizer.json").read_bytes()) == trained_by_tokenizers(
        prose[:40], 400
    )
    assert "qzx" not in Path("data/vocab_bundle/vocab.json").read_text()
    assert read_metrics("tokenizer")["dropped"] == read_metrics("vocab_bundle")["dropped"] == {"held_out": 2}


def test_other_usual_names_reach_the_configuration(workspace, prose):
    train(prose[:20], vocab_size=300, special_tokens=["<|unk|>", "<s>", "</s>"])
    config = json.loads(Path("data/tokenizer/tokenizer_config.json").read_bytes())
    assert (config["bos_token"], config["eos_token"], config.get("pad_token")) == ("<s>", "</s>", None)


def test_too_few_documents_are_a_missed_budget(workspace, prose):
    with pytest.raises(CorpusmillError, match=r"tokenizer.documents is 9, .* at 5 documents"):
        train(prose[:5], documents=9)


def test_an_error_in_the_work_beside_the_trainer_fails_the_stage(workspace, prose, monkeypatch):
    monkeypatch.setattr("corpusmill.core.layout.pretrained_path", lambda name: Path("missing"))
    with pytest.raises(CorpusmillError, match="missing does not exist"):
        train(prose[:20], True, vocab_size=300)
    assert not Path("metrics/tokenizer_info.json").exists()


@pytest.fixture(scope="module")
def automatic(built):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(built / "data/tokenizer")


def test_autotokenizer_knows_the_special_tokens(automatic):
    assert (automatic.pad_token_id, automatic.bos_token_id, automatic.eos_token_id) == (0, 1, 2)
    assert "<|im_start|>" in automatic.chat_template
    assert min(automatic("Hello")["input_ids"]) >= len(SPECIALS)


@given(st.text())
def test_any_string_round_trips(automatic, text):
    assert automatic.decode(automatic(text)["input_ids"]) == text
