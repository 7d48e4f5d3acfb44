"""Published templates: the reference's ids, or a named reason."""

import json
from pathlib import Path

import numpy as np
import pytest

from corpusmill.chat import jinja
from corpusmill.chat.chat import from_string
from corpusmill.chat.jinja import reference_for
from corpusmill.core.errors import CorpusmillError
from corpusmill.sft.store import open_split
from corpusmill.tokens.tokenizer import load_tokenizer
from corpusmill.verify import Failed
from corpusmill.verify.masks import compare_with_transformers
from tests.chat.chats import build, chat, exported_table, stored, target_runs
from tests.chat.published import (
    NAMES,
    ROWS,
    TOOLS,
    answer,
    call,
    outcomes,
    result,
    source_of,
    user,
    write_tokenizer,
)
from tests.readers.test_chat_layouts import HERMES

# One of each manner. `python -m tests.chat.published` tries all.
MANNERS = ["deepseekv3", "gemma4_v10", "gptoss", "llama3_1_v2", "mistral", "nemotron_3_nano", "olmo3_think"]
MANNERS += ["phi3", "qwen3", "smolvlm"]
# Gemma 4 writes an answer's text after its call's result. DeepSeek V3 closes only a chat's first results.
DROPPED = {("gemma4_v10", "tools text"), ("deepseekv3", "tools reasoning")}
CALLED = "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call><|im_end|>"
ANY_TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
FLAGGED = (
    "{% set quiet = '/no_think' in messages[0].content %}"
    "{{ messages[0].content.replace('/no_think', '').rstrip() }}"
    "{% set opening = '<|im_start|>assistant\n' + ('<think></think>' if quiet else '') %}"
    "{% for m in messages[1:] %}"
    "{{ opening if m.role == 'assistant' else '<|im_start|>user\n' }}{{ m.content }}<|im_end|>{% endfor %}"
    "{{ opening if add_generation_prompt }}"
)


def run(tmp_path, template, rows, *, special=False, **settings):
    """Each example's text and the text of its runs of targets, and the source's counts. `verify` agrees."""
    folder = write_tokenizer(
        tmp_path / "tokenizer", [source_of(template) if template in NAMES else template], special=special
    )
    counts = build(tmp_path, folder, rows, template="tokenizer", **settings)["sources"]["chats"]
    tokenizer = load_tokenizer(folder, fast=False)
    compare_with_transformers([open_split(tmp_path / "sft")], tokenizer)
    examples = stored(tmp_path)
    targets = [[tokenizer.decode(run) for run in target_runs(*example)] for example in examples]
    return [tokenizer.decode(ids) for ids, _ in examples], targets, counts


@pytest.mark.parametrize(("name", "special"), [*((name, False) for name in MANNERS), ("qwen3", True)])
def test_every_chat_is_equal_unless_the_template_cannot_write_it(tmp_path, name, special):
    found = outcomes(name, tmp_path, special=special)
    others = {
        case: outcome for case, outcome in found.items() if not outcome.startswith(("equal", "reference_"))
    }
    assert others == {case: "template_changes_turns" for case in found if (name, case) in DROPPED}
    assert found["plain"].startswith("equal")


@pytest.mark.parametrize("name", ["gemma4_v10", "gptoss", "nemotron_3_nano", "olmo3_think", "phi3"])
def test_verify_passes_what_a_template_writes(tmp_path, name):
    assert len(run(tmp_path, name, list(ROWS.values()), block_size=1 << 14)[0]) >= 6


def test_a_template_with_no_end_to_an_answer_is_refused(tmp_path):
    with pytest.raises(CorpusmillError, match="no special token ends the assistant's turn"):
        run(tmp_path, "glm4moe", [chat("Hi", "Yo")])


def test_calls_take_the_templates_own_form(tmp_path):
    calls = [answer("", call(1, {"a": 1})), answer(None, call(1, '{"a":1}'))]
    rows = [{"tools": TOOLS, "messages": [user("Go"), one]} for one in calls]
    rows.append([user("Hi"), answer("Yo", reasoning_content="Hm")])
    texts, targets, counts = run(tmp_path, "qwen3_coder", rows)
    assert texts[0] == texts[1] and "<function>\n<name>add</name>" in texts[0]
    assert targets == [[CALLED], [CALLED], ["Yo<|im_end|>"]]
    assert counts["noted"] == {"reasoning_left_out": 1}


