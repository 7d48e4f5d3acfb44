import json
import random
import signal
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from corpusmill.core.errors import CorpusmillError
from corpusmill.tokens import merges
from stages import tokenizer as stage
from tests.helpers import make_snapshot, read_metrics, reference_encoder, write_params

SPECIALS = ["<|pad|>", "<|bos|>", "<|eos|>", "<|unk|>", "<|im_start|>", "<|im_end|>"]


def trained_by_tokenizers(texts, vocab_size):
    tokenizer = Tokenizer(models.BPE(unk_token="<|unk|>"))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=SPECIALS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return json.loads(tokenizer.to_str())


def train(texts, **settings):
    make_snapshot(Path("data/raw/speeches"), texts)
    write_params(Path(), {f"tokenizer.{key}": value for key, value in settings.items()})
    stage.main()
    return json.loads(Path("data/tokenizer/tokenizer.json").read_bytes())


@pytest.mark.parametrize("in_memory", [0, 1000])
def test_the_file_equals_bpetrainers_on_the_first_documents(
    workspace, prose, small_pieces, gpt2, capfd, monkeypatch, in_memory
):
    monkeypatch.setattr(merges, "IN_MEMORY_PIECES", in_memory)
    texts = ["naïve 日本語 <|im_end|> 🙂\x00" * 40, *prose]
    assert train(texts, vocab_size=2000, documents=333) == trained_by_tokenizers(texts[:333], 2000)
    assert capfd.readouterr() == ("", "")
    metrics, ours = read_metrics("tokenizer"), reference_encoder(workspace / "data/tokenizer")
    assert metrics["unused_tokens"] == 2000 - 6 - len({token for text in texts[:333] for token in ours(text)})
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


@pytest.mark.parametrize("seed", range(8))
def test_a_vocabulary_that_cannot_be_filled_gives_the_size_reached(workspace, seed):
    generator = random.Random(seed)
    texts = ["".join(generator.choices("aab c\né", k=150)) for _ in range(4)]
    reached = len(trained_by_tokenizers(texts, 1000)["model"]["vocab"])
    with pytest.raises(CorpusmillError, match=f"tokenizer.vocab_size is 1000, .* at {reached} entries"):
        train(texts, vocab_size=1000)
    assert not Path("data/tokenizer").exists()
    assert train(texts, vocab_size=reached) == trained_by_tokenizers(texts, reached)


def test_other_usual_names_reach_the_configuration(workspace, prose):
    train(prose[:20], vocab_size=300, special_tokens=["<|unk|>", "<s>", "</s>"])
    config = json.loads(Path("data/tokenizer/tokenizer_config.json").read_bytes())
    assert (config["bos_token"], config["eos_token"], config.get("pad_token")) == ("<s>", "</s>", None)


def test_too_few_documents_are_a_missed_budget(workspace, prose):
    with pytest.raises(CorpusmillError, match=r"tokenizer.documents is 9, .* at 5 documents"):
        train(prose[:5], documents=9)


def test_a_fast_trainer_that_disagrees_is_dropped(workspace, prose, monkeypatch, capsys):
    monkeypatch.setattr(merges, "_wait_for_merges", lambda *_: [(b"q", b"x")] * 150)
    assert train(prose[:50], vocab_size=400) == trained_by_tokenizers(prose[:50], 400)
    assert "gigatoken can't be used" in capsys.readouterr().err


def replace_the_trainer(monkeypatch, code):
    Path("stand-in").mkdir()
    Path("stand-in/gigatoken.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(Path("stand-in").resolve()))


def test_a_fast_trainer_that_crashes_is_dropped(workspace, prose, monkeypatch, capsys):
    replace_the_trainer(monkeypatch, "raise SystemExit(7)")
    assert train(prose[:50], vocab_size=400) == trained_by_tokenizers(prose[:50], 400)
    assert "its trainer ended with status 7" in capsys.readouterr().err


def test_an_error_in_the_work_beside_it_stops_the_trainer(workspace, prose, monkeypatch):
    replace_the_trainer(monkeypatch, "import time; time.sleep(60)")
    started, start = [], subprocess.Popen.__enter__
    monkeypatch.setattr(subprocess.Popen, "__enter__", lambda self: started.append(self) or start(self))
    text = make_snapshot(Path("text"), prose)
    with pytest.raises(ZeroDivisionError):
        merges.learn_merges(text, 1000, lambda: 1 / 0)
    assert [trainer.wait() for trainer in started] == [-signal.SIGKILL]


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
