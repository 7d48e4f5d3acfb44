"""Find what gigatoken would get wrong: in a tokenizer's definition, and in a text."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import NDArray
from tokenizers import pre_tokenizers

from corpusmill.bpe.tokenizer_json import byte_characters, missing_bytes, vocabulary_size
from corpusmill.core.arrays import Ids, Texts, code_points, text_buffers, texts_from

# A space that follows no white space. The bytes listed are those that can end white space in UTF-8.
_BEFORE_SPACE = rb"(?<![\x00-\x20\x80-\x8e\x9f\xa0\xa8\xa9\xaf]) "
_HAN = rb"[\xe5-\xe9][\x80-\xbf]{2}"
_AFTER_WORD = rb"(?:(?<=[A-Za-z0-9])|(?<=%b))(?:[\n,.\"]|%b)" % (_HAN, "，|。|、".encode())
_BEFORE_NUMBER = rb"(?<=[A-Za-z])[0-9]"

# The two libraries know different versions of Unicode, so text with one of the characters below goes to
# `tokenizers`. The tests sweep the code points, and show when an upgrade of either changes the lists.
#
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
_DISPUTED = _NEW_LETTERS + _NEW_SIGNS + _NEWLY_NORMALIZED

_BYTES_AT_ONCE = 1 << 18  # to stay in the processor's cache

_NEVER_IN_UTF8 = {0xC0, 0xC1, *range(0xF5, 0x100)}
_COMMON_BYTES = {*b"\t\n\r", *range(0x20, 0x7F)}
_NFC_CHANGES_ASCII = "300-344 37E 1FEF 212A"  # accents that join ASCII, and signs that become it
_END_OF_NUMERALS = 0x20000  # Unicode has none in its later planes


@dataclass(frozen=True)
class FastDefinition:
    """A tokenizer.json as gigatoken runs it, and what its caller must do about the differences."""

    json: bytes
    is_byte_level: bool
    first_stand_in: int | None  # ids from here on stand for bytes that the real vocabulary lacks
    splits_numerals: bool  # whether the caller must make each of `numerals()` a text of its own
    disputed: str  # the characters that send a text to the reference, as `places_of` takes them
    cuts: "Cuts"


def fast_definition(hidden: dict[str, Any]) -> FastDefinition:
    """Rewrite a definition from `hide_markers` for gigatoken. Raise `ValueError` if its ids would differ.

    gigatoken refuses a vocabulary that lacks a byte, and a `Digits` pre-tokenizer. SmolLM2's has both.
    """
    parsed, size = dict(hidden), vocabulary_size(hidden)
    added = parsed["added_tokens"] = [token for token in parsed["added_tokens"] if not token["special"]]
    _check_added_tokens(parsed)
    _check_splitter(parsed)
    disputed = f"{_DISPUTED} {_NFC_CHANGES_ASCII}" if _matched_after_nfc(parsed) else _DISPUTED
    splits_numerals = _splits_numerals(parsed)
    if splits_numerals:
        parsed["pre_tokenizer"] = parsed["pre_tokenizer"]["pretokenizers"][1]
    cuts = Cuts(parsed)
    if splits_numerals:  # text is split at an added token, as `Digits` splits it at a digit
        vocab = parsed["model"]["vocab"]
        added += [{"id": vocab[digit], "content": digit, "special": False} for digit in "0123456789"]
    stand_ins = _stand_ins(parsed, size)
    if stand_ins:
        parsed["model"] = parsed["model"] | {"vocab": parsed["model"]["vocab"] | stand_ins}
    return FastDefinition(
        json=orjson.dumps(parsed),
        is_byte_level=_is_byte_level(parsed),
        first_stand_in=size if stand_ins else None,
        splits_numerals=splits_numerals,
        disputed=disputed,
        cuts=cuts,
    )


def _is_byte_level(parsed: dict[str, Any]) -> bool:
    """Tell a byte-level BPE from one with byte fallback, which merges across words and can't be cut."""
    return "merges" in parsed["model"] and not parsed["model"].get("byte_fallback")


