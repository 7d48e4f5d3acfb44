"""Match n-grams, with other arithmetic than the stages use."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.core.arrays import Flags, Ids, Ragged, Texts, as_text_array, offsets_of
from corpusmill.core.parallel import thread_map
from corpusmill.verify.words import Hashes, only, words_in

Integer = TypeVar("Integer", bound=np.integer[Any])

NGRAM = 13
_BASE = 0xD1342543DE82EF95  # odd, so that it has an inverse modulo 2^64
_BLOCK = 1 << 15  # So many numbers at once stay in the processor's cache.
_POWERS = np.cumprod(np.full(_BLOCK, _BASE, np.uint64))
_INVERSES = np.cumprod(np.full(_BLOCK, pow(_BASE, -1, 2**64), np.uint64)) * np.uint64(_BASE)

_FEWEST_WORDS = 8  # A shorter text would be found inside others by chance.
_FEW_OWNERS = 16

_TEXTS_AT_ONCE = 4096
_TOKENS_A_TASK = 1 << 21  # Enough work to be worth handing to a thread.


@dataclass(frozen=True)
class Leak:
    """A searched text that is too like a sought one."""

    row: int  # among the texts that were searched
    references: Sequence[int]  # the sought texts of which it holds half, if any
    shared: frozenset[int]  # the n-grams that it shares
    is_certain: bool  # False if boilerplate could explain it


class LeakFinder:
    """The rule for scored text, written again.

    A text leaks if it shares one n-gram with a `strict` text, or holds the whole of any other. It also leaks
    if it is half made of them or holds half of one, unless boilerplate explains that. A sought text of 8 to
    12 words is one n-gram. A shorter one matches only a text with the same words.
    """

    def __init__(self, texts: Texts, strict: Texts = (), skipped_words: Collection[str] = ()) -> None:
        sought = pa.concat_arrays([as_text_array(texts), as_text_array(strict)])
        self._skipped = words_in(list(skipped_words)).ids  # read as if they were not there
        words = Ragged.concatenate([self._read(words_in(part)) for part in _parts(sought)])
        self._short: dict[bytes, list[int]] = {}
        for row, numbers in _short_rows(words.rows(0, len(texts))):
            self._short.setdefault(numbers, []).append(row)
        self._sizes, owners, hashes = _sought_ngrams(words)
        del words
        self._known = NgramSet.of(hashes)
        places = np.empty(len(hashes), np.int64)
        order = np.argsort(hashes)  # A search for hashes in their order stays in the processor's cache.
        places[order] = self._known.hashes.searchsorted(hashes[order])
        del hashes, order
        self._is_strict = np.zeros(len(self._known.hashes), bool)
        self._is_strict[places[owners >= len(texts)]] = True
        self._ngrams = _grouped(owners, places, len(sought))
        del owners, places
        self._owners, self._listed = _telling_owners(self._ngrams, len(self._known.hashes))

    def matches(self, words: Ragged, boilerplate: Flags | None = None) -> list[Leak]:
        """Find the rows of words that leak, in order. `boilerplate` flags n-grams, as `counts` lists them."""
        words = self._read(words)
        found = [
            Leak(row, self._short[numbers], frozenset([hash(numbers)]), True)
            for row, numbers in (_short_rows(words) if self._short else ())
            if numbers in self._short
        ]
        lengths = words.lengths
        for row, places, long_ones in self._hits(words):
            shared = distinct(places)
            held, is_whole = self._held(shared, boilerplate)
            copied = len(long_ones) if boilerplate is None else np.count_nonzero(~boilerplate[long_ones])
            is_near = copied > 0 and copied >= lengths[row] - NGRAM + 1 - len(long_ones)
            is_certain = is_whole or bool(self._is_strict[shared].any())
            if is_certain or held or is_near:
                found.append(Leak(row, held, frozenset(shared.tolist()), is_certain))
        return sorted(found, key=lambda match: match.row)

    def counts(self, texts: Texts) -> Ids:
        """Count, for each of the sought n-grams, the texts that have it."""
        rows, places = self._known.found_in(self._read(words_in(texts)), NGRAM)
        return np.bincount(_grouped(rows, places, len(texts)).ids, minlength=len(self._is_strict))

    def shared(self, texts: Texts) -> list[set[int]]:
        """Return, for each text, all that `Leak.shared` could hold for a part that is cut from it."""
        words = self._read(words_in(texts))
        shared = [set[int]() for _ in range(len(words))]
        for row, numbers in _short_rows(words):
            shared[row].add(hash(numbers))
        for row, places, _ in self._hits(words):
            shared[row].update(places.tolist())
        return shared

    def word_counts(self, words: Ragged) -> Ids:
        return self._read(words).lengths

    def _read(self, words: Ragged) -> Ragged:
        return only(words, ~np.isin(words.ids, self._skipped)) if len(self._skipped) else words

    def _held(self, shared: Ids, boilerplate: Flags | None) -> tuple[list[int], bool]:
        """Return the sought texts of which these n-grams are half, and whether they are all of one."""
        owners, counts = np.unique(self._owners.take(shared).ids, return_counts=True)
        held, is_whole = [], False
        for owner in owners[2 * counts >= self._listed[owners]].tolist():
            own = self._ngrams.rows(owner, owner + 1).ids
            found = own[shared.take(shared.searchsorted(own), mode="clip") == own]
            missing = len(own) - len(found)
            copied = len(found) if boilerplate is None else np.count_nonzero(~boilerplate[found])
            if copied >= missing:
                held.append(owner)
                is_whole |= missing == 0
        return held, is_whole

    def _hits(self, words: Ragged) -> Iterator[tuple[int, Ids, Ids]]:
        """Yield each row that has known n-grams, their places, and the places of those of 13 words."""
        hits = {size: self._known.found_in(words, size) for size in self._sizes | {NGRAM}}
        long_ones = Ragged(hits[NGRAM][1], offsets_of(np.bincount(hits[NGRAM][0], minlength=len(words))))
        rows, places = (np.concatenate(parts) for parts in zip(*hits.values(), strict=True))
        by_row = Ragged(places[np.argsort(rows, kind="stable")], offsets_of(np.bincount(rows)))
        for row in distinct(rows).tolist():
            yield row, by_row.rows(row, row + 1).ids, long_ones.rows(row, row + 1).ids


def _sought_ngrams(words: Ragged) -> tuple[set[int], Ids, Hashes]:
    """Return the sizes of the n-grams by which texts are sought, and the text and the hash of each.

    A text that is shorter than 13 words is one n-gram, unless it is so short as to match by chance.
    """
    lengths = np.minimum(words.lengths, NGRAM)
    sizes = {length for length in lengths.tolist() if length >= _FEWEST_WORDS}
    owners, hashes = [np.zeros(0, np.int32)], [np.zeros(0, np.uint64)]
    for each in sizes:
        chosen = np.flatnonzero(lengths == each).astype(np.int32)
        rows, found = ngrams(words.take(chosen), each)
        owners.append(chosen[rows])
        hashes.append(found)
    return sizes, np.concatenate(owners), np.concatenate(hashes)


def distinct(values: NDArray[Integer]) -> NDArray[Integer]:
    """Sort the values and drop the repeats. On millions, `np.unique` hashes, and is many times slower."""
    ordered = np.sort(values)
    return np.delete(ordered, np.flatnonzero(ordered[1:] == ordered[:-1]))


def _grouped(rows: Ids, values: Ids, count: int) -> Ragged:
    """Gather each of `count` rows' distinct values, which are below 2^32, in order."""
    pairs = distinct(rows.astype(np.int64) << 32 | values)
    return Ragged(pairs.astype(np.uint32), pairs.searchsorted(np.arange(count + 1, dtype=np.int64) << 32))


