"""Turn the bytes of a page into its markup, as a browser does: unpack the response, and decode it."""

import codecs
import io
import re
from contextlib import suppress

from corpusmill.readers.rows import Html

MAX_PAGE_BYTES = 16 << 20
PAGE_TYPES = ("text/html", "application/xhtml")

_CHARSET = re.compile(r"""charset\s*=\s*["']?([\w.:-]+)""", re.ASCII)
_RECORD_HEAD = b"WARC/1.1\r\nContent-Type: application/http\r\nContent-Length: %d\r\n\r\n"
_TAG_FIRST = re.compile(rb"(\xef\xbb\xbf)?\s*<")
# What servers send as text/html by mistake: gzip that no header announces, a PDF, an image, an archive.
_NOT_TEXT = re.compile(
    rb"\x1f\x8b\x08|%PDF-|\x89PNG|\xff\xd8\xff|GIF8[79]a|RIFF....WEBP|PK\x03\x04", re.DOTALL
)


class UnusablePage(Exception):
    """A page that gives no document. The message is the reason under which it is counted."""


def page_markup(page: Html, encoding: str | None) -> str:
    """Unpack and decode a page."""
    body, media_type = page.body, page.media_type
    if page.is_response and isinstance(body, bytes):
        body, media_type = _payload(body)
    if len(body) > MAX_PAGE_BYTES:
        raise UnusablePage("page_too_large")
    if isinstance(body, bytes):
        declared = _CHARSET.search(media_type)
        body = decoded_page(body, encoding or (declared[1] if declared else None))
    return body


def decoded_page(body: bytes, encoding: str | None) -> str:
    """Decode a page as UTF-8 if it is valid, else by `encoding`, else by the page's own declaration.

    UTF-8 goes first because servers often declare a default that is wrong.
    """
    from resiliparse.parse.encoding import bytes_to_str, detect_encoding, map_encoding_to_html5

    if body.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return body.decode("utf-16", "replace")
    if b"\x1b$" not in body:  # ISO-2022 passes for UTF-8.
        with suppress(UnicodeDecodeError):
            # A crawler may cut a page inside a character. But if all else is ASCII, the odd last
            # byte may be a letter in another encoding.
            text, used = codecs.utf_8_decode(body, "strict", False)
            if used == len(body) or not text.isascii():
                return text.removeprefix("\ufeff")
    known = map_encoding_to_html5(encoding, False) if encoding else None
    return bytes_to_str(body, known or detect_encoding(body, from_html_meta=True) or "utf-8", "replace", ())


def _payload(response: bytes) -> tuple[bytes, str]:
    """Return the body of a page's HTTP response, unchunked and unpacked, and its media type."""
    from fastwarc.warc import WarcRecord

    # A record read from a stream unpacks only what is asked for. One made from bytes unpacks all.
    wrapped = _RECORD_HEAD % len(response) + response
    # Some crawlers store the plain body under the headers of the packed one.
    for decoding in ("all", "content", "transfer", "none"):
        record = WarcRecord.from_reader(io.BytesIO(wrapped))
        try:
            record.parse_http(decoding, quirks_mode=True)
            media_type = (record.http_headers.get("Content-Type") or "").lower()
            if record.http_headers.status_code != 200:
                raise UnusablePage("http_error")
            if media_type and not media_type.startswith(PAGE_TYPES):
                raise UnusablePage("not_a_page")
            body = record.reader.read(MAX_PAGE_BYTES + 1)
        except (OSError, ValueError):
            continue
        if decoding == "all" and _NOT_TEXT.match(body):
            raise UnusablePage("undecodable_page" if body.startswith(b"\x1f") else "not_a_page")
        if _TAG_FIRST.match(body) or (decoding == "all" and media_type):
            return body, media_type
        if decoding == "all":
            raise UnusablePage("not_a_page")
    raise UnusablePage("undecodable_page")
