"""JSON Lines, JSON arrays and indented objects, told apart by content and read as a stream.

orjson parses the lines that `json_blocks` leaves. Python's parser takes what orjson refuses (lone
surrogates, NaN), and the layouts whose rows span lines, since only it can say where a value ends.
"""

import codecs
import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import orjson

from corpusmill.sources.chats import may_be_chat, parse_chat
from corpusmill.sources.fields import fields_to_read
from corpusmill.sources.json_blocks import uniform_batch
from corpusmill.sources.messages import UnusableChat
from corpusmill.sources.options import BLOCK_BYTES, MAX_DOCUMENT_BYTES, ReadOptions, Unreadable, too_large
from corpusmill.sources.rows import TOO_DEEP, Batch, BatchBuilder, batches_of
from corpusmill.sources.streams import decoded, not_utf8

Rows = Iterator[tuple[int, object]]

_ROUNDING_DECODER = json.JSONDecoder(parse_int=float)  # `int` refuses thousands of digits
_EXACT_DECODER = json.JSONDecoder()
_NOT_SPACE = re.compile(r"[^ \t\n\ufeff]")
_FIRST_LINES = re.compile(rb"\s*([^\n]*)\s*([^\n]*)")


def json_batches(blocks: Iterator[bytes], name: str, options: ReadOptions) -> Iterator[Batch]:
    head = next(blocks, b"")
    first, second = _FIRST_LINES.match(head).groups()  # type: ignore[union-attr]
    blocks = chain([head], blocks)
    if _is_lines(head, first.rstrip(), second, options):
        return _line_batches(blocks, name, options)
    rows = _value_rows(_Scanner(decoded(blocks, options)), options, on_one_line=not second)
    return batches_of(rows, name, options)


def _is_lines(head: bytes, first: bytes, second: bytes, options: ReadOptions) -> bool:
    """Judge by the first two lines that aren't blank. The first may be the one that is broken."""
    if not first.startswith((b"[", b"{")):
        return True
    row = _parse_line(first, options)
    if not isinstance(row, Unreadable):
        return bool(second) or (isinstance(row, list) and _is_chat(row))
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


def _is_chat(row: list[Any]) -> bool:
    try:
        return parse_chat(row) is not None
    except (UnusableChat, RecursionError):
        return True


def _line_batches(blocks: Iterable[bytes], name: str, options: ReadOptions) -> Iterator[Batch]:
    first, rest = 1, b""
    for block in chain(blocks, [b"\n"]):
        if end := block.rfind(b"\n") + 1:
            lines, rest = rest + memoryview(block)[:end], b""
            if batch := uniform_batch(lines, first, name, options):
                first += batch.tally.read
            else:
                batch = _line_by_line(lines, first, name, options)
                first += lines.count(b"\n")
            yield batch
        rest += block[end:]
        if len(rest) > MAX_DOCUMENT_BYTES:
            raise too_large(first)


def _line_by_line(lines: bytes, first: int, name: str, options: ReadOptions) -> Batch:
    builder = BatchBuilder(name, options)
    for number, line in enumerate(io.BytesIO(lines), first):
        try:
            row = orjson.loads(line)
        except orjson.JSONDecodeError:
            if not (stripped := line.removeprefix(codecs.BOM_UTF8).strip(b" \t\n\x1a")):
                continue
            row = _parse_line(stripped, options)
        builder.add(row, number)
    return builder.finish()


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

    def __init__(self, parts: Iterator[str]) -> None:
        self.parts, self.text, self.position, self.line = parts, "", 0, 1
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


def _value_rows(scanner: _Scanner, options: ReadOptions, *, on_one_line: bool) -> Rows:
    """Where all rows share a line, a row's number stands for its line."""
    for number, (line, row) in enumerate(_top_level(scanner, options), 1):
        yield number if on_one_line else line, row


def _top_level(scanner: _Scanner, options: ReadOptions) -> Rows:
    while scanner.peek():
        if scanner.take("["):
            yield from _array_items(scanner)
            continue
        line, row = scanner.line, scanner.value()
        text, start, end = scanner.text, scanner.value_start, scanner.position
        if not isinstance(row, dict) or scanner.peek():
            yield line, row
        elif rows := _pandas_rows(row):
            yield from enumerate(rows, 1)
        elif (field := _wrapper_field(row, options)) is not None:
            yield from _items_under(field, text[start:end], line)
        else:
            yield line, row


def _array_items(scanner: _Scanner) -> Rows:
    while not scanner.take("]"):
        if not scanner.peek():
            raise Unreadable("the JSON array is cut off. Copy or download the file again.", scanner.line)
        yield scanner.line, scanner.value()
        if not scanner.take(",") and scanner.peek() not in ("]", ""):
            raise Unreadable("not valid JSON (expecting ',' delimiter). Fix the line.", scanner.line)


def _wrapper_field(row: dict[str, Any], options: ReadOptions) -> str | None:
    """Where `{"version": 1, "data": [{...}, {...}]}` keeps its rows."""
    lists = [
        key for key, value in row.items() if value and isinstance(value, list) and isinstance(value[0], dict)
    ]
    if len(lists) != 1 or may_be_chat(row) or _is_chat(row[lists[0]]):
        return None
    others = [key for key in row if key != lists[0]]
    # Beside rows with text, an API's `"message": "ok"` is no document.
    if options.text_field is None and any(fields_to_read(tuple(row[lists[0]][0]), options)):
        others = [key for key in others if key.lower() != "message"]
    return None if any(fields_to_read(tuple(others), options)) else lists[0]


def _items_under(field: str, text: str, line: int) -> Rows:
    """Scan a valid object again, for the line of each row."""
    scanner = _Scanner(iter([text]))
    scanner.line = line
    while scanner.take("{") or scanner.take(","):
        scanner.peek()
        key = scanner.value()
        scanner.take(":")
        if key == field and scanner.take("["):
            yield from _array_items(scanner)
        else:
            scanner.peek()
            scanner.value()


def _pandas_rows(table: dict[str, Any]) -> list[Any]:
    """The rows of `DataFrame.to_json` with the orient `columns` (its default), `index` or `split`."""
    names, data = table.get("columns"), table.get("data")
    if isinstance(names, list) and isinstance(data, list):
        fits = all(isinstance(cells, list) and len(cells) == len(names) for cells in data)
        return [dict(zip(map(str, names), cells, strict=True)) for cells in data] if fits else []
    if not all(isinstance(value, dict) for value in table.values()):
        return []
    if all(map(str.isdecimal, table)):
        return list(table.values())
    index = dict.fromkeys(key for cells in table.values() for key in cells)
    if not all(map(str.isdecimal, index)):
        return []
    return [{name: cells.get(key) for name, cells in table.items()} for key in index]
