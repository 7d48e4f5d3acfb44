"""List the files of a remote source, hold them to their record, and snapshot them as they stream in."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple
from urllib.parse import unquote

import pyarrow as pa

from corpusmill.core.documents import Tally
from corpusmill.core.errors import CorpusmillError, printable, warn
from corpusmill.core.urls import without_flag
from corpusmill.readers.downloads import BLOCK, Downloads
from corpusmill.readers.files import BLOCK_BYTES, SourceFile
from corpusmill.readers.listings import Listing, Stamp, read_listing, write_listing
from corpusmill.readers.shuffle import in_reading_order
from corpusmill.readers.source import Chosen, SnapshotWriter, snapshot_files, tables_of
from corpusmill.readers.splits import CLUTTER, agreed, include_filter, left_out
from corpusmill.readers.stores import GCS, S3, Store, at_once
from corpusmill.readers.web_store import Web
from corpusmill.settings.inputs import RemoteSource

_STORES: dict[str, type[Store]] = {"s3": S3, "gs": GCS, "gcs": GCS, "http": Web, "https": Web}
_BLOCKS_KEPT = (64 << 20) // BLOCK  # of those that have been read, for a reader that goes back
_REFRESH = "`corpusmill build --refresh`"


class _File(NamedTuple):
    store: Store
    url: str
    path: str  # From the top of the source's URL, and empty if that names this file.
    stamp: Stamp


def download(
    settings: RemoteSource,
    folder: Path,
    record: Path,
    *,
    keep_rejected: bool = False,
    write: SnapshotWriter = snapshot_files,
) -> dict[str, Any]:
    """Write the snapshot of the files in `record`, and return its manifest. A new URL is then added to it."""
    if (recorded := read_listing(record, settings)) is None:
        raise CorpusmillError(
            f"{record.as_posix()} can't be read. Restore it from git, or write it anew with {_REFRESH}."
        )
    with closing(_Places(settings)) as places:
        # All are checked at the start, so that it is an error at once, and also for a remembered file.
        listing = places.list()
        new, changed, gone = places.changes(recorded, {url: listing[url] for url in recorded})
        if differing := changed or gone:
            raise CorpusmillError(
                f"{settings.key}: {differing[0]} has {'changed' if changed else 'gone'} since "
                f"{record.as_posix()} recorded it. To read the files as they are now, run {_REFRESH}. "
                "`dvc checkout` or `dvc pull` brings back the data that was built."
            )
        if new:
            warn(f"{settings.key}: new files are not read until you run {_REFRESH}, such as {new[0]}.")
        listing |= recorded
        manifest = write(places.open(listing), folder, keep_rejected)
    write_listing(record, settings, listing)
    return manifest


def refresh(settings: RemoteSource, record: Path) -> str:
    """Record the files as they are now, and say what has changed."""
    recorded = read_listing(record, settings) or {}
    with closing(_Places(settings)) as places:
        listing = places.list()
        changes = zip(("new", "changed", "removed"), places.changes(recorded, listing), strict=True)
        if empty := [url for url, files in listing.items() if not files]:
            raise _no_files(settings, empty[0])
    write_listing(record, settings, listing)
    counts = [f"{len(names):,} {kind}" for kind, names in changes if names]
    return f"{', '.join(counts) or 'no change'} ({sum(map(len, listing.values())):,} listed)"


def read_url(settings: RemoteSource) -> Iterator[pa.Table]:
    """Yield the documents that `download` would write, as tables, and write nothing."""
    with closing(_Places(settings)) as places:
        yield from tables_of(places.open(places.list()))


class _Places:
    """A source's URLs, each with the store that it lies in."""

    def __init__(self, settings: RemoteSource) -> None:
        self._settings, self._is_included = settings, include_filter(settings.include)
        kinds = {url: _STORES[url.partition(":")[0]] for url in settings.urls}
        stores = {kind: kind(settings.key) for kind in set(kinds.values())}
        self._stores = {url: stores[kind] for url, kind in kinds.items()}

    def close(self) -> None:
        for store in set(self._stores.values()):
            store.close()

    def list(self) -> Listing:
        """Return the files as they are now, but for hidden ones and those that `include` leaves out."""
        return at_once(self._list, self._stores)

    def changes(self, old: Listing, new: Listing) -> tuple[Sequence[str], Sequence[str], Sequence[str]]:
        """Return the names of the files that have come, that have changed, and that have gone."""
        before, now = (
            {self._name(url, path): stamp for url, files in each.items() for path, stamp in files.items()}
            for each in (old, new)
        )
        changed = (name for name in before.keys() & now.keys() if before[name] != now[name])
        return sorted(now.keys() - before.keys()), sorted(changed), sorted(before.keys() - now.keys())

    def open(self, listing: Listing) -> Chosen:
        """Leave out a dataset's card and other splits. Return the rest, of which nothing is read yet."""
        settings, tally, chosen, hows = self._settings, Tally(), dict[str, _File](), []
        for url in settings.urls:
            files = {path: self._file(url, path, stamp) for path, stamp in sorted(listing[url].items())}
            last = without_flag(url).rpartition("/")[2]
            skipped, how = left_out(list(files), partial(_card, files), settings, name=last)
            hows.append(how)
            if not files.keys() - skipped.keys():
                raise _no_files(settings, url)
            for path, file in files.items():
                if (name := self._name(url, path)) in chosen:
                    raise CorpusmillError(f"params.yaml: {settings.key}.url has {name} twice. Remove one.")
                if reason := skipped.get(path):
                    tally.note(f"skipped_{reason}")
                    tally.name(f"skipped_{reason}", name)
                else:
                    chosen[name] = file
        ordered = {name: chosen[name] for name in in_reading_order(list(chosen), settings)}
        downloads = _StreamedDownloads(ordered, settings, tally)
        opened = [
            SourceFile(name, partial(downloads.open, index), file.stamp.size, "", file.path, str(file.stamp))
            for index, (name, file) in enumerate(ordered.items())
        ]
        return Chosen(opened, agreed(hows), tally, {"dataset": settings.place, "files": len(opened)})

    def _list(self, url: str) -> dict[str, Stamp]:
        top, pattern = _parted(url)

        def is_wanted(path: str) -> bool:
            parts, is_folder = path.rstrip("/").split("/"), path.endswith("/")
            if any(map(CLUTTER.fullmatch, parts)) or not _matches(parts, pattern, is_folder):
                return False
            return is_folder or self._is_included(path)

        return self._stores[url].files(top, is_wanted)

    def _file(self, url: str, path: str, stamp: Stamp) -> _File:
        store = self._stores[url]
        return _File(store, store.below(_parted(url)[0], path) if path else url, path, stamp)

    def _name(self, url: str, path: str) -> str:
        """Return what messages and origins call a file."""
        return printable(self._stores[url].below(_parted(url)[0], path) if path else without_flag(url))


