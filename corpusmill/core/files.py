"""Atomic writers: a reader sees the old output or the whole new one, never a part."""

import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from corpusmill.core.errors import CorpusmillError


def _unfinished(path: Path) -> Path:
    """A fixed name, so that the next run clears what a killed one left. Git and DVC ignore it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.unfinished")


@contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    temporary = _unfinished(path)
    try:
        with temporary.open("wb") as file:
            yield file
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder that replaces `path` when the block ends without an error."""
    temporary = _unfinished(path)
    shutil.rmtree(temporary, ignore_errors=True)
    temporary.mkdir()
    try:
        yield temporary
        if path.exists():
            shutil.rmtree(path)
        os.replace(temporary, path)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def write_bytes(path: Path, content: bytes) -> None:
    with atomic_file(path) as file:
        file.write(content)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, (json.dumps(value, indent=2, allow_nan=False) + "\n").encode())


def require(path: Path) -> Path:
    if not path.exists():
        raise CorpusmillError(
            f"{path.as_posix()} does not exist. Check the path, or get it with `dvc repro` or `dvc pull`."
        )
    return path


def read_json(path: Path) -> Any:
    try:
        return json.loads(require(path).read_bytes())
    except (ValueError, RecursionError) as error:
        raise CorpusmillError(
            f"{path.as_posix()}: not valid JSON ({error}). Fix the file, or restore it with `dvc checkout`."
        ) from None


def check_version(path: Path, found: object, supported: int) -> None:
    """Refuse one of our own formats from a later release, which this code might misread."""
    if not isinstance(found, int) or found > supported:
        raise CorpusmillError(
            f"{path.as_posix()} has format version {found}, and this corpusmill reads up to {supported}. "
            "Upgrade corpusmill, or rebuild it with `dvc repro`."
        )
