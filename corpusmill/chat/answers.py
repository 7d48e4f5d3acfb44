"""Find where each answer lies in a chat that a published template has rendered."""

import re
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

from corpusmill.chat import jinja
from corpusmill.chat.chat import Message, UnusableChat
from corpusmill.chat.forms import Conversation, Seen, Tagged, Tagger

# MERGED One template with its tokenizer's markers, and what two plain chats show of its habits.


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


# MERGED Where each answer lies in a rendered chat, with no `{% generation %}` blocks and no rendered
# prefixes.
#
# An answer lies between the tags of its neighbours. Its targets start where the text parts from the
# generation prompt, and end with the marker that closes its turn. Both come from rendering just the turns
# around it, and are remembered by the shape of those turns, so the time is linear in the chat's length.

_NO_END = "has_no_end", "no special token ends the assistant's turn"
_SHORT_CHAT = 200  # turns, up to which all are rendered again if the nearest are not enough


class Span(NamedTuple):
    earliest: int  # in the text: where the turn before it ends
    start: int
    end_marker: int  # among the text's markers


@dataclass
class Memory:
    """What one piece of chats has shown of a template."""

    habits: dict[Any, Habits] = field(default_factory=dict)
    prompts: dict[Any, tuple[str, int]] = field(default_factory=dict)  # a prompt, and how far it matched
    ends: dict[Any, tuple[str, int]] = field(default_factory=dict)  # a marker, and which one of that name
    writes_calls: bool | None = None


