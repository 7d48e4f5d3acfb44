"""Rewrite a tokenizer.json as one that gigatoken runs, or say why it would get wrong ids from it.

gigatoken refuses a vocabulary that lacks a byte, and a `Digits` pre-tokenizer. SmolLM2's has both.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import orjson
from tokenizers import pre_tokenizers

from corpusmill.core.byte_level import byte_characters
from corpusmill.tokens.cuts import Cuts, is_byte_level
from corpusmill.tokens.disputed import DISPUTED
from corpusmill.tokens.huggingface import missing_bytes, vocabulary_size

_NEVER_IN_UTF8 = {0xC0, 0xC1, *range(0xF5, 0x100)}
_COMMON_BYTES = {*b"\t\n\r", *range(0x20, 0x7F)}
_NFC_CHANGES_ASCII = "300-344 37E 1FEF 212A"  # accents that join ASCII, and signs that become it
_END_OF_NUMERALS = 0x20000  # Unicode has none in its later planes


@dataclass(frozen=True)
class FastDefinition:
    json: bytes
    is_byte_level: bool
    first_stand_in: int | None  # ids from here on stand for bytes that the real vocabulary lacks
    splits_numerals: bool  # whether the caller must make each of `numerals()` a text of its own
    disputed: str  # the characters that send a text to the reference, as `places_of` takes them
    cuts: Cuts


def fast_definition(hidden: dict[str, Any]) -> FastDefinition:
    """`hidden` comes from `hide_markers`, and is not changed."""
    parsed, size = dict(hidden), vocabulary_size(hidden)
    added = parsed["added_tokens"] = [token for token in parsed["added_tokens"] if not token["special"]]
    _check_added_tokens(parsed)
    _check_splitter(parsed)
    disputed = f"{DISPUTED} {_NFC_CHANGES_ASCII}" if _matched_after_nfc(parsed) else DISPUTED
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
        is_byte_level=is_byte_level(parsed),
        first_stand_in=size if stand_ins else None,
        splits_numerals=splits_numerals,
        disputed=disputed,
        cuts=cuts,
    )


def _check_added_tokens(parsed: dict[str, Any]) -> None:
    """gigatoken finds all added tokens in one pass over the raw text.

    `tokenizers` finds those marked `normalized` in a second pass, over the normalized text between the rest.
    """
    added = parsed["added_tokens"]
    if any(token["single_word"] for token in added):
        raise ValueError("it ignores an added token's `single_word`")
    if not is_byte_level(parsed):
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
    """A sample can miss this fault, as the two patterns agree on most words."""
    steps = (parsed.get("pre_tokenizer") or {}).get("pretokenizers", [])
    has_split = any(step["type"] == "Split" for step in steps)
    if has_split and any(step["type"] == "ByteLevel" and step.get("use_regex", True) for step in steps):
        raise ValueError("it ignores ByteLevel's `use_regex` after a Split")


def _splits_numerals(parsed: dict[str, Any]) -> bool:
    """Whether each numeral is a word, and GPT-2's pattern splits what lies between them."""
    match (parsed.get("pre_tokenizer") or {}).get("pretokenizers"):
        case [
            {"type": "Digits", "individual_digits": True},
            {"type": "ByteLevel", "add_prefix_space": False},
        ]:
            added = "".join(token["content"] for token in parsed["added_tokens"])
            return not parsed.get("normalizer") and all(c.isascii() or not c.isnumeric() for c in added)
    return False


def _stand_ins(parsed: dict[str, Any], first_id: int) -> dict[str, int]:
    """Entries for the missing bytes, if those are rare. Otherwise gigatoken would encode too little."""
    missing = missing_bytes(parsed) - _NEVER_IN_UTF8
    if missing & _COMMON_BYTES or not is_byte_level(parsed):
        return {}
    return {byte_characters()[byte]: token for token, byte in enumerate(sorted(missing), first_id)}


@cache
def numerals() -> str:
    """The characters past ASCII that `Digits` splits off, listed as `disputed.places_of` takes them."""
    codes = [*range(0x80, 0xD800), *range(0xE000, _END_OF_NUMERALS)]
    # With spaces between the characters, only a numeral can be a word of length one.
    words = pre_tokenizers.Digits(individual_digits=True).pre_tokenize_str(" ".join(map(chr, codes)))
    return " ".join(f"{ord(word):X}" for word, _ in words if len(word) == 1 and word != " ")
