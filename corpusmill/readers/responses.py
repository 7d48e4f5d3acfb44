"""Turn the bytes of a page into its markup, as a browser does: unpack the response, and decode it."""

import codecs
import io
import re
from contextlib import suppress
from typing import Any

from zlib_ng import zlib_ng

from corpusmill.readers.rows import Html

MAX_PAGE_BYTES = 16 << 20
MAX_HEADER_BYTES = 1 << 20
PAGE_TYPES = ("text/html", "application/xhtml")
PLAIN_TEXT = "text/plain"

_CHARSET = re.compile(r"""charset\s*=\s*["']?([\w.:-]+)""", re.ASCII)
_MEDIA_TYPE = re.compile(r"[\w.+-]+/[\w.+-]+")
# These say nothing of the content. Common Crawl identifies some pages by the script that served them.
_NO_TYPE = re.compile(r"octet-stream|unknown|php|[/-](asp|aspdotnet|jsp|coldfusion|cgi)$")
_RECORD_HEAD = b"WARC/1.1\r\nContent-Type: application/http\r\nContent-Length: %d\r\n\r\n"
_INTERIM = re.compile(rb"(?:HTTP/[\d.]+ 1\d\d.*\n(?:[^\r\n].*\n)*+\r?\n)*+")  # such as 100 Continue
_TAG_FIRST = re.compile(rb"(\xef\xbb\xbf)?\s*<")
_PAGE_FIRST = re.compile(  # The tags are those of the WHATWG MIME Sniffing Standard.
    rb"(?i)(\xef\xbb\xbf)?\s*(<[?!][^>]*>\s*){0,9}"
    rb"<(!doctype html|html|head|script|iframe|h1|div|font|table|a|style|title|b|body|br|p)[\s>]"
)
# What servers send as text by mistake: a PDF, an image, an archive, JSON, or anything with a binary header.
_NOT_TEXT = re.compile(
    rb"%PDF-|\x89PNG|\xff\xd8\xff|GIF8[79]a|\{\\rtf|[\s\[]*\{\s*\"|(?!\xff\xfe|\xfe\xff)[^<]{0,512}[\0-\x08]"
)
_ZLIB_ERROR: Any = zlib_ng.error  # Its stub calls it an instance.
_META_BYTES = 1 << 14  # Only so much is parsed for a <meta>, since the page's limits are not yet checked.
_LETTERS_A_BAD_BYTE = 3  # Text in another encoding has fewer UTF-8 letters than bad bytes, by chance.


class UnusablePage(Exception):
    """A page that gives no document. The message is the reason under which it is counted."""


def media_type_in(header: str) -> str:
    """Return the media type that a header names, or nothing if it leaves the content open."""
    named = _MEDIA_TYPE.search(header.lower())
    return named[0] if named and not _NO_TYPE.search(named[0]) else ""


def page_content(page: Html, encoding: str | None) -> Html | str:
    """Take a page out of its HTTP response, if it has one. Return plain text decoded, and HTML as it is."""
    if isinstance(page.body, str):
        return page
    if page.is_response:
        page = _payload(page.body, page.media_type)
    if media_type_in(page.media_type) == PLAIN_TEXT:
        return re.sub("\r\n?", "\n", page_markup(page, encoding))
    return page


def page_markup(page: Html, encoding: str | None) -> str:
    """Decode a page that is within the limit of size."""
    if len(page.body) > MAX_PAGE_BYTES:
        raise UnusablePage("page_too_large")
    if isinstance(page.body, str):
        return page.body
    declared = _CHARSET.search(page.media_type)
    return decoded_page(page.body, encoding, declared[1] if declared else None)


