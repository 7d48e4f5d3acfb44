"""The frozen folding table. It is read from a file, so that no Python upgrade changes a vocabulary."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

TABLE_FILE = Path(__file__).with_name("folding_table.json")
CODE_POINTS = 0x110000


@dataclass(frozen=True)
class Table:
    unicode_version: str
    # Both map a result to its code points. A code point in neither folds to nothing.
    replaced: dict[str, list[range]]
    decomposed: dict[str, list[range]]  # those that tokenizer.json can leave to its NFKD step


@cache
def folding_table() -> Table:
    stored = json.loads(TABLE_FILE.read_bytes())
    replaced, decomposed = (
        {result: _parse_ranges(ranges) for result, ranges in stored[part].items()}
        for part in ("replaced", "decomposed")
    )
    return Table(stored["unicode_version"], replaced, decomposed)


def _parse_ranges(text: str) -> list[range]:
    """`41 c0-c5` -> [range(0x41, 0x42), range(0xC0, 0xC6)]"""
    bounds = (part.split("-") for part in text.split())
    return [range(int(ends[0], 16), int(ends[-1], 16) + 1) for ends in bounds]
