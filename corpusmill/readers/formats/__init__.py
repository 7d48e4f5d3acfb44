"""Choose the reader for a file: by a setting, else by its first bytes, else by its name."""

import re
import tempfile
from collections.abc import Callable
from importlib import import_module
from typing import BinaryIO, NamedTuple

from corpusmill.readers.files import (
    OpenFile,
    Unreadable,
    damaged,
    encoding_of,
    is_compressed,
    unpacked_blocks,
)
from corpusmill.readers.formats.csv import csv_rows, looks_like_table, may_be_table
from corpusmill.readers.formats.docx import docx_rows
from corpusmill.readers.formats.epub import epub_rows
from corpusmill.readers.formats.json import json_rows, lacks_documents
from corpusmill.readers.formats.notebook import NOTEBOOK_START, notebook_rows
from corpusmill.readers.formats.parquet import arrow_rows, parquet_rows
from corpusmill.readers.formats.pdf import pdf_rows
from corpusmill.readers.formats.subtitles import SUBTITLES_START, subtitle_rows
from corpusmill.readers.formats.text import text_rows
from corpusmill.readers.formats.warc import html_rows, warc_rows
from corpusmill.readers.formats.wikipedia import DUMP_START, dump_rows
from corpusmill.readers.formats.xlsx import xlsx_rows
from corpusmill.readers.formats.zip import ZIP_START, document_kind, opened_zip
from corpusmill.readers.junk import is_minified
from corpusmill.readers.rows import Dropped, Note, Rows
from corpusmill.settings.inputs import ReadSettings


class _Format(NamedTuple):
    """A format's names and its reader."""

    suffixes: str
    read: Callable[[OpenFile], Rows]
    first_bytes: bytes | None = None  # A pattern, for the formats that are not text.
    seeks: bool = False  # Whether a compressed file must be unpacked to disk first.
    first_text: re.Pattern[str] | None = None  # For the text formats that their start gives away.


_FORMATS = {
    "parquet": _Format(".parquet .pq", parquet_rows, rb"PAR1[\x00-\x1f]", seeks=True),
    "Arrow": _Format(".arrow .feather", arrow_rows, rb"ARROW1\0\0|\xff\xff\xff\xff...\0", seeks=True),
    "PDF": _Format(".pdf", pdf_rows, rb"\s*%PDF-\d", seeks=True),
    "WARC": _Format(".warc .wet", warc_rows, rb"WARC/\d\.\d+\r?\n"),
    "EPUB": _Format(".epub", epub_rows),
    "DOCX": _Format(".docx .docm", docx_rows),
    "xlsx": _Format(".xlsx .xlsm", xlsx_rows),
    "notebook": _Format(".ipynb", notebook_rows, first_text=NOTEBOOK_START),
    "subtitles": _Format(".srt .vtt", subtitle_rows, first_text=SUBTITLES_START),
    "MediaWiki": _Format("", dump_rows, first_text=DUMP_START),
    "json": _Format(".json .jsonl .ndjson .jsonlines .jl", json_rows),
    "csv": _Format(".csv .tsv .tab .psv", csv_rows),
    "html": _Format(".html .htm .xhtml", html_rows),
    "text": _Format("", text_rows),
}

