"""Find what is stored as text and is none: base64, and the files that come with saved pages and exports."""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.chat.chat import map_chat_texts, text_of_turns
from corpusmill.core.arrays import as_text_array, text_buffers, to_numpy
from corpusmill.core.documents import CHAT
from corpusmill.settings.inputs import ReadSettings

_LEAST_RUN = 400  # Without `data:` before it, a shorter run may be a hash or an id.
_DIGIT = "[A-Za-z0-9+/_-]"
# A run may be wrapped, as in mail. Its last line is then shorter, and is told from a word by its padding.
_RUN = (
    rf"{_DIGIT}{{60,}}+(?:\r?\n{_DIGIT}{{60,}}+)++"
    rf"(?:\r?\n(?:{_DIGIT}++(?==)|(?:{_DIGIT}{{4}})++(?![\w .,:!?])))?={{0,2}}"
    rf"|{_DIGIT}{{32,}}+={{0,2}}"
)
_ADDRESS = rf"data:[\w.+/;=-]{{0,100}};base64,(?:{_RUN})"
# A Markdown image, a link's definition as Google Docs writes it, any other address, and a bare run.
_BASE64 = re.compile(
    rf"""!\[(?P<caption>[^\[\]\n]*)\]\(<?{_ADDRESS}>?(?: "[^"\n]*")?\)|^\[[^\[\]\n]+\]: *<?{_ADDRESS}>?"""
    rf"|{_ADDRESS}|(?<!{_DIGIT})(?P<run>{_RUN})",
    re.MULTILINE,
)
_WRAPPED = re.compile(r"[A-Za-z0-9+/_\n-]*+={0,2}")
_IN_RUN = np.array([bool(re.match(rf"{_DIGIT}|[\r\n\\]", chr(byte))) for byte in range(256)])
_EIGHT_TIMES_TRUE = 0x0101010101010101
_NOT_CAPITALS = bytes(byte for byte in range(256) if not 65 <= byte <= 90)
_STRIDE, _WINDOW = 272, 128  # Together they are `_LEAST_RUN`, so each run covers a window.

_CONVERSATIONS = re.compile(r"((?:.*/)?)conversations(?:-\d+)?\.json")
_BESIDE_CONVERSATIONS = re.compile(
    r"chat\.html|file[-_][A-Za-z0-9]{20}.*|(dalle-generations|textdocs|user-\w{20,}|[0-9a-f-]{36})/.*"
    r"|(users?|user_settings|message_feedback|model_comparisons|shared_conversations|group_chats|shopping"
    r"|sora|export_manifest|library_files|conversation_asset_file_names|projects|memories)\.json"
    r"|projects/[0-9a-f-]{36}\.json"
)
_PAGE = re.compile(r"(?i)(.*)\.x?html?")
# A browser names the folder after the page, in the user's language.
_PAGE_FOLDER = re.compile(
    r"[-_.](?:files?|Dateien|fichiers|archivos|arquivos|ficheiros|bestanden|filer|pliki|soubory|tiedostot)/"
)
_ASSET = re.compile(r"(?i).*\.(?:m?js|css)(?:[?@][^/]*|\.download)?")
_CODE = re.compile(r"(?:.*/)?package\.json|.*\.(?:py|[jt]sx|ts|vue|go|rs|rb|php|java|kt|c|cpp|cs|s[ac]ss)")
# Such settings may have fields named `input` and `output`, or `content`, and need not be sound JSON.
_SETTINGS = re.compile(r"(?:.*/)?(?:(?:ts|js|.*\.)?config|package(?:-lock)?|composer)\.json")
_ABOUT_DATA = re.compile(
    r"(?i)(?:.*[/._-])?(?:meta(?:data)?|manifest|info|index|schema|settings|stats)\.json"
)
_MINIFIED_LINE = 250  # The mean length of a line, which people keep far shorter.


def companions_among(names: list[str], settings: ReadSettings) -> dict[str, str]:
    """Find the files that only come with an export, with saved pages or with code. Give each its reason."""
    found = {}
    if settings.format == "auto" and not (settings.text_field or settings.chat_fields or settings.rows_field):
        found = dict.fromkeys(filter(_SETTINGS.fullmatch, names), "json") if len(names) > 1 else {}
    for folder in {match[1] for name in names if (match := _CONVERSATIONS.fullmatch(name))}:
        inside = [name.removeprefix(folder) for name in names if name.startswith(folder)]
        beside = list(filter(_BESIDE_CONVERSATIONS.fullmatch, inside))
        if len(beside) > 1:  # It is plainly an export, and those gain new files of JSON all the time.
            beside += [name for name in inside if name.endswith(".json") and "/" not in name]
        found |= {folder + name: "export_file" for name in beside if not _CONVERSATIONS.fullmatch(name)}
    pages = {match[1] for name in names if name not in found and (match := _PAGE.fullmatch(name))}
    if not pages or (settings.format == "text" and not settings.html):
        return found
    assets = set(filter(_ASSET.fullmatch, names))
    # A mirror of a site is mostly pages. In a repository, scripts and style sheets are what people wrote.
    is_site = settings.html or (len(pages) > len(assets) and not any(map(_CODE.fullmatch, names)))
    for name in names:
        is_saved = any(name[: folder.start()] in pages for folder in _PAGE_FOLDER.finditer(name))
        if is_saved or (is_site and name in assets):
            found[name] = "page_asset"
    return found


