"""A tokenizer's own chat template: a chat gets the text of `apply_chat_template`, or a reason why not.

Nothing here knows a template by name. Each chat is rendered as it is and again with tags, which show
that every turn was written, and where.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.chat import jinja
from corpusmill.chat.answers import Answers, Dialect, Memory, Span, Unwritable
from corpusmill.chat.chat import Message, UnusableChat, as_json
from corpusmill.chat.forms import (
    Conversation,
    Form,
    Seen,
    Tagged,
    conversation_of,
    forms_for,
    has_bare_tools,
    in_form,
    is_parts,
)
from corpusmill.chat.layouts import read_chat
from corpusmill.chat.messages import SYSTEM_ARGS
from corpusmill.chat.templates import Rendered
from corpusmill.core.arrays import as_text_array, to_numpy
from corpusmill.core.documents import Turn

# In an answer these are its reasoning and its calls, and so no typed markers.
_OWN_TAGS = re.compile(
    r"\A(\s*<think>)(.*?)(</think>)|(<tool_call>)((?:(?!<tool_call>).)*?)(</tool_call>)", re.S
)


class Written(NamedTuple):
    text: str  # with aliases for markers
    markers: int
    answers: list[tuple[int, str, int]]  # the markers before each, its header, and its end marker
    notes: set[str]
    form: Form = Form(0)


@dataclass(frozen=True)
class OwnTemplate:
    dialects: Mapping[str, Dialect]  # `default`, and perhaps `tool_use`
    args: Mapping[str, Any]
    aliases: Mapping[str, str]
    typed: str  # a pattern that finds any chat which may spell a marker
    guard: str  # breaks up each marker typed in a chat, until the template's own have been found
    holds_gil = True

    def render(self, chats: pa.Table) -> Rendered:
        memory, suspects = Memory(), _suspects(chats, self.typed)
        written: dict[int, Written] = {}
        failures = {}
        for row, (turns, cell) in enumerate(
            zip(chats["turns"].to_pylist(), chats["chat"].to_pylist(), strict=True)
        ):
            try:
                written[row] = self.write(turns, json.loads(cell) if cell else {}, memory, row in suspects)
            except UnusableChat as unusable:
                failures[row] = unusable.reason
            except RecursionError:
                failures[row] = "nested_too_deep"
        headers: dict[str, int] = {}
        answers, so_far = [], 0
        for one in written.values():
            answers += [
                (so_far + a, headers.setdefault(h, len(headers)), so_far + z) for a, h, z in one.answers
            ]
            so_far += one.markers
        starts, header_numbers, ends = np.array(answers, np.int64).reshape(-1, 3).T
        return Rendered(
            texts=as_text_array([one.text for one in written.values()]),
            rows=np.array(list(written), np.int64),
            marker_counts=np.array([one.markers for one in written.values()], np.int64),
            answer_starts=starts,
            answer_ends=ends,
            answer_headers=header_numbers,
            headers=list(headers),
            forms=np.array([one.form for one in written.values()], np.uint16),
            failures=failures,
            notes={row: one.notes for row, one in written.items() if one.notes},
        )

    def write(self, turns: list[Turn], record: dict[str, Any], memory: Memory, may_spell: bool) -> Written:
        """The chat in the first form that the template writes whole."""
        if "unstructured" in record:
            raise UnusableChat(record["unstructured"])
        chat = conversation_of(turns, record, self.args)
        dialect = self.dialects.get("tool_use" if chat.tools else "default") or self.dialects["default"]
        given = {name for name in SYSTEM_ARGS if chat.args.get(name)}
        always = Form.ARGS_IN_SYSTEM if given and given - _reads(dialect) else Form(0)
        targets = [turn["train"] for turn in turns if turn["role"] == "assistant"]
        problems: list[UnusableChat] = []
        for form in forms_for(chat, "tagged" in record and not self._writes_calls(memory)):
            try:
                shaped = in_form(turns, record, self.args, form | always)
                guarded = self._guarded(shaped, dialect) if may_spell else shaped
                written = self._write(dialect, memory, guarded, targets, form)
                if guarded is not shaped and guarded != shaped:
                    self._expect_same(dialect, shaped, guarded)
            except UnusableChat as problem:
                problems.append(problem)
            else:
                return written._replace(form=form | always)
        # Prefer any other reason to `template_rejects_chat`, which may only mean that the form was wrong.
        raise next((one for one in problems if one.reason != "template_rejects_chat"), problems[0])

    def _writes_calls(self, memory: Memory) -> bool:
        """Whether the template can write a call. If so, a row's own tags would be a second format."""
        if memory.writes_calls is None:
            try:
                self.write(*_one_call(), memory, may_spell=False)
                memory.writes_calls = True
            except UnusableChat:
                memory.writes_calls = False
        return memory.writes_calls

    def _write(
        self, dialect: Dialect, memory: Memory, chat: Conversation, targets: list[bool], form: Form
    ) -> Written:
        text = dialect.write(chat, _as_given(chat.messages))
        tagged = Tagged(dialect.tagger)
        for message in chat.messages:
            tagged.add(message)
        seen = dialect.tagger.seen(dialect.write(chat, tagged.messages))
        notes = _left_out(chat, tagged, seen)
        if seen.text != text or -1 in seen.places:
            raise Unwritable("changes_turns", "what it writes around a turn depends on how the turn ends")
        _expect_contents(dialect, chat, text)
        if chat.tools and not _has_tools(dialect, chat, text):
            if not form & Form.WRAPPED_TOOLS and has_bare_tools(chat):
                raise Unwritable("omits_turn", "it leaves out the tools")
            notes.add("tools_left_out")
        found = Answers(dialect, memory, chat, tagged, seen)
        indices = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        answers = []
        for index in (index for index, is_target in zip(indices, targets, strict=True) if is_target):
            span = found.span(index)
            notes |= _expect_answer(
                dialect, chat.messages[index], text[span.earliest : found.marker_stops[span.end_marker]]
            )
            answers.append(self._by_markers(found, span))
        pieces = found.pieces.copy()
        pieces[1::2] = [self.aliases[marker] for marker in pieces[1::2]]
        return Written("".join(pieces).replace(self.guard, ""), len(pieces) // 2, answers, notes)

    def _by_markers(self, found: Answers, span: Span) -> tuple[int, str, int]:
        before = bisect_right(found.marker_stops, span.start)
        opener = self.aliases[found.pieces[2 * before - 1]] if before else ""
        header = found.seen.text[found.marker_stops[before - 1] if before else 0 : span.start]
        return before, opener + header.replace(self.guard, ""), span.end_marker

    def _guarded(self, chat: Conversation, dialect: Dialect) -> Conversation:
        def guard(text: str) -> str:
            return dialect.marker.sub(lambda found: found[0][0] + self.guard + found[0][1:], text)

        def guard_answer(text: str) -> str:
            pieces = enumerate(_OWN_TAGS.split(text))
            return "".join(piece if n % 7 in (1, 3, 4, 6) else guard(piece) for n, piece in pieces if piece)

        messages = []
        for message in chat.messages:
            content = message.get("content")
            if len(content or "") > 1 and is_parts(message) and content:
                joined = "".join(part["text"] for part in content)
                if guard(joined) != "".join(guard(part["text"]) for part in content):
                    raise Unwritable("changes_turns", "two parts of a turn spell a marker between them")
            own = (
                {"content": guard_answer(content)}
                if message["role"] == "assistant" and type(content) is str
                else {}
            )
            messages.append(_each_text(message, guard) | own)
        # The settings' arguments are no data: they may name markers, as `eos_token` does.
        args = {
            name: v if self.args.get(name) == v else _each_text(v, guard) for name, v in chat.args.items()
        }
        return Conversation(messages, _each_text(chat.tools, guard), args)

    def _expect_same(self, dialect: Dialect, chat: Conversation, guarded: Conversation) -> None:
        real, broken = (dialect.write(one, _as_given(one.messages)) for one in (chat, guarded))
        if broken.replace(self.guard, "") != real:
            raise Unwritable("changes_turns", "it acts on a marker that is typed in a turn")


def _one_call() -> tuple[list[Turn], dict[str, Any]]:
    """The simplest chat with a call, as a snapshot holds it."""
    tool = {"name": "now", "description": "The time.", "parameters": {"type": "object", "properties": {}}}
    messages = [{"role": "user", "content": "When?"}, {"role": "assistant", "tool_calls": [{"name": "now"}]}]
    chat = read_chat({"messages": messages, "functions": [tool]})
    assert chat and chat.extra
    return chat.turns, json.loads(chat.extra)


def _reads(dialect: Dialect) -> frozenset[str]:
    return jinja.variables_read(dialect.template)


def _suspects(chats: pa.Table, typed: str) -> set[int]:
    turns = chats["turns"].combine_chunks()
    in_turns = pc.list_parent_indices(turns).filter(
        pc.match_substring_regex(turns.flatten().field("content"), typed)
    )
    in_cells = pc.indices_nonzero(pc.match_substring_regex(chats["chat"].combine_chunks(), typed))
    return {*to_numpy(in_turns).tolist(), *to_numpy(in_cells).tolist()}


def _as_given(messages: list[Message]) -> list[Message]:
    """`transformers` gives the reasoning under two names."""
    return [m | {"thinking": m["reasoning_content"]} if "reasoning_content" in m else m for m in messages]


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): _each_text(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def _left_out(chat: Conversation, tagged: Tagged, seen: Seen) -> set[str]:
    """The notes for what the template may leave out. Anything else that is missing is an error."""
    notes = set()
    missing = [tag for n, tag in enumerate(tagged.tags) if n not in seen.places]
    if any(tag.what == "call" for tag in missing):
        raise Unwritable("omits_call", "it leaves out a tool call")
    for tag in missing:
        message = chat.messages[tag.message]
        if tag.what == "reasoning":
            notes.add("reasoning_left_out")
        elif "tool_calls" in message:
            notes.add("text_beside_call_left_out")
        else:
            raise Unwritable("omits_turn", f"it leaves out or rewrites the {message['role']}'s text")
    for tag in (tagged.tags[number] for number in seen.repeated if number >= 0):
        if tag.what != "call" and (role := chat.messages[tag.message]["role"]) != "system":
            reason = "changes_answer" if role == "assistant" else "changes_turns"
            raise Unwritable(reason, f"it writes the {role}'s text more than once")
    return notes


def _expect_contents(dialect: Dialect, chat: Conversation, text: str) -> None:
    """Of contents that are no strings: that they were written, and not as Python prints them."""
    others = [message for message in chat.messages if isinstance(message.get("content"), dict | list)]
    if not others:
        return
    if any((printed := repr(m["content"])) != as_json(m["content"]) and printed in text for m in others[:8]):
        raise Unwritable("changes_turns", "it prints a list or an object in Python's notation")
    if not all(map(is_parts, others)):
        tag = dialect.tagger.tag(0)
        stand_ins: dict[type, Any] = {dict: {"value": tag}, list: [{"value": tag}]}
        data = {id(m): stand_ins[type(m["content"])] for m in others if not is_parts(m)}
        messages = [m | {"content": data[id(m)]} if id(m) in data else m for m in chat.messages]
        if dialect.write(chat, _as_given(messages)).count(tag) < len(data):
            raise Unwritable("omits_turn", "it leaves out a tool's data")


def _has_tools(dialect: Dialect, chat: Conversation, text: str) -> bool:
    functions = (tool.get("function", tool) for tool in chat.tools or () if isinstance(tool, dict))
    names = (function.get("name") for function in functions if isinstance(function, dict))
    return "tools" in _reads(dialect) and all(name in text for name in names if isinstance(name, str))


def _expect_answer(dialect: Dialect, message: Message, turn: str) -> set[str]:
    """That the answer's text and its arguments are in its turn. Returns notes."""
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        for sought in [arguments.strip()] if isinstance(arguments, str) else arguments:
            if sought not in turn and not _is_escaped(sought, turn, arguments):
                raise Unwritable("omits_call", "it leaves out or rewrites a call's arguments")
    content = message.get("content") or ""
    if isinstance(content, str) and content.strip() in turn:
        return set()
    texts = [content] if isinstance(content, str) else [part["text"] for part in content]
    pieces = [piece for text in texts for piece in dialect.tagger.between_flags(text)]
    if pieces and pieces[-1] not in turn and "tool_calls" not in message:
        raise Unwritable("changes_answer", "it rewrites the assistant's text")
    return {"reasoning_left_out"} if any(piece not in turn for piece in pieces[:-1]) else set()


def _is_escaped(key: str, turn: str, arguments: Any) -> bool:
    """Whether the name of an argument is there as JSON. A string of arguments must not be quoted again."""
    return isinstance(arguments, dict) and (as_json(key) in turn or json.dumps(key) in turn)
