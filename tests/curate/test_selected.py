import random
from itertools import accumulate, product
from pathlib import Path

import numpy as np
import pytest

from corpusmill.core.arrays import as_text_array
from corpusmill.core.documents import column_values
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import read_json
from corpusmill.curate import filters, linear
from corpusmill.curate.select import read_scores, selected_flags
from corpusmill.matching.held_out import HeldOut
from corpusmill.project.stanzas import pipeline
from corpusmill.settings.params import load_params
from corpusmill.settings.selected import SelectedSource
from tests.helpers import folder_bytes, read_metrics, run_stages


def pages(count, grade, seed):
    """Pages of 60 words, of which `grade` twentieths are from a vocabulary of their own."""
    chance = random.Random(f"{seed} {grade}")
    kinds = ["fine"] * 3 * grade + ["plain"] * (60 - 3 * grade)
    return [
        " ".join(f"{kind}{chance.randrange(80)}" for kind in chance.sample(kinds, 60)) for _ in range(count)
    ]


POOL = pages(90, 0, "pool") + pages(20, 8, "pool") + pages(90, 0, "more")


def test_like_keeps_the_share_most_like_the_examples(source, selected, small_pieces, capsys):
    source("pool", POOL, url=[f"page{n}" for n in range(200)])
    source("good", pages(40, 8, "good"))
    result = selected(like="good", keep=0.1)
    assert result.texts == POOL[90:110]
    assert column_values(result.table, "url") == [f"page{n}" for n in range(90, 110)]
    assert result.metrics["dropped"] == {"low_score": 180}
    scores = read_scores(Path("data/scores/best"))
    assert column_values(result.table, "score") == scores[90:110].tolist()
    assert [entry["score"] for entry in result.dropped] == [scores[entry["row"]] for entry in result.dropped]
    assert result.metrics["threshold"] == scores[90:110].min()
    assert sum(read_json(Path("data/raw/best/_snapshot.json"))["score_histogram"]["counts"]) == 200
    assert read_metrics("score_best")["auc"] > 0.9
    assert "warning" not in capsys.readouterr().err


def test_the_weights_of_several_targets_decide_whose_like_comes_first(source, settle, made):
    other = [text.replace("fine", "rare") for text in pages(50, 8, "other")]
    source("pool", POOL + other[:10])
    source("good", pages(40, 8, "good"))
    source("other", other[10:])
    for like, word in (({"good": 9, "other": 1}, "fine"), ({"good": 1, "other": 9}, "rare")):
        settle(like=like, keep=0.04)
        run_stages(Path(), "score best", "selected best")
        assert all(word in text for text in made("selected", "best").texts)


def test_label_learns_grades_on_their_own_scale(source, selected):
    grades = [grade for grade in range(6) for _ in range(50)]
    graded = [text for grade in range(6) for text in pages(50, 3 * grade, "graded")]
    source("good", [*graded, "No grade."], stars=[*map(str, grades), None])
    source("pool", [text for grade in (1, 4) for text in pages(30, 3 * grade, "pool")])
    result = selected(like="good", label="stars", min_score=2.5)
    assert result.table["line"].to_pylist() == list(range(31, 61))
    assert np.mean(column_values(result.table, "score")) == pytest.approx(4, abs=0.4)
    metrics = read_metrics("score_best")
    assert metrics["rank_correlation"] > 0.9
    assert (metrics["examples"], metrics["unlabelled_examples"]) == (300, 1)


@pytest.mark.parametrize("label", [None, "stars"])
def test_examples_that_teach_nothing_are_refused_even_if_repeated(source, selected, label):
    source("pool", pages(100, 0, "pool"))
    source("good", pages(100, 0, "good") * 3, stars=[n % 5 for n in range(100)] * 3)
    with pytest.raises(CorpusmillError, match="near chance"):
        selected(like="good", label=label, keep=0.5)