def _check_added_tokens(parsed: dict[str, Any]) -> None:
    """Refuse added tokens that gigatoken would match elsewhere than `tokenizers` does.

    gigatoken finds them all in one pass over the raw text. `tokenizers` finds those marked `normalized` in a
    second pass, over the normalized text between the rest.
    """
    added = parsed["added_tokens"]
    if any(token["single_word"] for token in added):
        raise ValueError("it ignores an added token's `single_word`")
    if not _is_byte_level(parsed):
        return
    if not all(map(str.isascii, _matched_after_nfc(parsed))):
        raise ValueError("it ignores `normalized` on an added token that is not ASCII")
    first_pass = {token["content"] for token in added if not token["normalized"]}
    beginnings = {name[:end] for name in first_pass for end in range(1, len(name))}
    for name in (token["content"] for token in added if token["normalized"]):
        ends_in_another = any(name[start:] in beginnings for start in range(1, len(name)))
        if ends_in_another or any(other in name for other in first_pass):
            raise ValueError(f"the added token {name!r} is `normalized`, and can overlap one that is not")


def _matched_after_nfc(parsed: dict[str, Any]) -> list[str]:
    if "NFC" not in str(parsed.get("normalizer")):
        return []
    return [token["content"] for token in parsed["added_tokens"] if token["normalized"]]


def _check_splitter(parsed: dict[str, Any]) -> None:
    """Refuse two word patterns in a row. A sample can miss this fault, as they agree on most words."""
    steps = (parsed.get("pre_tokenizer") or {}).get("pretokenizers", [])
    has_split = any(step["type"] == "Split" for step in steps)
    if has_split and any(step["type"] == "ByteLevel" and step.get("use_regex", True) for step in steps):
        raise ValueError("it ignores ByteLevel's `use_regex` after a Split")


def _splits_numerals(parsed: dict[str, Any]) -> bool:
    """Return whether each numeral is a word, and GPT-2's pattern splits what lies between them."""
    match (parsed.get("pre_tokenizer") or {}).get("pretokenizers"):
        case [
            {"type": "Digits", "individual_digits": True},
            {"type": "ByteLevel", "add_prefix_space": False},
        ]:
            added = "".join(token["content"] for token in parsed["added_tokens"])
            return not parsed.get("normalizer") and all(c.isascii() or not c.isnumeric() for c in added)
    return False


def _stand_ins(parsed: dict[str, Any], first_id: int) -> dict[str, int]:
    """Make entries for the missing bytes if those are rare. Otherwise gigatoken would encode too little."""
    missing = missing_bytes(parsed) - _NEVER_IN_UTF8
    if missing & _COMMON_BYTES or not _is_byte_level(parsed):
        return {}
    return {byte_characters()[byte]: token for token, byte in enumerate(sorted(missing), first_id)}


@cache
def numerals() -> str:
    """List the characters past ASCII that `Digits` splits off, as `places_of` takes them."""
    codes = [*range(0x80, 0xD800), *range(0xE000, _END_OF_NUMERALS)]
    # With spaces between the characters, only a numeral can be a word of length one.
    words = pre_tokenizers.Digits(individual_digits=True).pre_tokenize_str(" ".join(map(chr, codes)))
    return " ".join(f"{ord(word):X}" for word, _ in words if len(word) == 1 and word != " ")


