"""Snapshot a file or a folder on this machine."""

import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa

from corpusmill.core.counts import Tally
from corpusmill.core.errors import CorpusmillError, printable, warn
from corpusmill.core.snapshots import within_budget
from corpusmill.sources.dataset_folders import canonical_split, card_files, notes_beside_rows, splits_of
from corpusmill.sources.folders import Folder, list_folder
from corpusmill.sources.formats import suffix_of
from corpusmill.sources.options import ReadOptions, SourceFile
from corpusmill.sources.reading import in_reading_order, snapshot_files, source_tables

_CLOCK_STEP = 3 * 10**9  # nanoseconds: more than any file system rounds its times by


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
    source, tally = _source(path, include, gitignore, in_dvc=Path(".dvc").is_dir()), Tally()
    consulted: list[str] = []
    started, names = time.time_ns(), _names(source, tally, consulted)
    before = _versions(source, names)

    def refuse_changes() -> None:
        """DVC hashes the files after the stage, and would file the old rows under the new files."""
        # Listing costs as much as reading small files, so it is repeated only if a folder is recent.
        is_settled = all(
            len(version) > 1 and max(version[-2:]) < started - _CLOCK_STEP
            for version in _versions(source, consulted).values()
        )
        after = _versions(source, names if is_settled else _names(source, Tally(), []))
        if changed := before.items() ^ after.items():
            raise CorpusmillError(
                f"{_name(source, min(name for name, _ in changed))} changed while it was being read. "
                "Let whatever writes it finish, and run again."
            )

    files, options = _files(source, before, options, tally)
    about = {"dataset": source.label, "files": len(files)}
    return snapshot_files(files, folder, options, about, tally, check=refuse_changes)


def read_path(
    path: Path, options: ReadOptions, *, include: Sequence[str] | None = None, gitignore: bool = True
) -> Iterator[pa.Table]:
    """The documents that `ingest` would write, as tables, with nothing written."""
    source, tally = _source(path, include, gitignore, in_dvc=False), Tally()
    files, options = _files(source, _versions(source, _names(source, tally, [])), options, tally)
    # A worker process would import the caller's script again.
    with source_tables(files, options, tally, processes=False) as tables:
        yield from within_budget(tables, options.max_documents, tally)


def _source(path: Path, include: Sequence[str] | None, gitignore: bool, *, in_dvc: bool) -> Folder:
    # Not resolved: a link into DVC's cache has a hash for a name.
    root, top = Path.cwd(), Path(os.path.abspath(path))  # noqa: PTH100
    return Folder(top, _label(path, top, root), root, include, gitignore, in_dvc)


def _names(source: Folder, tally: Tally, consulted: list[str]) -> list[str]:
    """A source that is one file lists it as the empty path."""
    return list_folder(source, tally, consulted) if source.top.is_dir() else [""] * source.top.is_file()


def _versions(source: Folder, names: list[str]) -> dict[str, tuple[int, ...]]:
    """What any write to each file changes. Its size comes first."""
    versions: dict[str, tuple[int, ...]] = {}
    for name in names:
        try:
            status = os.stat(_path(source, name))  # noqa: PTH116
            versions[name] = status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
        except OSError:  # reading it gives the message
            versions[name] = (0,)
    return versions


def _files(
    source: Folder, versions: dict[str, tuple[int, ...]], options: ReadOptions, tally: Tally
) -> tuple[list[SourceFile], ReadOptions]:
    """The files to read, in reading order, and how to read them."""
    names = list(versions)
    if not source.top.is_dir() and not names:
        raise CorpusmillError(
            f"params.yaml: {options.setting}.path is {source.label}, but there is no such file or folder. "
            "Check the path, or get it with `dvc pull`."
        )
    skipped = dict.fromkeys(
        [] if source.include else card_files(source.top, names), "skipped_dataset_metadata"
    )
    data = [name for name in names if name not in skipped]
    for name in notes_beside_rows(data):
        warn(f'{source.label}/{name} is read as a document. `include: ["!{name}"]` leaves it out.')
    splits = splits_of(source.top, [name or source.top.name for name in data], options.split)
    found = ", ".join(sorted(set(splits.values())))
    if options.split is None:
        if len(set(splits.values())) > 1:
            warn(f"{source.label}: the splits {found} are read as one. Choose one with `split`.")
    elif (split := canonical_split(options.split)) in splits.values():
        skipped |= {name: "skipped_other_split" for name in data if name and splits.get(name) != split}
    elif not options.rows_field and all(suffix_of(name or source.label) == ".json" for name in data):
        options = replace(options, rows_field=options.split)
    else:
        raise CorpusmillError(
            f"params.yaml: {options.setting}.split is {options.split}, but no file's name or folder says so "
            f"(splits found: {found or 'none'}). If a column holds the split, use `where`."
        )
    for name, reason in sorted(skipped.items()):
        tally.note(reason)
        tally.name(reason, _name(source, name))
    files = [
        SourceFile(_name(source, name), partial(_open, source, name), versions[name][0], _path(source, name))
        for name in names
        if name not in skipped
    ]
    if not files:
        counts = ", ".join(f"{count} {kind.replace('_', ' ')}" for kind, count in sorted(tally.noted.items()))
        raise CorpusmillError(
            f"params.yaml: {options.setting} has no files to read in {source.label} "
            f"({counts or 'none found'}). Check its `path`, `include` and `gitignore`."
        )
    return in_reading_order(files, options), options


def _path(source: Folder, name: str) -> str:
    return f"{source.top}/{name}" if name else str(source.top)


def _open(source: Folder, name: str) -> BinaryIO:
    return open(_path(source, name), "rb")  # noqa: PTH123


def _name(source: Folder, name: str) -> str:
    return printable(f"{source.label}/{name}") if name else source.label


def _label(path: Path, top: Path, root: Path) -> str:
    """What outputs call the source. It says nothing of where the project is."""
    for inside in (top, top.parent.resolve() / top.name):
        if inside.is_relative_to(root):
            return printable(inside.relative_to(root).as_posix())
    return printable(top.name if path.is_absolute() else Path(os.path.normpath(path)).as_posix())
