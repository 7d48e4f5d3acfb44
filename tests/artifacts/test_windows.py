from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from corpusmill.artifacts.windows import count_rows_in, encode_heads, first_tokens
from corpusmill.core.arrays import as_text_array
from corpusmill.core.documents import Tally, documents
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.origins import read_origins
from corpusmill.core.snapshots import open_snapshot, write_snapshot
from corpusmill.matching.ngrams import NgramIndex, token_ngrams
from corpusmill.tokens.tokenizer import load_tokenizer
from tests.helpers import (
    download_tokenizer,
    make_snapshot,
    read_metrics,
    reference_encoder,
    run_stages,
    stored_texts,
    write_params,
)

AWKWARD = [" ", "  ", "\n", "\n\n", "\t", "\u00a0", "\u2003", "\u3000", "\x85", "'", "'s", "'ll", "é", "日本"]
LONG_TOKENS = [" telecommunications", " responsibilities", "-" * 64, "=" * 32]


@pytest.fixture(scope="module")
def encode(gpt2):
    return reference_encoder(gpt2)


@pytest.fixture(scope="module")
def tokenizer(gpt2):
    return load_tokenizer(gpt2)


def build(texts, changes):
    make_snapshot(Path("data/raw/speeches"), texts)
    usual = {"holdout.test_rows": 1, "holdout.train_rows": 1, "corpus.rows": None, "sft": None, "shards": {}}
    write_params(Path(), usual | changes)
    run_stages(Path(), *["held_out"] * ("held_out" in changes), "holdout test", "holdout train", "corpus")
    return load("corpus_300k")


def load(name):
    with np.load(f"data/{name}.npz") as file:
        assert (list(file), file["tokens"].dtype) == (["tokens"], np.int32)
        return file["tokens"].tolist()


def windows(encode, texts):
    return [[50256, *ids[:127]] for ids in map(encode, texts) if len(ids) >= 127]


def ngrams(row):
    return [tuple(row[start : start + 13]) for start in range(len(row) - 12)]


@settings(max_examples=300)
@given(
    st.lists(
        st.lists(st.sampled_from(AWKWARD + LONG_TOKENS) | st.text(max_size=3), max_size=60).map("".join)
    ),
    st.integers(1, 12),
)
@example(["a" + "\n" * 200 + "b", "x" + "\u00a0 " * 100 + "y"], 2)
def test_heads_give_the_tokens_of_whole_documents(tokenizer, encode, texts, count):
    tokens, rows = first_tokens(tokenizer, as_text_array(texts), count)
    expected = {row: ids[:count] for row, ids in enumerate(map(encode, texts)) if len(ids) >= count}
    assert list(zip(rows.tolist(), tokens.tolist(), strict=True)) == list(expected.items())


def test_a_tokenizer_with_another_pattern_gets_whole_documents(prose):
    folder = download_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer, encode = load_tokenizer(folder), reference_encoder(folder)
    tokens, _ = first_tokens(tokenizer, as_text_array(prose[:20]), 127)
    assert not tokenizer.cuts_at_spaces
    assert tokens.tolist() == [encode(text)[:127] for text in prose[:20]]


@given(st.integers(0, 10**6), st.integers(5, 40))
def test_overlap_counts_equal_those_of_plain_sets(seed, width):
    generator = np.random.default_rng(seed)
    test, rows = (generator.choice([0, 50256], (count, width), p=[0.85, 0.15]) for count in (3, 300))
    known = {ngram for row in test.tolist() for ngram in ngrams(row)}
    expected = [sum(ngram in known for ngram in ngrams(row)) for row in rows.tolist()]
    assert NgramIndex.of(token_ngrams(test)).shared(rows).tolist() == expected
    assert count_rows_in(rows, test) == sum(row in test.tolist() for row in rows.tolist())


def test_the_splits_equal_a_naive_build(workspace, prose, encode, small_pieces):
    texts = [prose[0], "short", *prose[:100], "By A. Writer. " + prose[3], *prose[90:300]]
    rows = build(texts, {"holdout.test_rows": 40, "holdout.train_rows": 50, "corpus.rows": 200})
    distinct = [list(row) for row in dict.fromkeys(map(tuple, windows(encode, texts)))]
    aside = stored_texts("data/set_aside/test/speeches")
    assert aside == prose[: len(aside)] and 40 <= len(aside) <= 44
    clean = [row for row in distinct[40:] if row not in windows(encode, [*aside, texts[102]])]
    assert (load("test_tokens"), load("train_tokens"), rows) == (distinct[:40], clean[:50], clean[:200])
    lines = read_origins(Path("data/origins/corpus_300k.parquet"))[0]["line"].to_pylist()
    assert windows(encode, [texts[line - 1] for line in lines]) == rows
    expected = {
        **{"documents_pulled": lines[-1], "documents_too_short": 1, "dropped_held_out": len(aside) + 1},
        **{"dropped_dup_of_test": 0, "dropped_near_test": 0, "dropped_near_held_out": 1},
        **{"dropped_dup_internal": 10, "sequences": 200, "read_positions": 25400},
        **{"overlap_with_test": 0, "overlap_with_old_train": 50, "test_split": "data/test_tokens.npz"},
    }
    assert read_metrics("corpus").items() >= expected.items()
    assert lines[-1] == 200 + 1 + len(aside) + 1 + 1 + 10


