"""Read a row in any chat layout: a list of messages, or a prompt and its answers in separate fields.

The layout is told from each row's own field names, so a file may mix layouts and needs no settings. The cost
is a fixed order of preference among those names, which `chat_fields` overrides. A row that can't be read as
it is meant raises `UnusableChat` and is counted, since a guess would train on the wrong text.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import orjson

from corpusmill.chat.chat import (
    Chat,
    Message,
    UnusableChat,
    answer_indices,
    as_json,
    as_list,
    first_filled,
    from_string,
    lowered,
    split_system,
    whole_characters,
    with_system_args,
    with_tools,
)
from corpusmill.chat.dataset_layouts import (
    JUDGING_FIELDS,
    LAYOUT_FIELDS,
    NODE_FIELDS,
    best_path,
    common_layout,
    named_layout,
    root_of,
    size_of_tree,
)
from corpusmill.chat.exports import exported_messages
from corpusmill.chat.marks import MARK_FIELDS, require_weight, verdict_of
from corpusmill.chat.messages import (
    MEDIA_FIELDS,
    ParsedMessage,
    listed_tools,
    plain_turns,
    read_messages,
    role_name,
    standard_tools,
    text_of,
    without_tags,
)
from corpusmill.chat.prompts import refuse_rendered_turn, without_template
from corpusmill.chat.questions import QUESTION_PARTS, require_question_parts, with_question_parts
from corpusmill.core.documents import Turn

_MESSAGE_FIELDS = ("messages", "conversations", "conversation")
_PROMPT_FIELDS = ("instruction", "prompt", "question", "input")
_QUESTION_FIELDS = ("prompt", "question", "query", "problem")  # placed after the row's `instruction`
_CONTEXT_FIELDS = ("input", "context")
_ANSWER_FIELDS = ("output", "response", "completion", "answer", "chosen")
_REJECTED_FIELDS = ("rejected", "rejected_response")

_LEFT_OUT = "turns_left_out"  # the name under which they are counted
_MAX_DEPTH = 200  # of tools, arguments and results

_SYSTEM_FIELDS = ("system", "system_prompt")
_TOOL_FIELDS = ("tools", "functions")

# The fields that a chat may use up. Outside Gemini's layout, `contents` and `text` are plain text.
CHAT_FIELDS = frozenset().union(
    *(_MESSAGE_FIELDS, _PROMPT_FIELDS, _QUESTION_FIELDS),
    *(_CONTEXT_FIELDS, _ANSWER_FIELDS, _REJECTED_FIELDS, QUESTION_PARTS),
    *(_SYSTEM_FIELDS, _TOOL_FIELDS, MARK_FIELDS, MEDIA_FIELDS, ("history", "chat_template_kwargs")),
    *(*LAYOUT_FIELDS, {*NODE_FIELDS, *JUDGING_FIELDS} - {"text"}),
) - {"contents"}


class ParsedChat(NamedTuple):
    """A row's chat, as a snapshot stores it."""

    turns: list[Turn]
    extra: str | None = None  # the `chat` column
    notes: Mapping[str, int] = {}  # what to count


def may_be_chat(fields: Iterable[str]) -> bool:
    """Tell whether a row or a table with these field names has a chat layout."""
    names = {field.lower() for field in fields}
    if "chosen" in names or not names.isdisjoint(_MESSAGE_FIELDS):
        return True
    has_pair = not names.isdisjoint(_PROMPT_FIELDS) and not names.isdisjoint(_ANSWER_FIELDS)
    return has_pair or {"message_tree_id", "prompt"} <= names or any(map(names.issuperset, LAYOUT_FIELDS))


def read_chat(
    row: object,
    *,
    fields: Mapping[str, str | None] | None = None,
    null_filled: bool = False,
    keep_rejected: bool = False,
) -> ParsedChat | None:
    """Read the chat in a row, or return None if it has no chat layout.

    `fields` is the setting `chat_fields`. `null_filled` is for columnar files, which give each tool call
    the keys of all the others, as nulls. `keep_rejected` keeps labels, and the rows that they call bad.
    """
    if is_messages(row):
        row = {"messages": row}
    if not isinstance(row, dict):
        return None
    if not fields and len(row) == 1 and (turns := plain_turns(row.get("messages"))):
        _refuse_rendered(turns)
        return ParsedChat(turns)
    try:
        if fields:
            row = named_layout({key: _without_nulls(row[key]) for key in row} if null_filled else row, fields)
            return None if row is None else _parse_row(row, keep_rejected, Counter())
        is_chat = may_be_chat(row)  # asked before the null fields are dropped
        row = lowered(_without_nulls(row) if null_filled else row)
        if (root := root_of(row)) is not None:
            turns = best_path(root)
            return ParsedChat(turns, None, {"other_branch": size_of_tree(root) - len(turns)})
        notes: Counter[str] = Counter()
        if messages := exported_messages(row, notes):
            return _parse_row(row | {"messages": messages}, keep_rejected, notes)
        common = common_layout(row)
        return _parse_row(common, keep_rejected, notes) if is_chat or common is not row else None
    except RecursionError:
        raise UnusableChat("nested_too_deep") from None


