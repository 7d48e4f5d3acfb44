"""JSON Lines, JSON arrays and indented objects, told apart by content and read as a stream.

orjson parses the lines that `json_blocks` leaves. Python's parser takes what orjson refuses (lone
surrogates, NaN), and the layouts whose rows span lines, since only it can say where a value ends.
"""

import codecs
import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import orjson

from corpusmill.core.documents import WHOLE_FILE
from corpusmill.sources.decoding import OpenFile, decoded, not_utf8
from corpusmill.sources.fields import starts_chat
from corpusmill.sources.json_blocks import uniform_texts
from corpusmill.sources.json_tables import may_be_columns, refuse_splits, table_rows, wrapper_field
from corpusmill.sources.options import BLOCK_BYTES, MAX_DOCUMENT_BYTES, ReadOptions, Unreadable, too_large
from corpusmill.sources.rows import TOO_DEEP, Event, JsonLines, Rows, Texts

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
