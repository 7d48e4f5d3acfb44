"""Drop documents that overlap a reference, such as a benchmark's questions."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow.compute as pc

from corpusmill.core.arrays import to_arrow
from corpusmill.core.counts import Tally
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.snapshots import Snapshot
from corpusmill.core.words import words_of
from corpusmill.curate.contamination import FEWEST_WORDS, ReferenceIndex, chats_beside_text, index_references
from corpusmill.curate.dropped import Matches, find_matches
from corpusmill.curate.rule import Batch, Failure, Findings, Rule, flags_of


def decontamination(references: Sequence[Snapshot], size: int, tally: Tally, setting: str) -> Rule:
    index = index_references(references, size)
    if index.too_short:
        tally.note("references_too_short", index.too_short)
        problem = (
            f"{setting}.decontaminate has {index.too_short} texts of under {min(size, FEWEST_WORDS)} words, "
            "which are not searched for"
        )
        advice = "Check `text_field` in those sources, or lower decontaminate_words."
        if not index.sizes:
            raise CorpusmillError(f"params.yaml: {problem}, and no others. {advice}")
        warn(f"{problem}. {advice}")
    return partial(_contaminated, index, find_matches(references, np.unique(index.texts)))


def _contaminated(index: ReferenceIndex, origins: Matches, batch: Batch) -> Findings:
    matches = index.matches(words_of(batch.texts))
    if batch.changed:
        # A mask or a removed line can hide an overlap, as removing a line can make one.
        as_read = batch.as_read(["text"])["text"]
        places = np.flatnonzero(flags_of(pc.not_equal(as_read, batch.texts)))
        before = index.matches(words_of(as_read.take(to_arrow(places))))
        matches[places] = np.where(before >= 0, before, matches[places])
    rows, chats = chats_beside_text(batch.piece)
    if chats:
        in_chats = np.full(batch.piece.documents, -1)
        in_chats[rows] = index.matches(words_of(chats))
        matches = np.maximum(matches, in_chats[batch.rows - batch.piece.first])
    yield Failure("contaminated", matches >= 0, lambda place: origins.details(matches[place]))