class Cuts:
    """The places where a text can be cut, so that its fragments encode to the ids of the whole.

    The rules hold for every word pattern that gigatoken knows. No pattern looks behind, and none looks past
    the end of a word unless that word is white space.
    """

    def __init__(self, parsed: dict[str, Any]) -> None:
        """Take a tokenizer.json with only the added tokens that a text can spell."""
        splitter = parsed.get("pre_tokenizer") or {}
        steps = splitter.get("pretokenizers", [splitter])
        patterns = [step["pattern"].get("Regex", "") for step in steps if step.get("type") == "Split"]
        adds_space = any(step.get("add_prefix_space") for step in steps)
        rules = [_BEFORE_SPACE] if adds_space else [_BEFORE_SPACE, _AFTER_WORD, _BEFORE_NUMBER]
        self._word_end = re.compile(b"|".join(rules)) if _is_byte_level(parsed) else None

        # The kinds of character of which any run is one word, wherever in the run a text starts.
        self.run_kinds = {"letter", "sign"} if patterns else {"letter", "sign", "number", "space"}
        if adds_space or not self._word_end or len(patterns) > 1 or r"\p{Lu}" in "".join(patterns):
            self.run_kinds.clear()
        if any(token["lstrip"] or token["rstrip"] for token in parsed["added_tokens"]):
            self.run_kinds.discard("space")

        added = [token["content"].encode() for token in parsed["added_tokens"]]
        self._added = re.compile(b"|".join(map(re.escape, added))) if added else None
        self._longest_added = max(map(len, added), default=0)

    def fragments(self, texts: pa.Array, size: int) -> tuple[pa.Array, Ids]:
        """Cut each text about every `size` bytes, where it can be cut. The result is as of `cut_at`."""
        if self._word_end is None:
            return texts, np.arange(len(texts) + 1)
        data, offsets = text_buffers(texts)
        places = []
        for row in np.flatnonzero(np.diff(offsets) > size).tolist():
            text, place = data[offsets[row] : offsets[row + 1]].data, 0
            while place := self._first_cut(self._word_end.finditer(text, place + size), text):
                places.append(offsets[row] + place)
        return cut_at(texts, np.array(places, np.int64))

    def _first_cut(self, word_ends: Iterator[re.Match[bytes]], text: memoryview) -> int:
        """Return the first word end that is near no added token, or 0 if there is none."""
        reach = self._longest_added
        for place in map(re.Match.start, word_ends):
            if self._added is None or not self._added.search(text, max(0, place - reach), place + reach):
                return place
        return 0

    def is_inside_word(self, stretch: bytes) -> bool:
        """Return whether a text that starts in the middle of `stretch` gets the same words from there on."""
        text = stretch.decode(errors="ignore")  # its ends may be parts of characters
        kinds = set(map(_kind, set(text)))
        return (
            len(kinds) == 1
            and kinds <= self.run_kinds
            and unicodedata.is_normalized("NFC", text)
            and not (self._added and (self._added.search(stretch) or 2 * self._longest_added > len(stretch)))
        )


def _kind(character: str) -> str | None:
    if character in " \t\r\n":
        return "space"
    return {"L": "letter", "N": "number", "P": "sign", "S": "sign"}.get(unicodedata.category(character)[0])


def cut_at(texts: pa.Array, places: Ids) -> tuple[pa.Array, Ids]:
    """Cut at sorted places in the texts' bytes. Return the fragments, and the offsets of each text's."""
    if len(places) == 0:
        return texts, np.arange(len(texts) + 1)
    data, offsets = text_buffers(texts)
    places = places[places < len(data)]
    bounds = np.insert(offsets, np.searchsorted(offsets, places, side="right"), places)
    return texts_from(data, bounds), np.arange(len(offsets)) + np.searchsorted(places, offsets)


def rows_with(characters: str, texts: Texts) -> NDArray[np.intp]:
    """Find the texts that hold any of `characters`, which are hexadecimal code points and ranges."""
    data, offsets = text_buffers(texts)
    return np.flatnonzero(np.diff(np.searchsorted(places_of(characters, data), offsets)))


def places_of(characters: str, data: NDArray[np.uint8]) -> NDArray[np.intp]:
    """Find where any of `characters` starts in UTF-8 text. None of them may be ASCII."""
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
    """Return a table of the characters by code point, one by their first two bytes, and the lowest byte."""
    is_listed, may_start = np.zeros(0x110000, np.bool_), np.zeros(1 << 16, np.bool_)
    for span in characters.split():
        first, _, last = span.partition("-")
        codes = int(first, 16), int(last or first, 16)
        low, high = (int.from_bytes(chr(code).encode()[:2]) for code in codes)
        is_listed[codes[0] : codes[1] + 1] = may_start[low : high + 1] = True
    return is_listed, may_start, int(may_start.argmax()) >> 8
