"""`compare --model`, with a tiny chat model that has learned a task."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from ruamel.yaml import YAML
from transformers import AutoModelForCausalLM, AutoTokenizer

from corpusmill.core.errors import CorpusmillError
from corpusmill.core.snapshots import open_source
from corpusmill.curate.language_model import load_language_model
from corpusmill.evaluate import chat_samples, chat_tuning
from corpusmill.matching.held_out import load_scored
from corpusmill.project.stanzas import pipeline
from corpusmill.settings.params import load_params
from stages import chat_sets, compare, held_out, ingest, report, set_aside
from tests.helpers import read_metrics, write_jsonl
from tests.tiny_models import chat, swapped, toy_chats

CHATS = toy_chats(400)
SOURCES = {
    "good": CHATS[:120],
    "more": CHATS[120:240],
    "swapped": swapped(CHATS[240:360]),
    "test": CHATS[360:],
}


@pytest.fixture
def build(workspace, chat_model):
    """A function that builds these sources of chats, and the held-out text and chat sets around them."""

    def build(rows=SOURCES, **sections):
        local = {name: {"path": write_jsonl(Path(f"{name}.jsonl"), own).name} for name, own in rows.items()}
        for own in sections.get("chat_sets", {}).values():
            own["tokenizer"] = str(chat_model)
        YAML().dump(json.loads(json.dumps({"sources": {"local": local}, **sections})), Path("params.yaml"))
        for name in rows:
            ingest.main(name)
        if "held_out" in sections:
            held_out.main()
        if "chat_sets" in sections:
            set_aside.main()
            for name in sections["chat_sets"]:
                chat_sets.main(name)

    return build


def verdicts(comparison):
    return {each["name"]: each["verdict"] for each in comparison["candidates"]}


def test_swapped_answers_are_worse_in_either_order_and_more_good_ones_are_within_noise(
    build, command, chat_model
):
    build()
    found = command(f"compare good swapped more --model {chat_model} --json")
    assert verdicts(found) == {"good": "baseline", "swapped": "worse", "more": "within_noise"}
    assert list(found["targets"]) == ["their own"]
    first, second = (
        command(f"compare {names} --model {chat_model} --json")["candidates"][1]
        for names in ("good swapped", "swapped good")
    )
    assert (first["verdict"], second["verdict"]) == ("worse", "better")
    assert first["difference"] == pytest.approx(-second["difference"], abs=1e-4)


def test_junk_that_can_be_learned_does_not_win_on_its_own_chats(build, command, chat_model):
    junk = [
        chat(row["messages"][0]["content"], row["messages"][1]["content"] + " &nbsp;")
        for row in CHATS[120:240]
    ]
    build(SOURCES | {"junk": junk})
    for names in ("good junk", "junk good"):
        assert "each win on their own chats" in command(f"compare {names} --model {chat_model}")
    assert verdicts(command(f"compare good junk --on test --model {chat_model} --json"))["junk"] == "worse"


def test_the_untuned_loss_is_that_of_transformers_on_the_answers_alone(build, command, chat_model):
    build()
    found = command(f"compare good more --on test --model {chat_model} --tokens 2000 --json")
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(chat_model),
        AutoTokenizer.from_pretrained(chat_model),
    )
    total = targets = 0
    for row in SOURCES["test"]:
        asked = tokenizer.apply_chat_template(row["messages"][:1], add_generation_prompt=True)["input_ids"]
        ids = torch.tensor([tokenizer.apply_chat_template(row["messages"])["input_ids"][:-1]])
        labels = ids.masked_fill(torch.arange(ids.shape[1]) < len(asked), -100)
        count = ids.shape[1] - len(asked)
        total, targets = total + model(ids, labels=labels).loss.item() * count, targets + count
    assert found["targets"] == {"test": {"documents": 40, "target_tokens": targets}}
    assert found["untuned_loss"] == pytest.approx(total / targets, abs=1e-4)


def test_a_run_is_plain_adamw_on_the_masked_loss_from_the_published_weights(build, chat_model):
    build()
    model = load_language_model(chat_model, "--model")
    drawn = chat_samples.draw_chats(load_params(), "swapped", load_scored(load_params()), 10_000)
    chats, _ = chat_samples.encode(
        drawn.train.slice(0, 8), model.encoder([open_source("good")]), model.context
    )
    tuner = chat_tuning.Tuner(model)
    for _ in range(2):
        tuner.tune(chats, 2, lambda _: None)

    plain = AutoModelForCausalLM.from_pretrained(chat_model)
    optimizer = torch.optim.AdamW(plain.parameters(), weight_decay=0)
    for rows, rate in ((range(4), 0.05 / 32), (range(4, 8), 0.025 / 32)):
        ids, mask = (
            torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, each.take(list(rows)).to_lists())), True)
            for each in (chats.tokens, chats.mask)
        )
        plain(ids, labels=ids.masked_fill(mask == 0, -100)).loss.backward()
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    for ours, theirs, before in zip(tuner.weights, plain.parameters(), tuner.published, strict=True):
        assert (ours - theirs).abs().mean() < 0.01 * (theirs - before).abs().mean()


def test_no_candidate_trains_on_a_scored_prompt_or_a_near_copy(build):
    story = " ".join(f"word{number}" for number in range(60))
    scored = [chat("hi", "hello"), chat("tell a story", story)]
    trained = [chat("hi", "go away"), chat("a story, please", story + " the end"), chat("bye", "hello")]
    build({"scored": scored, "trained": trained})
    params = load_params()
    scored, trained = (
        chat_samples.draw_chats(params, name, load_scored(params), 10_000).train
        for name in ("scored", "trained")
    )
    assert chat_samples.apart_from({"scored": scored}, trained)["text"].to_pylist() == ["bye\nhello"]


def test_a_chat_set_keeps_its_weights_and_is_scored_on_its_validation_split_first(build):
    build(chat_sets={"blend": {"sources": {"good": 2, "more": 0}, "validation_fraction": 0.1}})
    drawn = chat_samples.draw_chats(load_params(), "blend", load_scored(load_params()), 10_000)
    texts, repeats = np.unique(drawn.train["text"].to_pylist(), return_counts=True)
    assert set(repeats) == {2} and len(texts) == read_metrics("chat_sets_blend")["train"]["examples"] // 2
    assert set(texts) < set(open_source("good").pieces[0].texts().to_pylist())
    assert drawn.to_score(len(drawn.validation)).equals(drawn.validation)
    assert not set(texts) & set(drawn.validation["text"].to_pylist())


def test_the_stage_takes_chat_sets_and_gives_the_figures_of_the_command_at_any_worker_count(
    build, command, chat_model, monkeypatch
):
    build(
        held_out={"test": 30},
        chat_sets={"right": {"sources": {"good": 1}}, "wrong": {"sources": {"swapped": 1}}},
        compare={"blends": {"candidates": ["right", "wrong"], "model": str(chat_model)}},
    )
    monkeypatch.setenv("CORPUSMILL_WORKERS", "1")
    compare.main("blends")
    monkeypatch.setenv("CORPUSMILL_WORKERS", "3")
    printed = command(f"compare right wrong --model {chat_model}")
    stored = read_metrics("compare_blends")["candidates"]["wrong"]
    assert f"{stored['low']:+.4f} to {stored['high']:+.4f}  worse" in printed
    assert "test (30 chats)" in printed and "will take about" in printed and "Untuned" in printed
    deps = pipeline(load_params())["stages"]["compare"]["do"]["deps"]
    assert {"data/chat_sets/right", "data/chat_sets/wrong"} <= set(deps)
    report.main()
    assert "nats per target token" in Path("data/report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("good prose", "prose has no chats to tune a model on"),
        ("good more --on prose", "prose has no chats to score"),
        ("good few", "The candidates have 0 chats to score"),
        ("good few --on test", "few has 3 chats to tune on"),
        ("good more --tokens 1e6", "--tokens is 1000000, but good has"),
        ("good pairs", "pairs is a dpo set"),
        ("good long --on test", r"long has 0 chats to tune on \(left out: 9 no_target_in_block\)"),
        ("good+pairs more", "joins the chat set pairs"),
        ("good mor", "no source 'mor'"),
    ],
)
def test_what_cannot_be_compared_is_named(build, command, chat_model, line, message):
    pairs = [{"prompt": f"q{number}", "chosen": "yes", "rejected": "no"} for number in range(5)]
    rows = SOURCES | {"prose": [{"text": "Plain text."}], "few": CHATS[:3], "judged": pairs}
    rows["long"] = [chat(f"q{number}" * 400, "yes") for number in range(9)]
    build(rows, chat_sets={"pairs": {"kind": "dpo", "sources": {"judged": 1}}})
    with pytest.raises(CorpusmillError, match=message):
        command(f"compare {line} --model {chat_model}")


def test_the_n_gram_model_points_to_the_chat_model(build, command, prose):
    chats = [chat(text[:100], text[100:]) for text in prose[:90]]
    build({"a": chats[:30], "b": chats[30:60], "c": chats[60:]})
    assert "give --model the model that you will tune" in command("compare a b --on c")
