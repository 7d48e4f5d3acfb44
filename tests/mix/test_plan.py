from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from corpusmill.core.errors import CorpusmillError
from corpusmill.mix.plan import phases_of, plan_mix
from corpusmill.settings.mixed import MixedSource

WEIGHTS = {"web": 0.7, "code": 0.2, "wiki": 0.1}


@pytest.fixture(scope="module")
def sizes():
    """From 5 to 50,000 tokens, sorted, so that a sample from the head would be of the shortest."""
    generator = np.random.default_rng(0)
    counts = {"web": 8000, "code": 1500, "wiki": 500}
    return {
        name: np.sort(generator.lognormal(6.3, 1.4, count).clip(5, 50_000).astype(int))
        for name, count in counts.items()
    }


def token_sources(plan, sizes):
    """The source of each token of the mix."""
    lengths = [sizes[plan.names[source]][row] for source, row in zip(plan.sources, plan.rows, strict=True)]
    return np.repeat(plan.sources, lengths)


def mix(weights, tokens=None, **more):
    return MixedSource(sources=weights, tokenizer="tokenizer.json", tokens=tokens, **more).at("m")


def shares(plan, tokens):
    return dict(zip(plan.names, np.bincount(tokens, minlength=len(plan.names)) / len(tokens), strict=True))


@pytest.mark.parametrize("seed", range(5))
def test_the_whole_every_tenth_and_the_anneal_have_their_shares(sizes, seed):
    plan = plan_mix(sizes, mix(WEIGHTS, 6_000_000, anneal={"share": 0.1, "sources": {"wiki": 1}}, seed=seed))
    tokens = token_sources(plan, sizes)
    assert 6_000_000 <= len(tokens) <= 6_024_000
    assert shares(plan, tokens) == pytest.approx({"web": 0.63, "code": 0.18, "wiki": 0.19}, abs=0.004)
    for tenth in np.array_split(tokens, 10)[:9]:
        assert shares(plan, tenth) == pytest.approx(WEIGHTS, abs=0.03)
    assert set(plan.sources[plan.phase_ends[0] :]) == {plan.names.index("wiki")}


def test_a_source_is_sampled_across_its_whole_length(sizes):
    rows = plan_mix(sizes, mix(WEIGHTS, 2_000_000)).rows_of("web")
    assert np.bincount(rows // 2000) / len(rows) == pytest.approx([0.25] * 4, abs=0.05)


def test_a_larger_budget_or_another_weight_keeps_the_samples(sizes):
    small = plan_mix(sizes, mix(WEIGHTS, 2_000_000))
    large = plan_mix(sizes, mix(WEIGHTS, 3_000_000))
    reweighted = plan_mix(sizes, mix(WEIGHTS | {"code": 0.6}, 2_000_000))
    for name in WEIGHTS:
        assert set(small.rows_of(name)) < set(large.rows_of(name))
    for name in ("web", "wiki"):
        assert set(reweighted.rows_of(name)) < set(small.rows_of(name))
    assert set(plan_mix(sizes, mix(WEIGHTS, 2_000_000, seed=1)).rows) != set(small.rows)


def test_neither_the_order_nor_the_scale_of_the_weights_matters():
    assert phases_of(mix(WEIGHTS)) == phases_of(mix({"wiki": 1, "unused": 0, "code": 2, "web": 7}))
    assert list(phases_of(mix(WEIGHTS))[0].shares) == sorted(WEIGHTS)


SIZES = st.lists(st.sampled_from([0, 1, 2, 7, 30, 1000]), min_size=1, max_size=30).filter(any).map(np.array)
SOME_WEIGHTS = st.dictionaries(st.sampled_from("abc"), st.sampled_from([0.01, 0.3, 1, 7]), min_size=1)


@given(
    st.tuples(SIZES, SIZES, SIZES), SOME_WEIGHTS, st.none() | SOME_WEIGHTS, st.none() | st.integers(1, 900)
)
def test_no_document_comes_again_before_all_have_come(lists, weights, anneal, budget):
    sizes = dict(zip("abc", lists, strict=True))
    plan = plan_mix(
        sizes, mix(weights, budget, anneal=anneal and {"share": 0.25, "sources": anneal}, max_repeats=1000)
    )
    passes = []
    for name in plan.names:
        rows, usable = plan.rows_of(name).tolist(), set(np.flatnonzero(sizes[name]))
        for start, end in pairwise(range(0, len(rows) + len(usable), len(usable))):
            assert set(rows[start:end]) <= usable
            assert set(Counter(rows[start:end]).values()) == {1}
        passes.append(len(rows) / len(usable))
    if budget is None:
        assert max(passes) == 1
    else:
        assert len(token_sources(plan, sizes)) >= budget


def test_too_many_passes_are_a_missed_budget_whose_advice_works():
    sizes, weights = {"big": np.full(900, 10), "small": np.full(10, 10)}, {"big": 3, "small": 1}
    with pytest.raises(
        CorpusmillError, match=r"m.tokens is 801, but small ran out.* 2.01 times.*tokens to 800,"
    ):
        plan_mix(sizes, mix(weights, 801, max_repeats=2))
    assert len(plan_mix(sizes, mix(weights, 800, max_repeats=2)).rows_of("small")) == 20


def test_narrow_sizes_do_not_wrap_in_a_mix_of_billions(sizes):
    wide = {name: own * 5000 for name, own in sizes.items()}
    narrow = {name: own.astype(np.uint32) for name, own in wide.items()}
    plans = [plan_mix(each, mix(WEIGHTS, 3 * 10**10)) for each in (wide, narrow)]
    assert plans[0].rows.tolist() == plans[1].rows.tolist()
