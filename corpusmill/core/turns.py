"""A chat as a snapshot stores it: plain `turns`, and in the `chat` column whatever those can't hold.

A `chat` cell is a JSON object. Each of its keys may be absent:

    messages        the chat in OpenAI's form, where calls, reasoning or tools make it differ from `turns`.
                    Both have the same assistant turns, and `turns` says which of them are targets
    tools           the tools' definitions
    template_args   the row's `chat_template_kwargs`
    tagged          true if `messages` was taken out of tags that the row itself has, and `turns` keeps
    unstructured    why `messages` could not be made. Only `turns` can then be used
    rejected        the whole chat with its rejected answer: {turns, messages}. It is in no other column
    chosen          the same for the chosen answer, where `turns` ends with a third one
    label           whether the answer is marked as good. A bad one is under `rejected`
    completion      how many assistant turns the label judges, if more than the last
"""

import json
from collections.abc import Callable
from typing import Any, TypeAlias, TypedDict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.core.arrays import Ids, as_text_array, offsets_of, to_arrow, to_numpy

ROLES = ("system", "user", "assistant", "tool")

Message: TypeAlias = dict[str, Any]  # in OpenAI's form


class Turn(TypedDict):
    role: str  # one of ROLES
    content: str
    train: bool  # whether the content is a target


TURNS = pa.list_(pa.struct([("role", pa.string()), ("content", pa.large_string()), ("train", pa.bool_())]))


def text_of_turns(turns: list[Turn]) -> str:
    """The text of a document that is only a chat."""
    return "\n".join(turn["content"] for turn in turns)


def turn_offsets(chats: pa.Array) -> Ids:
    """Where each chat starts in `chats.flatten()`, and where the last one ends."""
    return offsets_of(np.bincount(to_numpy(pc.list_parent_indices(chats)), minlength=len(chats)))


def has_role(turns: pa.Array, role: str) -> Any:
    """For flattened turns, as NumPy booleans."""
    return to_numpy(pc.equal(turns.field("role"), as_text_array([role])[0]).cast(pa.uint8())).astype(bool)


def seen_in_chat(found: Any, offsets: Ids) -> Any:
    """For flattened turns: whether `found` holds for this turn or an earlier one of its chat."""
    counts = offsets_of(found)
    return counts[1:] > np.repeat(counts[offsets[:-1]], np.diff(offsets))


def prompts_of(chats: "pa.Array | pa.ChunkedArray") -> pa.Array:
    """The text of each chat up to the first answer to its user, and null for other documents."""
    chats = chats.combine_chunks() if isinstance(chats, pa.ChunkedArray) else chats
    turns, offsets = chats.flatten(), turn_offsets(chats)
    answers = has_role(turns, "assistant") & seen_in_chat(has_role(turns, "user"), offsets)
    in_prompt = ~seen_in_chat(answers, offsets)
    contents = turns.field("content").take(to_arrow(np.flatnonzero(in_prompt)))
    prompts = pa.LargeListArray.from_arrays(to_arrow(offsets_of(in_prompt)[offsets]), contents)
    joined = pc.binary_join(prompts, as_text_array(["\n"])[0])
    return pc.if_else(chats.is_valid(), joined, pa.nulls(len(chats), pa.large_string()))


def rejected_texts(cells: "pa.Array | pa.ChunkedArray") -> pa.Array:
    """From a `chat` column: the text of each chat with its rejected answer, and null where there is none."""
    sides = [json.loads(cell).get("rejected") if cell else None for cell in cells.to_pylist()]
    return pa.array([side and text_of_turns(side["turns"]) for side in sides], pa.large_string())


def map_chat_texts(cell: str, change: Callable[[str], str]) -> str:
    """A `chat` cell with each of its texts changed. A number is changed as its digits would be."""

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