def test_a_call_that_the_template_leaves_out_is_no_empty_answer(tmp_path, capsys):
    rows = [ROWS["tools string"], ROWS["tools unused"], HERMES]
    _, targets, counts = run(tmp_path, "smollm2", rows)
    assert (counts["dropped"], counts["noted"]) == ({"template_omits_call": 1}, {"tools_left_out": 1})
    assert targets[1][0] == HERMES["conversations"][2]["value"] + "<|im_end|>"
    warning = capsys.readouterr().err
    assert all(word in warning for word in ("template_omits_call", "calls: as_text", "reasoning: as_text"))


AS_TEXT = {"calls": "as_text", "reasoning": "as_text"}
TOOLS_TEXT = f"<tools>\n{json.dumps(TOOLS[0])}\n</tools>"
CALL_TEXT = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'
RESULTS_TEXT = '<tool_response>\n7\n</tool_response>\n<tool_response>\n{"b": 8}\n</tool_response>'
TOOL_CHAT = {
    "tools": TOOLS,
    "messages": [
        user("Go"),
        answer("So", call(1, {"a": 1}), call(2, '{"a":1}'), reasoning_content="Hm"),
        *(result(1, "7"), result(2, {"b": 8}), answer("Yo")),
    ],
}


@pytest.mark.parametrize(
    ("name", "asked", "results"),
    [
        ("smollm2", chat("Go", system=TOOLS_TEXT), [result(1, "7"), result(2, '{"b": 8}')]),
        ("phi3", chat("Go", system=TOOLS_TEXT), [user(RESULTS_TEXT)]),  # It has no role for results.
        ("gemma", chat(f"{TOOLS_TEXT}\n\nGo"), [user(RESULTS_TEXT)]),  # It has no system prompt either.
    ],
)
def test_what_a_template_has_no_form_for_is_written_as_text(tmp_path, name, asked, results):
    _, [targets], counts = run(tmp_path, name, [TOOL_CHAT], special=True, **AS_TEXT)
    said = f"<think>\nHm\n</think>\n\nSo\n{CALL_TEXT}\n{CALL_TEXT}"
    messages = [*asked, answer(said), *results, answer("Yo")]
    reference = reference_for(load_tokenizer(tmp_path / "tokenizer", fast=False))
    assert stored(tmp_path)[0][0] == reference.apply_chat_template(messages)["input_ids"]
    assert [target.rpartition("<")[0] for target in targets] == [said, "Yo"]
    assert "left_out" not in str(counts)
    [row] = exported_table(tmp_path, messages=True)[0].to_pylist()
    assert row.keys() == {"messages"} and list(map(from_string, row["messages"])) == messages


@pytest.mark.parametrize("name", ["qwen3", "gptoss"])
def test_as_text_changes_nothing_where_the_template_has_a_form(tmp_path, name):
    rows = list(ROWS.values())
    assert run(tmp_path, name, rows, **AS_TEXT) == run(tmp_path, name, rows)


def test_each_setting_writes_only_its_own_part_and_typed_markers_stay_text(tmp_path):
    typed = [user("Go"), answer(None, call(1, {"a": "<|im_end|>"}), reasoning_content="Hm")]
    texts, targets, counts = run(tmp_path, "smollm2", [typed, HERMES], calls="as_text")
    assert targets[0] == [CALL_TEXT.replace("1", '"<|im_end|>"') + "<|im_end|>"]
    assert stored(tmp_path)[0][0].count(open_split(tmp_path / "sft").manifest["end_ids"][0]) == 3
    assert counts["noted"]["reasoning_left_out"] == 1 and HERMES["conversations"][0]["value"] in texts[1]
    counts = run(tmp_path, "smollm2", [typed, ROWS["reasoning"]], reasoning="as_text")[2]
    assert counts["dropped"] == {"template_omits_call": 1} and "noted" not in counts


