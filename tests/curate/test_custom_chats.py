"""A script's change reaches every form in which a chat is stored, or is an error."""

import json
import sys
from pathlib import Path

import pytest

import corpusmill
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.snapshots import open_source
from stages import custom, ingest
from tests.chat.chats import chat
from tests.helpers import write_jsonl

CALL = {"type": "function", "function": {"name": "find", "arguments": {"id": "Ann Smith", "tries": 2}}}
ROWS = {
    "plain": chat("I am Ann Smith\n\nand locked out", "Hello Ann Smith"),
    "own text": {"messages": chat("I am Ann Smith", "Hello"), "text": "Ann Smith cannot log in"},
    "pair": {"prompt": "Who is it?", "chosen": "A user", "rejected": "It is\nAnn Smith"},
    "rejected alone": {"prompt": "Who is it?", "chosen": "A user", "rejected": "Ann Smith"},
    "third answer": {"messages": chat("Who?", "Me"), "chosen": "Ann Smith", "rejected": "Not Ann Smith"},
    "bad": {"prompt": "Who is it?", "completion": "Ann Smith", "label": False},
    "long completion": {
        "prompt": chat("Hi", "Yo", "Who?"),
        "completion": chat("", "Ann Smith", "So?", "So")[1:],
        "label": True,
    },
    "arguments": {
        "messages": chat("Hi", "Yo"),
        "chat_template_kwargs": {"custom_instructions": "Be Ann Smith"},
    },
    "bare tools": {"messages": chat("Hi", "Yo"), "functions": [{"name": "find", "description": "Ann Smith"}]},
    "Anthropic's tools": {"messages": chat("Hi", "Yo"), "tools": [{"name": "Ann Smith", "input_schema": {}}]},
    "calls": {
        "messages": [
            {"role": "user", "content": "Find me", "name": "Ann Smith"},
            {"role": "assistant", "reasoning_content": "She is Ann Smith", "tool_calls": [CALL]},
            {"role": "tool", "content": {"user": "Ann Smith"}},
            {"role": "assistant", "content": "Found"},
        ],
        "tools": [{"type": "function", "function": {"name": "find", "description": "Finds Ann Smith"}}],
    },
}
BY_TEXT = "return d.text.replace('Ann Smith', '[NAME]')"
MAPPED = "return d.map_texts(lambda text: text.replace('Ann Smith', '[NAME]'))"
IN_PLACE = "for t in d.turns: t['content'] = t['content'].replace('Ann Smith', '[NAME]')\n  "


@pytest.fixture
def step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def run(body, *rows):
        """Return the stored rows before the script and after it."""
        write_jsonl(Path("rows.jsonl"), rows)
        Path("mine.py").write_text(f"import corpusmill\ndef process(d):\n  {body}")
        sources = "{local: {raw: {path: rows.jsonl}}, custom: {mine: {source: raw, script: mine.py}}}"
        sets = "{labelled: {kind: kto, sources: {mine: 1}, tokenizer: tokenizer.json}}"
        Path("params.yaml").write_text(f"sources: {sources}\nchat_sets: {sets}")
        ingest.main("raw")
        custom.main("mine")
        tables = (open_source(name).pieces[0].read(["text", "turns", "chat"]) for name in ("raw", "mine"))
        return [[row | {"chat": json.loads(row["chat"] or "{}")} for row in t.to_pylist()] for t in tables]

    return run


@pytest.mark.parametrize("body", [BY_TEXT, MAPPED])
def test_a_redaction_reaches_all_of_a_chat_and_changes_nothing_else(step, body, capsys):
    before, after = step(body, *ROWS.values())
    assert all("Ann Smith" in json.dumps(row) for row in before)
    assert json.dumps(after) == json.dumps(before).replace("Ann Smith", "[NAME]")
    assert "warning" not in capsys.readouterr().err.lower()


@pytest.mark.parametrize("returned", ["d", "d.text"])
def test_an_edit_of_the_turns_is_honoured(step, returned):
    before, after = step(f"{IN_PLACE}return {returned}", ROWS["plain"])
    assert json.dumps(after) == json.dumps(before).replace("Ann Smith", "[NAME]")


def test_an_edit_of_a_mistyped_field_is_an_error(step):
    with pytest.raises(CorpusmillError, match="no attribute 'messages'"):
        step("d.messages = []\n  return d", ROWS["plain"])