def test_being_drawn_as_a_counter_example_costs_a_document_nothing(source, monkeypatch):
    monkeypatch.setattr(filters, "_FEWEST_COUNTER_EXAMPLES", 100)
    monkeypatch.setattr(filters, "_quality", lambda *_: {})  # examples like the pool would be refused
    pool, good = source("pool", pages(200, 0, "pool")), source("good", pages(100, 0, "good"))
    scores, _ = filters.score_like(
        pool, pool.head(0), {"good": good}, SelectedSource(source="pool", like="good"), HeldOut()
    )
    drawn = filters.draw_examples(pool, 100, HeldOut().screen, 42).texts.to_pylist()
    assert 0.4 < filters.auc(scores, np.isin(pages(200, 0, "pool"), drawn)) < 0.6


def test_held_out_documents_and_their_near_copies_are_not_learned_from(source, monkeypatch):
    good, learned = pages(30, 8, "good"), []
    held_out = HeldOut({"test": source("test", [good[0], good[1] + " and more", POOL[0]])})
    features_of = filters.features_of
    monkeypatch.setattr(
        filters, "features_of", lambda texts: learned.extend(texts.to_pylist()) or features_of(texts)
    )
    pool, settings = source("pool", POOL), SelectedSource(source="pool", like="good")
    scores, metrics = filters.score_like(
        pool, pool.head(0), {"good": source("good", good)}, settings, held_out
    )
    assert learned == good[2:] + POOL[1:]
    assert (len(scores), metrics["held_out_examples"]) == (200, 3)


@pytest.mark.parametrize("noise", [0.1, 1, 2])
def test_the_model_is_the_rescaled_ridge_regression_with_the_least_error(monkeypatch, noise):
    monkeypatch.setattr(linear, "_FEWEST_STEPS", 200)
    texts = ["", *pages(14, 0, "a"), "?", *pages(14, 5, "b")]
    features, chance = linear.features_of(as_text_array(texts)), np.random.default_rng(0)
    for text, count in zip(texts, features.lengths, strict=True):
        words = text.strip("?").split()
        assert count == pytest.approx(len({*words, *zip(words, words[1:])}), abs=1)  # noqa: B905, RUF007
    targets = (np.arange(30) > 15) + noise * chance.random(30)
    weights, folds = 1 + chance.random(30), np.arange(30) % 5
    model, unseen = linear.train(features, targets, weights, folds)

    buckets, uses = np.unique(features.ids, return_counts=True)
    rows = np.array(
        [np.isin(buckets[uses > 1], row) / max(len(row), 1) ** 0.5 for row in features.to_lists()]
    )
    rows, candidates = np.c_[rows, np.ones(30)], []
    for penalty in (0.1, 1, 10, 100):
        diagonal = np.diag([penalty] * (rows.shape[1] - 1) + [0])
        weighted = (rows.T * weights * (folds != fold) for fold in range(5))
        predictions = [rows @ np.linalg.solve(each @ rows + diagonal, each @ targets) for each in weighted]
        line, error, *_ = np.polyfit(np.choose(folds, predictions), targets, 1, w=weights**0.5, full=True)
        if line[0] > 0:
            candidates.append((error[0], penalty, np.polyval(line, np.array(predictions))))
    _, penalty, predictions = min(candidates)
    assert model.penalty == penalty
    assert unseen == pytest.approx(np.choose(folds, predictions), abs=1e-6)
    assert model.scores(*model.sums(as_text_array(texts))) == pytest.approx(np.mean(predictions, 0), abs=1e-6)


def test_good_documents_among_the_counter_examples_are_found_on_the_usual_scale(source):
    chance = random.Random(0)

    def texts(count, words, first):
        """Draw words by Zipf's law, so that each text has rare ones to be remembered by."""
        ranks = range(first, 5000)
        weights = list(accumulate(1 / rank for rank in ranks))
        drawn = (chance.choices(ranks, cum_weights=weights, k=words) for _ in range(count))
        return [" ".join(f"w{rank}" for rank in each) for each in drawn]

    pool, good = source("pool", texts(60, 300, 10) + texts(540, 8, 1)), source("good", texts(15, 300, 10))
    settings = SelectedSource(source="pool", like="good")
    scores, metrics = filters.score_like(pool, pool.head(0), {"good": good}, settings, HeldOut())
    assert metrics["penalty"] > 0.1
    assert selected_flags(scores, keep=0.1)[:60].all()
    assert np.median(scores[:60]) == pytest.approx(1, abs=0.2)
    assert np.median(scores) == pytest.approx(0, abs=0.2)


