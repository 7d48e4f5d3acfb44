"""A bundle's tokens and ids, which follow from its merges alone, and the form they take in vocab.json."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from corpusmill.ascii.alphabet import DIGITS, LETTERS, NEWLINE, PUNCTUATION, SPACE
from corpusmill.core.merging import Merge

SPECIAL_TOKENS = ("<pad>", "<bos>", "<eos>", "<unk>")
_FIXED_TOKENS = (*SPECIAL_TOKENS, SPACE, NEWLINE, *DIGITS, *PUNCTUATION)

FIRST_LETTER_ID = len(_FIXED_TOKENS)
MIN_SIZE = FIRST_LETTER_ID + len(LETTERS)


@dataclass(frozen=True)
class Vocabulary:
    merges: tuple[Merge, ...]

    def __len__(self) -> int:
        return MIN_SIZE + len(self.merges)

    @cached_property
    def tokens(self) -> tuple[str, ...]:
        return (*_FIXED_TOKENS, *sorted([*LETTERS, *(left + right for left, right in self.merges)]))

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: index for index, token in enumerate(self.tokens)}

    def as_json(self) -> dict[str, Any]:
        return {
            "token_to_id": self.ids,
            "id_to_token": {str(index): token for index, token in enumerate(self.tokens)},
            "special_tokens": SPECIAL_TOKENS,
            "space_token": SPACE,
            "newline_token": NEWLINE,
            "merges": self.merges,
        }


def parse_vocabulary(definition: bytes) -> Vocabulary:
    """Read the bytes of a vocab.json. A `ValueError` says what is wrong with them."""
    try:
        stored = json.loads(definition)
        vocabulary = Vocabulary(tuple((left, right) for left, right in stored["merges"]))
        pieces = set(LETTERS)
        for left, right in vocabulary.merges:
            if left not in pieces or right not in pieces or left + right in pieces:
                raise ValueError(
                    f"the merge of {left!r:.40} and {right!r:.40} makes no new piece from known ones"
                )
            pieces.add(left + right)
        if stored["token_to_id"] != vocabulary.ids:
            raise ValueError("token_to_id does not follow from its merges")
    except (KeyError, TypeError, RecursionError):
        raise ValueError("it needs token_to_id, and merges as a list of pairs") from None
    return vocabulary
