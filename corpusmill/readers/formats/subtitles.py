"""Read SRT and WebVTT subtitles as the lines that are spoken, each of them once."""

import html
import re
from collections.abc import Iterator

from corpusmill.readers.files import OpenFile, damaged
from corpusmill.readers.formats.text import prose_rows, whole_text
from corpusmill.readers.rows import Rows

_TIME = r"(?:\d{1,4}:)?\d\d?:\d\d?(?:[.,]\d{1,3})?"
SUBTITLES_START = re.compile(rf"\s*(WEBVTT\b|(\d+\s*\n)?{_TIME} *--> *{_TIME})")
# A cue's times, with the number or the name that stands above them.
_CUE = re.compile(rf"(?:\n\n[^\n]+|\n\d+ *)?\n *({_TIME}) *--> *({_TIME})[^\n]*")
_OTHER_BLOCK = re.compile(r"\n\n(?:NOTE|STYLE|REGION|WEBVTT)\b.*", re.DOTALL)
_VOICE = re.compile(r"<v(?:\.[\w.-]+)? ([^<>]+)>")
_MARKUP = re.compile(r"(?i)<rt>[^<]*|</?(?:[biucv]|font|lang|ruby|rt)\b[^<>]*>|<[\d:.]+>|\{\\[^{}]*\}")
_PAUSE = 0.05  # After more seconds than this, a line that comes again was said again.


def subtitle_rows(source: OpenFile) -> Rows:
    """Yield a file's lines. Rolling captions show each again, or word by word, in the cues that follow."""
    lines: list[str] = []
    shown, shown_until = list[str](), 0.0
    for start, end, cue in _cues(whole_text(source.parts(), source.settings)):
        new = cue
        if shown and start <= shown_until + _PAUSE:
            for count in range(min(len(shown), len(cue), 8), 0, -1):
                *same, last = cue[:count]
                if same == shown[-count:-1] and f"{last} ".startswith(f"{shown[-1]} "):
                    lines[-1], new = last, cue[count:]
                    break
        lines += new
        shown, shown_until = cue, end
    yield from prose_rows(lambda: ["\n".join(lines)], source.settings)


def _cues(text: str) -> Iterator[tuple[float, float, list[str]]]:
    before, *fields = _CUE.split(f"\n\n{text}")
    if not fields and not before.lstrip().startswith("WEBVTT"):
        raise damaged("subtitle", "it has no time codes")
    if fields and re.search(r"\n\n(\d+\n[\d:,. >-]*|[\d:,. ]+-[\d:,. >-]*)$", fields[-1]):
        raise damaged("subtitle", "it ends inside a time code")
    for start, end, body in zip(fields[::3], fields[1::3], fields[2::3], strict=True):
        plain = html.unescape(_MARKUP.sub("", _VOICE.sub(r"\1: ", _OTHER_BLOCK.sub("", body))))
        lines = (" ".join(line.split()) for line in plain.replace("\\N", "\n").split("\n"))
        yield _seconds(start), _seconds(end), list(filter(None, lines))


def _seconds(time: str) -> float:
    parts = reversed(time.replace(",", ".").split(":"))
    return float(sum(float(part) * 60**power for power, part in enumerate(parts)))
