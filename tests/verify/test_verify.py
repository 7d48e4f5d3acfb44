"""`verify` raises no false alarm, works in a partial clone, and stands apart from the builders."""

import ast
import io
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import torch
from hypothesis import given
from hypothesis import strategies as st

from corpusmill.tokens.tokenizer import load_tokenizer
from corpusmill.verify.corpora import judge
from corpusmill.verify.matcher import ngram_shares
from tests.helpers import ROOT, download_tokenizer, write_jsonl
from tests.verify import damage
from tests.verify.small import (
    ALL_SHARDS,
    INGEST,
    STREAMS,
    TAGS,
    WINDOWS,
    build,
    change,
    outcomes,
    with_status,
)

TOKENIZED = ["windows", "communication", "quality", "shards.nanogpt", "shards.llmc", "shards.megatron"]
TURNS = "{% for m in messages %}"
TEMPLATES = {
    "own": None,
    "headers": "{{ bos_token }}"
    + TURNS
    + "<|user|>{{ m.role }}<|tool|>\n\n{{ m.content | trim }}<|end|>{% endfor %}",
    "words": TURNS
    + "{{ m.role }}:{{ ' ' + m.content }}{{ eos_token if m.role == 'assistant' else ' / ' }}{% endfor %}",
    "thinking": TURNS
    + "<|im_start|>{{ m.role }}\n{{ '<think></think>' if loop.last }}{{ m.content }}<|im_end|>{% endfor %}",
}


