"""Open a zip file within the limits, whether it is an archive or a document such as DOCX or EPUB."""

import bz2
import copy
import lzma
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import BinaryIO
from xml.etree import ElementTree
from xml.parsers import expat

from corpusmill.readers.files import (
    BLOCK_BYTES,
    MAX_DOCUMENT_BYTES,
    Unreadable,
    check_expansion,
    damaged,
    size_of,
    too_large,
)

ZIP_START = (b"PK\x03\x04", b"PK\x05\x06")  # The second is an archive with no members.
ARCHIVE_ALLOWANCE = 16 << 20
_SMALL_READ = 4096
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, ElementTree.ParseError),
    *(EOFError, OSError, ValueError, LookupError, NotImplementedError),
)


@contextmanager
def opened_zip(file: BinaryIO, kind: str) -> Iterator[zipfile.ZipFile]:
    """Open a zip file, unless it is a bomb. Damage that the block meets is blamed on a file of this kind."""
    size = size_of(file)
    try:
        with zipfile.ZipFile(file) as package:
            check_expansion(declared_size(package), size, ARCHIVE_ALLOWANCE)
            yield package
    except RecursionError:
        raise Unreadable("its XML is nested deeper than the limit of about 300 levels. Remove it.") from None
    except _DAMAGE as error:
        raise damaged(kind, error) from None


def declared_size(package: zipfile.ZipFile) -> int:
    """Return the size of all members, unpacked. No member is read past its own."""
    return sum(member.file_size for member in package.infolist())


def document_kind(package: zipfile.ZipFile) -> str | None:
    """Return the usual suffix of the document that a zip file is, or None for a plain archive."""
    names = {name.replace("\\", "/") for name in package.namelist()}
    if "META-INF/container.xml" in names:
        return ".epub"
    if "[Content_Types].xml" in names:
        folders = {name.partition("/")[0] for name in names}
        kinds = {"word": ".docx", "xl": ".xlsb" if "xl/workbook.bin" in names else ".xlsx", "ppt": ".pptx"}
        return next((suffix for folder, suffix in kinds.items() if folder in folders), None)
    if {"mimetype", "content.xml"} <= names:
        return ".ods" if b"spreadsheet" in next(member_blocks(package, "mimetype"), b"") else ".odt"
    return ".pages" if "Index/Document.iwa" in names else None


def member_name(member: zipfile.ZipInfo) -> str:
    """Return a member's path. macOS and Linux write UTF-8 without the flag that says so."""
    name = member.filename.replace("\\", "/")
    if not member.flag_bits & 0x800:
        with suppress(UnicodeError):
            return name.encode("cp437").decode()
    return name


def member_blocks(package: zipfile.ZipFile, member: zipfile.ZipInfo | str) -> Iterator[bytes]:
    """Yield a member's content. `zipfile` bounds what one read unpacks only for deflate."""
    member = package.getinfo(member) if isinstance(member, str) else member
    if member.flag_bits & 1:
        raise Unreadable(f"{member_name(member)} in it is encrypted. Save a copy without a password.")
    if member.compress_type not in _METHODS:
        raise Unreadable(f"{member_name(member)} in it has a compression that is not read. Unpack it first.")
    if member.compress_type != zipfile.ZIP_BZIP2:
        size = _SMALL_READ if member.compress_type == zipfile.ZIP_LZMA else BLOCK_BYTES
        with package.open(member) as stream:
            yield from iter(partial(stream.read, size), b"")
        return
    packed, left = copy.copy(member), member.file_size
    packed.compress_type, packed.file_size = zipfile.ZIP_STORED, member.compress_size
    del packed.CRC  # It is that of the unpacked bytes, which bzip2 checks too.
    with package.open(packed) as stream, bz2.open(stream) as unpacked:
        for block in iter(partial(unpacked.read, BLOCK_BYTES), b""):
            if (left := left - len(block)) < 0:
                raise ValueError("a member is larger than declared")
            yield block


def xml_bytes(package: zipfile.ZipFile, name: str) -> bytes:
    """Return a part of a document that is XML, unless it is too large or a bomb."""
    member = package.NameToInfo.get(name) or next(
        (each for each in package.infolist() if member_name(each).lower() == name.lower()), None
    )
    if member is None:
        raise ValueError(f"it lacks {name}")
    if member.file_size > MAX_DOCUMENT_BYTES:
        raise too_large()
    content = b"".join(member_blocks(package, member))
    refuse_entities([content])
    return content


def xml_tree(package: zipfile.ZipFile, name: str) -> ElementTree.Element:
    """Parse a part, and drop the namespaces, which differ between the versions of a format."""
    root = ElementTree.fromstring(xml_bytes(package, name))
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2]
        if element.attrib:
            element.attrib = {key.rpartition("}")[2]: value for key, value in element.items()}
    return root


def refuse_entities(blocks: Iterable[bytes]) -> None:
    """Refuse XML that defines an entity of more than one character. Read only up to its first element."""

    def check(name: str, _is_parameter: bool, value: str | None, *_: object) -> None:
        if value is not None and len(value) > 1:
            raise Unreadable(
                f"its XML defines the entity {name[:40]!r}, which could expand without limit. Remove the "
                "file, or save it again with the program that made it."
            )

    def stop(*_: object) -> None:
        raise EOFError

    parser = expat.ParserCreate()
    parser.EntityDeclHandler, parser.StartElementHandler = check, stop
    with suppress(EOFError, expat.ExpatError, ValueError, LookupError):  # Its reader reports any damage.
        for block in blocks:
            parser.Parse(block)
