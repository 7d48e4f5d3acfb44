"""Decide whether a text leaks into training.

Protected text    What goes                                   Decided by       Applied in
----------------  ------------------------------------------  ---------------  ---------------------------
held-out text     a document that is it, is half made of      HeldTexts        matching/held_out.py, for
                  held-out 13-grams, or has half of one's                      all that is trained on
benchmarks        a document that shares one n-gram           ReferenceIndex   curate/rules.py
scored text       the lines that share a 13-gram, or all      LeakCheck        evaluate/
                  of a near copy
the test split    a window that equals one of it, or shares   NgramIndex       artifacts/windows.py
                  `max_test_overlap` of its 13-grams or more
shards' val       a later document with the same ids          its digest       artifacts/shards.py
chats' splits     nothing: equal chats, or equal prompts      its hash         artifacts/chat_sets.py
                  with `split_by`, fall on one side

The first three rules are in this file. They compare words and not ids, so they suit every tokenizer.
The last three compare within one artifact, and lie beside its builder.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.chat.chat import text_of_turns
from corpusmill.core.arrays import (
    Flags,
    Ids,
    Ragged,
    Texts,
    as_text_array,
    digests,
    offsets_of,
    ranks_within,
    text_buffers,
    to_arrow,
)
from corpusmill.core.documents import Turn
from corpusmill.core.snapshots import Piece, Snapshot
from corpusmill.matching.ngrams import NGRAM, Hashes, NgramIndex, Words, ngram_hashes, small_batches, words_of

# A chat template puts these between turns, where they would break a run of shared words.
_ROLE_NAMES = words_of(["system user assistant tool model human inst"]).hashes
_TEXTS_WITH_BOILERPLATE = 3  # an n-gram that so many scored texts have is boilerplate


class Likeness(IntEnum):
    """How like held-out text a text is. All above SOME are dropped."""

    NONE = 0
    SOME = 1  # it shares an n-gram, so a part cut from it may be near
    CONTAINS = 2  # it has half of one held-out text's distinct n-grams
    NEAR = 3  # half of its own n-grams are held out
    SAME = 4  # it has the words of a held-out text, and no others


@dataclass(frozen=True)
class HeldTexts:
    """An index of the held-out texts, which tells how like them any other text is."""

    index: NgramIndex
    owners: Ragged  # for each entry of the index, the texts that have it
    halves: Ids  # for each text, half of its distinct n-grams, rounded up
    sizes: frozenset[int]  # of the n-grams, since a short text is one n-gram
    fingerprints: frozenset[bytes]  # of the whole texts
    word_counts: Ids  # distinct; only a text with one of these can be the same as a held-out one

    @classmethod
    def of(cls, texts: Texts) -> "HeldTexts":
        ngrams, owners, word_counts = [], [], []
        sizes, fingerprints, first = set[int](), set[bytes](), 0
        for batch in small_batches(texts):
            words = words_of(batch)
            hashes, rows, batch_sizes = words.search_ngrams(NGRAM)
            # Keep each n-gram once for each text that has it.
            order = np.lexsort((hashes, rows))
            hashes, rows = hashes[order], rows[order]
            repeats = np.flatnonzero((hashes[1:] == hashes[:-1]) & (rows[1:] == rows[:-1]))
            ngrams.append(np.delete(hashes, repeats))
            owners.append((np.delete(rows, repeats) + first).astype(np.int32))
            word_counts.append(words.counts)
            sizes |= batch_sizes
            fingerprints.update(_fingerprints(batch, words, np.arange(len(batch))))
            first += len(batch)
        hashes, rows = np.concatenate(ngrams), np.concatenate(owners)
        order = np.argsort(hashes)
        distinct, counts = np.unique(hashes, return_counts=True)
        return cls(
            NgramIndex.of(distinct),
            Ragged(rows[order], offsets_of(counts)),
            (np.bincount(rows, minlength=first) + 1) // 2,
            frozenset(sizes),
            frozenset(fingerprints),
            np.unique(np.concatenate(word_counts)),
        )

    def likeness(self, texts: Texts) -> NDArray[np.uint8]:
        """Return the highest `Likeness` that holds for each text."""
        return np.concatenate([self._batch_likeness(batch) for batch in small_batches(texts)])

    def _batch_likeness(self, texts: pa.Array) -> NDArray[np.uint8]:
        words = words_of(texts)
        likeness = np.zeros(len(texts), np.uint8)
        hits = {size: words.found_in(self.index, size) for size in self.sizes | {NGRAM}}
        rows, entries = (np.concatenate(parts) for parts in zip(*hits.values(), strict=True))
        likeness[rows] = Likeness.SOME

        shared, ngrams = np.bincount(hits[NGRAM][0], minlength=len(texts)), words.counts - NGRAM + 1
        likeness[(shared > 0) & (2 * shared >= ngrams)] = Likeness.NEAR

        undecided = likeness[rows] == Likeness.SOME
        likeness[self._containing(rows[undecided], entries[undecided])] = Likeness.CONTAINS

        suspects = np.flatnonzero(np.isin(words.counts, self.word_counts))
        same = [found in self.fingerprints for found in _fingerprints(texts, words, suspects)]
        likeness[suspects[same]] = Likeness.SAME
        return likeness

    def _containing(self, rows: Ids, entries: Ids) -> list[int]:
        """Return the rows whose entries make up half of one held-out text."""
        if len(rows) == 0:
            return []
        rows, entries = np.divmod(np.unique(rows * len(self.index) + entries), len(self.index))
        found = []
        # A row at a time, since a prompt that thousands of texts share would multiply the pairs.
        for start, end in pairwise([*np.unique(rows, return_index=True)[1].tolist(), len(rows)]):
            firsts = self.owners.offsets[entries[start:end]]
            lengths = self.owners.offsets[entries[start:end] + 1] - firsts
            places = np.repeat(firsts, lengths) + ranks_within(lengths)
            owners, counts = np.unique(self.owners.ids[places], return_counts=True)
            if (counts >= self.halves[owners]).any():
                found.append(int(rows[start]))
        return found


def _fingerprints(texts: pa.Array, words: Words, rows: Ids) -> list[bytes]:
    """Hash each row's words, or its bytes if it has no words."""
    chosen = Ragged(words.hashes, words.offsets).take(rows)
    found = digests(chosen.ids, chosen.offsets)
    for place in np.flatnonzero(chosen.lengths == 0).tolist():
        found[place] = digests(*text_buffers(texts.slice(int(rows[place]), 1)))[0]
    return found


