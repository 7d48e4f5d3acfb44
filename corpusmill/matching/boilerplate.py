"""Find the boilerplate of scored documents: the licences, headers and footers that they share with others.

An n-gram is boilerplate if several documents have it, and each has text of its own too. A document that holds
a scored one, whole or with some words changed, has its n-grams for another reason, and does not count.
"""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa

from corpusmill.core.arrays import Flags, Ids, Texts, as_text_array, offsets_of, text_hashes, to_arrow
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import Piece, Snapshot
from corpusmill.matching.leaks import NO_HASHES, OwnedNgrams
from corpusmill.matching.ngrams import NGRAM, Hashes, NgramIndex, Words, distinct, small_batches, words_of
from corpusmill.matching.passages import chats_beside_text

BOILERPLATE = "boilerplate.npy"  # in a scored snapshot's folder

_SEVERAL = 6  # documents, with the scored ones, that make an n-gram boilerplate
_SEVERAL_SCORED = 3  # these suffice, as they are few among the source's
_CROWD = 16  # what more scored documents share is boilerplate however alike they are, which bounds the work
_SAMPLE_BYTES = 32 << 20
# A copy lacks no long run of a text's phrases. One changed word takes three phrases away.
_PHRASE, _LONG_RUN, _LONG_RUN_AT_AN_END = 3, 8, 4
_SUSPECT_ONE_IN = 5  # a copy with fewer of a text's n-grams is never recognised, so it is not looked for


def find_boilerplate(chosen: Snapshot, source: Snapshot) -> Hashes:
    """Return the sorted hashes of the n-grams of `chosen` that are boilerplate there or in `source`."""
    texts = _unseen(pa.concat_arrays(list(map(_whole_texts, chosen.pieces))), NO_HASHES)
    batches = list(thread_map(words_of, small_batches(texts)))
    hashes, counts = np.unique(np.concatenate(list(thread_map(_own_ngrams, batches))), return_counts=True)
    index, crowd = NgramIndex.of(hashes), NgramIndex.of(hashes[counts > _CROWD])
    others = list(thread_map(partial(_sharing, index), _sample(source, texts)))
    totals = counts + np.bincount(np.concatenate([entries for _, entries in others]), minlength=len(index))
    is_frequent = (counts >= _SEVERAL_SCORED) | (totals >= _SEVERAL)
    if not (is_frequent & (counts <= _CROWD)).any():
        return crowd.hashes

    # Count the frequent n-grams again, without the copies.
    frequent = NgramIndex.of(hashes[is_frequent])
    owners = _joined([_having(words, frequent) for words in batches])
    copies = _Copies(owners, crowd)
    scored = _tallied(frequent, owners.take(np.flatnonzero(~copies.among(owners, are_owners=True))))
    totals = scored.copy()
    for words, _ in others:
        words = _having(words, frequent)
        totals += _tallied(frequent, words.take(np.flatnonzero(~copies.among(words))))
    return frequent.hashes[(scored >= _SEVERAL_SCORED) | (totals >= _SEVERAL) | crowd.has(frequent.hashes)]


def mostly_boilerplate(candidates: Texts, source: Snapshot) -> Flags:
    """Flag the texts, each of a document of `source`, of which several documents have half or more.

    Such a text would take those documents along, whether they share its licence or quote all of it.
    """
    texts = as_text_array(candidates)
    hashes, rows, sizes = words_of(texts).search_ngrams(NGRAM)
    index = NgramIndex.of(hashes)
    batches = [*small_batches(_unseen(texts, NO_HASHES)), *_sample(source, texts)]
    found = thread_map(lambda batch: _entries(index, words_of(batch), sizes), batches)
    is_frequent = np.bincount(np.concatenate(list(found)), minlength=len(index)) >= _SEVERAL
    is_common = NgramIndex.of(index.hashes[is_frequent]).has(hashes)
    common = np.bincount(rows[is_common], minlength=len(texts))
    return (common > 0) & (2 * common >= np.bincount(rows, minlength=len(texts)))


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