_ZIPPED = ("EPUB", "DOCX", "xlsx")
_HEAD_BYTES = 1 << 16
_NAMED = {suffix: kind for kind, entry in _FORMATS.items() for suffix in entry.suffixes.split()}
_FIRST_BYTES = {
    kind: re.compile(entry.first_bytes, re.DOTALL) for kind, entry in _FORMATS.items() if entry.first_bytes
}
# What may follow the suffix that names the format: compression, a shard's number, a backup's mark.
_TAIL = (
    r"[-_.](?:gz|gzip|zstd?|bz2|xz|bak|orig|old|of|\d++|(?:part|shard|chunk)\d*+(?:of\d++)?)(?![a-z0-9])"
    r"|[-_][a-z]{2}|~"
)
_SUFFIX = re.compile(rf"(\.[a-z][a-z0-9]*+|\.7z)(?:{_TAIL})*+/")
_SPLIT_PART = re.compile(r"(\.(?:jsonl?|[ct]sv))\.a[a-z]$")  # GNU split names its parts so.
# Names that say nothing of what is inside. Under any other, such as .py or .md, text is just text.
_NEUTRAL_SUFFIXES = {"", ".txt", ".text", ".dat", ".data", ".bin", ".out", ".bak"}
_PACKED_SUFFIXES = {".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz"}
_ARCHIVE_SUFFIXES = {".zip", ".tar", ".tgz", ".tbz", ".tbz2", ".txz", ".tzst"}
_JSON_START = re.compile(r'\s*(\[\s*){0,2}\{\s*"')
_HTML_START = re.compile(
    r"\s*(<\?xml[^>]*>\s*|<!--.*?-->\s*){0,5}+<(!doctype html|html|head|body)\b", re.I | re.S
)
# XML, a mailbox, a saved web page, styled subtitles, a database dump, an old crawl, a wiki's extracts.
_MARKUP_START = re.compile(
    r"\s*(<\?xml|<!DOCTYPE|<(doc|DOC|rss|feed)\b|From \S+ +\w{3} \w{3} |MIME-Version:"
    r"|Received:|Return-Path:|From: <Saved|\[Script Info\]|--\s+(My|Postgre)SQL"
    r"|WARC/\d|filedesc://|%!PS|Delivered-To:|<(tmx|TEI)[ >])"
)
_MARKUP_SUFFIXES = {".xml", ".tmx", ".sgm", ".sgml", ".eml", ".mbox", ".mht", ".mhtml", ".ass", ".ssa"}
# Prose and code under these names may start with a tag or a brace.
_TEXT_SUFFIXES = {".md", ".markdown", ".mdx", ".rst", ".py", ".js", ".jsx", ".ts", ".tsx"}
_FRAGMENT_START = re.compile(r"\s*<(p|div)[ >]")
# A program fills such a page in, so its own text is only blanks. A page about templates shows them as code.
_TEMPLATE = re.compile(r"\{%-? *(?:extends|block) |<\?php")
_SHOWS_CODE = re.compile(r"<(?:pre|code)\b")
# What to do with a kind of file that holds text, and that no reader opens.
_UNREAD = {
    suffix: advice
    for advice, suffixes in {
        "save it as xlsx, or export it as CSV": ".xls .xlsb .ods .numbers",
        "export it as CSV or parquet": ".sqlite .sqlite3 .db .duckdb .avro .orc .mdb .accdb",
        "save it as DOCX": ".doc .odt .rtf .pages .wpd",
        "export it as PDF": ".pptx .ppt .odp .djvu .xps",
        "convert it to EPUB, as Calibre can": ".mobi .azw .azw3 .fb2 .chm",
        "unpack it": ".7z .rar .lz4",
    }.items()
    for suffix in suffixes.split()
}
# A zip file under one of these names may be a document. Under any other it is some program's package.
_DOCUMENT_NAMES = {*_NAMED, *_NEUTRAL_SUFFIXES, ".zip", ".doc", ".xls"} - {".bin"}
_OLD_OFFICE = b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1"  # Office also wraps an encrypted file in this format.
# The same kinds under any name, by their first bytes.
_UNREAD_STARTS = {
    rb"7z\xbc\xaf\x27\x1c": ".7z",
    rb"Rar!\x1a\x07": ".rar",
    rb"\{\\rtf\d": ".rtf",
    rb".{60}BOOKMOBI": ".mobi",
    rb"SQLite format 3\0": ".db",
}
_UNREAD_START = re.compile(b"|".join(b"(%s)" % start for start in _UNREAD_STARTS), re.DOTALL)
_ISO_2022 = re.compile(rb"\x1b\$(?:[@B]|\)[AC])")  # Its escapes are ASCII, so it passes for UTF-8.
_LFS_POINTER = re.compile(rb"version https://git-lfs\.github\.com/spec/v1\s+oid ")
_CONTROLS = bytes([*range(9), *range(14, 26), *range(28, 32)])
_IMAGE_START = (b"\x89PNG", b"\xff\xd8\xff", b"GIF87a", b"GIF89a", b"PK\x03\x04")


def suffix_of(name: str) -> str:
    """Return the suffix that names the format: .jsonl for notes.JSONL.gz or notes.jsonl-00001-of-00008."""
    found = _SUFFIX.search(_SPLIT_PART.sub(r"\1", name.lower().rpartition("/")[2]) + "/", 1)
    return found[1] if found and found[1] not in _PACKED_SUFFIXES else ""


def holds_rows(name: str) -> bool:
    """Tell whether the name is that of a table or a file of rows."""
    return _NAMED.get(suffix_of(name)) in ("parquet", "Arrow", "json", "csv", "xlsx")


def is_crawl(name: str) -> bool:
    """Tell whether the name is that of a WARC or WET file."""
    return _NAMED.get(suffix_of(name)) == "WARC"


def is_packed_json(name: str) -> bool:
    """Tell whether the name is that of a compressed JSON file."""
    return name.lower().endswith(tuple(_PACKED_SUFFIXES)) and _NAMED.get(suffix_of(name)) == "json"


