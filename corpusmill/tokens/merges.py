"""Learn the merges of a byte-level BPE from a snapshot: count its words, and then merge their bytes."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from corpusmill.core import merging
from corpusmill.core.arrays import Ragged, text_buffers
from corpusmill.core.byte_level import byte_characters
from corpusmill.core.errors import warn
from corpusmill.core.snapshots import Piece, Snapshot
from corpusmill.core.word_counts import WordCounts, sum_word_counts
from corpusmill.tokens.split_words import count_words, mark_share

ALPHABET = sorted(byte_characters())  # in the order of their ids, which decides ties
_MANY_MARKS = 0.02  # of the characters; Hindi has about 0.3


def learn_merges(
    text: Snapshot, count: int, split: str, once_read: Callable[[], object]
) -> tuple[list[merging.Merge], NDArray[np.int64]]:
    """Up to `count` merges, and how often the text has each token: `ALPHABET`'s, and then the merges'.

    Reading takes every core, and the rest only one. `once_read` is called between the two.
    """

    def parts() -> Iterator[WordCounts]:
        yield from text.map(partial(_words_of, split), "words")
        once_read()

    counted = sum_word_counts(parts())
    if split != "o200k" and (share := mark_share(counted)) > _MANY_MARKS:
        warn(
            f"params.yaml: tokenizer.split is {split}, which never joins a letter to a vowel sign or another "
            f"combining mark, and those are about {share:.0%} of this text. Set tokenizer.split to o200k."
        )
    data, offsets = text_buffers(counted.words)
    token_of_byte = bytes(map(ALPHABET.index, byte_characters()))
    words = Ragged(np.frombuffer(data.tobytes().translate(token_of_byte), np.uint8), offsets)
    learned = merging.learn(words, counted.counts, alphabet=ALPHABET, wanted=count)
    return learned.merges, learned.token_counts


def _words_of(split: str, piece: Piece) -> WordCounts:
    return count_words(piece.texts(), split)