def _refuse_rendered(turns: Iterable[Turn]) -> None:
    refuse_rendered_turn(next((turn["content"] for turn in turns if turn["role"] == "user"), ""))


def _parse_row(row: dict[str, Any], keep_rejected: bool, notes: Counter[str]) -> ParsedChat | None:
    """Read a row that has a common layout and lower-case field names."""
    if (listed := first_filled(row, _MESSAGE_FIELDS)) is None:
        row = without_template(row, _PROMPT_FIELDS, (*_ANSWER_FIELDS, *_REJECTED_FIELDS))
    elif is_messages(listed) and (tools := first_filled(listed[0], _TOOL_FIELDS)):
        row = {"functions": tools} | row  # OLMo's data defines them in the first message
    if not (parsed := _read_messages(row, notes)):
        return None
    _refuse_rendered(one.turn for one in parsed)
    is_plain = not any(one.structured for one in parsed) and "<tools>" not in parsed[0].turn["content"]
    if is_plain and len(CHAT_FIELDS.intersection(row)) == 1:
        return ParsedChat([one.turn for one in parsed], None, +notes if notes else {})  # `+` drops zeros
    require_weight(row)
    verdict = verdict_of(row, parsed[-1].turn["content"])
    if verdict is False and not keep_rejected:
        raise UnusableChat("rejected_answer")
    if first_filled(row, MEDIA_FIELDS) is not None:
        raise UnusableChat("non_text_content")
    if listed is not None or is_messages(_decoded(row.get("prompt"))):
        texts = [text_of(first_filled(row, _SYSTEM_FIELDS)), *(one.turn["content"] for one in parsed)]
        require_question_parts(texts, row)
    chat = _as_chat(parsed, row, notes)
    if keep_rejected and verdict is not None:
        _add_label(chat, row, verdict)
    elif field := next((name for name in _REJECTED_FIELDS if first_filled(row, [name])), None):
        with suppress(UnusableChat):  # the chat itself is still usable
            _add_pair(chat, row, field)
    extra = {key: value for key, value in chat.items() if key != "turns"}
    return ParsedChat(chat["turns"], _as_cell(extra) if extra else None, +notes)


def _read_messages(row: dict[str, Any], notes: Counter[str], side: str | None = None) -> list[ParsedMessage]:
    """Read the chat with the row's usual answer, or with that in the field `side`. No chat gives none."""
    listed = first_filled(row, _MESSAGE_FIELDS)
    if listed is None:
        return _read_prompt_and_answer(row, side or _first_name(row, _ANSWER_FIELDS), notes)
    if not isinstance(listed := from_string(listed), list):
        if isinstance(listed, str) and listed.lstrip().startswith("[{"):
            raise UnusableChat("malformed_turn")
        return []
    parsed = _read(listed, "user")
    answer = _read(_decoded(first_filled(row, [side or "chosen"])), "assistant") if len(row) > 1 else []
    if not answer or not parsed or _repeats_prompt(answer) or parsed[-1].turn["role"] != "assistant":
        return _continued(parsed, answer, notes)
    if side:  # the list ends with an answer, which this side's own replaces
        return _continued(parsed[:-1], answer, notes)
    notes[_LEFT_OUT] += sum(one.turn["content"] != parsed[-1].turn["content"] for one in answer)
    return parsed


