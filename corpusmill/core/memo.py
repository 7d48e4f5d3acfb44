"""Remember the results of work under a hash of all that they depend on.

No list of dependencies is kept by hand. A key covers the function with all of its pickled state, the piece,
this package's files, Python and every installed library. What can't be hashed is not remembered.
"""

import hashlib
import os
import pickle
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any, TypeVar

from corpusmill.core.files import file_hash
from corpusmill.core.memo_store import Store, open_store

Piece = TypeVar("Piece")
Result = TypeVar("Result")

_PACKAGE = Path(__file__).parent.parent
_UNHASHABLE = (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError, OSError)

_store: Store | None = None


@contextmanager
def remembering(stage: str) -> Iterator[None]:
    """Let a stage's work use the project's store. Outside this block nothing is remembered."""
    with using(store := open_store()):
        yield
        if store:
            store.finish(stage)


@contextmanager
def using(store: Store | None) -> Iterator[None]:
    """Give this store to each `Memo` that is made in the block."""
    global _store
    before, _store = _store, store
    try:
        yield
    finally:
        _store = before


def active_store() -> Store | None:
    return _store


class Memo:
    """The results of one piece of code. `Memo()` remembers nothing.

    `work` is the function with whatever else decides its results, and `files` are the files and folders that
    it reads. An object with a method `as_key` counts as what that returns.
    """

    def __init__(self, *work: object, files: Sequence[Path] = ()) -> None:
        self._store: Store | None = None
        self._files = files
        if _store and work:
            with suppress(*_UNHASHABLE):
                self._versions = _versions(files)
                contents = [(name, file_hash(path)) for (name, path, *_) in self._versions]
                self._key = _digest((_environment(), work, contents))
                self._store = _store

    def entry(self, piece: object) -> "Entry":
        """Return the place of one piece's result."""
        if self._store:
            with suppress(*_UNHASHABLE):
                return Entry(self._store, _digest((self._key, piece)), self._is_current)
        return Entry()

    def apply(self, function: Callable[[Piece], Result], piece: Piece) -> Result:
        """Return the piece's remembered result, or else compute and remember it."""
        entry = self.entry(piece)
        result: Result | None = entry.load()
        return entry.save(function(piece)) if result is None else result

    def _is_current(self) -> bool:
        """Tell whether the files are still those that were hashed, and so those that the work has read."""
        with suppress(OSError):
            return _versions(self._files) == self._versions
        return False


@dataclass(frozen=True)
class Entry:
    """The place of one result. `Entry()` holds none and keeps none."""

    store: Store | None = None
    key: str = ""
    is_current: Callable[[], bool] = bool

    def load(self) -> Any:
        """Return the result, or None if it is not remembered."""
        return self.store.load(self.key) if self.store else None

    def save(self, result: Result) -> Result:
        """Remember the result if there is room, and return it."""
        if self.store and result is not None and self.is_current():
            self.store.save(self.key, result)
        return result


NO_MEMO = Memo()


class _Hasher(pickle.Pickler):
    """A pickler whose output depends on values alone, and not on which objects are shared."""

    def persistent_id(self, value: Any) -> Any:
        """Return what stands for a value that pickles in more than one way, and else None."""
        if isinstance(value, type | FunctionType):
            if not _is_versioned(value.__module__):
                raise TypeError(f"the key would not cover the code of {value}")
        elif isinstance(value, set | frozenset):
            return "set", sorted(map(_digest, value))
        elif hasattr(type(value), "as_key"):
            return type(value), value.as_key()
        return None


def _digest(value: object) -> str:
    digest = hashlib.sha256()
    hasher = _Hasher(SimpleNamespace(write=digest.update), pickle.HIGHEST_PROTOCOL)
    hasher.fast = True
    hasher.dump(value)
    return digest.hexdigest()


@cache
def _is_versioned(module: str) -> bool:
    """Tell whether `_environment` covers a module. It covers no file of the project."""
    top = module.partition(".")[0]
    if top == __name__.partition(".")[0] or top in sys.stdlib_module_names:
        return True
    file = Path(getattr(sys.modules.get(top), "__file__", None) or "")
    return not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


@cache
def _environment() -> str:
    """Hash this package's files, the Python that runs them, and the checksums of the installed libraries."""
    ours = [(name, file_hash(path)) for name, path, *_ in _versions([_PACKAGE])]
    libraries = [
        (each.name, (each / "RECORD").is_file() and file_hash(each / "RECORD"))
        for folder in sys.path
        for each in sorted(Path(folder).glob("*.*-info"))
    ]
    return _digest((ours, sys.version, sys.platform, platform.machine(), libraries))


def _versions(paths: Sequence[Path]) -> list[tuple[str, Path, int, int, int, int]]:
    """List the files at and under these paths: a name within them, the path, and what a write changes."""
    versions = []
    for number, top in enumerate(paths):
        for path in sorted(_files_in(top)) if top.is_dir() else [top]:
            status, name = path.stat(), f"{number}/{path.relative_to(top).as_posix()}"
            versions.append(
                (name, path, status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
            )
    return versions


def _files_in(top: Path) -> Iterator[Path]:
    for folder, _, names in os.walk(top):
        if Path(folder).name != "__pycache__":
            yield from (Path(folder, name) for name in names)
