"""Prose and source code: one document a file, unless a separator or a section length cuts it up."""

import re
from bisect import bisect_right
from collections.abc import Callable, Generator, Iterable, Iterator

from corpusmill.core.documents import WHOLE_FILE
from corpusmill.readers.files import MAX_DOCUMENT_BYTES, OpenFile, ReadOptions, too_large
from corpusmill.readers.rows import Event, Rows
from corpusmill.readers.secrets import secret_spans

# Where a section may end, best first. Each pattern runs to the last such place.
_SENTENCE_END = r"""[.!?\u037e…]["'”’»)]*\s|[।॥۔؟։።፧။។៕།᠃。｡！？．][”’」』）]? ?"""
_BREAKS = [re.compile(f"(?s).*(?:{mark})") for mark in ("\n\n", "\n", r"\. ", "。", _SENTENCE_END, " ")]
_BLANK_LINES = re.compile(r"(?:[ \t]*\n)*")
_END_MARKER = re.compile(
    r"<(?i:[|｜]?(?:end|im_end|eo[dst](?![a-z]))[\w▁]*[|｜]|eo[dst]|end_of_\w+|/s)>|\[EOS\]"
)


def text_rows(source: OpenFile) -> Rows:
    """Under a name such as .py or .md, a marker is probably only mentioned."""
    watching = source.options.separator is None and source.suffix in (
        "",
        ".txt",
        ".text",
        ".raw",
        ".tokens",
        ".dat",
    )
    for line, row in prose_rows(source.parts, source.options):
        if watching and isinstance(row, str) and _END_MARKER.search(row):
            watching = False
            yield WHOLE_FILE, Event("doubt", "end_markers")
        yield line, row


def prose_rows(read: Callable[[], Iterable[str]], options: ReadOptions) -> Rows:
    """`read` gives the text in parts, from its start each time."""
    if options.separator is None and options.section_chars is None:
        return iter([(WHOLE_FILE, _whole(read(), options))])
    # Found first, since a cut could leave a key's body in a section without its first line.
    return _sections(read(), secret_spans(read()) if options.drop_secrets else [], options)


def _whole(parts: Iterable[str], options: ReadOptions) -> str:
    held, size = [], 0
    for part in parts:
        held.append(part)
        size += len(part.encode(errors="replace"))
        if size > MAX_DOCUMENT_BYTES:
            key = options.setting
            raise too_large(fix=f"Set {key}.separator or {key}.section_chars to cut it into documents.")
    return "".join(held)


def _sections(parts: Iterable[str], secrets: list[tuple[int, int]], options: ReadOptions) -> Rows:
    """Each section, less the blank lines around it, with the line where it starts."""
    line, offset = 1, 0
    for section, separator in _cut(parts, options):
        if len(section) > MAX_DOCUMENT_BYTES:
            raise too_large(line, f"Check {options.setting}.separator, or set section_chars beside it.")
        start = _BLANK_LINES.match(section).end()  # type: ignore[union-attr]
        if text := section[start:].rstrip():
            after = bisect_right(secrets, offset, key=lambda span: span[1])
            is_secret = after < len(secrets) and secrets[after][0] < offset + len(section)
            yield line + section.count("\n", 0, start), Event("drop", "secret") if is_secret else text
        offset += len(section) + len(separator)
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
        ends = (mark.match(text, start + length // 2, start + length) for mark in _BREAKS)
        end = next((found.end() for found in ends if found), start + length)
        yield text[start:end], ""
        start = end
    return text[start:]
