"""The settings that shape examples, and sets of preferences."""

import json
from itertools import product
from pathlib import Path

import pytest

from corpusmill.core.errors import CorpusmillError
from corpusmill.settings.params import load_params
from corpusmill.sft.store import SPLITS, open_split
from corpusmill.tokens.tokenizer import load_tokenizer
from corpusmill.verify.run import verify
from stages import chat_sets, ingest
from tests.chat.chats import build, chat, exported_table, stored, target_runs
from tests.chat.published import ROWS, answer, user
from tests.helpers import run_stages, write_jsonl

END = "<|im_end|>"
PAIRS = [
    {"prompt": f"Why {n}?", "chosen": "Just so, really." if n % 4 else "So", "rejected": "No way"}
    for n in range(8)
]


@pytest.fixture
def run(tmp_path, ours):
    """The text of each example's runs of targets, and the metrics."""
    decode = load_tokenizer(ours["chatml"], fast=False).decode

    def run(rows, **settings):
        metrics = build(tmp_path, ours["chatml"], rows, **settings)
        targets = [[decode(run).removesuffix(END) for run in target_runs(*one)] for one in stored(tmp_path)]
        return targets, metrics | metrics["sources"]["chats"]

    return run


def exported(tmp_path, **options):
    return exported_table(tmp_path, **options)[0].to_pylist()


@pytest.mark.parametrize("empty", ["", " \n", None])
def test_an_empty_turn_is_never_a_prompt_or_an_answer(run, empty):
    rows = [
        chat("Hi", empty),
        chat(empty, "Yo"),
        [answer("Yo")],
        [{"role": "system", "content": "Be kind"}, answer("Yo")],
        chat("Hi", empty, "Well?", "one", empty, "Pardon?", "Again", "two"),
        [answer("Welcome"), user("Hi"), {"role": "user"}, answer("three")],
    ]
    targets, counts = run(rows)
    assert targets == [["one", "two"], ["Welcome", "three"]]
    assert counts["dropped"] == {"no_answer": 1, "no_prompt": 3}
    assert counts["noted"] == {"answers_without_prompt": 1, "empty_turns": 3}


def test_loss_on_the_last_turn_or_on_all(run, tmp_path):
    rows = [chat("Hi", "one", "And?", "two"), chat("Hi", "three", "Bye")]
    assert run(rows, loss="last_turn")[0] == [["two"], ["three"]]
    weights = [
        [m.get("weight") for m in row["messages"]] for row in exported(tmp_path, messages=True, weights=True)
    ]
    assert sorted(weights, key=len) == [[None] * 3, [None, 0, None, None]]
    run(rows, loss="all")
    assert all(mask == [0] + [1] * (len(ids) - 1) for ids, mask in stored(tmp_path))


def test_a_default_system_prompt_goes_where_there_is_none(run, tmp_path):
    run([chat("Hi", "Yo"), chat("Hi", "Yo", system="Own"), ROWS["tools dict"]], default_system="Be kind")
    firsts = sorted(json.loads(row["messages"][0])["content"] for row in exported(tmp_path, messages=True))
    assert firsts == ["Be kind", "Be kind", "Own"]
    plain = stored(tmp_path)[0]
    run([chat("Hi", "Yo", system="Be kind")])
    assert stored(tmp_path) == [plain]


def test_drop_turns_keeps_the_most_whole_answers_that_fit(run, tmp_path):
    turns = chat("Hi", "one", "And?", "two", "More?", "three")
    run([turns[:2], turns[:4], turns])
    whole = stored(tmp_path)
    for block_size in {len(ids) + step for ids, _ in whole for step in (-2, -1)} - {len(whole[0][0]) - 2}:
        run([turns], block_size=block_size, too_long="drop_turns")
        assert stored(tmp_path) == [one for one in whole if len(one[0]) <= block_size + 1][-1:]


def test_a_split_by_prompt_shares_none(run, tmp_path):
    rows = [chat(f"Why {n % 50}?", f"Answer {n}") for n in range(200)]
    for split_by, is_shared in (("chat", True), ("prompt", False)):
        run(rows, validation_fraction=0.1, split_by=split_by)
        lines = (open_split(tmp_path / "sft", name).origins()["line"].to_pylist() for name in SPLITS)
        train, validation = ({line % 50 for line in some} for some in lines)
        assert validation and bool(train & validation) == is_shared


def test_pairs_are_kept_whole_or_dropped_by_reason(run, tmp_path):
    rows = [
        *PAIRS,
        {"chosen": chat("Hi", "Old", "Bye", "Ciao"), "rejected": chat("Hi", "Old", "Bye", "Go away now")},
        {"prompt": "Hi", "chosen": "Yo", "rejected": "Yo"},
        {"chosen": chat("Hi", "Yo"), "rejected": chat("Hey", "No")},
        {"chosen": chat("Hi", "a", "Bye", "Yo"), "rejected": chat("Hi", "b", "Bye", "No")},
        {"prompt": "Hi", "chosen": "Yo", "rejected": "No " * 200},
        chat("Hi", "Yo"),
    ]
    targets, metrics = run(rows, kind="dpo", block_size=100)
    assert targets[:2] + targets[-2:] == [["So"], ["No way"], ["Ciao"], ["Go away now"]]
    assert metrics["dropped"] == {
        "different_prompts": 2,
        "equal_answers": 1,
        "no_rejected_answer": 1,
        "too_long": 1,
    }
    assert (metrics["train"]["pairs"], metrics["train"]["chosen_longer"]) == (9, 6)
    wanted = {
        "prompt": chat("Hi", "Old", "Bye"),
        "chosen": [answer("Ciao")],
        "rejected": [answer("Go away now")],
    }
    assert wanted in exported(tmp_path)
    with pytest.raises(CorpusmillError, match="is a dpo set"):
        open_split(tmp_path / "sft")


