"""What a chat says of itself is obeyed: weights, labels, calls, reasoning and a template's markers."""

import json

import pyarrow as pa
import pytest

from corpusmill.chat.chat import UnusableChat, text_of_turns
from corpusmill.chat.cleaning import labelled_examples, spoken_texts
from corpusmill.chat.layouts import read_chat
from corpusmill.core.documents import TURNS
from corpusmill.curate.rules import languages_of
from tests.readers.reading import column, snapshot_of
from tests.readers.test_misreadings import RENDERED, SAVERS

ASKED = {"role": "user", "content": "Is the oven hot?"}
CALL = '<tool_call>\n{"name": "oven.probe", "arguments": {"rack": 2}}\n</tool_call>'


def answer(content="Yes.", **fields):
    return {"role": "assistant", "content": content, **fields}


def said(row):
    return [(turn["role"], turn["content"], turn["train"]) for turn in read_chat(row).turns]


def reason(row):
    with pytest.raises(UnusableChat) as raised:
        read_chat(row)
    return raised.value.reason


@pytest.mark.parametrize(
    "mark",
    [
        *({"loss": False}, {"Loss": "false"}, {"weight": 1, "loss": 0}, {"weight": "0.0"}, {"label": -1}),
        *({"label": "bad"}, {"step_loss_mask": 0}, {"mask": True}, {"train_detail": [{"train": False}]}),
        {"content": [{"type": "text", "value": "No.", "loss_weight": 0.0}]},
    ],
)
def test_a_marked_answer_is_context(mark):
    turns = said([ASKED, answer("No.") | mark, ASKED, answer(loss=True, label="quality:4")])
    assert turns[1::2] == [("assistant", "No.", False), ("assistant", "Yes.", True)]


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("layout", [{"instruction": "Hot?", "output": "No."}, {"text": RENDERED[0]}])
@pytest.mark.parametrize(
    ("field", "bad", "good", "count"),
    [
        ("label", -1, 1, "rejected_answer"),
        ("label", "Bad", "good", "rejected_answer"),
        ("weight", 0, 1, "zero_weight"),
    ],
)
def test_a_marked_row_is_dropped(in_project, name, layout, field, bad, good, count):
    snapshot = snapshot_of(name, SAVERS[name]([layout | {field: bad}, layout | {field: good}]))
    assert (len(column(snapshot)), snapshot.manifest["dropped"]) == (1, {count: 1})


def test_a_label_that_is_the_answer_is_a_class():
    row = {"prompt": "How was the pie?", "completion": " negative", "label": "negative"}
    assert said(row)[1] == ("assistant", " negative", True)
    assert reason(row | {"completion": "Ask someone else."}) == "rejected_answer"


def test_a_good_label_does_not_undo_a_weight():
    chat = read_chat({"messages": [ASKED, answer(loss=False)], "label": "good"}, keep_rejected=True)
    with pytest.raises(UnusableChat, match="no_answer"):
        labelled_examples(json.loads(chat.extra) | {"turns": chat.turns})


@pytest.mark.parametrize(
    "message",
    [
        answer(None, function_calls="oven.probe(rack=2)"),
        answer(None, function_calls="[oven.probe(rack=2)]"),
        answer(None, toolCalls=[{"name": "oven.probe", "args": {"rack": 2}}]),
        answer('{"rack": 2}', channel="commentary", recipient="functions.oven.probe"),
    ],
)
def test_a_call_under_another_name(message):
    assert said([ASKED, message])[1] == ("assistant", CALL, True)


@pytest.mark.parametrize(
    "messages",
    [
        [answer(reasoning_details=[{"type": "reasoning.encrypted", "data": "x"}, {"summary": "It glows."}])],
        [answer(thinking=True, thought="It glows.", finish_reason="stop", reasoning_effort="low")],
        [answer("It glows.", channel="analysis"), answer(channel="final")],
        [answer("It glows.", channel="analysis"), answer()],
    ],
)
def test_reasoning_under_another_name(messages):
    assert said([ASKED, *messages])[1:] == [("assistant", "<think>\nIt glows.\n</think>\n\nYes.", True)]


@pytest.mark.parametrize(
    ("fields", "count"),
    [
        ({"chain_of_thought": "It glows."}, "unread_call_or_reasoning"),
        ({"additional_kwargs": {"tool_calls": [{"id": 1}]}}, "unread_call_or_reasoning"),
        ({"action": {"name": "probe", "input": {}}}, "unread_call_or_reasoning"),
        ({"function_calls": "probe(rack)"}, "malformed_tool_call"),
    ],
)
def test_what_is_not_read_drops_the_chat(fields, count):
    assert reason([ASKED, answer(**fields)]) == count


def test_tools_in_the_first_message():
    first = {"role": "system", "content": "Cook.", "functions": '[{"name": "probe"}]'}
    assert said([first, ASKED, answer()])[0][1] == 'Cook.\n\n<tools>\n{"name": "probe"}\n</tools>'


@pytest.mark.parametrize(
    ("prompt", "form"),
    [
        ("<|im_start|>user\nHot?<|im_end|>\n<|im_start|>assistant\n", "{}<|im_end|>\n"),
        ("<|user|>\nHot?</s>\n", "<|assistant|>\n{}</s>\n"),
        ("<s>[INST] Hot? [/INST]", "{}</s>"),
        ("<bos><start_of_turn>user\nHot?<end_of_turn>\n<start_of_turn>model\n", "{}<end_of_turn>\n<eos>"),
        (
            "<|begin_of_text|><|start_header_id|>user<|end_header_id|>\n\nHot?<|eot_id|>"
            "<|start_header_id|>assistant<|end_header_id|>\n\n",
            "{}<|eot_id|>",
        ),
        (None, "<|user|>Hot?<|end|><|assistant|>{}<|end|>"),
    ],
)
def test_a_rendered_pair_reads_like_a_plain_one(prompt, form):
    row = {"prompt": prompt, "chosen": form.format("Yes."), "rejected": form.format("No.")}
    assert read_chat(row) == read_chat({"prompt": "Hot?", "chosen": "Yes.", "rejected": "No."})


def test_a_rendered_prompt_may_start_its_answer_but_not_fill_a_turn():
    prompt = "<|im_start|>user\nHot?<|im_end|>\n<|im_start|>assistant\n<think>\n"
    assert said({"input": prompt, "output": "Hm</think>Yes."})[1][1] == "<think>\nHm</think>Yes."
    assert reason([{"role": "user", "content": prompt}, answer()]) == "rendered_prompt"


def test_a_chat_has_the_language_of_what_is_said():
    english = "You are the helper of a bakery, and you should always answer with great care. " * 9
    turns = read_chat(
        [
            {"role": "system", "content": english},
            {"role": "user", "content": "Est-ce que le four est assez chaud pour le pain ?"},
            {"role": "tool", "content": english},
            answer(f"Oui, vous pouvez enfourner maintenant.\n```\n{english}\n```", reasoning=english),
        ]
    ).turns
    rendered = "".join(f"<|im_start|>{turn['role']}\n{turn['content']}<|im_end|>\n" for turn in turns)
    texts = [english, text_of_turns(turns), rendered, text_of_turns(turns[:1])]
    table = pa.table({"text": texts, "turns": pa.array([None, turns, None, turns[:1]], TURNS)})
    assert languages_of(spoken_texts(table)) == ["en", "fr", "fr", "en"]
