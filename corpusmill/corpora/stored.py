"""Arrays of ids that stay on disk: in a bare file, an .npz or a .pt.

A .pt is mapped without torch, whose import takes two seconds.
"""

import math
import pickle
import struct
import zipfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids, offsets_of

Shape = tuple[int, ...]

MAX_SPLIT_BYTES = 4 << 30  # of an array that is read into memory, decompressed
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip member: the lengths of its name and its extra field
_STORAGES = {"IntStorage": "<i4", "LongStorage": "<i8", "ShortStorage": "<i2"}


@dataclass(frozen=True)
class Stored:
    """A flat array in a file. Each slice is mapped by itself, so a long scan holds no memory or files."""

    path: Path
    dtype: np.dtype[Any]
    offset: int
    count: int

    @classmethod
    def rest(cls, path: Path, dtype: np.dtype[Any], offset: int) -> "Stored":
        count, extra = divmod(path.stat().st_size - offset, dtype.itemsize)
        if extra or count < 0:
            raise ValueError(f"{path.name} is cut off")
        return cls(path.absolute(), dtype, offset, count)

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, part: slice) -> Ids:
        start, stop, _ = part.indices(self.count)
        if start >= stop:
            return np.zeros(0, self.dtype)
        offset = self.offset + start * self.dtype.itemsize
        return np.asarray(np.memmap(self.path, self.dtype, "r", offset, (stop - start,)))


@dataclass(frozen=True)
class Joined:
    """Ids end to end, in one file or several. Its length is in tokens."""

    files: "tuple[Stored | Ids, ...]"

    def __len__(self) -> int:
        return int(self._starts[-1])

    @cached_property
    def _starts(self) -> NDArray[np.int64]:
        return offsets_of([len(file) for file in self.files])

    def read(self, start: int = 0, stop: int | None = None) -> Ids:
        """The ids at these positions, read-only. Within one file they are mapped, not copied."""
        stop = len(self) if stop is None else min(stop, len(self))
        if start >= stop:
            return np.zeros(0, np.int32)
        first, last = np.searchsorted(self._starts, [start, stop - 1], side="right") - 1
        parts = [
            self.files[index][max(0, start - self._starts[index]) : stop - self._starts[index]]
            for index in range(first, last + 1)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def npz_array(path: Path, key: str) -> "tuple[Stored | Ids, Shape]":
    """One array of an .npz file, flat, and its shape. A compressed one is read into memory."""
    with zipfile.ZipFile(path) as archive:
        if f"{key}.npy" not in archive.namelist():
            raise ValueError(f"it has no array named `{key}`")
        member = archive.getinfo(f"{key}.npy")
        with archive.open(member) as file:
            if member.compress_type == zipfile.ZIP_STORED and np.lib.format.read_magic(file) == (1, 0):
                shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
                if not fortran_order and not dtype.hasobject:
                    return _in_member(path, member, dtype, file.tell(), math.prod(shape)), shape
            if member.file_size > MAX_SPLIT_BYTES:
                raise ValueError(
                    f"`{key}` can't be mapped, and is over the limit of {MAX_SPLIT_BYTES >> 30} GB"
                )
            file.seek(0)
            array = np.lib.format.read_array(file, allow_pickle=False)
    return array.reshape(-1), array.shape


def pt_array(path: Path) -> "tuple[Stored | Ids, Shape]":
    """The tensor of a .pt file, flat, and its shape. Any but a plain integer one is left to torch."""
    try:
        with zipfile.ZipFile(path) as archive:
            root = archive.namelist()[0].partition("/")[0]
            with archive.open(f"{root}/data.pkl") as file:
                (_, dtype, key, *_), first, shape, strides = _TensorReader(file).load().arguments[:4]
            member = archive.getinfo(f"{root}/data/{key}")
            is_plain = member.compress_type == zipfile.ZIP_STORED and (first, strides) == (0, (1,))
            if is_plain and archive.read(f"{root}/byteorder") == b"little":
                return _in_member(path, member, np.dtype(dtype), 0, shape[0]), shape
    except Exception:  # torch has the last word on what is a tensor
        pass
    import torch

    try:
        array = torch.load(path, map_location="cpu", weights_only=True).numpy()
    except Exception:  # its own message suggests turning off the protection
        raise ValueError("it is damaged, or not a plain tensor") from None
    return array.reshape(-1), array.shape


class _Tensor:
    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments


class _TensorReader(pickle.Unpickler):
    """Gives the arguments that torch would build the tensor from. It imports and runs nothing."""

    def find_class(self, module: str, name: str) -> Any:
        known = {f"torch.{storage}": dtype for storage, dtype in _STORAGES.items()}
        return {**known, "torch._utils._rebuild_tensor_v2": _Tensor, "collections.OrderedDict": dict}[
            f"{module}.{name}"
        ]

    def persistent_load(self, storage: Any) -> Any:
        return storage


def _in_member(path: Path, member: zipfile.ZipInfo, dtype: np.dtype[Any], skip: int, count: int) -> Stored:
    if member.file_size < skip + count * dtype.itemsize:
        raise ValueError(f"{member.filename} is cut off")
    with path.open("rb") as file:
        file.seek(member.header_offset)
        names = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
    return Stored(path.absolute(), dtype, member.header_offset + _LOCAL_HEADER.size + names + skip, count)