def decoded_page(body: bytes, encoding: str | None, declared: str | None = None) -> str:
    """Decode a page as UTF-8 if it is that, and else as the WHATWG Encoding Standard says.

    UTF-8 goes first because servers often declare a default that is wrong. For the same reason, a server that
    declares UTF-8 is not believed of a page that is not. The user's `encoding` outranks the server's.
    """
    if (text := _as_utf8(body)) is not None:
        return text.removeprefix("\ufeff")
    from turbohtml import parse
    from turbohtml.detect import detect  # Importing it registers the standard's codecs.

    stated = _standard_name(encoding or declared)
    if encoding and not stated and not detect(body[:3]).bom:
        return body.decode(encoding, "replace")  # Python knows encodings that browsers don't.
    start = parse(body[:_META_BYTES], encoding=None if stated == "UTF-8" else stated)
    name = start.encoding if start.encoding_confidence == "certain" else detect(body).encoding
    return body.decode(f"whatwg-{name or 'utf-8'}", "replace").removeprefix("\ufeff")


def _as_utf8(body: bytes) -> str | None:
    """Decode UTF-8, which may have a few stray bytes or be cut inside a character."""
    try:
        text, used = codecs.utf_8_decode(body, "strict", False)
    except UnicodeDecodeError:
        text = body.decode(errors="replace")
        bad = text.count("\ufffd") - body.count("\ufffd".encode())
        letters = len(text) - len(text.encode("ascii", "ignore")) - bad
        return text if letters >= _LETTERS_A_BAD_BYTE * bad else None
    # If all else is ASCII, an odd last byte may be a letter in another encoding. ISO-2022 is ASCII too.
    return None if text.isascii() and (used < len(body) or "\x1b$" in text) else text


def _standard_name(label: str | None) -> str | None:
    from turbohtml import parse

    with suppress(LookupError):
        return parse(b"", encoding=label).encoding if label else None
    return None


def _payload(response: bytes, identified: str) -> Html:
    """Return the body of a page's HTTP response, unchunked and unpacked, with its media type.

    The type that the crawler has `identified` from the content outranks the server's.
    """
    from fastwarc.warc import WarcRecord

    response = _INTERIM.sub(b"", response, 1) if re.match(rb"HTTP/\S+ 1", response) else response
    # A record read from a stream unpacks only what is asked for. One made from bytes unpacks all.
    wrapped = _RECORD_HEAD % len(response) + response
    # Some crawlers store the plain body under the headers of the packed one.
    for decoding in ("all", "content", "transfer", "none"):
        record = WarcRecord.from_reader(io.BytesIO(wrapped))
        try:
            record.parse_http(decoding, max_header_len=MAX_HEADER_BYTES, quirks_mode=True)
            headers = record.http_headers
            served = (headers.get("Content-Type") or "").lower()
            media_type = media_type_in(served)
            # HTML without its outer tags may be identified as plain text.
            if identified and not (identified == PLAIN_TEXT and media_type.startswith(PAGE_TYPES)):
                media_type = identified
            if headers.status_code != 200:
                raise UnusablePage("http_error")
            if media_type and not media_type.startswith((*PAGE_TYPES, PLAIN_TEXT)):
                raise UnusablePage("not_a_page")
            body = record.reader.read(MAX_PAGE_BYTES + 1)
        except (OSError, ValueError):
            continue
        is_unpacked = decoding == "all"
        if decoding in ("transfer", "none") and (headers.get("Content-Encoding") or "").lower() == "deflate":
            with suppress(_ZLIB_ERROR):  # Browsers also take it without its zlib header.
                inflated = zlib_ng.decompressobj(-zlib_ng.MAX_WBITS).decompress(body, MAX_PAGE_BYTES + 1)
                body, is_unpacked = inflated or body, bool(inflated)
        if is_unpacked or _TAG_FIRST.match(body):
            return Html(body, media_type=f"{_checked_type(body, media_type)}; {served}")
    raise UnusablePage("undecodable_page")


def _checked_type(body: bytes, media_type: str) -> str:
    """Return a body's type, which is HTML if it starts as a page does. Refuse one that is no text."""
    if body.startswith(b"\x1f\x8b\x08"):  # This is gzip that no header announces.
        raise UnusablePage("undecodable_page")
    if _NOT_TEXT.match(body) or not (media_type or _PAGE_FIRST.match(body)):
        raise UnusablePage("not_a_page")
    return "text/html" if media_type in ("", PLAIN_TEXT) and _PAGE_FIRST.match(body) else media_type
