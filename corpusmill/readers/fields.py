"""Find the text, the chat and the user's columns among the fields of a row."""

import datetime
import decimal
import json
import math
import re
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any

from corpusmill.chat import dataset_layouts as trees
from corpusmill.chat.chat import RENDERED_START, UnusableChat, lowered, text_of_turns, whole_characters
from corpusmill.chat.layouts import CHAT_FIELDS, ParsedChat, is_messages, may_be_chat, read_chat
from corpusmill.chat.marks import MARK_FIELDS, require_weight, verdict_of
from corpusmill.core.documents import Tally, Turn
from corpusmill.readers.files import Unreadable
from corpusmill.readers.rows import Parsed
from corpusmill.settings.inputs import ChatFields, ReadSettings

_TEXT_FIELDS = ("text", "content", "body", "document", "raw_content", "message", "contents")
_HTML_FIELDS = ("html", "raw_html")  # These come first where `html` is set.
SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
JSON_ENDS = ("{}", "[]", '""')  # The first and the last character of a text that may be JSON.
FILLED = "filled."  # and a field of a list: the count of the rows that have text there
SPLIT_FIELDS = ("split", "Split", "SPLIT")

_ChatParser = Callable[[object], ParsedChat | None]
_Found = tuple[str | None, ParsedChat | None]  # A chat with no text of its own gets that of its turns.

_RENDERED = re.compile(RENDERED_START)
_ESCAPE = re.compile(r'\\["nu]')
_KINDS = {bool: "true or false", int: "a number", float: "a number", list: "a list", dict: "an object"}


class NoTextField(Unreadable):
    """The fault of a sound row or table whose fields hold no document."""


def document_of(
    row: Parsed, settings: ReadSettings, tally: Tally, keep_rejected: bool
) -> tuple[str | None, list[Turn] | None, str | None]:
    """Return a row's `text`, `turns` and `chat`. `UnusableChat` drops it, and `Unreadable` marks it bad."""
    chat_of = partial(read_chat, null_filled=row.null_filled, keep_rejected=keep_rejected)
    if not isinstance(row.value, dict):
        text, chat = _bare_document(row.value, chat_of)
    elif settings.chat_fields:
        text, chat = None, chat_of(row.value, fields=vars(settings.chat_fields))
        if chat is None:
            raise no_text_field(row.value, settings)
    elif len(settings.text_fields) > 1:
        text, chat = _joined_fields(row.value, settings, chat_of, tally)
    else:
        text, chat = _document_in_fields(row.value, settings, chat_of)
    if chat is None:
        return text, None, None
    if chat.notes:
        tally.noted.update(chat.notes)
    return text or text_of_turns(chat.turns), chat.turns or None, chat.extra


def decoded_again(value: object, settings: ReadSettings) -> list[Any] | None:
    """Return the rows that a row stands for, if it or its text was encoded as JSON twice."""
    if isinstance(value, str):
        if isinstance(inner := _json_in(value), dict | str) or is_messages(inner):
            return [inner]
        is_rows = isinstance(inner, list) and inner and all(isinstance(item, dict | str) for item in inner)
        return inner if is_rows else None
    if not isinstance(value, dict) or settings.format != "auto":
        return None
    for name in fields_to_read(value, settings)[0][:1]:
        if (inner := document_in_cell(value[name], settings)) is not None:
            own = {key: cell for key, cell in value.items() if key != name}
            return [own | inner if isinstance(inner, dict) else own | {name: inner}]
    return None


def document_in_cell(cell: object, settings: ReadSettings) -> Any:
    """Return the text or the row that a cell holds as JSON. Other JSON is a text of its own."""
    inner = _json_in(cell) if isinstance(cell, str) else None
    if isinstance(inner, list) and inner and starts_chat(inner[0], settings):
        return {"messages": inner}
    if not isinstance(inner, dict):
        return inner if isinstance(inner, str) else None
    names, _ = fields_to_read(inner, settings)
    # A `message` is more often a log's or an error's than a document.
    has_text = any(isinstance(inner[name], str) and name.lower() != "message" for name in names)
    has_chat = not settings.text_field and any(map(is_messages, inner.values())) and may_be_chat(inner)
    return inner if has_text or has_chat else None


def _json_in(text: str) -> Any:
    """Parse a text that is JSON as a whole. Without an escape, a string is only a quotation."""
    if text[:1] + text[-1:] not in JSON_ENDS or (text[0] == '"' and not _ESCAPE.search(text)):
        return None
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None


