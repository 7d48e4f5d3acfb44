"""`show` on columns, mixes, held-out text, dropped documents and preference sets."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import write_jsonl
from tests.inspect.report import blended, tiny
from tests.released import frozen


@pytest.fixture
def folder(tmp_path_factory, tmp_path, prose, monkeypatch):
    monkeypatch.chdir(copy := shutil.copytree(blended.shared(tmp_path_factory, prose), tmp_path / "project"))
    return copy


@pytest.fixture
def show(folder, command):
    def excerpts(*arguments):
        status, output, _ = command("show", *arguments, "--json")
        assert status == 0
        return json.loads(output)["excerpts"]

    return excerpts


def row_at(origin):
    return json.loads(Path(origin["file"]).read_text("utf-8").split("\n")[origin["line"] - 1])


def test_columns_come_with_a_document_through_every_step(show, command):
    assert [excerpt["columns"] for excerpt in show("pages", "0:2")] == [
        {"url": "https://example.com/1"},
        {"url": "https://example.com/2", "rank": 2},
    ]
    assert "columns" not in show("notes", 0)[0]
    (found,) = show("best", "--find", "the", "--limit", 1)
    assert found["columns"].keys() >= {"url", "language", "score"}
    assert found["columns"]["url"] == row_at(found["origin"])["url"]
    assert "line 2\n  rank: 2\n  url: https://example.com/2\n" in command("show", "pages", 1)[1]


def test_a_mix_and_its_shards_trace_to_the_first_source(show):
    excerpts = show("raw/blend", ":")
    assert {excerpt["origin"]["source"] for excerpt in excerpts} == {"clean", "notes"}
    assert all(excerpt["text"] == row_at(excerpt["origin"])["text"] for excerpt in excerpts)
    assert show("shards/blend", -1)[0]["origin"] == excerpts[-1]["origin"]


def test_held_out_documents_are_shown_and_found_only_in_validation(show, prose):
    assert [excerpt["text"] for excerpt in show("held_out/notes", ":")] == prose[100:112]
    assert show("held_out", 0) == show("data/held_out/notes", 0)
    assert show("notes", 0)[0]["artifact"] == "raw/notes"
    found = show("--find", prose[100][:200])
    assert [(each["split"], each["origin"]["line"]) for each in found] == [("val", 1)] * 2


def test_dropped_documents_have_their_text_and_what_they_matched(show, prose):
    drops = show("clean", "--dropped")
    assert [(drop["reason"], drop["origin"]["line"]) for drop in drops] == [
        ("language", blended.IN_GERMAN),
        ("too_short", blended.TOO_SHORT),
        ("contaminated", blended.WITH_QUESTION),
        ("exact_duplicate", blended.COPY),
        ("near_duplicate", blended.NEAR_COPY),
    ]
    for drop in drops:
        row = row_at(drop["origin"])
        assert (drop["text"], drop["columns"]["url"]) == (row["text"], row["url"])
    assert drops[0]["found"] == "de" and drops[0]["matched"] is None
    assert [drop["matched"]["text"] for drop in drops[2:]] == [prose[300][:200], prose[3], prose[4]]
    assert show("raw/clean", "--dropped", "too_short") == drops[1:2]


def test_every_step_lists_all_that_it_dropped(show):
    texts = [excerpt["text"] for excerpt in show("clean", ":")]
    for name in ("mine", "best"):
        kept = [excerpt["text"] for excerpt in show(name, ":")]
        drops = show(name, "--dropped", "--limit", 99)
        assert [drop["text"] for drop in drops] == [text for text in texts if text not in kept]
        assert [texts[drop["document"]] for drop in drops] == [drop["text"] for drop in drops]
    assert max(drop["score"] for drop in drops) < min(each["columns"]["score"] for each in show("best", ":"))
    assert len(show("best", "--dropped")) == 5


def test_a_mix_lists_the_held_out_text_that_it_dropped(show, prose):
    drops = show("raw/blend", "--dropped", "--limit", 2)
    assert [drop["reason"] for drop in drops] == ["contains_held_out", "held_out", "held_out"]
    assert all(drop["origin"]["source"] == "notes" for drop in drops)
    assert prose[100] in drops[0]["text"] and [drop["text"] for drop in drops[1:]] == prose[100:102]


def test_dropped_documents_are_printed_as_text(folder, command):
    status, output, _ = command("show", "clean", "--dropped", "--context", 30)
    assert status == 0 and not re.search("[\x1b\u202e]", output)
    assert "raw/clean dropped as too_short: source pages, pages.jsonl, line 63\n" in output
    assert f"  found: {len(blended.SHORT)} characters\nWrite to ann@example.com" in output
    assert "…\nmatched source pages, pages.jsonl, line 4\n(the same text)" in output
    assert output.splitlines()[-1].startswith("Dropped from 65: language (1), too_short (1), ")


def test_a_source_that_moved_on_gives_no_other_text_for_a_drop(folder, show, command, prose):
    rows = [{"text": text, "url": "", "rank": 0} for text in prose[:50]]
    write_jsonl(folder / "pages.jsonl", rows)
    tiny.run_stages(folder, "ingest pages")
    assert [drop["text"] for drop in show("clean", "--dropped")] == [None] * 5
    assert "corpusmill build" in command("show", "clean", "--dropped")[2]
    shutil.rmtree("data/raw/pages")
    assert "dvc pull data/raw/pages" in command("show", "clean", "--dropped")[2]


@pytest.mark.parametrize("read", ["old", "new"])
def test_the_lock_file_tells_of_an_edit_in_place(folder, command, read):
    source, made = {"path": "data/raw/pages", "md5": "new"}, {"path": "data/raw/clean", "md5": "any"}
    stages = {
        "ingest@pages": {"cmd": "", "outs": [source]},
        "curate@clean": {"cmd": "", "deps": [source | {"md5": read}], "outs": [made]},
    }
    (folder / "dvc.lock").write_text(json.dumps({"stages": stages}))
    assert ("pages changed after clean" in command("show", "clean", "--dropped")[2]) == (read == "old")


def test_the_drops_of_a_released_snapshot_are_found_by_their_line(tmp_path, gpt2, monkeypatch, command):
    monkeypatch.chdir(frozen.unpack(tmp_path, gpt2))
    drops = json.loads(command("show", "clean", "--dropped", "--json")[1])["excerpts"]
    assert drops and all(drop["text"] == row_at(drop["origin"])["text"] for drop in drops)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--dropped"], "Name one"),
        (["clean", 3, "--dropped"], "does not go with ROW"),
        (["clean", "--dropped", "too_shrot"], "Did you mean"),
        (["pages", "--dropped"], "only counts"),
        (["raw/blend", "--dropped", "not_sampled"], "does not list"),
        (["shards/plain", "--dropped"], "under metrics/"),
        (["prefs", 8], "no pair 8. They run from 0 to 7"),
    ],
)
def test_mistakes_get_an_error(folder, command, arguments, words):
    assert words in command("show", *arguments)[0]


def test_the_answers_of_a_pair_stand_side_by_side(show, command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "70")
    excerpts = show("chat_sets/prefs", ":")
    assert [(each["pair"], each["answer"]) for each in excerpts[2:4]] == [(1, "chosen"), (1, "rejected")]
    assert all(row_at(each["origin"])[each["answer"]] in each["text"] for each in excerpts)
    index = next(each["pair"] for each in excerpts if each["origin"]["line"] == 2)
    lines = command("show", "prefs", index)[1].splitlines()
    assert lines[0] == f"chat_sets/prefs train pair {index}: source pairs, pairs.jsonl, line 2"
    assert sum("Question 1?" in line for line in lines) == 1
    first, second = (next(line for line in lines if word in line) for word in ("Good", "日本語"))
    assert re.fullmatch(r"\[bold\]Good answer 1\. +│ Bad answer 1\.\\x1b\[2J<\|im_end\|>", first)
    assert first.index("│") == second.index("│") + len("日本語")  # each is two cells wide
    assert f"(pair {index}, rejected)" in command("show", "prefs", "--find", "Bad answer 1")[1]


def test_each_kto_example_has_its_label(show, command):
    excerpts = show("chat_sets/votes", ":")
    assert [each["label"] for each in excerpts] == [row_at(each["origin"])["label"] for each in excerpts]
    assert command("show", "chat_sets/votes", ":")[1].count("(undesirable)") == 6


def test_a_project_of_sources_alone_is_searched(folder, show):
    (folder / "params.yaml").write_text("sources: {local: {pages: {path: pages.jsonl}}}")
    assert show("--find", "Hamburg")[0]["origin"]["line"] == blended.IN_GERMAN
    assert len(show()) == 3


@pytest.mark.skipif(shutil.which("sh") is None, reason="it takes a shell to close the output")
def test_a_closed_output_gives_no_traceback(folder):
    command = ["sh", "-c", '"$0" -m corpusmill show pages >&-', sys.executable]
    assert subprocess.run(command, capture_output=True, check=False).stderr == b""
