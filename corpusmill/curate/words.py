"""The word splitter is in `corpusmill.core.words`."""

from corpusmill.core.ngrams import MULTIPLIER, Hashes
from corpusmill.core.words import Words, ranks_within, words_of

__all__ = ["MULTIPLIER", "Hashes", "Words", "ranks_within", "words_of"]
