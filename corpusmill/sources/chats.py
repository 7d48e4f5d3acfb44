"""Chat layouts, detected per row, as plain turns.

Tool definitions, tool calls and reasoning become text inside a turn, so every later step handles
turns of text alone. `tokens/chat_templates.py` writes the same text at inference: change both together.
"""

import ast
import json
from collections.abc import Iterable
from typing import Any

from corpusmill.core.turns import Turn

_MESSAGE_FIELDS = ("messages", "conversations", "conversation")
_PROMPT_FIELDS = ("instruction", "prompt", "question", "input")
_CONTEXT_FIELDS = ("input", "context")
_ANSWER_FIELDS = ("output", "response", "completion", "answer", "chosen")
_SYSTEM_FIELDS = ("system", "system_prompt")
_TOOL_FIELDS = ("tools", "functions")
_VERDICT_FIELDS = ("label", "kto_tag")
_WEIGHT_FIELDS = ("weight", "loss_weight", "train", "training")
_MEDIA_FIELDS = ("image", "images", "audio", "audios", "video", "videos")

CHAT_FIELDS = frozenset(
    (*_MESSAGE_FIELDS, *_PROMPT_FIELDS, *_CONTEXT_FIELDS, *_ANSWER_FIELDS, "history")
) | frozenset((*_SYSTEM_FIELDS, *_TOOL_FIELDS, *_VERDICT_FIELDS, *_MEDIA_FIELDS))

_CALL_ROLES = ("function_call", "tool_call")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response"), "tool"),
}


