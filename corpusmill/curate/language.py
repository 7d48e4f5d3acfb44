"""Name each document's language with CLD2, whose model is in its wheel, and keep those that are wanted."""

from collections.abc import Collection
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pycld2

from corpusmill.core.arrays import offsets_of, slices, text_buffers
from corpusmill.core.documents import with_column
from corpusmill.curate.parts import joined_lines
from corpusmill.curate.rule import Batch, Census, Change, Failure, Findings, found

UNKNOWN = "und"

# A long text is judged by some windows spread over it, so that a header or a quotation can't decide.
_WINDOWS, _WINDOW_BYTES = 4, 400
_ISO_CODES = {"iw": "he", "jw": "jv", "no": "nb", "zh-Hant": "zh", "sr-ME": "sr", "un": UNKNOWN}
_GROUPS = {"no": {"nb", "nn"}, "fil": {"tl"}}
_REFUSED = r"[\x00-\x08\x0b\x0e-\x1f\x7f-\x9f\x{fdd0}-\x{fdef}" + "".join(
    rf"\x{{{plane:x}fffe}}\x{{{plane:x}ffff}}" for plane in range(17)
) + "]"  # fmt: skip


def language(wanted: Collection[str], batch: Batch) -> Findings:
    codes = languages_of(batch.texts)
    kept = {member for code in wanted for member in _GROUPS.get(code, [code])}
    yield Census("languages", codes)
    yield Change(with_column(batch.table, "language", codes))
    yield Failure("language", np.array([code not in kept for code in codes]), found(codes.__getitem__))


def languages_of(texts: pa.Array) -> list[str]:
    samples = pc.replace_substring_regex(_samples(texts), _REFUSED, " ").cast(pa.large_binary())
    answers = (pycld2.detect(sample, isPlainText=True, bestEffort=True) for sample in samples.to_pylist())
    return [_iso_code(details[0][1]) for _, _, details in answers]


def known_languages() -> list[str]:
    codes = {_iso_code(code) for name, code in pycld2.LANGUAGES if name in pycld2.DETECTED_LANGUAGES}
    return sorted({*codes, *_GROUPS, UNKNOWN})


@cache
def _iso_code(code: str) -> str:
    """CLD2 names a script, as in `xx-Runr`, where it knows no language for it."""
    return UNKNOWN if code.startswith("xx") else _ISO_CODES.get(code, code)


def _samples(texts: pa.Array) -> pa.Array:
    data, offsets = text_buffers(texts)
    lengths = np.diff(offsets)
    is_long = lengths > _WINDOWS * _WINDOW_BYTES
    if not is_long.any():
        return texts
    counts = np.where(is_long, _WINDOWS, 1)
    text = np.repeat(np.arange(len(texts)), counts)
    window = np.arange(len(text)) - offsets_of(counts)[text]
    sizes = np.where(is_long, _WINDOW_BYTES, lengths)[text]
    starts = (
        offsets[text] + (lengths[text] // counts[text]) * window + (lengths // counts)[text] // 2 - sizes // 2
    )
    bounds = np.stack([starts, starts + sizes])
    for _ in range(3):  # back to the start of a character
        bounds -= (bounds < len(data)) & (data.take(bounds, mode="clip") >> 6 == 0b10)
    return joined_lines(slices(data, *bounds), counts)
