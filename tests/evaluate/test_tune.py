from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from corpusmill.core.errors import CorpusmillError
from corpusmill.evaluate.search import descend
from corpusmill.settings.params import load_params
from stages import mix, score, selected
from tests.helpers import read_metrics


def blend(**settings):
    return {"mixed": {"blend": {"sources": {"speeches": 9, "code": 1}, **settings}}}


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(2500, 10_000)), min_size=4, max_size=4))
def test_the_search_finds_the_optimum_within_limits(sources):
    """The parts of the best mix are in proportion to these values, as far as the limits allow."""
    values, limits = map(np.array, zip(*sources, strict=True))
    found = descend(lambda parts: -(values * np.log(np.add(parts, 1e-9))).sum(), (2500,) * 4, list(limits))
    mixes = np.minimum(np.arange(0, 10_001)[:, None] * values, limits)
    assert sum(found) == 10_000 and all(found <= limits)
    assert found == pytest.approx(mixes[np.searchsorted(mixes.sum(axis=1), 10_000)], abs=200)


def test_the_weights_are_written_with_comments_kept_and_the_mix_builds(sources, corpora, command):
    sources(blend(bytes=60_000), held_out={"code": 60})
    params = Path("params.yaml")
    params.write_text(params.read_text().replace("code: 1", "code: 1  # a guess"))
    before = params.read_text()
    assert "tuned is better than present" in command("tune blend") and params.read_text() == before
    found = command("tune blend --write --json")
    weights = found["weights"]
    assert weights["code"] > 0.8 and sum(weights.values()) == pytest.approx(1)
    assert found["present"] == {"speeches": 0.9, "code": 0.1} and found["interval"][1] < 0
    after = before.replace("code: 1 ", f"code: {weights['code']} ")
    assert params.read_text() == after.replace("speeches: 9", f"speeches: {weights['speeches']}")
    mix.main("blend")
    assert "nothing better" in command("tune blend --write")


@pytest.mark.parametrize(
    "settings", [{"bytes": 200_000}, {"tokens": 60_000, "tokenizer": "data/pretrained/gpt2"}]
)
def test_a_small_source_is_used_up_to_max_repeats_and_no_further(sources, corpora, command, settings):
    anneal = {"share": 0.1, "sources": {"code": 1}}
    copies = corpora["code"] * 2  # which the mix drops
    sources(
        blend(max_repeats=1, anneal=anneal, **settings),
        held_out={"code": 80},
        texts=corpora | {"code": copies},
    )
    found = command("tune blend --write --json --tokens 60000")
    mix.main("blend")
    assert 0.9 < read_metrics("mix_blend")["sources"]["code"]["passes"] <= 1
    assert found["passes"]["code"] == pytest.approx(0.98, abs=0.02)


def test_a_trial_on_part_of_the_budget_knows_that_a_source_runs_out(sources, corpora, command):
    """Both sources are alike, so the small one deserves no more than its own size: a twentieth of the run."""
    texts = {"speeches": corpora["speeches"], "few": corpora["more"][:10], "exam": corpora["more"][10:70]}
    sources(blend(sources={"speeches": 1, "few": 1}, bytes=300_000, max_repeats=100), texts=texts)
    found = command("tune blend --on exam --tokens 100000 --json")
    assert found["weights"]["few"] < 0.15 and found["difference"] < 0


def test_a_mix_with_no_budget_does_not_shrink(sources, command):
    sources(blend(), held_out={"code": 60})
    mix.main("blend")
    size = read_metrics("mix_blend")["bytes"]
    assert "Set sources.mixed.blend.bytes" in command("tune blend --write")
    mix.main("blend")
    assert read_metrics("mix_blend")["bytes"] > 0.98 * size
    assert read_metrics("mix_blend")["sources"]["code"]["passes"] > 0.9


def test_keep_goes_to_the_share_that_is_like_the_target_unless_the_budget_needs_more(
    sources, corpora, command
):
    code, prose = corpora["code"], corpora["speeches"] + corpora["more"][:100]
    texts = {"pool": code[:70] + prose, "examples": code[70:]}
    best = {"selected": {"best": {"source": "pool", "like": "examples", "keep": 0.9}}}
    sources(best, held_out={"examples": 40}, texts=texts)
    score.main("best")
    found = command("tune best --tokens 70000 --write --json")
    assert found["keep"] == load_params().sources.selected["best"].keep == 0.2
    assert found["verdict"] == "better"
    selected.main("best")
    shards = {"s": {"source": "best", "tokenizer": "data/pretrained/gpt2", "train_tokens": 60_000}}
    sources(best, held_out={"examples": 40}, texts=texts, shards=shards)
    found = command("tune best --json")
    assert found["keep"] >= 0.5 and max(trial["passes"] for trial in found["trials"]) <= 1


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("code", {}, "code is neither. Name one: blend"),
        ("blend", {"sources": {"code": 1}}, "has one source"),
        ("blend", {"bytes": 10**7}, "no weights give sources.mixed.blend its budget"),
        ("blend", {"sources": {"code": 1, "more": 1}}, "nothing to take from more"),
    ],
)
def test_mistakes_say_how_to_mend_them(sources, command, name, settings, message):
    sources(blend(**settings), held_out={"more": None})
    with pytest.raises(CorpusmillError, match=message):
        command(f"tune {name} --on more")
