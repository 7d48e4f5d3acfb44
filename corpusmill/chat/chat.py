"""Define a chat as a snapshot stores it, and the few operations on chats that other packages need.

A chat lies in two columns. `turns` has its plain turns, in which tool calls and reasoning are text, so that
Arrow can work on whole tables of chats. `chat` has a JSON object, described by `Chat`, with whatever
turns can't hold. It is null for most chats. The cost is that a chat with tools is stored twice.
"""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NotRequired, TypeAlias, TypedDict, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.core.arrays import (
    Flags,
    Ids,
    as_text_array,
    offsets_of,
    to_arrow,
    to_booleans,
    to_flags,
    to_numpy,
)
from corpusmill.core.documents import CHAT, TURNS, Turn

ROLES = ("system", "user", "assistant", "tool")
# These arguments of some published templates hold what other templates need in the system prompt.
_TOOL_ARGS = ("xml_tools", "python_tools")
SYSTEM_ARGS = ("custom_instructions", *_TOOL_ARGS)
# How the texts that `sft` parses as chats begin. Python and Arrow both read this pattern.
RENDERED_START = r"(?i)^[^!-~]*(<[\w|]+>[^!-~]*)?<\|(im_start|system|developer|user|assistant|tool)\|>"

Message: TypeAlias = dict[str, Any]  # in OpenAI's form
_Entry = TypeVar("_Entry", Turn, Message)

