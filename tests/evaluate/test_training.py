import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from corpusmill.core.arrays import Ragged
from corpusmill.evaluate.transformer import Transformer, scoring_rows, train_and_score
from corpusmill.settings.evaluation import Budget


@given(st.lists(st.lists(st.integers(0, 5), max_size=9), max_size=5), st.integers(1, 7))
def test_each_id_is_scored_once_after_the_ids_before_it(documents, context):
    documents = [[1], *documents]
    rows, is_scored = scoring_rows(Ragged.from_lists(documents), 5, context)
    assert rows[:, 1:][is_scored].tolist() == [token for ids in documents for token in ids]
    assert rows[:, :-1][is_scored].tolist() == [token for ids in documents for token in [5, *ids][:-1]]


@pytest.mark.parametrize("vocab_size", [61, 512, 513, 2100])
def test_the_model_gives_a_distribution_that_does_not_see_ahead(vocab_size):
    model = Transformer(vocab_size, width=16, layers=1, context=3, seed=0)
    rows = torch.tensor([[7, 9, token, 3] for token in range(vocab_size)])
    losses = model(rows).detach()
    assert (-losses[:, 1]).exp().sum() == pytest.approx(1, abs=1e-4)
    assert losses[:, 0].std() < 1e-5 < losses[:, 2].std()


def test_the_score_is_the_entropy_of_a_known_source():
    """Each id is the one before plus 1, 2, 3 or 4: two bits, where counts alone need four."""
    ids = (np.cumsum(np.random.default_rng(0).integers(1, 5, 60_000)) % 16 + 20).astype(np.int32)
    budget = Budget(seeds=2, steps=150, batch_size=16, context=16, width=16, layers=1, learning_rate=0.02)
    scored = Ragged(ids[:2000], np.array([0, 2000]))
    runs = train_and_score(
        ids[2000:], scored, start_id=0, vocab_size=40, budget=budget, device="cpu", setting="p"
    )
    for run in runs:
        assert 1.98 < run.scored_bits / 2000 < 2.1
        assert 1.98 < run.losses[-10:].mean() / math.log(2) < 2.1
    assert runs[0].scored_bits != runs[1].scored_bits
