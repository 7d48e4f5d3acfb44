"""Read web pages, from WARC and WET files and from single HTML files."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

from corpusmill.core.documents import WHOLE_FILE
from corpusmill.readers.files import OpenFile, Unreadable, damaged, unpacked_blocks
from corpusmill.readers.responses import (
    MAX_HEADER_BYTES,
    MAX_PAGE_BYTES,
    PAGE_TYPES,
    PLAIN_TEXT,
    media_type_in,
)
from corpusmill.readers.rows import Dropped, Html, Note, Rows, WebPage

_SKIP_BYTES = 1 << 20
_WITH_CONTENT = ("response", "resource", "conversion")
_FOR_ROBOTS = ("/robots.txt", "/ads.txt", "/app-ads.txt")
_MOST_UNFINISHED = 8  # records that wait in memory for their further segments


class _Blocks(io.RawIOBase):
    """A file over blocks of bytes. It keeps their fault, which fastwarc would turn into one of its own."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self.blocks, self.block, self.position = blocks, io.BytesIO(), 0
        self.fault: Exception | None = None

    def read(self, size: int = -1) -> bytes:
        if not (content := self.block.read(size)):
            try:
                self.block = io.BytesIO(next(self.blocks, b""))
            except Exception as error:
                self.fault = error
            content = self.block.read(size)
        self.position += len(content)
        return content

    def tell(self) -> int:
        return self.position


@dataclass
class _Record:
    """A record, or the segments of one so far. The block stays empty unless it may hold a page."""

    number: int
    headers: Any
    length: int
    block: bytes

    @property
    def kind(self) -> str:
        return str(self.headers.get("WARC-Type", "")).lower()


def warc_rows(source: OpenFile) -> Rows:
    """Yield a row for each record, whose number stands for its line. Segments are joined to their first."""
    unfinished: dict[str, _Record] = {}  # by record ID
    for record in _records(source):
        headers = record.headers
        if record.kind in _WITH_CONTENT and "WARC-Segment-Number" in headers:
            key = headers.get("WARC-Record-ID", "")
            if key in unfinished or len(unfinished) == _MOST_UNFINISHED:
                oldest = key if key in unfinished else next(iter(unfinished))
                yield Dropped("incomplete_page", unfinished.pop(oldest).number)
            unfinished[key] = record
            continue
        yield _row(record)
        key = headers.get("WARC-Segment-Origin-ID", "")
        if record.kind == "continuation" and (first := unfinished.get(key)):
            first.length += record.length
            first.block = first.block + record.block if first.length <= MAX_PAGE_BYTES else b""
            if headers.get("WARC-Segment-Total-Length") == str(first.length):
                yield _row(unfinished.pop(key))
    yield from (Dropped("incomplete_page", record.number) for record in unfinished.values())


def _records(source: OpenFile) -> Iterator[_Record]:
    from fastwarc.warc import ArchiveIterator

    stream: Any = _Blocks(unpacked_blocks(source.file))
    records = ArchiveIterator(
        stream, parse_http=False, stream_detect=False, fsspec_args=False, max_header_len=MAX_HEADER_BYTES
    )
    for number in count(1):
        try:
            if (record := next(records, None)) is None:
                break
            whole = _read(record, number)
        except (OSError, EOFError, ValueError) as error:
            raise stream.fault or Unreadable(str(damaged("WARC", error)), number) from None
        yield whole
    if stream.fault:
        raise stream.fault


def _read(record: Any, number: int) -> _Record:
    """Read a record to its declared end, since fastwarc takes one that is cut off for a whole one."""
    whole = _Record(number, record.headers, record.content_length, b"")
    if not (whole.headers.get("Content-Length") or "").isdecimal():
        raise EOFError("a record's header is incomplete, or its lines don't end in CRLF")
    if whole.kind in (*_WITH_CONTENT, "continuation") and 0 < whole.length <= MAX_PAGE_BYTES:
        whole.block = record.reader.read(whole.length)
    if len(whole.block) + sum(map(len, iter(lambda: record.reader.read(_SKIP_BYTES), b""))) < whole.length:
        raise EOFError("its last record is shorter than declared")
    return whole


def _row(record: _Record) -> WebPage | Dropped | Note:
    headers, number, block = record.headers, record.number, record.block
    if record.kind not in _WITH_CONTENT:
        return Note("skipped_record", number)
    url = headers.get("WARC-Target-URI", "").strip("<>")  # wget writes the brackets.
    declared = headers.get("Content-Type", "").lower()
    identified = media_type_in(headers.get("WARC-Identified-Payload-Type", ""))
    media_type = media_type_in(declared)
    content: Html | str | None = None
    if record.kind == "conversion" and media_type in ("", PLAIN_TEXT):
        content = block.decode(errors="replace").replace("\r\n", "\n")
    elif media_type == "application/http" or (record.kind == "response" and block.startswith(b"HTTP/")):
        if not identified or identified.startswith((*PAGE_TYPES, PLAIN_TEXT)):
            content = Html(block, is_response=True, media_type=identified)
    # A crawler stores its own logs as plain text, under addresses that are not the web's.
    elif (kind := identified or media_type).startswith(PAGE_TYPES) or (
        kind == PLAIN_TEXT and url[:4] == "http"
    ):
        content = Html(block, media_type=f"{kind}; {declared}")
    if content is None or url.endswith(_FOR_ROBOTS):
        return Dropped("not_a_page", number)
    if record.length > MAX_PAGE_BYTES:
        return Dropped("page_too_large", number)
    return WebPage(
        number, content, {**headers.to_dict(), "url": url or None, "date": headers.get("WARC-Date")}
    )


def html_rows(source: OpenFile) -> Rows:
    """Yield an HTML file. It may declare its encoding, so it stays bytes unless the encoding is known."""
    content = b""
    for block in source.blocks():
        if len(content := content + block) > MAX_PAGE_BYTES:
            yield Dropped("page_too_large")
            return
    yield WebPage(WHOLE_FILE, Html(content if source.encoding == "utf-8" else content.decode()), {})
