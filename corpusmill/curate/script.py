"""Run a user's script, whose `process(document, **options)` keeps, changes or drops each document.

The script travels as text, so a cluster's workers need no copy. It is run anew for each piece: a global that
lasted longer would make the result depend on which worker took which piece.
"""

import inspect
import json
import linecache
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow as pa

from corpusmill.chat.chat import Chat
from corpusmill.chat.documents import each_document
from corpusmill.core.arrays import as_text_array
from corpusmill.core.documents import (
    COLUMN_PREFIX,
    TURNS,
    Document,
    Drop,
    chat_values,
    column_names,
    with_chat,
    with_column,
)
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.snapshots import Snapshot
from corpusmill.curate.script_edits import Edited, Unfollowable, edited
from corpusmill.curate.script_files import SCRIPT_MODULE, WatchedFiles
from corpusmill.curate.step import (
    Batch,
    Failure,
    Findings,
    Note,
    Rewrite,
    require_few_reasons,
    run_step,
    with_field,
)
from corpusmill.settings.sources import CustomSource

_DROPPED = Drop("script")  # what None stands for


@dataclass(frozen=True)
class _Script:
    """All that a worker needs to run the script."""

    name: str  # its path
    code: str
    options: Mapping[str, Any]
    deps: Sequence[str]
    files: WatchedFiles
    setting: str

    def as_key(self) -> object:
        """Return what a result depends on beside the watched files' content. The rest serves for errors."""
        return self.name, self.code, self.options, self.deps


def run_script(folder: Path, source: Snapshot, settings: CustomSource) -> dict[str, Any]:
    """Write the snapshot that the user's script makes of `source`, and return its manifest."""
    path, files = Path(settings.script), WatchedFiles.of(settings)
    try:
        code = decode_source(path.read_bytes())
    except (SyntaxError, UnicodeError) as error:
        raise CorpusmillError(f"{path.as_posix()} can't be read ({error}). Save it as UTF-8.") from None
    script = _Script(path.as_posix(), code, settings.options, settings.deps, files, settings.key)
    return run_step(
        folder,
        source,
        [partial(_process_all, script)],
        setting=settings.key,
        about={"script": path.name},
        holds_gil=True,
        remember=True,
        reads=files.watched,
    )


def _process_all(script: _Script, batch: Batch) -> Findings:
    """Apply the script as a rule."""
    script = replace(script, options=deepcopy(dict(sorted(script.options.items()))))
    table, results = batch.table, list[Edited | Drop]()
    olds = list(each_document(table))
    chats: list[Chat | None] = [
        turns and json.loads(cell or "{}") | {"turns": turns}
        for turns, cell in zip(table["turns"].to_pylist(), chat_values(table), strict=True)
    ]
    with script.files.checking(), _fresh_module(script) as module:
        process = partial(_process, script, _load(script, module))
        for given, old, chat in zip(each_document(table), olds, chats, strict=True):
            try:
                results.append(edited(process, given, old, chat))
            except Unfollowable as error:
                raise CorpusmillError(f"{_place(old)}: {script.name} {error}") from None
    reasons = [result.reason if isinstance(result, Drop) else "" for result in results]
    require_few_reasons(distinct := set(reasons) - {""}, script.setting)
    for reason in sorted(distinct):
        yield Failure(reason, np.array([each == reason for each in reasons]))
    before = [Edited(old.text, chat, old.columns) for old, chat in zip(olds, chats, strict=True)]
    after = [old if isinstance(new, Drop) else new for old, new in zip(before, results, strict=True)]
    changed = np.array([old != new for old, new in zip(before, after, strict=True)])
    if not changed.any():
        return
    # A script that only filters may drop a rejected answer. One that edits would leave it unedited.
    for old, new in zip(olds, after, strict=True):
        if new.has_unseen_part:
            raise CorpusmillError(
                f"{_place(old)}: {script.name} returned this chat's text, but dropped another part of it, "
                "such as its rejected answer, which would then lack the script's changes. Make them with "
                "`document.map_texts(change)`, and return the document."
            )
    yield from (Rewrite(_rewritten(table, before, after)), Note("changed", changed))