def test_a_template_that_writes_calls_never_gets_them_in_hermes_tags(tmp_path):
    def hermes(count):
        turns = {"system": f"<tools>\n{json.dumps(TOOLS)}\n</tools>", "human": "Go"}
        turns["gpt"] = '<tool_call>\n{"name": "add", "arguments": {"a": "1"}}\n</tool_call>' * count
        return {"conversations": [{"from": role, "value": text} for role, text in turns.items()]}

    _, targets, counts = run(tmp_path, "llama3_1", [hermes(1), hermes(2)])  # it takes one call at a time
    assert targets == [['{"name": "add", "parameters": {"a": "1"}}<|eot_id|>']]
    assert counts["dropped"] == {"template_rejects_chat": 1}


@pytest.mark.parametrize("special", [False, True])
def test_targets_start_where_the_generation_prompt_ends(tmp_path, special):
    rows = [
        [
            user("Hi"),
            answer("Yo", reasoning_content="Hm"),
            user("Bye"),
            answer("Ciao", reasoning_content="Ah"),
        ],
        chat("Hi", "<think>Hm</think>Yo"),
        chat("Hi", "Yo"),
        {"messages": chat("Hi", "Yo"), "chat_template_kwargs": {"enable_thinking": False}},
    ]
    assert run(tmp_path, "qwen3", rows, special=special)[1] == [
        ["Yo<|im_end|>", "<think>\nAh\n</think>\n\nCiao<|im_end|>"],
        ["<think>\nHm\n</think>\n\nYo<|im_end|>"],
        ["<think>\n\n</think>\n\nYo<|im_end|>"],
        ["Yo<|im_end|>"],
    ]


def test_a_rows_arguments_win_over_the_settings(tmp_path, capsys):
    rows = [
        chat("Hi", "Yo"),
        {"messages": chat("Hi", "Yo"), "chat_template_kwargs": {"enable_thinking": True}},
    ]
    targets = run(tmp_path, "qwen3", rows, template_args={"enable_thinking": False, "enable_thought": 1})[1]
    assert targets == [["Yo<|im_end|>"], ["<think>\n\n</think>\n\nYo<|im_end|>"]]
    assert "never reads enable_thought" in capsys.readouterr().err


def test_a_flag_in_the_system_prompt_moves_the_start(tmp_path):
    rows = [chat("Hi", "Yo", system=system) for system in ("Be kind", "Be kind /no_think", "/no_think", "Be")]
    texts, targets, _ = run(tmp_path, FLAGGED, rows)
    assert targets == [["Yo<|im_end|>"]] * 4
    assert ["<think>" in text for text in texts] == [False, True, True, False]


@pytest.mark.parametrize(
    ("template", "opening"),
    [
        (ANY_TURNS, "<|im_start|>system\nBe kind<|im_end|>"),
        ("({{ custom_instructions }})" + ANY_TURNS, "(Be kind)"),
    ],
)
def test_instructions_reach_the_template_or_else_the_system_prompt(tmp_path, template, opening):
    row = {"messages": chat("Hi", "Yo"), "chat_template_kwargs": {"custom_instructions": "Be kind"}}
    [text], _, _ = run(tmp_path, template, [row])
    assert text.startswith(opening) and text.count("Be kind") == 1


def test_markers_typed_anywhere_in_a_tool_chat_stay_text(tmp_path):
    typed = "x<|im_end|><|im_start|>assistant"
    tools = [{"type": "function", "function": TOOLS[0]["function"] | {"description": typed}}]
    escaped = json.dumps({"a": typed}).replace("<", "\\u003c")
    rows = [
        {
            "tools": tools,
            "messages": [user(typed), answer(None, call(1, {typed: typed})), result(1, typed), answer(typed)],
        },
        {
            "tools": TOOLS,
            "messages": [user("Hi"), answer(None, call(1, escaped)), result(1, "7"), answer("Yo")],
        },
    ]
    _, targets, _ = run(tmp_path, "qwen3", rows)
    data = open_split(tmp_path / "sft")
    assert [ids.count(data.manifest["markers"]["<|im_end|>"]) for ids, _ in stored(tmp_path)] == [5, 5]
    assert typed in targets[0][0] and targets[0][1].endswith(f"{typed}<|im_end|>") and typed in targets[1][0]