def test_auc_and_rank_correlation_count_ties_as_halves():
    scores, good = np.array([1, 2, 2, 3, 0, 2.0]), np.array([0, 1, 0, 1, 1, 0], bool)
    pairs = [(a > b) + (a == b) / 2 for a, b in product(scores[good], scores[~good])]
    assert filters.auc(scores, good) == pytest.approx(np.mean(pairs))
    expected = np.corrcoef([2, 4, 4, 6, 1, 4], [2, 5, 2, 5, 5, 2])[0, 1]
    assert filters.rank_correlation(scores, good * 1.0) == pytest.approx(expected)


def test_keep_is_exact_among_equal_scores_and_joins_min_score():
    scores = np.array([1, 3, 2, 2, 2.0])
    assert np.flatnonzero(selected_flags(scores, keep=0.6)).tolist() == [1, 2, 3]
    assert np.flatnonzero(selected_flags(scores, keep=0.01)).tolist() == [1]
    assert np.flatnonzero(selected_flags(scores, min_score=2)).tolist() == [1, 2, 3, 4]
    assert np.flatnonzero(selected_flags(scores, keep=0.6, min_score=2.5)).tolist() == [1]


def test_same_bytes_at_any_worker_count_and_through_pickling(source, selected, small_pieces, each_way):
    source("pool", POOL)
    source("good", pages(40, 8, "good"))
    builds = [folder_bytes(selected(like="good", keep=0.3).folder.parent.parent) for _ in each_way]
    assert builds[0] == builds[1] == builds[2]


def test_the_cut_is_no_setting_of_the_stage_that_scores(settle):
    settle(like="good", keep=0.3, min_score=0.1)
    stages = pipeline(load_params())["stages"]
    scored, cut = (str(stages[name]["do"]["params"]) for name in ("score", "selected"))
    assert ".like" in scored and "keep" not in scored and "min_score" not in scored
    assert "'sources.selected.${key}'" in cut and "'sources.selected.${key}'" not in scored


@pytest.mark.parametrize(
    ("stars", "settings", "message"),
    [
        ([1, 2] * 10, {"keep": 0.5, "label": "star"}, "columns found: stars"),
        ([1] * 19 + ["good"], {"keep": 0.5, "label": "stars"}, "line 20: the column 'stars' is 'good'"),
        ([1] * 20, {"keep": 0.5, "label": "stars"}, "every example the grade 1"),
        ([1, 2] + [None] * 18, {"keep": 0.5, "label": "stars"}, "only 2 different documents"),
        ([""] * 20, {"keep": 0.5, "label": "stars"}, "only 0 different documents"),
        ([1] * 20, {"min_score": 3}, "min_score is 3, but the scores run from"),
        ([1] * 20, {}, "has no cut"),
        ([1] * 20, {"keep": 0.5, "model": "a/b"}, "either `like`"),
        ([1] * 20, {"keep": 0.5, "distill": 50}, "distill goes with `model`"),
        ([1] * 20, {"keep": 0.5, "like": "pool"}, "its own source"),
    ],
)
def test_what_cannot_be_learned_is_refused(source, selected, stars, settings, message):
    source("pool", POOL[:20])
    source("good", pages(20, 8, "good"), stars=stars)
    with pytest.raises(CorpusmillError, match=message):
        selected(**{"like": "good", **settings})


def test_the_scores_of_an_earlier_source_are_refused(source, selected):
    source("pool", POOL[:20])
    source("good", pages(20, 8, "good"))
    selected(like="good", keep=0.5)
    with pytest.raises(CorpusmillError, match="older than pool"):
        read_scores(Path("data/scores/best"), source("pool", POOL[20:40]))