def _telling_owners(by_text: Ragged, count: int) -> tuple[Ragged, Ids]:
    """Return the texts that each of `count` n-grams points to, and how many n-grams point to each text.

    An n-gram of many texts points only to those that have no rarer one. Otherwise each page with a licence
    would be compared with every sought text that has it.
    """
    texts = np.repeat(np.arange(len(by_text), dtype=np.int32), by_text.lengths)
    owners = np.bincount(by_text.ids, minlength=count).astype(np.int32)[by_text.ids]
    rarest = np.full(len(by_text), len(by_text), np.int32)
    np.minimum.at(rarest, texts, owners)
    is_telling = owners <= rarest.clip(min=_FEW_OWNERS)[texts]
    texts = texts[is_telling]
    return _grouped(by_text.ids[is_telling], texts, count), np.bincount(texts, minlength=len(by_text))


def _parts(texts: pa.Array) -> Iterator[pa.Array]:
    """Cut texts into at least one part, so that what is made of a part takes little memory."""
    return (texts.slice(start, _TEXTS_AT_ONCE) for start in range(0, max(1, len(texts)), _TEXTS_AT_ONCE))


@dataclass(frozen=True)
class NgramSet:
    """A set of n-grams."""

    hashes: Hashes  # sorted and distinct
    occupied: NDArray[np.bool_]  # by leading bits: most are empty, which saves most searches
    shift: np.uint64

    @classmethod
    def of(cls, hashes: Hashes) -> "NgramSet":
        # 16 slots or more for each hash, in at most 256 MB.
        bits = min(28, max(20, len(hashes).bit_length() + 4))
        known = cls(distinct(hashes), np.zeros(1 << bits, bool), np.uint64(64 - bits))
        known.occupied[known.hashes >> known.shift] = True
        return known

    def found_in(self, rows: Ragged, size: int) -> tuple[Ids, Ids]:
        """Return the row of each n-gram that is in the set, in order, and its place in `hashes`."""
        starts, places = [], []
        for start in _block_starts(rows, size):
            hashes = _hashes(rows.ids, start, size)
            likely = np.flatnonzero(self.occupied.take((hashes >> self.shift).view(np.int64)))
            order, place = np.argsort(hashes[likely]), np.empty(len(likely), np.int64)
            place[order] = self.hashes.searchsorted(hashes[likely[order]]).clip(max=len(self.hashes) - 1)
            is_known = self.hashes[place] == hashes[likely]
            starts.append(start + likely[is_known])
            places.append(place[is_known])
        firsts = np.concatenate(starts)
        row = rows.offsets.searchsorted(firsts, side="right") - 1
        inside = firsts + size <= rows.offsets[row + 1]
        return row[inside], np.concatenate(places)[inside]


