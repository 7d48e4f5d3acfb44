"""Find where each answer lies in a chat that a published template has rendered.

Few templates mark their answers with `{% generation %}`. Rendering each prefix of a chat would find them, but
takes quadratic time, and fails where a template rewrites earlier turns. Instead, each text gets a random tag
at its end, and the rendering shows where the tags went:

    <|im_start|>user\\nHi[0]<|im_end|>\\n<|im_start|>assistant\\nHello[1]<|im_end|>\\n

An answer starts after the tag before it, where the text parts from the generation prompt. It ends after its
own tag, with the marker that closes its turn. The prompt and that marker come from rendering just the
turns nearby, and are cached by the shape of those turns. The cost is that each chat is rendered twice.
"""

import secrets
from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from typing import Any, Literal, NamedTuple

from corpusmill.chat.chat import Message
from corpusmill.chat.forms import Conversation, has_text_parts
from corpusmill.chat.jinja import JinjaTemplate, TemplateFailure

DAMAGED_TAG = -1  # stands for the number of a tag that the template has altered

_TAG_START = secrets.token_hex(8)  # letters and digits, which every filter and JSON leave alone
_NO_END = "has_no_end", "no special token ends the assistant's turn"
_SHORT_CHAT = 200  # turns, up to which all are rendered again if the nearest are not enough

_TagKind = Literal["text", "reasoning", "call"]


class Tag(NamedTuple):
    """The place of one tag in a chat."""

    message: int
    kind: _TagKind
    tail: str  # the end of the text, which follows the tag


class Untagged(NamedTuple):
    """A rendering with its tags taken out."""

    text: str
    places: dict[int, int]  # by a tag's number, where it first stood, in the order of the text
    repeated: list[int]  # the tags that stood there more than once


class TaggedChat(NamedTuple):
    """A chat's messages with their tags, and what the template made of them."""

    messages: list[Message]
    tags: list[Tag]  # by number
    rendering: Untagged


class AnswerSpan(NamedTuple):
    """The place of one answer in a rendering."""

    earliest: int  # in the text: where the turn before it ends
    start: int
    end_marker: int  # among the text's markers


class _Traits(NamedTuple):
    """What a template does with any chat."""

    trailing_markers: list[str]  # written after the last turn of every chat, such as an EOS or a header
    has_generation_prompt: bool


@dataclass
class TemplateCache:
    """What trial renderings have shown of a template, by the shape of the turns that were rendered.

    Each table of chats gets a new cache, so that no result depends on what a worker rendered before.
    """

    traits: dict[Any, _Traits] = field(default_factory=dict)
    prompts: dict[Any, tuple[str, int]] = field(default_factory=dict)  # a prompt, and how far it matched
    ends: dict[Any, tuple[str, int]] = field(default_factory=dict)  # a marker, and which one of that name


def tag_text(number: int) -> str:
    return f"{_TAG_START}{number}x"


def render_tagged(template: JinjaTemplate, chat: Conversation) -> TaggedChat:
    """Render a chat with a tag on each text, reasoning and call. Blank texts and a tool's data get none."""
    copies: list[Message] = []
    tags: list[Tag] = []

    def tagged(text: str, kind: _TagKind) -> str:
        if not (end := _end_of(text, template.keywords)) and kind != "call":
            return text
        tags.append(Tag(len(copies), kind, text[end:]))
        return text[:end] + tag_text(len(tags) - 1) + text[end:]

    for message in chat.messages:
        copy, content = dict(message), message.get("content")
        if "reasoning_content" in message:
            copy["thinking"] = copy["reasoning_content"] = tagged(message["reasoning_content"], "reasoning")
        if isinstance(content, str):
            copy["content"] = tagged(content, "text")
        elif content and has_text_parts(message):
            copy["content"] = [part | {"text": tagged(part["text"], "text")} for part in content]
        if "tool_calls" in message:
            copy["tool_calls"] = [
                call | {"function": call["function"] | {"name": tagged(call["function"]["name"], "call")}}
                for call in message["tool_calls"]
            ]
        copies.append(copy)
    return TaggedChat(copies, tags, _remove_tags(template.render(chat, copies)))


def _end_of(text: str, keywords: tuple[str, ...]) -> int:
    """Find where a tag goes: before final white space and keywords, since a template may act on those."""
    end = len(text.rstrip())
    while text.endswith(keywords, 0, end):
        end -= len(next(keyword for keyword in keywords if text.endswith(keyword, 0, end)))
        while end and text[end - 1].isspace():
            end -= 1
    return end


def _remove_tags(rendering: str) -> Untagged:
    """Take the tags out of a rendering, and record where they stood."""
    first, *rest = rendering.split(_TAG_START)
    texts, place = [first], len(first)
    places: dict[int, int] = {}
    repeated = []
    for piece in rest:
        digits, _, text = piece.partition("x")
        number = int(digits) if digits.isdecimal() else DAMAGED_TAG
        if number in places:
            repeated.append(number)
        else:
            places[number] = place
        texts.append(text)
        place += len(text)
    return Untagged("".join(texts), places, repeated)


