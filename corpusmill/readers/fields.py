"""Find the text, the chat and the user's columns in a row's fields."""

import datetime
import decimal
import math
import re
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any

from corpusmill.chat import dataset_layouts as trees
from corpusmill.chat.chat import UnusableChat, lowered, text_of_turns
from corpusmill.chat.layouts import (
    CHAT_FIELDS,
    VERDICT_FIELDS,
    ParsedChat,
    may_be_chat,
    read_chat,
    verdict_of,
)
from corpusmill.chat.messages import role_name
from corpusmill.core.documents import Tally, Turn
from corpusmill.readers.files import ReadOptions, Unreadable

# MERGED The user's columns: fields of a row that stay with its document.


def picked_columns(row: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Those of the names that the row has. As in `text_field`, case is free, and `meta.url` is nested."""
    columns = {}
    for name in names:
        value: Any = row
        for part in [name] if _key(row, name) is not None else name.split("."):
            if not isinstance(value, dict) or (key := _key(value, part)) is None:
                break
            value = value[key]
        else:
            columns[name] = _plain(value)
    return columns


def fields_of_columns(fields: Iterable[str], options: ReadOptions) -> list[str]:
    """The fields of a table that hold what `columns` and `where` name."""
    wanted = [name.lower() for name in (*(options.columns or ()), *(options.where or ()))]
    starts = {*wanted, *(name.partition(".")[0] for name in wanted)}
    return [field for field in fields if field.strip().lower() in starts]


def _key(row: dict[str, Any], name: str) -> str | None:
    return name if name in row else next((key for key in row if key.strip().lower() == name.lower()), None)


def _plain(value: Any) -> Any:
    """A value of any format as one that JSON can hold."""
    match value:
        case str():
            return (
                value
                if value.isascii()
                else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
            )
        case None | int():
            return value
        case float() | decimal.Decimal():
            return float(value) if math.isfinite(value) else None
        case bytes():
            return value.decode(errors="replace")
        case list() | tuple():
            return list(map(_plain, value))
        case dict():
            return {_plain(key): _plain(item) for key, item in value.items()}
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


# MERGED Find the text and the chat in a row's fields. Every format with rows comes through here.

TEXT_FIELDS = ("text", "content", "body", "document", "raw_content", "message", "contents")
HTML_FIELDS = ("html", "raw_html")  # these come first where `html` is set
# How the texts that `sft` parses as chats begin. Python and Arrow both read this pattern.
RENDERED_START = r"(?i)^[^!-~]*(<[\w|]+>[^!-~]*)?<\|(im_start|system|developer|user|assistant|tool)\|>"

ChatParser = Callable[[object], ParsedChat | None]
_Found = tuple[str | None, ParsedChat | None]  # a chat with no text of its own gets that of its turns

_RENDERED = re.compile(RENDERED_START)
_KINDS = {bool: "true or false", int: "a number", float: "a number", list: "a list", dict: "an object"}


def document_of(
    row: object, options: ReadOptions, tally: Tally, *, null_filled: bool = False
) -> tuple[str | None, list[Turn] | None, str | None]:
    """A row's `text`, `turns` and `chat`. `UnusableChat` drops it, and `Unreadable` makes it a bad row."""
    chat_of = partial(read_chat, null_filled=null_filled, keep_rejected=options.keep_rejected)
    if options.chat_fields and isinstance(row, dict):
        text, chat = None, chat_of(row, fields=options.chat_fields)
        if chat is None:
            raise no_text_field(row, options)
    else:
        text, chat = _document_of(row, options, chat_of)
    if chat is None:
        return text, None, None
    if chat.notes:
        tally.noted.update(chat.notes)
    return text or text_of_turns(chat.turns), chat.turns or None, chat.extra


def fields_needed(fields: tuple[str, ...], options: ReadOptions) -> list[str]:
    """The columns of a table that `document_of` looks at."""
    names, chat_like = fields_to_read(fields, options)
    if not names and (options.text_field or not chat_like) and not (options.chat_fields and chat_like):
        raise no_text_field(fields, options)
    beside = {*(CHAT_FIELDS if chat_like else VERDICT_FIELDS), *_named_fields(options).values()}
    return [name for name in fields if name in names or name.strip().lower() in beside]


def starts_chat(item: object, options: ReadOptions) -> bool:
    """Whether a JSON array that starts with this item is one chat's messages, and not a file's rows."""
    if (
        options.text_field
        or options.chat_fields
        or not isinstance(item, dict)
        or not role_name(lowered(item))
    ):
        return False
    try:
        read_chat([item])
    except UnusableChat as error:
        return error.reason != "unknown_role"
    return "message_id" not in item


@lru_cache(maxsize=1024)
def fields_to_read(fields: tuple[str, ...], options: ReadOptions) -> tuple[tuple[str, ...], bool]:
    """The fields that may hold the text, best first, and whether the row may be a chat."""
    lower = {name.strip().lower() for name in fields}
    if named := _named_fields(options):
        return (), {named["user"], named["assistant"]} <= lower
    if (text_field := options.text_field) is None:
        wanted: Iterable[str] = (HTML_FIELDS if options.html else ()) + TEXT_FIELDS
    elif text_field in fields:
        return (text_field,), may_be_chat(fields)
    else:
        wanted = dict.fromkeys([text_field.lower(), text_field.lower().partition(".")[0]])
    ordered = sorted(fields, reverse=True)  # `text` before `Text`, wherever each stands
    found = tuple(name for candidate in wanted for name in ordered if name.strip().lower() == candidate)
    return found, may_be_chat(fields) or (text_field is None and trees.may_be_node(lower))


def _named_fields(options: ReadOptions) -> dict[str, str]:
    return {role: name.strip().lower() for role, name in (options.chat_fields or {}).items() if name}


def no_text_field(fields: Iterable[str], options: ReadOptions, line: int | None = None) -> Unreadable:
    found = ", ".join(name[:40] for name in list(fields)[:30]) or "none"
    if options.chat_fields:
        wanted = " and ".join(repr(options.chat_fields[role]) for role in ("user", "assistant"))
        fix = f"Name the right ones in {options.setting}.chat_fields."
        return Unreadable(f"it needs the fields {wanted} (fields found: {found}). {fix}", line)
    missing = f"no field {options.text_field!r}" if options.text_field else "no known text field"
    return Unreadable(
        f"{missing} (fields found: {found}). Set {options.setting}.text_field to the one with the text, "
        f"or leave the file out with {options.setting}.include. `format: text` reads files as they are. "
        f"For chats, set {options.setting}.chat_fields: {{user: FIELD, assistant: FIELD}}.",
        line,
    )


def _document_of(row: Any, options: ReadOptions, chat_of: ChatParser) -> _Found:
    if not isinstance(row, dict):
        return _bare_document(row, chat_of)
    names, chat_like = fields_to_read(tuple(row), options)
    if chat_like and names and options.text_field is None and trees.may_be_node(set(map(str.lower, row))):
        return _tree_node(lowered(row), chat_of)
    text = misfit = None
    for name in names:
        value = _follow(row[name], name, options.text_field) if options.text_field else row[name]
        if isinstance(value, list) and all(isinstance(part, str) for part in value):  # paragraphs
            value = "\n\n".join(value)
        if isinstance(value, str):
            if value and not value.isspace():
                text = value
                break
        elif value is not None and value == value:  # NaN is how pandas says null
            misfit = misfit or (name, value)
    if text is not None:
        return _beside_text(text, row, chat_of if chat_like else None)
    if options.text_field is None:
        if (chat_like or misfit) and (chat := chat_of(row)) is not None:
            return None, chat
        if chat_like and not names and None in row.values():
            return None, None
    elif misfit and isinstance(misfit[1], list) and (chat := chat_of(misfit[1])) is not None:
        return None, chat
    if misfit:
        raise Unreadable(f"the field {misfit[0]!r} is {_kind(misfit[1])}, not text. Fix the row.")
    if not names:
        raise no_text_field(row, options)
    return None, None


def _tree_node(row: dict[str, Any], chat_of: ChatParser) -> _Found:
    """A row of Open Assistant: a message with its replies, or one that `join_trees` will place."""
    if "replies" in row:
        return None, chat_of(row)
    if not isinstance(row.get("text"), str) or "message_id" not in row:
        raise UnusableChat("malformed_turn")
    return row["text"], ParsedChat([], trees.waiting_cell(row))


def _bare_document(row: object, chat_of: ChatParser) -> _Found:
    if isinstance(row, str) or row is None:
        return row, None
    if isinstance(row, Unreadable):
        raise row
    if isinstance(row, list) and (chat := chat_of(row)) is not None:
        return None, chat
    raise Unreadable(f"the row is {_kind(row)}, not an object or a list of messages. Fix the row.")


def _follow(value: Any, name: str, text_field: str) -> Any:
    """The rest of a dotted `text_field`, such as `article.body`."""
    for part in text_field[len(name.strip()) :].lower().split(".")[1:]:
        if isinstance(value, list) and value:
            raise Unreadable(
                f"{text_field!r} leads into a list. If that holds the rows, name it in `rows_field`."
            )
        if not isinstance(value, dict):
            return None
        value = next((inner for key, inner in value.items() if key.lower() == part), None)
    return value


def _beside_text(text: str, row: dict[str, Any], chat_of: ChatParser | None) -> _Found:
    """Plain text outlives an unusable chat. Rendered text does not, since `sft` would train on it."""
    try:
        chat = chat_of(row) if chat_of else None
    except UnusableChat:
        if _RENDERED.match(text):
            raise
        return text, None
    if _RENDERED.match(text) and verdict_of(row) is False:
        if chat is None:
            raise UnusableChat("rejected_answer")
        return None, chat
    return text, chat


def _kind(value: object) -> str:
    return _KINDS.get(type(value), f"of type {type(value).__name__}")
