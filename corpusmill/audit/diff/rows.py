"""Match the rows of two versions by 64-bit keys, repeats counted, and word the result."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import xxhash
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids

Keys: TypeAlias = NDArray[np.uint64]
Example: TypeAlias = tuple[str, str]  # where it came from, and its text

_EXAMPLE_CHARACTERS = 70
_CONTEXT_CHARACTERS = 20


def keys_of(values: NDArray[Any], starts: Ids, ends: Ids) -> Keys:
    flat = np.ascontiguousarray(values).data
    bounds = zip(starts.tolist(), ends.tolist(), strict=True)
    return np.fromiter(
        (xxhash.xxh3_64_intdigest(flat[start:end]) for start, end in bounds), np.uint64, len(starts)
    )


def surplus(keys: Keys, others: Keys) -> NDArray[np.intp]:
    """The rows of `keys` left once each of `others` has cancelled one: [5, 7, 5], [5] -> [1, 2]"""
    order = np.argsort(keys, kind="stable")
    ours, theirs = keys[order], np.sort(others)
    repeat = np.arange(len(ours)) - np.searchsorted(ours, ours)
    return np.sort(order[repeat >= np.searchsorted(theirs, ours, "right") - np.searchsorted(theirs, ours)])


@dataclass(frozen=True)
class Change:
    removed: NDArray[np.intp]
    added: NDArray[np.intp]
    common: int
    same_order: bool

    @classmethod
    def between(cls, old: Keys, new: Keys) -> "Change":
        removed = surplus(old, new)
        return cls(removed, surplus(new, old), len(old) - len(removed), np.array_equal(old, new))

    def __str__(self) -> str:
        if len(self.removed) or len(self.added):
            return f"{len(self.added):,} added, {len(self.removed):,} removed, {self.common:,} in both"
        return f"the same {self.common:,}" + ("" if self.same_order else ", in another order")

    def examples(
        self, old: Callable[[int], Example], new: Callable[[int], Example], count: int
    ) -> Iterator[str]:
        removed = [old(row) for row in self.removed[:count].tolist()]
        added = [new(row) for row in self.added[:count].tolist()]
        yield from _excerpts("-", removed, added)
        yield from _excerpts("+", added, removed)


def place_of(file: str, line: int) -> str:
    return f"{file}:{line}" if line else file


def _excerpts(sign: str, examples: Sequence[Example], others: Sequence[Example]) -> Iterator[str]:
    """An edited document is shown from just before the edit."""
    for place, text in examples:
        other = dict(others).get(place, text)
        alike = len(os.path.commonprefix([text, other])) if other != text else 0  # noqa: RUF071
        start = max(0, alike - _CONTEXT_CHARACTERS)
        end = start + _EXAMPLE_CHARACTERS
        yield f"  {sign} {place}  {'...' * (start > 0)}{text[start:end]}{'...' * (end < len(text))}"
