"""Find documents that share a word n-gram with a reference, such as a benchmark's questions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from corpusmill.core.arrays import Ids
from corpusmill.core.ngrams import Hashes, NgramIndex
from corpusmill.core.snapshots import Piece, Snapshot
from corpusmill.core.turns import Turn, text_of_turns
from corpusmill.core.words import FEWEST_WORDS as FEWEST_WORDS
from corpusmill.core.words import Words, words_of


@dataclass(frozen=True)
class ReferenceIndex:
    ngrams: NgramIndex
    texts: Ids  # the first reference text with each entry, counting through all the snapshots
    sizes: frozenset[int]
    too_short: int  # reference texts that can't be matched

    def matches(self, words: Words) -> Ids:
        """For each document, a reference text that it overlaps, or -1."""
        matches = np.full(len(words.counts), -1)
        for size in sorted(self.sizes):
            documents, entries = words.found_in(self.ngrams, size)
            documents, first = np.unique(documents, return_index=True)
            matches[documents] = self.texts[entries[first]]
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
    owners = np.concatenate(texts)
    too_short = first - len(np.unique(owners))
    return ReferenceIndex(NgramIndex.of(distinct), owners[firsts], frozenset(sizes), too_short)


def _piece_ngrams(size: int, piece: Piece) -> tuple[Hashes, Ids, set[int]]:
    """The n-grams, the row that each is from, and their sizes."""
    rows, texts = zip(*_passages(piece), strict=True)
    ngrams, passages, sizes = words_of(texts).sought(size)
    return ngrams, np.array(rows)[passages], sizes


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
