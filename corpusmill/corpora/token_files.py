"""Read and write the .npz files of windows and the .pt files of streams. A user's own may be anything."""

import zipfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.files import atomic_file, require
from corpusmill.tokens.tokenizer import Tokenizer

MAX_SPLIT_BYTES = 4 << 30  # of a test split's array, decompressed


def write_windows(path: Path, tokens: NDArray[np.int32]) -> None:
    # Not compressed: that would take three times as long as reading and encoding.
    with atomic_file(path) as file:
        np.savez(file, tokens=tokens)


def read_windows(path: Path, tokenizer: Tokenizer, *, seq_len: int) -> NDArray[np.int32]:
    """A split of any integer dtype, as int32."""
    fix = f"Save it with np.savez(file, tokens=array), as integers of shape (rows, {seq_len})."
    try:
        with zipfile.ZipFile(require(path)) as archive:
            if archive.getinfo("tokens.npy").file_size > MAX_SPLIT_BYTES:
                raise ValueError(f"it is over the limit of {MAX_SPLIT_BYTES >> 30} GB")
            with archive.open("tokens.npy") as member:
                tokens = np.lib.format.read_array(member, allow_pickle=False)
    except CorpusmillError:
        raise
    except KeyError:
        raise CorpusmillError(f"{path.as_posix()} has no array named `tokens`. {fix}") from None
    except Exception as error:  # zipfile, zlib and NumPy each have their own
        raise CorpusmillError(f"{path.as_posix()} is not a readable .npz file ({error}). {fix}") from None
    if tokens.dtype.kind not in "iu" or tokens.shape[1:] != (seq_len,) or len(tokens) == 0:
        raise CorpusmillError(
            f"{path.as_posix()} holds {tokens.dtype} of shape {tokens.shape}, and windows.seq_len is "
            f"{seq_len}. {fix}"
        )
    rows = _as_ids(path, tokens, tokenizer)
    if (rows[:, 0] != tokenizer.bos_id).any():
        warn(
            f"{path.as_posix()}: not every row starts with the BOS id, {tokenizer.bos_id}. Leaks can be "
            f"found only if {tokenizer.path} made these rows."
        )
    return rows


def write_stream(path: Path, tokens: Ids) -> None:
    import torch

    # An open file, since torch.save would put a path's name in the bytes.
    with atomic_file(path) as file:
        torch.save(torch.from_numpy(np.require(tokens, np.int32, ["C", "W"])), file)


def read_stream(path: Path, tokenizer: Tokenizer) -> NDArray[np.int32]:
    """A one-dimensional tensor of any integer dtype, as int32. No code in the file runs."""
    import torch

    fix = "Save a one-dimensional tensor of token ids with torch.save."
    require(path)
    try:
        loaded = torch.load(path, map_location="cpu", weights_only=True)
        tokens = loaded.numpy()
    except Exception:  # whatever the restricted unpickler refuses, or anything but a plain tensor
        raise CorpusmillError(f"{path.as_posix()} is not a plain tensor. {fix}") from None
    if tokens.dtype.kind not in "iu" or tokens.ndim != 1 or len(tokens) == 0:
        raise CorpusmillError(f"{path.as_posix()} holds {tokens.dtype} of shape {tokens.shape}. {fix}")
    return _as_ids(path, tokens, tokenizer)


def _as_ids(path: Path, tokens: Ids, tokenizer: Tokenizer) -> NDArray[np.int32]:
    low, high = int(tokens.min()), int(tokens.max())
    if low < 0 or high >= tokenizer.vocab_size:
        raise CorpusmillError(
            f"{path.as_posix()} has ids from {low} to {high}, outside the {tokenizer.vocab_size} of "
            f"{tokenizer.path}. Name the tokenizer that made it."
        )
    return np.ascontiguousarray(tokens, np.int32)
