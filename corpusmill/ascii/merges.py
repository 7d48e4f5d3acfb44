"""Learn letter merges from word counts, exactly as `BpeTrainer` would from the text.

The libraries' trainers want the text itself, and slow down on long words. Counts keep memory to
the distinct words, and a merge here touches only the places where it applies.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from corpusmill.ascii.alphabet import LETTERS
from corpusmill.ascii.vocabulary import Merge
from corpusmill.ascii.words import WordCounts
from corpusmill.core.arrays import text_buffers

Places = NDArray[np.intp]

MIN_COUNT = 2


def learn_merges(words: WordCounts, wanted: int) -> Iterator[Merge]:
    """Yield `wanted` merges in order, or fewer if no pair is left that occurs twice."""
    pieces = list(LETTERS)
    chain = _Chain(words, len(pieces) + wanted)
    while len(pieces) < len(LETTERS) + wanted and (pair := chain.most_frequent_pair()):
        left, right = pair
        chain.merge(left, right)
        pieces.append(pieces[left] + pieces[right])
        yield pieces[left], pieces[right]


class _Chain:
    """All distinct words as one linked list of pieces, with a gap around each word.

    Pieces are numbered from `a` on, in order of creation. The gap is the number after the last.
    """

    def __init__(self, words: WordCounts, size: int) -> None:
        letters, offsets = text_buffers(words.words)
        self._gap = size
        self._piece = np.insert((letters - ord("a")).astype(np.int16), offsets, self._gap)
        self._weight = np.append(np.repeat(words.counts, np.diff(offsets) + 1), 0)
        self._next = np.arange(1, len(self._piece) + 1)
        self._previous = self._next - 2
        # For each piece, in order, the places where it has been. Later merges leave stale ones.
        self._places = [np.flatnonzero(self._piece == letter) for letter in range(len(LETTERS))]
        self._counts = np.zeros((size + 1, size + 1), np.int64)
        self._row_bound = np.zeros(size + 1, np.int64)  # at least the highest count in each row
        self._add_pairs(np.arange(len(self._piece) - 1))

    def most_frequent_pair(self) -> tuple[int, int] | None:
        """`argmax` takes the first of equals, so a tie goes to the smallest (left, right)."""
        made = len(self._places)
        while self._row_bound[left := int(self._row_bound[:made].argmax())] >= MIN_COUNT:
            right = int(self._counts[left, :made].argmax())
            if self._counts[left, right] == self._row_bound[left]:
                return left, right
            self._row_bound[left] = self._counts[left, right]
        return None

    def merge(self, left: int, right: int) -> None:
        firsts = self._find(left, right)
        seconds = self._next[firsts]
        before = self._previous[firsts]
        before = before[before != np.append(-1, seconds[:-1])]  # in `abab`, the pair between is one pair

        old = np.concatenate([before, firsts, seconds])
        np.subtract.at(self._counts.ravel(), self._cells(old), self._weight[old])
        self._piece[firsts], self._piece[seconds] = len(self._places), self._gap
        self._next[firsts] = self._next[seconds]
        self._previous[self._next[firsts]] = firsts
        self._places.append(firsts)
        self._add_pairs(np.concatenate([before, firsts]))

    def _find(self, left: int, right: int) -> Places:
        """Where the pair starts, going left to right without overlap."""
        rarer = min(left, right, key=lambda piece: len(self._places[piece]))
        places = self._places[rarer] = self._places[rarer][self._piece[self._places[rarer]] == rarer]
        firsts = places if rarer == left else self._previous[places]
        firsts = firsts[(self._piece[firsts] == left) & (self._piece[self._next[firsts]] == right)]
        if left == right:  # in `aaaa`, every second pair
            index = np.arange(len(firsts))
            overlaps = firsts == np.append(-1, self._next[firsts[:-1]])
            run_start = np.maximum.accumulate(np.where(overlaps, 0, index))
            firsts = firsts[(index - run_start) % 2 == 0]
        return np.asarray(firsts, np.intp)

    def _add_pairs(self, places: Places) -> None:
        cells, counts = self._cells(places), self._counts.ravel()
        np.add.at(counts, cells, self._weight[places])
        np.maximum.at(self._row_bound, self._piece[places], counts[cells])

    def _cells(self, places: Places) -> Places:
        """The flat index in `_counts` of the pair that starts at each place."""
        return self._piece[places].astype(np.intp) * len(self._counts) + self._piece[self._next[places]]