class _StreamedDownloads(Downloads):
    """Downloads whose blocks wait in memory, and are dropped soon after they are read."""

    def __init__(self, files: dict[str, _File], settings: RemoteSource, tally: Tally) -> None:
        super().__init__({name: file.stamp.size for name, file in files.items()}, settings, tally)
        self._files, self._opened = list(files.values()), 0
        self._blocks: dict[tuple[int, int], bytes] = {}
        self._read: dict[tuple[int, int], None] = {}  # The latest comes last.

    def open(self, index: int) -> BinaryIO:
        for file in self._files[self._opened : index]:
            file.store.release(file.url)
        self._opened, self._read = index, {}
        for key in [key for key in (*self._blocks.copy(), *self.pending) if key[0] < index]:
            self._blocks.pop(key, None)
            self.pending.pop(key, None)
        return super().open(index)

    def get(self, index: int, start: int, end: int) -> bytes:
        file = self._files[index]
        return file.store.read(file.url, file.stamp, start, end)

    def has(self, index: int, number: int) -> bool:
        return (index, number) in self._blocks

    def store(self, index: int, number: int, block: bytes) -> None:
        self._blocks[index, number] = block

    def load(self, index: int, number: int) -> bytes:
        self._read[index, number] = self._read.pop((index, number), None)
        if len(self._read) > _BLOCKS_KEPT:
            oldest = next(iter(self._read))
            del self._read[oldest], self._blocks[oldest]
        return self._blocks[index, number]


def _parted(url: str) -> tuple[str, list[str]]:
    """Part a URL before its first name with a wildcard: s3://b/raw/*/a.txt -> s3://b/raw/, [*, a.txt]"""
    if not (found := re.fullmatch(r"(\w+://[^/]+/(?:[^/*?\[]*/)*)([^/]*[*?\[].*)", without_flag(url))):
        return url, []
    names = found[2].rstrip("/").split("/")
    return found[1], list(map(unquote, names)) if url.startswith("http") else names


def _matches(parts: Sequence[str], pattern: Sequence[str], is_folder: bool) -> bool:
    """Tell whether a path is, or lies in, a match of a pattern. A folder also passes if it may hold one."""
    if not parts or not pattern:
        return not pattern or is_folder
    if pattern[0] == "**":
        return _matches(parts, pattern[1:], is_folder) or _matches(parts[1:], pattern, is_folder)
    is_alike = parts[0] == pattern[0] or fnmatchcase(parts[0], pattern[0])
    return is_alike and _matches(parts[1:], pattern[1:], is_folder)


def _card(files: dict[str, _File], path: str) -> bytes:
    """Return the start of a dataset's card, or nothing if there is none."""
    if (file := files.get(path)) and file.stamp.size:
        return file.store.read(file.url, file.stamp, 0, min(file.stamp.size, BLOCK_BYTES))
    return b""


def _no_files(settings: RemoteSource, url: str) -> CorpusmillError:
    return CorpusmillError(
        f"params.yaml: {settings.key} has no files to read at {url}. Check its `url`, `include` and `split`."
    )
