"""Find the rows of a JSON file, as a stream: lines, an array, indented objects, a table or a wrapped list.

The layout is told by the content. Python's parser takes the rows that span lines, since only it can say where
a value ends.
"""

import json
import re
from collections.abc import Iterator
from itertools import chain, count, islice
from typing import Any

from corpusmill.chat.layouts import is_messages
from corpusmill.readers.fields import SPLITS, fields_to_read, listed_fields, starts_chat
from corpusmill.readers.files import (
    BLOCK_BYTES,
    MAX_DOCUMENT_BYTES,
    TOO_DEEP,
    OpenFile,
    Unreadable,
    decoded,
    too_large,
)
from corpusmill.readers.formats.json_lines import (
    json_problem,
    json_value,
    parse_line,
    parse_lines,
    whole_lines,
)
from corpusmill.readers.rows import JsonLines, Parsed, Rows
from corpusmill.settings.inputs import ReadSettings

# With these suffixes, a file's only object is read as one row, and not as a table of columns.
_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".jl")
_MOST_MESSAGES = 100_000
_NOT_SPACE = re.compile(r"[^ \t\n\ufeff]")
_COMMENT = re.compile(r"^[ \t]*/[/*]", re.M)
_FIRST_LINES = re.compile(rb"\s*([^\n]*)\s*([^\n]*)")


def json_rows(source: OpenFile) -> Rows:
    """Yield JSON Lines as unparsed blocks, and any other layout row by row."""
    blocks, settings = source.blocks(), source.settings
    head = next(blocks, b"")
    first, second = _FIRST_LINES.match(head).groups()  # type: ignore[union-attr]
    blocks = chain([head], blocks)
    if not settings.rows_field and _is_lines(head, first.rstrip(), second, settings):
        yield from whole_lines(blocks)
        return
    for number, row in enumerate(_top_level(_Scanner(decoded(blocks, settings)), source), 1):
        if not second and isinstance(row, Parsed):
            row.line = number  # Where all rows share a line, a row's number stands for its line.
        yield row


def lacks_documents(source: OpenFile, sample: str) -> bool:
    """Tell whether a file is sound JSON in which no row has a text or a chat, as a program's settings are."""
    settings = source.settings
    if _COMMENT.search(sample):  # Settings such as tsconfig.json have comments, and so can't be parsed.
        return not any(fields_to_read(re.findall(r'"([^"\n]*)"\s*:', sample), settings))
    try:
        for each in json_rows(source):
            for row in parse_lines(each, settings) if isinstance(each, JsonLines) else [each]:
                if not isinstance(row, Parsed) or isinstance(value := row.value, str):
                    return False
                if is_messages(value) or (isinstance(value, dict) and _may_be_document(value, settings)):
                    return False
    except Unreadable:
        return False
    return True


def _may_be_document(row: dict[str, Any], settings: ReadSettings) -> bool:
    """Tell a document from settings such as `{"body": {"color": "red"}}`, whose text field is an object."""
    names, chat_like = fields_to_read(row, settings)
    return chat_like or any(settings.text_field or not isinstance(row[name], dict | bool) for name in names)


def _is_lines(head: bytes, first: bytes, second: bytes, settings: ReadSettings) -> bool:
    """Recognise JSON Lines by the first two lines that aren't blank, of which the first may be broken."""
    if not first.startswith((b"[", b"{")):
        return True
    if isinstance(parse_line(1, first, settings), Parsed):
        return bool(second)
    if first.startswith(b"{"):
        return first != b"{" and not _starts_with_value(head)
    continues = first.endswith((b"[", b"{", b",", b":"))
    return bool(second) and not continues and isinstance(parse_line(2, second, settings), Parsed)


def _starts_with_value(head: bytes) -> bool:
    """Tell whether the first value runs on past its line, as no row of JSON Lines does."""
    text = head.decode(errors="ignore").lstrip()
    try:
        _, end = json_value(text, 0)
    except json.JSONDecodeError as error:
        return len(head) > BLOCK_BYTES // 4 and _may_go_on(error)
    except RecursionError:
        return False
    return "\n" in text[:end]


def _may_go_on(error: json.JSONDecodeError) -> bool:
    """Tell whether the text may only have ended too soon: in a string, or within a few characters."""
    return error.msg.startswith("Unterminated") or error.pos > len(error.doc) - 16


