"""Match tokens and words with other arithmetic than the stages use."""

import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from corpusmill.core.arrays import (
    Ids,
    Ragged,
    Texts,
    as_text_array,
    offsets_of,
    text_buffers,
    texts_from,
    to_arrow,
    to_numpy,
)
from corpusmill.core.parallel import thread_map

# MERGED The one n-gram matcher of `verify`, for tokens and words. Its arithmetic is not that of the builders.

Hashes = NDArray[np.uint64]

NGRAM = 13
_BASE = 0xD1342543DE82EF95  # odd, so that it has an inverse modulo 2^64
_BLOCK = 1 << 15  # numbers at once, which stay in the processor's cache
_POWERS = np.cumprod(np.full(_BLOCK, _BASE, np.uint64))
_INVERSES = np.cumprod(np.full(_BLOCK, pow(_BASE, -1, 2**64), np.uint64)) * np.uint64(_BASE)


def ngrams(rows: Ragged, size: int) -> tuple[Ids, Hashes]:
    """The row and the hash of each `size` numbers that stand together in a row."""
    hashes = np.concatenate([_hashes(rows.ids, start, size) for start in _block_starts(rows, size)])
    row, inside = _rows_at(rows, np.arange(len(hashes)), size)
    return row[inside], hashes[inside]


@dataclass(frozen=True)
class Known:
    """A set of n-grams."""

    hashes: Hashes  # sorted and distinct
    occupied: NDArray[np.bool_]  # by leading bits. Mostly empty, it spares nearly every n-gram the search
    shift: np.uint64

    @classmethod
    def of(cls, hashes: Hashes) -> "Known":
        bits = min(28, len(hashes).bit_length() + 6)
        known = cls(np.unique(hashes), np.zeros(1 << bits, bool), np.uint64(64 - bits))
        known.occupied[known.hashes >> known.shift] = True
        return known

    def found_in(self, rows: Ragged, size: int) -> tuple[Ids, Ids]:
        """For each n-gram of the rows that is known, in order: its row, and its place in `hashes`."""
        starts, places = [], []
        for start in _block_starts(rows, size):
            hashes = _hashes(rows.ids, start, size)
            likely = np.flatnonzero(self.occupied.take((hashes >> self.shift).view(np.int64)))
            place = self.hashes.searchsorted(hashes[likely]).clip(max=len(self.hashes) - 1)
            is_known = self.hashes[place] == hashes[likely]
            starts.append(start + likely[is_known])
            places.append(place[is_known])
        row, inside = _rows_at(rows, np.concatenate(starts), size)
        return row[inside], np.concatenate(places)[inside]


def _block_starts(rows: Ragged, size: int) -> range:
    """At least one. Blocks overlap, so that each n-gram lies whole in just one."""
    return range(0, max(1, len(rows.ids)), _BLOCK - size + 1)


def _hashes(numbers: Ids, start: int, size: int) -> Hashes:
    """Differences of a running polynomial sum, scaled so that an n-gram's place doesn't matter."""
    block = numbers[start : start + _BLOCK].astype(np.uint64)
    sums = np.zeros(len(block) + 1, np.uint64)
    np.cumsum(block * _POWERS[: len(block)], out=sums[1:])
    hashes = sums[size:] - sums[:-size]
    return np.asarray(hashes * _INVERSES[: len(hashes)])


def _rows_at(rows: Ragged, starts: Ids, size: int) -> tuple[Ids, NDArray[np.bool_]]:
    """The row of each start, and whether the n-gram ends in it too."""
    row = rows.offsets.searchsorted(starts, side="right") - 1
    return row, starts + size <= rows.offsets[row + 1]


# MERGED Texts as numbered words, blind to case, accents, punctuation and spacing.
#
# This spells the builders' idea of a word out again, from Python's Unicode tables. Where the two differ, as
# on
# the vowel points of Hebrew and Arabic, this one tells more words apart, and so finds less.

_FOLD_ASCII = bytes(
    byte if byte > 127 else ord(chr(byte).lower()) if chr(byte).isalnum() else 32 for byte in range(256)
)
_A_WORD_EACH = ("CJK UNIFIED", "CJK COMPATIBILITY IDEOGRAPH", "HIRAGANA ", "KATAKANA ")
_MARK_ENDS_A_WORD = ("THAI", "LAO", "MYANMAR", "KHMER")
_IGNORED = frozenset(map(chr, [*range(0x300, 0x370), 0x3099, 0x309A, *range(0xFE00, 0xFE10)]))


