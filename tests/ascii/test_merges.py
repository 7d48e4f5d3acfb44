import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corpusmill.ascii.bundle import MIN_SIZE, Vocabulary, decode, encode
from corpusmill.ascii.folding import fold_batch
from corpusmill.ascii.learn import count_words, learn_letter_merges
from corpusmill.core.errors import CorpusmillError
from tests.ascii import naive


def learn(texts, wanted):
    words = count_words(fold_batch([text]) for text in texts)
    return list(learn_letter_merges(words, MIN_SIZE + wanted).merges)


def test_real_text_gives_the_merges_of_bpe_trainer_until_no_pair_occurs_twice(prose):
    merges = naive.trainer_merges(prose[:150], 8131)
    assert 2000 < len(merges) < 8131
    assert learn(prose[:150], len(merges)) == merges
    with pytest.raises(CorpusmillError, match=f"at {MIN_SIZE + len(merges)} entries"):
        learn(prose[:150], 8131)


@settings(max_examples=150)
@given(st.lists(st.text("aaabbc  ", max_size=60), max_size=6), st.integers(0, 30))
def test_ties_and_overlapping_pairs_go_as_in_bpe_trainer(texts, wanted):
    merges = naive.trainer_merges(texts, wanted)
    assert learn(texts, len(merges)) == merges
    assert encode(Vocabulary(tuple(merges)), texts).to_lists() == list(map(naive.encoder(merges), texts))


def test_a_long_word_counts_whole(prose):
    texts = [*prose[:20], "".join(random.Random(0).choices("ACGT", k=20_000))]
    assert learn(texts, 150) == naive.trainer_merges(texts, 150)


def test_one_run_of_five_million_letters():
    """A trainer or an encoder that is quadratic in a word's length would not finish."""
    text = "ab" * 2_500_000
    merges = learn([text], 4)
    assert merges == [("a", "b"), ("ab", "ab"), ("abab", "abab"), ("abababab", "abababab")]
    vocabulary = Vocabulary(tuple(merges))
    ids = encode(vocabulary, [text]).ids
    assert len(ids) == len(text) // 16
    assert decode(vocabulary, ids) == text
