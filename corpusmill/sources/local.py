"""Snapshot a file or a folder on this machine."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from corpusmill.core.counts import Tally
from corpusmill.core.errors import CorpusmillError, printable
from corpusmill.core.snapshots import within_budget
from corpusmill.sources.folders import list_folder
from corpusmill.sources.options import ReadOptions
from corpusmill.sources.reading import SourceFile, in_reading_order, snapshot_files, source_tables


def ingest(
    path: Path,
    folder: Path,
    options: ReadOptions,
    *,
    include: Sequence[str] | None = None,
    gitignore: bool = True,
) -> dict[str, Any]:
    """Write the snapshot of `path` to `folder`, and return its manifest. The current folder is the root."""
    if path.is_dir() and folder.resolve().is_relative_to(path.resolve()):
        raise CorpusmillError(
            f"params.yaml: {options.setting}.path is {path.as_posix()}, which holds this source's own "
            "snapshot. Name a folder with only your data in it."
        )
    tally = Tally()
    label, files = _files(path, options, include, gitignore, tally)
    return snapshot_files(files, folder, options, {"dataset": label, "files": len(files)}, tally)


def read_path(
    path: Path, options: ReadOptions, *, include: Sequence[str] | None = None, gitignore: bool = True
) -> Iterator[pa.Table]:
    """The documents that `ingest` would write, as tables, with nothing written."""
    tally = Tally()
    _, files = _files(path, options, include, gitignore, tally)
    with source_tables(files, options, tally) as tables:
        yield from within_budget(tables, options.max_documents, tally)


def _files(
    path: Path, options: ReadOptions, include: Sequence[str] | None, gitignore: bool, tally: Tally
) -> tuple[str, list[SourceFile]]:
    """What outputs call the source, and its files in reading order."""
    # Not resolved: a link into DVC's cache has a hash for a name.
    root, top = Path.cwd(), Path(os.path.abspath(path))  # noqa: PTH100
    label = _label(path, top, root)
    if top.is_file():
        files = [SourceFile(label, partial(_open, top))]
    elif top.is_dir():
        names = list_folder(top, label, root=root, include=include, gitignore=gitignore, tally=tally)
        files = [SourceFile(printable(f"{label}/{name}"), partial(_open, top / name)) for name in names]
    else:
        raise CorpusmillError(
            f"params.yaml: {options.setting}.path is {path.as_posix()}, but there is no such file or folder. "
            "Check the path, or get it with `dvc pull`."
        )
    if not files:
        skipped = ", ".join(
            f"{count} {kind.replace('_', ' ')}" for kind, count in sorted(tally.noted.items())
        )
        raise CorpusmillError(
            f"params.yaml: {options.setting} has no files to read in {label} ({skipped or 'none found'}). "
            "Check its `path`, `include` and `gitignore`."
        )
    return label, in_reading_order(files, options)


def _label(path: Path, top: Path, root: Path) -> str:
    """What outputs call the source. It says nothing of where the project is."""
    for inside in (top, top.parent.resolve() / top.name):
        if inside.is_relative_to(root):
            return printable(inside.relative_to(root).as_posix())
    return printable(top.name if path.is_absolute() else Path(os.path.normpath(path)).as_posix())


def _open(path: Path) -> BinaryIO:
    return path.open("rb")