class AnswerFinder:
    """The rendering of one tagged chat, in which `span` finds each answer.

    In its methods, `index` is the answer's index among the messages. `before`, `last` and `after` are tags:
    the one before the answer, the answer's own last, and the one after it.
    """

    def __init__(
        self, template: JinjaTemplate, cache: TemplateCache, chat: Conversation, tagged: TaggedChat
    ) -> None:
        self.template, self.cache, self.chat = template, cache, chat
        self.messages, self.tags, (self.text, self.places, _) = tagged
        self.pieces = template.marker_pattern.split(self.text)  # texts, and the markers between them
        bounds = list(accumulate(map(len, self.pieces)))
        self.marker_starts, self.marker_stops = bounds[:-1:2], bounds[1::2]
        self.order = list(self.places)  # the tags as the template wrote them
        self.ranks: dict[int, list[int]] = {}  # by message, its tags' indices in `order`
        for rank, number in enumerate(self.order):
            self.ranks.setdefault(self.tags[number].message, []).append(rank)
        users = (index if message["role"] == "user" else -1 for index, message in enumerate(self.messages))
        self.last_users = list(accumulate(users, max))  # by message, the latest of the user's, or -1
        self.has_system = self.messages[0]["role"] == "system"
        # This part of each cache key holds all that may affect every turn of the chat.
        system_keywords = self._keywords_in(0) if self.has_system else ()
        self.shape = template.source, bool(chat.tools), repr(chat.args), system_keywords

    def span(self, index: int) -> AnswerSpan:
        """Find the assistant's message at `index`."""
        ranks = self.ranks.get(index)
        if not ranks:
            raise TemplateFailure("changes_answer", "it leaves nothing of the assistant's text")
        first, last = self.order[ranks[0]], self.order[ranks[-1]]
        before = self.order[ranks[0] - 1] if ranks[0] else None
        after = self.order[ranks[-1] + 1] if ranks[-1] + 1 < len(self.order) else None
        if ranks[-1] - ranks[0] >= len(ranks) or (before is not None and self.tags[before].message > index):
            raise TemplateFailure("changes_turns", "it writes another turn before the end of an answer")
        earliest = 0 if before is None else self.places[before]
        start = earliest + self._prompt_length(index, before, earliest)
        if start > self.places[first]:
            raise TemplateFailure("changes_answer", "its generation prompt runs into the answer")
        return AnswerSpan(earliest, start, self._end_marker(index, before, last, after))

    def _prompt_length(self, index: int, before: int | None, place: int) -> int:
        """Measure how much of the text from `place` on is the prompt for this answer."""
        roles = self.messages[index - 1]["role"], self.messages[index - 2]["role"] if index > 1 else None
        ending = None if before is None else (self.tags[before].kind, self.tags[before].tail)
        key = self.shape, roles, self._keywords_in(self.last_users[index]), ending
        if before is not None and (cached := self.cache.prompts.get(key)):
            prompt, least = cached
            # A cached prompt matches less far if it quotes its own chat, such as a call's id.
            if (length := self.template.matched_length(prompt, self.text, place)) >= least:
                return length
        prompt, closing = self._render_prompt(index, before, self._context(index, before))
        if not self.text.startswith(closing.rstrip(), place) and index <= _SHORT_CHAT:
            prompt, closing = self._render_prompt(index, before, self.messages[:index])
        length = self.template.matched_length(prompt, self.text, place)
        if length < len(closing.rstrip()):
            raise TemplateFailure("changes_turns", "it ends a prompt in another way once that is answered")
        if length:
            self.cache.prompts[key] = prompt, length
        return length

    def _render_prompt(self, index: int, before: int | None, earlier: list[Message]) -> tuple[str, str]:
        """Return what follows `before` when the model is asked, and the part of it that closes that turn."""
        if earlier and self._traits(index).has_generation_prompt:
            prompt = self._render_after(before, earlier, prompt=True)
        else:  # then an answer starts where the template puts its text
            number = len(self.tags)
            answer = _message_like(self.messages[index], "assistant", tag_text(number))
            prompt = self._render_after(before, [*earlier, answer], until=number)
        unasked = self._render_after(before, earlier) if earlier else ""
        return prompt, prompt[: self.template.matched_length(prompt, unasked, 0)]

    def _end_marker(self, index: int, before: int | None, last: int, after: int | None) -> int:
        """Return the index, among the text's markers, of the one that ends this answer."""
        following = self.messages[index + 1]["role"] if index + 1 < len(self.messages) else None
        has_calls = "tool_calls" in self.messages[index]
        key = self.shape, self.tags[last].kind, self.tags[last].tail, following, has_calls
        if key not in self.cache.ends:
            closers = self._closing_markers(index, before, last, after)
            self.cache.ends[key] = closers[-1], closers.count(closers[-1])
        name, left = self.cache.ends[key]
        stop = len(self.text) if after is None else self.places[after]
        first = bisect_left(self.marker_starts, self.places[last])
        for number in range(first, bisect_left(self.marker_starts, stop)):
            if self.pieces[2 * number + 1] == name:
                left -= 1
                if not left:
                    return number
        raise TemplateFailure(*_NO_END)

    def _closing_markers(self, index: int, before: int | None, last: int, after: int | None) -> list[str]:
        """List the markers that close this answer, as opposed to those that open the next turn.

        They are the ones that still follow the answer when the chat is cut off after it.
        """
        find_markers = self.template.marker_pattern.findall
        answered = [*self._context(index, before), self.messages[index]]
        closers: list[str] = find_markers(self._render_after(last, answered))
        if (trailing := self._traits(index).trailing_markers) and closers[-len(trailing) :] == trailing:
            closers = closers[: -len(trailing)]
        # Render it again with the next turn. A run of tools' results counts as one turn.
        stop = index + 2
        while (
            stop < len(self.messages)
            and self.messages[stop - 1]["role"] == self.messages[stop]["role"] == "tool"
        ):
            stop += 1
        if later := self.messages[index + 1 : stop]:
            written = find_markers(self._render_after(last, answered + later, until=after))
            count = len(list(takewhile(bool, map(str.__eq__, closers, written))))
            if count < len(closers):  # the last turn of a chat ends with another marker than the rest do
                count += 1
                if count > len(written) or (count == len(written) and later[0]["role"] != "tool"):
                    raise TemplateFailure(*_NO_END)
            closers = written[:count]
        if not closers:
            raise TemplateFailure(*_NO_END)
        return closers

    def _context(self, index: int, before: int | None) -> list[Message]:
        """Choose the earlier turns that a template may use: the system's, the last user's and the latest."""
        nearest = 0 if before is None else self.tags[before].message
        while nearest and self.messages[nearest]["role"] == "tool":
            nearest -= 1
        kept = {0 if self.has_system else -1, self.last_users[nearest]}
        return [self.messages[i] for i in sorted(kept) if 0 <= i < nearest] + self.messages[nearest:index]

    def _render_after(
        self, tag: int | None, messages: list[Message], *, until: int | None = None, prompt: bool = False
    ) -> str:
        """Render some of the messages, and return the text from one tag to another, or to the end."""
        text, places, _ = _remove_tags(self.template.render(self.chat, messages, prompt=prompt))
        if tag is not None and tag not in places:
            raise TemplateFailure("changes_turns", "what it writes of a turn depends on the turns after it")
        return text[0 if tag is None else places[tag] : None if until is None else places.get(until)]

    def _traits(self, index: int) -> _Traits:
        example = self.messages[max(0, self.last_users[index])]
        key = self.shape, isinstance(example.get("content"), list)
        if key not in self.cache.traits:
            self.cache.traits[key] = _find_traits(self.template, self.chat, example)
        return self.cache.traits[key]

    def _keywords_in(self, index: int) -> tuple[str, ...]:
        """List the template's keywords in a message. `/no_think`, for one, changes the generation prompt."""
        if index < 0 or not self.template.keywords:
            return ()
        text = str(self.chat.messages[index].get("content"))
        return tuple([keyword for keyword in self.template.keywords if keyword in text])