def _rewritten(table: pa.Table, before: list[Edited], after: list[Edited]) -> pa.Table:
    table = with_field(table, "text", as_text_array([new.text for new in after]))
    if any(old.chat is not new.chat for old, new in zip(before, after, strict=True)):
        table = with_field(table, "turns", pa.array([new.chat and new.chat["turns"] for new in after], TURNS))
        cells = zip(chat_values(table), before, after, strict=True)
        table = with_chat(
            table, [cell if old.chat is new.chat else _cell(new.chat) for cell, old, new in cells]
        )
    if any(old.columns != new.columns for old, new in zip(before, after, strict=True)):
        table = table.drop_columns([COLUMN_PREFIX + name for name in column_names(table)])
        for name in {name for new in after for name in new.columns}:
            table = with_column(table, name, [new.columns.get(name) for new in after])
    return table


def _cell(chat: Chat | None) -> str | None:
    extra = {key: value for key, value in (chat or {}).items() if key != "turns"}
    return json.dumps(extra, ensure_ascii=False, separators=(",", ":")) if extra else None


@contextmanager
def _fresh_module(script: _Script) -> Iterator[ModuleType]:
    """Give the script a module, and empty it afterwards, which closes the files left open in it."""
    module = sys.modules[SCRIPT_MODULE] = ModuleType(SCRIPT_MODULE)
    module.__file__ = script.name
    try:
        yield module
    finally:
        vars(module).clear()


def _load(script: _Script, module: ModuleType) -> Callable[..., Any]:
    """Run the script in a module, and return its function `process`."""
    name = script.name
    linecache.cache[name] = (len(script.code), None, script.code.splitlines(keepends=True), name)
    if (beside := str(script.files.watched[0].parent)) not in sys.path:
        sys.path.append(beside)
    try:
        exec(compile(script.code, name, "exec"), vars(module))
    except (Exception, SystemExit) as error:
        raise _failure(f"{name} could not be loaded.", error) from None
    process: Callable[..., Any] | None = getattr(module, "process", None)
    if not callable(process):
        raise CorpusmillError(
            f"{name} defines no function `process`. Add `def process(document, **options)`."
        )
    try:
        inspect.signature(process).bind(None, **script.options)
    except TypeError as error:
        raise CorpusmillError(
            f"{name}: process{inspect.signature(process)} does not fit {script.setting}.options ({error}). "
            "Change one of them."
        ) from None
    return process


def _process(script: _Script, process: Callable[..., Any], document: Document) -> Document | Drop | str:
    """Call the script on one document, and check what it returns."""
    place, given = _place(document), document.text
    try:
        result = process(document, **script.options)
    except (Exception, SystemExit) as error:
        raise _failure(f"{place}: {script.name} failed on this document.", error) from None
    if result is None or isinstance(result, Drop):
        return result or _DROPPED
    text = result.text if isinstance(result, Document) else result
    try:
        if text is not given:
            str.encode(text)
    except (TypeError, UnicodeError):
        found = "text with a lone surrogate" if isinstance(text, str) else type(text).__name__
        raise CorpusmillError(
            f"{place}: {script.name} returned {found}{'' if text is result else ' as `document.text`'}. "
            "Return the document or its text to keep it, and `corpusmill.Drop(reason)` or None to drop it."
        ) from None
    return result if isinstance(result, Document) else str(text)


def _place(document: Document) -> str:
    return f"{document.file}, line {document.line}" if document.line else document.file


def _failure(heading: str, error: BaseException) -> CorpusmillError:
    """Return an error with the traceback of the user's code, without our own frame."""
    assert error.__traceback__
    lines = traceback.format_exception(type(error), error, error.__traceback__.tb_next)
    return CorpusmillError(f"{heading}\n{''.join(lines).rstrip()}")
