"""Read a Jupyter notebook as Markdown, with its code and its printed results in fences."""

import json
import re
from collections.abc import Iterator
from typing import Any

from corpusmill.readers.files import TOO_DEEP, OpenFile, Unreadable, damaged
from corpusmill.readers.formats.text import prose_rows
from corpusmill.readers.notation import fenced
from corpusmill.readers.rows import Rows

NOTEBOOK_START = re.compile(r'\s*\{\s*(?:"nbformat"\s*:|"cells"\s*:\s*\[\s*\{\s*"(?:cell_type|attachments)")')
_MAX_CHARS = 256 << 20  # Most of a large notebook is pictures.
_LONGEST_OUTPUT = 2000  # Longer output is a log or a dump of data.
_ESCAPE_CODE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\)|[ -/]*[0-~])?")
_PICTURE = re.compile(r"""!\[[^\]\n]{0,200}\]\((?:data|attachment):[^)]*\)|<img\b[^<>]*["']data:[^<>]*>""")
_BASE64 = re.compile(r"[A-Za-z0-9+/]{400,}={0,2}")
_PLACEHOLDER = re.compile(r"\[?<[^\n]*>\]?")  # As in <Figure size 640x480>.


def notebook_rows(source: OpenFile) -> Rows:
    """Yield a notebook as one text. Versions 3 and 4 of the format are read."""
    parts, size = [], 0
    for part in source.parts():
        parts.append(part)
        if (size := size + len(part)) > _MAX_CHARS:
            raise Unreadable(f"larger than the limit of {_MAX_CHARS >> 20} MiB. Clear its outputs.")
    try:
        text = "\n\n".join(filter(str.strip, _blocks(json.loads("".join(parts)))))
    except RecursionError:
        raise Unreadable(TOO_DEEP) from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged("notebook", error) from None
    yield from prose_rows(lambda: [text], source.settings)


def _blocks(notebook: dict[str, Any]) -> Iterator[str]:
    about = notebook.get("metadata", {})
    language = about.get("language_info", {}).get("name") or about.get("kernelspec", {}).get("language")
    for cell in (cell for sheet in notebook.get("worksheets", [notebook]) for cell in sheet["cells"]):
        text = _text(cell.get("source", cell.get("input", "")))
        if cell["cell_type"] == "code":
            yield _fenced(text, cell.get("language") or language or "")
            printed = "".join(map(_output, cell.get("outputs", [])))
            if len(printed) > _LONGEST_OUTPUT:
                printed = printed[:_LONGEST_OUTPUT].rpartition("\n")[0] + "\n…"
            yield _fenced(printed, "output")
        else:
            yield ("#" * min(cell["level"], 6) + " " if "level" in cell else "") + text.strip("\n").rstrip()


def _output(output: dict[str, Any]) -> str:
    """Return what a cell printed or returned, without its warnings and progress bars."""
    if "ename" in output:
        return _text(f"{output['ename']}: {output.get('evalue', '')}\n")
    data = output.get("data", {})
    if output.get("name", output.get("stream")) == "stderr" or any("widget" in kind for kind in data):
        return ""
    text = _text(data.get("text/plain", output.get("text", "")))
    if output.get("output_type") == "stream":
        return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))
    return "" if not text or _PLACEHOLDER.fullmatch(text) else f"{text}\n"


def _text(lines: str | list[str]) -> str:
    text = _ESCAPE_CODE.sub("", "".join(lines)).replace("\r\n", "\n")
    return _BASE64.sub("…", _PICTURE.sub("", text))


def _fenced(text: str, language: str) -> str:
    code = text.strip("\n").rstrip()
    return code and fenced(code, language)