def ngrams(rows: Ragged, size: int) -> tuple[Ids, Hashes]:
    """Return the row and the hash of each run of `size` numbers within a row."""
    hashes = np.concatenate([_hashes(rows.ids, start, size) for start in _block_starts(rows, size)])
    row = np.repeat(np.arange(len(rows), dtype=np.int32), rows.lengths)
    inside = row[: len(hashes)] == row[size - 1 :]
    return row[: len(hashes)][inside], hashes[inside]


def ngram_shares(rows: Ids, test: Ids) -> NDArray[np.float64]:
    """Return each row's share of 13-grams that some row of `test` has too, by 64-bit hashes."""

    def blocks(matrix: Ids) -> Iterator[Ragged]:
        for block in np.array_split(matrix, 1 + matrix.size // _TOKENS_A_TASK):
            yield Ragged(block.reshape(-1), np.arange(len(block) + 1) * block.shape[1])

    def count_shared(block: Ragged) -> Ids:
        return np.bincount(known.found_in(block, NGRAM)[0], minlength=len(block))

    known = NgramSet.of(np.concatenate([ngrams(block, NGRAM)[1] for block in blocks(test)]))
    shared = np.concatenate(list(thread_map(count_shared, blocks(rows))))
    return np.asarray(shared / (rows.shape[1] - NGRAM + 1))


def _block_starts(rows: Ragged, size: int) -> range:
    """Return at least one start. Blocks overlap, so that each n-gram lies whole in exactly one."""
    return range(0, max(1, len(rows.ids)), _BLOCK - size + 1)


def _hashes(numbers: Ids, start: int, size: int) -> Hashes:
    """Hash n-grams as differences of a running polynomial sum, scaled so that their place doesn't matter."""
    block = numbers[start : start + _BLOCK].astype(np.uint64)
    sums = np.zeros(len(block) + 1, np.uint64)
    np.cumsum(block * _POWERS[: len(block)], out=sums[1:])
    hashes = sums[size:] - sums[:-size]
    return np.asarray(hashes * _INVERSES[: len(hashes)])


def _short_rows(words: Ragged) -> Iterator[tuple[int, bytes]]:
    for row in np.flatnonzero((words.lengths > 0) & (words.lengths < _FEWEST_WORDS)).tolist():
        yield row, words.rows(row, row + 1).ids.tobytes()
