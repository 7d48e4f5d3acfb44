"""Find the boilerplate of scored documents: the licences, headers and footers that they share with others.

An n-gram is boilerplate if several documents have it, and each has text of its own too. A document that holds
a scored one, whole or with some words changed, has its n-grams for another reason, and does not count.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa

from corpusmill.core.arrays import (
    Flags,
    Floats,
    Ids,
    Texts,
    as_text_array,
    earlier_copies,
    offsets_of,
    text_hashes,
)
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import Piece, Snapshot
from corpusmill.matching.leaks import NO_HASHES, OwnedNgrams
from corpusmill.matching.ngrams import NGRAM, Hashes, NgramIndex, Words, distinct, small_batches, words_of
from corpusmill.matching.passages import chats_beside_text

BOILERPLATE = "_boilerplate.npy"  # in a scored snapshot's folder, where parquet readers must skip it

_SEVERAL = 6  # documents, with the scored ones, that make an n-gram boilerplate
_SEVERAL_SCORED = 3  # these suffice, as they are few among the source's
_CROWD = 16  # what more scored documents share is boilerplate however alike they are, which bounds the work
_SAMPLE_BYTES = 16 << 20  # A licence in one document of 500 still shows, and more would slow every build.
# A copy lacks no long run of a text's phrases. One changed word takes three phrases away.
_PHRASE, _LONG_RUN, _LONG_RUN_AT_AN_END = 3, 8, 4
_SUSPECT_ONE_IN = 5  # a copy with fewer of a text's n-grams is never recognised, so it is not looked for


def find_boilerplate(chosen: Snapshot, source: Snapshot) -> Hashes:
    """Return the sorted hashes of the n-grams of `chosen` that are boilerplate there or in `source`."""
    scored, sample = _Texts.of(chosen.pieces), _sample(source)
    # Few n-grams repeat often enough in either, and only those are counted by document.
    suspects = NgramIndex.of(np.concatenate([scored.repeated, sample.repeated]))
    owners, others = scored.having(suspects), sample.having(suspects, without=scored)
    counts = _documents_with(suspects, owners)
    is_frequent = (counts > 0) & _are_several(counts, _documents_with(suspects, others))
    frequent, crowd = (NgramIndex.of(suspects.hashes[flags]) for flags in (is_frequent, counts > _CROWD))
    if len(frequent) == len(crowd):
        return crowd.hashes

    owners, others = _having(owners, frequent), _having(others, frequent)
    copies = _Copies(owners, crowd)
    counts = _documents_with(frequent, owners.take(np.flatnonzero(~copies.among_owners())))
    witnesses = _documents_with(frequent, others.take(np.flatnonzero(~copies.among(others))))
    return frequent.hashes[_are_several(counts, witnesses) | crowd.has(frequent.hashes)]


def common_shares(candidates: Texts, source: Snapshot) -> Floats:
    """Return the share of each text's n-grams that several documents of its source have.

    A text with a large share could take those documents along, whether they have its licence or quote it.
    """
    sample = _sample(source)

    def measured(batch: pa.Array) -> tuple[Floats, Words]:
        words = words_of(batch)
        shared = np.bincount(words.found_in(sample.common, NGRAM)[0], minlength=len(batch))
        short = words.where(np.repeat(words.counts < NGRAM, words.counts))
        return shared / np.maximum(1, words.counts - NGRAM + 1), short

    parts, short = zip(*thread_map(measured, small_batches(candidates)), strict=True)
    shares = np.concatenate(parts)
    # A text that is shorter than an n-gram is sought whole.
    hashes, rows, sizes = _joined(short).search_ngrams(NGRAM)
    if sizes:
        index = NgramIndex.of(hashes)
        counts = sum(_documents_with(index, words, size) for words in sample.batches for size in sizes)
        shares[rows] = np.take(counts, index.find(hashes)[1]) >= _SEVERAL
    return shares


def read_boilerplate(snapshot: Snapshot) -> Hashes:
    """Read the boilerplate that was saved with a scored snapshot. One from an earlier release has none."""
    if not snapshot.pieces or not (path := snapshot.pieces[0].path.with_name(BOILERPLATE)).exists():
        return NO_HASHES
    try:
        hashes: Hashes = np.load(path, allow_pickle=False)
    except (ValueError, EOFError):
        raise CorpusmillError(
            f"{path.as_posix()} can't be read. Restore it with `dvc checkout --force`."
        ) from None
    return hashes


@dataclass(frozen=True)
class _Texts:
    """The words of some pieces' documents. Equal texts are there once."""

    batches: list[Words]
    hashes: Hashes  # of the texts

    @classmethod
    def of(cls, pieces: Sequence[Piece]) -> "_Texts":
        batches, hashes = [], NO_HASHES
        for found, words in chain.from_iterable(thread_map(_read_piece, pieces)):
            is_new = (earlier_copies(found) == 0) & ~np.isin(found, hashes)
            batches.append(words if is_new.all() else words.take(np.flatnonzero(is_new)))
            hashes = np.concatenate([hashes, found[is_new]])
        return cls(batches, hashes)

    @cached_property
    def repeated(self) -> Hashes:
        """The n-grams that occur as often as the least of boilerplate, if only within one text."""
        ordered = np.concatenate(list(thread_map(lambda words: words.shingles(NGRAM).hashes, self.batches)))
        ordered.sort()
        later = ordered[_SEVERAL_SCORED - 1 :]
        return distinct(later[later == ordered[: len(later)]])

    @cached_property
    def common(self) -> NgramIndex:
        """The n-grams that several of the texts have, be they copies or not."""
        index = NgramIndex.of(self.repeated)
        counts = sum(thread_map(partial(_documents_with, index), self.batches))
        return NgramIndex.of(index.hashes[np.greater_equal(counts, _SEVERAL)])

    def having(self, index: NgramIndex, without: "_Texts | None" = None) -> Words:
        """Return the texts that have an indexed n-gram, except for those that `without` has too."""
        is_wanted = ~np.isin(self.hashes, without.hashes if without else NO_HASHES)
        firsts = offsets_of([len(words.counts) for words in self.batches])
        found = thread_map(lambda words: distinct(words.found_in(index, NGRAM)[0]), self.batches)
        parts = zip(self.batches, found, firsts, strict=False)
        return _joined([words.take(rows[is_wanted[first + rows]]) for words, rows, first in parts])