class _Copies:
    """The judge of which texts hold one of the owners, whole or with some words changed."""

    def __init__(self, owners: Words, crowd: NgramIndex) -> None:
        shingles = owners.shingles(NGRAM)
        self._owners, self._ngrams = owners, OwnedNgrams.of([shingles.where(~crowd.has(shingles.hashes))])

    def among(self, words: Words, *, are_owners: bool = False) -> Flags:
        """Flag the copies. Of owners that copy each other, the first is none."""
        suspects: dict[int, list[int]] = {}
        for rows, owners, shared in self._ngrams.overlaps(*words.found_in(self._ngrams.index, NGRAM)):
            is_suspect = shared * _SUSPECT_ONE_IN >= self._ngrams.counts[owners]
            for row, owner in zip(rows[is_suspect].tolist(), owners[is_suspect].tolist(), strict=True):
                suspects.setdefault(owner, []).append(row)
        is_copy = np.zeros(len(words.counts), bool)
        for owner, found in sorted(suspects.items()):
            if are_owners and is_copy[owner]:
                continue
            rows = np.array([row for row in found if not is_copy[row] and not (are_owners and row == owner)])
            if len(rows):
                is_copy[rows] = _hold(words.take(rows), self._owners.take(np.array([owner])))
        return is_copy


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


def _sample(source: Snapshot, known: pa.Array) -> Iterator[pa.Array]:
    """Yield the texts of evenly spread pieces in batches, each text once, and none that is known."""
    stride = max(1, -(-source.manifest["text_bytes"] // _SAMPLE_BYTES))
    texts = pa.concat_arrays(list(thread_map(_whole_texts, source.pieces[::stride])))
    yield from small_batches(_unseen(texts, text_hashes(known)))


def _whole_texts(piece: Piece) -> pa.Array:
    """Return each document's text, followed by its chat where that says more."""
    texts, (rows, chats) = piece.texts(), chats_beside_text(piece)
    if not chats:
        return texts
    whole = texts.to_pylist()
    for row, chat in zip(rows.tolist(), chats, strict=True):
        whole[row] += f"\n{chat}"
    return as_text_array(whole)


def _unseen(texts: pa.Array, seen: Hashes) -> pa.Array:
    """Keep the first of equal texts, unless its hash is among those seen."""
    hashes, firsts = np.unique(text_hashes(texts), return_index=True)
    return texts.take(to_arrow(np.sort(firsts[~NgramIndex.of(seen).has(hashes)])))


def _sharing(index: NgramIndex, texts: pa.Array) -> tuple[Words, Ids]:
    """Return the texts that have indexed n-grams and others too, and each one's distinct entries."""
    words = words_of(texts)
    shared = np.bincount(words.found_in(index, NGRAM)[0], minlength=len(texts))
    words = words.take(np.flatnonzero((shared > 0) & (shared < words.counts - NGRAM + 1)))
    return words, _entries(index, words, {NGRAM})


def _entries(index: NgramIndex, words: Words, sizes: set[int]) -> Ids:
    """Return each entry of the index once for every text that has it."""
    found = (words.found_in(index, size) for size in sizes | {NGRAM})
    return distinct(np.concatenate([rows * len(index) + entries for rows, entries in found])) % max(
        1, len(index)
    )


def _tallied(index: NgramIndex, words: Words) -> Ids:
    return np.bincount(_entries(index, words, {NGRAM}), minlength=len(index))


def _having(words: Words, index: NgramIndex) -> Words:
    return words.take(distinct(words.found_in(index, NGRAM)[0]))


def _own_ngrams(words: Words) -> Hashes:
    """Return each n-gram once for every text that has it."""
    shingles = words.shingles(NGRAM)
    # With its text's number added, a hash repeats only within that text.
    return shingles.hashes[np.unique(shingles.hashes + shingles.rows().view(np.uint64), return_index=True)[1]]


def _joined(batches: list[Words]) -> Words:
    counts = np.concatenate([words.counts for words in batches])
    return Words(np.concatenate([words.hashes for words in batches]), offsets_of(counts))
