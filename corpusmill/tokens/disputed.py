"""The characters on which gigatoken and `tokenizers` disagree, as they know different versions of Unicode.

Text that holds one goes to `tokenizers`. The tests sweep the code points, so an upgrade of either shows here.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from corpusmill.core.arrays import Texts, code_points, text_buffers

# The letters and digits that Unicode 17 added. Every word pattern tells them apart.
_NEW_LETTERS = """
    88F C5C CDC A7CE-A7CF A7D2 A7D4 A7F1 10940-10959 10EC5-10EC7 11DB0-11DDB 11DE0-11DE9 16EA0-16EB8
    16EBB-16ED3 16FF2-16FF6 187F8-187FF 18D09-18D1E 18D80-18DF2 1E6C0-1E6FF 2B73A-2B73F 2CEA2-2CEAD
    323B0-33479
"""
# Its marks and symbols, which some patterns tell apart.
_NEW_SIGNS = """
    1ACF-1AEB 20C1 2B96 FBC3-FBD2 FD90-FD91 FDC8-FDCE 10ED0-10ED8 10EFA-10EFB 11B60-11B67 1CCFA-1CCFC
    1CEBA-1CEF0 1F6D8 1F777-1F77A 1F8D0-1F8D8 1FA54-1FA57 1FA8A 1FA8E 1FAC8 1FACD 1FAEA 1FAEF 1FBFA
"""
# What NFC reorders or composes, and is newer than the normalizer of `tokenizers`.
_NEWLY_NORMALIZED = """
    7FD 897-89F 8CA-8D3 9FE C3C D3B-D3C EBA 1715 1ABF-1ACE 1DF6-1DFA A82C 105C0-105FF 10D24-10D27
    10D69-10D6D 10EAB-10EAC 10EFD-10EFF 10F46-10F50 10F82-10F85 11070 1133B 11380-113FF 1145E 11839-1183A
    11930-11943 119E0 11A34 11A47 11A99 11D42-11D45 11D97 11F41-11F42 16100-1613F 16D40-16D7F 16FF0-16FF1
    1E08F 1E130-1E136 1E2AE 1E2EC-1E2EF 1E4EC-1E4EF 1E5EE-1E5EF
"""
DISPUTED = _NEW_LETTERS + _NEW_SIGNS + _NEWLY_NORMALIZED

_BYTES_AT_ONCE = 1 << 18  # to stay in the processor's cache


def rows_with(characters: str, texts: Texts) -> NDArray[np.intp]:
    """The texts that hold any of `characters`, which is a list like those above."""
    data, offsets = text_buffers(texts)
    return np.unique(np.searchsorted(offsets, places_of(characters, data), side="right") - 1)


def places_of(characters: str, data: NDArray[np.uint8]) -> NDArray[np.intp]:
    """Where any of `characters` starts in UTF-8 text. None of them may be ASCII."""
    is_listed, may_start, lowest_first_byte = _tables(characters)
    found = [np.zeros(0, np.intp)]
    # Curly quotes and dashes are most of what English has past ASCII, and their second byte is 0x80.
    skips_quotes = not may_start[0x80::256].any()
    for start in range(0, len(data), _BYTES_AT_ONCE):
        part = data[start : start + _BYTES_AT_ONCE + 1]
        is_suspect = part[:-1] >= lowest_first_byte
        if skips_quotes:
            is_suspect &= part[1:] != 0x80
        places = start + np.flatnonzero(is_suspect)
        found.append(places[may_start[data[places].astype(np.uint16) << 8 | data[places + 1]]])
    places = np.concatenate(found)
    return places[is_listed[code_points(data, places)]]


@cache
def _tables(characters: str) -> tuple[NDArray[np.bool_], NDArray[np.bool_], int]:
    """By code point, by the first two bytes as a number, and the lowest first byte."""
    is_listed, may_start = np.zeros(0x110000, np.bool_), np.zeros(1 << 16, np.bool_)
    for span in characters.split():
        first, _, last = span.partition("-")
        codes = int(first, 16), int(last or first, 16)
        low, high = (int.from_bytes(chr(code).encode()[:2]) for code in codes)
        is_listed[codes[0] : codes[1] + 1] = may_start[low : high + 1] = True
    return is_listed, may_start, int(may_start.argmax()) >> 8
