"""The text that a probe is scored on: the heads of a source's first documents, whatever the tokenizer."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

from corpusmill.core.arrays import Ragged
from corpusmill.core.errors import CorpusmillError, budget_missed
from corpusmill.core.ngrams import NGRAM
from corpusmill.core.snapshots import Snapshot
from corpusmill.evaluate.leaks import LeakCheck, can_be_checked
from corpusmill.tokens.tokenizer import Tokenizer

DOCUMENT_CHARACTERS = 2000  # so that no one document decides the score
_DOCUMENTS_AT_ONCE = 256


@dataclass(frozen=True)
class ScoredText:
    documents: Ragged
    text_bytes: int  # of the source's own text, whatever the tokenizer makes of it
    changed: int  # documents that the tokenizer does not give back exactly
    leaks: LeakCheck  # for `decoded` texts


def choose_texts(source: Snapshot, text_bytes: int, setting: str) -> list[str]:
    """The heads of the source's first documents, up to and with the one that reaches the budget."""
    texts, reached = [], 0
    for text in _heads(source):
        texts.append(text)
        reached += len(text.encode())
        if reached >= text_bytes:
            return texts
    unit = f"bytes (it scores the first {DOCUMENT_CHARACTERS} characters of documents of {NGRAM}+ words)"
    raise budget_missed(f"{setting}.scored_bytes", text_bytes, reached, unit)


def encode_texts(texts: Sequence[str], tokenizer: Tokenizer, setting: str) -> ScoredText:
    documents = tokenizer.encode(texts)
    if len(documents.ids) == 0:
        raise CorpusmillError(
            f"params.yaml: {tokenizer.path} keeps nothing of the text of {setting}.source. Name another."
        )
    changed = sum(
        tokenizer.decode(ids) != text for ids, text in zip(documents.to_lists(), texts, strict=True)
    )
    # Training documents exist only as ids, so compare them with text that was encoded and decoded too.
    leaks = LeakCheck.against(decoded(documents, tokenizer))
    return ScoredText(documents, sum(len(text.encode()) for text in texts), changed, leaks)


def decoded(documents: Ragged, tokenizer: Tokenizer) -> list[str]:
    """The text of each document, with a space for each marker."""
    markers = re.compile("|".join(map(re.escape, tokenizer.markers)))
    return [markers.sub(" ", tokenizer.decode(ids)) for ids in documents.to_lists()]


def _heads(source: Snapshot) -> Iterator[str]:
    """Those with too few words are skipped: they could not be told from a common phrase in training."""
    for piece in source.pieces:
        for batch in piece.read(["text", "turns"]).to_batches(_DOCUMENTS_AT_ONCE):
            texts = []
            for document in batch.to_pylist():
                # A system prompt is shared by many chats, which would all have to leave the training text.
                turns = [turn["content"] for turn in document["turns"] or [] if turn["role"] != "system"]
                texts.append(("\n".join(turns) or document["text"])[:DOCUMENT_CHARACTERS])
            yield from compress(texts, can_be_checked(texts))
