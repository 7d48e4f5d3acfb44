"""Write int32 ids as a .pt file, a part at a time, with the bytes that `torch.save` of torch 2.13 gives.

Importing torch takes two seconds, and it needs the whole tensor in memory. The file is an uncompressed zip
archive. `zipfile` can't write it, since torch aligns each member and fills the headers in its own way.
"""

import pickle
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from corpusmill.core.arrays import Ids
from corpusmill.core.files import atomic_file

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


@contextmanager
def pt_writer(path: Path) -> Iterator[Callable[[Ids], None]]:
    """Yield a function that appends ids to the one-dimensional tensor."""
    size = crc = 0

    def append(ids: Ids) -> None:
        nonlocal size, crc
        content = np.ascontiguousarray(ids, "<i4").data
        size, crc = size + file.write(content), zlib.crc32(content, crc)

    with atomic_file(path) as file:
        file.seek(_IDS_START)
        yield append
        before, after = around_ids(size, crc)
        file.write(after)
        file.seek(0)
        file.write(before)


def around_ids(size: int, crc: int) -> tuple[bytes, bytes]:
    """The file's bytes before and after ids that take `size` bytes and have this CRC-32."""
    archive = _Archive()
    archive.add("data.pkl", _TENSOR.replace(b"COUNT", pickle.dumps(size // 4, protocol=2)[2:-1]))
    archive.add(".format_version", b"1")
    archive.add(".storage_alignment", b"%d" % _ALIGNMENT)
    archive.add("byteorder", b"little")
    archive.add_without_content("data/0", size, crc)
    archive.add("version", b"3\n")
    archive.add(".data/serialization_id", b"%020d%020d" % (_HASH_OF_NAMES, archive.hash_of_crcs()))
    content = archive.finish()
    return content[:_IDS_START], content[_IDS_START:]


class _Member(NamedTuple):
    name: bytes
    offset: int
    size: int
    crc: int

    def header(self) -> bytes:
        zip64 = self._zip64_field(stored_size=0)  # torch writes it before it has counted the stored bytes
        padding = -(self.offset + 30 + len(self.name) + len(zip64) + 4) % _ALIGNMENT
        extra = zip64 + struct.pack("<2sH", b"FB", padding) + b"Z" * padding
        fixed = struct.pack("<4s2xH18x2H", b"PK\3\4", _FLAGS, len(self.name), len(extra))
        return fixed + self.name + extra

    def footer(self) -> bytes:
        layout = "<4sL2Q" if max(self.size, self.offset) >= _ZIP64 else "<4s3L"
        return struct.pack(layout, b"PK\7\x08", self.crc, self.size, self.size)

    def directory_entry(self) -> bytes:
        size, offset, extra = min(self.size, _ZIP64), min(self.offset, _ZIP64), self._zip64_field(self.size)
        fields = (_FLAGS, self.crc, size, size, len(self.name), len(extra), offset)
        return struct.pack("<4s4xH6x3L2H10xL", b"PK\1\2", *fields) + self.name + extra

    def _zip64_field(self, stored_size: int) -> bytes:
        values = [self.size, stored_size] * (self.size >= _ZIP64) + [self.offset] * (self.offset >= _ZIP64)
        return struct.pack(f"<2H{len(values)}Q", 1, 8 * len(values), *values) if values else b""


class _Archive:
    def __init__(self) -> None:
        self._members: list[_Member] = []
        self._bytes = b""
        self._left_out = 0

    def add(self, name: str, content: bytes) -> None:
        member = self._new_member(name, len(content), zlib.crc32(content))
        self._bytes += member.header() + content + member.footer()

    def add_without_content(self, name: str, size: int, crc: int) -> None:
        member = self._new_member(name, size, crc)
        self._bytes += member.header() + member.footer()
        self._left_out += size

    def _new_member(self, name: str, size: int, crc: int) -> _Member:
        self._members.append(
            _Member(f"archive/{name}".encode(), self._left_out + len(self._bytes), size, crc)
        )
        return self._members[-1]

    def hash_of_crcs(self) -> int:
        combined = 0
        for member in self._members:
            combined ^= (member.crc + 0x9E3779B9 + (combined << 6) + (combined >> 2)) % 2**64
        return combined

    def finish(self) -> bytes:
        """With the directory and its three end records, of which torch writes the two for zip64 always."""
        directory = b"".join(member.directory_entry() for member in self._members)
        start, size, count = self._left_out + len(self._bytes), len(directory), len(self._members)
        ends = (
            struct.pack("<4sQ2H8x4Q", b"PK\6\6", 44, 0x31E, 45, count, count, size, start),
            struct.pack("<4s4xQL", b"PK\6\7", start + size, 1),
            struct.pack("<4s4x2H2L2x", b"PK\5\6", count, count, size, min(start, _ZIP64)),
        )
        return b"".join([self._bytes, directory, *ends])