@dataclass(frozen=True)
class Lexicon:
    """The words of the texts that are searched for, numbered from 1. Any other word is 0."""

    words: pa.Array
    skipped: frozenset[str]  # read as if they were not there

    @classmethod
    def of(cls, texts: Texts, skipped: Collection[str] = ()) -> "Lexicon":
        return cls(pc.unique(_words_of_runs(_runs(texts)[1])[0]), frozenset(skipped))

    def numbered(self, texts: Texts) -> Ragged:
        """Each text's words. The texts may be cut inside a character."""
        runs, distinct = _runs(texts)
        words, offsets = _words_of_runs(distinct)
        numbers = _places(words, self.words) + 1
        is_read = _places(words, as_text_array(["", *self.skipped])) < 0
        return expanded(runs, Ragged(numbers[is_read], offsets_of(is_read)[offsets]))


def expanded(rows: Ragged, table: Ragged) -> Ragged:
    """The rows, with each number replaced by that row of the table."""
    parts = table.take(rows.ids)
    return Ragged(parts.ids, parts.offsets[rows.offsets])


def _runs(texts: Texts) -> tuple[Ragged, pa.Array]:
    """Cut at ASCII's spaces and punctuation: each text's runs, as places among the distinct ones."""
    data, offsets = text_buffers(texts)
    folded = texts_from(np.frombuffer(data.tobytes().translate(_FOLD_ASCII), np.uint8), offsets)
    runs = pc.ascii_split_whitespace(folded)
    encoded = runs.flatten().dictionary_encode()
    return Ragged(to_numpy(encoded.indices), to_numpy(runs.offsets).astype(np.int64)), encoded.dictionary


def _words_of_runs(runs: pa.Array) -> tuple[pa.Array, Ids]:
    """Their words end to end, some of them empty, and the offsets. Only a run beyond ASCII takes work."""
    is_wide = pc.invert(pc.string_is_ascii(runs))
    wide = (run.decode(errors="replace") for run in runs.filter(is_wide).view(pa.large_binary()).to_pylist())
    folded = as_text_array(["".join(map(_fold, run)) for run in wide])
    words = pc.ascii_split_whitespace(pc.replace_with_mask(runs, is_wide, folded))
    return words.flatten(), to_numpy(words.offsets).astype(np.int64)


@cache
def _fold(character: str) -> str:
    folded = ""
    for part in unicodedata.normalize("NFKD", character).lower().replace("ς", "σ"):
        category, name = unicodedata.category(part), unicodedata.name(part, "")
        if part in _IGNORED or category == "Cf":
            continue
        if category[0] not in "LNM" or (category[0] == "M" and name.startswith(_MARK_ENDS_A_WORD)):
            folded += " "
        else:
            folded += f" {part} " if name.startswith(_A_WORD_EACH) else part
    return folded


def _places(words: pa.Array, among: pa.Array) -> Ids:
    """-1 for a word that is not among them."""
    absent = to_arrow(np.array([-1], np.int32))[0]
    return to_numpy(pc.index_in(words, value_set=among).fill_null(absent))


# MERGED The held-out rule, counted again: whether a text is a copy of one that is sought, or holds half of
# one.

_FEWEST_WORDS = 8  # a shorter text would be found inside others by chance


@dataclass(frozen=True)
class Match:
    row: int  # among the texts that were searched
    sought: Sequence[int]  # those of which it holds half, if any
    shared: frozenset[int]  # the n-grams that it shares


