"""Find the text and the chat in a row's fields. Every format with rows comes through here."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from typing import Any

from corpusmill.core.counts import Tally
from corpusmill.core.turns import Turn, text_of_turns
from corpusmill.sources.chats import CHAT_FIELDS, VERDICT_FIELDS, is_rejected, may_be_chat, parse_chat
from corpusmill.sources.messages import UnusableChat, lowered, role_name
from corpusmill.sources.options import ReadOptions, Unreadable

TEXT_FIELDS = ("text", "content", "body", "document", "raw_content", "message", "contents")
HTML_FIELDS = ("html", "raw_html")  # these come first where `html` is set
# How the texts that `sft` parses as chats begin. Python and Arrow both read this pattern.
RENDERED_START = r"(?i)^[^!-~]*(<[\w|]+>[^!-~]*)?<\|(im_start|system|developer|user|assistant|tool)\|>"

ChatParser = Callable[[object], list[Turn] | None]

_RENDERED = re.compile(RENDERED_START)
_KINDS = {bool: "true or false", int: "a number", float: "a number", list: "a list", dict: "an object"}


def document_of(
    row: object, options: ReadOptions, tally: Tally, *, null_filled: bool = False
) -> tuple[str | None, list[Turn] | None, str | None]:
    """A row's `text`, `turns` and `chat`. `UnusableChat` drops it, and `Unreadable` makes it a bad row."""
    chat_of = partial(parse_chat, null_filled=True) if null_filled else parse_chat
    return *_document_of(row, options, chat_of), None


def fields_needed(fields: tuple[str, ...], options: ReadOptions) -> list[str]:
    """The columns of a table that `document_of` looks at."""
    names, chat_like = fields_to_read(fields, options)
    if not names and (options.text_field or not chat_like):
        raise no_text_field(fields, options)
    beside = CHAT_FIELDS if chat_like else VERDICT_FIELDS
    return [name for name in fields if name in names or name.lower() in beside]


def starts_chat(item: object, options: ReadOptions) -> bool:
    """Whether a JSON array that starts with this item is one chat's messages, and not a file's rows."""
    if options.text_field or not isinstance(item, dict) or not role_name(lowered(item)):
        return False
    try:
        parse_chat([item])
    except UnusableChat as error:
        return error.reason != "unknown_role"
    return "message_id" not in item


@lru_cache(maxsize=1024)
def fields_to_read(fields: tuple[str, ...], options: ReadOptions) -> tuple[tuple[str, ...], bool]:
    """The fields that may hold the text, best first, and whether the row may be a chat."""
    if (text_field := options.text_field) is None:
        wanted: Iterable[str] = (HTML_FIELDS if options.html else ()) + TEXT_FIELDS
    elif text_field in fields:
        return (text_field,), may_be_chat(fields)
    else:
        wanted = dict.fromkeys([text_field.lower(), text_field.lower().partition(".")[0]])
    ordered = sorted(fields, reverse=True)  # `text` before `Text`, wherever each stands
    found = tuple(name for candidate in wanted for name in ordered if name.strip().lower() == candidate)
    return found, may_be_chat(fields)


def no_text_field(fields: Iterable[str], options: ReadOptions, line: int | None = None) -> Unreadable:
    found = ", ".join(name[:40] for name in list(fields)[:30]) or "none"
    missing = f"no field {options.text_field!r}" if options.text_field else "no known text field"
    return Unreadable(
        f"{missing} (fields found: {found}). Set {options.setting}.text_field to the one with the text, "
        f"or leave the file out with {options.setting}.include. `format: text` reads files as they are.",
        line,
    )


def _document_of(row: Any, options: ReadOptions, chat_of: ChatParser) -> tuple[str | None, list[Turn] | None]:
    if not isinstance(row, dict):
        return _bare_document(row)
    names, chat_like = fields_to_read(tuple(row), options)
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
        return text, _chat_beside_text(text, row, chat_of if chat_like else None)
    if options.text_field is None:
        if chat_like and (turns := chat_of(row)) is not None:
            return text_of_turns(turns), turns
        if chat_like and not names and None in row.values():
            return None, None
    elif misfit and isinstance(misfit[1], list) and (turns := chat_of(misfit[1])) is not None:
        return text_of_turns(turns), turns
    if misfit:
        raise Unreadable(f"the field {misfit[0]!r} is {_kind(misfit[1])}, not text. Fix the row.")
    if not names:
        raise no_text_field(row, options)
    return None, None


def _bare_document(row: object) -> tuple[str | None, list[Turn] | None]:
    if isinstance(row, str) or row is None:
        return row, None
    if isinstance(row, Unreadable):
        raise row
    if isinstance(row, list) and (turns := parse_chat(row)) is not None:
        return text_of_turns(turns), turns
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


def _chat_beside_text(text: str, row: dict[str, Any], chat_of: ChatParser | None) -> list[Turn] | None:
    """Plain text outlives an unusable chat. Rendered text does not, since `sft` would train on it."""
    try:
        turns = chat_of(row) if chat_of else None
    except UnusableChat:
        if _RENDERED.match(text):
            raise
        return None
    if turns is None and _RENDERED.match(text) and is_rejected(row):
        raise UnusableChat("rejected_answer")
    return turns


def _kind(value: object) -> str:
    return _KINDS.get(type(value), f"of type {type(value).__name__}")
