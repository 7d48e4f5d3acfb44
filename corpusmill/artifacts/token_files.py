"""Read and write files of token ids: bare arrays, the .npz of windows and the .pt of a stream.

Ids stay on disk, and are mapped a slice at a time. A .pt is read and written without torch, which is
optional, takes two seconds to import, and needs the whole tensor in memory.
"""

import math
import pickle
import struct
import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids, offsets_of
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.files import atomic_file, require

if TYPE_CHECKING:
    from corpusmill.tokens.tokenizer import Tokenizer


Shape = tuple[int, ...]
FileIds: TypeAlias = "StoredIds | Ids"  # left on disk, unless the file can't be mapped

_MAX_LOADED_BYTES = 4 << 30  # of an array that is read into memory, decompressed
_CHECKED_AT_ONCE = 1 << 21  # ids
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip member: the lengths of its name and its extra field
_STORAGES = {"torch.IntStorage": "<i4", "torch.LongStorage": "<i8", "torch.ShortStorage": "<i2"}

_ALIGNMENT = 64
_IDS_START = 704  # for any count: the padding absorbs the few bytes by which the pickle and headers grow
_ZIP64 = 0xFFFFFFFF  # a size or an offset of this or more moves to a 64-bit field
_FLAGS = 0x808  # of each member: its name is UTF-8, and its sizes follow its content
# A file's serialization id starts with a hash of its members' names. This is what torch computes on Linux.
_HASH_OF_NAMES = 15728199511854643026
# Pickles `torch._utils._rebuild_tensor_v2(storage "0" of COUNT ints, 0, (COUNT,), (1,), False, {})`.
_TENSOR = (
    b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\nq\x00((X\x07\x00\x00\x00storageq\x01ctorch\nIntStorage\n"
    b"q\x02X\x01\x00\x00\x000q\x03X\x03\x00\x00\x00cpuq\x04COUNTtq\x05QK\x00COUNT\x85q\x06K\x01\x85q\x07"
    b"\x89ccollections\nOrderedDict\nq\x08)Rq\ttq\nRq\x0b."
)


@dataclass(frozen=True)
class StoredIds:
    """A flat array in a file. Each slice is mapped by itself, so a long scan holds no memory or files."""

    path: Path
    dtype: np.dtype[Any]
    offset: int
    count: int

    @classmethod
    def rest(cls, path: Path, dtype: np.dtype[Any], offset: int) -> "StoredIds":
        """Return the array that fills a file from `offset` to its end."""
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
class JoinedIds:
    """Ids end to end, in one file or several. The length is in tokens."""

    files: "tuple[FileIds, ...]"

    def __len__(self) -> int:
        return int(self._starts[-1])

    @cached_property
    def _starts(self) -> NDArray[np.int64]:
        return offsets_of([len(file) for file in self.files])

    def read(self, start: int = 0, stop: int | None = None) -> Ids:
        """Return the ids at these positions, read-only. Within one file they are mapped, not copied."""
        stop = len(self) if stop is None else min(stop, len(self))
        if start >= stop:
            return np.zeros(0, np.int32)
        first, last = np.searchsorted(self._starts, [start, stop - 1], side="right") - 1
        parts = [
            self.files[index][max(0, start - self._starts[index]) : stop - self._starts[index]]
            for index in range(first, last + 1)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def read_windows(path: Path, tokenizer: "Tokenizer", *, seq_len: int) -> NDArray[np.int32]:
    """Read a split of any integer dtype as int32, and check that it suits the tokenizer and `seq_len`."""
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


def read_stream(path: Path, tokenizer: "Tokenizer") -> FileIds:
    """Open a one-dimensional tensor of any integer dtype, and check that its ids are the tokenizer's."""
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


def _check_range(path: Path, ids: FileIds, tokenizer: "Tokenizer") -> None:
    parts = (ids[start : start + _CHECKED_AT_ONCE] for start in range(0, len(ids), _CHECKED_AT_ONCE))
    ends = [int(end) for part in parts for end in (part.min(), part.max())]
    low, high = min(ends), max(ends)
    if low < 0 or high >= tokenizer.vocab_size:
        raise CorpusmillError(
            f"{path.as_posix()} has ids from {low} to {high}, outside the {tokenizer.vocab_size} of "
            f"{tokenizer.path}. Name the tokenizer that made it."
        )


def open_windows(path: Path) -> tuple[FileIds, Shape]:
    """Return the ids, flat, and their shape. For damage, zipfile, zlib and NumPy raise their own errors."""
    return _of_ids(*npz_array(path, "tokens"), dimensions=2)


def open_stream(path: Path) -> FileIds:
    """Return the ids of a one-dimensional tensor, or raise a `ValueError`. No code in the file runs."""
    return _of_ids(*_pt_array(path), dimensions=1)[0]


def _of_ids(ids: FileIds, shape: Shape, *, dimensions: int) -> tuple[FileIds, Shape]:
    if ids.dtype.kind not in "iu" or len(shape) != dimensions or len(ids) == 0:
        wanted = "rows of ids" if dimensions == 2 else "one row of ids"
        raise ValueError(f"it holds {ids.dtype} of shape {shape}, not {wanted}")
    return ids, shape


def npz_array(path: Path, key: str) -> tuple[FileIds, Shape]:
    """Return one array of an .npz file, flat, and its shape. A compressed one is read into memory."""
    with zipfile.ZipFile(path) as archive:
        if f"{key}.npy" not in archive.namelist():
            raise ValueError(f"it has no array named `{key}`")
        member = archive.getinfo(f"{key}.npy")
        with archive.open(member) as file:
            if member.compress_type == zipfile.ZIP_STORED and np.lib.format.read_magic(file) == (1, 0):
                shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
                if not fortran_order and not dtype.hasobject:
                    return _in_member(path, member, dtype, file.tell(), math.prod(shape)), shape
            if member.file_size > _MAX_LOADED_BYTES:
                raise ValueError(
                    f"`{key}` can't be mapped, and is over the limit of {_MAX_LOADED_BYTES >> 30} GB"
                )
            file.seek(0)
            array = np.lib.format.read_array(file, allow_pickle=False)
    return array.reshape(-1), array.shape


def _pt_array(path: Path) -> tuple[FileIds, Shape]:
    """Return the tensor of a .pt file, flat, and its shape. Any but a plain integer one is left to torch."""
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
    try:
        import torch  # only a damaged file, or a tensor that no stage wrote, gets this far
    except ModuleNotFoundError:
        raise ValueError("it is damaged, or only torch can read it: install corpusmill[torch]") from None
    try:
        array = torch.load(path, map_location="cpu", weights_only=True).numpy()
    except Exception:  # its own message suggests turning off the protection
        raise ValueError("it is damaged, or not a plain tensor") from None
    return array.reshape(-1), array.shape


class _Tensor:
    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments


class _TensorReader(pickle.Unpickler):
    """An unpickler that imports and runs nothing, and gives the arguments of a tensor."""

    def find_class(self, module: str, name: str) -> Any:
        known = {**_STORAGES, "torch._utils._rebuild_tensor_v2": _Tensor, "collections.OrderedDict": dict}
        return known[f"{module}.{name}"]

    def persistent_load(self, storage: Any) -> Any:
        return storage


def _in_member(path: Path, member: zipfile.ZipInfo, dtype: np.dtype[Any], skip: int, count: int) -> StoredIds:
    """Locate the array that starts `skip` bytes into an uncompressed member of a zip archive."""
    if member.file_size < skip + count * dtype.itemsize:
        raise ValueError(f"{member.filename} is cut off")
    with path.open("rb") as file:
        file.seek(member.header_offset)
        names = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
    return StoredIds(path.absolute(), dtype, member.header_offset + _LOCAL_HEADER.size + names + skip, count)


def write_windows(path: Path, tokens: NDArray[np.int32]) -> None:
    """Write windows as the array `tokens` of an .npz file."""
    # Compressing takes longer than making the windows, and its bytes depend on the system's zlib.
    with atomic_file(path) as file:
        np.savez(file, tokens=tokens)


def write_stream(path: Path, parts: Iterable[Ids]) -> None:
    """Write ids as a one-dimensional int32 tensor, a part at a time, with the bytes of `torch.save` in 2.13.

    The file is an uncompressed zip archive. `zipfile` can't write it, since torch aligns each member and
    fills the headers in its own way.
    """
    size = crc = 0
    with atomic_file(path) as file:
        file.seek(_IDS_START)
        for ids in parts:
            content = np.ascontiguousarray(ids, "<i4").data
            size, crc = size + file.write(content), zlib.crc32(content, crc)
        before, after = around_ids(size, crc)
        file.write(after)
        file.seek(0)
        file.write(before)


def around_ids(size: int, crc: int) -> tuple[bytes, bytes]:
    """Return a .pt file's bytes before and after ids that take `size` bytes and have this CRC-32."""
    members = {
        "data.pkl": _TENSOR.replace(b"COUNT", pickle.dumps(size // 4, protocol=2)[2:-1]),
        ".format_version": b"1",
        ".storage_alignment": b"%d" % _ALIGNMENT,
        "byteorder": b"little",
        "data/0": b"",  # the ids
        "version": b"3\n",
        ".data/serialization_id": None,
    }
    archive, directory, offset, hash_of_crcs = b"", b"", 0, 0
    for name, known in members.items():
        content = b"%020d%020d" % (_HASH_OF_NAMES, hash_of_crcs) if known is None else known
        own_size, own_crc = (len(content), zlib.crc32(content)) if content else (size, crc)
        header, footer, entry = _zip_records(f"archive/{name}".encode(), offset, own_size, own_crc)
        archive, directory = archive + header + content + footer, directory + entry
        offset += len(header) + own_size + len(footer)
        # torch combines the members' checksums with Boost's `hash_combine`.
        hash_of_crcs ^= (own_crc + 0x9E3779B9 + (hash_of_crcs << 6) + (hash_of_crcs >> 2)) % 2**64
    listed = len(members), len(members), len(directory)
    # torch always ends with the records of zip64. The rest of the first takes 44 bytes, and says that it is
    # made on Unix by zip 3.0, and needs zip 4.5.
    archive += directory + struct.pack("<4sQ2H8x4Q", b"PK\6\6", 44, 0x31E, 45, *listed, offset)
    archive += struct.pack("<4s4xQL", b"PK\6\7", offset + len(directory), 1)
    archive += struct.pack("<4s4x2H2L2x", b"PK\5\6", *listed, min(offset, _ZIP64))
    return archive[:_IDS_START], archive[_IDS_START:]


def _zip_records(name: bytes, offset: int, size: int, crc: int) -> tuple[bytes, bytes, bytes]:
    """Return a member's header, its footer and its entry in the directory, as torch fills them."""

    def zip64_field(stored_size: int) -> bytes:
        values = [size, stored_size] if size >= _ZIP64 else []
        values += [offset] if offset >= _ZIP64 else []
        return struct.pack(f"<2H{len(values)}Q", 1, 8 * len(values), *values) if values else b""

    extra = zip64_field(stored_size=0)  # torch writes the header before it has counted the stored bytes
    # The padding is an extra field named FB, with a header of four bytes.
    padding = -(offset + _LOCAL_HEADER.size + len(name) + len(extra) + 4) % _ALIGNMENT
    extra += struct.pack("<2sH", b"FB", padding) + b"Z" * padding
    header = struct.pack("<4s2xH18x2H", b"PK\3\4", _FLAGS, len(name), len(extra)) + name + extra
    footer = struct.pack("<4sL2Q" if max(size, offset) >= _ZIP64 else "<4s3L", b"PK\7\x08", crc, size, size)
    extra, short_size = zip64_field(size), min(size, _ZIP64)
    fields = (_FLAGS, crc, short_size, short_size, len(name), len(extra), min(offset, _ZIP64))
    return header, footer, struct.pack("<4s4xH6x3L2H10xL", b"PK\1\2", *fields) + name + extra