class _Scanner:
    """A cursor that takes JSON values one at a time from text that arrives in parts."""

    def __init__(self, parts: Iterator[str], line: int = 1) -> None:
        self.parts, self.text, self.position, self.line = parts, "", 0, line
        self.value_start = 0

    def peek(self) -> str:
        """Return the next character that isn't white space, or "" at the end."""
        while not (found := _NOT_SPACE.search(self.text, self.position)):
            self._advance(len(self.text))
            if not self._extend():
                return ""
        self._advance(found.start())
        return found[0]

    def _advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def take(self, character: str) -> bool:
        """Step over this character if it comes next, and say whether it did."""
        if found := self.peek() == character:
            self.position += 1
        return found

    def value(self) -> Any:
        """Parse the next value, and read as many more parts as it needs."""
        while True:
            try:
                value, end = json_value(self.text, self.position)
            except RecursionError:
                raise Unreadable(TOO_DEEP, self.line) from None
            except json.JSONDecodeError as error:
                line = self.line + self.text.count("\n", self.position, error.pos)
                may_go_on = _may_go_on(error)
                if may_go_on and len(self.text) - self.position > MAX_DOCUMENT_BYTES:
                    raise too_large(self.line) from None
                if not (may_go_on and self._extend()):
                    raise Unreadable(json_problem(error), line) from None
            else:
                self.value_start = self.position
                self._advance(end)
                return value

    def _extend(self) -> bool:
        """Read at least as much again as is held, so that a long value is parsed only a few times."""
        held, added = [self.text[self.position :]], 0
        for part in self.parts:
            held.append(part)
            added += len(part)
            if added >= len(held[0]) or added + len(held[0]) > MAX_DOCUMENT_BYTES:
                break
        self.text, self.position = "".join(held), 0
        return added > 0


def _top_level(scanner: _Scanner, source: OpenFile) -> Rows:
    """Yield the rows of each value in a file. Its only object may be a table, or a wrapper around rows."""
    settings, is_first = source.settings, True
    while scanner.peek():
        line = scanner.line
        if settings.rows_field:
            yield from _items_under(scanner, settings.rows_field.split("."), source)
        elif scanner.take("["):
            yield from _rows_or_chat(_array_items(scanner), line, settings)
        else:
            row = scanner.value()
            text = scanner.text[scanner.value_start : scanner.position]
            if not isinstance(row, dict) or not is_first or scanner.peek():
                yield Parsed(line, row)
            elif rows := _table_rows(row, source):
                yield from map(Parsed, count(1), rows)
            elif (field := _wrapper_field(row, source)) is not None:  # A second scan gives each row's line.
                yield from _items_under(_Scanner(iter([text]), line), [field], source)
            else:
                _refuse_splits(row, settings)
                _refuse_list_of_texts(row, source)
                yield Parsed(line, row)
        is_first = False


def _rows_or_chat(items: Iterator[Parsed], line: int, settings: ReadSettings) -> Rows:
    """Yield an array's items as rows, or as one row if they are the messages of a chat."""
    first = list(islice(items, 1))
    if not first or not starts_chat(first[0].value, settings):
        yield from chain(first, items)
        return
    messages = [item.value for item in chain(first, islice(items, _MOST_MESSAGES))]
    if len(messages) > _MOST_MESSAGES:
        fix = f"If each is a document, set {settings.key}.text_field."
        raise Unreadable(f"this chat has more than the limit of {_MOST_MESSAGES:,} messages. {fix}", line)
    yield Parsed(line, messages)


def _array_items(scanner: _Scanner) -> Iterator[Parsed]:
    while not scanner.take("]"):
        if not scanner.peek():
            raise Unreadable("the JSON array is cut off. Copy or download the file again.", scanner.line)
        yield Parsed(scanner.line, scanner.value())
        if not scanner.take(",") and scanner.peek() not in ("]", ""):
            raise Unreadable("not valid JSON (expecting ',' delimiter). Fix the line.", scanner.line)


def _items_under(scanner: _Scanner, path: list[str], source: OpenFile) -> Rows:
    """Yield the rows of the list or the table at `path` in the next value."""
    settings, line, keys = source.settings, scanner.line, []
    if not path and scanner.take("["):
        yield from _array_items(scanner)
        return
    if not path and scanner.peek() == "{" and (rows := _table_rows(scanner.value(), source)):
        yield from map(Parsed, count(1), rows)
        return
    if path and scanner.take("{"):
        while not scanner.take("}"):
            if not isinstance(key := scanner.value(), str) or not scanner.take(":") or not scanner.peek():
                raise Unreadable(
                    "not valid JSON (expecting a key and its value). Fix the line.", scanner.line
                )
            keys.append(key)
            if key == path[0]:
                yield from _items_under(scanner, path[1:], source)
            else:
                scanner.value()
            if not scanner.take(",") and scanner.peek() != "}":
                raise Unreadable("not valid JSON (expecting ',' or '}'). Fix the line.", scanner.line)
    if not path or path[0] not in keys:
        raise Unreadable(
            f"no list of rows under {settings.rows_field!r} (keys found: {listed_fields(keys)}). "
            f"Check `split` and `rows_field` in {settings.key}.",
            line,
        )


