"""Open Assistant's trees of ranked replies, whole in a row or one message a row. Each gives its best path."""

import json
import math
from collections.abc import Generator, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.core.arrays import as_text_array, to_arrow
from corpusmill.core.counts import Tally
from corpusmill.core.documents import CHAT, chat_values, join_documents, with_chat
from corpusmill.core.turns import TURNS, Turn, text_of_turns
from corpusmill.sources.chat_values import UnusableChat, from_string, lowered

NODE_FIELDS = ("message_id", "parent_id", "message_tree_id", "text", "role", "replies")
JUDGING_FIELDS = ("rank", "deleted", "review_result")

_ROLES = {"prompter": "user", "user": "user", "assistant": "assistant"}
_WAITING = '{"waiting":'  # starts the `chat` of a message that `join_trees` has yet to place
_CHATS_A_TABLE = 2000

Node = dict[str, Any]


def may_be_node(names: set[str]) -> bool:
    return {"message_id", "role", "text"} <= names and not names.isdisjoint(("message_tree_id", "replies"))


def root_of(row: dict[str, Any]) -> Node | None:
    """The first message of a row that holds a whole tree."""
    if "message_tree_id" in row and isinstance(root := from_string(row.get("prompt")), dict):
        return root
    return row if "replies" in row and "message_id" in row and "role" in row else None


def waiting_cell(row: dict[str, Any]) -> str:
    """The `chat` of a row that is one message. It lasts until `join_trees`."""
    _role(row)
    fields = {name: row.get(name) for name in ("message_id", "parent_id", "role", *JUDGING_FIELDS)}
    fields = {name: str(value) for name, value in fields.items() if value is not None}
    return _WAITING + json.dumps(fields) + "}"


def best_path(root: Node) -> list[Turn]:
    """From the root, the best usable reply each time, up to the last answer."""
    node: Node | None = lowered(root)
    if not _is_usable(node or {}):
        raise UnusableChat("deleted_or_failed")
    turns: list[Turn] = []
    while node is not None:
        role, text = _role(node), node["text"]
        turns.append({"role": role, "content": text, "train": role == "assistant"})
        node = min(filter(_is_usable, _replies(node)), key=_rank, default=None)
    while turns and turns[-1]["role"] == "user":
        turns.pop()
    if not turns:
        raise UnusableChat("no_answer")
    return turns


def size_of_tree(root: Node) -> int:
    nodes = [lowered(root)]
    for node in nodes:
        nodes += _replies(node)
    return len(nodes)


def join_trees(tables: Iterable[pa.Table], tally: Tally) -> Generator[pa.Table, None, None]:
    """Pass documents on, but keep single messages until the end, as a reply may stand anywhere.

    A chat takes the file, line and columns of its first message.
    """
    held: list[pa.Table] = []
    unsent = 0
    try:
        for table in tables:
            waits = pc.starts_with(table[CHAT], _WAITING) if CHAT in table.column_names else None
            if waits is not None and waits.combine_chunks().true_count:
                held.append(table.filter(waits))
                unsent += len(held[-1])
                table = table.filter(pc.invert(waits.fill_null(False)))
            if len(table):
                yield table
        if not held:
            return
        messages = join_documents(held).combine_chunks()
        chats = _chats_of(messages, tally)
        for start in range(0, len(chats), _CHATS_A_TABLE):
            rows, turns = zip(*chats[start : start + _CHATS_A_TABLE], strict=True)
            table = with_chat(messages.take(to_arrow(np.array(rows))), [])
            table = table.set_column(0, "text", as_text_array([text_of_turns(chat) for chat in turns]))
            unsent = len(chats) - start - len(rows)
            yield table.set_column(3, "turns", pa.array(turns, TURNS))
    except GeneratorExit:
        tally.drop("past_max_documents", unsent)
        raise


def _chats_of(messages: pa.Table, tally: Tally) -> list[tuple[int, list[Turn]]]:
    """Each tree's first row and its turns. Every other row is counted."""
    nodes: dict[str, Node] = {}
    for row, (cell, text) in enumerate(zip(chat_values(messages), messages["text"].to_pylist(), strict=True)):
        node = json.loads(cell or "")["waiting"] | {"text": text, "row": row, "replies": []}
        nodes.setdefault(node["message_id"], node)
    tally.drop("repeated_message", len(messages) - len(nodes))
    roots = []
    for node in nodes.values():
        if node.get("parent_id", "") in ("", "None", "nan"):
            roots.append(node)
        elif node["parent_id"] in nodes:
            nodes[node["parent_id"]]["replies"].append(node)
    chats, placed = [], 0
    for root in roots:
        placed += (size := size_of_tree(root))
        try:
            chats.append((root["row"], turns := best_path(root)))
        except UnusableChat as unusable:
            tally.drop(unusable.reason, size)
        else:
            tally.drop("joined_into_chat", len(turns) - 1)
            tally.drop("other_branch", size - len(turns))
    tally.drop("no_parent_message", len(nodes) - placed)
    return chats


def _role(node: Node) -> str:
    if (name := str(node.get("role")).strip().lower()) not in _ROLES:
        raise UnusableChat("unknown_role")
    return _ROLES[name]


def _replies(node: Node) -> list[Node]:
    replies = from_string(node.get("replies") or [])
    if not isinstance(replies, list) or not all(isinstance(reply, dict) for reply in replies):
        raise UnusableChat("malformed_turn")
    return [lowered(reply) for reply in replies]


def _is_usable(node: Node) -> bool:
    """In a CSV file, each value is text."""
    is_deleted = str(node.get("deleted")).lower() in ("true", "1")
    has_failed = str(node.get("review_result")).lower() in ("false", "0")
    return isinstance(node.get("text"), str) and bool(node["text"].strip()) and not (is_deleted or has_failed)


def _rank(node: Node) -> float:
    """0 is the best, and an unranked reply comes last."""
    try:
        return min(math.inf, float(node["rank"]))
    except (KeyError, TypeError, ValueError, OverflowError):
        return math.inf
