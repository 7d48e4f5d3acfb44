"""Write files atomically, so that a reader sees the old output or the whole new one, and read them back."""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from corpusmill.core.errors import CorpusmillError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LEAST_ROOM = 1 << 16  # with fewer bytes free, a failed write is put down to a full disk

_unfinished_paths: set[Path] = set()

# Each is called with a finished file or folder, and the path that it is about to take.
before_publishing: list[Callable[[Path, Path], None]] = []
# Each is called when a signal ends the process, before what is unfinished is removed.
before_stopping: list[Callable[[], None]] = []


@contextmanager
def unfinished(path: Path) -> Iterator[Path]:
    """Yield a free name beside `path`, and remove its file or folder when the block ends.

    The name is fixed, so that the next run clears what a killed one left. Git and DVC ignore it.
    """
    temporary = path.with_name(f".{path.name}.unfinished")
    _remove(temporary)
    _unfinished_paths.add(temporary)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
    except Exception as error:
        if _is_out_of_room(error, path):
            # Such as a download cache on another disk.
            other = getattr(error, "filename", None)
            full = other if other and not Path(other).is_relative_to(temporary) else path.as_posix()
            raise CorpusmillError(
                f"{full} can't be written: no space left on its disk. Free some, and run this again."
            ) from None
        raise
    finally:
        _remove(temporary)
        _unfinished_paths.discard(temporary)


def remove_unfinished() -> None:
    """Remove what this process is still writing, for a signal handler that is about to exit."""
    for undo in before_stopping:
        undo()
    for path in list(_unfinished_paths):
        with suppress(OSError):  # a worker may still be adding files, and the next run clears those
            _remove(path)


def _is_out_of_room(error: BaseException, path: Path) -> bool:
    """Tell whether the disk is full. Each library reports that its own way, so look at the disk too."""
    if isinstance(error, CorpusmillError):
        return False
    if any(os.strerror(code) in f"{error} {error.__context__}" for code in _NO_ROOM):
        return True
    return path.parent.is_dir() and shutil.disk_usage(path.parent).free < _LEAST_ROOM


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def _publish(finished: Path, path: Path) -> None:
    for observe in before_publishing:
        observe(finished, path)
    if finished.is_dir():
        _remove(path)
    os.replace(finished, path)


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """Yield an open file that replaces `path` when the block ends without an error."""
    with unfinished(path) as temporary:
        with temporary.open("wb") as file:
            yield file
        _publish(temporary, path)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder that replaces `path` when the block ends without an error."""
    with unfinished(path) as temporary:
        temporary.mkdir()
        yield temporary
        _publish(temporary, path)


def write_bytes(path: Path, content: bytes) -> None:
    """Write a file atomically."""
    with atomic_file(path) as file:
        file.write(content)


def write_json(path: Path, value: Any) -> None:
    """Write indented JSON atomically. NaN is refused, since other readers would fail on it."""
    write_bytes(path, (json.dumps(value, indent=2, allow_nan=False) + "\n").encode())


def require(path: Path) -> Path:
    """Return the path if it exists, or else tell the user how to get it."""
    if not path.exists():
        raise CorpusmillError(
            f"{path.as_posix()} does not exist. Check the path, or run `corpusmill build` or `dvc pull`."
        )
    return path


def read_json(path: Path) -> Any:
    """Read a JSON file, or tell the user how to mend it."""
    try:
        return json.loads(require(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise CorpusmillError(
            f"{path.as_posix()}: not valid JSON ({error}). Fix the file, or restore it with `dvc checkout`."
        ) from None


def file_hash(path: Path, algorithm: str = "sha256") -> str:
    """Hash a file's bytes, and return the digest in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.new(algorithm, usedforsecurity=False)).hexdigest()


def check_version(path: Path, found: object, supported: int) -> None:
    """Refuse one of our own formats from a later release, which this code might misread."""
    if not isinstance(found, int) or found > supported:
        raise CorpusmillError(
            f"{path.as_posix()} has format version {found}, and this corpusmill reads up to {supported}. "
            "Upgrade corpusmill, or rebuild it with `corpusmill build`."
        )
