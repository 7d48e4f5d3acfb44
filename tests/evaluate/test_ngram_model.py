import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from corpusmill.core.arrays import Ragged
from corpusmill.evaluate.measure import NgramModel

END = 3
PASSAGES = st.lists(st.lists(st.integers(0, 2), max_size=14), min_size=1, max_size=4)


def delimited(passages):
    return Ragged.from_lists([[END, *ids] for ids in passages])


def ngrams(ids, order):
    return Counter(tuple(ids[at : at + n]) for n in range(1, order + 1) for at in range(len(ids) - n + 1))


def naive_bits(trained, scored, vocab_size, order):
    counts, ids, bits = ngrams(trained, order), [END, *scored], 0
    for at in range(1, len(ids)):
        chance = (counts[ids[at],] + 0.5) / (len(trained) + 0.5 * vocab_size)
        contexts = [tuple(ids[at - size : at]) for size in range(min(order, at + 1))]
        for context in contexts[1:]:
            prior = 3 * max(counts[context], 1) ** 0.75
            chance = (counts[*context, ids[at]] + prior * chance) / (counts[context] + prior)
        for context in contexts[order - 3 : order - 1]:
            followers = [ids[n] for n in range(1, at) if tuple(ids[max(n - len(context), 0) : n]) == context]
            if followers:
                chance = 0.85 * chance + 0.15 * followers.count(ids[at]) / len(followers)
        bits -= math.log2(chance)
    return bits


@pytest.mark.parametrize(("vocab_size", "order"), [(4, 5), (2000, 3)])
@given(trained=PASSAGES, scored=PASSAGES)
def test_the_bits_are_those_of_a_plain_implementation(vocab_size, order, trained, scored):
    model, ids = NgramModel.for_scoring(delimited(scored), vocab_size), delimited(trained).ids
    expected = [naive_bits(ids.tolist(), passage, vocab_size, order) for passage in scored]
    assert model.bits(model.count(ids)) == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("vocab_size", [20, 1001])
def test_the_chances_of_the_next_token_add_up_to_one(vocab_size):
    """A score of bits per byte means nothing otherwise. The delimiter's chance is never asked for."""
    trained = np.concatenate([[END], np.random.default_rng(0).integers(4, 8, 5000), [8]])
    head = [4, 5, 6, 7, 4, 5, 6, 4, 5, 6]
    scored = [head, *([*head, token] for token in range(vocab_size) if token != END)]
    model = NgramModel.for_scoring(delimited(scored), vocab_size)
    bits = model.bits(model.count(trained))
    assert np.exp2(bits[0] - bits[1:]).sum() == pytest.approx(1, abs=1e-3)


@given(PASSAGES, PASSAGES, st.integers(0, 60))
def test_the_counts_of_two_stretches_add_up_to_those_of_both(trained, scored, cut):
    model, ids = NgramModel.for_scoring(delimited(scored), 4), delimited(trained).ids
    cut = min(cut, len(ids))
    assert np.array_equal(model.count(ids, 0, cut) + model.count(ids, cut), model.count(ids))
