"""Mixing, counts and the stage as a whole."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from corpusmill.core.errors import CorpusmillError
from corpusmill.curate.drops import read_dropped
from corpusmill.settings.params import load_params
from corpusmill.sft.store import SPLITS, open_split, read_lengths
from corpusmill.verify.run import verify
from stages import sft
from tests.chat.chats import answers, build, chat, numbered, snapshot_of, stored
from tests.helpers import folder_bytes, run_module, run_stages, write_jsonl, write_params


def lines(folder, source, split="train"):
    origins = open_split(folder / "sft", split).origins().to_pylist()
    return Counter(origin["line"] for origin in origins if origin["source"] == source)


@pytest.mark.parametrize(("weight", "count", "wanted"), [(3, 10, 30), (0.29, 100, 29), (2.5, 10, 25)])
def test_a_weight_gives_whole_repeats_then_a_sample(tmp_path, ours, weight, count, wanted):
    build(tmp_path, ours["chatml"], numbered(count), {"chats": weight})
    repeats = lines(tmp_path, "chats")
    assert repeats.total() == wanted
    assert {repeats[line] for line in range(1, count + 1)} <= {int(weight), int(weight) + 1}


def test_one_weight_changes_neither_another_sample_nor_the_validation_split(tmp_path, ours):
    sources = {"a": numbered(50), "b": numbered(30) + numbered(50, "riddle")}
    results = []
    for weight in (0, 0.3, 4):
        build(tmp_path, ours["chatml"], sources, {"a": weight, "b": 0.5}, validation_fraction=0.1)
        results.append((lines(tmp_path, "b"), folder_bytes(tmp_path / "sft/validation")))
    assert results[0] == results[1] == results[2]
    build(tmp_path, ours["chatml"], sources, {"b": 0.5}, validation_fraction=0.1, seed=7)
    assert lines(tmp_path, "b") != results[0][0]


def test_the_validation_split_is_the_same_for_another_tokenizer(tmp_path, ours):
    held_out = []
    for template in ("chatml", "tags"):
        build(tmp_path, ours[template], numbered(100), template=template, validation_fraction=0.1)
        held_out.append(lines(tmp_path, "chats", "validation"))
    assert held_out[0] == held_out[1] and len(held_out[0]) == 10


def brief(count):
    """Chats so short that none is a near copy of another."""
    return [chat(f"question {number}", "the answer") for number in range(count)]


def test_chats_that_are_cut_to_one_example_stay_on_one_side(tmp_path, ours, prose, monkeypatch):
    monkeypatch.setattr("corpusmill.chat.masks._CHATS_AT_ONCE", 1)
    rows = [chat(f"q{n % 10}", "the " * 70 + prose[n]) for n in range(50)]
    settings = {"block_size": 64, "too_long": "truncate", "split_by": "chat"}
    metrics = build(tmp_path, ours["chatml"], rows, validation_fraction=0.06, **settings)
    counts = metrics["sources"]["chats"]
    assert counts["dropped"] == {"copy_of_validation": 50 - counts["kept"]} and counts["read"] == 50
    train, validation = ({tuple(ids) for ids, _ in stored(tmp_path, split)} for split in SPLITS)
    assert validation and len(train) + len(validation) == len(train | validation) == 10


def test_validation_is_split_off_before_repeats(tmp_path, ours):
    metrics = build(tmp_path, ours["chatml"], brief(100), {"chats": 3}, validation_fraction=0.1)
    assert (metrics["train"]["examples"], metrics["validation"]["examples"]) == (270, 10)
    assert sorted([*lines(tmp_path, "chats"), *lines(tmp_path, "chats", "validation")]) == list(range(1, 101))


def test_copies_of_a_chat_are_counted_and_stay_on_one_side(tmp_path, ours):
    sources = {"a": brief(40) + brief(20), "b": brief(50)}
    metrics = build(tmp_path, ours["chatml"], sources, validation_fraction=0.3)
    train, validation = ({tuple(ids) for ids, _ in stored(tmp_path, split)} for split in SPLITS)
    assert validation and len(train) + len(validation) == len(train | validation) == 50
    assert [metrics["sources"][name]["duplicates"] for name in sources] == [20, 40]


def test_a_single_chat_goes_to_the_train_split(tmp_path, ours):
    build(tmp_path, ours["chatml"], numbered(1), validation_fraction=0.9)
    assert [len(stored(tmp_path, split)) for split in SPLITS] == [1, 0]


def test_a_source_keeps_a_chat_that_another_would_hold_out(tmp_path, ours):
    sources = {"one": numbered(1), "many": numbered(30)}
    metrics = build(tmp_path, ours["chatml"], sources, validation_fraction=0.99)
    assert [metrics["sources"][name]["train"]["examples"] for name in sources] == [1, 2]


def test_examples_is_the_exact_size_of_the_train_split_after_every_drop(tmp_path, ours):
    sources = {"a": [chat("Hi", "No " * 99)] * 9 + brief(50), "b": numbered(20, "riddle")}
    settings = {"block_size": 99, "too_long": "drop"}
    for examples, wanted in ((1, [1, 0]), (30, [17, 13]), (45, [25, 20])):
        build(tmp_path, ours["chatml"], sources, {"b": 2}, examples=examples, **settings)
        assert [list(lines(tmp_path, name).values()) for name in sources] == [[1] * n for n in wanted]
    with pytest.raises(CorpusmillError, match=r"examples is 46, but .* at most 45 .* a has 50, b has 20"):
        build(tmp_path, ours["chatml"], sources, {"b": 2}, examples=46, **settings)


def test_a_small_source_validates_on_one_chat_or_says_that_it_has_none(tmp_path, ours, capsys):
    for count, wanted in ((9, 0), (10, 1), (24, 1)):
        metrics = build(tmp_path, ours["chatml"], brief(count), validation_fraction=0.02)
        assert metrics["validation"]["examples"] == wanted
        assert ("validation split is empty" in capsys.readouterr().err) == (not wanted)


def test_each_drop_is_listed_with_its_row_and_lengths_tell_what_a_block_keeps(
    tmp_path, ours, prose, small_pieces
):
    rows = [*(chat(f"Why {n}?", "So " * n, "And?", "No " * n) for n in range(1, 90)), chat("Hi", prose[0])]
    rows[3], rows[80] = chat("Anyone?"), "Plain prose."
    for too_long in ("truncate", "drop", "drop_turns"):
        settings = {"too_long": too_long, "exam": prose[:1], "validation_fraction": 0.1}
        build(tmp_path, ours["chatml"], rows, block_size=5000, **settings)
        whole, least = (lengths.copy() for lengths in read_lengths(tmp_path / "sft"))
        counts = build(tmp_path, ours["chatml"], rows, block_size=150, **settings)["sources"]["chats"]
        assert counts["kept"] == (least <= 151).sum() == counts["truncated"] + (whole <= 151).sum()
        assert [each.tolist() for each in read_lengths(tmp_path / "sft")] == [whole.tolist(), least.tolist()]
        listed = list(read_dropped(tmp_path / "sft"))
        assert Counter(entry["reason"] for entry in listed) == counts["dropped"]
        assert all(entry.get("row", entry["line"] - 1) == entry["line"] - 1 for entry in listed)
        kept = [*lines(tmp_path, "chats"), *lines(tmp_path, "chats", "validation")]
        assert sorted([*kept, *(entry["line"] for entry in listed)]) == list(range(1, 91))
    assert {"file": "chats.jsonl", "line": 4, "reason": "no_answer", "source": "chats", "row": 3} in listed
    assert sorted(entry["tokens"] for entry in listed if "tokens" in entry) == sorted(whole[least > 151])


def test_counts_are_given_by_original_source_and_file(tmp_path, ours, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("corpusmill.artifacts.chat_counts._MOST_FILES", 2)
    files = {f"a/{n}.jsonl": numbered(10 * n, f"riddle {n}") for n in (1, 2, 3, 4)}
    files["b/long.jsonl"] = [chat(f"Say {n}", "No " * 99) for n in range(6)]
    for name, rows in files.items():
        write_jsonl(Path(name), rows)
    sources = {"local": {name: {"path": name} for name in "ab"}, "curated": {"clean": {"source": ["a", "b"]}}}
    settings = {"sources": {"clean": 1}, "tokenizer": str(ours["chatml"]), "block_size": 99, "examples": 70}
    Path("params.yaml").write_text(json.dumps({"sources": sources, "sft": settings}))
    run_stages(Path(), "ingest a", "ingest b", "curate clean", "sft")
    origins = json.loads(Path("metrics/sft_info.json").read_text())["origins"]
    assert (origins["b"]["kept"], origins["b"]["files"]["b/long.jsonl"]["dropped"]) == (0, {"too_long": 6})
    assert (
        "b/long.jsonl has 6 of 6 dropped" in capsys.readouterr().err
    )  # They are under a tenth of the source.
    assert (origins["a"]["train"]["examples"], origins["a"]["other_files"]["files"]) == (70, 2)
    data = open_split("data/sft")
    for name in ("a/3.jsonl", "a/4.jsonl"):
        own = [
            data.example(n)[1] for n, file in enumerate(data.origins()["file"].to_pylist()) if file == name
        ]
        wanted = {
            "examples": len(own),
            "tokens": sum(map(len, own)),
            "target_tokens": sum(int(mask.sum()) for mask in own),
        }
        assert origins["a"]["files"][name]["train"] == wanted
    assert [one for one in verify(load_params(), ["sft"]) if one.status == "failed"] == []


def test_origins_and_metrics_describe_the_stored_examples(
    tmp_path, ours, references, small_pieces, monkeypatch
):
    monkeypatch.setattr("corpusmill.sft.store._TOKENS_A_WRITE", 1000)
    sources = {"a": ["Plain prose.", chat("Anyone?"), *numbered(300)], "b": numbered(40, "riddle")}
    metrics = build(tmp_path, ours["chatml"], sources, {"b": 2}, block_size=99, validation_fraction=0.1)
    for split in SPLITS:
        data = open_split(tmp_path / "sft", split)
        tokens, targets = Counter(), Counter()
        for index, origin in enumerate(data.origins().to_pylist()):
            ids, mask = data.example(index)
            messages = sources[origin["source"]][origin["line"] - 1]
            assert ids.tolist() == references["chatml"].apply_chat_template(messages)["input_ids"]
            assert origin["tokens"] == len(ids)
            tokens[origin["source"]] += len(ids)
            targets[origin["source"]] += int(mask.sum())
        for name in sources:
            counts = metrics["sources"][name][split]
            assert (counts["tokens"], counts["target_tokens"]) == (tokens[name], targets[name])
            assert counts["target_share"] == round(targets[name] / tokens[name], 6)
        assert metrics[split]["fill_padded"] == round(tokens.total() / (100 * len(data)), 6)
        assert metrics[split]["fill_packed"] == round(tokens.total() / (100 * len(data.packed)), 6)


def test_a_failed_build_keeps_the_old_data(tmp_path, ours):
    build(tmp_path, ours["chatml"], numbered(3))
    before = folder_bytes(tmp_path / "sft")
    with pytest.raises(
        CorpusmillError, match=r"sft.sources.chats gave no examples \(dropped: 2 not_a_chat\)"
    ):
        build(tmp_path, ours["chatml"], ["Plain prose.", "More prose."])
    with pytest.raises(CorpusmillError, match="no example to train on"):
        build(tmp_path, ours["chatml"], numbered(3), {"chats": 0.01})
    assert folder_bytes(tmp_path / "sft") == before


def test_weights_that_are_all_zero_are_a_settings_error(tmp_path):
    write_params(tmp_path, {"sft.sources": {"chats": 0}})
    with pytest.raises(CorpusmillError, match=r"sft\.sources .*above 0"):
        load_params(tmp_path / "params.yaml")


def test_a_file_of_mixed_layouts_builds_with_counts_that_add_up(tmp_path, ours, references, monkeypatch):
    rows = [
        {"messages": chat("Hi", "one")},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "GPT", "value": "two"}]},
        {"instruction": "Count", "input": "", "output": "three"},
        chat("Hi", "four"),
        {"text": "<|user|>Hi<|end|><|assistant|>five<|end|>"},
        {"messages": chat([{"type": "image_url", "image_url": {"url": "cat.png"}}], "A cat")},
        {"messages": chat("Hi", "Go away"), "label": False},
        {"text": "Plain prose."},
    ]
    write_jsonl(tmp_path / "data/demo/chats.jsonl", rows)
    shutil.copytree(ours["chatml"], tmp_path / "data/tokenizer")
    write_params(tmp_path, {"holdout": None, "corpus": None, "shards": {}})
    monkeypatch.chdir(tmp_path)
    run_stages(Path(), "ingest chats", "sft")
    counts = json.loads((tmp_path / "metrics/sft_info.json").read_text())["sources"]["chats"]
    assert (counts["read"], counts["kept"]) == (8, 5)
    assert counts["dropped"] == {"non_text_content": 1, "not_a_chat": 1, "rejected_answer": 1}
    found = [answers(references["chatml"], example) for example in stored(tmp_path / "data")]
    assert found == [[f"{word}<|im_end|>"] for word in ("one", "two", "three", "four", "five")]


@pytest.mark.parametrize("template", ["chatml", "tokenizer"])
def test_same_bytes_in_another_process_folder_and_worker_count(
    tmp_path, ours, small_pieces, monkeypatch, template
):
    here, there = tmp_path / "here", tmp_path / "there"
    assert len(snapshot_of(here / "data/raw/chats", numbered(600)).pieces) > 3
    shutil.copytree(ours["chatml"], here / "data/tokenizer")
    with (here / "data/tokenizer/chat_template.jinja").open("a") as file:
        file.write("{# now it is not ours, so Jinja runs it #}")
    write_params(here, {"sft.template": template, "sft.sources.chats": 1.5})
    shutil.copytree(here, there)
    monkeypatch.chdir(here)
    monkeypatch.setenv("CORPUSMILL_WORKERS", "1")
    sft.main()
    result = run_module(there, "stages.sft", env={"CORPUSMILL_WORKERS": "2"})
    assert "gigatoken" not in result.stderr  # it ran on the fast engine
    for part in ("data", "metrics"):
        assert folder_bytes(here / part) == folder_bytes(there / part)


def test_a_built_in_template_imports_neither_jinja_nor_transformers(tmp_path, ours):
    snapshot_of(tmp_path / "data/raw/chats", numbered(5))
    shutil.copytree(ours["chatml"], tmp_path / "data/tokenizer")
    write_params(tmp_path)
    imports = run_module(tmp_path, "stages.sft", env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "corpusmill.chat.masks" in imports
    assert [name for name in ("jinja2", "transformers", "chat.published") if name in imports] == []