def is_messages(value: object) -> bool:
    """Tell whether a value is a list whose first item has a role."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and bool(role_name(lowered(first)))


def _first_name(row: dict[str, Any], names: tuple[str, ...]) -> str:
    return next((name for name in names if first_filled(row, [name]) is not None), "")


def _read_prompt_and_answer(
    row: dict[str, Any], answer_field: str, notes: Counter[str]
) -> list[ParsedMessage]:
    """Read Alpaca, Dolly, a prompt with its completion, or one side of a preference pair."""
    listed = is_messages(_decoded(row.get("prompt")))
    field = "prompt" if listed else _first_name(row, _PROMPT_FIELDS)
    prompt, answer = _decoded(row[field]) if field else None, row[answer_field] if answer_field else None
    # Parse the answer as messages only in a preference pair, or if the prompt is messages. Else it is text.
    if is_messages(prompt) or answer_field in ("chosen", *_REJECTED_FIELDS):
        answer = _decoded(answer)
    if isinstance(prompt, str):
        prompt = _with_context(prompt, {name: value for name, value in row.items() if name != field})
        prompt, answer = with_question_parts(prompt, answer, row)
    asked, answered = _read(prompt, "user"), _read(answer, "assistant")
    if listed and isinstance(instruction := first_filled(row, ["instruction"]), str):
        is_new = not any(instruction.strip() in one.turn["content"] for one in asked)
        asked = _read(instruction, "system") + asked if is_new else asked
    history = from_string(first_filled(row, ["history"]) or [])
    if _repeats_prompt(answered):
        if isinstance(history, list):
            notes[_LEFT_OUT] += 2 * len(history)  # each entry is a question and its answer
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
    """Join the parts of a prompt, each only once, since one field is often made from another."""
    parts = [prompt]
    for name in _QUESTION_FIELDS:
        part = first_filled(others, [name])
        if not isinstance(part, str) or any(part.strip() in known for known in parts):
            continue
        if name != "prompt" or prompt.strip() not in part:
            parts.append(part)
        elif "### Instruction" not in part:  # Alpaca's frame around the other fields adds nothing to them
            parts[0] = part
    for name in _CONTEXT_FIELDS:
        if (part := first_filled(others, [name])) is None:
            continue
        if not isinstance(part, str):
            raise UnusableChat("non_text_content")
        if parts[0] is prompt or part.strip() not in parts[0]:
            parts.append(part)
    return "\n\n".join(parts)


def _repeats_prompt(answer: list[ParsedMessage]) -> bool:
    return len(answer) > 1 and answer[0].turn["role"] in ("system", "user")


def _continued(
    asked: list[ParsedMessage], answer: list[ParsedMessage], notes: Counter[str]
) -> list[ParsedMessage]:
    """Join a prompt, which is no target, and its answer. If the answer repeats the prompt, keep one."""
    if not answer or not asked:
        return asked + answer
    if not _repeats_prompt(answer):
        parsed, prompt_turns = asked + answer, len(asked)
    else:
        lacks_system = asked[0].turn["role"] == "system" and answer[0].turn["role"] != "system"
        parsed = [asked[0], *answer] if lacks_system else answer
        texts = {one.turn["content"].strip() for one in parsed}
        notes[_LEFT_OUT] += sum(one.turn["content"].strip() not in texts for one in asked)
        prompt_turns = 0 if asked[-1].turn["role"] == "assistant" else min(len(asked), len(parsed) - 1)
    for one in parsed[:prompt_turns]:
        one.turn["train"] = False
    return parsed


def _decoded(value: Any) -> Any:
    """Parse messages that were saved as a string, as in a CSV cell. Leave any other value as it is."""
    decoded = from_string(value)
    return decoded if is_messages(decoded) or is_messages([decoded]) else value


def _read(value: Any, role: str) -> list[ParsedMessage]:
    """Read a list of messages, one message, or the text of a message in this role."""
    if value is None:
        return []
    messages = as_list(value) if isinstance(value, list | dict) else [{"role": role, "content": value}]
    return read_messages(messages)


def _as_chat(parsed: list[ParsedMessage], row: dict[str, Any], notes: Counter[str]) -> Chat:
    """Join messages with the row's system prompt, tools and template arguments."""
    system = text_of(first_filled(row, _SYSTEM_FIELDS))
    if parsed[0].turn["role"] != "system":
        if system:
            parsed = [ParsedMessage({"role": "system", "content": system, "train": False}), *parsed]
    elif system.strip() not in parsed[0].turn["content"]:
        notes[_LEFT_OUT] += 1
    turns, messages = [one.turn for one in parsed], [one.message for one in parsed]
    system_turn, other_turns = split_system(turns)
    system = system_turn["content"] if system_turn else ""

    arguments = from_string(first_filled(row, ["chat_template_kwargs"]) or {})
    if not isinstance(arguments, dict):
        raise UnusableChat("malformed_template_args")
    tools = as_list(from_string(first_filled(row, _TOOL_FIELDS) or arguments.get("tools") or []))
    is_sharegpt = _is_sharegpt(row)
    listed = listed_tools(system) if "<tools>" in system and (tools or is_sharegpt) else []
    # In the turns, the tools are text in the system prompt, unless that lists them already.
    if prompt := with_system_args(system if listed else with_tools(system, tools), arguments):
        turns = [{"role": "system", "content": prompt, "train": False}, *other_turns]

    chat: Chat = {"turns": turns}
    is_hermes = is_sharegpt and "<tools>" in system and bool(listed or tools)
    if is_hermes:
        try:
            messages, tools = without_tags(messages), tools or listed
        except UnusableChat as unusable:
            return {"turns": turns, "unstructured": unusable.reason}
        chat["tagged"] = True
    if is_hermes or prompt != system or tools or any(one.structured for one in parsed):
        chat["messages"] = _with_tool_names(messages) if is_sharegpt or "chat" in row else messages
    if tools:  # beside OpenAI's messages they reach the template as they are
        chat["tools"] = standard_tools(tools, wrap=is_sharegpt or "tools" not in row)
    if arguments := {key: value for key, value in arguments.items() if key != "tools"}:
        chat["template_args"] = arguments
    return chat


