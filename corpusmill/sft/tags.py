"""Follow a chat's texts through any template: each gets a tag at its end, which the rendering then shows."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Literal, NamedTuple

from corpusmill.core.turns import Message
from corpusmill.sft.forms import is_parts

What = Literal["text", "reasoning", "call"]


class Tag(NamedTuple):
    message: int
    what: What
    tail: str  # the end of the text, which follows the tag


class Seen(NamedTuple):
    """A rendering without its tags, and where each of them first stood, in the order of the text."""

    text: str
    places: dict[int, int]
    repeated: list[int]


@dataclass(frozen=True)
class Tagger:
    secret: str  # of letters and digits, which every filter and JSON leave alone
    flags: tuple[str, ...]  # a tag goes before these, since the template may test what a text ends with

    def tag(self, number: int) -> str:
        return f"{self.secret}{number}x"

    def seen(self, rendering: str) -> Seen:
        first, *rest = rendering.split(self.secret)
        texts, numbers = [first], []
        for piece in rest:
            digits, _, text = piece.partition("x")
            numbers.append(int(digits) if digits.isdecimal() else -1)
            texts.append(text)
        places: dict[int, int] = {}
        repeated = []
        for number, place in zip(numbers, accumulate(map(len, texts)), strict=False):
            if number in places:
                repeated.append(number)
            else:
                places[number] = place
        return Seen("".join(texts), places, repeated)

    def end_of(self, text: str) -> int:
        """Where a text ends, without the white space and the flags after it."""
        end = len(text.rstrip())
        while text.endswith(self.flags, 0, end):
            end -= len(next(flag for flag in self.flags if text.endswith(flag, 0, end)))
            while end and text[end - 1].isspace():
                end -= 1
        return end

    def between_flags(self, text: str) -> list[str]:
        return [piece for piece in map(str.strip, self._flag.split(text)) if piece]

    @cached_property
    def _flag(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, self.flags)) or "(?!)")


@dataclass
class Tagged:
    """Messages with a tag on each text, reasoning and call. Blank texts and a tool's data get none."""

    tagger: Tagger
    messages: list[Message] = field(default_factory=list)
    tags: list[Tag] = field(default_factory=list)

    def add(self, message: Message) -> None:
        copy, content = dict(message), message.get("content")
        if "reasoning_content" in message:
            copy["thinking"] = copy["reasoning_content"] = self._on(message["reasoning_content"], "reasoning")
        if isinstance(content, str):
            copy["content"] = self._on(content, "text")
        elif content and is_parts(message):
            copy["content"] = [part | {"text": self._on(part["text"], "text")} for part in content]
        if "tool_calls" in message:
            copy["tool_calls"] = [
                call | {"function": call["function"] | {"name": self._on(call["function"]["name"], "call")}}
                for call in message["tool_calls"]
            ]
        self.messages.append(copy)

    def _on(self, text: str, what: What) -> str:
        if not (end := self.tagger.end_of(text)) and what != "call":
            return text
        self.tags.append(Tag(len(self.messages), what, text[end:]))
        return text[:end] + self.tagger.tag(len(self.tags) - 1) + text[end:]
