"""Edited copies of documents, with their exact Jaccard similarity, to judge near-duplicate removal."""

import random
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

_UNSPACED = "\u3041-\u30ff\u4e00-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+")


@dataclass(frozen=True)
class Score:
    alike: int  # copies with a similarity of 0.9 or more
    alike_dropped: int
    unlike: int  # copies under 0.5
    unlike_dropped: int

    def __str__(self) -> str:
        return (
            f"{self.alike_dropped} of {self.alike} at Jaccard 0.9 or more, "
            f"{self.unlike_dropped} of {self.unlike} under 0.5"
        )


def plant_copies(texts: Sequence[str], seed: int = 0) -> list[str]:
    """A copy of each text, with in turn a new byline, changed words or a cut ending, from slight to heavy."""
    chance = random.Random(seed)
    copies = []
    for index, text in enumerate(texts):
        words = text.split(" ")
        if index % 3 == 0:
            words.insert(0, f"By Reporter {index}, Staff Writer | Updated {chance.randint(1, 28)} May\n")
        elif index % 3 == 1:
            for _ in range(chance.choice([1, 1 + int(len(words) * chance.uniform(0, 0.2))])):
                words[chance.randrange(len(words))] = f"word{chance.randrange(10**6)}"
        else:
            words = [text[: 1 + int(len(text) * chance.uniform(0.25, 1))]]
        copies.append(" ".join(words))
    return copies


def exact_jaccard(first: str, second: str, size: int = 5) -> float | None:
    """Of the sets of word n-grams, in plain Python. None if a text is too short to have any."""
    one, other = _shingles(first, size), _shingles(second, size)
    shared = len(one & other)
    return shared / (len(one) + len(other) - shared) if one and other else None


def score(similarities: Sequence[float | None], dropped: Collection[int]) -> Score:
    """`dropped` has the indexes of the copies that were removed."""
    judged = [(value, index in dropped) for index, value in enumerate(similarities) if value is not None]
    alike = [gone for value, gone in judged if value >= 0.9]
    unlike = [gone for value, gone in judged if value < 0.5]
    return Score(len(alike), sum(alike), len(unlike), sum(unlike))


def _shingles(text: str, size: int) -> set[tuple[str, ...]]:
    words = _WORD.findall(text.lower())
    return set(zip(*(words[start:] for start in range(size)), strict=False))