class Answers:
    """Finds the answers of one chat."""

    def __init__(
        self, dialect: Dialect, memory: Memory, chat: Conversation, tagged: Tagged, seen: Seen
    ) -> None:
        self.dialect, self.memory, self.chat, self.seen = dialect, memory, chat, seen
        self.messages, self.tags = tagged.messages, tagged.tags
        self.pieces = dialect.marker.split(seen.text)  # texts, and the markers between them
        bounds = list(accumulate(map(len, self.pieces)))
        self.marker_starts, self.marker_stops = bounds[:-1:2], bounds[1::2]
        self.order = list(seen.places)
        self.ranks: dict[int, list[int]] = {}  # by message, its tags' indices in `order`
        for rank, number in enumerate(self.order):
            self.ranks.setdefault(self.tags[number].message, []).append(rank)
        users = (index if message["role"] == "user" else -1 for index, message in enumerate(self.messages))
        self.last_users = list(accumulate(users, max))
        self.has_system = self.messages[0]["role"] == "system"
        self.shape = (
            dialect.template,
            bool(chat.tools),
            repr(chat.args),
            self._flags(0) if self.has_system else (),
        )

    def span(self, index: int) -> Span:
        """Of the assistant's message at `index`."""
        ranks = self.ranks.get(index)
        if not ranks:
            raise Unwritable("changes_answer", "it leaves nothing of the assistant's text")
        first, last = self.order[ranks[0]], self.order[ranks[-1]]
        before = self.order[ranks[0] - 1] if ranks[0] else None
        after = self.order[ranks[-1] + 1] if ranks[-1] + 1 < len(self.order) else None
        if ranks[-1] - ranks[0] >= len(ranks) or (before is not None and self.tags[before].message > index):
            raise Unwritable("changes_turns", "it writes another turn before the end of an answer")
        start = self._start(index, before)
        if start > self.seen.places[first]:
            raise Unwritable("changes_answer", "its generation prompt runs into the answer")
        earliest = 0 if before is None else self.seen.places[before]
        return Span(earliest, start, self._end(index, before, last, after))

    def _start(self, index: int, before: int | None) -> int:
        place = 0 if before is None else self.seen.places[before]
        roles = self.messages[index - 1]["role"], self.messages[index - 2]["role"] if index > 1 else None
        key = self.shape, roles, self._flags(self.last_users[index]), before is None or self.tags[before][1:]
        if before is not None and (known := self.memory.prompts.get(key)):
            prompt, least = known
            # A remembered prompt matches less far if it quotes its own chat, such as a call's id.
            if (shared := self.dialect.shared(prompt, self.seen.text, place)) >= least:
                return place + shared
        prompt, closing = self._prompt(index, before, self._earlier(index, before))
        if not self.seen.text.startswith(closing.rstrip(), place) and index <= _SHORT_CHAT:
            prompt, closing = self._prompt(index, before, self.messages[:index])
        shared = self.dialect.shared(prompt, self.seen.text, place)
        if shared < len(closing.rstrip()):
            raise Unwritable("changes_turns", "it ends a prompt in another way once that is answered")
        if shared:
            self.memory.prompts[key] = prompt, shared
        return place + shared

    def _prompt(self, index: int, before: int | None, earlier: list[Message]) -> tuple[str, str]:
        """What follows the last tag when the model is asked, and the part of that which ends a turn."""
        if earlier and self._habits(index).has_prompt:
            prompt = self._after(before, earlier, prompt=True)
        else:  # then an answer starts where the template puts its text
            number = len(self.tags)
            answer = like(self.messages[index], "assistant", self.dialect.tagger.tag(number))
            prompt = self._after(before, [*earlier, answer], until=number)
        unasked = self._after(before, earlier) if earlier else ""
        return prompt, prompt[: self.dialect.shared(prompt, unasked, 0)]

    def _end(self, index: int, before: int | None, last: int, after: int | None) -> int:
        following = self.messages[index + 1]["role"] if index + 1 < len(self.messages) else None
        key = self.shape, self.tags[last][1:], following, "tool_calls" in self.messages[index]
        if key not in self.memory.ends:
            self.memory.ends[key] = self._closer(index, before, last, after)
        name, left = self.memory.ends[key]
        stop = len(self.seen.text) if after is None else self.seen.places[after]
        first = bisect_left(self.marker_starts, self.seen.places[last])
        for number in range(first, bisect_left(self.marker_starts, stop)):
            left -= self.pieces[2 * number + 1] == name
            if not left:
                return number
        raise Unwritable(*_NO_END)

    def _closer(self, index: int, before: int | None, last: int, after: int | None) -> tuple[str, int]:
        """The markers that follow the answer when the chat ends there close it. Others open the next turn."""
        answered = [*self._earlier(index, before), self.messages[index]]
        closers = self.dialect.marker.findall(self._after(last, answered))
        if (appended := self._habits(index).appended) and closers[-len(appended) :] == appended:
            closers = closers[: -len(appended)]
        stop = index + 2
        while (
            stop < len(self.messages)
            and self.messages[stop - 1]["role"] == self.messages[stop]["role"] == "tool"
        ):
            stop += 1
        if later := self.messages[index + 1 : stop]:
            written = self.dialect.marker.findall(self._after(last, answered + later, until=after))
            count = len(list(takewhile(bool, map(str.__eq__, closers, written))))
            if count < len(closers):  # the last turn of a chat ends with a marker of its own
                count += 1
                if count > len(written) or (count == len(written) and later[0]["role"] != "tool"):
                    raise Unwritable(*_NO_END)
            closers = written[:count]
        if not closers:
            raise Unwritable(*_NO_END)
        return closers[-1], closers.count(closers[-1])

    def _earlier(self, index: int, before: int | None) -> list[Message]:
        """The turns before `index` that a template may use: the system's, the last user's, the latest."""
        nearest = 0 if before is None else self.tags[before].message
        while nearest and self.messages[nearest]["role"] == "tool":
            nearest -= 1
        kept = {0 if self.has_system else -1, self.last_users[nearest]}
        return [self.messages[i] for i in sorted(kept) if 0 <= i < nearest] + self.messages[nearest:index]

    def _after(
        self, tag: int | None, messages: list[Message], *, until: int | None = None, prompt: bool = False
    ) -> str:
        seen = self.dialect.tagger.seen(self.dialect.write(self.chat, messages, prompt=prompt))
        if tag is not None and tag not in seen.places:
            raise Unwritable("changes_turns", "what it writes of a turn depends on the turns after it")
        start = 0 if tag is None else seen.places[tag]
        return seen.text[start : None if until is None else seen.places.get(until)]

    def _habits(self, index: int) -> Habits:
        plain = self.messages[max(0, self.last_users[index])]
        key = self.shape, isinstance(plain.get("content"), list)
        if key not in self.memory.habits:
            self.memory.habits[key] = habits_of(self.dialect, self.chat._replace(messages=[plain]))
        return self.memory.habits[key]

    def _flags(self, index: int) -> tuple[str, ...]:
        text = str(self.chat.messages[index].get("content")) if index >= 0 else ""
        return tuple([flag for flag in self.dialect.tagger.flags if flag in text])
