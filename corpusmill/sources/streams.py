"""From a file's bytes to UTF-8 with LF line ends, whatever its compression and encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, BinaryIO

import pyarrow as pa

from corpusmill.sources.options import BLOCK_BYTES, ReadOptions, Unreadable, check_expansion

COMPRESSED_SUFFIXES = {".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz"}
_PACKED_BYTES = 1 << 16  # compressed input read at a time

# UTF-32 comes first, since its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UNPACKERS: dict[bytes, Callable[[Any], Iterator[bytes]]] = {
    rb"\x1f\x8b\x08": lambda file: _blocks_of(gzip.open(file)),  # noqa: SIM115
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": lambda file: _joined_streams(file, bz2.BZ2Decompressor),
    rb"\xfd7zXZ\x00": lambda file: _joined_streams(file, lzma.LZMADecompressor),
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda file: _blocks_of(
        pa.CompressedInputStream(file, "zstd")
    ),
}


class _Lent(io.RawIOBase):
    """Arrow closes the file under a stream that it drops, and we may need to read that file again."""

    def __init__(self, file: BinaryIO) -> None:
        self.read = file.read  # type: ignore[method-assign]

    def readable(self) -> bool:
        return True


def size_of(file: BinaryIO) -> int:
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    return size


def unpacker_for(head: bytes) -> Callable[[Any], Iterator[bytes]] | None:
    return next((unpack for magic, unpack in _UNPACKERS.items() if re.match(magic, head)), None)


def unpacked_blocks(file: BinaryIO) -> Iterator[bytes]:
    """The file's content from its start, decompressed if it starts as a compressed file does."""
    size = size_of(file)
    unpack = unpacker_for(file.read(16))
    file.seek(0)
    if unpack is None:
        yield from iter(lambda: file.read(min(BLOCK_BYTES, size)), b"")
        return
    unpacked = 0
    try:
        for block in unpack(_Lent(file)):
            unpacked += len(block)
            check_expansion(unpacked, size)
            yield block
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        raise damaged("compressed", error) from None


def _blocks_of(stream: Any) -> Iterator[bytes]:
    with stream:
        yield from iter(lambda: stream.read(BLOCK_BYTES), b"")


def _joined_streams(file: BinaryIO, new_unpacker: Callable[[], Any]) -> Iterator[bytes]:
    """`bz2.open` and `lzma.open` take padding, or a later stream that is damaged, for the file's end."""
    block, packed = bytearray(), b""
    while packed or (packed := file.read(_PACKED_BYTES)):
        if not (packed := packed.lstrip(b"\0")):
            continue
        unpacker = new_unpacker()
        while not unpacker.eof:
            if unpacker.needs_input and not (packed := packed or file.read(_PACKED_BYTES)):
                raise EOFError("it has no end marker")
            block += unpacker.decompress(packed, BLOCK_BYTES - len(block))
            packed = b""
            if len(block) == BLOCK_BYTES:
                yield bytes(block)
                block.clear()
        packed = unpacker.unused_data
    if block:
        yield bytes(block)


def damaged(kind: str, error: object) -> Unreadable:
    detail = str(error).strip().partition("\n")[0][:200]
    return Unreadable(f"this {kind} file is cut off or damaged ({detail}). Copy or download it again.")


def wide_encoding(head: bytes) -> str | None:
    """UTF-16 or UTF-32 by its mark, or UTF-16 by the zero byte beside each Latin letter."""
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[0:2000:2], head[1:2000:2]
    for encoding, high, low in (("utf-16-le", odd, even), ("utf-16-be", even, odd)):
        if high.count(0) > 0.6 * len(high) > 0 and not re.search(rb"[\x00-\x08]", _beside_zeros(high, low)):
            return encoding
    return None


def _beside_zeros(high: bytes, low: bytes) -> bytes:
    return bytes(byte for other, byte in zip(high, low, strict=False) if other == 0)


def text_blocks(file: BinaryIO, options: ReadOptions) -> Iterator[bytes]:
    """The content as UTF-8 with LF and no mark. Bytes that are not UTF-8 pass, for the reader to refuse."""
    fallback = options.encoding if options.encoding and not _is_utf8(unpacked_blocks(file)) else None
    blocks = unpacked_blocks(file)
    first = next(blocks, b"")
    if encoding := wide_encoding(first) or fallback:
        blocks = _recoded(chain([first], blocks), encoding, options)
        first = next(blocks, b"")
    while first.startswith(codecs.BOM_UTF8):
        first = first[3:]
    return _with_lf(chain([first], blocks))


def _is_utf8(blocks: Iterable[bytes]) -> bool:
    try:
        for _ in codecs.iterdecode(blocks, "utf-8"):
            pass
    except UnicodeDecodeError:
        return False
    return True


def _recoded(blocks: Iterable[bytes], encoding: str, options: ReadOptions) -> Iterator[bytes]:
    try:
        for text in codecs.iterdecode(blocks, encoding):
            yield text.encode()
    except UnicodeError as error:
        raise Unreadable(
            f"not valid {encoding} ({getattr(error, 'reason', error)}). "
            f"Save it as UTF-8, or set {options.setting}.encoding to the encoding that it has."
        ) from None


def _with_lf(blocks: Iterable[bytes]) -> Iterator[bytes]:
    after_cr = False
    for block in blocks:
        rest = block.removeprefix(b"\n") if after_cr else block
        after_cr = block.endswith(b"\r")
        yield rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in rest else rest


def decoded(blocks: Iterable[bytes], options: ReadOptions) -> Iterator[str]:
    line = 1
    try:
        for text in codecs.iterdecode(blocks, "utf-8"):
            line += text.count("\n")
            yield text
    except UnicodeDecodeError as error:
        raise not_utf8(error, options, line + error.object.count(b"\n", 0, error.start)) from None


def not_utf8(error: UnicodeDecodeError, options: ReadOptions, line: int | None = None) -> Unreadable:
    return Unreadable(
        f"not UTF-8 (byte 0x{error.object[error.start]:02X}). Save the file as UTF-8, or set "
        f"{options.setting}.encoding to its encoding, such as windows-1252.",
        line,
    )
