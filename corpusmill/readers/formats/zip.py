"""Open a zip file within the limits, whether it is an archive or a document such as DOCX or EPUB."""

import bz2
import copy
import lzma
import posixpath
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import BinaryIO
from xml.etree.ElementTree import Element
from xml.parsers import expat

from corpusmill.readers.files import BLOCK_BYTES, Unreadable, check_expansion, damaged, size_of
from corpusmill.readers.formats.xml import xml_elements

ZIP_START = (b"PK\x03\x04", b"PK\x05\x06")  # The second is an archive with no members.
ARCHIVE_ALLOWANCE = 16 << 20
_SMALL_READ = 4096
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_DAMAGE = (
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, expat.ExpatError),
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


def part_named(package: zipfile.ZipFile, name: str) -> zipfile.ZipInfo | None:
    """Find a document's part, in any letter case."""
    others = (each for each in package.infolist() if member_name(each).lower() == name.lower())
    return package.NameToInfo.get(name) or next(others, None)


def part_blocks(package: zipfile.ZipFile, name: str) -> Iterator[bytes]:
    """Yield the content of a part that the document must have."""
    if (member := part_named(package, name)) is None:
        raise ValueError(f"it lacks {name}")
    return member_blocks(package, member)


def xml_tree(package: zipfile.ZipFile, name: str) -> Element:
    """Parse a part whole."""
    [root] = xml_elements(part_blocks(package, name))
    return root


def related_parts(package: zipfile.ZipFile, name: str) -> dict[str, tuple[str, str]]:
    """Return, by their ids, the kind and the path of the parts that one of an Office file refers to."""
    folder, file = posixpath.split(name)
    index = posixpath.join(folder, "_rels", f"{file}.rels")
    return {
        link.attrib["Id"]: (
            link.attrib["Type"].rpartition("/")[2],
            posixpath.normpath(posixpath.join(folder, link.attrib["Target"])).lstrip("/"),
        )
        for link in (xml_tree(package, index) if part_named(package, index) else ())
    }


def main_part(package: zipfile.ZipFile) -> str:
    """Return the path of an Office file's document or workbook, which programs name differently."""
    usual = "xl/workbook.xml" if part_named(package, "xl/workbook.xml") else "word/document.xml"
    return dict(related_parts(package, "").values()).get("officeDocument", usual)
