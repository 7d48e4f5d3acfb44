"""Read an EPUB book as one text, with its chapters in the order of its spine."""

import posixpath
import re
import zipfile
from collections.abc import Iterator
from urllib.parse import unquote

from corpusmill.readers.files import MAX_DOCUMENT_BYTES, OpenFile, Unreadable, too_large
from corpusmill.readers.formats.text import prose_rows
from corpusmill.readers.formats.xml import refuse_entities
from corpusmill.readers.formats.zip import member_blocks, opened_zip, part_blocks, part_named, xml_tree
from corpusmill.readers.html import body_text
from corpusmill.readers.responses import MAX_PAGE_BYTES, UnusablePage, decoded_page
from corpusmill.readers.rows import Rows

_ENCRYPTION = "META-INF/encryption.xml"
# Word processors and typesetters raise and lower text with a class, where a page would have a tag.
_SCRIPT_RULE = re.compile(
    r"\.([\w-]++)\s*+\{[^{}]*?(?:vertical-align: *(sup|sub)|(?<![\w-])top: *(-|0)0?\.\d+em)"
)
_SCRIPT_TAGS = {"-": "sup", "0": "sub"}  # By how the offset from the line starts.
_SPAN = re.compile(r"""<span\b[^<>]{0,300}?\bclass=["']([^"'<>]*)["'][^<>]*+(?<!/)>([^<>]{1,40})</span>""")
_NOTE_MARK = re.compile(r"""(<a\b[^<>]{0,300}?["' ](?:doc-)?noteref\b[^<>]*+>)(\w{1,4})(?=</a>)""")
_PAGE_NUMBER = re.compile(
    r"""(<span\b[^<>]{0,300}?["' ](?:doc-)?pagebreak\b[^<>]*+(?<!/)>)[^<>]{1,12}(?=</span>)"""
)
_MOST_STYLE_BYTES = 1 << 20


def epub_rows(source: OpenFile) -> Rows:
    """Yield a book's text, less its table of contents."""
    texts, size = [], 0
    with opened_zip(source.file, "EPUB") as book:
        scripts = _script_classes(book)
        for path in _chapters(book):
            texts.append(_chapter_text(book, path, scripts))
            if (size := size + len(texts[-1])) > MAX_DOCUMENT_BYTES:
                raise too_large()
    yield from prose_rows(lambda: ["\n\n".join(filter(None, texts))], source.settings)


def _chapters(book: zipfile.ZipFile) -> Iterator[str]:
    index = xml_tree(book, "META-INF/container.xml").findall(".//rootfile")[0].attrib["full-path"]
    package = xml_tree(book, index)
    items = {item.get("id"): item for item in package.iterfind("manifest/item")}
    # Many books have only their fonts encrypted.
    ciphers = xml_tree(book, _ENCRYPTION).iter("CipherReference") if part_named(book, _ENCRYPTION) else ()
    encrypted = {unquote(cipher.get("URI", "")) for cipher in ciphers}
    for name in dict.fromkeys(entry.get("idref") for entry in package.iterfind("spine/itemref")):
        if (item := items.get(name)) is None:
            raise ValueError(f"its spine names {name!r}, which it lacks")
        if "nav" in item.get("properties", "").split() or item.get("media-type", "").startswith("image/"):
            continue
        address = unquote(item.attrib["href"].partition("#")[0])
        path = posixpath.normpath(posixpath.join(posixpath.dirname(index), address))
        if path in encrypted:
            raise Unreadable("this EPUB is encrypted (DRM). Get a copy without it, or remove the file.")
        yield path


def _script_classes(book: zipfile.ZipFile) -> dict[str, str]:
    """Return `sup` or `sub` for each class with which the book's style sheets raise or lower text."""
    sheets = (each for each in book.infolist() if each.filename.lower().endswith(".css"))
    texts = (b"".join(member_blocks(book, each)) for each in sheets if each.file_size <= _MOST_STYLE_BYTES)
    rules = (rule for text in texts for rule in _SCRIPT_RULE.findall(text.decode(errors="replace")))
    return {name: tag or _SCRIPT_TAGS[offset] for name, tag, offset in rules}


def _with_plain_marks(xhtml: str, scripts: dict[str, str]) -> str:
    """Rewrite what only a book's styles set apart, which would else run into the words beside it."""

    def tagged(span: re.Match[str]) -> str:
        tag = next((scripts[name] for name in span[1].split() if name in scripts), None)
        return f"<{tag}>{span[2]}</{tag}>" if tag else span[0]

    return _SPAN.sub(tagged, _NOTE_MARK.sub(r"\1[\2]", _PAGE_NUMBER.sub(r"\1", xhtml)))


def _chapter_text(book: zipfile.ZipFile, path: str, scripts: dict[str, str]) -> str:
    content = b""
    try:
        for block in part_blocks(book, path):
            if len(content := content + block) > MAX_PAGE_BYTES:
                raise UnusablePage("page_too_large")
        refuse_entities(content)
        return body_text(_with_plain_marks(decoded_page(content, None), scripts))
    except UnusablePage as error:
        raise Unreadable(f"its chapter {path} can't be read as a page ({error}). Fix or remove it.") from None
