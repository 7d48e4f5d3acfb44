"""Measure, for the report, how a selection shifts the topics of the text that it selects from."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.core.arrays import as_text_array, offsets_of, to_numpy
from corpusmill.core.snapshots import Snapshot, open_source
from corpusmill.inspect.documents import spread_pieces
from corpusmill.inspect.report_facts import Facts
from corpusmill.inspect.topics import find_topics

_MOST_SELECTIONS = 3  # which share the two budgets below
_READ_BYTES, _STRETCHES = 96 << 20, 800  # of each side
_STRETCH_BYTES = 1500


@dataclass(frozen=True)
class TopicShift:
    """One topic's share of the text, before a selection and after it."""

    words: list[str]
    before: float
    after: float


def topic_shifts(facts: Facts) -> dict[str, list[TopicShift]]:
    """Return the topics of the largest selections, from the one that gained most."""
    names = [name for name in facts.sources if name in facts.params.sources.selected][:_MOST_SELECTIONS]
    shifts = {}
    for name in names:
        selected = facts.sources[name]
        before, after = (
            _stretches(side, len(names)) for side in (open_source(selected.manifest["source"]), selected)
        )
        # They are learned from both sides, since what is rare in the pool may be much of the selection.
        found = []
        for topic in find_topics(as_text_array(before + after)):
            earlier = sum(place < len(before) for place in topic.places)
            found.append(
                TopicShift(topic.words, earlier / len(before), (len(topic.places) - earlier) / len(after))
            )
        if found:
            shifts[name] = sorted(found, key=lambda shift: shift.before - shift.after)
    return shifts


def _stretches(source: Snapshot, parts: int) -> list[str]:
    """Take text from around evenly spaced bytes, so that shares are of the text and not of the documents."""
    texts = pa.chunked_array([piece.texts() for piece in spread_pieces(source, _READ_BYTES // parts)])
    bounds = offsets_of(to_numpy(pc.binary_length(texts)))
    count = min(_STRETCHES // parts, 1 + bounds[-1] // _STRETCH_BYTES)
    places = (2 * np.arange(count) + 1) * bounds[-1] // (2 * count)
    rows = np.searchsorted(bounds, places, "right") - 1
    starts = (np.minimum(places, bounds[rows + 1] - _STRETCH_BYTES) - bounds[rows]).clip(min=0)
    return [
        bytes(memoryview(texts[row].as_buffer())[start : start + _STRETCH_BYTES]).decode(errors="ignore")
        for row, start in zip(rows.tolist(), starts.tolist(), strict=True)
    ]