def _sample(source: Snapshot) -> _Texts:
    """Read evenly spread pieces of a source."""
    stride = max(1, -(-source.manifest["text_bytes"] // _SAMPLE_BYTES))
    return _read_once(source.pieces[::stride], source.manifest.get("sha256"))


@lru_cache(2)  # Each set asks twice, and the sets often have one source.
def _read_once(pieces: tuple[Piece, ...], _sha256: str | None) -> _Texts:
    return _Texts.of(pieces)


def _read_piece(piece: Piece) -> list[tuple[Hashes, Words]]:
    """Return batches of the hashes and the words of the texts, each with its chat where that says more."""
    texts, (rows, chats) = piece.texts(), chats_beside_text(piece)
    if chats:
        whole = texts.to_pylist()
        for row, chat in zip(rows.tolist(), chats, strict=True):
            whole[row] += f"\n{chat}"
        texts = as_text_array(whole)
    return [(text_hashes(batch), words_of(batch)) for batch in small_batches(texts)]


class _Copies:
    """The judge of which texts hold one of the owners, whole or with some words changed."""

    def __init__(self, owners: Words, crowd: NgramIndex) -> None:
        shingles = owners.shingles(NGRAM)
        self._owners = owners
        self._ngrams = OwnedNgrams.of([shingles.where(~crowd.has(shingles.hashes))], crowd.hashes)

    def among(self, words: Words) -> Flags:
        """Flag the copies, and the excerpts, which have no n-gram of their own."""
        rows, entries = words.found_in(self._ngrams.index, NGRAM)
        is_copy: Flags = np.bincount(rows, minlength=len(words.counts)) == words.counts - NGRAM + 1
        for owner, suspects in self._suspects(rows, entries):
            self._judge(words, suspects, owner, is_copy)
        return is_copy

    def among_owners(self) -> Flags:
        """Flag the owners that hold another. Of those that hold each other, the first is not flagged."""
        is_copy = np.zeros(len(self._owners.counts), bool)
        for owner, suspects in self._suspects(*self._owners.found_in(self._ngrams.index, NGRAM)):
            if not is_copy[owner]:
                self._judge(self._owners, suspects[suspects != owner], owner, is_copy)
        return is_copy

    def _suspects(self, rows: Ids, entries: Ids) -> Iterator[tuple[int, Ids]]:
        """Yield each owner with the rows that have enough of its n-grams to be copies."""
        suspects = defaultdict[int, list[int]](list)
        for found, owners, shared in self._ngrams.overlaps(rows, entries):
            is_suspect = shared * _SUSPECT_ONE_IN >= self._ngrams.counts[owners]
            for row, owner in zip(found[is_suspect].tolist(), owners[is_suspect].tolist(), strict=True):
                suspects[owner].append(row)
        return ((owner, np.array(suspects[owner])) for owner in sorted(suspects))

    def _judge(self, words: Words, suspects: Ids, owner: int, is_copy: Flags) -> None:
        if len(rows := suspects[~is_copy[suspects]]):
            is_copy[rows] = _hold(words.take(rows), self._owners.take(np.array([owner])))


def _hold(words: Words, original: Words) -> Flags:
    """Flag the texts that lack no long run of the original's phrases."""
    phrases = original.shingles(_PHRASE).hashes
    index = NgramIndex.of(phrases)
    places, (rows, entries) = index.find(phrases)[1], words.found_in(index, _PHRASE)
    flags, beyond = [], _LONG_RUN - _LONG_RUN_AT_AN_END + 1
    for start, end in pairwise(np.searchsorted(rows, np.arange(len(words.counts) + 1)).tolist()):
        has = np.zeros(len(index), bool)
        has[entries[start:end]] = True
        present = np.concatenate([[-beyond], np.flatnonzero(has[places]), [len(places) - 1 + beyond]])
        flags.append(np.diff(present).max() <= _LONG_RUN)
    return np.array(flags)


def _are_several(scored: Ids, others: Ids) -> Flags:
    return (scored >= _SEVERAL_SCORED) | (scored + others >= _SEVERAL)


def _documents_with(index: NgramIndex, words: Words, size: int = NGRAM) -> Ids:
    """Count, for each entry of the index, the texts that have it."""
    rows, entries = words.found_in(index, size)
    return np.bincount(distinct(rows * len(index) + entries) % max(1, len(index)), minlength=len(index))


def _having(words: Words, index: NgramIndex) -> Words:
    return words.take(distinct(words.found_in(index, NGRAM)[0]))


def _joined(batches: Sequence[Words]) -> Words:
    counts = np.concatenate([words.counts for words in batches])
    return Words(np.concatenate([words.hashes for words in batches]), offsets_of(counts))
