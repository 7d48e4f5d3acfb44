"""Count unknown tokens: text that a tokenizer has no entries for, and that a model would never see."""

from collections.abc import Iterable

import numpy as np

from corpusmill.core.arrays import Ids
from corpusmill.core.errors import warn
from corpusmill.tokens.tokenizer import MOST_UNKNOWN, Tokenizer


def unknown_tokens(tokenizer: Tokenizer, parts: Iterable[Ids], setting: str) -> int:
    """The count in all of an artifact's ids, with a warning if it is high. `setting` names the tokenizer."""
    unknown = total = 0
    for ids in parts:
        unknown, total = unknown + count_unknown(tokenizer, ids), total + ids.size
    warn_of_unknown(tokenizer, unknown, total, setting)
    return unknown


def count_unknown(tokenizer: Tokenizer, ids: Ids) -> int:
    return 0 if tokenizer.unknown_id is None else int(np.count_nonzero(ids == tokenizer.unknown_id))


def warn_of_unknown(tokenizer: Tokenizer, unknown: int, total: int, setting: str) -> None:
    if unknown > MOST_UNKNOWN * total:
        warn(
            f"{setting} is {tokenizer.path}, which has no entries for some of this text: "
            f"{unknown / total:.1%} of the tokens ({unknown:,} of {total:,}) are its unknown token. "
            "Name a tokenizer that knows the script, or train one with the `tokenizer` section."
        )
