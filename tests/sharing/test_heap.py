"""`init` fits the `select` recipe to the data and the examples."""

import argparse
import inspect
from pathlib import Path

import pytest

from corpusmill.core.errors import CorpusmillError
from corpusmill.project.recipes import first_params
from corpusmill.settings.params import parse_params
from tests.helpers import write_jsonl


@pytest.fixture
def fitted(prose, tmp_path, monkeypatch):
    """The settings for these folders, each of which holds the kind of text that its name says."""
    monkeypatch.chdir(tmp_path)
    source = inspect.getsource(argparse)
    kinds = {
        "prose": prose[:60],
        "pool": prose[60:70],
        "three": prose[70:73],
        "code": [source[start : start + 2000] for start in range(0, 80_000, 2000)],
        "talk": [" ".join(text.split()[:20]) for text in prose[100:180]],
        "greetings": [f"Hello, number {number}!" for number in range(80)],
    }
    for name, texts in kinds.items():
        write_jsonl(Path(name, "rows.jsonl"), [{"text": text} for text in texts])
    write_jsonl(Path("chats/rows.jsonl"), [{"prompt": "Go on.", "completion": text} for text in prose[:20]])
    Path("2024 Book.txt").write_text("\n\n".join(prose[200:240]), "utf-8")

    def fitted(data, likes=(), tokens="2M", recipe="select"):
        return parse_params(first_params(recipe, tmp_path / "project", data, likes, tokens)[0])

    return fitted


def test_only_prose_gets_the_rules_and_all_lose_their_copies(fitted):
    pool, first = fitted(["prose", "code", "talk", "chats", "org/set"], ["pool"]).sources.curated.values()
    assert (first.source, first.keep_code, first.gopher_quality) == ("prose", "all", True)
    assert (pool.source, pool.dedup, pool.gopher_quality) == (
        ["prose_clean", "code", "talk", "chats", "set"],
        "near",
        False,
    )


def test_a_rule_that_the_examples_fail_is_off(fitted):
    [pool] = fitted(["prose"], ["talk", "code"]).sources.curated.values()
    assert pool.gopher_quality.word_count is None and pool.gopher_quality.hashes == 0.1
    [pool] = fitted(["prose"], ["org/unseen"]).sources.curated.values()
    assert not pool.gopher_quality


def test_a_quarter_is_scored_and_too_few_examples_still_guide_the_selection(fitted, capsys):
    params = fitted(["prose"], ["talk", "pool", "2024 Book.txt", "three", "greetings"])
    assert len(params.sources.selected["best"].targets) == 5
    assert params.compare["evidence"].targets == ["talk", "my_pool", "text_2024_book"]
    assert (params.held_out["talk"], params.held_out["my_pool"]) == (20, 4)
    warned = capsys.readouterr().err
    assert "three guides the selection, but gets no evidence" in warned and "greetings guides" in warned


def test_either_flag_may_come_alone(fitted):
    assert fitted(["prose"], ["talk"], tokens=None).sources.selected["best"].keep == 0.2
    with pytest.raises(CorpusmillError, match=r"has 10 examples.*Add a budget"):
        fitted(["prose"], ["pool"], tokens=None)
    params = fitted(["prose", "code"])
    assert params.sources.mixed[params.shards["pretrain"].source].tokens == 2_000_000 and not params.compare


def test_other_recipes_take_a_budget(fitted):
    assert fitted(["prose"], ["talk"], recipe="crawl").sources.selected["best"].tokens == 2_000_000
    assert fitted(["prose"], recipe="pretrain").shards["pretrain"].train_tokens == 2_000_000
