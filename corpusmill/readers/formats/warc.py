"""WARC and WET files, one document a page, and single HTML files. A record's number stands for its line."""

import io
from collections.abc import Iterator
from itertools import count
from typing import Any

from corpusmill.core.documents import WHOLE_FILE
from corpusmill.readers.files import OpenFile, Unreadable, damaged, unpacked_blocks
from corpusmill.readers.html import MAX_PAGE_BYTES, PAGE_TYPES, Page
from corpusmill.readers.rows import Event, Record, Rows

_SKIP_BYTES = 1 << 20
_WITH_CONTENT = ("response", "resource", "conversion")


class _Blocks(io.RawIOBase):
    """Blocks as a file. It keeps their fault, which fastwarc would turn into one of its own."""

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
    from fastwarc.warc import ArchiveIterator

    stream: Any = _Blocks(unpacked_blocks(source.file))
    records = ArchiveIterator(stream, parse_http=False, stream_detect=False, fsspec_args=False)
    for number in count(1):
        try:
            if (record := next(records, None)) is None:
                break
            row = _row(record)
        except (OSError, EOFError, ValueError) as error:
            raise stream.fault or Unreadable(str(damaged("WARC", error)), number) from None
        yield number, row
    if stream.fault:
        raise stream.fault


def _row(record: Any) -> Record | Event:
    """fastwarc takes a cut-off record for a whole one, so every record is read to its declared end."""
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
        return Event("note", "skipped_record")
    if not is_wanted or length > MAX_PAGE_BYTES:
        return Event("drop", "page_too_large" if is_wanted else "not_a_page")
    fields = {
        **headers.to_dict(),
        "url": headers.get("WARC-Target-URI", "").strip("<>") or None,  # wget writes the brackets
        "date": headers.get("WARC-Date"),
    }
    if is_text:
        return Record(body.decode(errors="replace").replace("\r\n", "\n"), fields)
    return Record(Page(body, is_response=record.is_http, media_type=media), fields)


def html_rows(source: OpenFile) -> Rows:
    """A page may declare its own encoding, so it travels as bytes unless a mark or a setting names one."""
    content = b""
    for block in source.blocks():
        if len(content := content + block) > MAX_PAGE_BYTES:
            yield WHOLE_FILE, Event("drop", "page_too_large")
            return
    yield WHOLE_FILE, Record(Page(content if source.encoding == "utf-8" else content.decode()), {})
