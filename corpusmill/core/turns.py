"""The turns of a chat, as a snapshot stores them."""

from typing import TypedDict

import pyarrow as pa

ROLES = ("system", "user", "assistant", "tool")


class Turn(TypedDict):
    role: str  # one of ROLES
    content: str
    train: bool  # whether the content is a target


TURNS = pa.list_(pa.struct([("role", pa.string()), ("content", pa.large_string()), ("train", pa.bool_())]))


def text_of_turns(turns: list[Turn]) -> str:
    """The text of a document that is only a chat."""
    return "\n".join(turn["content"] for turn in turns)
