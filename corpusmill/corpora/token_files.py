"""Read and write the .npz files of windows and the .pt files of streams. A user's own may be anything."""

import zipfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.files import require
from corpusmill.core.npz import write_npz
from corpusmill.corpora.pt import pt_writer
from corpusmill.corpora.stored import Shape, Stored, npz_array, pt_array
from corpusmill.tokens.tokenizer import Tokenizer

_CHECKED_AT_ONCE = 1 << 21


def write_windows(path: Path, tokens: NDArray[np.int32]) -> None:
    write_npz(path, {"tokens": tokens})


def open_windows(path: Path) -> "tuple[Stored | Ids, Shape]":
    """The ids, flat, and their shape. zipfile, zlib and NumPy each raise their own errors for damage."""
    return _of_ids(*npz_array(path, "tokens"), dimensions=2)


def open_stream(path: Path) -> "Stored | Ids":
    """The ids of a one-dimensional tensor, or a `ValueError`. No code in the file runs."""
    return _of_ids(*pt_array(path), dimensions=1)[0]


def _of_ids(ids: "Stored | Ids", shape: Shape, *, dimensions: int) -> "tuple[Stored | Ids, Shape]":
    if ids.dtype.kind not in "iu" or len(shape) != dimensions or len(ids) == 0:
        wanted = "rows of ids" if dimensions == 2 else "one row of ids"
        raise ValueError(f"it holds {ids.dtype} of shape {shape}, not {wanted}")
    return ids, shape


def read_windows(path: Path, tokenizer: Tokenizer, *, seq_len: int) -> NDArray[np.int32]:
    """A split of any integer dtype, as int32."""
    fix = f"Save it with np.savez(file, tokens=array), as integers of shape (rows, {seq_len})."
    require(path)
    try:
        ids, shape = open_windows(path)
        with zipfile.ZipFile(path) as archive:  # mapping skips the checksum
            if archive.testzip():
                raise ValueError("its checksum is wrong")
    except Exception as error:
        raise CorpusmillError(f"{path.as_posix()} is not a readable .npz file ({error}). {fix}") from None
    if shape[1] != seq_len:
        raise CorpusmillError(
            f"{path.as_posix()} holds {ids.dtype} of shape {shape}, and windows.seq_len is {seq_len}. {fix}"
        )
    _check_range(path, ids, tokenizer)
    rows = np.array(ids[:], np.int32).reshape(shape)  # a copy, so that the file may change
    if (rows[:, 0] != tokenizer.bos_id).any():
        warn(
            f"{path.as_posix()}: not every row starts with the BOS id, {tokenizer.bos_id}. Leaks can be "
            f"found only if {tokenizer.path} made these rows."
        )
    return rows


def write_stream(path: Path, tokens: Ids) -> None:
    with pt_writer(path) as append:
        append(tokens)


def read_stream(path: Path, tokenizer: Tokenizer) -> NDArray[np.int32]:
    """All of `checked_stream`, as int32."""
    return np.array(checked_stream(path, tokenizer)[:], np.int32)


def checked_stream(path: Path, tokenizer: Tokenizer) -> "Stored | Ids":
    """A one-dimensional tensor of this tokenizer's ids, of any integer dtype. No code in the file runs."""
    require(path)
    try:
        ids = open_stream(path)
    except ValueError as error:
        raise CorpusmillError(
            f"{path.as_posix()} can't be read ({error}). "
            "Save a one-dimensional tensor of token ids with torch.save."
        ) from None
    _check_range(path, ids, tokenizer)
    return ids


def _check_range(path: Path, ids: "Stored | Ids", tokenizer: Tokenizer) -> None:
    parts = (ids[start : start + _CHECKED_AT_ONCE] for start in range(0, len(ids), _CHECKED_AT_ONCE))
    ends = [int(end) for part in parts for end in (part.min(), part.max())]
    low, high = min(ends), max(ends)
    if low < 0 or high >= tokenizer.vocab_size:
        raise CorpusmillError(
            f"{path.as_posix()} has ids from {low} to {high}, outside the {tokenizer.vocab_size} of "
            f"{tokenizer.path}. Name the tokenizer that made it."
        )
