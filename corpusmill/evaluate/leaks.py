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
_TEXTS_WITH_BOILERPLATE = 3


@dataclass(frozen=True)
class LeakCheck:
    index: NgramIndex
    is_boilerplate: NDArray[
        np.bool_
    ]  # for each entry: whether many scored texts have it, like a system prompt

    @classmethod
    def against(cls, scored: Texts) -> "LeakCheck":
        shingles = _words(scored).shingles(NGRAM)
        order = np.argsort(shingles.hashes, kind="stable")
        hashes, texts = shingles.hashes[order], np.repeat(np.arange(len(scored)), shingles.counts)[order]
        is_new_text = np.ones(len(hashes), bool)
        is_new_text[1:] = (hashes[1:] != hashes[:-1]) | (texts[1:] != texts[:-1])
        distinct, text_counts = np.unique(hashes[is_new_text], return_counts=True)
        return cls(NgramIndex.of(distinct), text_counts >= _TEXTS_WITH_BOILERPLATE)

    def overlaps(self, texts: Texts) -> NDArray[np.bool_]:
        """Whether each text shares a run of words with the scored text."""
        return np.bincount(_words(texts).found_in(self.index, NGRAM)[0], minlength=len(texts)) > 0

    def clean(self, texts: pa.Array) -> tuple[pa.Array, Ids]:
        """The texts without the lines that share a run of words, and their rows. A near copy goes whole.

        To drop every text with such a run would take a third of some sources, for their boilerplate.
        """
        words = _words(texts)
        rows, entries = words.found_in(self.index, NGRAM)
        shared = np.bincount(rows, minlength=len(texts))
        copied = np.bincount(rows[~self.is_boilerplate[entries]], minlength=len(texts))
        is_kept = (copied == 0) | (copied < words.counts - NGRAM + 1 - shared)
        touched = np.flatnonzero(is_kept & (shared > 0))
        cut = [self._without_shared_lines(texts[row].as_py()) for row in touched.tolist()]
        is_kept[touched] = [bool(text.strip()) for text in cut]
        places = np.arange(len(texts))
        places[touched] = len(texts) + np.arange(len(touched))
        cleaned = pa.concat_arrays([texts, as_text_array(cut)]).take(to_arrow(places[is_kept]))
        return cleaned, np.flatnonzero(is_kept)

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