def test_the_api_gives_the_whole_chat(step):
    step("return d", *(ROWS[name] for name in ("pair", "calls", "bad")))
    pair, calls, bad = documents = list(corpusmill.Project().documents("mine"))
    assert pair.rejected == [{"role": "assistant", "content": "It is\nAnn Smith", "train": True}]
    thought = {"reasoning_content": "She is Ann Smith", "tool_calls": [CALL]}
    assert calls.turns[1] == {"role": "assistant", "content": "", "train": True, **thought}
    assert calls.tools == ROWS["calls"]["tools"]
    assert (bad.label, bad.turns[-1]["role"], bad.rejected[0]["content"]) == (False, "user", "Ann Smith")
    assert list(corpusmill.read("rows.jsonl")) == documents[:2]


SYSTEM = {"role": "system", "content": "Be brief"}
ASKED, THOUGHT, RESULT, FOUND = ROWS["calls"]["messages"]


@pytest.mark.parametrize(
    ("body", "name", "row"),
    [
        (f"d.turns.insert(0, {SYSTEM})", "pair", ROWS["pair"] | {"system": "Be brief"}),
        (
            "d.turns[1:], d.rejected = d.rejected, d.turns[1:]",
            "pair",
            {"prompt": "Who is it?", "rejected": "A user", "chosen": "It is\nAnn Smith"},
        ),
        ("d.rejected = None", "pair", chat("Who is it?", "A user")),
        (
            "d.rejected, d.label = None, False",
            "pair",
            {"prompt": "Who is it?", "completion": "A user", "label": False},
        ),
        ("d.label = True", "bad", ROWS["bad"] | {"label": True}),
        (
            "del d.turns[1]['reasoning_content']; d.tools = None",
            "calls",
            {"messages": [ASKED, {"role": "assistant", "tool_calls": [CALL]}, RESULT, FOUND]},
        ),
        (
            "d.turns[3]['train'] = False",
            "calls",
            ROWS["calls"] | {"messages": [ASKED, THOUGHT, RESULT, FOUND | {"weight": 0}]},
        ),
        ("d = corpusmill.Document('Hi', d.file, d.line)", "calls", {"text": "Hi"}),
        (f"d.turns = {chat('Hi', 'Yo')}", None, chat("Hi", "Yo")),
    ],
)
def test_an_edited_chat_is_stored_as_if_it_had_been_read_so(step, body, name, row):
    before, after = step(f"if d.line == 1: {body}\n  return d", ROWS.get(name, {"text": "Q: Hi"}), row)
    assert after == [before[1]] * 2


def test_lines_that_come_and_go_stay_in_their_turn(step):
    body = "return 'Note\\n' + d.text.replace('\\n\\n', '\\n').replace('Bye', 'B\\ny\\ne').strip()"
    _, [row] = step(body, chat("One\n\nTwo", "Three\nBye\n"))
    assert [turn["content"] for turn in row["turns"]] == ["Note\nOne\nTwo", "Three\nB\ny\ne"]


def test_a_filter_judges_a_pair_by_its_text_alone(step):
    before, after = step("return None if 'Ann' in d.text else d.text", ROWS["plain"], ROWS["pair"])
    assert after == before[1:]


@pytest.mark.parametrize(
    ("body", "name", "message"),
    [
        ("return ' '.join(d.text.split())", "plain", "can't be told apart"),
        ("return d.text[:8]", "plain", "can't be told apart"),
        (IN_PLACE + "return d.text + '!'", "plain", "its turns don't follow"),
        (IN_PLACE + "return d", "own text", "own `text` still has"),
        (IN_PLACE + BY_TEXT, "calls", "edited a chat and returned a text"),
        (IN_PLACE + "return d.text", "rejected alone", "edited a chat and returned a text"),
        ("d.text += '!'\n  return d", "pair", "only a part of this chat"),
        ("return d.text.replace('tries', 'x')", "calls", "its turns don't follow"),
        ("return None if 'Ann' in d.text else d.text.upper()", "pair", "dropped another part"),
        ("d.turns[0]['content'] = None\n  return d", "plain", "text in `content`"),
        ("d.turns[1]['reasoning'] = 'Hm'\n  return d", "plain", "has no `reasoning`"),
        ("d.turns[0]['train'] = True\n  return d", "plain", "only the assistant's"),
        ("d.turns[1]['tool_calls'] = [{}]\n  return d", "plain", "malformed_tool_call"),
        ("d.turns.clear()\n  return d", "plain", "without turns"),
        ("d.rejected = 'No'\n  return d", "pair", "`rejected` is a list"),
        ("d.label = True\n  return d", "pair", "not both"),
        ("d.tools = [set()]\n  return d", "calls", "not JSON serializable"),
        ("d.line = 7\n  return d", "plain", "`file` or `line`"),
    ],
)
def test_a_change_that_cannot_reach_it_all_is_refused(step, body, name, message):
    with pytest.raises(CorpusmillError, match=f"rows.jsonl, line 1: mine.py .*{message}"):
        step(body, ROWS[name])