def fields_needed(fields: tuple[str, ...], settings: ReadSettings) -> list[str]:
    """Return the fields of a table that hold its documents and the user's columns."""
    names, chat_like = fields_to_read(fields, settings)
    if not names and (settings.text_field or not chat_like) and not (settings.chat_fields and chat_like):
        raise no_text_field(fields, settings)
    beside = {*(CHAT_FIELDS if chat_like else MARK_FIELDS), *_named_fields(settings.chat_fields).values()}
    needed = [name for name in fields if name in names or name.strip().lower() in beside]
    needed += [name for name in fields if name in SPLIT_FIELDS]
    return list(dict.fromkeys(needed + fields_of_columns(fields, settings)))


def starts_chat(item: object, settings: ReadSettings) -> bool:
    """Tell whether a JSON array that starts with this item is one chat, and not a list of rows."""
    if settings.text_field or settings.chat_fields or not isinstance(item, dict) or not is_messages([item]):
        return False
    try:
        read_chat([item])
    except UnusableChat as error:
        return error.reason != "unknown_role"
    return "message_id" not in item


def fields_to_read(fields: Iterable[str], settings: ReadSettings) -> tuple[tuple[str, ...], bool]:
    """Return the fields that may hold the text, best first, and whether the row may be a chat."""
    fields, html, chat_fields = tuple(fields), settings.html, settings.chat_fields
    if len(named := settings.text_fields) < 2:
        return _fields_to_read(fields, named[0] if named else None, html, chat_fields)
    found = [_fields_to_read(fields, field, html, chat_fields) for field in named]
    return tuple(dict.fromkeys(name for names, _ in found for name in names)), found[0][1]


def no_text_field(fields: Iterable[str], settings: ReadSettings, line: int | None = None) -> NoTextField:
    """Return the fault of a row or a table whose fields hold no document."""
    found = listed_fields(fields)
    if settings.chat_fields:
        wanted = " and ".join(map(repr, [settings.chat_fields.user, settings.chat_fields.assistant]))
        fix = f"Name the right ones in {settings.key}.chat_fields."
        return NoTextField(f"it needs the fields {wanted} (fields found: {found}). {fix}", line)
    missing = f"no field {settings.text_field!r}" if settings.text_field else "no known text field"
    return NoTextField(
        f"{missing} (fields found: {found}). Set {settings.key}.text_field to the one with the text, "
        f"or leave the file out with {settings.key}.include. `format: text` reads files as they are. "
        f"For chats, set {settings.key}.chat_fields: {{user: FIELD, assistant: FIELD}}.",
        line,
    )


def listed_fields(fields: Iterable[str]) -> str:
    """List names for a message, which stays short whatever the file holds."""
    return ", ".join(name[:40] for name in list(fields)[:30]) or "none"


def wanted_columns(settings: ReadSettings) -> list[str]:
    """Return the names that `columns` and `where` ask for."""
    return list(dict.fromkeys([*(settings.columns or ()), *(settings.where or ())]))


