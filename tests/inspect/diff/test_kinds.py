"""Mixes, held-out text, comparisons and preference sets, and commits that an earlier release made."""

import json
import shutil
from collections import Counter

import pyarrow.parquet as pq
import pytest

from corpusmill.core import layout
from corpusmill.matching.choices import write_choices
from corpusmill.project.built_choices import built_choices
from corpusmill.project.lock import read_lock
from corpusmill.settings.params import load_params
from corpusmill.settings.scored import set_aside_requests
from tests.helpers import run, write_jsonl
from tests.inspect.report import blended, tiny
from tests.released import frozen


def commit_with_data(folder):
    """In git, where `diff` also looks, since that is quicker than DVC's cache."""
    run(folder, "git", "init", "--quiet")
    run(folder, "git", "add", "--force", "params.yaml", "dvc.lock", "metrics", "data")
    run(folder, "git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "commit", "-qm", "Build")


@pytest.fixture
def folder(tmp_path_factory, tmp_path, prose, monkeypatch):
    monkeypatch.chdir(copy := shutil.copytree(blended.shared(tmp_path_factory, prose), tmp_path / "project"))
    stages = {}
    for output in load_params().outputs():
        outs = [{"path": path.as_posix(), "md5": "0" * 32} for path in (output.path, output.origins) if path]
        stages[output.stage] = {"cmd": "", "outs": outs}
    (copy / "dvc.lock").write_text(json.dumps({"stages": stages}))
    commit_with_data(copy)
    return copy


def mixed_texts():
    return Counter(pq.read_table("data/raw/blend")["text"].to_pylist())


def test_every_output_is_compared(diff):
    assert diff("HEAD") == {}
    assert set(diff.unchanged) == {"settings", *(output.name for output in load_params().outputs())}


def test_a_new_weight_changes_the_mix_and_its_shards(folder, diff):
    old = mixed_texts()
    tiny.change_params(folder, {"sources.mixed.blend.sources.notes": 3})
    tiny.run_stages(folder, "mix blend", "shards blend")
    new, found = mixed_texts(), diff("HEAD")
    counts = f"{(new - old).total()} added, {(old - new).total()} removed, {(old & new).total()} in both"
    assert list(found) == ["settings", "raw/blend", "shards/blend"]
    assert found["raw/blend"][0] == f"documents: {counts}"
    assert found["shards/blend"][0] == f"train documents: {counts}"
    assert "sources.notes.target: 0.4 -> 0.6" in found["raw/blend"]
    assert not any("sha256" in line for line in found["shards/blend"])


def test_held_out_documents_are_compared_by_source(folder, diff):
    tiny.change_params(folder, {"held_out": {"notes": 13, "exam": None}})
    tiny.run_stages(folder, "held_out", "shards plain")
    found = diff("HEAD")
    assert found["held_out"][0] == "notes documents: 1 added, 0 removed, 12 in both"
    assert found["held_out"][1].startswith("+ notes.jsonl:13 ")
    assert found["held_out"][2] == "exam: only in workspace"
    assert "dropped.held_out: 12 -> 13" in found["shards/plain"]


def test_a_selection_says_why_a_document_went(folder, diff):
    tiny.change_params(folder, {"sources.selected.best.keep": 0.2})
    tiny.run_stages(folder, "selected best")
    found = diff("HEAD")["raw/best"]
    assert found[0] == "documents: 0 added, 3 removed, 12 in both" and "(dropped: low_score)" in found[1]


def test_a_changed_verdict_comes_first(folder, diff):
    shutil.copy("pages.jsonl", "noise.jsonl")
    tiny.run_stages(folder, "ingest noise", "compare order")
    assert diff("HEAD")["compare/order"][0] == "verdict on clean: better -> within_noise"
    tiny.change_params(folder, {"compare.order.candidates": ["clean", "noise"]})
    tiny.run_stages(folder, "compare order")
    assert diff("HEAD")["compare/order"][:2] == [
        "verdict on noise: baseline -> within_noise (against clean)",
        "verdict on clean: better (against noise) -> baseline",
    ]


def test_a_changed_preference_is_a_changed_example(folder, diff):
    first = blended.pair(0)
    swapped = first | {"chosen": first["rejected"], "rejected": first["chosen"]}
    write_jsonl(folder / "pairs.jsonl", [swapped, *map(blended.pair, range(1, 8))])
    write_jsonl(folder / "votes.jsonl", [blended.vote(0) | {"label": False}, *map(blended.vote, range(1, 9))])
    tiny.run_stages(folder, *blended.CHATS)
    found = diff("HEAD")
    assert found["chat_sets/prefs"][0] == "train examples: 2 added, 2 removed, 14 in both"
    assert found["chat_sets/votes"][0] == "train examples: 1 added, 1 removed, 8 in both"


def test_sections_may_come_and_go(folder, diff):
    (folder / "params.yaml").write_text(
        "sources: {local: {exam: {path: exam.jsonl}}}\nuser: {day: 2024-05-01}"
    )
    found = diff("HEAD")
    assert 'tokenizer: {"source": "clean", "vocab_size": 400} -> (none)' in found["settings"]
    assert 'user: (none) -> {"day": "2024-05-01"}' in found["settings"]
    assert found["raw/blend"][0] == found["held_out"][0] == "only in HEAD" and diff.unchanged == ["raw/exam"]


class TestReleased:
    @pytest.fixture
    def folder(self, tmp_path, gpt2, monkeypatch):
        monkeypatch.chdir(frozen.unpack(tmp_path, gpt2))
        commit_with_data(tmp_path)
        return tmp_path

    def test_a_rebuild_validates_on_the_same_rows_and_trains_on_no_others(self, folder, diff):
        assert diff("HEAD") == {}
        params = load_params()  # As `upgrade` does, keep the text that the release is scored on.
        write_choices(layout.SET_ASIDE_RECORD, built_choices(set_aside_requests(params), params, read_lock()))
        tiny.run_stages(folder, "shards llmc", "sft")
        found = diff("HEAD")
        assert set(found) <= {"set_aside", "shards/llmc", "sft"}
        for name in ("shards/llmc", "sft"):
            assert ": 0 added, " in found[name][0]
            assert any(line.startswith("val") and ": the same " in line for line in found[name])