class Sought:
    """A text of 8 to 12 words is one n-gram. A shorter one matches only a text with the same words."""

    def __init__(self, texts: Texts, skipped_words: Collection[str] = ()) -> None:
        self._lexicon = Lexicon.of(texts, skipped_words)
        words = self._lexicon.numbered(texts)
        sizes = np.minimum(words.lengths, NGRAM)
        self._sizes = {size for size in sizes.tolist() if size >= _FEWEST_WORDS} | {NGRAM}
        owners, hashes = [], []
        for size in self._sizes:
            chosen = np.flatnonzero(sizes == size)
            rows, found = ngrams(words.take(chosen), size)
            owners.append(chosen[rows])
            hashes.append(found)
        self._known = Known.of(np.concatenate(hashes))
        places = self._known.hashes.searchsorted(np.concatenate(hashes))
        places, owner = np.divmod(np.unique(places * len(words) + np.concatenate(owners)), max(1, len(words)))
        self._owners = Ragged(owner, offsets_of(np.bincount(places)))
        self._ngram_counts = np.bincount(owner)
        self._short: dict[bytes, list[int]] = {}
        for row, numbers in _short_rows(words):
            self._short.setdefault(numbers, []).append(row)

    def matches(self, texts: Texts) -> list[Match]:
        """The texts that the rule would drop, in order."""
        words = self._lexicon.numbered(texts)
        found = [
            Match(row, self._short[numbers], frozenset([hash(numbers)]))
            for row, numbers in (_short_rows(words) if self._short else ())
            if numbers in self._short
        ]
        for row, places, long_ones in self._hits(words):
            distinct = np.unique(places)
            owners, counts = np.unique(self._owners.take(distinct).ids, return_counts=True)
            held = owners[2 * counts >= self._ngram_counts[owners]].tolist()
            length = int(words.offsets[row + 1] - words.offsets[row])
            if held or (long_ones and 2 * long_ones >= length - NGRAM + 1):
                found.append(Match(row, held, frozenset(distinct.tolist())))
        return sorted(found, key=lambda match: match.row)

    def shared(self, texts: Texts) -> list[set[int]]:
        """For each text, all that `Match.shared` could hold for a part that is cut from it."""
        words = self._lexicon.numbered(texts)
        shared = [set[int]() for _ in range(len(words))]
        for row, numbers in _short_rows(words):
            shared[row].add(hash(numbers))
        for row, places, _ in self._hits(words):
            shared[row].update(places.tolist())
        return shared

    def _hits(self, words: Ragged) -> Iterator[tuple[int, Ids, int]]:
        """Each row that has known n-grams, their places, and how many of them have 13 words."""
        hits = {size: self._known.found_in(words, size) for size in self._sizes}
        long_ones = np.bincount(hits[NGRAM][0], minlength=len(words))
        rows, places = (np.concatenate(parts) for parts in zip(*hits.values(), strict=True))
        order = np.argsort(rows, kind="stable")
        distinct, starts = np.unique(rows[order], return_index=True)
        for row, (start, stop) in zip(distinct.tolist(), pairwise([*starts, len(rows)]), strict=True):
            yield row, places[order[start:stop]], int(long_ones[row])


def _short_rows(words: Ragged) -> Iterator[tuple[int, bytes]]:
    for row in np.flatnonzero((words.lengths > 0) & (words.lengths < _FEWEST_WORDS)).tolist():
        yield row, words.rows(row, row + 1).ids.tobytes()


# MERGED Compare windows, whole and by n-grams, with other arithmetic than the filter that chose them.

_TOKENS_IN_CACHE = 1 << 15
_TOKENS_A_TASK = 1 << 21


def blocks(rows: Ids, size: int = _TOKENS_IN_CACHE) -> Iterator[Ids]:
    step = max(1, size // rows.shape[1])
    return (rows[start : start + step] for start in range(0, len(rows), step))


def repeats(rows: Ids) -> NDArray[np.bool_]:
    """Whether each row equals an earlier one."""
    _, group, sizes = np.unique(_sums(rows), return_inverse=True, return_counts=True)
    first: dict[bytes, int] = {}
    found = np.zeros(len(rows), bool)
    for row in np.flatnonzero(sizes[group] > 1).tolist():
        found[row] = first.setdefault(rows[row].tobytes(), row) != row
    return found


def among(rows: Ids, others: Ids) -> NDArray[np.bool_]:
    """Whether each row is one of `others`, which have the same dtype."""
    ours, theirs = _sums(rows), _sums(others)
    found = np.isin(ours, theirs)
    known = {row.tobytes() for row in others[np.isin(theirs, ours[found])]}
    found[found] = [row.tobytes() in known for row in rows[found]]
    return found


def _sums(rows: Ids) -> Ids:
    """Weighted sums: equal rows have equal ones, which leaves few to compare token for token."""
    weights = np.cumprod(np.full(rows.shape[1], 0x2C9277B5, np.int32), dtype=np.int32)
    narrow = (block.astype(np.int32, copy=False) for block in blocks(rows))
    return np.concatenate([np.einsum("ij,j", block, weights) for block in narrow])


def ngram_shares(rows: Ids, test: Ids) -> NDArray[np.float64]:
    """For each row, the share of its 13-grams that some row of `test` has, by 64-bit hashes."""

    def ragged(block: Ids) -> Ragged:
        return Ragged(block.reshape(-1), np.arange(len(block) + 1) * block.shape[1])

    def count_shared(block: Ids) -> Ids:
        return np.bincount(known.found_in(ragged(block), NGRAM)[0], minlength=len(block))

    known = Known.of(np.concatenate([ngrams(ragged(block), NGRAM)[1] for block in blocks(test)]))
    shared = np.concatenate(list(thread_map(count_shared, blocks(rows, _TOKENS_A_TASK))))
    return np.asarray(shared / (rows.shape[1] - NGRAM + 1))