def is_slow(name: str) -> bool:
    """Tell whether the name is that of a file that takes far longer to read than its text takes to store."""
    is_document = _NAMED.get(suffix_of(name)) in ("WARC", "PDF", "html", *_ZIPPED)
    return is_document or suffix_of(name) == ".xml" or name.lower().endswith((".bz2", ".xz"))


def is_archive(name: str) -> bool:
    """Tell whether the name is that of a zip or tar archive."""
    return suffix_of(name) in _ARCHIVE_SUFFIXES


def holds_archive(file: BinaryIO, name: str) -> bool:
    """Tell a zip or tar archive by its content. A .jar, a .whl or a model's .bin counts as none."""
    suffix, is_named = suffix_of(name), is_archive(name)
    if not is_named and suffix not in _DOCUMENT_NAMES:
        return False
    file.seek(0)
    head = file.read(512)
    if head.startswith(ZIP_START):
        return not _zipped_document(file, suffix)
    if is_compressed(head) and suffix not in _NAMED:
        head = next(unpacked_blocks(file), b"")
    if head[257:263] in (b"ustar\0", b"ustar "):
        return True
    if not is_named or not head or _LFS_POINTER.match(head):
        return False
    if suffix != ".zip":  # The oldest tar files have no mark, and one that is damaged must still be an error.
        return True
    if head.startswith(ZIP_START):
        raise Unreadable("this zip file is compressed a second time. Undo that first, as with gunzip.")
    raise damaged("zip", "it does not start as one")


def _zipped_document(file: BinaryIO, suffix: str) -> str | None:
    """Return the usual suffix of the document that a zip file is, or None if it is no document."""
    named = _NAMED.get(suffix, "")
    with opened_zip(file, named if named in _ZIPPED else "zip") as package:
        return document_kind(package) or (suffix if named in _ZIPPED else None)


def unread_advice(file: BinaryIO, name: str) -> str | None:
    """Say what a file is and what to do with it, if it is of a kind with text that no reader opens."""
    return _advice(file, suffix_of(name), next(unpacked_blocks(file), b"")[:_HEAD_BYTES])


def _advice(file: BinaryIO, suffix: str, head: bytes) -> str | None:
    if found := _UNREAD_START.match(head):
        suffix = list(_UNREAD_STARTS.values())[(found.lastindex or 1) - 1]
    elif head.startswith(_OLD_OFFICE) and suffix not in _UNREAD:
        if "EncryptedPackage".encode("utf-16-le") in head or suffix in _NAMED:
            raise Unreadable(
                "this Office file is encrypted, or in the format of before 2007. Save a copy as DOCX or "
                "xlsx, without a password."
            )
        suffix = ".doc" if suffix in _NEUTRAL_SUFFIXES else suffix
    elif head.startswith(ZIP_START) and suffix in _DOCUMENT_NAMES:
        suffix = _zipped_document(file, suffix) or suffix
    elif suffix in _UNREAD and suffix != ".fb2":
        # A table that is saved as text under such a name is read, in UTF-16 too.
        encoding = "utf-16" if head.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8"
        if not _is_binary(head, head.decode(encoding, "replace"), encoding):
            return None
    return f"{suffix[1:]}: {_UNREAD[suffix]}" if suffix in _UNREAD else None


def file_rows(
    file: BinaryIO, name: str, settings: ReadSettings, *, is_alone: bool = False, is_stray: bool = False
) -> Rows:
    """Read a seekable file of any format.

    `is_alone` says that it is the only file of its source. `is_stray` lets JSON without documents be skipped,
    where it would otherwise be an error.
    """
    file.seek(0)
    start, suffix = file.read(16), suffix_of(name)
    # A Hub file is fetched as it is read, so a plain parquet file is known by its first bytes alone.
    head = start if start.startswith(b"PAR1\x15") else next(unpacked_blocks(file), b"")[:_HEAD_BYTES]
    kind = next((kind for kind, pattern in _FIRST_BYTES.items() if pattern.match(head)), None)
    if is_compressed(start) and (_FORMATS[kind].seeks if kind else head.startswith(ZIP_START)):
        with tempfile.TemporaryFile() as unpacked:
            unpacked.writelines(unpacked_blocks(file))
            yield from file_rows(unpacked, name, settings)
        return
    if head.startswith(ZIP_START) and suffix in _DOCUMENT_NAMES:
        suffix = _zipped_document(file, suffix) or suffix
        kind = _NAMED[suffix] if _NAMED.get(suffix) in _ZIPPED else None
    is_kept_raw = settings.format != "auto" and not _is_binary(head, "", "utf-8")
    if kind is None and not is_kept_raw and (advice := _advice(file, suffix, head)):
        yield Note("skipped_unread_format", detail=advice)
    elif kind is None or (kind == "WARC" and settings.format != "auto"):
        yield from _textual_rows(OpenFile(file, suffix, settings), head, is_alone, is_stray)
    else:
        yield from _FORMATS[kind].read(OpenFile(file, suffix, settings))


