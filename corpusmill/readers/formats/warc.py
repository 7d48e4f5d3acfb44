"""Read web pages, from WARC and WET files and from single HTML files."""

import io
from collections.abc import Iterator
from itertools import count
from typing import Any

from corpusmill.core.documents import WHOLE_FILE
from corpusmill.readers.files import OpenFile, Unreadable, damaged, unpacked_blocks
from corpusmill.readers.responses import MAX_PAGE_BYTES, PAGE_TYPES
from corpusmill.readers.rows import Dropped, Html, Note, Rows, WebPage

_SKIP_BYTES = 1 << 20
_WITH_CONTENT = ("response", "resource", "conversion")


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


def warc_rows(source: OpenFile) -> Rows:
    """Yield a row for each record, whose number stands for its line."""
    from fastwarc.warc import ArchiveIterator

    stream: Any = _Blocks(unpacked_blocks(source.file))
    records = ArchiveIterator(stream, parse_http=False, stream_detect=False, fsspec_args=False)
    for number in count(1):
        try:
            if (record := next(records, None)) is None:
                break
            row = _row(record, number)
        except (OSError, EOFError, ValueError) as error:
            raise stream.fault or Unreadable(str(damaged("WARC", error)), number) from None
        yield row
    if stream.fault:
        raise stream.fault


def _row(record: Any, number: int) -> WebPage | Dropped | Note:
    """Read a record to its declared end, since fastwarc takes one that is cut off for a whole one."""
    headers, length = record.headers, record.content_length
    if not (headers.get("Content-Length") or "").isdecimal():
        raise EOFError("a record's header is incomplete, or its lines don't end in CRLF")
    kind, media = headers.get("WARC-Type", "").lower(), headers.get("Content-Type", "").lower()
    is_text = kind == "conversion" and (not media or media.startswith("text/plain"))
    is_wanted = kind in _WITH_CONTENT and (is_text or record.is_http or media.startswith(PAGE_TYPES))
    body = record.reader.read(length) if is_wanted and 0 < length <= MAX_PAGE_BYTES else b""
    if len(body) + sum(map(len, iter(lambda: record.reader.read(_SKIP_BYTES), b""))) < length:
        raise EOFError("its last record is shorter than declared")
    if kind not in _WITH_CONTENT:
        return Note("skipped_record", number)
    if not is_wanted or length > MAX_PAGE_BYTES:
        return Dropped("page_too_large" if is_wanted else "not_a_page", number)
    fields = {
        **headers.to_dict(),
        "url": headers.get("WARC-Target-URI", "").strip("<>") or None,  # wget writes the brackets.
        "date": headers.get("WARC-Date"),
    }
    if is_text:
        return WebPage(number, body.decode(errors="replace").replace("\r\n", "\n"), fields)
    return WebPage(number, Html(body, is_response=record.is_http, media_type=media), fields)


def html_rows(source: OpenFile) -> Rows:
    """Yield an HTML file. It may declare its encoding, so it stays bytes unless the encoding is known."""
    content = b""
    for block in source.blocks():
        if len(content := content + block) > MAX_PAGE_BYTES:
            yield Dropped("page_too_large")
            return
    yield WebPage(WHOLE_FILE, Html(content if source.encoding == "utf-8" else content.decode()), {})
