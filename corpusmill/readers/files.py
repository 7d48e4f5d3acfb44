"""Open a source's files, whatever their compression and encoding, within the limits that all readers keep."""

import bz2
import codecs
import io
import lzma
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import partial
from itertools import chain
from typing import Any, BinaryIO, NamedTuple

from zlib_ng import zlib_ng

# MERGED A source's files, how they are read, and the limits that every reader keeps.

MAX_DOCUMENT_BYTES = 64 << 20
# A file may always unpack to MAX_EXPANSION times its size, or to this if it is more.
UNPACKED_ALLOWANCE = 256 << 20
MAX_EXPANSION = 200  # text compresses 3 to 30 times
BLOCK_BYTES = 2 << 20  # input read at a time


@dataclass(frozen=True)
class SourceFile:
    name: str  # as origins record it
    open: Callable[[], BinaryIO]
    size: int
    path: str | None = None  # absolute, if it is on a disk


@dataclass(frozen=True, kw_only=True, eq=False)  # hashed by identity, as a cache key for each row
class ReadOptions:
    setting: str  # the source's dotted key, for errors
    format: str = "auto"
    text_field: str | None = None
    encoding: str | None = None
    lone_file: bool = False  # no setting: whether the source is one file
    delimiter: str | None = None
    quoting: str = "auto"
    header: Sequence[str] | None = None  # the names of a CSV's columns, if it has no header
    rows_field: str | None = None  # the list that holds a JSON file's rows
    split: str | None = None
    columns: Sequence[str] | None = None
    where: Mapping[str, Any] | None = None
    html: str | None = None
    chat_fields: Mapping[str, Any] | None = None
    keep_rejected: bool = False  # no setting: a set of labelled answers asks for it
    separator: str | None = None
    section_chars: int | None = None
    max_bad_rows: int = 0
    drop_secrets: bool = True
    max_documents: int | None = None
    seed: int | None = None  # None keeps the order
    shuffle_buffer: int | None = None


def read_options(setting: str, values: Mapping[str, Any]) -> ReadOptions:
    """From a source's checked settings, as plain values."""
    shared = {field.name: values[field.name] for field in fields(ReadOptions) if field.name in values}
    shuffle = values["shuffle"] or {}
    return ReadOptions(
        setting=setting,
        drop_secrets=values["secrets"] == "drop",
        seed=shuffle.get("seed"),
        shuffle_buffer=shuffle.get("buffer"),
        **shared,
    )


class Unreadable(Exception):
    """What is wrong with a file or a row, and the fix. Whoever knows the file's name adds it."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.line = line


def too_large(line: int | None = None, fix: str = "Cut it up or remove it.") -> Unreadable:
    return Unreadable(
        f"larger than the limit of {MAX_DOCUMENT_BYTES >> 20} MiB for one document. {fix}", line
    )


def damaged(kind: str, error: object) -> Unreadable:
    detail = str(error).strip().partition("\n")[0][:200]
    return Unreadable(f"this {kind} file is cut off or damaged ({detail}). Copy or download it again.")


def check_expansion(unpacked: int, packed: int) -> None:
    if unpacked > max(UNPACKED_ALLOWANCE, MAX_EXPANSION * packed):
        raise Unreadable(
            f"unpacks past the limit of {UNPACKED_ALLOWANCE >> 20} MiB or {MAX_EXPANSION} times its size, "
            "whichever is more. If it really is your data, store it without compression."
        )


# MERGED From a file's bytes to UTF-8 with LF line ends, whatever its compression and encoding.

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_PACKED_BYTES = 1 << 18  # compressed input read at a time

# UTF-32 comes first, since its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_LONG_WINDOW: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # as `zstd --long=31` needs
_GZIP_WRAPPER = 16 + zlib_ng.MAX_WBITS
_UNPACKERS: dict[bytes, Callable[[], Any]] = {
    # Three times as fast as zlib. This class, unlike `decompressobj`, has the interface of the others.
    rb"\x1f\x8b\x08": partial(zlib_ng._ZlibDecompressor, _GZIP_WRAPPER),
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.BZ2Decompressor,
    rb"\xfd7zXZ\x00": lzma.LZMADecompressor,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": partial(zstd.ZstdDecompressor, options=_LONG_WINDOW),
}
_DAMAGE: tuple[Any, ...] = (EOFError, OSError, zlib_ng.error, lzma.LZMAError, zstd.ZstdError)


class OpenFile(NamedTuple):
    """What a format's reader is given. Each call reads from the start."""

    file: BinaryIO
    suffix: str
    options: ReadOptions
    encoding: str = "utf-8"

    def blocks(self) -> Iterator[bytes]:
        return _text_blocks(self.file, self.encoding, self.options)

    def parts(self) -> Iterator[str]:
        return decoded(self.blocks(), self.options)


