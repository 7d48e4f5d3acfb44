"""A bundle as a tokenizer.json, with the frozen table spelled out as the library's own normalizers.

One `Replace` for each result of the table would be hundreds of passes over every text. So the library's
NFKD does the code points that it is known to get right, and sees no others.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from corpusmill.ascii.alphabet import MARKS, SUBSCRIPT, SUPERSCRIPT
from corpusmill.ascii.table import folding_table
from corpusmill.ascii.vocabulary import Vocabulary

Step = dict[str, Any]


def _replace(pattern: str, content: str) -> Step:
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


def tokenizer_definition(vocabulary: Vocabulary) -> dict[str, Any]:
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        # Special tokens are plain entries. As added tokens, they would match a `<bos>` typed in a text.
        "added_tokens": [],
        "normalizer": {"type": "Sequence", "normalizers": _folding_steps()},
        "pre_tokenizer": {
            "type": "Split",
            "pattern": {"Regex": "[a-z]+"},
            "behavior": "Isolated",
            "invert": False,
        },
        "post_processor": None,
        "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "unk_token": "<unk>", "vocab": vocabulary.ids, "merges": vocabulary.merges},
    }


def _folding_steps() -> list[Step]:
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
    r"""The inside of a character class: [range(65, 66), range(66, 68)] -> `\x{41}-\x{43}`"""
    joined: list[range] = []
    for span in sorted(spans, key=lambda span: span.start):
        touches = joined and joined[-1].stop == span.start
        joined.append(range(joined.pop().start if touches else span.start, span.stop))
    return "".join(rf"\x{{{s[0]:x}}}" + (rf"-\x{{{s[-1]:x}}}" if len(s) > 1 else "") for s in joined)
