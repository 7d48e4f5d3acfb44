"""A row's messages with one of its answers: a list of messages, or a prompt and an answer in fields."""

from collections import Counter
from typing import Any

from corpusmill.sources.chat_values import UnusableChat, as_list, first_filled, from_string, lowered
from corpusmill.sources.messages import Said, read_message, role_name

MESSAGE_FIELDS = ("messages", "conversations", "conversation")
PROMPT_FIELDS = ("instruction", "prompt", "question", "input")
QUESTION_FIELDS = ("prompt", "question", "query", "problem")  # placed after the row's `instruction`
CONTEXT_FIELDS = ("input", "context")
ANSWER_FIELDS = ("output", "response", "completion", "answer", "chosen")
REJECTED_FIELDS = ("rejected", "rejected_response")

LEFT_OUT = "turns_left_out"


def conversation(row: dict[str, Any], notes: Counter[str], side: str | None = None) -> list[Said] | None:
    """The chat with the row's usual answer, or with that in the field `side`. None if it is no chat."""
    listed = first_filled(row, MESSAGE_FIELDS)
    if listed is None:
        return _pair(row, side or _first_name(row, ANSWER_FIELDS), notes)
    if isinstance(listed := from_string(listed), list):
        said = _read(listed, "user")
        answer = _read(_decoded(first_filled(row, [side or "chosen"])), "assistant") if len(row) > 1 else []
        if not answer or not said or _repeats_prompt(answer):
            return _continued(said, answer, notes)
        if said[-1].turn["role"] != "assistant":
            return _continued(said, answer, notes)
        if side:
            return _continued(said[:-1], answer, notes)
        notes[LEFT_OUT] += sum(one.turn["content"] != said[-1].turn["content"] for one in answer)
        return said
    if isinstance(listed, str) and listed.lstrip().startswith("[{"):
        raise UnusableChat("malformed_turn")
    return None


def is_messages(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and bool(role_name(lowered(first)))


def _first_name(row: dict[str, Any], names: tuple[str, ...]) -> str:
    return next((name for name in names if first_filled(row, [name]) is not None), "")


def _pair(row: dict[str, Any], answer_field: str, notes: Counter[str]) -> list[Said]:
    """Alpaca, Dolly, prompt and completion, and either side of a preference pair."""
    listed = is_messages(_decoded(row.get("prompt")))
    field = "prompt" if listed else _first_name(row, PROMPT_FIELDS)
    prompt, answer = _decoded(row[field]) if field else None, row[answer_field] if answer_field else None
    # Parse the answer as messages only in a preference pair, or if the prompt is messages. Else it is text.
    if is_messages(prompt) or answer_field in ("chosen", *REJECTED_FIELDS):
        answer = _decoded(answer)
    if isinstance(prompt, str):
        prompt = _with_context(prompt, {name: value for name, value in row.items() if name != field})
    asked, answered = _read(prompt, "user"), _read(answer, "assistant")
    if listed and isinstance(instruction := first_filled(row, ["instruction"]), str):
        is_said = any(instruction.strip() in one.turn["content"] for one in asked)
        asked = asked if is_said else _read(instruction, "system") + asked
    history = from_string(first_filled(row, ["history"]) or [])
    if _repeats_prompt(answered):
        notes[LEFT_OUT] += 2 * len(history) if isinstance(history, list) else 0
        return _continued(asked, answered, notes)
    if answered and not asked:
        raise UnusableChat("no_prompt")
    if is_messages(history):
        return _read(history, "user") + _continued(asked, answered, notes)
    if not isinstance(history, list) or any(not isinstance(pair, list) or len(pair) != 2 for pair in history):
        raise UnusableChat("malformed_turn")
    earlier = [
        {"role": role, "content": text}
        for pair in history
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]
    return _read(earlier, "user") + _continued(asked, answered, notes)


def _with_context(prompt: str, others: dict[str, Any]) -> str:
    """Every part of the prompt, once: one field is often made from another."""
    parts = [prompt]
    for name in QUESTION_FIELDS:
        part = first_filled(others, [name])
        if not isinstance(part, str) or any(part.strip() in known for known in parts):
            continue
        if name != "prompt" or prompt.strip() not in part:
            parts.append(part)
        elif "### Instruction" not in part:  # Alpaca's frame around the other fields adds nothing to them
            parts[0] = part
    for name in CONTEXT_FIELDS:
        if (part := first_filled(others, [name])) is None:
            continue
        if not isinstance(part, str):
            raise UnusableChat("non_text_content")
        if parts[0] is prompt or part.strip() not in parts[0]:
            parts.append(part)
    return "\n\n".join(parts)


def _repeats_prompt(answer: list[Said]) -> bool:
    return len(answer) > 1 and answer[0].turn["role"] in ("system", "user")


def _continued(asked: list[Said], answer: list[Said], notes: Counter[str]) -> list[Said]:
    """The prompt, not trained on, and then its answer. An answer may repeat the prompt, which comes once."""
    if not answer or not asked:
        return asked + answer
    if not _repeats_prompt(answer):
        said, prompt_turns = asked + answer, len(asked)
    else:
        lacks_system = asked[0].turn["role"] == "system" and answer[0].turn["role"] != "system"
        said = [asked[0], *answer] if lacks_system else answer
        texts = {one.turn["content"].strip() for one in said}
        notes[LEFT_OUT] += sum(one.turn["content"].strip() not in texts for one in asked)
        prompt_turns = 0 if asked[-1].turn["role"] == "assistant" else min(len(asked), len(said) - 1)
    for one in said[:prompt_turns]:
        one.turn["train"] = False
    return said


def _decoded(value: Any) -> Any:
    """In a CSV cell, messages are a string."""
    decoded = from_string(value)
    return decoded if is_messages(decoded) or is_messages([decoded]) else value


def _read(value: Any, role: str) -> list[Said]:
    """Messages, one message, or the text of one in this role."""
    if value is None:
        return []
    messages = as_list(value) if isinstance(value, list | dict) else [{"role": role, "content": value}]
    return [said for message in messages for said in read_message(message)]
