"""Parse JSON Lines.

Arrow parses a block of lines that are all alike, and orjson the other lines. Python's parser takes what
orjson refuses (lone surrogates, NaN), and words the errors.
"""

import codecs
import io
import json
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.json

from corpusmill.core.arrays import texts_from
from corpusmill.readers.fields import fields_to_read
from corpusmill.readers.files import MAX_DOCUMENT_BYTES, TOO_DEEP, not_utf8, too_large
from corpusmill.readers.formats.parquet import plain_texts
from corpusmill.readers.rows import BadRow, JsonLines, Parsed, Rows, TextBlock
from corpusmill.settings.inputs import ReadSettings

_ROUNDING_DECODER = json.JSONDecoder(parse_int=float)  # `int` refuses thousands of digits.
_EXACT_DECODER = json.JSONDecoder()

_LEAST_BYTES = 1 << 14  # For a smaller block, starting Arrow costs more than it saves.
_SAMPLE_ROWS = 8
_MAX_DEPTH = 8
_MAX_FIELDS = 256
_SCALARS = {bool: pa.bool_(), int: pa.float64(), float: pa.float64()}


def parse_block(lines: JsonLines, settings: ReadSettings) -> TextBlock | None:
    """Parse a block with Arrow if all its rows look like the first few, and else return None.

    This never decides what an odd row means. Nor does Arrow infer the schema, which deep or sparse rows could
    make enormous.
    """
    block = lines.content
    if len(block) < _LEAST_BYTES or settings.columns or settings.where or settings.html:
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
        names, chat_like = fields_to_read(schema.names, settings)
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
    return plain_texts(table.combine_chunks().to_batches()[0], lines.line, settings)


def parse_lines(lines: JsonLines, settings: ReadSettings) -> Iterator[Parsed | BadRow]:
    """Parse a block line by line."""
    for number, line in enumerate(io.BytesIO(lines.content), lines.line):
        try:
            yield Parsed(number, orjson.loads(line))
        except orjson.JSONDecodeError:
            if stripped := line.removeprefix(codecs.BOM_UTF8).strip(b" \t\n\x1a"):
                yield parse_line(number, stripped, settings)


def _type_of(values: list[object], depth: int) -> pa.DataType:
    """Return the type that some values of one field suggest."""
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


def whole_lines(blocks: Iterable[bytes]) -> Rows:
    """Cut blocks at the ends of lines, and number them."""
    first, rest = 1, b""
    for block in blocks:
        if end := block.rfind(b"\n") + 1:
            lines, rest = rest + memoryview(block)[:end], b""
            yield JsonLines(first, lines)
            first += int(np.count_nonzero(np.frombuffer(lines, np.uint8) == ord("\n")))  # `count` is slower.
        rest += block[end:]
        if len(rest) > MAX_DOCUMENT_BYTES:
            raise too_large(first)
    if rest:
        yield JsonLines(first, rest + b"\n")


def parse_line(number: int, line: bytes, settings: ReadSettings) -> Parsed | BadRow:
    """Parse one line with Python's parser."""
    try:
        text = line.decode()
        row, end = json_value(text, 0)
        if text[end:].strip():
            raise json.JSONDecodeError("Extra data", text, end)
    except UnicodeDecodeError as error:
        return BadRow(number, str(not_utf8(error, settings)))
    except json.JSONDecodeError as error:
        return BadRow(number, json_problem(error))
    except RecursionError:
        return BadRow(number, TOO_DEEP)
    return Parsed(number, row)


def json_value(text: str, start: int) -> tuple[Any, int]:
    """Parse the value at `start`, and return it with its end."""
    try:
        return _EXACT_DECODER.raw_decode(text, start)
    except json.JSONDecodeError:
        raise
    except ValueError:
        return _ROUNDING_DECODER.raw_decode(text, start)


def json_problem(error: json.JSONDecodeError) -> str:
    """Word a parser's error for the user."""
    problem = error.msg.removesuffix(" at").removesuffix(" starting")
    return f"not valid JSON ({problem[0].lower()}{problem[1:]}). Fix the line."