@dataclass(frozen=True)
class ReferenceIndex:
    """An index of the word n-grams of references, such as a benchmark's questions."""

    ngrams: NgramIndex
    texts: Ids  # the first reference text with each entry, counting through all the snapshots
    sizes: frozenset[int]
    too_short: int  # reference texts that can't be matched

    def matches(self, words: Words) -> Ids:
        """Return, for each document, a reference text that it overlaps, or -1."""
        matches = np.full(len(words.counts), -1)
        for size in sorted(self.sizes):
            documents, entries = words.found_in(self.ngrams, size)
            documents, first = np.unique(documents, return_index=True)
            matches[documents] = self.texts[entries[first]]
        return matches


def index_references(references: Sequence[Snapshot], size: int) -> ReferenceIndex:
    """Index the n-grams of `size` words in these sources. A shorter text is one n-gram."""
    ngrams, texts, sizes, first = [], [], set(), 0
    for snapshot in references:
        found = snapshot.map(partial(_piece_ngrams, size), f"index {snapshot.name}")
        for piece, (hashes, rows, piece_sizes) in zip(snapshot.pieces, found, strict=True):
            ngrams.append(hashes)
            texts.append(rows + first)
            sizes |= piece_sizes
            first += piece.documents
    distinct, firsts = np.unique(np.concatenate(ngrams), return_index=True)
    owners = np.concatenate(texts)
    too_short = first - len(np.unique(owners))
    return ReferenceIndex(NgramIndex.of(distinct), owners[firsts], frozenset(sizes), too_short)


def _piece_ngrams(size: int, piece: Piece) -> tuple[Hashes, Ids, set[int]]:
    """Return a piece's n-grams, the row that each is from, and their sizes."""
    rows, texts = zip(*_passages(piece), strict=True)
    ngrams, passages, sizes = words_of(texts).search_ngrams(size)
    return ngrams, np.array(rows)[passages], sizes


