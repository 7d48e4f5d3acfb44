"""Turn a stored chat into a `Document`, which has each of its texts once, and an edited one back.

A stored chat has its calls and reasoning twice, and a pair's prompt on each side. An edited document goes
through the reader of rows, which writes all those copies anew and checks them.
"""

import json
from collections.abc import Iterator
from typing import Any, cast

import pyarrow as pa

from corpusmill.chat.chat import ROLES, Chat, Message, answer_indices, as_json, from_string
from corpusmill.chat.layouts import read_chat
from corpusmill.core.documents import DOCUMENTS, Document, chat_values, columns_by_row

_KEYS_OF_ALL = ("role", "content", "train", "name", "tool_call_id")
_KEYS_OF_ANSWERS = (*_KEYS_OF_ALL, "reasoning_content", "tool_calls", "tool_plan")


def each_document(table: pa.Table) -> Iterator[Document]:
    """Yield the documents of a table, each with its whole chat."""
    plain = map(Document, *(table[name].to_pylist() for name in DOCUMENTS.names), columns_by_row(table))
    for document, cell in zip(plain, chat_values(table), strict=True):
        if document.turns:
            document.has_own_text = document.text != "\n".join(turn["content"] for turn in document.turns)
            if cell:
                _fill(document, json.loads(cell) | {"turns": document.turns})
        yield document


def _fill(document: Document, chat: Chat) -> None:
    document.tools, document.template_args = chat.get("tools"), chat.get("template_args")
    document.label = chat.get("label")
    if document.label is False:  # A bad answer is never in `turns`, where a program would train on it.
        whole = _turns_of(chat["rejected"])
        first = answer_indices(whole)[-chat.get("completion", 1)]
        document.turns, document.rejected = [turn | {"train": False} for turn in whole[:first]], whole[first:]
    else:
        document.turns = turns = _turns_of(chat)
        document.rejected = _answer_of(chat.get("rejected"), prompt_of(turns))
        document.chosen = _answer_of(chat.get("chosen"), prompt_of(turns))


def prompt_of(turns: list[Message]) -> list[Message]:
    """Return the turns through the user's last, which the sides of a pair share."""
    return turns[: max((place + 1 for place, turn in enumerate(turns) if turn["role"] == "user"), default=0)]


def with_prompt(answer: list[Message], turns: list[Message]) -> list[Message]:
    """Return the whole chat of one side of a pair. A side with a prompt of its own is whole already."""
    return answer if prompt_of(answer) else [*prompt_of(turns), *answer]


def _answer_of(side: Chat | None, prompt: list[Message]) -> list[Message] | None:
    if side is None:
        return None
    turns = _turns_of(side)
    own, shared = ([turn | {"train": False} for turn in each] for each in (prompt_of(turns), prompt))
    return turns[len(prompt) :] if own == shared else turns


def _turns_of(side: Chat) -> list[Message]:
    if "messages" not in side:
        return cast(list[Message], side["turns"])
    trains = (turn["train"] for turn in side["turns"] if turn["role"] == "assistant")
    return [
        _shown(each) | {"train": each["role"] == "assistant" and next(trains)} for each in side["messages"]
    ]


