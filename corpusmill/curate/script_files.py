"""Refuse a user's script that imports or reads a file which DVC does not watch, as it could go stale."""

import os
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from importlib.util import cache_from_source
from pathlib import Path
from types import ModuleType
from typing import Any

from corpusmill.core.errors import CorpusmillError
from corpusmill.settings.sources import CustomSource

SCRIPT_MODULE = "corpusmill_user_script"

_OURS = ("corpusmill", "__main__", "__mp_main__", SCRIPT_MODULE)
_SYSTEM_FOLDERS = ("/etc", "/opt/homebrew", "/proc", "/sys", "/usr", "/System", "/private/etc")
_CACHE_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME", "XDG_CACHE_HOME", "NLTK_DATA", "SSL_CERT_FILE")

# The files that this thread's script has opened, and whether it has written each.
_opened: ContextVar[dict[Path, bool] | None] = ContextVar("opened", default=None)


@dataclass(frozen=True)
class WatchedFiles:
    """What a script may import and read."""

    settings: CustomSource
    watched: list[Path]  # the script, and then its deps
    imported: frozenset[str]  # before the script ran
    root: Path
    started: float

    @classmethod
    def of(cls, settings: CustomSource) -> "WatchedFiles":
        watched = [Path(each).resolve() for each in (settings.script, *settings.deps)]
        # Python misses an edit that keeps a module's size and second, and would run the old bytecode.
        for file in (file for top in watched for file in (top, *top.rglob("*.py"))):
            with suppress(OSError):
                Path(cache_from_source(str(file))).unlink()
        return cls(settings, watched, frozenset(sys.modules), Path.cwd().resolve(), time.time())

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Check what Python imports and opens meanwhile. What compiled code opens goes unseen."""
        _listen()
        token = _opened.set(opened := dict[Path, bool]())
        try:
            yield
        finally:
            _opened.reset(token)
        for name, module in list(sys.modules.items()):
            origin = vars(module).get("__file__") if isinstance(module, ModuleType) else None
            is_new = name not in self.imported and name.partition(".")[0] not in _OURS
            if origin and is_new and self._is_unwatched(path := Path(origin).resolve()):
                raise self._refusal("imports", path)
        for file, is_written in opened.items():
            # A watched folder counts with its links to files, but not with its links to folders.
            path = file.parent.resolve() / file.name
            if not is_written and self._is_unwatched(path) and self._is_users_data(path):
                raise self._refusal("reads", path)

    def _is_unwatched(self, path: Path) -> bool:
        own = (
            *self.watched,
            Path(sysconfig.get_path("stdlib")).resolve(),
            Path(__file__).resolve().parents[1],
        )
        if not {"site-packages", "dist-packages", "__pycache__"}.isdisjoint(path.parts) or not path.is_file():
            return False
        return not any(place.is_relative_to(top) for place in (path, path.resolve()) for top in own)

    def _is_users_data(self, path: Path) -> bool:
        """Tell it from temporary files, from what this run has made, and from a library's or the system's."""
        caches = filter(None, map(os.environ.get, _CACHE_VARIABLES))
        others = [
            Path(each).resolve() for each in (tempfile.gettempdir(), sys.prefix, *caches, *_SYSTEM_FOLDERS)
        ]
        if any(path.is_relative_to(top) and not self.root.is_relative_to(top) for top in others):
            return False
        # Outside the project, libraries keep their settings and models under such names.
        names = (
            ()
            if path.is_relative_to(self.root)
            else path.relative_to(os.path.commonpath([path, self.root])).parts
        )
        is_cached = any(
            name.startswith(".") or "cache" in name.lower() or name == "nltk_data" for name in names
        )
        return not is_cached and path.stat().st_mtime < self.started

    def _refusal(self, verb: str, path: Path) -> CorpusmillError:
        shown = path.relative_to(self.root) if path.is_relative_to(self.root) else path
        return CorpusmillError(
            f"{self.settings.script} {verb} {shown.as_posix()}, which DVC does not watch, so an edit to "
            f"it would leave the result stale. List it, or its folder, in {self.settings.key}.deps, and "
            "run `corpusmill build`."
        )


@cache
def _listen() -> None:
    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and (opened := _opened.get()) is not None and not isinstance(arguments[0], int):
            file, is_written = Path(os.fsdecode(arguments[0])).absolute(), bool(arguments[2] & os.O_CREAT)
            opened[file] = opened.get(file) or is_written

    sys.addaudithook(note)
