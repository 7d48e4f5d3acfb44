"""Apply what a user's script has done to a document, or refuse it. No edit is passed over.

A script that returns the document has seen all of its chat. One that returns a text has seen only that, and
may be hiding a name. So it is shown the chat's other texts too, and each changed text is cut back into its
turns by comparing lines.
"""

import json
import re
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher
from typing import Any

from corpusmill.chat.chat import ROLES, Chat, UnusableChat, text_of_turns
from corpusmill.chat.documents import stored_chat, with_prompt
from corpusmill.core.documents import Document, Drop, TextPlace, text_places

Process = Callable[[Document], Document | Drop | str]

_EDIT_THE_DOCUMENT = (
    "Edit `document.turns` and its other fields, or call `document.map_texts(change)`, and return the "
    "document. To make it a plain text, return `corpusmill.Document(text, document.file, document.line)`."
)


class Unfollowable(Exception):
    """An edit that can't be applied. The message says what the script did, and what to do."""


@dataclass
class Edited:
    """A document that a script has kept, as it is stored."""

    text: str
    chat: Chat | None
    columns: dict[str, Any]
    # Whether the script dropped another text of the chat when it was shown that, and so left it as it is.
    has_unseen_part: bool = field(default=False, compare=False)


def edited(process: Process, given: Document, old: Document, stored: Chat | None) -> Edited | Drop:
    """Run the script on `given`, of which `old` is a copy."""
    result = process(given)
    if isinstance(result, Drop):
        return result
    new = replace(given, text=result) if isinstance(result, str) else result
    if (new.file, new.line) != (old.file, old.line):
        raise Unfollowable("changed `file` or `line`, which say where the document came from. Leave them.")
    new.columns = _columns_of(new, old)
    if not new.text.strip() and not (new.turns and new.turns != old.turns):
        return Drop("empty")
    if not new.turns and (new.turns is not None or any(part is not None for part in _chat_of(new))):
        raise Unfollowable("left a chat without turns. To drop it, return `corpusmill.Drop(reason)`.")
    if not new.turns:
        return Edited(new.text, None, new.columns)
    is_edited = _chat_of(new) != _chat_of(old)
    has_more = old.has_own_text or len(stored or ()) > 1  # than its text
    if isinstance(result, str) and has_more and is_edited:
        raise _edited_in_place()
    if has_more and isinstance(result, Document) and not old.has_own_text and new.text != old.text:
        raise Unfollowable(f"changed `text`, which has only a part of this chat. {_EDIT_THE_DOCUMENT}")
    has_unseen_part = False
    if not is_edited and (new.text != old.text or has_more) and (isinstance(result, str) or not has_more):
        has_unseen_part = _follow_text(process, new, old)
    if _chat_of(new) == _chat_of(old):
        chat, text = stored, text_of_turns(stored["turns"]) if stored else ""
    else:
        chat = _stored(new, stored or {"turns": []})
        text = text_of_turns(chat["turns"])
    if old.has_own_text:
        if stored and (_words(text_of_turns(stored["turns"])) - _words(text)) & _words(new.text):
            raise Unfollowable(
                "removed words from the turns that the row's own `text` still has. Change it too."
            )
        text = new.text
    elif new.text not in (old.text, "") and "".join(new.text.split()) != "".join(text.split()):
        raise Unfollowable(
            f"changed a chat's text in a way that its turns don't follow. {_EDIT_THE_DOCUMENT}"
        )
    return Edited(text, chat, new.columns, has_unseen_part) if text.strip() else Drop("empty")


def _columns_of(new: Document, old: Document) -> dict[str, Any]:
    """Return the columns as JSON would hold them, or the old ones if they are the same, NaN and all."""
    if new.columns == old.columns:
        return old.columns
    try:
        written = json.dumps({**new.columns}, ensure_ascii=False).encode()
    except (TypeError, ValueError) as error:
        raise Unfollowable(f"left `columns` with what JSON can't hold: {error}.") from None
    return (
        old.columns
        if written == json.dumps(old.columns, ensure_ascii=False).encode()
        else json.loads(written)
    )


def _chat_of(document: Document) -> tuple[Any, ...]:
    names = ("turns", "tools", "template_args", "rejected", "chosen", "label")
    return tuple(getattr(document, name) for name in names)


def _edited_in_place() -> Unfollowable:
    return Unfollowable(
        "edited a chat and returned a text, though the chat has more than that text, such as calls or a "
        "rejected answer. Edit those too, as `document.map_texts(change)` does, and return the document."
    )


def _stored(new: Document, stored: Chat) -> Chat:
    try:
        json.dumps(_chat_of(new), ensure_ascii=False).encode()
        return stored_chat(new, stored)
    except (TypeError, ValueError, UnusableChat) as error:
        raise Unfollowable(f"left a chat that can't be stored: {error}.") from None


def _follow_text(process: Process, new: Document, old: Document) -> bool:
    """Change each text of a chat as the script would, and tell whether it dropped any of them."""
    has_unseen_part = False
    for places in list(_parts_of(new)):
        contents = [str(holder[key]) for holder, key in places]
        text = "\n".join(contents)
        if text == old.text:
            result: Document | Drop | str = new.text
        else:
            roles = [holder.get("role") if isinstance(holder, dict) else None for holder, _ in places]
            turns = [
                {
                    "role": role if role in ROLES else "system",
                    "content": content,
                    "train": role == "assistant",
                }
                for role, content in zip(roles, contents, strict=True)
            ]
            result = process(part := replace(deepcopy(old), text=text, turns=deepcopy(turns)))
            if part.turns != turns:
                raise _edited_in_place()
        if not isinstance(result, str):
            has_unseen_part = True
        elif result != text:
            for (holder, key), before, after in zip(
                places, contents, _cut_like(contents, result), strict=True
            ):
                if after != before:
                    holder[key] = after
    return has_unseen_part


def _parts_of(document: Document) -> Iterator[list[TextPlace]]:
    """Yield the places of the texts of each side of a chat, and those of its tools."""
    turns = document.turns or []
    sides = [with_prompt(side, deepcopy(turns)) for side in (document.rejected, document.chosen) if side]
    for part in (turns, *sides, [document.tools, document.template_args]):
        if places := list(text_places(part)):
            yield places


def _cut_like(contents: list[str], text: str) -> list[str]:
    """Cut the changed form of some joined texts into as many: (["Hi", "Yo"], "Hi!\\nYo") -> ["Hi!", "Yo"]"""
    old, new = "\n".join(contents).split("\n"), text.split("\n")
    owners = [index for index, content in enumerate(contents) for _ in range(content.count("\n") + 1)]
    lines: list[list[str]] = [[] for _ in contents]
    unclear = Unfollowable(
        f"changed a chat's text so that its turns can't be told apart. {_EDIT_THE_DOCUMENT}"
    )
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


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+|[^\w\s]+", text))