def pick_columns(row: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    """Return the row's values for these names. Letter case is ignored, and `meta.url` is a nested field."""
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


def fields_of_columns(fields: Iterable[str], settings: ReadSettings) -> list[str]:
    """Return the fields of a table that hold what `columns` and `where` name."""
    wanted = [name.lower() for name in wanted_columns(settings)]
    starts = {*wanted, *(name.partition(".")[0] for name in wanted)}
    return [field for field in fields if field.strip().lower() in starts]


@lru_cache(maxsize=1024)
def _fields_to_read(
    fields: tuple[str, ...], text_field: str | None, html: str | None, chat_fields: ChatFields | None
) -> tuple[tuple[str, ...], bool]:
    lower = {name.strip().lower() for name in fields}
    if named := _named_fields(chat_fields):
        return (), {named["user"], named["assistant"]} <= lower
    if text_field is None:
        wanted: Iterable[str] = _HTML_FIELDS + _TEXT_FIELDS if html else _TEXT_FIELDS
    elif text_field in fields:
        return (text_field,), may_be_chat(fields)
    else:
        wanted = dict.fromkeys([text_field.lower(), text_field.lower().partition(".")[0]])
    ordered = sorted(fields, reverse=True)  # `text` goes before `Text`, wherever each stands.
    found = tuple(name for candidate in wanted for name in ordered if name.strip().lower() == candidate)
    return found, may_be_chat(fields) or (text_field is None and trees.may_be_node(lower))


def _named_fields(chat_fields: ChatFields | None) -> dict[str, str]:
    return {role: name.strip().lower() for role, name in chat_fields or () if name}


def _document_in_fields(row: dict[str, Any], settings: ReadSettings, chat_of: _ChatParser) -> _Found:
    """Take the first text field that is filled, or else a chat."""
    names, chat_like = fields_to_read(row, settings)
    if chat_like and names and settings.text_field is None and trees.may_be_node(set(map(str.lower, row))):
        return _tree_node(lowered(row), chat_of)
    text, not_text = _first_text(row, names, next(iter(settings.text_fields), None))
    if text is not None:
        return _beside_text(text, row, chat_of if chat_like else None)
    if settings.text_field is None:
        if (chat_like or not_text) and (chat := chat_of(row)) is not None:
            return None, chat
        if chat_like and not names and None in row.values():
            return None, None
    elif not_text and isinstance(not_text[1], list) and (chat := chat_of(not_text[1])) is not None:
        return None, chat
    if not_text:
        raise _no_text(*not_text)
    if not names:
        raise no_text_field(row, settings)
    return None, None


def _joined_fields(row: dict[str, Any], settings: ReadSettings, chat_of: _ChatParser, tally: Tally) -> _Found:
    """Join the filled fields of a `text_field` that is a list, as paragraphs, and count each."""
    present, chat_like = fields_to_read(row, settings)
    if not present:
        raise no_text_field(row, settings)
    texts = []
    for field in settings.text_fields:
        text, not_text = _first_text(row, _fields_to_read(tuple(row), field, None, None)[0], field)
        if text is not None:
            texts.append(text)
            tally.note(FILLED + field)
        elif not_text:
            raise _no_text(*not_text)
    return _beside_text("\n\n".join(texts), row, chat_of if chat_like else None) if texts else (None, None)


def _first_text(
    row: dict[str, Any], names: Iterable[str], text_field: str | None
) -> tuple[str | None, tuple[str, Any] | None]:
    """Return the first text in these fields that is not blank, and the first field before it with no text."""
    not_text = None
    for name in names:
        value = _follow(row[name], name, text_field) if text_field else row[name]
        if isinstance(value, list) and all(isinstance(part, str) for part in value):  # These are paragraphs.
            value = "\n\n".join(value)
        if isinstance(value, str):
            if value and not value.isspace():
                return value, not_text
        elif value is not None and value == value:  # pandas writes NaN for null.
            not_text = not_text or (name, value)
    return None, not_text


def _no_text(name: str, value: object) -> Unreadable:
    return Unreadable(f"the field {name!r} is {_kind(value)}, not text. Fix the row.")


def _tree_node(row: dict[str, Any], chat_of: _ChatParser) -> _Found:
    """Read a row of Open Assistant: a message with its replies, or one that `join_trees` will place."""
    if "replies" in row:
        return None, chat_of(row)
    if not isinstance(row.get("text"), str) or "message_id" not in row:
        raise UnusableChat("malformed_turn")
    return row["text"], ParsedChat([], trees.waiting_cell(row))


def _bare_document(row: object, chat_of: _ChatParser) -> _Found:
    if isinstance(row, str) or row is None:
        return row, None
    if isinstance(row, list) and (chat := chat_of(row)) is not None:
        return None, chat
    raise Unreadable(f"the row is {_kind(row)}, not an object or a list of messages. Fix the row.")


def _follow(value: Any, name: str, text_field: str) -> Any:
    """Follow the rest of a dotted `text_field`, such as `article.body`."""
    for part in text_field[len(name.strip()) :].lower().split(".")[1:]:
        if isinstance(value, list) and value:
            raise Unreadable(
                f"{text_field!r} leads into a list. If that holds the rows, name it in `rows_field`."
            )
        if not isinstance(value, dict):
            return None
        value = next((inner for key, inner in value.items() if key.lower() == part), None)
    return value


def _beside_text(text: str, row: dict[str, Any], chat_of: _ChatParser | None) -> _Found:
    """Read the chat of a row that also has a text.

    If the chat is unusable, plain text is kept. A rendered chat is not, since `sft` would train on it.
    """
    try:
        chat = chat_of(row) if chat_of else None
    except UnusableChat:
        if _RENDERED.match(text):
            raise
        return text, None
    if not _RENDERED.match(text):
        return text, chat
    require_weight(lowered(row))
    if verdict_of(row) is False:
        if chat is None:
            raise UnusableChat("rejected_answer")
        return None, chat
    return text, chat


def _kind(value: object) -> str:
    return _KINDS.get(type(value), f"of type {type(value).__name__}")


def _key(row: dict[str, Any], name: str) -> str | None:
    return name if name in row else next((key for key in row if key.strip().lower() == name.lower()), None)


def _plain(value: Any) -> Any:
    """Turn a value of any format into one that JSON can hold."""
    match value:
        case str() if not value.isascii():
            return whole_characters(value)
        case None | int() | str():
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
