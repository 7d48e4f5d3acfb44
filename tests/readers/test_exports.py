"""ChatGPT's and Claude's data exports become chats, along the branch that was kept."""

import json

import pytest

from corpusmill.chat.layouts import read_chat
from tests.readers.reading import column, snapshot_of
from tests.readers.test_chat_marks import reason, said

HIDDEN = {"is_visually_hidden_from_conversation": True}


def message(role, content, **fields):
    content = {"content_type": "text", "parts": [content]} if isinstance(content, str) else content
    return {"author": {"role": role}, "content": content, "recipient": "all", "weight": 1.0} | fields


def chatgpt(*messages):
    """A conversation in which the last message was tried again, and the first try was kept."""
    nodes = {"0": {"parent": None, "message": None}}
    nodes |= {str(at + 1): {"parent": str(at), "message": each} for at, each in enumerate(messages)}
    nodes["other"] = {"parent": str(len(messages) - 1), "message": message("assistant", "Guess.")}
    return {"title": "Bread", "mapping": nodes, "current_node": str(len(messages))}


def claude(*messages):
    return {"name": "Bread", "chat_messages": [{"uuid": str(at)} | each for at, each in enumerate(messages)]}


ASKED, ANSWERED = message("user", "How long?"), message("assistant", "An hour.")
PLAIN = [("user", "How long?", False), ("assistant", "An hour.", True)]
HUMAN, CLAUDE = {"sender": "human", "text": "How long?"}, {"sender": "assistant", "text": "An hour."}


def test_all_that_chatgpt_keeps_beside_the_words():
    own = {"is_user_system_message": True, "user_context_message_data": {"about_model_message": "Be brief."}}
    cited = (
        'Ask \ue200entity\ue202["people","Ada","baker"]\ue201【3†source】. \ue200cite\ue202turn0search1\ue201'
    )
    row = chatgpt(
        message("system", "", metadata=HIDDEN),
        message("user", {"content_type": "user_editable_context"}, metadata=HIDDEN | own),
        message("assistant", {"content_type": "model_editable_context", "model_set_context": "Has a cat."}),
        ASKED,
        message("assistant", {"content_type": "thoughts", "thoughts": [{"content": "Add up."}]}),
        message("assistant", {"content_type": "reasoning_recap", "content": "Thought for 2s"}),
        message("assistant", {"content_type": "code", "text": "20+40"}, recipient="python"),
        message("tool", {"content_type": "execution_output", "text": "60"}),
        message("assistant", "Six", metadata={"finish_details": {"type": "interrupted"}}),
        message("assistant", cited),
    )
    call = '<tool_call>\n{"name": "python", "arguments": {"input": "20+40"}}\n</tool_call>'
    assert said(row) == [
        ("system", "Be brief.", False),
        PLAIN[0],
        ("assistant", f"<think>\nAdd up.\n</think>\n\n{call}", True),
        ("tool", "60", False),
        ("assistant", "Six", False),
        ("assistant", "Ask Ada.", True),
    ]
    assert read_chat(row).notes == {"other_branch": 1, "turns_left_out": 3}


def test_all_that_claude_keeps_beside_the_words():
    blocks = [
        {"type": "thinking", "thinking": "Add up."},
        {"type": "tool_use", "name": "repl", "input": {"code": "20+40"}},
        {"type": "tool_result", "name": "repl", "content": [{"type": "text", "text": "60"}]},
        {"type": "token_budget"},
        {"type": "text", "text": "An hour.", "citations": [{"url": "https://example.org"}]},
    ]
    pasted = {
        "attachments": [{"file_name": "a.txt", "extracted_content": "Rye."}],
        "files": [{"file_name": "a.txt"}],
    }
    row = claude(
        HUMAN | pasted,
        CLAUDE | {"text": "Guess.", "parent_message_uuid": "0"},
        CLAUDE | {"text": "All of it, flattened.", "content": blocks, "parent_message_uuid": "0"},
    )
    call = '<tool_call>\n{"name": "repl", "arguments": {"code": "20+40"}}\n</tool_call>'
    assert said(row) == [
        ("user", "Rye.\n\nHow long?", False),
        ("assistant", f"<think>\nAdd up.\n</think>\n\n{call}", True),
        ("tool", "60", False),
        PLAIN[1],
    ]
    assert said(row | {"current_leaf_message_uuid": "1"})[1:] == [("assistant", "Guess.", True)]


def test_a_chat_ends_before_a_picture():
    parts = [{"content_type": "image_asset_pointer"}, "And this?"]
    shown = message("user", {"content_type": "multimodal_text", "parts": parts})
    assert said(chatgpt(ASKED, ANSWERED, shown, ANSWERED)) == PLAIN
    assert said(claude(HUMAN, CLAUDE, HUMAN | {"files": [{"file_name": "a.png"}]}, CLAUDE)) == PLAIN
    assert reason(chatgpt(shown, ANSWERED)) == "non_text_content"


def test_a_broken_conversation_is_dropped_by_name():
    looped = chatgpt(ASKED, ANSWERED)
    looped["mapping"]["0"]["parent"] = "2"
    rows = [looped, chatgpt(ASKED, {"author": "me"}), claude(), claude(HUMAN)]
    assert list(map(reason, rows)) == ["malformed_turn"] * 2 + ["no_answer"] * 2


@pytest.mark.parametrize("row", [chatgpt(ASKED, ANSWERED), claude(HUMAN, CLAUDE)])
@pytest.mark.parametrize("count", [1, 2])
def test_a_file_of_conversations(in_project, row, count):
    snapshot = snapshot_of("conversations.json", json.dumps([row] * count if count > 1 else row))
    assert column(snapshot) == ["How long?\nAn hour."] * count