def test_a_label_judges_the_last_answer_and_no_other_set_trains_on_a_bad_one(run, tmp_path):
    rows = [
        {"messages": chat("Hi", "Old", "Bye", "Bad"), "label": False},
        {"prompt": "Hi", "completion": "Good", "label": 1},
        PAIRS[0],
        chat("Hi", "Yo"),
    ]
    targets, metrics = run(rows, kind="kto")
    assert sorted(targets) == [["Bad"], ["Good"], ["No way"], ["So"]]
    assert (metrics["dropped"], metrics["train"]["undesirable"]) == ({"no_label": 1}, 2)
    labels = {
        row["completion"][0]["content"]: (row["label"], len(row["prompt"])) for row in exported(tmp_path)
    }
    assert labels == {"Bad": (False, 3), "Good": (True, 1), "So": (True, 1), "No way": (False, 1)}
    targets, metrics = run(rows)
    assert (targets, metrics["dropped"]) == ([["Good"], ["So"], ["Yo"]], {"rejected_answer": 1})


def test_held_out_text_in_a_rejected_answer_drops_the_pair(run, tmp_path, prose):
    _, metrics = run([*PAIRS, PAIRS[0] | {"rejected": prose[0]}], kind="dpo", exam=prose[:1])
    assert metrics["kept"] == 8 and sum(metrics["dropped"].values()) == 1


def test_the_stages_build_each_kind_and_verify_checks_it(tmp_path, ours, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labelled = [{"prompt": f"Why {n % 5}?", "completion": f"So {n}", "label": n % 2} for n in range(40)]
    write_jsonl(Path("rows.jsonl"), labelled + PAIRS)
    shared = {"sources": {"mine": 1.5}, "tokenizer": str(ours["chatml"]), "validation_fraction": 0.2}
    sets = {kind: shared | {"kind": kind} for kind in ("dpo", "kto")}
    sets["dpo"] |= {"examples": 3}
    sets |= {loss: shared | {"loss": loss} for loss in ("all", "last_turn")}
    params = {"sources": {"local": {"mine": {"path": "rows.jsonl"}}}, "chat_sets": sets}
    Path("params.yaml").write_text(json.dumps(params | {"chat_sets": {"dpo": sets["dpo"]}}))
    ingest.main("mine")
    Path("params.yaml").write_text(json.dumps(params))
    with pytest.raises(CorpusmillError, match="was read without its 20 bad answers"):
        chat_sets.main("kto")
    ingest.main("mine")
    run_stages(Path(), *(f"chat_sets {name}" for name in sets))
    results = list(verify(load_params(), [f"chat_sets/{name}" for name in sets]))
    assert [one for one in results if one.status == "failed"] == []
    assert [one for one in results if one.warning] == []
    assert ("chat_sets/dpo", "pairs", "passed") in {(one.artifact, one.check, one.status) for one in results}


def test_no_set_trains_on_a_prompt_that_another_validates_on(tmp_path, ours, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_jsonl(Path("talk.jsonl"), [chat(f"Why {n % 40}?", f"Ask a{n}@example.com") for n in range(80)])
    write_jsonl(Path("pairs.jsonl"), [PAIRS[1] | {"prompt": f"Why {n}?"} for n in range(20, 60)])
    sources = {
        "local": {name: {"path": f"{name}.jsonl"} for name in ("talk", "pairs")},
        "mixed": {"blend": {"sources": {"talk": 1}}},
        "curated": {"clean": {"source": "blend", "mask_emails": True}},
    }
    shared = {"tokenizer": str(ours["chatml"]), "validation_fraction": 0.25}
    sets = {
        "plain": shared | {"sources": {"clean": 1}},
        "dpo": shared | {"sources": {"pairs": 1}, "kind": "dpo", "seed": 1},
        "own": shared | {"sources": {"talk": 1}, "validation": "mine"},
    }
    sources["local"]["mine"] = {"path": str(write_jsonl(Path("mine.jsonl"), [chat("Why 0?", "No idea")]))}
    Path("params.yaml").write_text(json.dumps({"sources": sources, "chat_sets": sets}))
    stages = [*(f"ingest {name}" for name in sources["local"]), "mix blend", "curate clean"]
    run_stages(Path(), *stages, *(f"chat_sets {name}" for name in sets))
    decode, texts = load_tokenizer(ours["chatml"], fast=False).decode, {}
    for name, split in product(sets, SPLITS):
        data = open_split(Path("data/chat_sets", name), split, any_kind=True)
        texts[name, split] = [decode(ids) for ids in data.tokens.to_lists()]
    trained, scored = (
        {text.split(END)[0] for name in sets for text in texts[name, split]} for split in SPLITS
    )
    assert trained and not trained & scored
    assert [len(texts[name, "validation"]) for name in sets] == [20, 20, 1]
    assert all("[EMAIL]" in text for text in texts["plain", "validation"])
    assert capsys.readouterr().err == ""
    results = verify(load_params(), [f"chat_sets/{name}" for name in sets])
    assert [one for one in results if one.status == "failed" or one.warning] == []