class UnusableChat(Exception):
    """A chat that turns of text can't represent. `reason` is the name under which it is counted."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


def may_be_chat(fields: Iterable[str]) -> bool:
    """Whether a row or a table with these field names has a chat layout."""
    names = {field.lower() for field in fields}
    has_pair = not names.isdisjoint(_PROMPT_FIELDS) and not names.isdisjoint(_ANSWER_FIELDS)
    return has_pair or "chosen" in names or not names.isdisjoint(_MESSAGE_FIELDS)


def parse_chat(row: object, *, null_filled: bool = False) -> list[Turn] | None:
    """The turns of a row, or None if it has no chat layout.

    `null_filled` is for columnar files, which give each tool call the keys of all the others, as nulls.
    """
    if _is_messages(row):
        row = {"messages": row}
    if not isinstance(row, dict) or not may_be_chat(row):
        return None
    try:
        return _row_turns(_lowered(_without_nulls(row) if null_filled else row))
    except RecursionError:
        raise UnusableChat("nested_too_deep") from None


def _row_turns(row: dict[str, Any]) -> list[Turn] | None:
    listed = _first(row, _MESSAGE_FIELDS)
    if listed is None:
        messages = _pair_messages(row)
    elif isinstance(listed := _decoded(listed), list):
        chosen = _decoded_messages(_first(row, ["chosen"])) if len(row) > 1 else None
        messages = _continued(listed, _as_messages(chosen, "assistant"))
    elif isinstance(listed, str) and listed.lstrip().startswith("[{"):
        raise UnusableChat("malformed_turn")
    else:
        return None
    if not messages:
        return None
    if len(row) > 1:
        _refuse_unusable(row)
    turns = [_turn(message) for message in messages]
    return _with_system(turns, row) if len(row) > 1 else turns


def _refuse_unusable(row: dict[str, Any]) -> None:
    # A `label` of 0 may name a class, so it is no verdict.
    verdicts = [str(row.get(field)).lower() for field in _VERDICT_FIELDS]
    if "false" in verdicts or row.get("kto_tag") in (0, "0"):
        raise UnusableChat("rejected_answer")
    if _first(row, _MEDIA_FIELDS) is not None:
        raise UnusableChat("non_text_content")


def _pair_messages(row: dict[str, Any]) -> list[Any]:
    """Alpaca, Dolly, prompt and completion, and the chosen side of a preference pair."""
    field = next((name for name in _PROMPT_FIELDS if _first(row, [name]) is not None), None)
    prompt, answer = row.get(field or ""), _first(row, _ANSWER_FIELDS)
    prompt = _decoded_messages(prompt)
    # Elsewhere, an answer that reads as a list of messages may be just what was asked for.
    if _is_messages(prompt) or answer is row.get("chosen"):
        answer = _decoded_messages(answer)
    if isinstance(prompt, str):
        prompt = _with_context(prompt, {name: value for name, value in row.items() if name != field})
    asked, answered = _as_messages(prompt, "user"), _as_messages(answer, "assistant")
    if _repeats_prompt(answered):
        return _continued(asked, answered)
    if answered and not asked:
        raise UnusableChat("no_prompt")
    history = _decoded(_first(row, ["history"]) or [])
    if not isinstance(history, list) or any(not isinstance(pair, list) or len(pair) != 2 for pair in history):
        raise UnusableChat("malformed_turn")
    earlier = [
        {"role": role, "content": text}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return earlier + asked + answered


def _with_context(prompt: str, others: dict[str, Any]) -> str:
    parts = [prompt]
    question = _first(others, ["question"])
    if isinstance(question, str) and question.strip() not in prompt:  # a prompt is often made from it
        parts.append(question)
    for name in _CONTEXT_FIELDS:
        if (part := _first(others, [name])) is None:
            continue
        if not isinstance(part, str):
            raise UnusableChat("non_text_content")
        parts.append(part)
    return "\n\n".join(parts)


def _repeats_prompt(answer: list[Any]) -> bool:
    return len(answer) > 1 and _turn(answer[0])["role"] in ("system", "user")


def _continued(messages: list[Any], answer: list[Any]) -> list[Any]:
    """Messages and their answer, once each: in preference data, either may hold the whole chat."""
    if not answer or not messages:
        return messages + answer
    first, last = _turn(messages[0]), _turn(messages[-1])
    if _repeats_prompt(answer):
        lacks_system = first["role"] == "system" and _turn(answer[0])["role"] != "system"
        return [messages[0], *answer] if lacks_system else answer
    return messages if last["role"] == "assistant" else messages + answer


def _decoded_messages(value: Any) -> Any:
    """In a CSV cell, messages are a string."""
    decoded = _decoded(value)
    return decoded if _is_messages(decoded) else value


def _is_messages(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and bool(_role_name(_lowered(first)))


def _as_messages(value: Any, role: str) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, list | dict):
        return value if isinstance(value, list) else [value]
    return [{"role": role, "content": value}]


def _with_system(turns: list[Turn], row: dict[str, Any]) -> list[Turn]:
    """Put the row's system prompt and its tool definitions in a first system turn."""
    has_system = turns[0]["role"] == "system"
    prompt = turns[0]["content"] if has_system else _content(_first(row, _SYSTEM_FIELDS))
    tools = _decoded(_first(row, _TOOL_FIELDS) or [])
    if tools:
        lines = [
            tool if isinstance(tool, str) else _json(tool)
            for tool in (tools if isinstance(tools, list) else [tools])
        ]
        prompt += ("\n\n" if prompt else "") + "\n".join(["<tools>", *lines, "</tools>"])
    if not prompt:
        return turns
    return [{"role": "system", "content": prompt, "train": False}, *turns[has_system:]]


