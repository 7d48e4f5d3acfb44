"""A script's change reaches every form in which a chat is stored, or is an error."""

import json
import sys
from pathlib import Path

import pytest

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
IN_PLACE = "for t in d.turns: t['content'] = t['content'].replace('Ann Smith', '[NAME]')\n  "


@pytest.fixture
def step(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])

    def run(body, *rows):
        """Return the stored rows before the script and after it."""
        write_jsonl(Path("rows.jsonl"), rows)
        Path("mine.py").write_text(f"def process(d):\n  {body}")
        sources = "{local: {raw: {path: rows.jsonl}}, custom: {mine: {source: raw, script: mine.py}}}"
        Path("params.yaml").write_text(f"sources: {sources}")
        ingest.main("raw")
        custom.main("mine")
        tables = (open_source(name).pieces[0].read(["text", "turns", "chat"]) for name in ("raw", "mine"))
        return [[row | {"chat": json.loads(row["chat"] or "{}")} for row in t.to_pylist()] for t in tables]

    return run


@pytest.mark.parametrize("body", [BY_TEXT, IN_PLACE + BY_TEXT])
def test_a_redaction_reaches_all_of_a_chat_and_changes_nothing_else(step, body, capsys):
    before, after = step(body, *ROWS.values())
    assert all("Ann Smith" in json.dumps(row) for row in before)
    assert json.dumps(after) == json.dumps(before).replace("Ann Smith", "[NAME]")
    assert "warning" not in capsys.readouterr().err.lower()


def test_an_edit_of_the_turns_alone_is_honoured(step):
    before, after = step(IN_PLACE + "return d.text", ROWS["plain"], ROWS["pair"], ROWS["calls"])
    assert json.dumps(after) == json.dumps(before).replace("Ann Smith", "[NAME]")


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
        (IN_PLACE + "return d.text + '!'", "plain", "its text in another way"),
        (IN_PLACE + "return d.text", "own text", "own text still has"),
        ("d.turns[0]['content'] = None\n  return d.text", "plain", "unusable"),
        ("d.turns.pop()\n  return d.text", "calls", "tools or reasoning"),
        ("return d.text.replace('tries', 'x')", "calls", "tools or reasoning"),
        ("return None if 'Ann' in d.text else d.text.upper()", "pair", "two steps"),
    ],
)
def test_a_change_that_cannot_reach_it_all_is_refused(step, body, name, message):
    with pytest.raises(CorpusmillError, match=f"rows.jsonl, line 1: mine.py .*{message}"):
        step(body, ROWS[name])
