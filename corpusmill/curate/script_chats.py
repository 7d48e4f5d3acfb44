"""Carry a script's change to every form in which a chat is stored, or refuse it.

A script knows a text and turns. A row may also have a rejected answer, and structured calls, reasoning and
tools. So the script is shown each of those as a document of its own, whose text is its turns joined by
newlines, and a changed text is cut back into turns by comparing lines.
"""

import json
import re
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from typing import Any

from corpusmill.chat.chat import ROLES, as_json, text_of_turns
from corpusmill.core.documents import Document, Turn

# The values of these keys are the format's own words.
_LABELS = ("role", "type", "id", "tool_call_id")
_OWN_KEYS = {*_LABELS, "content", "text", "name", "function", "arguments", "parameters", "description"}
_STRUCTURED = ("messages", "tools", "template_args")
_EDIT_TURNS = 'Set `turn["content"]` for each of `document.turns`, and return `document.text`.'

Process = Callable[[Document], str | None]
_Slot = tuple[Any, Any, str]  # a list or a mapping, a place in it that has a text, and who wrote that


class Unfollowable(Exception):
    """A change that can't reach all of a chat. The message says what the script did, and what to do."""


@dataclass
class Edited:
    """What a script makes of a document."""

    text: str | None
    turns: list[Turn] | None = None
    cell: str | None = None  # the `chat` column
    has_unseen_part: bool = False  # whether it returned None for a part, and so could not change that


def edit_chat(process: Process, document: Document, cell: str | None) -> Edited:
    """Run the script on a chat, and then on each part of it that its text does not hold."""
    assert document.turns
    old, shown = document.turns, deepcopy(document.turns)
    text = process(replace(document, turns=shown))
    if text is None or not text.strip():
        return Edited(text, old, cell)
    edited = Edited(text, old, cell)

    def edit_part(turns: list[Turn]) -> list[Turn]:
        part = replace(document, text=text_of_turns(turns), turns=(given := deepcopy(turns)))
        if (returned := process(part)) is None:
            edited.has_unseen_part = True
            return turns
        return _turns_after(turns, given, returned)

    if document.text == text_of_turns(old):
        new = _turns_after(old, shown, text)
        edited.text = text_of_turns(new)
    else:  # the row has a text of its own beside its turns
        new = edit_part(old) if shown == old else _checked(shown)
        if shown != old and (_words(text_of_turns(old)) - _words(text_of_turns(new))) & _words(text):
            raise Unfollowable(
                "removed words from the turns that the row's own text still has. Change that text too, "
                "and return it."
            )
    edited.turns = new
    if cell:
        before, after = json.loads(cell), json.loads(cell)
        _edit_structure(after, old, new, edit_part)
        for side in (after[name] for name in ("rejected", "chosen") if name in after):
            turns, side["turns"] = side["turns"], edit_part(side["turns"])
            _edit_structure(side, turns, side["turns"], edit_part)
        edited.cell = cell if after == before else as_json(after)
    return edited


def _turns_after(old: list[Turn], shown: list[Turn], text: str) -> list[Turn]:
    """Return the turns that a script means, by what it did to those it was shown, or by its text."""
    if shown != old:
        if text not in (text_of_turns(_checked(shown)), text_of_turns(old)):
            raise Unfollowable(f"changed a chat's turns, and its text in another way. {_EDIT_TURNS}")
        return shown
    if text == text_of_turns(old):
        return old
    contents = _cut_like([turn["content"] for turn in old], text)
    return [turn | {"content": content} for turn, content in zip(old, contents, strict=True)]


def _checked(turns: list[Turn]) -> list[Turn]:
    """Return the turns, unless the script has left them in a form that can't be stored."""
    try:
        text_of_turns(turns).encode()
        if turns and all(turn["role"] in ROLES and type(turn["train"]) is bool for turn in turns):
            return turns
    except (TypeError, KeyError, UnicodeError):
        pass
    raise Unfollowable(
        f"left `document.turns` unusable. It needs a turn, and each has a `role` ({', '.join(ROLES)}), "
        "text in `content`, and True or False in `train`. To drop a chat, return None."
    )


def _cut_like(contents: list[str], text: str) -> list[str]:
    """Cut the changed form of some joined texts into as many: (["Hi", "Yo"], "Hi!\\nYo") -> ["Hi!", "Yo"]"""
    old, new = "\n".join(contents).split("\n"), text.split("\n")
    owners = [index for index, content in enumerate(contents) for _ in range(content.count("\n") + 1)]
    lines: list[list[str]] = [[] for _ in contents]
    unclear = Unfollowable(f"changed a chat's text so that its turns can't be told apart. {_EDIT_TURNS}")
    for _, start, stop, first, last in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        own = owners[start:stop]
        if len(own) != last - first and first < last:
            # New lines belong to the one turn whose lines they replace, or that lies on both sides of them.
            if len(near := set(own or owners[max(start - 1, 0) : start + 1])) > 1:
                raise unclear
            own = [near.pop()] * (last - first)
        for owner, line in zip(own, new[first:last], strict=False):
            lines[owner].append(line)
    if any(content.strip() and not left for content, left in zip(contents, lines, strict=True)):
        raise unclear
    return ["\n".join(left) for left in lines]


def _edit_structure(
    chat: dict[str, Any], old: list[Turn], new: list[Turn], edit: Callable[[list[Turn]], list[Turn]]
) -> None:
    """Run the script on the texts of a chat's messages and tools, and check that they follow its turns."""
    slots = [slot for key in _STRUCTURED if key in chat for slot in _slots(chat, key, "system")]
    if not slots:
        return
    before: list[Turn] = [
        {"role": role, "content": str(holder[place]), "train": role == "assistant"}
        for holder, place, role in slots
    ]
    after, was, now = edit(before), text_of_turns(old), text_of_turns(new)
    differs = Unfollowable(
        "changed a chat with tools or reasoning in a way that these can't follow. Make the same replacement "
        "in whatever text it is given, and add or remove no turn. Or return None for such a chat."
    )
    if len(after) != len(before) or [turn["role"] for turn in old] != [turn["role"] for turn in new]:
        raise differs
    # A mapping's keys are not shown to the script, since most belong to the format.
    keys = {place for _, place, _ in slots if isinstance(place, str)} - _OWN_KEYS
    pairs = [(one["content"], other["content"]) for one, other in zip(before, after, strict=True)]
    checked = [*pairs, *((as_json(key),) * 2 for key in keys)]
    if was != now and any(text in was and changed not in now for text, changed in checked):
        raise differs
    for (holder, place, _), (text, changed) in zip(slots, pairs, strict=True):
        if changed != text:
            holder[place] = changed


def _slots(holder: Any, place: Any, role: str) -> Iterator[_Slot]:
    """Yield the places of the texts and whole numbers under `holder[place]`, such as a phone's digits."""
    value = holder[place]
    if isinstance(value, dict):
        role = value["role"] if value.get("role") in ROLES else role
        for key in value:
            if key not in _LABELS or not _is_label(value, key):
                yield from _slots(value, key, role)
    elif isinstance(value, list):
        for index in range(len(value)):
            yield from _slots(value, index, role)
    elif value and type(value) in (str, int):
        yield holder, place, role


def _is_label(fields: dict[str, Any], key: str) -> bool:
    """Tell the format's own `id` or `type` from an argument of that name, which may hold anything."""
    if key == "role":
        return fields[key] in ROLES
    is_schema = fields[key] in ("object", "array", "string", "integer", "number", "boolean")
    return is_schema or not fields.keys().isdisjoint(("role", "function", "text"))


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+|[^\w\s]+", text))
