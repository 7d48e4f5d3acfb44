"""Read files that lie elsewhere, on the Hub or at a URL, downloading only the blocks that are read.

Each file looks seekable to its reader, and its blocks are downloaded ahead. Downloads overlap, but one reader
takes the bytes in order, so timing never changes a snapshot.
"""

import io
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future
from itertools import groupby
from math import ceil
from typing import Any, BinaryIO, cast

from corpusmill.core.documents import Tally
from corpusmill.core.errors import CorpusmillError
from corpusmill.readers.formats.parquet import RowGroupBytes
from corpusmill.readers.gathering import documents_needed
from corpusmill.settings.inputs import ReadSettings

BLOCK = 256 << 10
_REQUEST_BLOCKS = 16
_MOST_BLOCKS_AHEAD = 128  # This allows 8 requests at once.
_MOST_FILES_AHEAD = 4


class Downloads(ABC):
    """The downloads of a source's files, each of which is known by its index in the reading order.

    A subclass says where the bytes come from, and where a block waits until it is read.
    """

    def __init__(self, sizes: Mapping[str, int], settings: ReadSettings, tally: Tally) -> None:
        self.names, self.sizes, self.settings, self.tally = list(sizes), list(sizes.values()), settings, tally
        self.pending: dict[tuple[int, int], Future[None]] = {}
        self.blocks_read = 0

    @abstractmethod
    def get(self, index: int, start: int, end: int) -> bytes:
        """Download these bytes of a file. Several threads do so at once."""

    @abstractmethod
    def has(self, index: int, number: int) -> bool:
        """Tell whether a block is stored."""

    @abstractmethod
    def store(self, index: int, number: int, block: bytes) -> None:
        """Keep a block that has just arrived."""

    @abstractmethod
    def load(self, index: int, number: int) -> bytes:
        """Return a stored block."""

    def open(self, index: int) -> BinaryIO:
        """Return a file, of which nothing need be downloaded yet."""
        return cast(BinaryIO, _RemoteFile(self, index))

    def rows_wanted(self) -> float:
        """Return the fewest further rows that could fill the budget."""
        return documents_needed(self.settings) - (self.tally.read - self.tally.dropped.total())

    def block(self, index: int, number: int) -> bytes:
        """Return one block of a file, and wait for it if need be."""
        self.start(index, [number])
        if download := self.pending.pop((index, number), None):
            download.result()
        self.blocks_read += 1
        return self.load(index, number)

    def start(self, index: int, numbers: Iterable[int]) -> None:
        """Begin to download those of these blocks that are missing."""
        missing = [
            each for each in numbers if (index, each) not in self.pending and not self.has(index, each)
        ]
        for run in _runs(missing):
            done: Future[None] = Future()
            self.pending |= {(index, number): done for number in run}
            # It is a daemon, so that a stage that has its documents exits without waiting for it.
            threading.Thread(target=self._download, args=(index, run, done), daemon=True).start()

    def start_files_after(self, index: int) -> None:
        """Begin on the next files: their first bytes, and for parquet the index at the end."""
        ahead = min(index + 1, _MOST_FILES_AHEAD)  # It starts small, so a small budget wastes little.
        for later in range(len(self.names))[index + 1 : index + 1 + ahead]:
            if size := self.sizes[later]:
                self.start(later, sorted({0, (size - 1) // BLOCK if _is_parquet(self.names[later]) else 0}))

    def _download(self, index: int, run: list[int], done: Future[None]) -> None:
        try:
            content = self.get(index, run[0] * BLOCK, min((run[-1] + 1) * BLOCK, self.sizes[index]))
            for offset, number in enumerate(run):
                self.store(index, number, content[offset * BLOCK : (offset + 1) * BLOCK])
        except BaseException as error:
            done.set_exception(error)
        else:
            done.set_result(None)


class _RemoteFile(io.BufferedIOBase):
    """A file that lies elsewhere, which downloads the blocks that it expects to be read next."""

    def __init__(self, downloads: Downloads, index: int) -> None:
        self.downloads, self.index, self.size = downloads, index, downloads.sizes[index]
        self.position = 0
        self.failure: CorpusmillError | None = None
        self.held: tuple[int, bytes] = (-1, b"")
        # The blocks that will be read, in order. A parquet reader says which through `expect`.
        self._set_plan([] if _is_parquet(downloads.names[index]) else _blocks(0, self.size), to_the_end=True)

    def __exit__(self, *_: object) -> None:
        """Raise a failed download, which a format's library may have passed over or taken for damage."""
        if self.failure:
            raise self.failure

    def expect(self, groups: Iterable[RowGroupBytes]) -> None:
        """Plan the first of these row groups, and as many more as the budget is sure to need."""
        rows, plan = self.downloads.rows_wanted(), dict[int, None]()
        for group in groups:
            plan |= dict.fromkeys(number for span in group.spans for number in _blocks(*span))
            rows -= group.rows
            if rows <= 0 or len(plan) > 2 * _MOST_BLOCKS_AHEAD:
                self._set_plan(plan, to_the_end=False)
                return
        self._set_plan(plan, to_the_end=True)

    def _set_plan(self, blocks: Iterable[int], *, to_the_end: bool) -> None:
        self.plan, self.to_the_end = list(blocks), to_the_end
        self.places = {number: place for place, number in enumerate(self.plan)}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position

    def read(self, size: Any = -1) -> bytes:
        start, end = self.position, self.size if size < 0 else min(self.size, self.position + size)
        if not (numbers := _blocks(start, end)):
            return b""
        self._look_ahead(numbers)
        content = b"".join(map(self._block, numbers))
        self.position = end
        return content[start % BLOCK :][: end - start]

    def _block(self, number: int) -> bytes:
        if self.failure:
            raise self.failure
        if self.held[0] != number:
            try:
                self.held = number, self.downloads.block(self.index, number)
            except CorpusmillError as error:
                self.failure = error
                raise
        return self.held[1]

    def _look_ahead(self, numbers: range) -> None:
        downloads, ahead = self.downloads, []
        if (place := self.places.get(numbers[-1])) is not None:
            # The reach grows with what has been read, so a small budget wastes little.
            reach = min(_MOST_BLOCKS_AHEAD, 2 * _REQUEST_BLOCKS + downloads.blocks_read)
            # Whole requests at a time, or each read would ask for just one block more.
            end = ceil((self.plan[place] + reach) / _REQUEST_BLOCKS) * _REQUEST_BLOCKS - self.plan[place]
            ahead = self.plan[place + 1 : place + end]
            if self.to_the_end and place + end >= len(self.plan):
                downloads.start_files_after(self.index)
        downloads.start(self.index, dict.fromkeys([*numbers, *ahead]))


def _is_parquet(name: str) -> bool:
    return name.lower().endswith(".parquet")


def _blocks(start: int, end: int) -> range:
    return range(start // BLOCK, ceil(end / BLOCK)) if start < end else range(0)


def _runs(numbers: list[int]) -> Iterator[list[int]]:
    """Group neighbouring blocks, as many as one request takes: [1, 2, 5] -> [1, 2], [5]"""
    for _, run in groupby(enumerate(numbers), lambda pair: (pair[1] - pair[0], pair[1] // _REQUEST_BLOCKS)):
        yield [number for _, number in run]
