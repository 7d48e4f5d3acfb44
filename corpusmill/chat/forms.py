"""Put a stored chat into the form that a template takes.

Templates disagree on that form. One wants a call's arguments as an object and another as a string, and none
says which. So a chat is tried in each form in turn, which costs a rendering for each one that fails. The form
that worked is stored with the chat, and an export gives the trainer that same form.
"""

from collections.abc import Iterator, Mapping
from enum import IntFlag, auto
from functools import reduce
from itertools import combinations
from typing import Any, NamedTuple

import pyarrow as pa

from corpusmill.chat.chat import (
    SYSTEM_ARGS,
    Chat,
    Message,
    UnusableChat,
    as_json,
    chats_of,
    from_string,
    split_system,
    with_call,
    with_reasoning,
    with_system_args,
    with_tools,
)
from corpusmill.chat.messages import standard_tools
from corpusmill.settings.base import RESERVED_ARGS


class Conversation(NamedTuple):
    """The arguments of `apply_chat_template` for one chat."""

    messages: list[Message]
    tools: list[Any] | None = None
    args: Mapping[str, Any] = {}


class Form(IntFlag):
    """Changes to a stored chat. With none, a call's arguments are an object. The values are stored."""

    EMPTY_CONTENT = auto()  # "" where a call has no text beside it
    STRING_CONTENT = auto()  # parts joined, and a tool's data as JSON
    STRING_ARGUMENTS = auto()  # a call's arguments as JSON
    WRAPPED_TOOLS = auto()  # each definition inside {"type": "function", "function": ...}
    CALL_IDS = auto()  # an id on each call and on its result
    CONTENT_PARTS = auto()  # each text as [{"type": "text", "text": ...}]
    ARGS_IN_SYSTEM = auto()  # for a template that does not read `SYSTEM_ARGS`
    ARGUMENTS_AS_STORED = auto()  # an object or a string, whichever the row had
    TAGS_AS_WRITTEN = auto()  # a Hermes chat's own text, for a template that has no form for calls
    # `with_text` makes the rest, for a template that has no form of its own for these.
    CALLS_AS_TEXT = auto()
    RESULTS_AS_TEXT = auto()  # in a turn of the user's
    TOOLS_IN_SYSTEM = auto()
    TOOLS_IN_QUESTION = auto()  # where it has no system prompt either
    REASONING_AS_TEXT = auto()


TOOL_USE_AS_TEXT = Form.CALLS_AS_TEXT | Form.RESULTS_AS_TEXT | Form.TOOLS_IN_SYSTEM | Form.TOOLS_IN_QUESTION
AS_TEXT = TOOL_USE_AS_TEXT | Form.REASONING_AS_TEXT


def conversation_of(chat: Chat, args: Mapping[str, Any]) -> Conversation:
    """Return a chat unchanged, as a template's arguments. The row's own arguments win over `args`."""
    messages = chat.get("messages") or [
        {"role": turn["role"], "content": turn["content"]} for turn in chat["turns"]
    ]
    if own := chat.get("template_args"):
        args = {**args, **{name: value for name, value in own.items() if name not in RESERVED_ARGS}}
    return Conversation(messages, chat.get("tools"), args)


def forms_for(chat: Conversation, as_text: Form) -> Iterator[Form]:
    """Yield `as_text` alone, and then with every mix of the changes that apply, the fewest first."""
    yield as_text
    contents = [message.get("content") for message in chat.messages]
    calls = [call for message in chat.messages for call in message.get("tool_calls", ())]
    applies = {
        Form.EMPTY_CONTENT: None in contents,
        Form.STRING_CONTENT: any(isinstance(content, dict | list) for content in contents),
        Form.STRING_ARGUMENTS: bool(calls) and not as_text & Form.CALLS_AS_TEXT,
        Form.WRAPPED_TOOLS: has_bare_tools(chat),
        Form.CALL_IDS: any("id" not in call for call in calls),
        Form.CONTENT_PARTS: True,
    }
    changes = [change for change in applies if applies[change]]
    for count in range(1, len(changes) + 1):
        yield from (as_text | sum(chosen) for chosen in combinations(changes, count))


def in_form(chat: Chat, args: Mapping[str, Any], form: Form) -> Conversation:
    """Return a chat as a template's arguments, with the changes of `form`."""
    if form & Form.TAGS_AS_WRITTEN:
        return conversation_of({"turns": chat["turns"]}, args)
    messages, tools, args = conversation_of(chat, args)
    if form & Form.ARGS_IN_SYSTEM:
        system, rest = split_system(messages)
        if prompt := with_system_args(_as_string(system) if system else "", dict(args)):
            messages = [{"role": "system", "content": prompt}, *rest]
        args = {name: value for name, value in args.items() if name not in SYSTEM_ARGS}
    if form & Form.WRAPPED_TOOLS:
        tools = standard_tools(tools or [])
    if form & Form.CALL_IDS:
        messages = _with_ids(messages)
    messages = [_changed(one, form) if form or "tool_calls" in one else one for one in messages]
    return with_text(Conversation(messages, tools, args), form)