def _find_traits(template: JinjaTemplate, chat: Conversation, example: Message) -> _Traits:
    """Render a question, its answer and a second question, with this chat's tools and arguments."""
    asked = _message_like(example, "user", "a")
    answered = _message_like(example, "assistant", tag_text(0))
    asked_again = _message_like(example, "user", "b")
    prompt = template.render(chat, [asked])
    # What follows the answer, where it ends the chat and where it doesn't. Odd indices hold the markers.
    at_end, in_middle = (
        template.marker_pattern.split(template.render(chat, messages).partition(tag_text(0))[2])
        for messages in ([asked, answered], [asked, answered, asked_again])
    )
    # The first marker closes the answer. So does each next one that both have, with no text after it.
    at = 3  # the second marker
    while (
        at < min(len(at_end), len(in_middle)) and at_end[at] == in_middle[at] and not at_end[at + 1].strip()
    ):
        at += 2
    trailing = at_end[at::2]
    ends_every_chat = template.marker_pattern.findall(prompt)[-len(trailing) :] == trailing
    return _Traits(trailing if ends_every_chat else [], template.render(chat, [asked], prompt=True) != prompt)


def _message_like(example: Message, role: str, text: str) -> Message:
    """Make a message whose content is a list of parts if that of the example is."""
    is_list = isinstance(example.get("content"), list) and example["role"] != "tool"
    return {"role": role, "content": [{"type": "text", "text": text}] if is_list else text}
