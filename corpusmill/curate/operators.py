"""Spell operators as words, so that code and sums that differ only in them are not near copies.

`a+b` and `a + b` both become `a d b`. A mark with a space on one side only is markup or punctuation, as in
`a **bold** word`, and so is one at either end of a line. A minus between operands can't be told from a
hyphen, so it gets no word. `a - b` still differs from the others, since every other operator has one.
"""

import numpy as np
import pyarrow as pa

from corpusmill.core.arrays import text_buffers, texts_from
from corpusmill.core.words import ascii_digits, ascii_letters, inserted

_ASCII_OPERATORS = b"!%&*+/<=>^|~"
_SPACE = ord(" ")
_MAY_START_OPERATOR = np.array([byte in _ASCII_OPERATORS + b"-\xc2\xc3\xe2" for byte in range(256)])
_LETTERS = np.array([ord("m") + byte % 14 for byte in range(256)], np.uint8)
_LETTERS[list(_ASCII_OPERATORS)] = list(b"abcedfghijkl")
_LATIN_OPERATORS = [int.from_bytes(sign.encode()) for sign in "¬±×÷"]
_MATHEMATICAL_OPERATORS = range(0xE288, 0xE28C)  # how U+2200 to U+22FF start in UTF-8
_IS_OPERAND = np.array(
    [byte > 127 or chr(byte).isalnum() or chr(byte) in "_()[]'\"-$" for byte in range(256)]
)


def spell_operators(texts: pa.Array) -> pa.Array:
    data, offsets = text_buffers(texts)
    # Line breaks around each text keep its neighbours from counting as operands.
    data = inserted(data, np.repeat(offsets, 2), "\n").copy()
    offsets = offsets + 2 * np.arange(len(offsets))
    is_common = (data <= _SPACE) | ascii_letters(data) | ascii_digits(data)
    marks = np.flatnonzero(~(is_common | (data == ord(".")) | (data == ord(","))))
    marks = marks.compress(_MAY_START_OPERATOR.take(data.take(marks)))
    first, pair = data[marks], data[marks].astype(np.int32) << 8 | data[marks + 1]
    long, latin = np.isin(pair, _MATHEMATICAL_OPERATORS), np.isin(pair, _LATIN_OPERATORS)
    whole = marks[long | latin | (first < 128) & (first != ord("-"))]
    places = np.sort(np.concatenate([whole, marks[long | latin] + 1, marks[long] + 2]))
    starts, ends = places[np.diff(places, prepend=-2) > 1], places[np.diff(places, append=len(data)) > 1] + 1
    spaced = data[starts - 1] == _SPACE
    between = _IS_OPERAND[data[starts - 1 - spaced]] & _IS_OPERAND[data[ends + spaced]]
    between &= spaced == (data[ends] == _SPACE)
    # The sign of a number, as in `x = -1`.
    minus = marks[first == ord("-")]
    signs = minus[np.isin(data[minus - 1], list(b" (=[")) & (data[minus + 1] - np.uint8(ord("0")) < 10)]
    places = np.concatenate([places[np.repeat(between, ends - starts)], signs])
    data[places] = _LETTERS[data[places]]
    edges = np.sort(np.concatenate([starts[between], ends[between], signs]))
    return texts_from(inserted(data, edges, " "), offsets + np.searchsorted(edges, offsets))
