"""Turns to text. A template also says where each answer lies, so that no mask comes from a search."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.core.arrays import Ids, as_text_array, text_buffers, texts_from, to_arrow, to_numpy
from corpusmill.core.markers import REQUIRED_MARKERS
from corpusmill.core.turns import turn_offsets
from corpusmill.sft.forms import Form
from corpusmill.sft.markers import Markers
from corpusmill.tokens.chat_templates import TURN_FORMATS


@dataclass(frozen=True)
class Rendered:
    """Chats as text, with aliases for markers. An answer runs from the end of its header to a marker."""

    texts: pa.Array
    rows: Ids  # for each text, its index among the chats given
    marker_counts: Ids  # for each text
    answer_starts: Ids  # for each answer, how many markers of all texts come before it
    answer_ends: Ids  # for each answer, the index of its end marker among those
    answer_headers: Ids  # for each answer, an index into `headers`
    headers: list[str]  # what precedes an answer, from the last marker on
    forms: Ids  # for each text, the `Form` in which the template took its chat
    failures: dict[int, str] = field(default_factory=dict)  # why each other chat has no text
    notes: dict[int, set[str]] = field(default_factory=dict)  # by chat: what the template left out


class Template(Protocol):
    @property
    def holds_gil(self) -> bool: ...

    def render(self, chats: pa.Table) -> Rendered:
        """Render a table with `turns` and `chat`."""


@dataclass(frozen=True)
class FixedTemplate:
    """`chatml` or `tags`, for a whole batch at once."""

    name: str
    markers: Markers
    holds_gil = False

    def __post_init__(self) -> None:
        self.markers.require(REQUIRED_MARKERS[self.name], self.name)

    def render(self, chats: pa.Table) -> Rendered:
        lists = chats["turns"].combine_chunks()
        turns, first_turns = lists.flatten(), turn_offsets(lists).astype(np.int64)
        roles = pc.dictionary_encode(turns.field("role"))
        headers = as_text_array([self.header(role) for role in roles.dictionary.to_pylist()])
        ending, nothing = as_text_array([self.ending, ""])
        texts = pc.binary_join_element_wise(
            headers.take(roles.indices), turns.field("content"), ending, nothing
        )
        data, offsets = text_buffers(texts)
        answers = np.flatnonzero(to_numpy(turns.field("train").cast(pa.uint8())))
        # Each turn has two markers: one in its header, and its end.
        return Rendered(
            texts=texts_from(data, offsets[first_turns]),
            rows=np.arange(len(chats)),
            marker_counts=2 * np.diff(first_turns),
            answer_starts=2 * answers + 1,
            answer_ends=2 * answers + 1,
            answer_headers=to_numpy(roles.indices.take(to_arrow(answers))),
            headers=headers.to_pylist(),
            forms=np.full(len(chats), Form.ARGUMENTS_AS_STORED | Form.ARGS_IN_SYSTEM, np.uint16),
        )

    @property
    def ending(self) -> str:
        _, end, between = TURN_FORMATS[self.name]
        return self.markers.aliases[end] + between

    def header(self, role: str) -> str:
        marker, close, rest = TURN_FORMATS[self.name][0].replace("ROLE", role).partition("|>")
        self.markers.require([marker + close], self.name)
        return self.markers.aliases[marker + close] + rest
