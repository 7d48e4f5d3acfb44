"""One template with its tokenizer's markers, and what two plain chats show of its habits."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from corpusmill.core.turns import Message
from corpusmill.sft import jinja
from corpusmill.sft.forms import Conversation
from corpusmill.sft.tags import Tagger
from corpusmill.sources.chat_values import UnusableChat


class Unwritable(UnusableChat):
    """A chat that the template can't write, or whose answers can't be found in what it writes."""

    def __init__(self, reason: str, explanation: str) -> None:
        super().__init__(f"template_{reason}")
        self.explanation = explanation


@dataclass(frozen=True)
class Dialect:
    template: str
    variables: Mapping[str, str]  # bos_token and the like
    markers: tuple[str, ...]
    secret: str

    def write(self, chat: Conversation, messages: list[Message], *, prompt: bool = False) -> str:
        """`messages`, with the chat's tools and arguments. `prompt` adds the generation prompt."""
        given: dict[str, Any] = {"documents": None, **self.variables, **chat.args}
        given |= {"messages": messages, "tools": chat.tools, "add_generation_prompt": prompt}
        try:
            return jinja.run(self.template, given)
        except Exception as error:  # a template can raise anything
            raise Unwritable("rejects_chat", f"it fails with: {str(error)[:200]}") from None

    @cached_property
    def marker(self) -> re.Pattern[str]:
        return re.compile(
            f"({'|'.join(map(re.escape, sorted(self.markers, key=len, reverse=True))) or '(?!)'})"
        )

    @cached_property
    def tagger(self) -> Tagger:
        return Tagger(self.secret, jinja.flags_of(self.template))

    def shared(self, prompt: str, text: str, start: int) -> int:
        """How much of `prompt` the text has at `start`, in whole markers, tags and words."""
        if text.startswith(prompt, start):
            return len(prompt)
        length = 0
        for unit in self._unit.finditer(prompt):
            if not text.startswith(unit[0], start + length):
                break
            length = unit.end()
        return length

    @cached_property
    def _unit(self) -> re.Pattern[str]:
        return re.compile(rf"{self.marker.pattern}|<[^<>\s]*>|\w+|.", re.DOTALL)


@dataclass(frozen=True)
class Habits:
    appended: list[str]  # the markers after the end of every chat, such as an EOS or a header
    has_prompt: bool  # whether `add_generation_prompt` adds anything


def habits_of(dialect: Dialect, chat: Conversation) -> Habits:
    """For plain turns with the tools, the arguments and the kind of content that this chat has."""
    tag = dialect.tagger.tag(0)
    asked, answered, again = (
        like(chat.messages[-1], role, text)
        for role, text in (("user", "a"), ("assistant", tag), ("user", "b"))
    )
    prompt = dialect.write(chat, [asked])
    cut, whole = (
        dialect.marker.split(dialect.write(chat, messages).partition(tag)[2])
        for messages in ([asked, answered], [asked, answered, again])
    )
    # A marker closes the answer if it does so in both, and no role or other text follows it.
    at = 3
    while at < min(len(cut), len(whole)) and cut[at] == whole[at] and not cut[at + 1].strip():
        at += 2
    appended = cut[at::2]
    is_always = dialect.marker.findall(prompt)[-len(appended) :] == appended
    return Habits(appended if is_always else [], dialect.write(chat, [asked], prompt=True) != prompt)


def like(example: Message, role: str, text: str) -> Message:
    """A message whose content is a list of parts if that of the example is."""
    is_list = isinstance(example.get("content"), list) and example["role"] != "tool"
    return {"role": role, "content": [{"type": "text", "text": text}] if is_list else text}
