"""Put a chat into the form that a template takes, and follow its texts through the template."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntFlag, auto
from functools import cached_property
from itertools import accumulate, combinations
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from corpusmill.chat import cleaning
from corpusmill.chat.chat import Message, UnusableChat, as_json, from_string
from corpusmill.chat.messages import SYSTEM_ARGS, standard_tools, system_text
from corpusmill.core.documents import Turn
from corpusmill.settings.base import RESERVED_ARGS

# MERGED A chat as a template takes it. Templates disagree on its form, so there are several to try in turn.


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None
    args: Mapping[str, Any] = {}


class Form(IntFlag):
    """Changes to a stored chat. With none, a call's arguments are an object. The values are stored."""

    EMPTY_CONTENT = auto()  # "" where a call has no text beside it
    STRING_CONTENT = auto()  # parts joined, and a tool's data as JSON
    STRING_ARGUMENTS = auto()
    WRAPPED_TOOLS = auto()
    CALL_IDS = auto()
    CONTENT_PARTS = auto()
    ARGS_IN_SYSTEM = auto()  # for a template that does not read `SYSTEM_ARGS`
    ARGUMENTS_AS_STORED = auto()
    TAGS_AS_WRITTEN = auto()  # a Hermes chat's own text, for a template that has no form for calls


def conversation_of(turns: list[Turn], record: Mapping[str, Any], args: Mapping[str, Any]) -> Conversation:
    """From a snapshot's `turns` and its parsed `chat`. The row's arguments win over `args`."""
    messages = record.get("messages") or [
        {"role": turn["role"], "content": turn["content"]} for turn in turns
    ]
    if own := record.get("template_args"):
        args = {**args, **{name: value for name, value in own.items() if name not in RESERVED_ARGS}}
    return Conversation(messages, record.get("tools"), args)


def forms_for(chat: Conversation, may_keep_tags: bool) -> Iterator[Form]:
    """The chat as it is, and then every mix of the changes that apply to it, the fewest first."""
    yield Form(0)
    contents = [message.get("content") for message in chat.messages]
    calls = [call for message in chat.messages for call in message.get("tool_calls", ())]
    applies = {
        Form.EMPTY_CONTENT: None in contents,
        Form.STRING_CONTENT: any(isinstance(content, dict | list) for content in contents),
        Form.STRING_ARGUMENTS: bool(calls),
        Form.WRAPPED_TOOLS: has_bare_tools(chat),
        Form.CALL_IDS: any("id" not in call for call in calls),
        Form.CONTENT_PARTS: True,
    }
    changes = [change for change in applies if applies[change]]
    for count in range(1, len(changes) + 1):
        yield from (Form(sum(chosen)) for chosen in combinations(changes, count))
    if may_keep_tags:
        yield Form.TAGS_AS_WRITTEN


def has_bare_tools(chat: Conversation) -> bool:
    return bool(chat.tools) and standard_tools(chat.tools or []) != chat.tools


def in_form(
    turns: list[Turn], record: Mapping[str, Any], args: Mapping[str, Any], form: Form
) -> Conversation:
    """The stored chat as a template gets it."""
    if form & Form.TAGS_AS_WRITTEN:
        return conversation_of(turns, {}, args)
    messages, tools, args = conversation_of(turns, record, args)
    if form & Form.ARGS_IN_SYSTEM:
        has_system = messages[0]["role"] == "system"
        if prompt := system_text(_as_string(messages[0]) if has_system else "", dict(args)):
            messages = [{"role": "system", "content": prompt}, *messages[has_system:]]
        args = {name: value for name, value in args.items() if name not in SYSTEM_ARGS}
    if form & Form.WRAPPED_TOOLS:
        tools = standard_tools(tools or [])
    if form & Form.CALL_IDS:
        messages = _with_ids(messages)
    return Conversation(
        [_message(m, form) if form or "tool_calls" in m else m for m in messages], tools, args
    )


def is_parts(message: Message) -> bool:
    """Whether its content is a list of texts. A tool's list may be data instead."""
    content = message.get("content")
    return isinstance(content, list) and bool(content) and all(_is_part(part) for part in content)


def _is_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _message(message: Message, form: Form) -> Message:
    message = dict(message)
    if form & Form.EMPTY_CONTENT:
        message.setdefault("content", "")
    if "content" in message and form & Form.STRING_CONTENT:
        message["content"] = _as_string(message)
    if isinstance(message.get("content"), str) and form & Form.CONTENT_PARTS:
        message["content"] = [{"type": "text", "text": message["content"]}]
    if "tool_calls" in message and not form & Form.ARGUMENTS_AS_STORED:
        message["tool_calls"] = [
            call
            | {"function": call["function"] | {"arguments": _arguments(call["function"]["arguments"], form)}}
            for call in message["tool_calls"]
        ]
    return message


