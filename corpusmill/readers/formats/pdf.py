"""A PDF's text as its author typed it, without the typesetter's glyphs and hyphens."""

import logging
import re
import unicodedata
from typing import Any

from corpusmill.core.documents import WHOLE_FILE
from corpusmill.readers.files import MAX_DOCUMENT_BYTES, OpenFile, Unreadable, damaged, size_of, too_large
from corpusmill.readers.formats.text import prose_rows
from corpusmill.readers.rows import Event, Rows

# Radicals that stand in for Chinese characters, ligatures such as "fi", and shaped Hebrew and Arabic.
_GLYPHS = re.compile("[\u2e80-\u2fdf\ufb00-\ufdff\ufe70-\ufefc]+")
_NO_LETTER = re.compile("[\x00-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]|/(?:g|gid|cid|glyph|index)\\d+")
_BROKEN_WORD = re.compile(r"\b([^\W\d_]+)([-\u2010\xad]) ?\n\n?([^\W\d_]+)")


def pdf_rows(source: OpenFile) -> Rows:
    if not any(pages := _pages(source)):
        yield WHOLE_FILE, Event("drop", "pdf_without_text")
        return
    if missing := [str(number) for number, page in enumerate(pages, 1) if not page]:
        listed = ", ".join(missing[:20]) + ", ..." * (len(missing) > 20)
        yield WHOLE_FILE, Event("note", "pdf_with_unread_pages", f"page {listed} of {len(pages)}")
    text = _with_whole_words("\n\n".join(filter(None, pages)) + "\n")
    yield from prose_rows(lambda: [text], source.options)


def _pages(source: OpenFile) -> list[str]:
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # it reports each harmless quirk
    source.file.seek(max(0, size_of(source.file) - 4096))
    if b"%%EOF" not in source.file.read():
        raise damaged("PDF", "it has no end marker")
    pages, size = [], 0
    try:
        for page in pypdf.PdfReader(source.file).pages:
            pages.append(_page_text(page))
            if (size := size + len(pages[-1])) > MAX_DOCUMENT_BYTES:
                break
    except (pypdf.errors.FileNotDecryptedError, pypdf.errors.DependencyError):
        raise Unreadable("this PDF is encrypted. Save a copy without a password.") from None
    except Exception as error:  # a damaged file can make pypdf raise nearly anything
        raise damaged("PDF", error) from None
    if size > MAX_DOCUMENT_BYTES:
        raise too_large()
    return pages


def _page_text(page: Any) -> str:
    """Empty if the page mostly gives the numbers of its glyphs, for lack of a map to Unicode."""
    unmapped = []

    def visit(text: str, _matrix: Any, _text_matrix: Any, font: Any, _size: Any) -> None:
        if font and "/ToUnicode" not in font and str(font.get("/Encoding")).startswith("/Identity"):
            unmapped.append(text)

    text = page.extract_text(visitor_text=visit)
    if 2 * max(sum(map(len, unmapped)), sum(map(len, _NO_LETTER.findall(text)))) > len(text):
        return ""
    text = _GLYPHS.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text)
    return re.sub(r"\r\n?", "\n", text).strip()


def _with_whole_words(text: str) -> str:
    """Join the words that a line's end broke. A hyphen stays before a capital, or if it is used elsewhere."""
    compounds = set(re.findall(r"\b(?=(\w+-\w+))", text.lower()))

    def joined(found: re.Match[str]) -> str:
        first, hyphen, second = found.groups()
        is_compound = f"{first}-{second}".lower() in compounds or (
            second[0].isupper() and not first.isupper()
        )
        return f"{first}{hyphen * (is_compound and hyphen != chr(0xAD))}{second}"

    return _BROKEN_WORD.sub(joined, text)
