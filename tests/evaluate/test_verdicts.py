"""The interval is neither too narrow nor too wide, and harm is found."""

import random
import re
import textwrap

import numpy as np
import pytest

from corpusmill.core.arrays import as_text_array
from corpusmill.curate.prose import is_code
from corpusmill.evaluate.compare import compare, compare_samples
from corpusmill.evaluate.intervals import Measurement, difference, student_quantile
from corpusmill.evaluate.measure import measure_ngrams, ngram_model
from corpusmill.evaluate.targets import (
    Encoding,
    Sample,
    TargetSource,
    choose_targets,
    draw,
    training_passages,
)
from corpusmill.tokens.tokenizer import load_tokenizer
from tests.helpers import make_snapshot


@pytest.fixture(scope="module")
def texts(prose):
    return random.Random(0).sample(prose, len(prose))


@pytest.fixture(scope="module")
def targets(texts, gpt2, tmp_path_factory):
    scored = make_snapshot(tmp_path_factory.mktemp("scored") / "s", texts[:60])
    return choose_targets({"speeches": TargetSource(scored)}, Encoding(load_tokenizer(gpt2)))


@pytest.fixture(scope="module")
def whole(texts, targets, tmp_path_factory):
    source = make_snapshot(tmp_path_factory.mktemp("trained") / "s", texts[60:])
    return draw(training_passages(source), targets, 10**7)


def part(sample, rows):
    return Sample(sample.passages.take(rows), sample.documents[rows], sample.hashes[rows], 1, 0, 1)


def test_halves_of_one_source_used_whole_differ_by_what_the_interval_says(whole, targets):
    model, found = ngram_model(targets), []
    for split in range(100):
        order = np.random.default_rng(split).permutation(len(whole.passages))
        halves = part(whole, order[::2]), part(whole, order[1::2])
        tokens = min(half.tokens for half in halves)
        found.append(
            difference(*(measure_ngrams("", h.head(tokens), model, targets) for h in halves), targets)
        )
    assert sum(each.verdict != "within_noise" for each in found) <= 8
    spread = np.sqrt(np.mean([each.value**2 for each in found]))
    assert np.mean([each.high - each.value for each in found]) < 1.4 * 1.96 * spread


def test_the_interval_covers_the_choice_of_scored_documents_and_of_seeds(targets):
    """Models that differ by chance alone: on each document, or in each run."""
    rng, sizes, shifts = np.random.default_rng(0), targets.unit_sizes, np.zeros((20, len(targets.unit_sizes)))
    for seeds, noise in ((1, (1, len(sizes))), (4, (4, 1))):
        baseline = Measurement(np.zeros((seeds, len(sizes))), shifts, 20, {})
        others = (Measurement(rng.normal(size=noise) * sizes, shifts, 20, {}) for _ in range(400))
        assert (
            10
            <= sum(difference(baseline, other, targets).verdict != "within_noise" for other in others)
            <= 32
        )


def test_planted_harm_is_worse_and_a_copy_is_not(texts, targets, tmp_path):
    clean, rng = texts[60:], random.Random(0)
    jumbled = [" ".join(rng.sample(text.split(), len(text.split()))) for text in clean[:54]]
    foreign = [text.translate(str.maketrans("aeioutnsr", "eiouanrts")) for text in clean[:162]]
    candidates = {
        "clean": clean,
        "reordered": clean[::-1],
        "jumbled": jumbled + clean[54:],
        "foreign": foreign + clean[162:],
        "repeated": clean + 9 * clean[:180],
    }
    outcomes = compare(
        {name: make_snapshot(tmp_path / name, each) for name, each in candidates.items()}, targets
    )
    verdicts = [outcome["verdict"] for outcome in outcomes["candidates"].values()]
    assert verdicts == ["baseline", "within_noise", "worse", "worse", "worse"]


def test_layout_alone_changes_no_score(texts, targets, tmp_path):
    prose = [text.replace(". ", ".\n\n") for text in texts[60:200]]
    layouts = {
        "paragraphs": str,
        "no_blank_lines": lambda text: text.replace("\n\n", "\n"),
        "crlf": lambda text: text.replace("\n", "\r\n"),
        "wrapped": lambda text: textwrap.fill(text, 60, break_on_hyphens=False),
        "trailing_spaces": lambda text: text.replace("\n", "  \n") + " ",
        "indented": lambda text: textwrap.indent(text, "\t"),
    }
    sources = {name: make_snapshot(tmp_path / name, [*map(each, prose)]) for name, each in layouts.items()}
    _, *others = compare(sources, targets)["candidates"].values()
    assert {(each["difference"], each["verdict"]) for each in others} == {(0, "within_noise")}


def test_code_needs_its_lines_and_their_indentation_and_no_other_layout(corpora, targets, tmp_path):
    scored, code = make_snapshot(tmp_path / "scored", corpora["code"][:40]), corpora["code"][40:]
    code = [text for text, flag in zip(code, is_code(as_text_array(code)), strict=True) if flag]
    changes = {
        "code": str,
        "dense": lambda text: re.sub(r"\n+", " \r\n", text),
        "flush_left": lambda text: re.sub(r"\n +", "\n", text),
        "one_line": lambda text: " ".join(text.split()),
    }
    sources = {name: make_snapshot(tmp_path / name, [*map(each, code)]) for name, each in changes.items()}
    found = compare(sources, choose_targets({"code": TargetSource(scored)}, targets.encoding))["candidates"]
    assert found["dense"]["difference"] == 0
    assert found["flush_left"]["verdict"] == found["one_line"]["verdict"] == "worse"


def test_a_winner_equals_a_baseline_of_four_copies_with_about_a_quarter_of_the_tokens(whole, targets):
    repeated = whole.head(whole.tokens // 4).head(whole.tokens)
    outcome = compare_samples({"repeated": repeated, "whole": whole}, targets)["candidates"]["whole"]
    assert outcome["verdict"] == "better"
    assert 0.15 < outcome["tokens_to_equal"] / whole.tokens < 0.3


@pytest.mark.parametrize(("freedom", "published"), [(1, 12.706), (3, 3.182), (19, 2.093), (1000, 1.962)])
def test_the_quantiles_are_those_of_the_tables(freedom, published):
    assert student_quantile(freedom) == pytest.approx(published, abs=2e-3)
