"""Read a zip or tar archive as a folder, one member at a time. Nothing is written under a member's name."""

import io
import re
import stat
import tarfile
import tempfile
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, BinaryIO, NamedTuple, cast

from corpusmill.core.errors import printable
from corpusmill.readers.files import (
    BLOCK_BYTES,
    SourceFile,
    Unreadable,
    check_expansion,
    damaged,
    is_compressed,
    size_of,
    unpacked_blocks,
)
from corpusmill.readers.formats import holds_archive, is_archive, suffix_of
from corpusmill.readers.formats.zip import (
    ARCHIVE_ALLOWANCE,
    ZIP_START,
    declared_size,
    member_blocks,
    member_name,
    opened_zip,
)
from corpusmill.readers.rows import FileRow, Note
from corpusmill.readers.shuffle import in_reading_order
from corpusmill.readers.splits import CLUTTER, include_filter, left_out
from corpusmill.settings.inputs import FileSource, ReadSettings

_MAX_DEPTH = 3
_HELD_BYTES = 8 << 20  # A larger member waits in a temporary file while it is read.
_OUTSIDE = re.compile(r"^/|^[A-Za-z]:/|(^|/)\.\.(/|$)")


class _Entry(NamedTuple):
    path: str
    size: int
    blocks: Callable[[], Iterator[bytes]] | None  # A link or a device has none.


@dataclass
class _Expansion:
    """What an archive has unpacked to, with all that is packed inside it."""

    packed: int
    unpacked: int = 0

    def add(self, size: int) -> None:
        self.unpacked += size
        check_expansion(self.unpacked, self.packed, ARCHIVE_ALLOWANCE)

    def add_packed(self, member: BinaryIO, path: str) -> None:
        """Add what is packed in a member. An inner archive adds its own as it is listed."""
        member.seek(0)
        if is_compressed(head := member.read(16)):
            for block in unpacked_blocks(member):
                self.add(len(block))
        elif head.startswith(ZIP_START) and not is_archive(path):
            with opened_zip(member, "zip") as package:
                self.add(declared_size(package))


def archive_rows(
    stream: BinaryIO,
    archive: SourceFile,
    settings: ReadSettings,
    suffixes: Counter[str],
    read: Callable[[SourceFile, ReadSettings, Counter[str]], Iterator[FileRow]],
    outer: tuple[_Expansion, ...] = (),
) -> Iterator[FileRow]:
    """Yield what `read` gives for each member, also of the archives inside, and a note for each skipped one.

    The names are listed first, since a file's split depends on the files beside it. Among the `suffixes` of
    the source's files, the members take the archive's place.
    """
    if len(outer) == _MAX_DEPTH:
        raise Unreadable(f"archives are nested past the limit of {_MAX_DEPTH}. Unpack or remove it.")
    expansion = outer[0] if outer else _Expansion(size_of(stream))
    paths, skipped, chosen = _choose(stream, archive, settings, expansion)
    for path, reason in sorted(skipped.items()):
        yield SourceFile(_name(archive, path), io.BytesIO, 0), Note(f"skipped_{reason}")
    suffixes = suffixes - Counter([suffix_of(archive.name)]) + Counter(map(suffix_of, paths))
    with _entries(stream, settings) as entries:
        for path, size, blocks in entries:
            if path not in paths or blocks is None:
                continue
            with tempfile.SpooledTemporaryFile(_HELD_BYTES) as held:
                content = cast(BinaryIO, held)
                for block in blocks():  # `writelines` would hold them all before it moved to disk.
                    content.write(block)
                opened = cast(Callable[[], BinaryIO], partial(nullcontext, content))
                file = SourceFile(_name(archive, path), opened, size, place=_place(archive, path))
                with _blaming(path):
                    expansion.add_packed(content, path)
                    if holds_archive(content, path):
                        yield from archive_rows(content, file, chosen, suffixes, read, (*outer, expansion))
                    else:
                        yield from read(file, chosen, suffixes)


def members_of_other_splits(archive: SourceFile, settings: ReadSettings) -> list[str]:
    """Return the names of the members that are left out for their split."""
    with archive.open() as stream:
        if not holds_archive(stream, archive.name):
            return []
        _, skipped, _ = _choose(stream, archive, settings, _Expansion(archive.size))
    return sorted(_name(archive, path) for path, reason in skipped.items() if reason == "other_split")


def _name(archive: SourceFile, path: str) -> str:
    return printable(f"{archive.name}/{path}")


def _place(archive: SourceFile, path: str) -> str:
    return f"{archive.place}/{path}".lstrip("/")


