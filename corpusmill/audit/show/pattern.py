"""The text to find, as a pattern over bytes that both Arrow's and Python's engine read alike."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.core.arrays import to_numpy

Span = tuple[int, int, int]  # a row, and the bytes of it from start to stop


@dataclass(frozen=True)
class Pattern:
    regex: str

    @classmethod
    def of(cls, text: str, *, ignore_case: bool) -> "Pattern":
        """Any run of white space matches any other. That at the ends is left out."""

        def character(letter: str) -> str:
            forms = sorted({letter, letter.lower(), letter.upper()}) if ignore_case else [letter]
            escaped = ("".join(f"\\x{byte:02x}" for byte in form.encode()) for form in forms)
            return f"(?:{'|'.join(escaped)})"

        # With the spaces of Unicode that pages and word processors use: no-break, en to hair, and CJK.
        space = r"(?:[ \t\n\v\f\r]|\xc2\xa0|\xe2\x80[\x80-\x8a\xa8\xa9\xaf]|\xe3\x80\x80)+"
        words = re.split("[ \t\n\v\f\r\xa0\u2000-\u200a\u2028\u2029\u202f\u3000]+", text)
        return cls(space.join("".join(map(character, word)) for word in words if word))

    def search(self, rows: pa.Array, limit: int) -> tuple[int, list[Span]]:
        """How often it occurs in an array of bytes, and the first places."""
        counts = to_numpy(pc.count_substring_regex(rows, self.regex))
        return int(counts.sum()), list(islice(self._spans(rows, np.flatnonzero(counts).tolist()), limit))

    def _spans(self, rows: pa.Array, matching: list[int]) -> Iterator[Span]:
        for row in matching:
            for match in re.finditer(self.regex.encode(), rows[row].as_py()):
                yield row, match.start(), match.end()
