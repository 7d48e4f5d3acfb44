"""Keep scored text out of training. The test is on words and not on ids, so it suits every tokenizer."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids, Texts, as_text_array, to_arrow
from corpusmill.core.ngrams import NGRAM, NgramIndex, ngram_hashes
from corpusmill.core.words import Words, words_of

# A chat template puts these between turns, where they would break a run of shared words.
_ROLE_NAMES = words_of(["system user assistant tool model human inst"]).hashes


@dataclass(frozen=True)
class LeakCheck:
    index: NgramIndex

    @classmethod
    def against(cls, scored: Texts) -> "LeakCheck":
        return cls(NgramIndex.of(_words(scored).shingles(NGRAM).hashes))

    def overlaps(self, texts: Texts) -> NDArray[np.bool_]:
        """Whether each text shares a run of words with the scored text."""
        return self._shared(_words(texts)) > 0

    def clean(self, texts: pa.Array) -> tuple[pa.Array, Ids]:
        """The texts without the lines that share a run of words, and their rows. A near copy goes whole.

        To drop every text with such a run would take a third of some sources, for their boilerplate.
        """
        words = _words(texts)
        shared = self._shared(words)
        is_kept = (shared == 0) | (2 * shared < words.counts - NGRAM + 1)
        touched = np.flatnonzero(is_kept & (shared > 0))
        cut = [self._without_shared_lines(texts[row].as_py()) for row in touched.tolist()]
        is_kept[touched] = [bool(text.strip()) for text in cut]
        places = np.arange(len(texts))
        places[touched] = len(texts) + np.arange(len(touched))
        cleaned = pa.concat_arrays([texts, as_text_array(cut)]).take(to_arrow(places[is_kept]))
        return cleaned, np.flatnonzero(is_kept)

    def _shared(self, words: Words) -> Ids:
        return np.bincount(words.found_in(self.index, NGRAM)[0], minlength=len(words.counts))

    def _without_shared_lines(self, text: str) -> str:
        lines = text.split("\n")
        words = _words(lines)
        starts = self.index.find(ngram_hashes(words.hashes, NGRAM))[0]
        shared = set(words.text_at((starts[:, None] + np.arange(NGRAM)).ravel()).tolist())
        return "\n".join(line for number, line in enumerate(lines) if number not in shared)


def can_be_checked(texts: Texts) -> NDArray[np.bool_]:
    """A shorter text could not be told from a common phrase."""
    return _words(texts).counts >= NGRAM


def _words(texts: Texts) -> Words:
    words = words_of(texts)
    roles = np.flatnonzero(np.isin(words.hashes, _ROLE_NAMES))
    return Words(np.delete(words.hashes, roles), words.offsets - np.searchsorted(roles, words.offsets))
