"""Chat layouts, detected per row, as plain turns.

Tool definitions become text in the system turn, as `tokens/chat_templates.py` writes them at inference:
change both together.
"""

from collections.abc import Iterable
from typing import Any

from corpusmill.core.turns import Turn
from corpusmill.sources.messages import (
    MEDIA_FIELDS,
    UnusableChat,
    as_json,
    first_filled,
    from_string,
    lowered,
    role_name,
    text_of,
    turn_of,
)

_MESSAGE_FIELDS = ("messages", "conversations", "conversation")
_PROMPT_FIELDS = ("instruction", "prompt", "question", "input")
_CONTEXT_FIELDS = ("input", "context")
_ANSWER_FIELDS = ("output", "response", "completion", "answer", "chosen")
_SYSTEM_FIELDS = ("system", "system_prompt")
_TOOL_FIELDS = ("tools", "functions")
VERDICT_FIELDS = ("label", "kto_tag")

CHAT_FIELDS = frozenset(
    (*_MESSAGE_FIELDS, *_PROMPT_FIELDS, *_CONTEXT_FIELDS, *_ANSWER_FIELDS, "history")
) | frozenset((*_SYSTEM_FIELDS, *_TOOL_FIELDS, *VERDICT_FIELDS, *MEDIA_FIELDS))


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
        return _row_turns(lowered(_without_nulls(row) if null_filled else row))
    except RecursionError:
        raise UnusableChat("nested_too_deep") from None


def _row_turns(row: dict[str, Any]) -> list[Turn] | None:
    listed = first_filled(row, _MESSAGE_FIELDS)
    if listed is None:
        messages = _pair_messages(row)
    elif isinstance(listed := from_string(listed), list):
        chosen = _decoded_messages(first_filled(row, ["chosen"])) if len(row) > 1 else None
        messages = _continued(listed, _as_messages(chosen, "assistant"))
    elif isinstance(listed, str) and listed.lstrip().startswith("[{"):
        raise UnusableChat("malformed_turn")
    else:
        return None
    if not messages:
        return None
    if len(row) > 1:
        _refuse_unusable(row)
    turns = [turn_of(message) for message in messages]
    return _with_system(turns, row) if len(row) > 1 else turns


def is_rejected(row: dict[str, Any]) -> bool:
    """Whether the row marks its answer as bad. A `label` of 0 may name a class, so it is no verdict."""
    row = lowered(row)
    verdicts = [str(row.get(field)).lower() for field in VERDICT_FIELDS]
    return "false" in verdicts or row.get("kto_tag") in (0, "0")


def _refuse_unusable(row: dict[str, Any]) -> None:
    if is_rejected(row):
        raise UnusableChat("rejected_answer")
    if first_filled(row, MEDIA_FIELDS) is not None:
        raise UnusableChat("non_text_content")


def _pair_messages(row: dict[str, Any]) -> list[Any]:
    """Alpaca, Dolly, prompt and completion, and the chosen side of a preference pair."""
    field = next((name for name in _PROMPT_FIELDS if first_filled(row, [name]) is not None), None)
    prompt, answer = row.get(field or ""), first_filled(row, _ANSWER_FIELDS)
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
    history = from_string(first_filled(row, ["history"]) or [])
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
    question = first_filled(others, ["question"])
    if isinstance(question, str) and question.strip() not in prompt:  # a prompt is often made from it
        parts.append(question)
    for name in _CONTEXT_FIELDS:
        if (part := first_filled(others, [name])) is None:
            continue
        if not isinstance(part, str):
            raise UnusableChat("non_text_content")
        parts.append(part)
    return "\n\n".join(parts)


def _repeats_prompt(answer: list[Any]) -> bool:
    return len(answer) > 1 and turn_of(answer[0])["role"] in ("system", "user")


def _continued(messages: list[Any], answer: list[Any]) -> list[Any]:
    """Messages and their answer, once each: in preference data, either may hold the whole chat."""
    if not answer or not messages:
        return messages + answer
    first, last = turn_of(messages[0]), turn_of(messages[-1])
    if _repeats_prompt(answer):
        lacks_system = first["role"] == "system" and turn_of(answer[0])["role"] != "system"
        return [messages[0], *answer] if lacks_system else answer
    return messages if last["role"] == "assistant" else messages + answer


def _decoded_messages(value: Any) -> Any:
    """In a CSV cell, messages are a string."""
    decoded = from_string(value)
    return decoded if _is_messages(decoded) else value


def _is_messages(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and bool(role_name(lowered(first)))


def _as_messages(value: Any, role: str) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, list | dict):
        return value if isinstance(value, list) else [value]
    return [{"role": role, "content": value}]


def _with_system(turns: list[Turn], row: dict[str, Any]) -> list[Turn]:
    """Put the row's system prompt and its tool definitions in a first system turn."""
    has_system = turns[0]["role"] == "system"
    prompt = turns[0]["content"] if has_system else text_of(first_filled(row, _SYSTEM_FIELDS))
    tools = from_string(first_filled(row, _TOOL_FIELDS) or [])
    if tools:
        lines = [
            tool if isinstance(tool, str) else as_json(tool)
            for tool in (tools if isinstance(tools, list) else [tools])
        ]
        prompt += ("\n\n" if prompt else "") + "\n".join(["<tools>", *lines, "</tools>"])
    if not prompt:
        return turns
    return [{"role": "system", "content": prompt, "train": False}, *turns[has_system:]]


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
