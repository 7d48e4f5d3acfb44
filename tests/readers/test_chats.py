import json

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corpusmill.chat.chat import ROLES, UnusableChat
from corpusmill.chat.layouts import CHAT_FIELDS, may_be_chat
from corpusmill.core.documents import TURNS
from tests.chat.chats import parse_chat

ASKED = {"role": "user", "content": "Hi"}
ANSWERED = {"role": "assistant", "content": "Hello"}
MESSAGES = [ASKED, ANSWERED]
CALL = {"name": "add", "arguments": {"a": 1}}
RENDERED_CALL = '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'


def turns(row, **options):
    return [(turn["role"], turn["content"], turn["train"]) for turn in parse_chat(row, **options)]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": MESSAGES},
        MESSAGES,
        {"Messages": [{"Role": "USER", "Content": "Hi"}, {"role": " Assistant", "content": "Hello"}]},
        {"id": 1, "conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        {"instruction": "Hi", "input": "", "output": "Hello"},
        {"instruction": "", "input": "Hi", "output": "Hello", "system": "", "history": []},
        {"instruction": "Hi", "context": None, "response": "Hello", "category": "chat"},
        {"PROMPT": "Hi", "Completion": "Hello"},
        {"prompt": [ASKED], "completion": [ANSWERED], "label": True},
        {"prompt": "Hi", "chosen": "Hello", "rejected": "Go away"},
        {"prompt": "Hi", "chosen": MESSAGES},
        {"conversations": [ASKED], "chosen": {"from": "gpt", "value": "Hello"}},
        {"prompt": "Hi", "chosen": MESSAGES, "rejected": [ASKED], "messages": MESSAGES},
        {"messages": MESSAGES, "chosen": "Hello"},
        {"messages": [ASKED], "chosen": MESSAGES},
        {"messages": json.dumps(MESSAGES), "chosen": json.dumps(MESSAGES)},
        {"prompt": "Hi", "chosen": json.dumps(MESSAGES)},
        {"question": "Hi", "answer": "Hello"},
        {"prompt": "Hi", "question": "Hi", "answer": "Hello", "label": 0},
        {"messages": MESSAGES, "tools": "[]", "images": []},
        {"messages": None, "prompt": "Hi", "completion": "Hello"},
        {"messages": [ASKED | {"tool_calls": None}, ANSWERED | {"tool_calls": None, "weight": None}]},
        {
            "messages": [
                ASKED,
                {"role": "assistant", "content": [{"text": "Hel"}, {"value": "lo", "url": None}]},
            ]
        },
        {"messages": json.dumps(MESSAGES)},
        {"messages": repr(MESSAGES)},
        {"prompt": json.dumps([ASKED]), "completion": repr([ANSWERED])},
    ],
)
def test_every_layout_gives_the_same_turns(row):
    assert turns(row) == [("user", "Hi", False), ("assistant", "Hello", True)]
    assert isinstance(row, list) or may_be_chat(row)


@pytest.mark.parametrize(
    "row",
    [
        [1],
        [],
        "Hi",
        None,
        {"text": "Hi"},
        {"prompt": "Hi"},
        {"messages": 3},
        {"messages": []},
        [{"text": "Hi"}],
    ],
)
def test_other_rows_are_not_chats(row):
    assert parse_chat(row) is None


def test_context_history_and_system_prompt():
    row = {
        "instruction": "Add",
        "input": "1 2",
        "output": 3,
        "system": "Be brief.",
        "history": [["Hi", "Hello"]],
    }
    assert turns(row) == [
        ("system", "Be brief.", False),
        ("user", "Hi", False),
        ("assistant", "Hello", True),
        ("user", "Add\n\n1 2", False),
        ("assistant", "3", True),
    ]


def test_no_part_of_the_prompt_is_lost():
    row = {"instruction": "Be exact.", "question": "Why?", "input": "a", "context": "b", "answer": "So"}
    assert turns(row)[0] == ("user", "Be exact.\n\nWhy?\n\na\n\nb", False)
    system = {"role": "system", "content": "Be brief."}
    assert turns({"prompt": [system, ASKED], "chosen": MESSAGES}) == turns([system, *MESSAGES])


@pytest.mark.parametrize("reply", [[{"title": "a", "content": "b"}], ["a", "b"], [], {"value": "a"}])
def test_a_tools_own_json_is_kept_whole(reply):
    assert turns([{"role": "tool", "content": reply}]) == [("tool", json.dumps(reply), False)]


def test_an_answer_that_is_json_stays_as_written():
    assert turns({"prompt": "[1,2]", "completion": '[{"a":1}]'}) == [
        ("user", "[1,2]", False),
        ("assistant", '[{"a":1}]', True),
    ]