def _choose(
    stream: BinaryIO, archive: SourceFile, settings: ReadSettings, expansion: _Expansion
) -> tuple[set[str], dict[str, str], ReadSettings]:
    """Return the paths to read, why each other one is skipped, and the settings to read them with."""
    is_included, paths, skipped, cards = include_filter(settings.include), set(), {}, {}
    with _entries(stream, settings) as entries:
        for path, size, blocks in entries:
            expansion.add(size + len(path))
            if _OUTSIDE.search(path):
                raise Unreadable(f"its member {path[:200]!r} leads outside it. Pack it again, or remove it.")
            if not is_included(_place(archive, path)):
                continue
            parts = path.split("/")
            if hidden := next((end for end, part in enumerate(parts, 1) if CLUTTER.fullmatch(part)), 0):
                skipped["/".join(parts[:hidden])] = "hidden"
            elif blocks is None:
                skipped[path] = "special"
            else:
                paths.add(path)
                if parts[-1] == "README.md" and len(parts) <= 2:
                    cards[path] = b"".join(islice(blocks(), 16))[:BLOCK_BYTES]
    # Most archives wrap their files in one folder, which is then the dataset's top.
    folders = {"".join(path.partition("/")[:2]) for path in paths}
    top = folders.pop() if len(folders) == 1 and min(folders).endswith("/") else ""
    if isinstance(settings, FileSource):  # On the Hub, the card has chosen the split's files.
        inside = sorted(path.removeprefix(top) for path in paths)
        above = f"{archive.place or archive.name.rpartition('/')[2]}/{top}"
        others, settings = left_out(inside, lambda path: cards.get(top + path, b""), settings, above=above)
        skipped |= {top + path: reason for path, reason in others.items()}
    return paths - skipped.keys(), skipped, settings


@contextmanager
def _blaming(path: str) -> Iterator[None]:
    try:
        yield
    except Unreadable as fault:
        raise Unreadable(f"{printable(path)}: {fault}") from None


def _tidy(name: str) -> str:
    """Return one spelling of a path, whichever system packed it."""
    return unicodedata.normalize("NFC", re.sub(r"^(\./)+", "", name.replace("\\", "/")))


@contextmanager
def _entries(stream: BinaryIO, settings: ReadSettings) -> Iterator[Iterator[_Entry]]:
    """Give the entries that are no folders: a zip file's in the order of a folder, and a tar's as stored."""
    stream.seek(0)
    if not stream.read(4).startswith(ZIP_START):
        try:
            yield _tar_entries(_TarStream(stream))
        except (tarfile.TarError, ValueError, RecursionError) as error:
            raise damaged("tar", error) from None
        return
    with opened_zip(stream, "zip") as package:
        named = {_tidy(member_name(member)): member for member in package.infolist()}
        yield (
            _Entry(path, each.file_size, None if is_link else partial(member_blocks, package, each))
            for path in in_reading_order(sorted(named), settings)
            if path and not path.endswith("/")
            for each, is_link in [(named[path], stat.S_ISLNK(named[path].external_attr >> 16))]
        )


class _TarStream:
    """A tar file, compressed or not, that is read forwards only."""

    def __init__(self, file: BinaryIO) -> None:
        file.seek(0)
        self.blocks = unpacked_blocks(file) if is_compressed(file.read(16)) else None
        file.seek(0)
        self.block: BinaryIO = io.BytesIO() if self.blocks else file
        self.position, self.last = 0, b""

    def read(self, size: int) -> bytes:
        if not 0 <= size <= BLOCK_BYTES:  # `tarfile` reads an extended header whole, whatever its size.
            raise ValueError("a header has an impossible size")
        self.last = self.block.read(size)
        while len(self.last) < size and self.blocks and (block := next(self.blocks, b"")):
            self.block = io.BytesIO(block)
            self.last += self.block.read(size - len(self.last))
        self.position += len(self.last)
        return self.last

    def seek(self, position: int) -> None:
        if position < self.position:
            raise ValueError("a header points backwards")
        if not self.blocks:
            self.position = self.block.seek(position)
        while self.position < position and self.read(min(BLOCK_BYTES, position - self.position)):
            pass

    def tell(self) -> int:
        return self.position


def _tar_entries(stream: _TarStream) -> Iterator[_Entry]:
    def blocks(member: tarfile.TarInfo) -> Iterator[bytes]:
        with tar.extractfile(member) as content:
            yield from iter(partial(content.read, BLOCK_BYTES // 2), b"")

    tar: Any = tarfile.TarFile(fileobj=cast(Any, stream), encoding="utf-8")
    while member := tar.next():
        tar.members.clear()
        if not member.isdir():
            yield _Entry(_tidy(member.name), member.size, partial(blocks, member) if member.isreg() else None)
    # `tarfile` takes a header that is cut off or damaged for the end.
    if stream.last != bytes(tarfile.BLOCKSIZE):
        raise ValueError("it has no end marker")
    while rest := stream.read(BLOCK_BYTES):
        if rest.strip(b"\0"):
            raise ValueError("it goes on after its end marker")
