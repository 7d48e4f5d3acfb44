"""Cut long documents into sections, for the trainers that read only the start of each document."""

from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa

from corpusmill.core.arrays import Flags, Ids, Ragged, as_text_array, to_arrow
from corpusmill.readers.formats.text import section_end

_GOLDEN = 0.6180339887  # whose multiples lie as evenly between 0 and 1 as any can
_LEAST_SHARE = 0.03
_FILL = 0.95  # of the limit, since some stretches of a text take more tokens than its mean


def cut_long(
    texts: pa.Array,
    documents: Ragged,
    may_cut: Flags,
    most: int,
    vary: bool,
    encode: Callable[[pa.Array], Ragged],
) -> tuple[Ids, pa.Array, Ragged]:
    """Cut texts at natural places until none has over `most` ids, and encode each section by itself.

    Return the row that each document or section came from, its text and its ids, all in the texts' order.
    """
    rows = np.arange(len(texts))
    while True:
        long = np.flatnonzero((documents.lengths > most) & may_cut[rows])
        wholes = zip(texts.take(to_arrow(long)).to_pylist(), documents.lengths[long].tolist(), strict=True)
        cut = [list(_sections(text, len(text) * _FILL * most / ids, vary)) for text, ids in wholes]
        if sum(map(len, cut)) == len(long):  # none is left, or only single characters are
            return rows, texts, documents
        sections = as_text_array([section for each in cut for section in each])
        short = np.delete(np.arange(len(rows)), long)
        parents = np.concatenate([short, np.repeat(long, list(map(len, cut)))])
        order = np.argsort(parents, kind="stable")
        places = np.concatenate([short, len(rows) + np.arange(len(sections))])[order]
        texts = pa.concat_arrays([texts, sections]).take(to_arrow(places))
        documents = Ragged.concatenate([documents, encode(sections)]).take(places)
        rows = rows[parents[order]]


def _sections(text: str, longest: float, vary: bool) -> Iterator[str]:
    """Yield sections that add up to the text. With `vary`, their limits are spread evenly up to `longest`."""
    start, share = 0, len(text) * _GOLDEN % 1
    while len(text) - start > max(1, longest):
        share = (share + _GOLDEN) % 1
        end = section_end(text, start, max(1, int(longest * (max(share, _LEAST_SHARE) if vary else 1))))
        yield text[start:end]
        start = end
    yield text[start:]
