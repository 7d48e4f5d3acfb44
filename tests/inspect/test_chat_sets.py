"""`show --dropped`, `profile` and the report on a chat set, held to `transformers` and to a rebuild."""

import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from stages import ingest, report, set_aside, sft
from tests.helpers import read_metrics, write_jsonl
from tests.tiny_models import chat

SHORT = [chat(f"q{n}", "yes " * n) for n in range(1, 11)]
LONG = [chat(f"Q{n}", "no " * 12 * n, "and?", "so") for n in range(1, 11)]


@pytest.fixture
def build(workspace, chat_model):
    write_jsonl(Path("short.jsonl"), [*SHORT, {"text": "No chat."}])
    write_jsonl(Path("long.jsonl"), LONG)

    def build(block_size):
        local = {name: {"path": f"{name}.jsonl"} for name in ("short", "long")}
        settings = {
            "sources": dict.fromkeys(local, 1),
            "tokenizer": str(chat_model),
            "validation_fraction": 0,
        }
        params = {"sources": {"local": local}, "sft": settings | {"block_size": block_size}}
        Path("params.yaml").write_text(json.dumps(params))
        for name in local:
            ingest.main(name)
        set_aside.main()
        sft.main()
        return read_metrics("sft")

    return build


def test_each_drop_is_shown_with_its_text_and_its_origin(build, command):
    lost = build(128)["sources"]["long"]["dropped"]["too_long"]
    found = json.loads(command("show", "sft", "--dropped", "--limit", 20, "--json")[1])
    assert found["dropped"] == {"not_a_chat": 1, "too_long": lost} and 0 < lost < 10
    texts = {(each["origin"]["file"], each["origin"]["line"]): each["text"] for each in found["excerpts"]}
    assert texts.pop(("short.jsonl", 11)) == "No chat."
    assert {place: text.split("\n")[0] for place, text in texts.items()} == {
        ("long.jsonl", n): f"Q{n}" for n in range(11 - lost, 11)
    }


def test_lengths_and_shares_are_those_of_the_template(build, command, chat_model):
    metrics = build(4096)
    found = json.loads(command("profile", "sft", "--json")[1])["chat_profile"]
    tokenizer = AutoTokenizer.from_pretrained(chat_model)
    lengths = sorted(len(tokenizer.apply_chat_template(row["messages"])["input_ids"]) for row in SHORT + LONG)
    assert [found["lengths"][key] for key in ("p5", "p50", "p95", "max")] == [
        lengths[n] for n in (0, 9, 18, 19)
    ]
    targets = {name: own["train"]["target_tokens"] for name, own in metrics["sources"].items()}
    assert {part["name"]: part["target_share"] for part in found["parts"]["source"]} == {
        name: round(count / sum(targets.values()), 4) for name, count in targets.items()
    }


def test_each_block_size_keeps_what_the_profile_and_the_report_say(build, command):
    build(100)
    blocks = json.loads(command("profile", "sft", "--json")[1])["chat_profile"]["blocks"]
    report.main()
    page = Path("data/report.html").read_text("utf-8")
    assert "Share of targets" in page and all(f'row">{each["block_size"]}' in page for each in blocks)
    assert len({each["kept"] for each in blocks}) > 2
    for each in blocks:
        metrics = build(each["block_size"])
        cut = sum(own["truncated"] for own in metrics["sources"].values())
        assert (each["kept"], each["whole"]) == (metrics["train"]["examples"], each["kept"] - cut)


def test_a_refusal_is_a_problem_and_a_short_answer_is_not(workspace, command):
    write_jsonl(Path("rows.jsonl"), [*SHORT, chat("Help me.", "I'm sorry, but I can't help with that.")])
    problems = json.loads(command("profile", "rows.jsonl", "--json")[1])["problems"]
    assert [(each["setting"], each["example"]["line"]) for each in problems] == [({"refusals": "drop"}, 11)]
