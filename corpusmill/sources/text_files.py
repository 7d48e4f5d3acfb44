"""Prose, source code and PDF: one document a file, unless a separator or a section length cuts it up."""

import logging
import re
import unicodedata
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import BinaryIO

from corpusmill.core.documents import WHOLE_FILE
from corpusmill.sources.options import MAX_DOCUMENT_BYTES, ReadOptions, Unreadable, too_large
from corpusmill.sources.rows import Batch, batches_of, left_out
from corpusmill.sources.secrets import holds_secret
from corpusmill.sources.streams import damaged, size_of

_BREAKS = ("\n\n", "\n", ". ", "。", " ")  # where a section may end, best first
# A PDF holds the typesetter's one glyph for "fi", where the author wrote two letters.
_LIGATURES = {code: unicodedata.normalize("NFKC", chr(code)) for code in range(0xFB00, 0xFB07)}
_BLANK_LINES = re.compile(r"(?:[ \t]*\n)*")


def text_batches(read: Callable[[], Iterable[str]], name: str, options: ReadOptions) -> Iterator[Batch]:
    """`read` gives the text in parts, from its start each time."""
    if options.separator is None and options.section_chars is None:
        yield from batches_of([(WHOLE_FILE, _whole(read(), options))], name, options)
    elif options.drop_secrets and holds_secret(read()):
        # Checked first, since a cut could leave a key's body in a section without its first line.
        yield left_out(name, "secret")
    else:
        yield from batches_of(_sections(read(), options), name, options)


def _whole(parts: Iterable[str], options: ReadOptions) -> str:
    held, size = [], 0
    for part in parts:
        held.append(part)
        size += len(part.encode(errors="replace"))
        if size > MAX_DOCUMENT_BYTES:
            key = options.setting
            raise too_large(fix=f"Set {key}.separator or {key}.section_chars to cut it into documents.")
    return "".join(held)


def _sections(parts: Iterable[str], options: ReadOptions) -> Iterator[tuple[int, str]]:
    """Each section, less the blank lines around it, with the line where it starts."""
    line = 1
    for section, separator in _cut(parts, options):
        if len(section) > MAX_DOCUMENT_BYTES:
            raise too_large(line, f"Check {options.setting}.separator, or set section_chars beside it.")
        start = _BLANK_LINES.match(section).end()  # type: ignore[union-attr]
        if text := section[start:].rstrip():
            yield line + section.count("\n", 0, start), text
        line += section.count("\n") + separator.count("\n")


def _cut(parts: Iterable[str], options: ReadOptions) -> Iterator[tuple[str, str]]:
    """Each section, and the separator that followed it. The cuts don't depend on the parts' bounds."""
    separator, length = re.sub(r"\r\n?", "\n", options.separator or ""), options.section_chars
    rest = ""
    for part in parts:
        *ended, rest = (rest + part).split(separator) if separator else [rest + part]
        for text in ended:
            last = yield from _leading_sections(text, length, 0)
            yield last, separator
        rest = yield from _leading_sections(rest, length, len(separator))
        if len(rest) > MAX_DOCUMENT_BYTES:
            break
    yield (yield from _leading_sections(rest, length, 0)), ""


def _leading_sections(text: str, length: int | None, margin: int) -> Generator[tuple[str, str], None, str]:
    """Cut sections off while more than `length + margin` characters remain, and return those."""
    start = 0
    while length and len(text) - start > length + margin:
        ends = ((text.rfind(mark, start + length // 2, start + length), mark) for mark in _BREAKS)
        end = next((found + len(mark) for found, mark in ends if found >= 0), start + length)
        yield text[start:end], ""
        start = end
    return text[start:]


def pdf_batches(file: BinaryIO, name: str, options: ReadOptions) -> Iterator[Batch]:
    pages = _pdf_pages(file)
    if any(pages):
        text = "\n\n".join(filter(None, pages)) + "\n"
        yield from text_batches(lambda: [text], name, options)
    else:
        yield left_out(name, "pdf_without_text")


def _pdf_pages(file: BinaryIO) -> list[str]:
    import pypdf

    logging.getLogger("pypdf").setLevel(logging.CRITICAL)  # it reports each harmless quirk
    file.seek(max(0, size_of(file) - 4096))
    if b"%%EOF" not in file.read():
        raise damaged("PDF", "it has no end marker")
    pages, size = [], 0
    try:
        for page in pypdf.PdfReader(file).pages:
            pages.append(re.sub(r"\r\n?", "\n", page.extract_text().translate(_LIGATURES)).strip())
            if (size := size + len(pages[-1])) > MAX_DOCUMENT_BYTES:
                break
    except (pypdf.errors.FileNotDecryptedError, pypdf.errors.DependencyError):
        raise Unreadable("this PDF is encrypted. Save a copy without a password.") from None
    except Exception as error:  # a damaged file can make pypdf raise nearly anything
        raise damaged("PDF", error) from None
    if size > MAX_DOCUMENT_BYTES:
        raise too_large()
    return pages