def _turn(message: Any) -> Turn:
    if not isinstance(message, dict):
        raise UnusableChat("malformed_turn")
    if len(message) == 2:  # most turns of most chats
        role, text = message.get("role"), message.get("content")
        if role in ("user", "assistant", "system") and isinstance(text, str):
            return {"role": role, "content": text, "train": role == "assistant"}
    message = _lowered(message)
    name = _role_name(message)
    if name not in _ROLES:
        raise UnusableChat("unknown_role" if name else "malformed_turn")
    if _first(message, _MEDIA_FIELDS) is not None:
        raise UnusableChat("non_text_content")
    content = next((message[key] for key in ("content", "value", "text") if key in message), None)
    if _ROLES[name] == "tool" and _is_data(content):
        content = _json(content)
    if _ROLES[name] != "assistant":
        return {"role": _ROLES[name], "content": _content(content), "train": False}
    calls = _first(message, ("tool_calls", "function_call"))
    if name in _CALL_ROLES:
        content, calls = None, calls or content
    text = _content(content)
    if reasoning := _first(message, ("reasoning_content", "reasoning", "thinking")):
        text = _thought(_content(reasoning)) + text
    text = _with_calls(text, calls)
    # A null answer is a missing one: training on it would teach the model to say nothing.
    answered = bool(text) or content is not None
    return {"role": "assistant", "content": text, "train": answered and _has_weight(message)}


def _is_data(reply: Any) -> bool:
    """Whether a tool's reply is its own JSON, rather than text or content parts."""
    if not isinstance(reply, dict | list):
        return False
    parts = reply if isinstance(reply, list) else [reply]
    return not parts or not all(isinstance(part, dict) and "type" in part for part in parts)


def _role_name(message: dict[str, Any]) -> str:
    name = message.get("role") or message.get("from")
    return name.strip().lower() if isinstance(name, str) else ""


def _has_weight(message: dict[str, Any]) -> bool:
    weight = next((message[key] for key in _WEIGHT_FIELDS if key in message), 1)
    if weight not in (0, 1):  # a mask has no other values
        raise UnusableChat("unsupported_weight")
    return bool(weight) and message.get("masked") is not True


def _content(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, int | float):
        return _json(content)
    text = ""
    for part in content if isinstance(content, list) else [content]:
        fields = _lowered(part) if isinstance(part, dict) else {"text": part}
        kind = fields.get("type", "text")
        value = next((fields[key] for key in ("text", "value", "content", "thinking") if key in fields), None)
        if kind in ("tool_call", "tool_use"):
            text = _with_calls(text, value or fields)
        elif kind in ("reasoning", "thinking") and isinstance(value, str):
            text += _thought(value)
        elif kind in ("text", "input_text", "output_text") and isinstance(value, str):
            text += value
        else:
            raise UnusableChat("non_text_content")
    return text


def _thought(text: str) -> str:
    return f"<think>\n{text}\n</think>\n\n"


def _with_calls(text: str, calls: Any) -> str:
    if calls is None:
        return text
    calls = _decoded(calls)
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function") or call if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise UnusableChat("malformed_tool_call")
        arguments = function.get("arguments") or function.get("input") or {}
        # Arguments that came as a string stay as they are, because a Jinja template can't parse them.
        arguments = arguments if isinstance(arguments, str) else _json(arguments)
        body = f'{{"name": {_json(function["name"])}, "arguments": {arguments}}}'
        text += ("\n" if text and not text.endswith("\n") else "") + f"<tool_call>\n{body}\n</tool_call>"
    return text


def _json(value: Any) -> str:
    """As the `tojson` filter of `transformers` writes it."""
    return json.dumps(value, ensure_ascii=False, default=str)


def _decoded(value: Any) -> Any:
    """A list or an object that was saved in a string: as JSON, or as pandas writes it to CSV."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            # The round trip replaces the halves of surrogate pairs that escapes can spell.
            return json.loads(
                _json(parse(value)).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            )
        except (ValueError, SyntaxError, TypeError, MemoryError):
            continue
    return value


def _first(fields: dict[str, Any], names: Iterable[str]) -> Any:
    """The first of these fields that is not missing or empty."""
    for name in names:
        value = fields.get(name)
        if value is not None and value != [] and not (isinstance(value, str) and not value.strip()):
            return value
    return None


def _lowered(fields: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).lower(): value for key, value in fields.items() if value is not None}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