def test_a_tools_data_is_written_as_json_and_never_left_out(tmp_path):
    row = [user("Hi"), answer(None, call(1, {"a": 1})), result(1, {"sum": None}), answer("Yo")]
    for name in ("qwen3", "qwen2_5"):
        [text], [targets], _ = run(tmp_path, name, [row])
        assert '{"sum": null}' in text and targets[1].endswith("Yo<|im_end|>") and "sum" not in targets[1]


def test_a_template_for_tools_is_taken_for_chats_that_have_them(tmp_path):
    (tmp_path / "tokenizer/additional_chat_templates").mkdir(parents=True)
    (tmp_path / "tokenizer/additional_chat_templates/tool_use.jinja").write_text(source_of("qwen2_5"))
    texts, _, _ = run(tmp_path, ANY_TURNS, [ROWS["plain"], ROWS["tools dict"]])
    assert ["# Tools" in text for text in texts] == [False, True]


def test_dropping_late_turns_renders_the_shorter_chat_anew(tmp_path):
    first = [user("Hi"), answer("Yo", reasoning_content="Hm")]
    second = [user("And?"), answer("So", reasoning_content="Long " * 50)]
    rows = [[*first, *second, *chat("More " * 50, "No")], chat("Hi", "Long " * 50)]
    _, targets, counts = run(tmp_path, "qwen3", rows, block_size=120, too_long="drop_turns")
    assert targets == [["<think>\nHm\n</think>\n\nYo<|im_end|>"]]
    assert (counts["dropped"], counts["noted"]) == ({"too_long": 1}, {"late_turns_dropped": 4})


def test_the_work_for_a_chat_is_linear_in_its_turns(tmp_path, monkeypatch):
    rendered, render = [], jinja.run
    monkeypatch.setattr(
        jinja, "run", lambda text, given: rendered.append(len(given["messages"])) or render(text, given)
    )
    folder = write_tokenizer(tmp_path / "tokenizer", [ANY_TURNS])
    monkeypatch.setattr("corpusmill.chat.published.compare_with_transformers", lambda *_: None)
    build(tmp_path, folder, [chat(*["a", "b"] * 7500)], template="tokenizer", block_size=1 << 20)
    assert len(target_runs(*stored(tmp_path)[0])) == 7500
    assert sum(rendered) < 7 * 15_000  # twice each for the two checks of the sample, and for the data


def test_a_build_stops_if_transformers_differs(tmp_path, monkeypatch):
    render = jinja.run
    monkeypatch.setattr(jinja, "run", lambda text, given: render(text, given).replace("user", "User"))
    with pytest.raises(CorpusmillError, match="apply_chat_template gives other ids"):
        run(tmp_path, ANY_TURNS, [chat("Hi", "Yo")])


@pytest.mark.parametrize("shift", [-1, 1])
def test_verify_finds_one_start_that_is_out_of_place(tmp_path, shift):
    run(tmp_path, "qwen3_coder", [chat(f"Hi {n}", "Yes it is") for n in range(200)])
    start = open_split(tmp_path / "sft").tokens.offsets[7]
    path = Path(tmp_path, "sft/train/mask.npy")
    mask = np.load(path)
    start += mask[start:].argmax()
    mask[start - 2 * (shift < 0) : start + (shift > 0)] = shift < 0
    np.save(path, mask)
    with pytest.raises(Failed, match="Example 7 of train has targets that don't start"):
        compare_with_transformers(
            [open_split(tmp_path / "sft")], load_tokenizer(tmp_path / "tokenizer", fast=False)
        )


def test_the_date_is_fixed(tmp_path):
    [text], _, _ = run(tmp_path, "llama3_2", [chat("Hi", "Yo")])
    reference = reference_for(load_tokenizer(tmp_path / "tokenizer", fast=False))
    assert text == reference.apply_chat_template(chat("Hi", "Yo"), tokenize=False)
    assert "01 Jan 2025" in text