def with_text(chat: Conversation, form: Form) -> Conversation:
    """Move into the messages' text what `form` says, spelled as the built-in templates spell it."""
    if not form & AS_TEXT:
        return chat
    messages: list[Message] = []
    tools, previous_role = chat.tools, ""
    for given in chat.messages:
        message, text = dict(given), _as_string(given) if "content" in given else ""
        roles, previous_role = {previous_role, given["role"]}, given["role"]
        if form & Form.REASONING_AS_TEXT and "reasoning_content" in message:
            text = message["content"] = with_reasoning("", message.pop("reasoning_content")) + text
        if form & Form.CALLS_AS_TEXT and "tool_calls" in message:
            functions = [call["function"] for call in message.pop("tool_calls")]
            message["content"] = reduce(with_call, functions, text)
        if form & Form.RESULTS_AS_TEXT and given["role"] == "tool":
            text = f"<tool_response>\n{text}\n</tool_response>"
            message = {"role": "user", "content": text}
        # Results share one turn with the user's words, since many templates want roles to alternate.
        if form & Form.RESULTS_AS_TEXT and roles in ({"tool"}, {"tool", "user"}):
            message = {"role": "user", "content": f"{_as_string(messages.pop())}\n{text}"}
        messages.append(message)
    if tools and form & (Form.TOOLS_IN_SYSTEM | Form.TOOLS_IN_QUESTION):
        first, *rest = messages
        if first["role"] == "system":
            first = first | {"content": with_tools(_as_string(first), tools)}
        elif first["role"] == "user" and form & Form.TOOLS_IN_QUESTION:
            first = first | {"content": f"{with_tools('', tools)}\n\n{_as_string(first)}"}
        else:
            first, rest = {"role": "system", "content": with_tools("", tools)}, messages
        messages, tools = [first, *rest], None
    if form & Form.CONTENT_PARTS:
        messages = [_changed(one, Form.CONTENT_PARTS | Form.ARGUMENTS_AS_STORED) for one in messages]
    return Conversation(messages, tools, chat.args)


def stored_conversations(
    chats: pa.Table, manifest: Mapping[str, Any]
) -> Iterator[tuple[Conversation, list[bool]]]:
    """Yield each chat of a chat set as the template got it, and which of its assistant turns are targets."""
    for chat, form in zip(chats_of(chats), chats["form"].to_pylist(), strict=True):
        targets = [turn["train"] for turn in chat["turns"] if turn["role"] == "assistant"]
        if manifest["loss"] == "last_turn":
            last = len(targets) - 1 - targets[::-1].index(True)
            targets = [index == last for index in range(len(targets))]
        yield in_form(chat, manifest["template_args"], Form(form)), targets


def has_bare_tools(chat: Conversation) -> bool:
    """Tell whether `WRAPPED_TOOLS` would change the chat."""
    return bool(chat.tools and standard_tools(chat.tools) != chat.tools)


def has_text_parts(message: Message) -> bool:
    """Tell whether a message's content is a list of texts. A tool's list may be data instead."""
    content = message.get("content")
    return isinstance(content, list) and bool(content) and all(map(_is_text_part, content))


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _changed(message: Message, form: Form) -> Message:
    message = dict(message)
    if form & Form.EMPTY_CONTENT:
        message.setdefault("content", "")
    if "content" in message and form & Form.STRING_CONTENT:
        message["content"] = _as_string(message)
    if isinstance(message.get("content"), str) and form & Form.CONTENT_PARTS:
        message["content"] = [{"type": "text", "text": message["content"]}]
    if "tool_calls" in message and not form & Form.ARGUMENTS_AS_STORED:
        message["tool_calls"] = [_changed_call(call, form) for call in message["tool_calls"]]
    return message


def _as_string(message: Message) -> str:
    content = message["content"]
    if has_text_parts(message):
        return "".join(part["text"] for part in content)
    return content if isinstance(content, str) else as_json(content)


def _changed_call(call: Message, form: Form) -> Message:
    arguments = call["function"]["arguments"]
    if form & Form.STRING_ARGUMENTS:
        arguments = arguments if isinstance(arguments, str) else as_json(arguments)
    elif not isinstance(arguments := from_string(arguments), dict):
        raise UnusableChat("malformed_tool_call")
    return call | {"function": call["function"] | {"arguments": arguments}}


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
