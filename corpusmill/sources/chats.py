"""A row in any chat layout, as plain turns and what they can't hold. `core/turns.py` describes both.

In the turns, tool definitions are text in the system turn, as `tokens/chat_templates.py` writes them at
inference: change both together.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import orjson

from corpusmill.core.turns import Message, Turn
from corpusmill.sources import chat_pairs, chat_tools, trees
from corpusmill.sources.chat_layouts import LAYOUT_FIELDS, common_layout, named_layout
from corpusmill.sources.chat_pairs import LEFT_OUT, conversation, is_messages
from corpusmill.sources.chat_values import (
    UnusableChat,
    as_json,
    as_list,
    first_filled,
    from_string,
    lowered,
    whole_characters,
)
from corpusmill.sources.messages import MEDIA_FIELDS, Said, plain_turns, text_of

MAX_DEPTH = 200  # of tools, arguments and results

_SYSTEM_FIELDS = ("system", "system_prompt")
_TOOL_FIELDS = ("tools", "functions")
VERDICT_FIELDS = ("label", "kto_tag")

CHAT_FIELDS = frozenset().union(
    *(chat_pairs.MESSAGE_FIELDS, chat_pairs.PROMPT_FIELDS, chat_pairs.QUESTION_FIELDS),
    *(chat_pairs.CONTEXT_FIELDS, chat_pairs.ANSWER_FIELDS, chat_pairs.REJECTED_FIELDS),
    *(_SYSTEM_FIELDS, _TOOL_FIELDS, VERDICT_FIELDS, MEDIA_FIELDS, ("history", "chat_template_kwargs")),
    *(*LAYOUT_FIELDS, {*trees.NODE_FIELDS, *trees.JUDGING_FIELDS} - {"text"}),
) - {"contents"}


class Chat(NamedTuple):
    turns: list[Turn]
    extra: str | None = None  # the `chat` column
    notes: Mapping[str, int] = {}  # what to count


def may_be_chat(fields: Iterable[str]) -> bool:
    """Whether a row or a table with these field names has a chat layout."""
    names = {field.lower() for field in fields}
    if "chosen" in names or not names.isdisjoint(chat_pairs.MESSAGE_FIELDS):
        return True
    has_pair = not names.isdisjoint(chat_pairs.PROMPT_FIELDS) and not names.isdisjoint(
        chat_pairs.ANSWER_FIELDS
    )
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
) -> Chat | None:
    """The chat in a row, or None if it has no chat layout.

    `fields` is the setting `chat_fields`. `null_filled` is for columnar files, which give each tool call
    the keys of all the others, as nulls. `keep_rejected` keeps labels, and the rows that they call bad.
    """
    if is_messages(row):
        row = {"messages": row}
    if not isinstance(row, dict):
        return None
    if not fields and len(row) == 1 and (turns := plain_turns(row.get("messages"))):
        return Chat(turns)
    try:
        if fields:
            row = named_layout({key: _without_nulls(row[key]) for key in row} if null_filled else row, fields)
            return None if row is None else _row_chat(row, keep_rejected)
        is_chat = may_be_chat(row)  # before the null fields go
        row = lowered(_without_nulls(row) if null_filled else row)
        if (root := trees.root_of(row)) is not None:
            turns = trees.best_path(root)
            return Chat(turns, None, {"other_branch": trees.size_of_tree(root) - len(turns)})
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


def _row_chat(row: dict[str, Any], keep_rejected: bool) -> Chat | None:
    notes: Counter[str] = Counter()
    if not (said := conversation(row, notes)):
        return None
    is_alone = len(CHAT_FIELDS.intersection(row)) == 1
    if is_alone and not any(one.structured for one in said) and "<tools>" not in said[0].turn["content"]:
        return Chat([one.turn for one in said], None, +notes if notes else {})
    verdict = verdict_of(row)
    if verdict is False and not keep_rejected:
        raise UnusableChat("rejected_answer")
    if first_filled(row, MEDIA_FIELDS) is not None:
        raise UnusableChat("non_text_content")
    record = _record(said, row, notes)
    if keep_rejected and verdict is not None:
        record = _labelled(record, row, verdict)
    elif side := next((name for name in chat_pairs.REJECTED_FIELDS if first_filled(row, [name])), None):
        record |= _pair_sides(row, side, record["turns"])
    turns = record.pop("turns")
    return Chat(turns, _as_cell(record) if record else None, +notes)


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
    listed = from_string(first_filled(row, chat_pairs.MESSAGE_FIELDS))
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
    is_completion = first_filled(row, chat_pairs.MESSAGE_FIELDS) is None and "history" not in row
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
