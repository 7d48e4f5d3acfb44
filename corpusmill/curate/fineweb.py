"""FineWeb's own quality rules (Penedo et al., 2024, arXiv:2406.17557), with the thresholds of its code."""

import numpy as np
import pyarrow.compute as pc

from corpusmill.core.arrays import to_numpy
from corpusmill.curate.parts import SPACES, lengths_of, lines_of, matching, occurrences
from corpusmill.curate.rule import Batch, Failure, Findings, found, over

_SENTENCE_END = "[.!?‼‽⁇⁈⁉。．｡！？؟۔։।॥።፧။។]"
_SHORT_LINE = 30
_WORD_OR_MARK = rf"[\pL\pN\pM]+|[^\pL\pN\pM{SPACES}]"


def fineweb_quality(batch: Batch) -> Findings:
    texts = batch.texts
    lines = lines_of(texts)
    ended = lines.total(matching(pc.utf8_slice_codeunits(lines.distinct, -1), _SENTENCE_END)[lines.ids])
    yield Failure(
        "fineweb_line_punctuation",
        100 * ended < 12 * np.maximum(lines.counts, 1),
        found(lambda place: f"{ended[place]} of {lines.counts[place]} lines end a sentence"),
    )
    lengths = lines.lengths()
    yield over("fineweb_short_lines", 67, lines.total(lengths <= _SHORT_LINE), lines.counts, "lines")
    breaks = to_numpy(pc.count_substring(texts, "\n"))
    repeated, characters = lines.total(lines.repeats() * lengths), lengths_of(texts) - breaks
    yield over("fineweb_repeated_line_chars", 1, repeated, characters, "characters")
    # Counting words and marks is slow. The parts between spaces are fewer, and for most texts enough.
    words = to_numpy(pc.list_value_length(pc.utf8_split_whitespace(pc.utf8_trim_whitespace(texts))))
    words = np.maximum(words, occurrences(texts, _WORD_OR_MARK, 100 * breaks > 30 * words))
    described = found(lambda place: f"{breaks[place]} line breaks for {words[place]} words")
    yield Failure("fineweb_list", 100 * breaks > 30 * words, described)
