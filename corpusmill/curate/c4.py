"""The rules of C4 (Raffel et al., 2020, arXiv:1910.10683), which remove lines and then drop pages."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.core.arrays import as_text_array, to_arrow, to_numpy
from corpusmill.curate.parts import SPACES, joined_lines, lengths_of, lines_of, matching, occurrences
from corpusmill.curate.rule import (
    QUOTED_CHARS,
    Batch,
    Failure,
    Findings,
    Flags,
    Note,
    as_booleans,
    flags_of,
    found,
    new_texts,
)

_LONGEST_WORD = 1000
_FEWEST_SENTENCES = 5
_CITATION = r"\[\d*\]|\[edit\]|\[citation needed\]"
_THREE_WORDS = f"^(?:[^{SPACES}]+[{SPACES}]+){{2}}"  # of a trimmed line
_POLICY = "(?i)terms of use|privacy policy|cookie policy|use(?:s| of)? cookies"
_NEXT_SENTENCE = rf"""[.!?]["'”’)\]]*[{SPACES}]+[^{SPACES}]"""


def c4(batch: Batch, *, end_punctuation: bool) -> Findings:
    """Chats are left alone, as removing a line from their text would not remove it from their turns."""
    is_chat = flags_of(batch.table["turns"].is_valid())
    lines = lines_of(batch.texts)
    cleaned = pc.replace_substring_regex(lines.distinct, _CITATION, "")
    kept = matching(lines.distinct, _THREE_WORDS) & ~_has_long_word(lines.distinct)
    if end_punctuation:
        ends = pc.utf8_slice_codeunits(cleaned, -3)
        kept &= matching(ends, r"""[.?!"']$""") & ~matching(ends, r"\.\.\.$")

    def page_failure(reason: str, bad: Flags) -> Failure:
        places = np.flatnonzero(bad[lines.ids])[::-1]
        first = dict(zip(lines.document[places].tolist(), lines.ids[places].tolist(), strict=True))
        failed = (lines.total(bad[lines.ids]) > 0) & ~is_chat
        return Failure(reason, failed, found(lambda place: cleaned[first[place]].as_py()[:QUOTED_CHARS]))

    suspect = kept & matching(cleaned, _POLICY + r"|lorem ipsum|javascript|\{")
    yield page_failure("c4_lorem_ipsum", occurrences(cleaned, "(?i)lorem ipsum", suspect) > 0)
    kept &= occurrences(cleaned, "(?i)javascript", suspect) == 0
    yield page_failure("c4_curly_bracket", occurrences(cleaned, r"\{", suspect & kept) > 0)
    kept = (kept & ~suspect)[lines.ids]

    counts, left = lines.total(kept), cleaned.take(to_arrow(lines.ids[kept]))
    few = np.repeat(counts < _FEWEST_SENTENCES, counts)
    further = np.bincount(lines.document[kept], occurrences(left, _NEXT_SENTENCE, few), len(batch))
    sentences = counts + further.astype(np.int64)
    failed = (sentences < _FEWEST_SENTENCES) & ~is_chat
    yield Failure("c4_too_few_sentences", failed, found(lambda place: f"{sentences[place]} sentences"))
    texts = as_text_array(pc.utf8_trim_whitespace(joined_lines(left, counts)))
    yield new_texts(batch, pc.if_else(as_booleans(is_chat), batch.texts, texts))
    yield Note("lines_removed_by_c4", (lines.counts - counts) * ~is_chat)


def _has_long_word(lines: pa.Array) -> Flags:
    long = np.flatnonzero(to_numpy(pc.binary_length(lines)) > _LONGEST_WORD)
    words = pc.utf8_split_whitespace(lines.take(to_arrow(long)))
    has = np.zeros(len(lines), bool)
    has[long[to_numpy(pc.list_parent_indices(words))[lengths_of(words.flatten()) > _LONGEST_WORD]]] = True
    return has
