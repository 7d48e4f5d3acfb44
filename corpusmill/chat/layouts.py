"""Read a row in any chat layout."""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import orjson

from corpusmill.chat import dataset_layouts as trees
from corpusmill.chat import messages as chat_tools
from corpusmill.chat.chat import (
    Message,
    UnusableChat,
    as_json,
    as_list,
    first_filled,
    from_string,
    lowered,
    whole_characters,
)
from corpusmill.chat.dataset_layouts import LAYOUT_FIELDS, common_layout, named_layout
from corpusmill.chat.messages import MEDIA_FIELDS, Said, plain_turns, read_message, role_name, text_of
from corpusmill.core.documents import Turn

# MERGED A row's messages with one of its answers: a list of messages, or a prompt and an answer in fields.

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


# MERGED A row in any chat layout, as plain turns and what they can't hold. `core/documents.py` describes
# both.
#
# In the turns, tool definitions are text in the system turn, as `chat/templates.py` writes them at
# inference: change both together.

MAX_DEPTH = 200  # of tools, arguments and results

_SYSTEM_FIELDS = ("system", "system_prompt")
_TOOL_FIELDS = ("tools", "functions")
VERDICT_FIELDS = ("label", "kto_tag")

CHAT_FIELDS = frozenset().union(
    *(MESSAGE_FIELDS, PROMPT_FIELDS, QUESTION_FIELDS),
    *(CONTEXT_FIELDS, ANSWER_FIELDS, REJECTED_FIELDS),
    *(_SYSTEM_FIELDS, _TOOL_FIELDS, VERDICT_FIELDS, MEDIA_FIELDS, ("history", "chat_template_kwargs")),
    *(*LAYOUT_FIELDS, {*trees.NODE_FIELDS, *trees.JUDGING_FIELDS} - {"text"}),
) - {"contents"}


class ParsedChat(NamedTuple):
    turns: list[Turn]
    extra: str | None = None  # the `chat` column
    notes: Mapping[str, int] = {}  # what to count


def may_be_chat(fields: Iterable[str]) -> bool:
    """Whether a row or a table with these field names has a chat layout."""
    names = {field.lower() for field in fields}
    if "chosen" in names or not names.isdisjoint(MESSAGE_FIELDS):
        return True
    has_pair = not names.isdisjoint(PROMPT_FIELDS) and not names.isdisjoint(ANSWER_FIELDS)
    return has_pair or {"message_tree_id", "prompt"} <= names or any(map(names.issuperset, LAYOUT_FIELDS))


def parse_chat(row: object, *, null_filled: bool = False) -> list[Turn] | None:
    """The turns of a row, or None if it has no chat layout."""
    chat = read_chat(row, null_filled=null_filled)
    return chat.turns if chat else None


def read_chat(
    row: object,
    *,
    fields: Mapping[str, str | None] | None = None,
    null_filled: bool = False,
    keep_rejected: bool = False,
) -> ParsedChat | None:
    """The chat in a row, or None if it has no chat layout.

    `fields` is the setting `chat_fields`. `null_filled` is for columnar files, which give each tool call
    the keys of all the others, as nulls. `keep_rejected` keeps labels, and the rows that they call bad.
    """
    if is_messages(row):
        row = {"messages": row}
    if not isinstance(row, dict):
        return None
    if not fields and len(row) == 1 and (turns := plain_turns(row.get("messages"))):
        return ParsedChat(turns)
    try:
        if fields:
            row = named_layout({key: _without_nulls(row[key]) for key in row} if null_filled else row, fields)
            return None if row is None else _row_chat(row, keep_rejected)
        is_chat = may_be_chat(row)  # before the null fields go
        row = lowered(_without_nulls(row) if null_filled else row)
        if (root := trees.root_of(row)) is not None:
            turns = trees.best_path(root)
            return ParsedChat(turns, None, {"other_branch": trees.size_of_tree(root) - len(turns)})
        common = common_layout(row)
        return _row_chat(common, keep_rejected) if is_chat or common is not row else None
    except RecursionError:
        raise UnusableChat("nested_too_deep") from None


def verdict_of(row: dict[str, Any]) -> bool | None:
    """Whether the row marks its answer as good. Outside KTO's layout, a `label` of 0 may name a class."""
    row = lowered(row)
    verdicts = []
    for field in VERDICT_FIELDS:
        value = str(row.get(field)).strip().lower()
        if field == "kto_tag" or ("prompt" in row and "completion" in row):
            value = {"0": "false", "1": "true"}.get(value.removesuffix(".0"), value)
        verdicts.append(value)
    return False if "false" in verdicts else True if "true" in verdicts else None


def _row_chat(row: dict[str, Any], keep_rejected: bool) -> ParsedChat | None:
    notes: Counter[str] = Counter()
    if not (said := conversation(row, notes)):
        return None
    is_alone = len(CHAT_FIELDS.intersection(row)) == 1
    if is_alone and not any(one.structured for one in said) and "<tools>" not in said[0].turn["content"]:
        return ParsedChat([one.turn for one in said], None, +notes if notes else {})
    verdict = verdict_of(row)
    if verdict is False and not keep_rejected:
        raise UnusableChat("rejected_answer")
    if first_filled(row, MEDIA_FIELDS) is not None:
        raise UnusableChat("non_text_content")
    record = _record(said, row, notes)
    if keep_rejected and verdict is not None:
        record = _labelled(record, row, verdict)
    elif side := next((name for name in REJECTED_FIELDS if first_filled(row, [name])), None):
        record |= _pair_sides(row, side, record["turns"])
    turns = record.pop("turns")
    return ParsedChat(turns, _as_cell(record) if record else None, +notes)


