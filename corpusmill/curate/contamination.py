"""Find documents that share a word n-gram with a reference, such as a benchmark's questions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids
from corpusmill.core.snapshots import Piece, Snapshot
from corpusmill.core.turns import Turn, text_of_turns
from corpusmill.curate.words import Hashes, Words, words_of

# A reference text under the n-gram's size is matched whole. Under this, it would match by chance.
FEWEST_WORDS = 8
_SIEVE_CELLS_PER_NGRAM = 8


@dataclass(frozen=True)
class ReferenceIndex:
    ngrams: Hashes  # sorted and distinct
    texts: Ids  # the first reference text with each, counting through all the snapshots
    sizes: frozenset[int]
    # Whether any n-gram starts with these bits. It spares most words a binary search.
    sieve: NDArray[np.bool_]
    too_short: int  # reference texts that can't be matched

    def matches(self, words: Words) -> Ids:
        """For each document, a reference text that it overlaps, or -1."""
        matches = np.full(len(words.counts), -1)
        for size, hashes in words.ngrams(max(self.sizes, default=0)):
            if size not in self.sizes:
                continue
            positions = np.flatnonzero(self.sieve[_cells(hashes, len(self.sieve))])
            entries = np.minimum(np.searchsorted(self.ngrams, hashes[positions]), len(self.ngrams) - 1)
            found = self.ngrams[entries] == hashes[positions]
            positions, entries = positions[found], entries[found]
            documents = words.text_at(positions)
            inside = positions + size <= words.offsets[documents + 1]
            documents, first = np.unique(documents[inside], return_index=True)
            matches[documents] = self.texts[entries[inside][first]]
        return matches


def index_references(references: Sequence[Snapshot], size: int) -> ReferenceIndex:
    ngrams, texts, sizes, first = [], [], set(), 0
    for snapshot in references:
        found = snapshot.map(partial(_piece_ngrams, size), f"index {snapshot.name}")
        for piece, (hashes, rows, piece_sizes) in zip(snapshot.pieces, found, strict=True):
            ngrams.append(hashes)
            texts.append(rows + first)
            sizes |= piece_sizes
            first += piece.documents
    distinct, firsts = np.unique(np.concatenate(ngrams), return_index=True)
    sieve = np.zeros(1 << max(20, (len(distinct) * _SIEVE_CELLS_PER_NGRAM).bit_length()), bool)
    sieve[_cells(distinct, len(sieve))] = True
    owners = np.concatenate(texts)
    return ReferenceIndex(distinct, owners[firsts], frozenset(sizes), sieve, first - len(np.unique(owners)))


def _piece_ngrams(size: int, piece: Piece) -> tuple[Hashes, Ids, set[int]]:
    """The n-grams, the row that each is from, and their sizes."""
    rows, texts = zip(*_passages(piece), strict=True)
    words = words_of(texts)
    shingles = words.shingles(size)
    ngrams, passages = [shingles.hashes], [np.repeat(np.arange(len(texts)), shingles.counts)]
    for shorter, hashes in words.ngrams(size - 1):
        if shorter >= FEWEST_WORDS:
            passages.append(np.flatnonzero(words.counts == shorter))
            ngrams.append(hashes[words.offsets[passages[-1]]])
    used = np.concatenate(passages)
    sizes = np.unique(np.minimum(words.counts[used], size))
    return np.concatenate(ngrams), np.array(rows)[used], set(sizes.tolist())


def _passages(piece: Piece) -> Iterator[tuple[int, str]]:
    """What to search for. A chat's question can leak alone, and its system prompt is no secret."""
    for row, document in enumerate(piece.read(["text", "turns"]).to_pylist()):
        # A text of its own, such as the one that `text_field` names, goes before the row's chat.
        if document["text"] != _joined(document["turns"]):
            yield row, document["text"]
        else:
            contents = [turn["content"] for turn in document["turns"] if turn["role"] != "system"]
            yield row, "\n".join(contents)
            yield from ((row, question) for question in contents[:1])


def chats_beside_text(piece: Piece) -> tuple[Ids, list[str]]:
    """The rows with turns that say more than their text, and those turns, which `sft` would train on."""
    if (turns := piece.read(["turns"])["turns"]).null_count == len(turns):
        return np.zeros(0, np.int64), []
    pairs = zip(map(_joined, turns.to_pylist()), piece.texts().to_pylist(), strict=True)
    found = {row: chat for row, (chat, text) in enumerate(pairs) if chat and chat != text}
    return np.array(list(found), np.int64), list(found.values())


def _joined(turns: list[Turn] | None) -> str | None:
    return None if turns is None else text_of_turns(turns)


def _cells(hashes: Hashes, cells: int) -> Ids:
    return (hashes >> np.uint64(65 - cells.bit_length())).view(np.int64)