@pytest.mark.parametrize(
    "change",
    [
        {"weight": 0},
        {"loss_weight": 0.0},
        {"train": False},
        {"training": False},
        {"masked": True},
        {"content": None},
    ],
)
def test_an_answer_without_weight_or_content_is_no_target(change):
    assert [train for *_, train in turns([ASKED, ANSWERED | change, ASKED, ANSWERED])] == [0, 0, 0, 1]


def test_a_missing_answer_is_no_turn():
    assert turns({"instruction": "Hi", "output": ""}) == [("user", "Hi", False)]


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": CALL}]},
        {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": '{"a": 1}'}}]},
        {"role": "assistant", "content": None, "function_call": CALL},
        {"role": "assistant", "content": [{"type": "tool_call", "value": json.dumps(CALL)}]},
        {"role": "assistant", "content": [{"type": "tool_use", "name": "add", "input": {"a": 1}}]},
        {"from": "function_call", "value": json.dumps(CALL)},
    ],
)
def test_tool_calls_become_the_same_text(message):
    row = {"messages": [ASKED, message, {"from": "observation", "value": "2"}], "tools": '[{"name": "add"}]'}
    assert turns(row) == [
        ("system", '<tools>\n{"name": "add"}\n</tools>', False),
        ("user", "Hi", False),
        ("assistant", RENDERED_CALL, True),
        ("tool", "2", False),
    ]


def test_nulls_that_a_table_adds_to_arguments_are_removed():
    calls = [CALL, {"name": "stop", "arguments": {"now": True}}]
    rows = [{"messages": [ASKED, {"role": "assistant", "tool_calls": [call]}]} for call in calls]
    assert turns(pa.Table.from_pylist(rows).to_pylist()[0], null_filled=True)[1][1] == RENDERED_CALL


def test_reasoning_comes_before_the_answer():
    parts = [{"type": "reasoning", "value": "Hm."}, {"type": "text", "value": "Hello"}]
    for answer in (ANSWERED | {"content": parts}, ANSWERED | {"reasoning_content": "Hm."}):
        assert turns([ASKED, answer])[1] == ("assistant", "<think>\nHm.\n</think>\n\nHello", True)


def test_half_a_surrogate_pair_inside_a_cell_is_replaced():
    assert turns({"messages": r'[{"role": "user", "content": "x\ud83d"}]'}) == [("user", "x\ufffd", False)]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (
            [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a"}}]}],
            "non_text_content",
        ),
        ([{"role": "user", "content": {"image": "a.png"}}], "non_text_content"),
        ({"messages": MESSAGES, "images": ["a.png"]}, "non_text_content"),
        ({"messages": MESSAGES, "label": False}, "rejected_answer"),
        ({"prompt": "Hi", "completion": "Go away", "label": "False"}, "rejected_answer"),
        ({"messages": MESSAGES, "kto_tag": 0}, "rejected_answer"),
        ({"prompt": "", "completion": "Hello"}, "no_prompt"),
        ([{"role": "narrator", "content": "Hi"}], "unknown_role"),
        ({"messages": ["Hi", "Hello"]}, "malformed_turn"),
        ({"messages": '[{"role": "user", "cont'}, "malformed_turn"),
        ([ASKED, {"from": "function_call", "value": "{broken"}], "malformed_tool_call"),
        ([ASKED, ANSWERED | {"weight": 0.5}], "unsupported_weight"),
        ({"messages": "[" * 100_000}, "nested_too_deep"),
    ],
)
def test_what_cannot_be_represented_has_a_reason(row, reason):
    with pytest.raises(UnusableChat) as raised:
        parse_chat(row)
    assert raised.value.reason == reason


WORDS = st.sampled_from([*ROLES, "function_call", "tool_call", "text", "reasoning", "", "[", "{}"])
KEYS = st.sampled_from(["role", "content", "type", "text", "tool_calls", "function", "name", "weight"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=8,
)
MESSAGE = st.builds(
    lambda role, rest: {"role": role} | rest, WORDS, st.dictionaries(KEYS, VALUES, max_size=3)
)


@settings(max_examples=150)
@given(
    st.lists(MESSAGE, max_size=2), st.dictionaries(st.sampled_from(sorted(CHAT_FIELDS)), VALUES, max_size=3)
)
def test_any_row_gives_storable_turns_or_a_reason(messages, fields):
    try:
        parsed = parse_chat({"messages": messages} | fields)
    except UnusableChat as unusable:
        assert unusable.reason.isidentifier()
    else:
        assert pa.array([parsed], TURNS).to_pylist() == [parsed]
        assert all(turn["role"] == "assistant" for turn in parsed or [] if turn["train"])
