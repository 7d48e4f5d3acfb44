"""Prepare tables of chats for a template: decide which answers count, and which chats are unusable."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.chat.chat import UnusableChat, as_json, has_role, seen_in_chat, turn_offsets
from corpusmill.chat.layouts import parse_chat
from corpusmill.core.arrays import to_arrow, to_numpy
from corpusmill.core.documents import CHAT, TURNS, Turn

# MERGED Documents that are already rendered chats, in ChatML or `tags`, back to turns.

_BOS = r"(?:<s>|<bos>|<\|(?:bos|endoftext|begin_of_text|startoftext)\|>)?"
_EOS = r"(?:</s>|<eos>|<\|(?:eos|endoftext|end_of_text)\|>)?"
_OPENING = re.compile(rf"\s*{_BOS}\s*")
_CLOSING = re.compile(rf"\s*{_EOS}\s*")
_ANY_HEADER = r"<\|(?!(?:im_)?end\|)[\w -]+\|>"
# A header, whose group is the role, and the marker that ends a turn.
_FORMATS = (
    (re.compile(r"<\|im_start\|> ?(\w+) ?\r?\n"), "<|im_end|>"),
    (re.compile(r"<\|(system|developer|user|assistant|tool)\|>", re.IGNORECASE), "<|end|>"),
)


def parse_rendered(text: str) -> list[Turn]:
    """`<|user|>Hi<|end|><|assistant|>Hello<|end|>` -> two turns. Raises `UnusableChat`."""
    for header, end in _FORMATS:
        opening, *parts = header.split(text)
        if not parts or not _OPENING.fullmatch(opening):
            continue
        messages = []
        for role, body in zip(parts[::2], parts[1::2], strict=True):
            # The last end marker, so that an answer may mention one.
            content, found, closing = body.rpartition(end)
            if not found or not _CLOSING.fullmatch(closing):
                raise UnusableChat("unclosed_turn")
            # A turn under a header that isn't known must not become part of the answer before it.
            if re.search(rf"{re.escape(end)}\s*{_ANY_HEADER}", content):
                raise UnusableChat("unknown_role")
            messages.append({"role": role, "content": content})
        return parse_chat(messages) or []
    raise UnusableChat("not_a_chat")


# MERGED Tables of chats (`turns` and `chat`) made ready: which answers count, and which turns stay.

# One chat in Python: the keys of its `chat` cell, and `turns`.
Record: TypeAlias = dict[str, Any]


def records_of(chats: pa.Table) -> list[Record]:
    rows = zip(chats["turns"].to_pylist(), chats[CHAT].to_pylist(), strict=True)
    return [(json.loads(cell) if cell else {}) | {"turns": turns} for turns, cell in rows]


def table_of(records: Sequence[Record]) -> pa.Table:
    extras = [{key: value for key, value in record.items() if key != "turns"} for record in records]
    cells = pa.array([as_json(extra) if extra else None for extra in extras], pa.large_string())
    return pa.table({"turns": pa.array([record["turns"] for record in records], TURNS), CHAT: cells})


def chats_in(documents: pa.Table) -> tuple[pa.Table, dict[int, str]]:
    """A row for each document, and why some have no turns. A rendered chat's text is parsed."""
    turns, reasons = documents["turns"], {}
    if turns.null_count:
        parsed = turns.to_pylist()
        for row, text in enumerate(documents["text"].to_pylist()):
            try:
                parsed[row] = parsed[row] or parse_rendered(text)
            except UnusableChat as unusable:
                reasons[row] = unusable.reason
        turns = pa.array(parsed, TURNS)
    return pa.Table.from_arrays([turns, cells_of(documents)], ["turns", CHAT]), reasons


def cells_of(documents: pa.Table) -> "pa.Array | pa.ChunkedArray":
    """The `chat` column, which a table may lack."""
    cells = documents[CHAT] if CHAT in documents.column_names else pa.nulls(len(documents))
    return cells.cast(pa.large_string())


def marked_bad(chats: pa.Table) -> list[int]:
    """The rows that a source keeps for a KTO set alone."""
    found = pc.indices_nonzero(pc.match_substring_regex(chats[CHAT].combine_chunks(), '"label": ?false'))
    return [row for row in found.to_pylist() if json.loads(chats[CHAT][row].as_py()).get("label") is False]