def _as_string(message: Message) -> str:
    content = message["content"]
    if is_parts(message):
        return "".join(part["text"] for part in content)
    return content if isinstance(content, str) else as_json(content)


def _arguments(arguments: Any, form: Form) -> Any:
    if form & Form.STRING_ARGUMENTS:
        return arguments if isinstance(arguments, str) else as_json(arguments)
    if not isinstance(arguments := from_string(arguments), dict):
        raise UnusableChat("malformed_tool_call")
    return arguments


def _with_ids(messages: list[Message]) -> list[Message]:
    """Number the calls without an id, and give each result the next. Some templates want 9 characters."""
    numbered, waiting, count = [], [], 0
    for message in messages:
        if calls := message.get("tool_calls"):
            calls = [{"id": f"call{count + index:05d}"} | call for index, call in enumerate(calls)]
            count, waiting = count + len(calls), [call["id"] for call in reversed(calls)]
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and waiting:
            message = {**message, "tool_call_id": message.get("tool_call_id", waiting.pop())}
        numbered.append(message)
    return numbered


# MERGED Follow a chat's texts through any template: each gets a tag at its end, which the rendering then
# shows.

What = Literal["text", "reasoning", "call"]


class Tag(NamedTuple):
    message: int
    what: What
    tail: str  # the end of the text, which follows the tag


class Seen(NamedTuple):
    """A rendering without its tags, and where each of them first stood, in the order of the text."""

    text: str
    places: dict[int, int]
    repeated: list[int]


@dataclass(frozen=True)
class Tagger:
    secret: str  # of letters and digits, which every filter and JSON leave alone
    flags: tuple[str, ...]  # a tag goes before these, since the template may test what a text ends with

    def tag(self, number: int) -> str:
        return f"{self.secret}{number}x"

    def seen(self, rendering: str) -> Seen:
        first, *rest = rendering.split(self.secret)
        texts, numbers = [first], []
        for piece in rest:
            digits, _, text = piece.partition("x")
            numbers.append(int(digits) if digits.isdecimal() else -1)
            texts.append(text)
        places: dict[int, int] = {}
        repeated = []
        for number, place in zip(numbers, accumulate(map(len, texts)), strict=False):
            if number in places:
                repeated.append(number)
            else:
                places[number] = place
        return Seen("".join(texts), places, repeated)

    def end_of(self, text: str) -> int:
        """Where a text ends, without the white space and the flags after it."""
        end = len(text.rstrip())
        while text.endswith(self.flags, 0, end):
            end -= len(next(flag for flag in self.flags if text.endswith(flag, 0, end)))
            while end and text[end - 1].isspace():
                end -= 1
        return end

    def between_flags(self, text: str) -> list[str]:
        return [piece for piece in map(str.strip, self._flag.split(text)) if piece]

    @cached_property
    def _flag(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.flags)) or "(?!)")


@dataclass
class Tagged:
    """Messages with a tag on each text, reasoning and call. Blank texts and a tool's data get none."""

    tagger: Tagger
    messages: list[Message] = field(default_factory=list)
    tags: list[Tag] = field(default_factory=list)

    def add(self, message: Message) -> None:
        copy, content = dict(message), message.get("content")
        if "reasoning_content" in message:
            copy["thinking"] = copy["reasoning_content"] = self._on(message["reasoning_content"], "reasoning")
        if isinstance(content, str):
            copy["content"] = self._on(content, "text")
        elif content and is_parts(message):
            copy["content"] = [part | {"text": self._on(part["text"], "text")} for part in content]
        if "tool_calls" in message:
            copy["tool_calls"] = [
                call | {"function": call["function"] | {"name": self._on(call["function"]["name"], "call")}}
                for call in message["tool_calls"]
            ]
        self.messages.append(copy)

    def _on(self, text: str, what: What) -> str:
        if not (end := self.tagger.end_of(text)) and what != "call":
            return text
        self.tags.append(Tag(len(self.messages), what, text[end:]))
        return text[:end] + self.tagger.tag(len(self.tags) - 1) + text[end:]


def stored_conversations(
    chats: pa.Table, manifest: Mapping[str, Any]
) -> Iterator[tuple[Conversation, list[bool]]]:
    """Each stored chat as the template got it, and which of its assistant turns are targets."""
    for record, form in zip(cleaning.records_of(chats), chats["form"].to_pylist(), strict=True):
        chat = in_form(record["turns"], record, manifest["template_args"], Form(form))
        targets = [turn["train"] for turn in record["turns"] if turn["role"] == "assistant"]
        if manifest["loss"] == "last_turn":
            last = len(targets) - 1 - targets[::-1].index(True)
            targets = [index == last for index in range(len(targets))]
        yield chat, targets
