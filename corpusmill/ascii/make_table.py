"""Freeze the folding rules as a table, one code point at a time: `python -m corpusmill.ascii.make_table`.

Nothing else runs this module. A new table changes the ids of every existing bundle's texts.
"""

import re
import unicodedata
from collections import defaultdict
from itertools import groupby
from typing import Any

import orjson
from tokenizers import Tokenizer

from corpusmill.ascii.folding import (
    ALPHABET,
    CODE_POINTS,
    DECOMPOSITION,
    MARKS,
    SUBSCRIPT,
    SUPERSCRIPT,
    TABLE_FILE,
    WHOLE_NUMBER,
)
from corpusmill.core.errors import CorpusmillError, run_for_user
from corpusmill.core.files import write_json

UNICODE_VERSION = "14.0.0"  # Python 3.11's

_SOURCES_OF = {
    "\n": "\r\x85\u2028\u2029",
    # Decomposed, `™` would add `tm` to the word before it, and `≠` would become `=`.
    " ": "\t\v\f™℠🅪🅫🅬≠≮≯",
    "'": "‘’‚‛‹›❛❜❟❮❯`´ʹʻʼʽʾʿˈˊˋ՚′‵Ꞌꞌ",
    '"': "“”„‟«»❝❞❠⹂〝〞〟🙶🙷🙸ʺˮ″‶",
    "-": "−˗⁓",
    "/": "⁄",
    "(": "[{<【〈《「『〔〖",
    ")": "]}>】〉》」』〕〗",
    "ae": "æ",
    "oe": "œ",
    "o": "ø",
    "d": "ðđ",
    "th": "þ",
    "l": "ł",
    "h": "ħ",
    "i": "ı",
}
_CHOSEN = {source: result for result, sources in _SOURCES_OF.items() for source in sources}


def fold_character(character: str) -> str:
    """Fold one character by the rules: `É` -> `e`, `½` -> `|1/2|`"""
    folded = re.sub(" +", " ", _spell(character))
    if unicodedata.category(character) != "No" or not re.search("[0-9]", folded):
        return folded
    style = unicodedata.decomposition(character).split()[0]
    mark = {"<super>": SUPERSCRIPT, "<sub>": SUBSCRIPT}.get(style, WHOLE_NUMBER)
    return mark + folded + mark


def _spell(character: str) -> str:
    if character in ALPHABET or character in _CHOSEN:
        return _CHOSEN.get(character, character)
    category = unicodedata.category(character)
    if category[0] in "CM":
        return ""
    if category == "Pd":
        return "-"
    # One step of decomposition at a time, so that a chosen character is seen at any depth.
    codes = [code for code in unicodedata.decomposition(character).split() if not code.startswith("<")]
    parts = "".join(chr(int(code, 16)) for code in codes) or character.casefold()
    return " " if parts == character else "".join(map(_spell, parts))


def make_table() -> dict[str, Any]:
    """Fold every code point, and set apart the ones that the NFKD of `tokenizers` folds alike."""
    model = {"type": "BPE", "vocab": {}, "merges": []}
    steps = {"type": "Sequence", "normalizers": DECOMPOSITION}
    decompose = Tokenizer.from_buffer(orjson.dumps({"normalizer": steps, "model": model})).normalizer
    replaced: dict[str, list[int]] = defaultdict(list)
    decomposed: dict[str, list[int]] = defaultdict(list)
    for code in range(CODE_POINTS):
        if result := fold_character(chr(code)):
            same = result != " " and result.strip(MARKS) == re.sub(
                " +", " ", decompose.normalize_str(chr(code))
            )
            (decomposed if same else replaced)[result].append(code)
    return {
        "unicode_version": unicodedata.unidata_version,
        "replaced": {result: _format_ranges(codes) for result, codes in sorted(replaced.items())},
        "decomposed": {result: _format_ranges(codes) for result, codes in sorted(decomposed.items())},
    }


def _format_ranges(codes: list[int]) -> str:
    """Write code points as ranges: [0x41, 0xC0, 0xC1, 0xC2] -> `41 c0-c2`"""
    runs = ([code for _, code in run] for _, run in groupby(enumerate(codes), lambda at: at[1] - at[0]))
    return " ".join(f"{run[0]:x}" if len(run) == 1 else f"{run[0]:x}-{run[-1]:x}" for run in runs)


def main() -> None:
    if unicodedata.unidata_version != UNICODE_VERSION:
        raise CorpusmillError(
            f"This Python has Unicode {unicodedata.unidata_version}, and the table is of {UNICODE_VERSION}. "
            "Run this with Python 3.11."
        )
    write_json(TABLE_FILE, make_table())


if __name__ == "__main__":
    run_for_user(main)
