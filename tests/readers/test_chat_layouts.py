"""The layouts of public sets, and what a snapshot keeps of a chat beside its turns."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from corpusmill.chat.chat import UnusableChat, map_chat_texts, prompts_of, text_of_turns
from corpusmill.chat.layouts import read_chat
from corpusmill.core.documents import TURNS
from corpusmill.core.errors import CorpusmillError
from tests.chat.chats import parse_chat
from tests.readers.reading import column, jsonl, snapshot_of
from tests.readers.test_chats import ANSWERED, ASKED, CALL, MESSAGES, RENDERED_CALL, turns

pytestmark = pytest.mark.usefixtures("in_project")

HELLO = [("user", "Hi", False), ("assistant", "Hello", True)]
OLD, BYE = {"role": "assistant", "content": "Old"}, {"role": "user", "content": "Bye"}
WORSE = {"role": "assistant", "content": "Go away"}
ADD = {"name": "add", "description": "Adds.", "parameters": {"type": "object", "properties": {"a": {}}}}
STANDARD_CALL = {"type": "function", "function": CALL}


def extra(row, **options):
    return json.loads(read_chat(row, **options).extra or "{}")


def contents(side):
    return [turn["content"] for turn in side["turns"]]


def test_a_plain_chat_needs_no_chat_column():
    assert read_chat({"id": 1, "messages": MESSAGES, "label": True}).extra is None


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"instruction": "Be brief.", "prompt": "Why?"}, "Be brief.\n\nWhy?"),
        ({"instruction": "Be brief.", "query": "Why?", "context": "So."}, "Be brief.\n\nWhy?\n\nSo."),
        ({"instruction": "Be brief.", "prompt": "Be brief. Why?"}, "Be brief. Why?"),
        ({"instruction": "Add", "input": "1", "prompt": "### Instruction:\nAdd\n### Input:\n1"}, "Add\n\n1"),
    ],
)
def test_each_part_of_a_prompt_comes_once(row, prompt):
    assert turns(row | {"response": "Hello"})[0] == ("user", prompt, False)


def test_an_instruction_beside_a_list_of_messages_is_the_system_turn():
    row = {"instruction": "Be brief.", "prompt": [ASKED], "response": "Hello"}
    assert turns(row) == [("system", "Be brief.", False), *HELLO]


@pytest.mark.parametrize(
    "row",
    [
        {"chosen": "\n\nHuman: Hi\n\nAssistant: Hello", "rejected": "\n\nHuman: Hi\n\nAssistant: Go away"},
        {"chosen": "User: Hi\r\nAssistant: Hello", "rejected": "User: Hi\r\nAssistant: Go away"},
        {"prompt": "\n\nHuman: Hi\n\nAssistant:", "chosen": " Hello", "rejected": " Go away"},
        {"prompt": "Hi", "chosen": "Hello", "rejected": "Go away"},
        {"prompt": "Hi", "chosen": MESSAGES, "rejected": [ASKED, WORSE], "messages": MESSAGES},
        {"input": {"messages": [ASKED]}, "preferred_output": [ANSWERED], "non_preferred_output": [WORSE]},
        {"conversations": [ASKED], "chosen": json.dumps(ANSWERED), "rejected": WORSE},
        {"messages": MESSAGES, "rejected_response": "Go away"},
    ],
)
def test_every_layout_of_a_pair_keeps_its_rejected_answer_out_of_the_turns(row):
    assert turns(row) == HELLO
    assert extra(row).keys() == {"rejected"}
    assert contents(extra(row)["rejected"]) == ["Hi", "Go away"]


def test_a_pair_with_a_third_answer_keeps_both_its_sides():
    record = extra({"prompt": "Hi", "answer": "42", "chosen": "Hello", "rejected": "Go away"})
    assert [contents(record[side])[-1] for side in ("chosen", "rejected")] == ["Hello", "Go away"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [ASKED, OLD, BYE], "completion": [ANSWERED]},
        {"prompt": [ASKED, OLD, BYE], "chosen": [ASKED, OLD, BYE, ANSWERED]},
        {"conversations": [ASKED, OLD, BYE], "chosen": ANSWERED},
    ],
)
def test_an_answer_inside_the_prompt_is_no_target(row):
    assert [text for _, text, train in turns(row) if train] == ["Hello"]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": MESSAGES, "chosen": "Another"},
        {"prompt": "Another", "chosen": MESSAGES},
        {"system": "Another", "messages": [{"role": "system", "content": "Be brief."}, *MESSAGES]},
    ],
)
def test_a_turn_that_is_left_out_is_counted(row):
    assert read_chat(row).notes == {"turns_left_out": 1}


@pytest.mark.parametrize("label", [0, "0", 0.0, False])
def test_a_bad_answer_is_kept_only_on_request_and_never_in_the_turns(label):
    row = {"prompt": "Hi", "completion": "Go away", "label": label}
    with pytest.raises(UnusableChat, match="rejected_answer"):
        read_chat(row)
    assert [turn["content"] for turn in read_chat(row, keep_rejected=True).turns] == ["Hi"]
    record = extra(row, keep_rejected=True)
    assert (record["label"], contents(record["rejected"])) == (False, ["Hi", "Go away"])


GEMINI = {
    "systemInstruction": {"parts": [{"text": "Be brief."}]},
    "tools": [{"functionDeclarations": [ADD]}],
    "contents": [
        {"role": "user", "parts": [{"text": "Hi"}]},
        {"role": "model", "parts": [{"functionCall": {"name": "add", "args": {"a": 1}}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "add", "response": {"sum": 1}}}]},
        {"role": "model", "parts": ["Hello"]},
    ],
}
ANTHROPIC = {
    "system": [{"type": "text", "text": "Be brief."}],
    "tools": [{"name": "add", "description": "Adds.", "input_schema": ADD["parameters"]}],
    "messages": [
        ASKED,
        {"role": "assistant", "content": [{"type": "tool_use", "name": "add", "input": {"a": 1}}]},
        {
            "role": "user",
            "content": [{"type": "tool_result", "content": [{"type": "text", "text": '{"sum": 1}'}]}],
        },
        ANSWERED,
    ],
}
GLAIVE = {
    "system": f"SYSTEM: Be brief.\n{json.dumps(ADD, indent=4)}\n\n",
    "chat": """USER: Hi\n\n\nASSISTANT: <functioncall> {"name": "add", "arguments": '{"a": 1}'}"""
    """ <|endoftext|>\n\n\nFUNCTION RESPONSE: {"sum": 1}\n\n\nASSISTANT: Hello <|endoftext|>\n\n\n""",
}
HERMES = {
    "tools": json.dumps([ADD]),
    "conversations": [
        {
            "from": "system",
            "value": f"Be brief. Tools are in <tools> </tools> tags.\n<tools>\n{[ADD]}\n</tools>\n"
            "Call them so:\n<tool_call>\n{'name': <name>}\n</tool_call>",
        },
        {"from": "human", "value": "Hi"},
        {"from": "gpt", "value": f"<tool_call>\n{CALL}\n</tool_call>\n"},
        {
            "from": "tool",
            "value": '<tool_response>\n{"name": "add", "content": {"sum": 1}}\n</tool_response>',
        },
        {"from": "gpt", "value": "Hello"},
    ],
}


@pytest.mark.parametrize("row", [GEMINI, ANTHROPIC, GLAIVE, HERMES])
def test_every_layout_with_tools_gives_the_same_messages(row):
    record = extra(row)
    assert record["tools"] == [{"type": "function", "function": ADD}]
    assert [(m["role"], m.get("content", ""), m.get("tool_calls")) for m in record["messages"]] == [
        ("system", "Be brief.", None),
        ("user", "Hi", None),
        ("assistant", "", [STANDARD_CALL]),
        ("tool", '{"sum": 1}', None),
        ("assistant", "Hello", None),
    ]
    found = turns(row)
    assert [train for *_, train in found] == [False, False, True, False, True]
    assert found[0][1].count("Adds.") == 1
    assert row is HERMES or found[2][1] == RENDERED_CALL


def test_a_tagged_call_that_cannot_be_read_leaves_the_turns_alone():
    broken = {"from": "gpt", "value": "<tool_call>{oops</tool_call>"}
    row = HERMES | {"conversations": [*HERMES["conversations"][:2], broken]}
    assert (turns(row)[-1][1], extra(row)) == (broken["value"], {"unstructured": "malformed_tool_call"})


def test_xlam_is_one_turn_of_parallel_calls_with_a_json_schema():
    parameters = {"a": {"type": "List[int]"}, "b": {"type": "str, optional", "description": "Why"}}
    tools = json.dumps([{"name": "add", "parameters": parameters}])
    record = extra({"id": 1, "query": "Hi", "tools": tools, "answers": json.dumps([CALL, CALL])})
    assert record["messages"] == [ASKED, {"role": "assistant", "tool_calls": [STANDARD_CALL] * 2}]
    assert record["tools"][0]["function"]["parameters"] == {
        "type": "object",
        "properties": {
            "a": {"type": "array", "items": {"type": "integer"}},
            "b": {"type": "string", "description": "Why"},
        },
        "required": ["a"],
    }


def test_template_arguments_are_kept_and_their_instructions_are_the_system_turn():
    arguments = {"custom_instructions": "Be brief.", "enable_thinking": False, "xml_tools": ["{add}"]}
    row = {"messages": MESSAGES, "chat_template_kwargs": arguments}
    assert turns(row) == [("system", "Be brief.\n\n<tools>\n{add}\n</tools>", False), *HELLO]
    assert extra(row) == {"messages": MESSAGES, "template_args": arguments}


def test_a_list_as_numpy_prints_it():
    awkward = "it's }\n {'a' \"b\" array(x, dtype=object)"
    calling = {"role": "assistant", "content": None, "tool_calls": np.array([CALL, CALL])}
    cell = str(np.array([ASKED | {"content": awkward}, calling]))
    assert turns({"messages": cell}) == [
        ("user", awkward, False),
        ("assistant", f"{RENDERED_CALL}\n{RENDERED_CALL}", True),
    ]
    with pytest.raises(UnusableChat, match="malformed_turn"):  # NumPy has left turns out
        read_chat({"messages": str(np.array(MESSAGES * 600))})


def node(name, role, *replies, **fields):
    return {"message_id": name, "text": name, "role": role, "replies": list(replies), **fields}


TREE = node(
    "Hi",
    "prompter",
    node("Unranked", "assistant", rank=None),
    node("Deleted", "assistant", rank=0, deleted=True),
    node("Failed", "assistant", rank=0, review_result=False),
    node("Second", "assistant", rank=2),
    node("Hello", "assistant", node("And?", "prompter"), rank=1),
)


def flat(tree, parent=None):
    yield {
        key: tree.get(key) for key in ("message_id", "text", "role", "rank", "deleted", "review_result")
    } | {
        "parent_id": parent,
        "message_tree_id": "t",
    }
    for reply in tree["replies"]:
        yield from flat(reply, tree["message_id"])


@pytest.mark.parametrize("row", [TREE, {"message_tree_id": "t", "prompt": TREE}])
def test_a_tree_gives_its_best_path(row):
    snapshot = snapshot_of("rows.jsonl", jsonl([row]))
    assert (column(snapshot), column(snapshot, "turns")) == (["Hi\nHello"], [parse_chat(MESSAGES)])
    assert snapshot.manifest["noted"] == {"other_branch": 5}


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet", "rows.csv"])
def test_flat_messages_are_joined_in_any_order_and_all_counted(name):
    rows = [*flat(TREE), *flat(node("Lost", "assistant"), "gone")][::-1]
    table = pa.Table.from_pylist(rows)
    if name.endswith("parquet"):
        pq.write_table(table, name)
    content = {"rows.jsonl": jsonl(rows), "rows.csv": table.to_pandas().to_csv(index=False)}.get(name)
    snapshot = snapshot_of(name, content)
    assert column(snapshot, "turns") == [parse_chat(MESSAGES)]
    assert snapshot.manifest["dropped"] == {"joined_into_chat": 1, "no_parent_message": 1, "other_branch": 5}
    assert len(snapshot_of(name, text_field="text")) == len(rows)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.parquet", "rows.csv"])
def test_chat_fields_name_the_columns(name):
    row = {"Q": "Hi", "a": "Hello", "s": "Be brief.", "input": "No part of it"}
    pq.write_table(pa.Table.from_pylist([row]), "rows.parquet")
    content = {"rows.jsonl": jsonl([row]), "rows.csv": f"{','.join(row)}\n{','.join(row.values())}\n"}.get(
        name
    )
    snapshot = snapshot_of(name, content, chat_fields={"user": "q", "assistant": "a", "system": "s"})
    assert column(snapshot) == ["Be brief.\nHi\nHello"]
    for settings in ({}, {"chat_fields": {"user": "q", "assistant": "reply"}}):
        with pytest.raises(CorpusmillError, match=r"sources\.local\.mine\.chat_fields"):
            snapshot_of(name, **settings)


def test_a_file_of_gemini_chats_without_tools():
    rows = [{"contents": [GEMINI["contents"][0], GEMINI["contents"][-1]]}]
    pq.write_table(pa.Table.from_pylist([{"contents": [GEMINI["contents"][0]]}]), "rows.parquet")
    assert column(snapshot_of("rows.jsonl", jsonl(rows))) == ["Hi\nHello"]
    assert column(snapshot_of("rows.parquet")) == ["Hi"]


def test_prompts_end_at_the_first_answer_to_the_user():
    chats = [
        parse_chat([ASKED, ANSWERED, BYE, OLD]),
        None,
        parse_chat([OLD, ASKED, ANSWERED]),
        parse_chat([BYE]),
    ]
    assert prompts_of(pa.array(chats, TURNS)).to_pylist() == ["Hi", None, "Old\nHi", "Bye"]
    assert prompts_of(pa.array(chats, TURNS).slice(2)).to_pylist() == ["Old\nHi", "Bye"]


def test_the_texts_inside_the_chat_column():
    cell = read_chat({"prompt": "Hi", "chosen": "Hello", "rejected": "Go away"}).extra
    changed = map_chat_texts(cell, str.upper)
    rejected = [text_of_turns(json.loads(each)["rejected"]["turns"]) for each in (cell, changed)]
    assert rejected == ["Hi\nGo away", "HI\nGO AWAY"]
    assert json.loads(changed)["rejected"]["turns"][0]["role"] == "user"