def _shown(message: Message) -> Message:
    """Give a message one text as its content, and its calls' arguments as mappings."""
    content = message.get("content", "")
    if not isinstance(content, str):
        is_parts = message["role"] != "tool"
        content = "".join(part["text"] for part in content) if is_parts else as_json(content)
    shown = {key: value for key, value in message.items() if key != "content"} | {"content": content}
    if "tool_calls" in message:
        shown["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": from_string(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
    return shown


def stored_chat(document: Document, stored: Chat) -> Chat:
    """Return the stored form of an edited chat, given its stored form before the edit.

    Raise ValueError for what is no chat, and `UnusableChat` for what the reader of rows refuses.
    """
    _check_fields(document)
    turns = _checked(document.turns, "turns")
    if document.label is not None:
        has_answer = turns[-1]["role"] == "assistant" and turns[-1].get("train", True)
        if has_answer and document.rejected is not None:
            raise ValueError("a chat has a pair of answers or a `label`, not both")
        answer = [] if document.rejected is None else _checked(document.rejected, "rejected")
        return _read([*turns, *answer], document.label, document, stored)
    chat = _read(turns, None, document, stored)
    sides = {
        name: _read(with_prompt(_checked(answer, name), turns), None, document, stored)
        for name, answer in (("rejected", document.rejected), ("chosen", document.chosen))
        if answer is not None
    }
    for side in sides.values():  # The chat holds these two for all sides.
        side.pop("tools", None)
        side.pop("template_args", None)
    return cast(Chat, chat | sides)


def _read(turns: list[Message], label: bool | None, document: Document, stored: Chat) -> Chat:
    """Read one side of a chat as a row, with the document's tools."""
    messages = _as_they_were(turns, stored)
    row: dict[str, Any] = {"messages": messages}
    if label is not None and "completion" in stored:  # The label judges all the answers that are targets.
        first = next((place for place, turn in enumerate(turns) if turn.get("train")), -1)
        row = {"prompt": messages[:first], "completion": messages[first:]}
    row |= {"chat_template_kwargs": document.template_args, "label": label}
    parsed = read_chat(row | _tools_as_they_were(document.tools, stored), keep_rejected=True)
    assert parsed
    return cast(Chat, {"turns": parsed.turns} | json.loads(parsed.extra or "{}"))


def _as_they_were(turns: list[Message], stored: Chat) -> list[Message]:
    """Undo `_shown` for the turns that are unchanged, since a template may tell the two forms apart."""
    if any("unstructured" in side for side in (stored, stored.get("rejected", {}))):
        # Only ShareGPT's layout is searched for the tags that could not be parsed.
        return [{"from" if key == "role" else key: value for key, value in turn.items()} for turn in turns]
    sides = (stored, stored.get("rejected", stored), stored.get("chosen", stored))
    messages = [message for side in sides for message in side.get("messages", [])]
    originals = {as_json(_shown(message)): message for message in messages}
    has_data = any(each["role"] == "tool" and not isinstance(each["content"], str) for each in messages)
    restored = []
    for turn in turns:
        message = {key: value for key, value in turn.items() if key != "train"}
        if original := originals.get(as_json(message)):
            message = original
        elif has_data and turn["role"] == "tool":
            message["content"] = from_string(message["content"])
        elif turn.get("tool_calls") and not turn["content"]:
            del message["content"]
        restored.append(message | {"train": turn.get("train", True)})
    return restored


def _tools_as_they_were(tools: list[Any] | None, stored: Chat) -> dict[str, Any]:
    """Return a row's field of tools in the layout of the chat's file, in which its system turn lists them."""
    functions: list[Any] = [isinstance(tool, dict) and tool.get("function") for tool in tools or ()]
    listed = stored["turns"][0]["content"] if "tools" in stored else ""
    if not listed or as_json(stored["tools"][0]) in listed or not all(functions):
        return {"tools": tools}
    name = "input_schema" if '"input_schema"' in listed else "parameters"
    return {
        "functions": [{name if key == "parameters" else key: each[key] for key in each} for each in functions]
    }


def _checked(turns: Any, name: str) -> list[Message]:
    """Return the turns, unless the reader would refuse a part of them, or pass over one."""
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError(f"`{name}` is a list of one or more turns, each a dict")
    for turn in turns:
        is_answer = turn.get("role") == "assistant"
        keys = _KEYS_OF_ANSWERS if is_answer else _KEYS_OF_ALL
        if turn.get("role") not in ROLES or not isinstance(turn.get("content"), str):
            raise ValueError(f"each turn has a `role` ({', '.join(ROLES)}), and text in `content`")
        if unknown := [key for key, value in turn.items() if key not in keys and value]:
            raise ValueError(f"a turn of the {turn['role']} has no `{unknown[0]}`, only {', '.join(keys)}")
        if turn.get("train", False) not in ((True, False) if is_answer else (False,)):
            raise ValueError("`train` is True or False, and only the assistant's turns can be trained on")
        if not all(
            isinstance(turn.get(key) or "", str) for key in keys if key not in ("train", "tool_calls")
        ):
            raise ValueError("a turn's reasoning and names are text")
    return turns


def _check_fields(document: Document) -> None:
    for name, kind in {"label": bool, "tools": list, "template_args": dict}.items():
        if not isinstance(getattr(document, name), kind | None):
            raise ValueError(f"`{name}` is a {kind.__name__}, or None")
    if document.rejected is None and document.chosen is not None:
        raise ValueError("`chosen` goes with a `rejected` answer")