def _is_sharegpt(row: dict[str, Any]) -> bool:
    listed = from_string(first_filled(row, _MESSAGE_FIELDS))
    return isinstance(listed, list) and is_messages(listed) and "from" in lowered(listed[0])


def _with_tool_names(messages: list[Message]) -> list[Message]:
    """Name the tool of each result that doesn't say: it answers the next call in order."""
    named, waiting = [], []
    for message in messages:
        if message["role"] == "assistant":
            waiting = [call["function"]["name"] for call in reversed(message.get("tool_calls", []))]
        elif message["role"] == "tool" and waiting:
            message = message | {"name": message.get("name", waiting.pop())}
        named.append(message)
    return named


def _add_pair(chat: Chat, row: dict[str, Any], rejected_field: str) -> None:
    """Add a preference pair's `rejected`, and its `chosen` unless that is the chat's own answer."""
    sides = []
    for field in [rejected_field, "chosen"] if first_filled(row, ["chosen"]) else [rejected_field]:
        if not (parsed := _read_messages(row, Counter(), field)):
            return
        side = _as_chat(parsed, row, Counter())
        side.pop("tools", None)  # the chat holds these two for both sides
        side.pop("template_args", None)
        sides.append(side)
    chat["rejected"] = sides[0]
    if len(sides) > 1 and _texts(sides[1]) != _texts(chat):
        chat["chosen"] = sides[1]


def _texts(chat: Chat) -> list[str]:
    return [turn["content"] for turn in chat["turns"]]


def _add_label(chat: Chat, row: dict[str, Any], is_good: bool) -> None:
    """Add the label. A bad answer moves from `turns` to `rejected`, so that only a KTO set trains on it."""
    turns, answers = chat["turns"], answer_indices(chat["turns"])
    # The label judges the last answer, or all of a `completion` that has several.
    is_completion = first_filled(row, _MESSAGE_FIELDS) is None and "history" not in row
    first = next((index for index in answers if turns[index]["train"]), None) if is_completion else None
    judged = answers[-1:] if first is None else answers[answers.index(first) :]
    chat["label"] = is_good
    if len(judged) > 1:
        chat["completion"] = len(judged)
    if is_good:
        return
    if not judged or judged[0] == 0:
        raise UnusableChat("no_prompt" if judged else "no_answer")
    chat["turns"] = [turn | {"train": False} for turn in turns[: judged[0]]]
    chat["rejected"] = {"turns": turns}
    if "messages" in chat:
        chat["rejected"]["messages"] = chat.pop("messages")
    if "unstructured" in chat:
        chat["rejected"]["unstructured"] = chat.pop("unstructured")


def _as_cell(extra: dict[str, Any]) -> str:
    """Write the JSON of a `chat` cell, unless it is nested too deeply for later steps to read."""
    with suppress(TypeError):  # orjson refuses huge numbers, half a surrogate pair and deep nesting
        cell = orjson.dumps(extra, default=str).decode()
        if cell.count("{") + cell.count("[") <= _MAX_DEPTH:
            return cell
    # Many brackets need not mean deep nesting, so measure the depth, level by level.
    level: list[Any] = [extra]
    for _ in range(_MAX_DEPTH):
        inner = (item for value in level for item in (value.values() if isinstance(value, dict) else value))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return whole_characters(as_json(extra))
    raise UnusableChat("nested_too_deep")


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
