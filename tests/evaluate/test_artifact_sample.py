"""What the probe trains on, and what it must not."""

import re
from collections import Counter

import numpy as np
import pytest
import torch

from corpusmill.artifacts.open import TokenSplit
from corpusmill.core.errors import CorpusmillError
from corpusmill.evaluate.probe import (
    DOCUMENT_CHARACTERS,
    PASSAGE_TOKENS,
    choose_texts,
    draw_sample,
    encode_texts,
)
from corpusmill.tokens.tokenizer import load_tokenizer
from stages import vocab_bundle
from tests.helpers import make_snapshot, write_params

SECRET = (
    "The quiet heron waited by the frozen canal until seven purple barges had drifted slowly past the mill."
)


@pytest.fixture(scope="module")
def tokenizer(gpt2):
    return load_tokenizer(gpt2)


def stream(texts, tokenizer):
    return tokenizer.encode(texts).delimited(tokenizer.eos_id).ids


def draw(ids, scored, tokenizer, tokens=10**9, **options):
    scored = encode_texts(scored, tokenizer, "probe.p")
    return draw_sample(TokenSplit((ids,)), tokenizer, scored, tokens=tokens, setting="probe.p", **options)


def runs_of_words(text):
    words = re.findall("[a-z0-9]+", text.lower())
    return set(zip(*(words[start:] for start in range(13)), strict=False))


def test_every_tokenizer_loses_exactly_the_documents_that_share_13_words(streams, prose):
    write_params(streams, {"vocab_bundle.vocab_size": 100})
    vocab_bundle.main()
    words = SECRET.split()
    planted = [
        f"{prose[300]} {' '.join(words[:13]).upper()}!",
        f"{prose[301]} {', '.join(words[2:15])} {prose[302]}",
        f"{prose[303]} {' '.join(words[:12])}",
    ]
    texts, scored = [*prose[:60], *planted, prose[0]], [*prose[:3], SECRET]
    forbidden = set().union(*map(runs_of_words, scored))
    clean = [text for text in texts if not runs_of_words(text) & forbidden]
    assert [text in clean for text in planted] == [False, False, True]
    for path in ("data/pretrained/gpt2", "data/tokenizer", "data/vocab_bundle"):
        tokenizer = load_tokenizer(path)
        sample = draw(stream(texts, tokenizer), scored, tokenizer)
        assert sample.tokens.tolist() == stream(clean, tokenizer).tolist()
        dropped = {"shares_scored_text": len(texts) - len(clean)}
        assert sample.tally.as_metrics() == {"read": len(texts), "kept": len(clean), "dropped": dropped}


def test_text_without_spaces_is_kept_out_too(tokenizer):
    scored, other = "安静的苍鹭在结冰的运河边等待七艘紫色驳船", "今天早上我们一起去市场买了很多新鲜水果"
    sample = draw(stream([f"他说{scored[:14]}", other], tokenizer), [scored], tokenizer)
    assert sample.tokens.tolist() == stream([other], tokenizer).tolist()


def test_shuffled_tokens_lose_the_same_tokens_and_stay_shuffled(tokenizer, prose):
    ids = stream(prose[:40], tokenizer)
    order = torch.randperm(len(ids), generator=torch.Generator().manual_seed(7)).numpy()
    whole = draw(ids, prose[:4], tokenizer)
    shuffled = draw(ids[order], prose[:4], tokenizer, token_shuffle_seed=7)
    assert shuffled.tally == whole.tally
    assert Counter(shuffled.tokens.tolist()) == Counter(whole.tokens.tolist())
    assert shuffled.tokens.tolist() == ids[order[order >= len(stream(prose[:4], tokenizer))]].tolist()


def test_a_long_document_loses_only_the_part_with_the_scored_words(tokenizer):
    filler = tokenizer.encode([" word"]).ids.repeat(PASSAGE_TOKENS - 8)
    ids = np.concatenate([filler, tokenizer.encode([f" {SECRET}"]).ids, filler, filler])
    sample = draw(ids, [SECRET], tokenizer)
    assert sample.tokens.tolist() == ids[PASSAGE_TOKENS:].tolist()
    assert not runs_of_words(tokenizer.decode(sample.tokens)) & runs_of_words(SECRET)


def test_a_large_artifact_is_sampled_from_end_to_end(tokenizer, prose):
    sample = draw(stream(prose, tokenizer), [SECRET], tokenizer, tokens=10_000)
    drawn = [prose.index(text) for text in tokenizer.decode(sample.tokens).split("<|endoftext|>")[:-1]]
    assert 10_000 <= len(sample.tokens) < 10_000 + tokenizer.encode(prose).lengths.max()
    assert drawn == sorted(set(drawn)) and drawn[0] < 100 and drawn[-1] > 500
    assert sample.tally.read == len(drawn)


def test_scored_texts_are_the_heads_of_the_first_documents_that_are_long_enough(tmp_path):
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": SECRET}]
    texts = ["Too short.", f"Be brief.\n{SECRET}", "é " * 5000, SECRET]
    source = make_snapshot(tmp_path / "source", texts, [None, turns, None, None])
    assert choose_texts(source, 200, "probe.p") == [SECRET, texts[2][:DOCUMENT_CHARACTERS]]
    with pytest.raises(
        CorpusmillError, match=rf"probe.p.scored_bytes is 9000.* {3000 + 2 * len(SECRET)} bytes"
    ):
        choose_texts(source, 9000, "probe.p")