def _passages(piece: Piece) -> Iterator[tuple[int, str]]:
    """Yield the texts to search for. A chat's question can leak alone, and its system prompt is no secret."""
    for row, document in enumerate(piece.read(["text", "turns"]).to_pylist()):
        # A text of its own, such as the one that `text_field` names, goes before the row's chat.
        if document["text"] != _joined(document["turns"]):
            yield row, document["text"]
        else:
            contents = [turn["content"] for turn in document["turns"] if turn["role"] != "system"]
            yield row, "\n".join(contents)
            yield from ((row, question) for question in contents[:1])


def chats_beside_text(piece: Piece) -> tuple[Ids, list[str]]:
    """Return the rows whose turns say more than their text, and those turns, which `sft` trains on."""
    if (turns := piece.read(["turns"])["turns"]).null_count == len(turns):
        return np.zeros(0, np.int64), []
    pairs = zip(map(_joined, turns.to_pylist()), piece.texts().to_pylist(), strict=True)
    found = {row: chat for row, (chat, text) in enumerate(pairs) if chat and chat != text}
    return np.array(list(found), np.int64), list(found.values())


def _joined(turns: list[Turn] | None) -> str | None:
    return None if turns is None else text_of_turns(turns)


@dataclass(frozen=True)
class LeakCheck:
    """An index of the text on which models are scored, to keep it out of what they train on."""

    index: NgramIndex
    is_boilerplate: Flags  # for each entry: whether many scored texts have it, like a system prompt

    @classmethod
    def against(cls, scored: Texts) -> "LeakCheck":
        shingles = _words_without_roles(scored).shingles(NGRAM)
        order = np.argsort(shingles.hashes, kind="stable")
        hashes, texts = shingles.hashes[order], np.repeat(np.arange(len(scored)), shingles.counts)[order]
        is_new_text = np.ones(len(hashes), bool)
        is_new_text[1:] = (hashes[1:] != hashes[:-1]) | (texts[1:] != texts[:-1])
        distinct, text_counts = np.unique(hashes[is_new_text], return_counts=True)
        return cls(NgramIndex.of(distinct), text_counts >= _TEXTS_WITH_BOILERPLATE)

    def overlaps(self, texts: Texts) -> Flags:
        """Flag the texts that share a run of words with the scored text."""
        return (
            np.bincount(_words_without_roles(texts).found_in(self.index, NGRAM)[0], minlength=len(texts)) > 0
        )

    def clean(self, texts: pa.Array) -> tuple[pa.Array, Ids]:
        """Remove near copies, and the lines that share a run of words. Return the texts and their rows.

        To drop every text with such a run would take a third of some sources, for their boilerplate.
        """
        words = _words_without_roles(texts)
        rows, entries = words.found_in(self.index, NGRAM)
        shared = np.bincount(rows, minlength=len(texts))
        copied = np.bincount(rows[~self.is_boilerplate[entries]], minlength=len(texts))
        # A near copy has as many copied n-grams as n-grams of its own. Boilerplate counts as neither.
        own = words.counts - NGRAM + 1 - shared
        is_kept = (copied == 0) | (copied < own)
        touched = np.flatnonzero(is_kept & (shared > 0))
        cut = [self._without_shared_lines(texts[row].as_py()) for row in touched.tolist()]
        is_kept[touched] = [bool(text.strip()) for text in cut]
        places = np.arange(len(texts))
        places[touched] = len(texts) + np.arange(len(touched))
        cleaned = pa.concat_arrays([texts, as_text_array(cut)]).take(to_arrow(places[is_kept]))
        return cleaned, np.flatnonzero(is_kept)

    def _without_shared_lines(self, text: str) -> str:
        lines = text.split("\n")
        words = _words_without_roles(lines)
        starts = self.index.find(ngram_hashes(words.hashes, NGRAM))[0]
        shared = set(words.text_at((starts[:, None] + np.arange(NGRAM)).ravel()).tolist())
        return "\n".join(line for number, line in enumerate(lines) if number not in shared)


def can_be_checked(texts: Texts) -> Flags:
    """Flag the texts of 13 words or more. A shorter one could not be told from a common phrase."""
    return _words_without_roles(texts).counts >= NGRAM


def _words_without_roles(texts: Texts) -> Words:
    words = words_of(texts)
    roles = np.flatnonzero(np.isin(words.hashes, _ROLE_NAMES))
    return Words(np.delete(words.hashes, roles), words.offsets - np.searchsorted(roles, words.offsets))