def _table_rows(table: dict[str, Any], source: OpenFile) -> list[Any]:
    """Return the rows of `Dataset.to_dict`, or of pandas' `to_json` by `columns`, `index` or `split`."""
    names, data, values = table.get("columns"), table.get("data"), table.values()
    if isinstance(names, list) and isinstance(data, list):
        fits = all(isinstance(cells, list) and len(cells) == len(names) for cells in data)
        return [dict(zip(map(str, names), cells, strict=True)) for cells in data] if fits else []
    if all(isinstance(value, list) for value in values) and len(set(map(len, values))) == 1:
        texts, chat_like = fields_to_read(table, source.settings)
        is_row = source.suffix in _LINES_SUFFIXES or any(
            key in texts or starts_chat(table[key][0], source.settings) for key in _lists_of_objects(table)
        )
        if (texts or chat_like) and not is_row:
            return [dict(zip(table, cells, strict=True)) for cells in zip(*values, strict=True)]
    if not all(isinstance(value, dict) for value in values):
        return []
    if all(map(str.isdecimal, table)):
        return list(values)
    index = dict.fromkeys(key for cells in values for key in cells)
    if not all(map(str.isdecimal, index)):
        return []
    return [{name: cells.get(key) for name, cells in table.items()} for key in index]


def _refuse_list_of_texts(row: dict[str, Any], source: OpenFile) -> None:
    """Refuse a file's only object if its text is a list, which may hold documents or one's paragraphs."""
    if source.suffix in _LINES_SUFFIXES or source.settings.format != "auto":
        return
    for name in fields_to_read(row, source.settings)[0][:1]:
        if isinstance(texts := row[name], list) and len(texts) > 1 and isinstance(texts[0], str):
            raise Unreadable(
                f"{name!r} is a list of {len(texts):,} texts. If each is a document, set "
                f"{source.settings.key}.rows_field to {name}. If they are paragraphs, set `format: json`."
            )


def _refuse_splits(row: dict[str, Any], settings: ReadSettings) -> None:
    """Refuse an object such as `{"train": ..., "test": ...}`, which holds splits and is not one row."""
    texts, chat_like = fields_to_read(row, settings)
    # If the splits' rows have text, a top-level field such as `content` is a description, not a document.
    has_rows = not settings.text_field and any(
        fields_to_read(row[key][0], settings)[0] for key in _lists_of_objects(row)
    )
    if chat_like or (any(name.lower() not in SPLITS for name in texts) and not has_rows):
        return
    inner = [(f"{key}.", value) for key, value in row.items() if isinstance(value, dict)]
    for prefix, fields in [("", row), *inner]:
        names = [key for key in fields if key.lower() in SPLITS and isinstance(fields[key], list | dict)]
        if len(names) > 1:
            raise _several_lists([prefix + name for name in names], settings)


def _wrapper_field(row: dict[str, Any], source: OpenFile) -> str | None:
    """Return the field in which `{"version": 1, "data": [{...}, {...}]}` keeps its rows."""
    settings, lists = source.settings, _lists_of_objects(row)
    if not lists or fields_to_read(row, settings)[1]:
        return None
    if set(settings.text_fields) & set(lists) or any(starts_chat(row[key][0], settings) for key in lists):
        return None
    others = [key for key in row if key not in lists]
    # If the rows have text, a top-level field such as an API's `"message": "ok"` is not a document.
    if (
        not settings.text_field
        and source.suffix not in _LINES_SUFFIXES
        and any(fields_to_read(row[lists[0]][0], settings))
    ):
        others = [key for key in others if key.lower() != "message"]
    if any(fields_to_read(others, settings)):
        return None
    named = {field.partition(".")[0] for field in settings.text_fields}
    if len(lists) > 1 and any(key in named or any(fields_to_read(row[key][0], settings)) for key in lists):
        raise _several_lists(lists, settings)
    return lists[0]


def _several_lists(names: list[str], settings: ReadSettings) -> Unreadable:
    return Unreadable(
        f"it holds several lists of rows ({listed_fields(names)}), such as splits. "
        f"Set {settings.key}.rows_field to the one to read."
    )


def _lists_of_objects(row: dict[str, Any]) -> list[str]:
    return [
        key for key, value in row.items() if value and isinstance(value, list) and isinstance(value[0], dict)
    ]