def _record(said: list[Said], row: dict[str, Any], notes: Counter[str]) -> dict[str, Any]:
    """`turns`, and the keys of the `chat` column that describe one chat."""
    system = text_of(first_filled(row, _SYSTEM_FIELDS))
    if said[0].turn["role"] == "system":
        notes[LEFT_OUT] += system.strip() not in said[0].turn["content"]
    elif system:
        said = [Said({"role": "system", "content": system, "train": False}), *said]
    turns, messages = [one.turn for one in said], [one.message for one in said]
    has_system = turns[0]["role"] == "system"
    prompt = system = turns[0]["content"] if has_system else ""

    arguments = from_string(first_filled(row, ["chat_template_kwargs"]) or {})
    if not isinstance(arguments, dict):
        raise UnusableChat("malformed_template_args")
    tools = as_list(from_string(first_filled(row, _TOOL_FIELDS) or arguments.get("tools") or []))
    is_sharegpt = _is_sharegpt(row)
    listed = chat_tools.listed_tools(system) if "<tools>" in system and (tools or is_sharegpt) else []
    if tools and not listed:
        prompt += ("\n\n" if prompt else "") + chat_tools.tools_text(tools)
    if prompt := chat_tools.system_text(prompt, arguments):
        turns = [{"role": "system", "content": prompt, "train": False}, *turns[has_system:]]

    record: dict[str, Any] = {"turns": turns}
    is_hermes = is_sharegpt and "<tools>" in system and bool(listed or tools)
    if is_hermes:
        try:
            messages, tools = chat_tools.without_tags(messages), tools or listed
        except UnusableChat as unusable:
            return record | {"unstructured": unusable.reason}
        record["tagged"] = True
    if is_hermes or prompt != system or tools or any(one.structured for one in said):
        record["messages"] = _with_tool_names(messages) if is_sharegpt or "chat" in row else messages
    if tools:  # beside OpenAI's messages they reach the template as they are
        record["tools"] = chat_tools.standard_tools(tools, wrap=is_sharegpt or "tools" not in row)
    if arguments := {key: value for key, value in arguments.items() if key != "tools"}:
        record["template_args"] = arguments
    return record


def _is_sharegpt(row: dict[str, Any]) -> bool:
    listed = from_string(first_filled(row, MESSAGE_FIELDS))
    return isinstance(listed, list) and is_messages(listed) and "from" in lowered(listed[0])


def _with_tool_names(messages: list[Message]) -> list[Message]:
    """Where a layout doesn't say which call a result answers, it answers the next in order."""
    named, waiting = [], []
    for message in messages:
        if message["role"] == "assistant":
            waiting = [call["function"]["name"] for call in reversed(message.get("tool_calls", []))]
        elif message["role"] == "tool" and waiting:
            message = message | {"name": message.get("name", waiting.pop())}
        named.append(message)
    return named


def _pair_sides(row: dict[str, Any], rejected_field: str, turns: list[Turn]) -> dict[str, Any]:
    """A preference pair's answers. None of them if one can't be read, since the chat itself is usable."""
    sides = {"rejected": rejected_field} | ({"chosen": "chosen"} if first_filled(row, ["chosen"]) else {})
    records = {}
    with suppress(UnusableChat):
        for name, field in sides.items():
            if not (said := conversation(row, Counter(), field)):
                return {}
            record = _record(said, row, Counter())
            records[name] = {key: record[key] for key in record if key not in ("tools", "template_args")}
        if "chosen" in records and _texts(records["chosen"]["turns"]) == _texts(turns):
            del records["chosen"]
        return records
    return {}


def _texts(turns: list[Turn]) -> list[str]:
    return [turn["content"] for turn in turns]


def _labelled(record: dict[str, Any], row: dict[str, Any], is_good: bool) -> dict[str, Any]:
    """Add the label. A bad answer moves from `turns` to `rejected`, so that only a KTO set trains on it."""
    turns = record["turns"]
    answers = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
    is_completion = first_filled(row, MESSAGE_FIELDS) is None and "history" not in row
    first = next((index for index in answers if turns[index]["train"]), None) if is_completion else None
    judged = answers[-1:] if first is None else answers[answers.index(first) :]
    record = record | {"label": is_good} | ({"completion": len(judged)} if len(judged) > 1 else {})
    if is_good:
        return record
    if not judged or judged[0] == 0:
        raise UnusableChat("no_prompt" if judged else "no_answer")
    rejected = {key: record.pop(key) for key in ("turns", "messages", "unstructured") if key in record}
    return record | {"turns": [turn | {"train": False} for turn in turns[: judged[0]]], "rejected": rejected}


def _as_cell(record: dict[str, Any]) -> str:
    with suppress(TypeError):  # huge numbers, half a surrogate pair, or deep nesting
        cell = orjson.dumps(record, default=str).decode()
        if cell.count("{") + cell.count("[") <= MAX_DEPTH:
            return cell
    level: list[Any] = [record]
    for _ in range(MAX_DEPTH):
        inner = (item for value in level for item in (value.values() if isinstance(value, dict) else value))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return whole_characters(as_json(record))
    raise UnusableChat("nested_too_deep")


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