def size_of(file: BinaryIO) -> int:
    size = file.seek(0, io.SEEK_END)
    file.seek(0)
    return size


def unpacker_for(head: bytes) -> Callable[[], Any] | None:
    return next((unpack for magic, unpack in _UNPACKERS.items() if re.match(magic, head)), None)


def unpacked_blocks(file: BinaryIO) -> Iterator[bytes]:
    """The file's content from its start, decompressed if it starts as a compressed file does."""
    size = size_of(file)
    new_unpacker = unpacker_for(file.read(16))
    file.seek(0)
    if new_unpacker is None:
        yield from iter(lambda: file.read(min(BLOCK_BYTES, size)), b"")
        return
    unpacked = 0
    try:
        for block in _joined_streams(file, new_unpacker):
            unpacked += len(block)
            check_expansion(unpacked, size)
            yield block
    except _DAMAGE as error:
        raise damaged("compressed", error) from None


def _joined_streams(file: BinaryIO, new_unpacker: Callable[[], Any]) -> Iterator[bytes]:
    """`bz2.open` and `lzma.open` take padding, or a later stream that is damaged, for the file's end."""
    parts: list[bytes] = []
    room, packed = BLOCK_BYTES, b""
    while packed or (packed := file.read(_PACKED_BYTES)):
        if not (packed := packed.lstrip(b"\0")):
            continue
        unpacker = new_unpacker()
        while not unpacker.eof:
            if unpacker.needs_input and not (packed := packed or file.read(_PACKED_BYTES)):
                raise EOFError("it has no end marker")
            parts.append(unpacker.decompress(packed, room))
            room, packed = room - len(parts[-1]), b""
            if room == 0:
                yield b"".join(parts)  # `join` releases the GIL, and copying a bytearray doesn't
                parts, room = [], BLOCK_BYTES
        packed = unpacker.unused_data
    if block := b"".join(parts):
        yield block


def encoding_of(file: BinaryIO, head: bytes, options: ReadOptions) -> tuple[str, bool]:
    """The file's encoding, and whether it could as well be read in another.

    A byte order mark decides, then the setting. A source of several files may mix UTF-8 with the stated
    encoding, so there a file with valid UTF-8 letters is UTF-8.
    """
    marked = next((encoding for mark, encoding in _MARKS.items() if head.startswith(mark)), None)
    if marked or not (stated := options.encoding):
        return marked or _unmarked_utf16(head) or "utf-8", False
    if not _decodes(file, "utf-8") or _decodes(file, "ascii"):
        return (None if options.lone_file else _unmarked_utf16(head)) or stated, False
    if codecs.lookup(stated).name.startswith("utf-8") or not _decodes(file, stated):
        return "utf-8", False
    return stated if options.lone_file else "utf-8", True


def _unmarked_utf16(head: bytes) -> str | None:
    """Known by the zero byte beside each Latin letter."""
    even, odd = head[0:2000:2], head[1:2000:2]
    for encoding, high, low in (("utf-16-le", odd, even), ("utf-16-be", even, odd)):
        if high.count(0) > 0.6 * len(high) > 0 and all(
            zero or byte > 8 for zero, byte in zip(high, low, strict=False)
        ):
            return encoding
    return None


def _decodes(file: BinaryIO, encoding: str) -> bool:
    try:
        return all(codecs.iterdecode(unpacked_blocks(file), encoding))  # it yields no empty text
    except UnicodeError:
        return False


def _text_blocks(file: BinaryIO, encoding: str, options: ReadOptions) -> Iterator[bytes]:
    """The content as UTF-8 with LF and no mark. Bytes that are not UTF-8 pass, for the reader to refuse."""
    blocks = unpacked_blocks(file)
    if encoding != "utf-8":
        blocks = map(str.encode, codecs.iterdecode(blocks, encoding))
    try:
        first, after_cr = next(blocks, b""), False
        while first.startswith(codecs.BOM_UTF8):
            first = first[3:]
        for block in chain([first], blocks):
            rest = block.removeprefix(b"\n") if after_cr else block
            after_cr = block.endswith(b"\r")
            yield rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in rest else rest
    except UnicodeError as error:
        raise Unreadable(
            f"not valid {encoding} ({getattr(error, 'reason', error)}). "
            f"Save it as UTF-8, or set {options.setting}.encoding to the encoding that it has."
        ) from None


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
