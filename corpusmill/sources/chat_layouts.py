"""Layouts of single public sets, rewritten as the common ones: `messages`, or a prompt with its answers."""

import json
import re
from collections.abc import Mapping
from typing import Any

from corpusmill.core.turns import Message
from corpusmill.sources.chat_tools import standard_tools, with_schema
from corpusmill.sources.chat_values import UnusableChat, as_list, first_filled, from_string, lowered

GEMINI_SYSTEM_FIELDS = ("systeminstruction", "system_instruction")
# A row or a table with all the fields of one entry may have such a layout.
LAYOUT_FIELDS = (
    {"input", "preferred_output", "non_preferred_output"},
    {"chat", "system"},
    {"query", "answers", "tools"},
    *({"contents", other} for other in ("tools", *GEMINI_SYSTEM_FIELDS)),
)

_FIRST_SPEAKER = re.compile(r"\s*(Human|User|System):")
_SPEAKERS = [
    re.compile(rf"(?:\A|(?:\r?\n){{{breaks}}})(Human|User|System|Assistant): ?") for breaks in (2, 1)
]
_GLAIVE_SPEAKER = re.compile(r"(?:\A|\n)(USER|ASSISTANT|FUNCTION RESPONSE):")
_GLAIVE_CALL = re.compile(r"""\{\s*+"name":\s*+"([^"]++)",\s*+"arguments":\s*+'(.*)'\s*+\}""", re.DOTALL)
_SPACE = re.compile(r"[\s,]*")


def common_layout(row: dict[str, Any]) -> dict[str, Any]:
    """`row` has lower-case field names. It comes back as it is, unless it has one of these layouts."""
    if "preferred_output" in row:
        return _openai_preference(row)
    if "chosen" in row:
        return _transcripts(row)
    if isinstance(row.get("chat"), str) and row["chat"].lstrip().startswith("USER:"):
        return _glaive(row) | {key: value for key, value in row.items() if key != "system"}
    if "answers" in row and "query" in row and "tools" in row:
        return _xlam(row)
    contents = from_string(row.get("contents"))
    if isinstance(contents, list) and contents and isinstance(contents[0], dict) and "parts" in contents[0]:
        return {"messages": contents, "system": first_filled(row, GEMINI_SYSTEM_FIELDS)} | row
    return row


def named_layout(row: dict[str, Any], fields: Mapping[str, str | None]) -> dict[str, Any] | None:
    """The layout that `chat_fields` describes, or None if the row lacks one of its two main fields."""
    values = {str(key).strip().lower(): value for key, value in row.items()}
    names = {role: name.strip().lower() for role, name in fields.items() if name}
    if names["user"] not in values or names["assistant"] not in values:
        return None
    found = lowered({role: row.get(fields[role] or "", values.get(name)) for role, name in names.items()})
    if first_filled(found, ["user"]) is None:
        raise UnusableChat("no_prompt")
    beside = ("system", "system_prompt", "rejected", "label", "kto_tag", "tools", "chat_template_kwargs")
    kept = {name: values.get(name) for name in beside if name not in names.values()}
    system = {"system": found.get("system"), "system_prompt": None} if "system" in names else {}
    return lowered(kept | system | {"prompt": found["user"], "response": found.get("assistant", "")})


def _openai_preference(row: dict[str, Any]) -> dict[str, Any]:
    request = from_string(row.get("input"))
    request = lowered(request) if isinstance(request, dict) else {"messages": request}
    answers = {"chosen": row["preferred_output"], "rejected": row.get("non_preferred_output")}
    return lowered({"prompt": request.get("messages"), "tools": request.get("tools"), **answers})


def _transcripts(row: dict[str, Any]) -> dict[str, Any]:
    """hh-rlhf has each whole chat in one string. Copies of it put the part that both share in `prompt`."""
    row = row | {name: turns for name in ("chosen", "rejected") if (turns := _transcript(row.get(name)))}
    asked = _transcript(row.get("prompt"))
    if not asked or asked[-1]["role"] != "Assistant" or asked[-1]["content"].strip():
        return row
    names = [name for name in ("chosen", "rejected", "response") if isinstance(row.get(name), str)]
    return row | {name: row[name].removeprefix(" ") for name in names} | {"prompt": asked[:-1]}


def _transcript(text: Any) -> list[Message]:
    if isinstance(text, str) and _FIRST_SPEAKER.match(text):
        for speaker in _SPEAKERS:
            _, *parts = speaker.split(text.lstrip())
            if "Assistant" in parts[::2]:
                return [{"role": r, "content": said} for r, said in zip(parts[::2], parts[1::2], strict=True)]
    return []


def _glaive(row: dict[str, Any]) -> dict[str, Any]:
    _, *parts = _GLAIVE_SPEAKER.split(row["chat"].lstrip())
    messages: list[Message] = []
    for speaker, text in zip(parts[::2], parts[1::2], strict=True):
        role = "tool" if speaker == "FUNCTION RESPONSE" else speaker.lower()
        text = text.strip().removesuffix("<|endoftext|>").strip()
        said, *calls = text.split("<functioncall>") if role == "assistant" else [text]
        called = {"tool_calls": [_glaive_call(call.strip()) for call in calls]} if calls else {}
        messages.append({"role": role, "content": said.strip(), **called})
    system, tools = _glaive_system(str(row.get("system", "")).strip().removeprefix("SYSTEM:"))
    return {"messages": messages, "system": system, "functions": tools}


def _glaive_call(text: str) -> Any:
    """Its arguments are JSON between single quotes, and may hold an apostrophe."""
    if not (found := _GLAIVE_CALL.fullmatch(text)):
        return from_string(text)
    for written in (found[2], found[2].replace("\\'", "'")):
        if isinstance(arguments := from_string(written), dict):
            return {"name": found[1], "arguments": arguments}
    raise UnusableChat("malformed_tool_call")


def _glaive_system(text: str) -> tuple[str, list[Any]]:
    """The prompt, and the JSON definitions that follow it."""
    start = position = text.find("{")
    tools, decoder = [], json.JSONDecoder()
    while start >= 0 and text.startswith("{", position):
        try:
            tool, end = decoder.raw_decode(text, position)
        except ValueError:
            break
        tools.append(tool)
        position = _SPACE.match(text, end).end()  # type: ignore[union-attr]  # it can match nothing
    if not tools or not all("name" in tool for tool in tools):
        return text.strip(), []
    return (text[:start] + text[position:]).strip(), tools


def _xlam(row: dict[str, Any]) -> dict[str, Any]:
    messages = [
        {"role": "user", "content": row["query"]},
        {"role": "assistant", "tool_calls": row["answers"]},
    ]
    tools = [with_schema(tool) for tool in as_list(from_string(row["tools"] or []))]
    return {"messages": messages} | row | {"tools": standard_tools(tools)}