def test_dropped_rows_do_not_count_toward_the_budget(workspace, prose, encode):
    texts = [prose[0], prose[1], prose[2], prose[0], prose[2], *prose[3:7]]
    rows = build(texts, {"corpus.rows": 4})
    aside = stored_texts("data/set_aside/test/speeches")
    assert rows == windows(encode, prose[len(aside) :][:4])


def test_too_few_documents_are_an_error_with_the_count(workspace, prose):
    with pytest.raises(CorpusmillError, match=r"corpus.rows is 100, but the source ran out at 1 windows"):
        build(prose[:3], {"corpus.rows": 100})
    assert not Path("data/corpus_300k.npz").exists()


@pytest.mark.parametrize("dtype", [np.int64, np.uint16, ">i4"])
def test_the_users_own_test_split_is_kept_out_and_not_rewritten(workspace, prose, encode, dtype):
    np.savez_compressed("mine.npz", tokens=np.asfortranarray(windows(encode, prose[:3]), dtype))
    before = Path("mine.npz").read_bytes()
    rows = build(prose[:6], {"corpus.test_split": "mine.npz", "windows.max_test_overlap": None})
    assert rows == windows(encode, prose[3:6])
    assert load("train_tokens") == rows[:1]
    assert Path("mine.npz").read_bytes() == before


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"ids": np.zeros((2, 128), int)}, "no array named `tokens`"),
        ({"tokens": np.zeros((2, 128))}, "holds float64"),
        ({"tokens": np.zeros((2, 64), int)}, "windows.seq_len is 128"),
        ({"tokens": np.full((2, 128), 2**32 + 5)}, "outside the 50257"),
        ({"tokens": np.array([{}])}, "not a readable .npz"),
    ],
)
def test_an_unusable_test_split_is_refused(workspace, prose, arrays, message):
    np.savez("mine.npz", **arrays)
    with pytest.raises(CorpusmillError, match=message):
        build(prose[:4], {"corpus.test_split": "mine.npz"})


@pytest.mark.parametrize(("overlap", "kept"), [(0.5, 1), (None, 3)])
def test_a_byline_or_a_changed_word_is_near_the_test_split(tmp_path, tokenizer, prose, encode, overlap, kept):
    words = prose[0].split(" ")
    texts = [prose[0], "By Jane Doe\n" + prose[0], " ".join([*words[:40], "zebra", *words[41:]]), prose[1]]
    heads = encode_heads(make_snapshot(tmp_path / "source", texts), tokenizer, 127).add_bos()
    built = heads.drop_test_rows(np.array(windows(encode, prose[:1]), np.int32), overlap).take(None, "rows")
    assert len(built.tokens) == kept
    assert (built.tally.dropped["dup_of_test"], built.tally.dropped["near_test"]) == (1, 3 - kept)


def test_window_edges(workspace, prose, encode):
    texts = [" cat" * 127, " dog" * 126, "-" * 12800, "<|endoftext|>" + prose[1]]
    assert [len(encode(text)) for text in texts[:2]] == [127, 126]
    rows = build([prose[0], prose[2], *texts], {})
    assert rows == windows(encode, [texts[0], *texts[2:]])
    assert [row.count(50256) for row in rows] == [1, 1, 1]


def test_held_out_text_stays_in_the_test_split_alone_even_as_the_head_of_a_page(workspace, prose, encode):
    long = " ".join(prose[10:16])
    starts_alike = " ".join([long[:900], *prose[20:24]])
    texts = [
        prose[0],
        long,
        "short",
        starts_alike,
        f"{prose[30]} {prose[0]} {prose[31]} {prose[32]}",
        *prose[1:4],
    ]
    held = documents(texts[:2], "held.jsonl", [1, 2])
    write_snapshot(Path("data/raw/chats"), [held], tally=Tally(read=2), about={}, setting="chats")
    assert build(texts, {"held_out": {"chats": 2}, "corpus.rows": 2}) == windows(encode, prose[1:3])
    assert (load("test_tokens"), load("train_tokens")) == (
        windows(encode, prose[:1]),
        windows(encode, prose[1:2]),
    )
    counts = {"documents_pulled": 7, "documents_too_short": 1, "dropped_held_out": 2}
    counts |= {"dropped_near_held_out": 1, "dropped_contains_held_out": 1}
    assert read_metrics("corpus").items() >= counts.items()


@pytest.mark.parametrize("short", [0, 40])
def test_a_small_split_is_the_same_wherever_in_a_piece_it_ends(tmp_path, tokenizer, encode, prose, short):
    make_snapshot(tmp_path / "source", ["Too short."] * short + prose[:30])
    built = encode_heads(open_snapshot(tmp_path / "source"), tokenizer, 127).add_bos().take(5, "rows")
    assert built.tokens.tolist() == windows(encode, prose[:5])
    assert built.tally.read == short + 5