def with_true_targets(chats: pa.Table) -> tuple[pa.Table, dict[int, str], Counter[str]]:
    """No empty turn is an answer, nor a prompt for one. Also the chats with nothing left, and counts."""
    lists = chats["turns"].combine_chunks()
    turns, offsets = lists.flatten(), turn_offsets(lists)
    contents = turns.field("content")
    is_empty = _flags(pc.utf8_is_space(contents)) | (to_numpy(pc.binary_length(contents)) == 0)
    is_user, is_answer = has_role(turns, "user"), has_role(turns, "assistant")
    answers = _flags(turns.field("train")) & ~is_empty

    # An empty question spoils the answers up to the next prompt, unless a real one came just before it.
    places, owners = np.arange(len(turns)), np.repeat(np.arange(len(lists)), np.diff(offsets))
    prompts = (is_user & ~is_empty) | has_role(turns, "tool")
    last_prompt, last_answer = (
        np.maximum.accumulate(np.where(found, places, -1)) for found in (prompts, is_answer)
    )
    spoils = is_user & is_empty & (last_prompt <= np.maximum(last_answer, offsets[owners] - 1))
    last_spoiled = np.maximum.accumulate(np.where(spoils, places, -1))
    targets = answers & ~(last_spoiled > np.maximum(last_prompt, offsets[owners] - 1))

    def lacking(found: Any) -> list[int]:
        return list(np.flatnonzero(np.bincount(owners[found], minlength=len(lists)) == 0).tolist())

    reasons = dict.fromkeys(lacking(targets & seen_in_chat(is_user & ~is_empty, offsets)), "no_prompt")
    reasons |= dict.fromkeys(lacking(answers), "no_answer")
    stays = ~np.isin(owners, list(reasons))
    counts = Counter(
        empty_turns=int((stays & is_empty & (is_user | is_answer)).sum()),
        answers_without_prompt=int((stays & answers & ~targets).sum()),
    )
    return with_targets(chats, targets), reasons, counts


def with_targets(chats: pa.Table, targets: Any) -> pa.Table:
    """`targets` has a boolean for each turn of all the chats."""
    lists = chats["turns"].combine_chunks()
    turns = lists.flatten()
    train = to_arrow(targets.astype(np.uint8)).cast(pa.bool_())
    changed = pa.StructArray.from_arrays(
        [turns.field(0), turns.field(1), train], fields=list(TURNS.value_type)
    )
    offsets = to_arrow(turn_offsets(lists).astype(np.int32))
    return chats.set_column(0, "turns", pa.ListArray.from_arrays(offsets, changed, TURNS))


def with_system(record: Record, prompt: str) -> Record:
    """The chat with this system prompt, unless it has one. Tools alone are none."""
    first = (record.get("messages") or record["turns"])[0]
    has_own = first["role"] == "system" and str(first["content"]).strip()
    if has_own or record.get("template_args", {}).get("custom_instructions"):
        return record
    turns: list[Turn] = record["turns"]
    tools = turns[0]["content"].strip() if turns[0]["role"] == "system" else ""
    system = {"role": "system", "content": f"{prompt}\n\n{tools}" if tools else prompt, "train": False}
    changed: Record = {"turns": [system, *turns[turns[0]["role"] == "system" :]]}
    if "messages" in record:
        changed["messages"] = [
            {"role": "system", "content": prompt},
            *record["messages"][first["role"] == "system" :],
        ]
    return record | changed


def through_answer(record: Record, count: int) -> Record:
    """The chat up to and with its `count`th assistant turn."""
    cut = {
        key: record[key][: answer_places(record[key])[count - 1] + 1]
        for key in ("turns", "messages")
        if key in record
    }
    return record | cut


def answer_places(messages: Sequence[Any]) -> list[int]:
    return [index for index, message in enumerate(messages) if message["role"] == "assistant"]


def _flags(booleans: pa.Array) -> Any:
    return to_numpy(booleans.cast(pa.uint8())).astype(bool)
