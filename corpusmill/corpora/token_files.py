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
    rows = _as_ids(path, ids[:], tokenizer).reshape(shape)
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
    """A one-dimensional tensor of any integer dtype, as int32. No code in the file runs."""
    require(path)
    try:
        ids = open_stream(path)
    except ValueError as error:
        raise CorpusmillError(
            f"{path.as_posix()} can't be read ({error}). "
            "Save a one-dimensional tensor of token ids with torch.save."
        ) from None
    return _as_ids(path, ids[:], tokenizer)


def _as_ids(path: Path, tokens: Ids, tokenizer: Tokenizer) -> NDArray[np.int32]:
    low, high = int(tokens.min()), int(tokens.max())
    if low < 0 or high >= tokenizer.vocab_size:
        raise CorpusmillError(
            f"{path.as_posix()} has ids from {low} to {high}, outside the {tokenizer.vocab_size} of "
            f"{tokenizer.path}. Name the tokenizer that made it."
        )
    return np.array(tokens, np.int32)  # a copy, so that the file may change