@pytest.fixture(scope="module")
def pieces(tmp_path_factory, prose):
    """A SentencePiece model that loses line breaks and unknown characters."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(prose[:60]),
        character_coverage=1.0,
        model_writer=model,
        vocab_size=600,
        user_defined_symbols=[*TAGS, "<|im_start|>", "<|im_end|>"],
        minloglevel=2,
    )
    path = tmp_path_factory.mktemp("pieces") / "small.model"
    path.write_bytes(model.getvalue())
    return str(path)


@pytest.fixture(scope="module")
def smollm():
    return str(download_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct"))


def test_the_default_build_passes_without_torch(built):
    script = "from corpusmill.cli import _run; import sys; sys.exit(_run() or 'torch' in sys.modules)"
    done = subprocess.run(
        [sys.executable, "-B", "-c", script, "verify", "--json"], cwd=built, capture_output=True
    )
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["failed"]) == (0, True, 0)
    assert [
        check for check in report["checks"] if check["status"] == "skipped" and not check["warning"]
    ] == []
    assert {"corpus", "quality", "sft", "vocab_bundle", "shards/pretrain"} <= {
        check["artifact"] for check in report["checks"]
    }


def test_it_imports_none_of_the_filters_masks_or_formulas():
    """Beyond settings and the readers of files, each name that the checks import is listed here."""
    whole = ("verify", "settings", "project.lock", "project.record")
    whole += ("artifacts.open", "tokens.tokenizer", "sft.store")
    whole += tuple(f"core.{name}" for name in ("errors", "files", "layout", "parallel", "terminal"))
    allowed = {
        *("StoredIds", "npz_array", "Origin", "Origins", "read_about", "MIXED_FROM"),
        *("MANIFEST", "Piece", "Snapshot", "open_snapshot", "CHAT", "COLUMN_PREFIX", "chat_values"),
        *("column_values", "ROLES", "prompts_of", "Conversation", "stored_conversations"),
        *("apply_reference", "reference_for", "chat_template_for", "ChatWriter", "chat_writer", "Tally"),
        *("Ids", "Ragged", "Texts", "as_text_array", "digests", "offsets_of", "text_buffers", "texts_from"),
        *("to_arrow", "to_numpy", "JoinedIds", "StoredIds", "FORMATS", "FORMAT_VERSION"),
        *("open_stream", "open_windows", "open_source", "Flags", "text_hashes", "PART"),
        *("ranks_within", "keep_freed_memory", "earlier_copies", "origin_hashes", "row_hashes"),
        *("scramble", "to_booleans", "read_dropped", "is_scored_reason"),
    }
    files = [*(ROOT / "corpusmill/verify").glob("*.py"), ROOT / "corpusmill/artifacts/open.py"]
    trees = [ast.parse(file.read_text("utf-8")) for file in files]
    imported = {
        f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")
        for tree in trees
        for node in ast.walk(tree)
        if isinstance(node, ast.Import | ast.ImportFrom)
        for alias in node.names
    }
    ours = {name.removeprefix("corpusmill.") for name in imported if name.startswith("corpusmill.")}
    assert "verify.matcher.LeakFinder" in ours
    assert {
        name for name in ours if not name.startswith(whole) and name.split(".")[-1] not in allowed
    } == set()


@pytest.mark.parametrize("tokenizer", ["data/vocab_bundle", "pieces", "smollm"])
def test_other_tokenizers_pass_and_their_shuffled_tokens_fail(small, request, tokenizer):
    path = tokenizer if "/" in tokenizer else request.getfixturevalue(tokenizer)
    change(small, {f"{section}.tokenizer": path for section in TOKENIZED})
    build(*WINDOWS, *STREAMS, *ALL_SHARDS)
    assert with_status("failed") == with_status("skipped") == {}
    damage.shuffled_tokens("quality")
    assert ("quality", "text") in with_status("failed", "quality")


@pytest.mark.parametrize(
    ("tokenizer", "template"),
    [("data/tokenizer", name) for name in ("tags", *TEMPLATES)]
    + [("pieces", "tags"), ("pieces", "chatml"), ("smollm", "own"), ("smollm", "chatml")],
)
def test_every_template_passes_and_a_moved_mask_fails(small, request, tokenizer, template):
    if TEMPLATES.get(template):
        Path("data/tokenizer/chat_template.jinja").write_text(TEMPLATES[template])
    path = tokenizer if "/" in tokenizer else request.getfixturevalue(tokenizer)
    change(small, {"sft.tokenizer": path, "sft.template": "tokenizer" if template in TEMPLATES else template})
    build("sft")
    assert {result.status for result in outcomes("sft").values()} == {"passed"}
    with damage.edited(damage.SFT / "mask.npy") as mask:
        start = np.flatnonzero(np.convolve(mask, np.ones(12), "valid") == 12)[0]
        mask[start : start + 4] = 0
    assert ("sft", "answers") in with_status("failed", "sft")


def test_other_settings_pass(small):
    change(
        small,
        {
            "windows.max_test_overlap": None,
            "corpus.rows": None,
            "vocab_bundle.pair_prior_baseline": "all",
            "vocab_bundle.final_token_budget": 20000,
            "communication.sources": {"chats": 0, "speeches": 3},
            "communication.max_chars": 300,
            "quality.shuffle": "none",
            "sft": {"sources": {"chats": 0.29}, "tokenizer": "data/tokenizer", "block_size": 150},
            "sft.too_long": "drop",
            "sft.validation_fraction": 0.0,
            "shards.llmc.train_tokens": 9000,
            "shards.megatron.validation_tokens": 0,
        },
    )
    build("set_aside", "vocab_bundle", *WINDOWS, *STREAMS, "sft", *ALL_SHARDS)
    assert with_status("failed") == {}
    assert set(with_status("skipped")) == {
        *((name, "test_ngrams") for name in ("train", "corpus")),
        *((name, "validation") for name in ("sft", "shards/megatron")),
    }


@pytest.mark.parametrize(("dtype", "ends"), [(np.uint16, True), (np.int64, False)])
def test_the_users_own_test_split_and_base(small, dtype, ends):
    np.savez_compressed("mine.npz", tokens=damage.load(damage.main_file("corpus"))[30:35].astype(dtype))
    base = damage.load(damage.main_file("communication"))[:-9]
    torch.save(torch.from_numpy(base if ends else base[base != damage.EOS]).long(), "mine.pt")
    change(small, {"corpus.test_split": "mine.npz", "quality.base": "mine.pt"})
    assert ("corpus", "test_overlap") in with_status("failed", "corpus")
    build("set_aside", *WINDOWS, *STREAMS, "sft", *ALL_SHARDS)
    assert with_status("failed") == {}


def test_shuffled_tokens_fail_only_the_text_check(small):
    change(small, {"quality.shuffle": "tokens"})
    build("quality")
    failed = with_status("failed")
    assert list(failed) == [("quality", "text")]
    assert "quality.shuffle" in failed["quality", "text"]


def test_a_tiny_corpus_passes_unless_it_is_shuffled(small):
    texts = [
        "Wir bauen ein Haus.",
        "WIR BAUEN EIN HAUS.",
        "これは短い文書です。",
        "x = [1, 2, 3]",
        "Fine, thanks!",
        *(case(f"Note {word} is here.") for word in ("one", "two", "six") for case in (str, str.upper)),
    ]
    write_jsonl(small / "speeches.jsonl", [{"text": text} for text in texts])
    (small / "notes/odd.md").write_text("A note.")
    settings = {f"{section}.tokenizer": "data/vocab_bundle" for section in TOKENIZED}
    settings |= {f"{section}.validation_tokens": 1 for section in TOKENIZED[3:]}
    settings |= {"communication.sources": {"speeches": 1}, "communication.min_chars": 0, "corpus.rows": 2}
    change(small, settings | {"windows.seq_len": 4, "holdout": {"test_rows": 1, "train_rows": 1}})
    change(small, {"sources.curated": {}})
    Path("set_aside.json").unlink()
    build(*INGEST, "set_aside", *WINDOWS, *STREAMS, *ALL_SHARDS)
    assert with_status("failed") == {}
    assert "too short" in with_status("skipped")["corpus", "text"]
    assert "equal ids" in with_status("skipped")["communication", "duplicates"]
    change(small, {"quality.shuffle": "tokens"})
    build("quality")
    assert list(with_status("failed")) == [("quality", "text")]


def texts_of_many_kinds():
    from chatterbot_corpus.corpus import DATA_DIRECTORY

    for language in ("chinese", "russian", "hindi", "german"):
        yield "".join(path.read_text("utf-8") for path in sorted(Path(DATA_DIRECTORY, language).glob("*")))
    yield "".join(path.read_text("utf-8") for path in sorted(ROOT.glob("corpusmill/core/*.py")))


def test_other_languages_and_code_read_as_text_until_shuffled(gpt2):
    tokenizer, generator = load_tokenizer(gpt2, fast=False), np.random.default_rng(0)
    for text in texts_of_many_kinds():
        ids = tokenizer.encode([text[:30000]]).ids[:8192]
        assert judge(ids, None, generator) == judge(ids, tokenizer, generator, strict=True) == "text"
        assert judge(generator.permutation(ids), tokenizer, generator) == "shuffled"


def test_text_without_any_order_is_no_alarm(gpt2, prose):
    tokenizer, draw = load_tokenizer(gpt2, fast=False), random.Random(0)
    words = sorted({word for word in " ".join(prose[:50]).split() if word.isalpha()})
    for gap, parts in [
        (" ", words),
        (" ", ["the", "of", "cat"]),
        ("", "0123456789"),
        ("", "0123456789abcdef"),
        ("", "-"),
    ]:
        ids = tokenizer.encode([gap.join(draw.choices(parts, k=20000))]).ids[:8192]
        assert judge(ids, tokenizer, np.random.default_rng(0), strict=True) in ("text", "unclear")


def test_a_clone_with_one_artifact(small, command):
    for path in Path("data").iterdir():
        if path.name not in ("corpus_300k.npz", "quality_corpus.pt"):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    skipped = with_status("skipped")
    assert "`dvc pull data/tokenizer`" in skipped["corpus", "ids"]
    assert "`dvc pull data/test_tokens.npz`" in skipped["corpus", "test_ngrams"]
    assert "`dvc pull data/sft`" in skipped["sft", "intact"]
    assert {("corpus", "duplicates"), ("corpus", "counts"), ("quality", "text")} <= set(with_status("passed"))
    assert command("verify")[0] == 0
    assert command("verify", "corpus", "sft")[0] == command("verify", "corpus", "holdout")[0] == 1
    damage.shuffled_tokens("quality")
    assert list(with_status("failed")) == [("quality", "text")]


def test_nothing_to_check_is_a_failure(small, command):
    shutil.rmtree("data")
    status, output, _ = command("verify")
    assert status == 1
    assert "nothing to check" in output


def test_the_command_prints_a_line_a_check(small, command):
    damage.repeated_row("corpus")
    status, output, _ = command("verify", "data/corpus_300k.npz", "shards@llmc")
    checks = json.loads(command("verify", "corpus", small / "data/shards/llmc", "--json")[1])["checks"]
    assert status == 1
    assert "\x1b" not in output
    assert [line.split()[:3] for line in output.splitlines()[:-1]] == [
        [
            {"passed": "ok", "failed": "FAILED", "skipped": "skipped"}[check["status"]],
            check["artifact"],
            check["check"],
        ]
        for check in checks
    ]
    assert {artifact for artifact, _ in outcomes("holdout", "nanogpt")} == {"test", "train", "shards/nanogpt"}
    assert "Did you mean corpus?" in command("verify", "corpsu")[0]


rows = st.lists(st.lists(st.integers(0, 1), min_size=16, max_size=16), min_size=1, max_size=30)


@given(rows, rows, st.sampled_from([1, 50256, 2**30]))
def test_shares_of_ngrams_equal_naive_ones(ours, test, scale):
    def ngrams(row):
        return [tuple(row[start : start + 13]) for start in range(4)]

    known = {ngram for row in test for ngram in ngrams(row)}
    arrays = [np.array(part, np.int32) * np.int32(scale) for part in (ours, test)]
    assert ngram_shares(*arrays).tolist() == [sum(n in known for n in ngrams(row)) / 4 for row in ours]