def _textual_rows(source: OpenFile, head: bytes, is_alone: bool, is_stray: bool) -> Rows:
    file, suffix, settings, _ = source
    if _LFS_POINTER.match(head):
        raise Unreadable("this is a Git LFS pointer, not the data. Get the data with `git lfs pull`.")
    encoding = encoding_of(file, head, settings, is_alone)
    sample = head.decode(encoding, "replace").lstrip("\ufeff")
    if not sample.strip() and len(head) < _HEAD_BYTES:
        yield Dropped("empty_file")
    elif (suffix == ".svg" and settings.format == "auto") or _is_binary(head, sample, encoding):
        if _NAMED.get(suffix, "html") != "html" or is_compressed(head):
            raise Unreadable(
                "its name promises data, but its content is in no format that can be read. "
                "It may be damaged: copy or download it again."
            )
        yield Note("skipped_binary")
    else:
        kind, source = _textual_format(sample, suffix, settings), source._replace(encoding=encoding)
        if kind not in _FORMATS:
            yield Note(kind)
        elif _FORMATS[kind].first_bytes or kind in _ZIPPED:
            raise damaged(kind, "it holds text, perhaps an error page")
        elif kind != "html" and not settings.encoding and _ISO_2022.search(head):
            raise Unreadable(
                "not UTF-8 (it has the escapes of ISO-2022). Save the file as UTF-8, or set "
                f"{settings.key}.encoding to its encoding, such as iso-2022-jp."
            )
        elif is_stray and kind == "json" and settings.format == "auto" and lacks_documents(source, sample):
            yield Note("skipped_json")
        else:
            yield from _FORMATS[kind].read(source)


def _is_binary(head: bytes, sample: str, encoding: str) -> bool:
    """Tell whether this is an image or an archive, or more than 1% of its start is control characters."""
    start = head[:8192] if encoding == "utf-8" else sample[:8192].encode(errors="replace")
    controls = len(start) - len(start.translate(None, _CONTROLS))
    return head.startswith(_IMAGE_START) or controls > max(2, len(start) // 100)


def _textual_format(sample: str, suffix: str, settings: ReadSettings) -> str:
    """Return the format, or the count under which the file is skipped, since no reader would get it right."""
    named, neutral = _NAMED.get(suffix), suffix in _NEUTRAL_SUFFIXES
    if settings.format not in ("auto", "text") or (settings.format == "text" and not settings.html):
        return settings.format
    if settings.format == "auto" and is_minified(sample, suffix):
        return "skipped_minified"
    if suffix in _TEXT_SUFFIXES:
        return "text"
    if settings.format == "auto":
        for kind, entry in _FORMATS.items():
            if entry.first_text and (named == kind or entry.first_text.match(sample)):
                return kind
    if named == "xlsx" and not _HTML_START.match(sample):  # Many programs export a CSV under such a name.
        return "csv"
    if named == "html" or (named is None and _HTML_START.match(sample)):
        return "html" if settings.html else _unasked_html(sample)
    if settings.format == "text":
        return "text"
    if named in _ZIPPED:
        return named
    if named or (neutral and not settings.separator):
        if _JSON_START.match(sample):
            return "json"
        if named != "csv" and (
            (neutral and (settings.delimiter or settings.header)) or looks_like_table(sample, settings)
        ):
            return "csv"
        if not named and not settings.section_chars and may_be_table(sample):
            return "skipped_table"
    if named:
        return named
    if _JSON_START.match(sample):
        return "skipped_json"
    is_markup = _MARKUP_START.match(sample) or (neutral and _FRAGMENT_START.match(sample))
    return "skipped_markup" if is_markup or suffix in _MARKUP_SUFFIXES else "text"


def _unasked_html(sample: str) -> str:
    """Decide on HTML that no setting speaks of, which must not stop a build that lacks its library."""
    if _TEMPLATE.search(sample) and not _SHOWS_CODE.search(sample):
        return "skipped_markup"
    try:
        import_module("turbohtml")
    except ModuleNotFoundError:
        return "skipped_html"
    return "html"