# The closing quotes are optional. Otherwise an unclosed string would be scanned again from each escape.
_STRING = r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?"""
_NUMPY_NOTATION = re.compile(
    rf"""(?P<value>{_STRING}|[}}\])])(?P<gap>\s++(?=['"{{\[]|array\())?"""
    r"""|\b(?:array|np\.\w{1,20})(?=\()|,\s*+(?:dtype=[\w<>'"]++|shape=\([\d, ]*+\))""",
    re.DOTALL,
)


class Chat(TypedDict):
    """One chat in Python: its `turns`, and the keys of the JSON object in its `chat` column."""

    turns: list[Turn]
    # The chat in OpenAI's form, where calls, reasoning or tools make it differ from `turns`. Both have
    # the same assistant turns, and `turns` says which of them are targets.
    messages: NotRequired[list[Message]]
    tools: NotRequired[list[Any]]  # the tools' definitions
    template_args: NotRequired[dict[str, Any]]  # the row's `chat_template_kwargs`
    tagged: NotRequired[bool]  # whether `messages` was parsed from Hermes tags, which `turns` keeps
    unstructured: NotRequired[str]  # why `messages` could not be made, so that only `turns` can be used
    rejected: NotRequired["Chat"]  # the whole chat with its rejected answer, which is in no other column
    chosen: NotRequired["Chat"]  # the same for the chosen answer, where `turns` ends with a third one
    label: NotRequired[bool]  # whether the answer is marked as good. A bad one is under `rejected`
    completion: NotRequired[int]  # how many assistant turns the label judges, if more than the last


class UnusableChat(Exception):
    """A chat that can't be used as it is meant. `reason` is the name under which it is counted."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


def chats_of(table: pa.Table) -> list[Chat]:
    """Convert a table with the columns `turns` and `chat` to Python."""
    rows = zip(table["turns"].to_pylist(), table[CHAT].to_pylist(), strict=True)
    return [json.loads(cell) | {"turns": turns} if cell else {"turns": turns} for turns, cell in rows]


def table_of(chats: Sequence[Chat]) -> pa.Table:
    """Convert chats to a table with the columns `turns` and `chat`. `pa.array` would import pandas."""
    flat = [turn for chat in chats for turn in chat["turns"]]
    parts = [
        as_text_array([turn["role"] for turn in flat]).cast(pa.string()),
        as_text_array([turn["content"] for turn in flat]),
        to_booleans([turn["train"] for turn in flat]),
    ]
    offsets = to_arrow(offsets_of([len(chat["turns"]) for chat in chats]).astype(np.int32))
    turns = pa.StructArray.from_arrays(parts, fields=list(TURNS.value_type))
    extras = [{key: value for key, value in chat.items() if key != "turns"} for chat in chats]
    cells = as_text_array([as_json(extra) if extra else "" for extra in extras])
    cells = pc.if_else(to_booleans(list(map(bool, extras))), cells, pa.nulls(len(cells), cells.type))
    return pa.table({"turns": pa.ListArray.from_arrays(offsets, turns, TURNS), CHAT: cells})


def text_of_turns(turns: list[Turn]) -> str:
    """Return the text of a document that is only a chat."""
    return "\n".join(turn["content"] for turn in turns)


def answer_indices(messages: Sequence[Turn | Message]) -> list[int]:
    """Return the indices of the assistant's turns or messages."""
    return [index for index, message in enumerate(messages) if message["role"] == "assistant"]


def split_system(messages: list[_Entry]) -> tuple[_Entry | None, list[_Entry]]:
    """Return the system's turn or message, if the chat opens with one, and the rest."""
    return (messages[0], messages[1:]) if messages[0]["role"] == "system" else (None, messages)


def map_chat_texts(cell: str, change: Callable[[str], str]) -> str:
    """Apply `change` to each text in a `chat` cell, and to the digits of each whole number."""

    def changed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: changed(item) for key, item in value.items()}
        if isinstance(value, list):
            return [changed(item) for item in value]
        if type(value) is int:
            return value if (text := change(str(value))) == str(value) else text
        return change(value) if isinstance(value, str) and value not in ROLES else value

    before = json.loads(cell)
    after = changed(before)
    return cell if after == before else json.dumps(after, ensure_ascii=False, separators=(",", ":"))


# These spell calls, reasoning and tools as `turns` has them. The Jinja in rendering.py writes the same.


def with_call(text: str, function: Message) -> str:
    """Append a tool call to a turn's text, on a line of its own."""
    gap = "\n" if text and not text.endswith("\n") else ""
    # Arguments that came as a string stay as they are, because a Jinja template can't parse them.
    name, arguments = as_json(function["name"]), function["arguments"]
    arguments = arguments if isinstance(arguments, str) else as_json(arguments)
    return f'{text}{gap}<tool_call>\n{{"name": {name}, "arguments": {arguments}}}\n</tool_call>'


def with_reasoning(text: str, reasoning: str) -> str:
    return f"{text}<think>\n{reasoning}\n</think>\n\n"


def with_tools(prompt: str, tools: list[Any]) -> str:
    """Append the tools' definitions to a system prompt."""
    if not tools:
        return prompt
    lines = "\n".join(tool if isinstance(tool, str) else as_json(tool) for tool in tools)
    gap = "\n\n" if prompt else ""
    return f"{prompt}{gap}<tools>\n{lines}\n</tools>"


def with_system_args(prompt: str, template_args: dict[str, Any]) -> str:
    """Append those of `SYSTEM_ARGS` that are given to a system prompt."""
    instructions = str(template_args.get("custom_instructions") or "")
    tools = [tool for name in _TOOL_ARGS for tool in as_list(template_args.get(name) or [])]
    return with_tools("\n\n".join(filter(None, (prompt, instructions))), tools)


# These work on a whole `turns` column at once. `column.flatten()` gives all of its turns, end to end.


def turn_offsets(chats: pa.Array) -> Ids:
    """Return where each chat starts in `chats.flatten()`, and where the last one ends."""
    return offsets_of(np.bincount(to_numpy(pc.list_parent_indices(chats)), minlength=len(chats)))


def has_role(turns: pa.Array, role: str) -> Flags:
    """Tell for each of the flattened turns whether it has this role."""
    return to_flags(pc.equal(turns.field("role"), as_text_array([role])[0]))


def seen_in_chat(found: Flags, offsets: Ids) -> Flags:
    """Tell for each flattened turn whether `found` holds for it, or for an earlier turn of its chat."""
    counts = offsets_of(found)
    return counts[1:] > np.repeat(counts[offsets[:-1]], np.diff(offsets))


def chats_matching(chats: pa.Array, pattern: str) -> Ids:
    """Return the indices of the chats in which the text of a turn has this pattern."""
    found = pc.match_substring_regex(chats.flatten().field("content"), pattern)
    return np.unique(to_numpy(pc.list_parent_indices(chats).filter(found)))


def prompts_of(chats: "pa.Array | pa.ChunkedArray") -> pa.Array:
    """Return the text of each chat up to the first answer to its user, and null for other documents."""
    chats = chats.combine_chunks() if isinstance(chats, pa.ChunkedArray) else chats
    turns, offsets = chats.flatten(), turn_offsets(chats)
    answers = has_role(turns, "assistant") & seen_in_chat(has_role(turns, "user"), offsets)
    in_prompt = ~seen_in_chat(answers, offsets)
    contents = turns.field("content").take(to_arrow(np.flatnonzero(in_prompt)))
    prompts = pa.LargeListArray.from_arrays(to_arrow(offsets_of(in_prompt)[offsets]), contents)
    joined = pc.binary_join(prompts, as_text_array(["\n"])[0])
    return pc.if_else(chats.is_valid(), joined, pa.nulls(len(chats), pa.large_string()))


def is_only_chat(documents: pa.Table) -> Flags:
    """Tell for each document whether its text is just its turns, and not a text of the row's own."""
    chats = documents["turns"].combine_chunks()
    joined = _joined(chats, chats.flatten().field("content"))
    return to_flags(chats.is_valid()) & to_flags(pc.equal(joined, as_text_array(documents["text"])))


def with_role_names(documents: pa.Table) -> pa.Table:
    """Start each turn of a chat's text with its role, as in `User: Hi`, which needs no markers."""
    if documents["turns"].null_count == len(documents):
        return documents
    chats = documents["turns"].combine_chunks()
    turns = chats.flatten()
    names = as_text_array(pc.utf8_capitalize(turns.field("role")).cast(pa.large_string()))
    named = _joined(
        chats, pc.binary_join_element_wise(names, turns.field("content"), as_text_array([": "])[0])
    )
    texts = pc.if_else(to_booleans(is_only_chat(documents)), named, as_text_array(documents["text"]))
    return documents.set_column(documents.column_names.index("text"), "text", texts)


def _joined(chats: pa.Array, texts: pa.Array) -> pa.Array:
    """Join each chat's texts by newlines, given one for each of the flattened turns."""
    lists = pa.LargeListArray.from_arrays(to_arrow(turn_offsets(chats)), texts)
    return pc.binary_join(lists, as_text_array(["\n"])[0])


# These read the loosely typed values of a row, in which a chat may arrive from JSON, CSV or pandas.


def as_json(value: Any) -> str:
    """Write JSON as the `tojson` filter of `transformers` does."""
    return json.dumps(value, ensure_ascii=False, default=str)


def whole_characters(text: str) -> str:
    """Replace the halves of surrogate pairs, which escapes can spell and UTF-8 can't hold."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def from_string(value: Any) -> Any:
    """Parse a list or an object that was saved as JSON, or as Python or NumPy prints it. Leave all else."""
    if isinstance(value, str) and value.startswith(('"[', '"{')):  # it may have been saved as JSON twice
        with suppress(ValueError):
            return inner if isinstance(inner := from_string(json.loads(value)), list | dict) else value
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    if "\\u" not in value and value.isascii():  # then it can hold no half of a surrogate pair
        with suppress(ValueError):
            return json.loads(value)
    for parse in (json.loads, _parse_printed):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, OverflowError):
            return json.loads(whole_characters(as_json(parse(value))))
    return value


def _parse_printed(text: str) -> Any:
    """Parse a `repr`. NumPy's has no commas, and wraps inner lists: `[{'a': array([1])}  {'a': None}]`"""
    literal = _NUMPY_NOTATION.sub(lambda found: (found["value"] or "") + ("," if found["gap"] else ""), text)
    with warnings.catch_warnings(action="ignore"):  # Python warns of odd escapes in the user's text
        return ast.literal_eval(literal.strip())


def first_filled(fields: dict[str, Any], names: Iterable[str]) -> Any:
    """Return the first of these fields that is neither missing nor empty, or else None."""
    for name in names:
        value = fields.get(name)
        if value is not None and value != [] and not (isinstance(value, str) and not value.strip()):
            return value
    return None


def lowered(fields: dict[Any, Any]) -> dict[str, Any]:
    """Lower the case of the fields' names, and drop null fields. NaN is how pandas says null."""
    return {str(key).lower(): value for key, value in fields.items() if value is not None and value == value}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
