"""Read a PDF with pypdf."""

import logging
import re
import unicodedata
from typing import Any

from corpusmill.readers.files import MAX_DOCUMENT_BYTES, OpenFile, Unreadable, damaged, size_of, too_large
from corpusmill.readers.formats.text import prose_rows
from corpusmill.readers.rows import Dropped, Note, Rows

# Radicals that stand in for Chinese characters, ligatures such as "fi", and shaped Hebrew and Arabic.
_GLYPHS = re.compile("[\u2e80-\u2fdf\ufb00-\ufdff\ufe70-\ufefc]+")
_NO_LETTER = re.compile("[\x00-\x08\x0e-\x1f\ue000-\uf8ff\ufffd]|/(?:g|gid|cid|glyph|index)\\d+")
_BROKEN_WORD = re.compile(r"\b([^\W\d_]+)([-\u2010\xad]) ?\n\n?([^\W\d_]+)")
_SOFT_HYPHEN = "\xad"
_PAGES_NAMED = 20


def pdf_rows(source: OpenFile) -> Rows:
    """Read a PDF's text as its author typed it, without the typesetter's glyphs and hyphens."""
    if not any(pages := _pdf_pages(source)):
        yield Dropped("pdf_without_text")
        return
    if missing := [str(number) for number, page in enumerate(pages, 1) if not page]:
        listed = missing if len(missing) <= _PAGES_NAMED else [*missing[:_PAGES_NAMED], "..."]
        yield Note("pdf_with_unread_pages", detail=f"page {', '.join(listed)} of {len(pages)}")
    text = _with_whole_words("\n\n".join(filter(None, pages)) + "\n")
    yield from prose_rows(lambda: [text], source.settings)


def _pdf_pages(source: OpenFile) -> list[str]:
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # It reports each harmless quirk.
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
    except Exception as error:  # A damaged file can make pypdf raise nearly anything.
        raise damaged("PDF", error) from None
    if size > MAX_DOCUMENT_BYTES:
        raise too_large()
    return pages


def _page_text(page: Any) -> str:
    """Return a page's text, or nothing if most of it is numbers of glyphs that have no map to Unicode."""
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
        is_name = second[0].isupper() and not first.isupper()
        is_compound = is_name or f"{first}-{second}".lower() in compounds
        return first + hyphen + second if is_compound and hyphen != _SOFT_HYPHEN else first + second

    return _BROKEN_WORD.sub(joined, text)
