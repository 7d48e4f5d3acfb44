"""Read a text file, or any document's text, whole or cut at a separator or a section length."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import islice

from corpusmill.core.documents import WHOLE_FILE
from corpusmill.readers.files import MAX_DOCUMENT_BYTES, OpenFile, too_large
from corpusmill.readers.junk import end_of_base64
from corpusmill.readers.rows import Dropped, Note, Prose, Rows
from corpusmill.readers.secrets import secret_spans
from corpusmill.settings.inputs import ReadSettings

# Where a section may end, best first. Each pattern runs to the last such place.
_SENTENCE_END = r"""[.!?\u037e…]["'”’»)]*\s|[।॥۔؟։።፧။។៕།᠃。｡！？．][”’」』）]? ?"""
_TOP_LEVEL = r"\n\n(?=\S)"  # In source code, the blank lines inside a definition come before indented ones.
_MARKS = (_TOP_LEVEL, "\n\n", "\n", r"\. ", "。", _SENTENCE_END, " ")
_BREAKS = [re.compile(f"(?s).*(?:{mark})") for mark in _MARKS]
_BLANK_LINES = re.compile(r"(?:[ \t]*\n)*")
_END_MARKER = re.compile(
    r"<(?i:[|｜]?(?:end|im_end|eo[dst](?![a-z]))[\w▁]*[|｜]|eo[dst]|end_of_\w+|/s)>|\[EOS\]"
)
_DOCUMENT_ENDS = ("<|endoftext|>", "<|end_of_text|>")  # Any other marker may end a sentence or a turn.
# A marker, here a NUL, that stands in a sentence or in quotation marks is only mentioned.
_MENTION = re.compile(r"""\w \0| \0 [a-z]|\n\0 [a-z]|[`(]\0|(?<![.!?])(["'])\0\1|\0[.,;:)`]""")
# Under another name, such as .py or .md, an end marker is only mentioned, wherever it stands.
_CORPUS_SUFFIXES = ("", ".txt", ".text", ".raw", ".tokens", ".dat")
_PARTS_SEARCHED = 8


def text_rows(source: OpenFile) -> Rows:
    """Read a text file. One that holds many documents is cut at the markers between them, or skipped."""
    settings = source.settings
    may_be_dump = (
        settings.separator is None and settings.format == "auto" and source.suffix in _CORPUS_SUFFIXES
    )
    if may_be_dump and (markers := _end_markers(islice(source.parts(), _PARTS_SEARCHED))):
        if not (marker := next((each for each in markers if each in _DOCUMENT_ENDS), None)):
            yield Note("skipped_end_markers", detail=markers[0])
            return
        settings = settings.model_copy(update={"separator": marker})
    yield from prose_rows(source.parts, settings)


def prose_rows(read: Callable[[], Iterable[str]], settings: ReadSettings) -> Rows:
    """Yield a text whole or in sections. Each call of `read` must give it in parts, from its start."""
    if settings.separator is None and settings.section_chars is None:
        yield Prose(WHOLE_FILE, whole_text(read(), settings))
    else:
        # Secrets are found first, since a cut could leave a key's body in a section without its first line.
        secrets = secret_spans(read()) if settings.secrets == "drop" else []
        yield from _sections(read(), secrets, settings)


def _end_markers(parts: Iterable[str]) -> list[str]:
    """Return the markers that a text uses more often than it mentions them."""
    uses = Counter[str]()
    for part in parts:
        for found in _END_MARKER.finditer(part):
            start, end = found.span()
            before, after = part[max(0, start - 2) : start], part[end : end + 2]
            uses[found[0]] += -1 if _MENTION.search(f"{before}\0{after}") else 1
    return list(+uses)


def whole_text(parts: Iterable[str], settings: ReadSettings) -> str:
    """Join a text's parts, up to the limit for one document."""
    held, size = [], 0
    for part in parts:
        held.append(part)
        size += len(part.encode(errors="replace"))
        if size > MAX_DOCUMENT_BYTES:
            key = settings.key
            raise too_large(fix=f"Set {key}.separator or {key}.section_chars to cut it into documents.")
    return "".join(held)


def _sections(parts: Iterable[str], secrets: list[tuple[int, int]], settings: ReadSettings) -> Rows:
    """Yield each section, less the blank lines around it, with the line where it starts."""
    line, offset = 1, 0
    for section, separator in _cut(parts, settings):
        if len(section) > MAX_DOCUMENT_BYTES:
            raise too_large(line, f"Check {settings.key}.separator, or set section_chars beside it.")
        start = _BLANK_LINES.match(section).end()  # type: ignore[union-attr]
        if (text := section[start:].rstrip()) and text not in _DOCUMENT_ENDS:
            after = bisect_right(secrets, offset, key=lambda span: span[1])
            is_secret = after < len(secrets) and secrets[after][0] < offset + len(section)
            first = line + section.count("\n", 0, start)
            yield Dropped("secret", first) if is_secret else Prose(first, text)
        offset += len(section) + len(separator)
        line += section.count("\n") + separator.count("\n")


def _cut(parts: Iterable[str], settings: ReadSettings) -> Iterator[tuple[str, str]]:
    """Yield each section with the separator after it. The cuts don't depend on where the parts end."""
    separator = re.sub(r"\r\n?", "\n", settings.separator or "")
    rest = ""
    for part in parts:
        *ended, rest = (rest + part).split(separator) if separator else [rest + part]
        for text in ended:
            last = yield from _leading_sections(text, settings, 0)
            yield last, separator
        rest = yield from _leading_sections(rest, settings, len(separator))
        if len(rest) > MAX_DOCUMENT_BYTES:
            break
    yield (yield from _leading_sections(rest, settings, 0)), ""


def section_end(text: str, start: int, length: int) -> int:
    """Find the most natural end for a section of at most `length` characters, in its second half."""
    ends = (mark.match(text, start + length // 2, start + length) for mark in _BREAKS)
    return next((found.end() for found in ends if found), start + length)


def _leading_sections(
    text: str, settings: ReadSettings, margin: int
) -> Generator[tuple[str, str], None, str]:
    """Cut sections off while more than `length + margin` characters remain, and return those."""
    start, length = 0, settings.section_chars
    while length and len(text) - start > length + margin:
        end = section_end(text, start, length)
        if settings.base64 == "drop":  # It is removed later, and a short piece would pass for text.
            end = end_of_base64(text, end)
        yield text[start:end], ""
        start = end
    return text[start:]
