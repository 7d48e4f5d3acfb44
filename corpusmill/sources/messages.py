"""One message, in any provider's layout, as a plain turn.

Tool calls and reasoning become text inside the turn, so every later step handles turns of text alone.
`tokens/chat_templates.py` writes the same text at inference: change both together.
"""

import ast
import json
from collections.abc import Iterable
from typing import Any

from corpusmill.core.turns import Turn

_WEIGHT_FIELDS = ("weight", "loss_weight", "train", "training")
MEDIA_FIELDS = ("image", "images", "audio", "audios", "video", "videos")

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


def turn_of(message: Any) -> Turn:
    if not isinstance(message, dict):
        raise UnusableChat("malformed_turn")
    if len(message) == 2:  # most turns of most chats
        role, text = message.get("role"), message.get("content")
        if role in ("user", "assistant", "system") and isinstance(text, str):
            return {"role": role, "content": text, "train": role == "assistant"}
    message = lowered(message)
    name = role_name(message)
    if name not in _ROLES:
        raise UnusableChat("unknown_role" if name else "malformed_turn")
    if first_filled(message, MEDIA_FIELDS) is not None:
        raise UnusableChat("non_text_content")
    content = next((message[key] for key in ("content", "value", "text") if key in message), None)
    if _ROLES[name] == "tool" and _is_data(content):
        content = as_json(content)
    if _ROLES[name] != "assistant":
        return {"role": _ROLES[name], "content": text_of(content), "train": False}
    calls = first_filled(message, ("tool_calls", "function_call"))
    if name in _CALL_ROLES:
        content, calls = None, calls or content
    text = text_of(content)
    if reasoning := first_filled(message, ("reasoning_content", "reasoning", "thinking")):
        text = _thought(text_of(reasoning)) + text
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


def role_name(message: dict[str, Any]) -> str:
    name = message.get("role") or message.get("from")
    return name.strip().lower() if isinstance(name, str) else ""


def _has_weight(message: dict[str, Any]) -> bool:
    weight = next((message[key] for key in _WEIGHT_FIELDS if key in message), 1)
    if weight not in (0, 1):  # a mask has no other values
        raise UnusableChat("unsupported_weight")
    return bool(weight) and message.get("masked") is not True


def text_of(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, int | float):
        return as_json(content)
    text = ""
    for part in content if isinstance(content, list) else [content]:
        fields = lowered(part) if isinstance(part, dict) else {"text": part}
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
    calls = from_string(calls)
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function") or call if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise UnusableChat("malformed_tool_call")
        arguments = function.get("arguments") or function.get("input") or {}
        # Arguments that came as a string stay as they are, because a Jinja template can't parse them.
        arguments = arguments if isinstance(arguments, str) else as_json(arguments)
        body = f'{{"name": {as_json(function["name"])}, "arguments": {arguments}}}'
        text += ("\n" if text and not text.endswith("\n") else "") + f"<tool_call>\n{body}\n</tool_call>"
    return text


def as_json(value: Any) -> str:
    """As the `tojson` filter of `transformers` writes it."""
    return json.dumps(value, ensure_ascii=False, default=str)


def from_string(value: Any) -> Any:
    """A list or an object that was saved in a string: as JSON, or as pandas writes it to CSV."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    for parse in (json.loads, ast.literal_eval):
        try:
            # The round trip replaces the halves of surrogate pairs that escapes can spell.
            return json.loads(
                as_json(parse(value)).encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            )
        except (ValueError, SyntaxError, TypeError, MemoryError):
            continue
    return value


def first_filled(fields: dict[str, Any], names: Iterable[str]) -> Any:
    """The first of these fields that is not missing or empty."""
    for name in names:
        value = fields.get(name)
        if value is not None and value != [] and not (isinstance(value, str) and not value.strip()):
            return value
    return None


def lowered(fields: dict[Any, Any]) -> dict[str, Any]:
    return {str(key).lower(): value for key, value in fields.items() if value is not None}