def may_be_stray(name: str, suffix: str, suffixes: Counter[str]) -> bool:
    """Tell whether a table with no text may be skipped, given the suffixes of all of its source's files.

    Where such files are the bulk of a source, they are meant, and the error that lists their fields helps.
    """
    if name.lower().endswith(".json"):
        return len(suffixes) > 1 or (suffixes.total() > 1 and bool(_ABOUT_DATA.fullmatch(name)))
    return 2 * suffixes[suffix] < suffixes.total()


def is_minified(sample: str, suffix: str) -> bool:
    """Tell from its start whether a file is a script or a style sheet that a program has packed."""
    is_asset = suffix in (".js", ".mjs", ".cjs", ".css")
    return is_asset and len(sample) > _MINIFIED_LINE * (sample.count("\n") + 1)


def end_of_base64(text: str, position: int) -> int:
    """Return where the run of base64 at this position ends. Outside one, return the position."""
    for start in (max(0, position - _LEAST_RUN), position):
        window = text[start : start + _LEAST_RUN]
        if _WRAPPED.fullmatch(window) and _is_base64(window) and window.count("\n") <= _LEAST_RUN // 60 + 1:
            return _WRAPPED.match(text, position).end()  # type: ignore[union-attr]  # It can match nothing.
    return position


def rows_found(table: pa.Table, find: Callable[[pa.Array], list[int]]) -> list[int]:
    """Return the rows in whose text, chat or turns `find` picks a text."""
    rows = [row for name in ("text", CHAT) if name in table.column_names for row in find(table[name])]
    if table["turns"].null_count < len(table):
        chats = table["turns"].combine_chunks()
        in_turns = find(chats.flatten().field("content"))
        rows += to_numpy(pc.list_parent_indices(chats))[np.array(in_turns, np.intp)].tolist()
    return rows


def without_base64(table: pa.Table) -> tuple[pa.Table, list[int]]:
    """Remove base64 from the documents' texts and chats. Also return the rows that had some."""
    names = [name for name in ("text", "turns", CHAT) if name in table.column_names]
    changed = {}
    for row in sorted(set(rows_found(table, _suspects))):
        before = {name: table[name][row].as_py() for name in names}
        if (after := _document_without_base64(before)) != before:
            changed[row] = after
    for name in names if changed else ():
        column, pieces, start = table[name], [], 0
        for row, document in changed.items():
            pieces += [*column[start:row].chunks, pa.array([document[name]], column.type)]
            start = row + 1
        whole = pa.concat_arrays([*pieces, *column[start:].chunks])
        table = table.set_column(table.column_names.index(name), name, whole)
    return table, list(changed)


def _document_without_base64(document: dict[str, Any]) -> dict[str, Any]:
    after: dict[str, Any] = document | {"text": _stripped(document["text"])}
    if turns := document["turns"]:
        after["turns"] = [turn | {"content": _stripped(turn["content"])} for turn in turns]
        if document["text"] == text_of_turns(turns):
            after["text"] = text_of_turns(after["turns"])
    if document.get(CHAT):
        after[CHAT] = map_chat_texts(document[CHAT], _stripped)
    return after


def _suspects(column: "pa.Array | pa.ChunkedArray") -> list[int]:
    """Return the rows that may hold base64, after a look at few of their bytes.

    A run must cover one of the windows that start at each stride, and prose leaves one at its first space.
    """
    texts = as_text_array(column)
    data, offsets = text_buffers(texts)
    starts = np.empty(0, np.intp)
    if len(data) >= _WINDOW:
        windows = np.lib.stride_tricks.sliding_window_view(data, _WINDOW)[::_STRIDE]
        starts = np.flatnonzero(_IN_RUN.take(windows[:, :8]).view(np.uint64)[:, 0] == _EIGHT_TIMES_TRUE)
        for width in (24, _WINDOW):
            starts = starts[_IN_RUN.take(windows[starts, :width]).all(axis=1)]
    rows = np.unique(np.searchsorted(offsets, starts * _STRIDE, "right") - 1).tolist()
    addressed = pc.match_substring_regex(texts.view(pa.large_binary()), ";base64,")
    return [*rows, *pc.indices_nonzero(addressed).to_pylist()]


def _stripped(text: str) -> str:
    def kept(found: re.Match[str]) -> str:
        return found[0] if found["run"] and not _is_base64(found["run"]) else found["caption"] or ""

    return _BASE64.sub(kept, text)


def _is_base64(run: str) -> bool:
    """Tell base64 from a gene, a protein, a long number, hexadecimal or a list of paths, by its mix."""
    if len(run) < _LEAST_RUN or not re.search("[g-z]", run) or not re.search("[0-9]", run):
        return False
    return 4 * len(run.encode().translate(None, _NOT_CAPITALS)) > len(run)
