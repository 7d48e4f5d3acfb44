"""Fold any text to the bundle's alphabet: a table for each code point, then passes over numbers and spaces.

The table is frozen in a file, so that no upgrade of Python changes a vocabulary.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.core.arrays import Ragged, Texts, code_points, text_buffers

LETTERS = "abcdefghijklmnopqrstuvwxyz"
DIGITS = "0123456789"
PUNCTUATION = ".,!?'\"-():;@#+%=/\\*"
SPACE = " "
NEWLINE = "\n"
ALPHABET = SPACE + NEWLINE + DIGITS + PUNCTUATION + LETTERS

# The table puts a mark on both sides of a number that is not set on the line: `²` is `~2~`.
# A later pass makes the marks a space where two numbers would meet, and removes the rest.
SUPERSCRIPT = "~"
SUBSCRIPT = "{"
WHOLE_NUMBER = "|"  # a fraction or an enclosed number, which never continues its neighbour
MARKS = SUPERSCRIPT + SUBSCRIPT + WHOLE_NUMBER

TABLE_FILE = Path(__file__).with_name("folding_table.json")
CODE_POINTS = 0x110000

Bytes = NDArray[np.uint8]
_Step = dict[str, Any]  # of a normalizer

BOUNDARY = 1
_NOTHING = 0
_SPACE, _NEWLINE, _RETURN = b" \n\r"
_EMPTY_ROW, _BOUNDARY_ROW = range(2)
_FIRST_MARK = min(MARKS.encode())  # the marks sort after the whole alphabet


def fold(text: str) -> str:
    """Fold one text: `Łódź: 1½ km²` -> `lodz: 1 1/2 km2`"""
    return fold_batch([text])[1:-1].tobytes().decode()


def fold_batch(texts: Texts) -> Bytes:
    """Fold texts into one array of bytes, with `BOUNDARY` before, between and after them."""
    if not isinstance(texts, pa.Array | pa.ChunkedArray):
        texts = [text.encode(errors="ignore").decode() for text in texts]  # a lone surrogate has no UTF-8
    return _tidy_white_space(_separate_numbers(_apply_table(*text_buffers(texts))))


@dataclass(frozen=True)
class FoldingTable:
    """What each code point folds to."""

    unicode_version: str
    # Both map a result to its code points. A code point in neither folds to nothing.
    replaced: dict[str, list[range]]
    decomposed: dict[str, list[range]]  # those that tokenizer.json can leave to its NFKD step


@cache
def folding_table() -> FoldingTable:
    stored = json.loads(TABLE_FILE.read_bytes())
    replaced, decomposed = (
        {result: _parse_ranges(ranges) for result, ranges in stored[part].items()}
        for part in ("replaced", "decomposed")
    )
    return FoldingTable(stored["unicode_version"], replaced, decomposed)


def _parse_ranges(text: str) -> list[range]:
    """Parse hexadecimal ranges: `41 c0-c5` -> [range(0x41, 0x42), range(0xC0, 0xC6)]"""
    bounds = (part.split("-") for part in text.split())
    return [range(int(ends[0], 16), int(ends[-1], 16) + 1) for ends in bounds]


@dataclass(frozen=True)
class _Lookup:
    ascii: bytes  # for `bytes.translate`; the bytes of other characters become `_NOTHING`
    row_of: NDArray[np.uint16]  # for each code point, its row of `results`
    results: Ragged


@cache
def _lookup() -> _Lookup:
    table = folding_table()
    results = [b"", bytes([BOUNDARY])]
    row_of = np.full(CODE_POINTS, _EMPTY_ROW, np.uint16)
    for result, spans in (*table.replaced.items(), *table.decomposed.items()):
        for span in spans:
            row_of[span.start : span.stop] = len(results)
        results.append(result.encode())
    nothing = bytes([_NOTHING])
    ascii_results = b"".join(results[row] or nothing for row in row_of[:128]).ljust(256, nothing)
    data, offsets = text_buffers([result.decode() for result in results])
    return _Lookup(ascii_results, row_of, Ragged(data, offsets))


def _apply_table(data: Bytes, offsets: NDArray[np.int64]) -> Bytes:
    lookup = _lookup()
    folded: Bytes = np.frombuffer(bytearray(data.data).translate(lookup.ascii), np.uint8)
    after_return = np.flatnonzero(data[:-1] == _RETURN) + 1
    folded[np.setdiff1d(after_return[data[after_return] == _NEWLINE], offsets, assume_unique=True)] = _NOTHING

    starts = np.flatnonzero(data >= 0xC0)  # of the characters past ASCII
    rows = np.concatenate([np.full(len(offsets), _BOUNDARY_ROW), lookup.row_of[code_points(data, starts)]])
    results = lookup.results.take(rows)
    # What is inserted at one place keeps its order, so a boundary comes before its text's first character.
    folded = np.insert(folded, np.repeat(np.concatenate([offsets, starts]), results.lengths), results.ids)
    return _without(folded, folded == _NOTHING, start=0)


def _separate_numbers(text: Bytes) -> Bytes:
    """Turn marks into a space where two numbers meet, and remove the rest: `10~2~~3~` -> `10 23`

    Marks come singly, or two in a row where marked numbers meet.
    """
    marks = np.flatnonzero(text >= _FIRST_MARK)
    if len(marks) == 0:
        return text
    first = marks[text[marks - 1] < _FIRST_MARK]
    mark, following = text[first], text[first + 1]
    before, after = text[first - 1], text[first + 1 + (following >= _FIRST_MARK)]
    # A footnote after `1990.` must not read as a decimal.
    before_stop = text[first - 2 - (text[first - 2] >= _FIRST_MARK)]
    ends_number = _is_digit(before) | np.isin(before, list(b".,")) & _is_digit(before_stop)
    same_number = (following == mark) & (mark != ord(WHOLE_NUMBER))
    text[first[ends_number & _is_digit(after) & ~same_number]] = _SPACE
    return text[text < _FIRST_MARK]


def _is_digit(text: Bytes) -> NDArray[np.bool_]:
    return (text >= ord("0")) & (text <= ord("9"))


def _tidy_white_space(text: Bytes) -> Bytes:
    # Only a newline or a boundary sorts before the space.
    text = _without(text, (text[1:] == _SPACE) & (text[:-1] <= _SPACE), start=1)
    text = _without(text, (text[:-1] == _SPACE) & (text[1:] < _SPACE), start=0)
    newline = text == _NEWLINE
    return _without(text, newline[2:] & newline[1:-1] & newline[:-2], start=2)


def _without(text: Bytes, unwanted: NDArray[np.bool_], *, start: int) -> Bytes:
    if not unwanted.any():
        return text
    keep = np.ones(len(text), np.bool_)
    np.logical_not(unwanted, out=keep[start : start + len(unwanted)])
    return text[keep]


def _replace(pattern: str, content: str) -> _Step:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


DECOMPOSITION = [
    {"type": "NFKD"},
    {"type": "Lowercase"},
    _replace(r"[\x{300}-\x{36f}]", ""),
    _replace(r"\x{2044}", "/"),
    _replace(r"[^\x{0}-\x{7f}]", " "),
]
_NUMBERS = [
    _replace(f"{re.escape(SUPERSCRIPT * 2)}|{re.escape(SUBSCRIPT * 2)}", ""),
    _replace(f"(?<=[0-9]|[0-9][.,]|[0-9][{MARKS}][.,])[{MARKS}]+(?=[0-9])", " "),
    _replace(f"[{MARKS}]", ""),
]
_WHITE_SPACE = [
    _replace(" {2,}", " "),
    _replace(r"\A | \z| (?=\n)|(?<=\n) ", ""),
    _replace(r"\n{3,}", "\n\n"),
]


def normalizer_steps() -> list[_Step]:
    """Spell out the same folding as the normalizers of a tokenizer.json.

    One `Replace` for each result of the table would be hundreds of passes over every text. So the library's
    NFKD does the code points that it is known to get right, and sees no others.
    """
    table = folding_table()
    known = [span for part in (table.replaced, table.decomposed) for spans in part.values() for span in spans]
    marked: dict[str, list[range]] = defaultdict(list)
    for result, spans in table.decomposed.items():
        if result[0] in MARKS:
            marked[result[0]] += spans
    return [
        _replace(r"\r\n", "\n"),
        _replace(f"[^{_members(known)}]", ""),
        *(_replace(f"[{_members(spans)}]", result) for result, spans in table.replaced.items()),
        # `tokenizers` panics on inserting at a text's start. No mark is needed there: no number precedes.
        *(_replace(rf"(?=[{_members(spans)}])(?!\A)", mark) for mark, spans in marked.items()),
        *(_replace(f"(?<=[{_members(spans)}])", mark) for mark, spans in marked.items()),
        *DECOMPOSITION,
        *_NUMBERS,
        *_WHITE_SPACE,
    ]


def _members(spans: Iterable[range]) -> str:
    r"""Write the inside of a character class: [range(65, 66), range(66, 68)] -> `\x{41}-\x{43}`"""
    joined: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        touches = joined and joined[-1].stop == span.start
        joined.append(range(joined.pop().start if touches else span.start, span.stop))
    return "".join(rf"\x{{{s[0]:x}}}" + (rf"-\x{{{s[-1]:x}}}" if len(s) > 1 else "") for s in joined)
