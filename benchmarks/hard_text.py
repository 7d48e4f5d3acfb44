"""Random text in which no word comes twice, which is the worst case for a cache of words."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.core.arrays import texts_from

_DOCUMENT_BYTES = 9000


def new_words(size: int) -> pa.Array:
    """Each has eight letters."""
    letters = np.random.default_rng(0).integers(ord("a"), ord("z") + 1, (size // 9, 9), np.uint8)
    letters[:, 0] = ord(" ")
    return _documents(letters.ravel())


def chinese(size: int) -> pa.Array:
    return _documents(_han(size))


def one_chinese_document(size: int) -> pa.Array:
    data = _han(size)
    return texts_from(data, np.array([0, len(data)]))


def _han(size: int) -> NDArray[np.uint8]:
    """With a comma after every eleven, and no space."""
    codes = np.random.default_rng(0).integers(0x4E00, 0x9FA0, size // 3, np.uint16)
    codes[::12] = 0xFF0C
    return np.frombuffer(codes.astype("<u2").tobytes().decode("utf-16-le").encode(), np.uint8)


def _documents(data: NDArray[np.uint8]) -> pa.Array:
    return texts_from(data, np.arange(0, len(data) + 1, _DOCUMENT_BYTES))


# How to make each, and its megabytes. No document may be much longer than the last.
HARD_TEXTS = {
    "words that all differ": (new_words, 90),
    "random Chinese characters": (chinese, 90),
    "random Chinese characters in one document": (one_chinese_document, 67),
}
