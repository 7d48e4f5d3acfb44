"""Count words, and learn BPE merges from the counts exactly as `BpeTrainer` would from the text.

`BpeTrainer` merges the most frequent pair of tokens, and of equals the one with the smallest (left, right)
ids. Here a round applies many merges at once, and touches only the positions where they apply. So time and
memory follow the size of the distinct words, however long the text or any word is.

A position lies between two bytes of a word. It holds a pair of tokens until that pair is merged.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from corpusmill.core.arrays import (
    Ids,
    Ragged,
    as_text_array,
    offsets_of,
    text_buffers,
    texts_from,
    to_arrow,
    to_numpy,
)
from corpusmill.core.terminal import progress

BYTES_AT_ONCE = 1 << 19  # a batch of this much text stays in the processor's cache
_FEW_WORDS = 1 << 20  # this many may always wait to be added up
_PAD = 0xFF  # never part of UTF-8
_PADDING = np.array([bytes(length).ljust(8, bytes([_PAD])) for length in range(9)]).view("<u8")  # by length

_MOST_IN_ROUND = 128  # merges
_SHORTLIST = 2048  # pairs that are ranked between full scans
_GROUPS = 8  # a power of two. The first pairs are sorted a group at a time, which halves the peak memory
_NO_PAIR = 0  # what a position holds once it is merged, and between two words

Merge = tuple[str, str]


@dataclass(frozen=True)
class WordCounts:
    """The distinct words of a text, and how often each occurs."""

    words: pa.Array
    counts: NDArray[np.int64]


@dataclass(frozen=True)
class Merges:
    """The merges of a BPE, and how often each of its tokens occurs in the training text."""

    pairs: list[Merge]  # in the order of their ranks
    token_counts: NDArray[np.int64]  # in the merged words: the alphabet's tokens, and then the merges'


def learn_bpe(
    words: Ragged, counts: NDArray[np.int64], *, alphabet: Sequence[str], wanted: int, min_count: int = 1
) -> Merges:
    """Learn `wanted` merges, or fewer if no pair is left that occurs `min_count` times.

    `words` are spelled in uint8 indices of `alphabet`, and none is empty.
    """
    merged = _Words(words, counts, len(alphabet), wanted)
    pairs, ranking = merged.pairs, _Ranking(merged.pairs, min_count)
    tokens, merges = list(alphabet), list[Merge]()
    with progress("merges", total=wanted, unit="merge") as bar:
        while len(merges) < wanted and len(best := ranking.best(min(_MOST_IN_ROUND, wanted - len(merges)))):
            certain = _certain_merges(pairs.left[best].tolist(), pairs.right[best].tolist())
            merged.merge(best[: len(certain)], first_token=len(tokens))
            for left, right in certain:
                merges.append((tokens[left], tokens[right]))
                tokens.append(tokens[left] + tokens[right])
            bar.update(len(certain))
    return Merges(merges, merged.token_counts[: len(tokens)])


def count_distinct(batches: Iterable[pa.Array]) -> WordCounts:
    """Count words. Those of up to eight bytes go as integers, which Arrow hashes several times faster."""
    packed, long = [], []
    for words in batches:
        data, offsets = text_buffers(words)
        lengths = np.diff(offsets)
        is_short = lengths <= 8
        eight_bytes_from = np.ndarray(len(data) + 1, "<u8", np.append(data, np.zeros(8, np.uint8)), strides=1)
        short = eight_bytes_from[offsets[:-1]] | _PADDING.take(lengths, mode="clip")
        packed.append(to_arrow(short.compress(is_short)))
        long.append(words.take(to_arrow((~is_short).nonzero()[0])))
    numbers, short_counts = pc.value_counts(pa.chunked_array(packed, pa.uint64())).flatten()
    long_words, long_counts = pc.value_counts(pa.chunked_array(long, pa.large_string())).flatten()
    padded = to_numpy(numbers).view(np.uint8)
    is_text = padded != _PAD
    short_words = texts_from(padded.compress(is_text), offsets_of(np.bitwise_count(is_text.view(np.uint64))))
    counts = to_numpy(pa.concat_arrays([short_counts, long_counts])).astype(np.int64)
    return WordCounts(pa.concat_arrays([short_words, long_words]), counts)


def split_counted(chunks: WordCounts, starts_word: NDArray[np.bool_]) -> WordCounts:
    """Cut counted chunks into words. A word starts with each chunk, and at each byte that is flagged."""
    data, offsets = text_buffers(chunks.words)
    is_bound = np.append(starts_word, True)
    is_bound[offsets] = True
    bounds = np.flatnonzero(is_bound)
    words_in_chunk = np.diff(np.searchsorted(bounds, offsets))
    return _add_up(texts_from(data, bounds), chunks.counts.repeat(words_in_chunk))


def sum_word_counts(parts: Iterable[WordCounts]) -> WordCounts:
    """Add up the counts of many parts of a text."""
    total = WordCounts(as_text_array([]), np.zeros(0, np.int64))
    waiting: list[WordCounts] = []
    for part in parts:
        waiting.append(part)
        # Adding hashes the total again, so parts wait until they outweigh it. That keeps time linear.
        if sum(len(held.counts) for held in waiting) > max(2 * len(total.counts), _FEW_WORDS):
            total, waiting = _add([total, *waiting]), []
    return _add([total, *waiting])


def _add(parts: Sequence[WordCounts]) -> WordCounts:
    filled = [part for part in parts if len(part.counts)]
    if len(filled) == 1:
        return filled[0]
    words = pa.concat_arrays([part.words for part in parts])
    return _add_up(words, np.concatenate([part.counts for part in parts]))


def _add_up(words: pa.Array, counts: NDArray[np.int64]) -> WordCounts:
    """Join the words that are listed more than once."""
    encoded = pc.dictionary_encode(words)
    totals = np.zeros(len(encoded.dictionary), np.int64)
    np.add.at(totals, to_numpy(encoded.indices), counts)
    return WordCounts(encoded.dictionary, totals)


def _certain_merges(lefts: list[int], rights: list[int]) -> list[tuple[int, int]]:
    """Return the first of the best pairs, as many as merging one at a time is sure to take in this order.

    Merging (a, b) lowers only the counts of pairs (x, a) and (b, y), so the list ends before the first of
    those. The new pairs (x, ab) and (ab, y) rank below the ones they come from, and so below the whole list.
    The exception is (a, a), from which (aa, a) comes. The list ends after such a pair.
    """
    merges, earlier_lefts, earlier_rights = [], set(), set()
    for left, right in zip(lefts, rights, strict=True):
        if left in earlier_rights or right in earlier_lefts:
            break
        merges.append((left, right))
        if left == right:
            break
        earlier_lefts.add(left)
        earlier_rights.add(right)
    return merges


class _Pairs:
    """Every pair that has occurred, by number. A pair gets all its positions at once, and then loses some."""

    def __init__(self, positions: int, tokens: int) -> None:
        self.size = _NO_PAIR + 1
        self.left, self.right = np.zeros((2, self.size), np.min_scalar_type(tokens))
        self.count = np.zeros(self.size, np.int64)
        # Merging at one position changes two others at most. Memory that is never written costs nothing.
        self._positions = np.empty(3 * positions, _index_type(positions))
        self._bounds = np.zeros(self.size + 1, np.int64)  # of each pair's part of `_positions`

    def add(self, left: Ids, right: Ids, count: Ids, positions: Ids, ends: Ids) -> Ids:
        """Number new pairs. `positions` are those of one pair after another, up to each of `ends`."""
        new, used = slice(self.size, self.size + len(count)), self._bounds[self.size]
        if new.stop > len(self.count):
            self.left, self.right, self.count, self._bounds = (
                _grown(column, 2 * new.stop) for column in (self.left, self.right, self.count, self._bounds)
            )
        self.left[new], self.right[new], self.count[new] = left, right, count
        self._bounds[1:][new] = used + ends
        self._positions[used : used + len(positions)] = positions
        self.size = new.stop
        return np.arange(new.start, new.stop, dtype=self._positions.dtype)

    def first_positions(self, pairs: Ids) -> tuple[Ids, Ids]:
        """Return the positions that each pair began with, in order, and how many those are."""
        starts, ends = self._bounds[pairs], self._bounds[pairs + 1]
        parts = [
            self._positions[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)
        ]
        return np.concatenate(parts, dtype=np.intp), ends - starts


def _index_type(positions: int) -> type[np.signedinteger[Any]]:
    """Return a type wide enough to number the positions, and every pair that they will ever hold."""
    return np.int32 if 3 * positions < 2**31 else np.int64


def _grown(column: NDArray[Any], extra: int) -> NDArray[Any]:
    grown = np.empty(len(column) + extra, column.dtype)
    grown[: len(column)] = column
    return grown


class _Ranking:
    """A shortlist of all the pairs above some rank. Counts only fall, so the best pair is always in it."""

    def __init__(self, pairs: _Pairs, min_count: int) -> None:
        self._pairs, self._min_count = pairs, min_count
        self._shortlist: Ids = np.zeros(0, np.intp)
        self._seen = pairs.size  # later pairs have not been considered for the list
        self._last_count = self._last_tie = 0  # the lowest rank that belongs in the list

    def best(self, most: int) -> Ids:
        """Return up to `most` pairs, best first. The result is empty only if no pair is left."""
        listed = np.concatenate([self._shortlist, np.arange(self._seen, self._pairs.size)])
        listed = listed[self._pairs.count[listed] >= self._last_count]
        is_above = self._pairs.count[listed] > self._last_count
        is_listed = is_above | (self._tie_order(listed) <= self._last_tie)
        self._shortlist, self._seen = listed[is_listed], self._pairs.size
        if len(self._shortlist) == 0:
            self._shortlist = np.flatnonzero(self._pairs.count[: self._seen] >= self._min_count)
            self._last_count, self._last_tie = self._min_count, np.iinfo(np.int64).max
        if len(self._shortlist) > 2 * _SHORTLIST:
            self._shortlist = self._top(self._shortlist, _SHORTLIST)
            last = self._shortlist[-1:]
            self._last_count, self._last_tie = int(self._pairs.count[last][0]), int(self._tie_order(last)[0])
        return self._top(self._shortlist, most)

    def _top(self, pairs: Ids, most: int) -> Ids:
        counts = self._pairs.count[pairs]
        if len(pairs) > most:
            pairs = pairs[counts >= np.partition(counts, -most)[-most]]
        return pairs[np.lexsort((self._tie_order(pairs), -self._pairs.count[pairs]))[:most]]

    def _tie_order(self, pairs: Ids) -> Ids:
        return np.asarray(self._pairs.left[pairs].astype(np.int64) << 32 | self._pairs.right[pairs])


class _Words:
    """All words end to end. Position `i` lies before byte `i`, so a token's length leads to the next."""

    def __init__(self, words: Ragged, counts: NDArray[np.int64], alphabet: int, merges: int) -> None:
        self._weight = np.repeat(counts.astype(np.min_scalar_type(counts.max(initial=0))), words.lengths)
        self._token_length = np.ones(alphabet + merges, np.intp)
        self.token_counts = np.zeros(alphabet + merges, np.int64)
        self._pair = np.zeros(len(words.ids) + 1, _index_type(len(words.ids)))
        self.pairs = _Pairs(len(words.ids), alphabet + merges)

        codes = np.zeros(len(self._pair), np.uint16)
        codes[1:-1] = words.ids[:-1].astype(np.uint16) << 8 | words.ids[1:]
        groups = codes.astype(np.uint8) & (_GROUPS - 1)
        groups[words.offsets] = _GROUPS  # between words, so in no group
        for group in range(_GROUPS):
            if len(positions := np.flatnonzero(groups == group)):
                positions = positions.take(codes.take(positions).argsort(kind="stable"))
                in_order = codes.take(positions)
                starts, ends = _runs(in_order[1:] != in_order[:-1])
                left, right = np.divmod(in_order[starts], 256)
                pair_counts = self._add_pairs(
                    left, right, positions, self._weight.take(positions), starts, ends
                )
                np.add.at(self.token_counts, right, pair_counts)
        np.add.at(self.token_counts, words.ids[words.offsets[:-1]], counts)  # the bytes that end no pair

    def merge(self, chosen: Ids, first_token: int) -> None:
        """Merge the chosen pairs wherever they occur. No two of them may overlap."""
        pairs, tokens = self.pairs, np.arange(first_token, first_token + len(chosen))
        left, right, merged = pairs.left[chosen], pairs.right[chosen], pairs.count[chosen]
        left_length, right_length = self._token_length[left], self._token_length[right]
        positions, sizes = pairs.first_positions(chosen)
        held = (self._pair[positions] == chosen.repeat(sizes)).nonzero()[0]
        positions, merge = positions[held], np.arange(len(chosen)).repeat(sizes)[held]
        if left[-1] == right[-1]:
            first = int(np.searchsorted(merge, len(chosen) - 1))
            apart = _without_overlaps(positions[first:], int(left_length[-1]))
            positions, merge = np.append(positions[:first], apart), merge[: first + len(apart)]
            merged[-1] = self._weight[apart].sum()
        weights = self._weight[positions]

        self._pair[positions] = _NO_PAIR
        self._replace_token(positions + right_length[merge], merge, weights, first_token, on_left=True)
        self._replace_token(positions - left_length[merge], merge, weights, first_token, on_left=False)
        pairs.count[chosen] = 0
        self._token_length[tokens] = left_length + right_length
        self.token_counts[tokens] = merged
        np.subtract.at(self.token_counts, left, merged)
        np.subtract.at(self.token_counts, right, merged)

    def _replace_token(
        self, positions: Ids, merge: Ids, weights: Ids, first_token: int, *, on_left: bool
    ) -> None:
        """Give each position a new pair, with the token of its `merge` on one side."""
        old = self._pair[positions]
        inside = (old != _NO_PAIR).nonzero()[0]
        if len(inside) == 0:
            return
        other = (self.pairs.right if on_left else self.pairs.left).take(old[inside])
        order = other.argsort(kind="stable")  # stable keeps each pair's positions in order
        other, order = other[order], inside[order]
        merge = merge[order]
        starts, ends = _runs((other[1:] != other[:-1]) | (merge[1:] != merge[:-1]))
        token, other = first_token + merge[starts], other[starts]
        left, right = (token, other) if on_left else (other, token)
        counts = self._add_pairs(left, right, positions[order], weights[order], starts, ends)
        np.subtract.at(self.pairs.count, old[order[starts]], counts)

    def _add_pairs(self, left: Ids, right: Ids, positions: Ids, weights: Ids, starts: Ids, ends: Ids) -> Ids:
        """Put each new pair in its run of `positions`. Return the pairs' counts."""
        counts: Ids = np.add.reduceat(weights, starts, dtype=np.int64)
        self._pair[positions] = self.pairs.add(left, right, counts, positions, ends).repeat(ends - starts)
        return counts


def _runs(differs_from_next: NDArray[np.bool_]) -> tuple[Ids, Ids]:
    """Return where the runs of equal items start and end."""
    bounds = np.concatenate([[True], differs_from_next, [True]]).nonzero()[0]
    return bounds[:-1], bounds[1:]


def _without_overlaps(positions: Ids, token_length: int) -> Ids:
    """Keep every second position of a run from the left, as merging (a, a) in `aaaaa` does."""
    starts, ends = _runs(np.diff(positions) != token_length)
    place_in_run = np.arange(len(positions)) - starts.repeat(ends - starts)
    return positions.compress(place_in_run % 2 == 0)
