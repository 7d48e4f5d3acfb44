"""Read JSON Lines, JSON arrays and indented objects."""

import codecs
import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.json

from corpusmill.core.arrays import texts_from
from corpusmill.core.documents import WHOLE_FILE
from corpusmill.readers.fields import fields_to_read, starts_chat
from corpusmill.readers.files import (
    BLOCK_BYTES,
    MAX_DOCUMENT_BYTES,
    OpenFile,
    ReadOptions,
    Unreadable,
    decoded,
    not_utf8,
    too_large,
)
from corpusmill.readers.formats.parquet import plain_texts
from corpusmill.readers.rows import TOO_DEEP, Event, JsonLines, Rows, Texts

# MERGED A JSON file that is one object: a single row, a table by its columns, or a wrapper around the rows.

# With these suffixes, a file's only object is read as one row, and not as a table of columns.
_LINES_SUFFIXES = (".jsonl", ".ndjson", ".jsonlines", ".jl")
_SPLIT_KEYS = ("train", "validation", "valid", "val", "dev", "test", "eval")


def table_rows(table: dict[str, Any], source: OpenFile) -> list[Any]:
    """The rows of `Dataset.to_dict`, or of pandas' `to_json` by `columns`, `index` or `split`."""
    names, data, values = table.get("columns"), table.get("data"), table.values()
    if isinstance(names, list) and isinstance(data, list):
        fits = all(isinstance(cells, list) and len(cells) == len(names) for cells in data)
        return [dict(zip(map(str, names), cells, strict=True)) for cells in data] if fits else []
    if all(isinstance(value, list) for value in values) and len(set(map(len, values))) == 1:
        texts, chat_like = fields_to_read(tuple(table), source.options)
        is_row = source.suffix in _LINES_SUFFIXES or any(
            key in texts or starts_chat(table[key][0], source.options) for key in _lists_of_objects(table)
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


def may_be_columns(row: dict[str, Any], source: OpenFile) -> bool:
    """Texts beside another list of their length may be a table's column, and not one row's paragraphs."""
    lengths = [len(value) for value in row.values() if isinstance(value, list)]
    return source.suffix not in _LINES_SUFFIXES and any(
        isinstance(texts := row[name], list)
        and len(texts) > 1
        and lengths.count(len(texts)) > 1
        and isinstance(texts[0], str)
        for name in fields_to_read(tuple(row), source.options)[0]
    )


def refuse_splits(row: dict[str, Any], source: OpenFile) -> None:
    """Refuse an object such as `{"train": ..., "test": ...}`, which holds splits and is not one row."""
    options = source.options
    texts, chat_like = fields_to_read(tuple(row), options)
    # If the splits' rows have text, a top-level field such as `content` is a description, not a document.
    has_rows = not options.text_field and any(
        fields_to_read(tuple(row[key][0]), options)[0] for key in _lists_of_objects(row)
    )
    if chat_like or (any(name.lower() not in _SPLIT_KEYS for name in texts) and not has_rows):
        return
    inner = [(f"{key}.", value) for key, value in row.items() if isinstance(value, dict)]
    for prefix, fields in [("", row), *inner]:
        names = [key for key in fields if key.lower() in _SPLIT_KEYS and isinstance(fields[key], list | dict)]
        if len(names) > 1:
            raise Unreadable(
                f"it holds several lists of rows ({', '.join(prefix + name for name in names)}), such as "
                f"splits. Set {options.setting}.rows_field to the one to read."
            )


def wrapper_field(row: dict[str, Any], source: OpenFile) -> str | None:
    """Where `{"version": 1, "data": [{...}, {...}]}` keeps its rows."""
    options, lists = source.options, _lists_of_objects(row)
    if not lists or fields_to_read(tuple(row), options)[1]:
        return None
    if options.text_field in lists or any(starts_chat(row[key][0], options) for key in lists):
        return None
    others = [key for key in row if key not in lists]
    # If the rows have text, a top-level field such as an API's `"message": "ok"` is not a document.
    if (
        not options.text_field
        and source.suffix not in _LINES_SUFFIXES
        and any(fields_to_read(tuple(row[lists[0]][0]), options))
    ):
        others = [key for key in others if key.lower() != "message"]
    if any(fields_to_read(tuple(others), options)):
        return None
    if len(lists) > 1:
        raise Unreadable(
            f"it holds several lists of rows ({', '.join(key[:40] for key in lists[:30])}), such as splits. "
            f"Set {options.setting}.rows_field to the one to read."
        )
    return lists[0]


def _lists_of_objects(row: dict[str, Any]) -> list[str]:
    return [
        key for key, value in row.items() if value and isinstance(value, list) and isinstance(value[0], dict)
    ]


# MERGED The fast way through JSON Lines: Arrow parses a block whose rows all look like its first few.
#
# Anything unusual returns None, and the block is then read row by row. So this path never decides what an
# odd row means, and it never infers a schema, which deep or sparse rows could make enormous.

_LEAST_BYTES = 1 << 14  # below this, starting Arrow costs more than it saves
_SAMPLE_ROWS = 8
_MAX_DEPTH = 8
_MAX_FIELDS = 256
_SCALARS = {bool: pa.bool_(), int: pa.float64(), float: pa.float64()}


def uniform_texts(block: bytes, first_line: int, options: ReadOptions) -> Texts | None:
    """`block` is whole lines, each with its newline."""
    if len(block) < _LEAST_BYTES or options.columns or options.where or options.html:
        return None
    data = np.frombuffer(block, np.uint8)
    ends = np.flatnonzero(data == ord("\n"))
    starts = np.concatenate([[0], ends[:-1] + 1])
    # Each line must start with `{` and end with `}`, so Arrow can't join two lines into a row.
    if (data[starts] != ord("{")).any() or (data[ends - 1] != ord("}")).any():
        return None
    try:
        sample = [orjson.loads(block[start:end]) for start, end in pairwise([0, *ends[:_SAMPLE_ROWS]])]
        schema = pa.schema(_type_of(sample, 0))
        names, chat_like = fields_to_read(tuple(schema.names), options)
        if chat_like or not names:
            return None
        texts_from(data, np.array([0, len(data)])).validate(full=True)
        table = pyarrow.json.read_json(
            pa.BufferReader(block),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
    except (ValueError, pa.ArrowException):
        return None
    # To Arrow a missing field is a null one, but only the first is a bad row.
    if len(table) != len(ends) or table[names[0]].null_count:
        return None
    return plain_texts(table.combine_chunks().to_batches()[0], first_line, options)


def _type_of(values: list[object], depth: int) -> pa.DataType:
    """The type that some values of one field suggest."""
    objects = [value for value in values if isinstance(value, dict)]
    lists = [value for value in values if isinstance(value, list)]
    keys = dict.fromkeys(key for fields in objects for key in fields)
    if depth > _MAX_DEPTH or len(keys) > _MAX_FIELDS:
        raise ValueError("too irregular for a schema")
    if objects:
        return pa.struct([(key, _type_of([row.get(key) for row in objects], depth + 1)) for key in keys])
    if lists:
        return pa.list_(_type_of([item for items in lists for item in items], depth + 1))
    return next((_SCALARS[type(value)] for value in values if type(value) in _SCALARS), pa.large_string())


# MERGED JSON Lines, JSON arrays and indented objects, told apart by content and read as a stream.
#
# orjson parses the lines that `json_blocks` leaves. Python's parser takes what orjson refuses (lone
# surrogates, NaN), and the layouts whose rows span lines, since only it can say where a value ends.

_MOST_MESSAGES = 100_000
_ROUNDING_DECODER = json.JSONDecoder(parse_int=float)  # `int` refuses thousands of digits
_EXACT_DECODER = json.JSONDecoder()
_NOT_SPACE = re.compile(r"[^ \t\n\ufeff]")
_FIRST_LINES = re.compile(rb"\s*([^\n]*)\s*([^\n]*)")


def json_rows(source: OpenFile) -> Rows:
    blocks, options = source.blocks(), source.options
    head = next(blocks, b"")
    first, second = _FIRST_LINES.match(head).groups()  # type: ignore[union-attr]
    blocks = chain([head], blocks)
    if not options.rows_field and _is_lines(head, first.rstrip(), second, options):
        return _whole_lines(blocks)
    rows = _top_level(_Scanner(decoded(blocks, options)), source)
    if not second:  # where all rows share a line, a row's number stands for its line
        rows = ((line if line == WHOLE_FILE else number, row) for number, (line, row) in enumerate(rows, 1))
    return _with_pages(rows, options)


def parsed_at_once(lines: JsonLines, first: int, options: ReadOptions) -> Texts | JsonLines:
    """The texts of lines that are all alike. Other lines come back as they are, for `line_by_line`."""
    return uniform_texts(lines.content, first, options) or lines


def line_by_line(lines: JsonLines, first: int, options: ReadOptions) -> Rows:
    return _with_pages(_parsed_lines(lines.content, first, options), options)


def _with_pages(rows: Rows, options: ReadOptions) -> Rows:
    if options.html:  # a bare string is a page too, where a text file's would be prose
        field = options.text_field or "text"
        return ((line, {field: row} if isinstance(row, str) else row) for line, row in rows)
    return rows


def _is_lines(head: bytes, first: bytes, second: bytes, options: ReadOptions) -> bool:
    """Judge by the first two lines that aren't blank. The first may be the one that is broken."""
    if not first.startswith((b"[", b"{")):
        return True
    row = _parse_line(first, options)
    if not isinstance(row, Unreadable):
        return bool(second)
    if first.startswith(b"{"):
        return first != b"{" and not _starts_with_value(head)
    continues = first.endswith((b"[", b"{", b",", b":"))
    return bool(second) and not continues and not isinstance(_parse_line(second, options), Unreadable)


def _starts_with_value(head: bytes) -> bool:
    """Whether the first value runs on past its line, as no row of JSON Lines does."""
    text = head.decode(errors="ignore").lstrip()
    try:
        _, end = _decode(text, 0)
    except json.JSONDecodeError as error:
        return len(head) > BLOCK_BYTES // 4 and _may_go_on(error)
    except RecursionError:
        return False
    return "\n" in text[:end]


def _may_go_on(error: json.JSONDecodeError) -> bool:
    """Whether the text may only have ended too soon."""
    return error.msg.startswith("Unterminated") or error.pos > len(error.doc) - 16


def _whole_lines(blocks: Iterable[bytes]) -> Rows:
    first, rest = 1, b""
    for block in blocks:
        if end := block.rfind(b"\n") + 1:
            lines, rest = rest + memoryview(block)[:end], b""
            yield first, JsonLines(lines)
            first += int(np.count_nonzero(np.frombuffer(lines, np.uint8) == ord("\n")))  # faster than `count`
        rest += block[end:]
        if len(rest) > MAX_DOCUMENT_BYTES:
            raise too_large(first)
    if rest:
        yield first, JsonLines(rest + b"\n")


def _parsed_lines(lines: bytes, first: int, options: ReadOptions) -> Rows:
    for number, line in enumerate(io.BytesIO(lines), first):
        try:
            yield number, orjson.loads(line)
        except orjson.JSONDecodeError:
            if stripped := line.removeprefix(codecs.BOM_UTF8).strip(b" \t\n\x1a"):
                yield number, _parse_line(stripped, options)


def _parse_line(line: bytes, options: ReadOptions) -> object:
    try:
        text = line.decode()
        row, end = _decode(text, 0)
        if text[end:].strip():
            raise json.JSONDecodeError("Extra data", text, end)
    except UnicodeDecodeError as error:
        return not_utf8(error, options)
    except json.JSONDecodeError as error:
        return _invalid(error)
    except RecursionError:
        return Unreadable(TOO_DEEP)
    return row


def _decode(text: str, start: int) -> tuple[Any, int]:
    try:
        return _EXACT_DECODER.raw_decode(text, start)
    except json.JSONDecodeError:
        raise
    except ValueError:
        return _ROUNDING_DECODER.raw_decode(text, start)


def _invalid(error: json.JSONDecodeError, line: int | None = None) -> Unreadable:
    problem = error.msg.removesuffix(" at").removesuffix(" starting")
    return Unreadable(f"not valid JSON ({problem[0].lower()}{problem[1:]}). Fix the line.", line)


class _Scanner:
    """Takes JSON values one at a time from text that arrives in parts."""

    def __init__(self, parts: Iterator[str], line: int = 1) -> None:
        self.parts, self.text, self.position, self.line = parts, "", 0, line
        self.value_start = 0

    def peek(self) -> str:
        """The next character that isn't white space, or "" at the end."""
        while not (found := _NOT_SPACE.search(self.text, self.position)):
            self.advance(len(self.text))
            if not self._extend():
                return ""
        self.advance(found.start())
        return found[0]

    def advance(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def take(self, character: str) -> bool:
        if found := self.peek() == character:
            self.position += 1
        return found

    def value(self) -> Any:
        while True:
            try:
                value, end = _decode(self.text, self.position)
            except RecursionError:
                raise Unreadable(TOO_DEEP, self.line) from None
            except json.JSONDecodeError as error:
                line = self.line + self.text.count("\n", self.position, error.pos)
                may_go_on = _may_go_on(error)
                if may_go_on and len(self.text) - self.position > MAX_DOCUMENT_BYTES:
                    raise too_large(self.line) from None
                if not (may_go_on and self._extend()):
                    raise _invalid(error, line) from None
            else:
                self.value_start = self.position
                self.advance(end)
                return value

    def _extend(self) -> bool:
        """At least double what is held, so that a long value is parsed only a few times."""
        held, added = [self.text[self.position :]], 0
        for part in self.parts:
            held.append(part)
            added += len(part)
            if added >= len(held[0]) or added + len(held[0]) > MAX_DOCUMENT_BYTES:
                break
        self.text, self.position = "".join(held), 0
        return added > 0


def _top_level(scanner: _Scanner, source: OpenFile) -> Rows:
    options, is_first = source.options, True
    while scanner.peek():
        line = scanner.line
        if options.rows_field:
            yield from _items_under(scanner, options.rows_field.split("."), source)
        elif scanner.take("["):
            yield from _rows_or_chat(_array_items(scanner), line, options)
        else:
            row = scanner.value()
            text = scanner.text[scanner.value_start : scanner.position]
            if not isinstance(row, dict) or not is_first or scanner.peek():
                yield line, row
            elif rows := table_rows(row, source):
                yield from enumerate(rows, 1)
            elif (field := wrapper_field(row, source)) is not None:  # scanned again, for each row's line
                yield from _items_under(_Scanner(iter([text]), line), [field], source)
            else:
                refuse_splits(row, source)
                yield line, row
                if may_be_columns(row, source):
                    yield WHOLE_FILE, Event("doubt", "json_columns")
        is_first = False


def _rows_or_chat(items: Rows, line: int, options: ReadOptions) -> Rows:
    first = list(islice(items, 1))
    if not first or not starts_chat(first[0][1], options):
        yield from chain(first, items)
        return
    messages = [item for _, item in chain(first, islice(items, _MOST_MESSAGES))]
    if len(messages) > _MOST_MESSAGES:
        fix = f"If each is a document, set {options.setting}.text_field."
        raise Unreadable(f"this chat has more than the limit of {_MOST_MESSAGES:,} messages. {fix}", line)
    yield line, messages


def _array_items(scanner: _Scanner) -> Rows:
    while not scanner.take("]"):
        if not scanner.peek():
            raise Unreadable("the JSON array is cut off. Copy or download the file again.", scanner.line)
        yield scanner.line, scanner.value()
        if not scanner.take(",") and scanner.peek() not in ("]", ""):
            raise Unreadable("not valid JSON (expecting ',' delimiter). Fix the line.", scanner.line)


def _items_under(scanner: _Scanner, path: list[str], source: OpenFile) -> Rows:
    """The rows of the list at `path` in the next value, as a stream, or of the table there."""
    options, line, keys = source.options, scanner.line, []
    if not path and scanner.take("["):
        yield from _array_items(scanner)
        return
    if not path and scanner.peek() == "{" and (rows := table_rows(scanner.value(), source)):
        yield from enumerate(rows, 1)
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
        found = ", ".join(key[:40] for key in keys[:30]) or "none"
        raise Unreadable(
            f"no list of rows under {options.rows_field!r} (keys found: {found}). "
            f"Check `split` and `rows_field` in {options.setting}.",
            line,
        )
