"""List the files of a local source that count as data, and snapshot them.

Only .gitignore files decide what is ignored. Git itself is never asked, so neither the user's global
configuration nor the presence of a repository changes a corpus. In a DVC project, nothing is read that DVC
does not watch, since an edit to it would leave a stale snapshot.
"""

import json
import os
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import permutations
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from corpusmill.core.documents import Tally
from corpusmill.core.errors import CorpusmillError, printable
from corpusmill.readers.archives import members_of_other_splits
from corpusmill.readers.files import SourceFile, Unreadable
from corpusmill.readers.formats import is_archive, unread_advice
from corpusmill.readers.shuffle import in_reading_order
from corpusmill.readers.source import Chosen, SnapshotWriter, snapshot_files, tables_of
from corpusmill.readers.splits import CLUTTER, agreed, include_filter, left_out
from corpusmill.settings.inputs import LocalSource, pattern_advice

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_CLOCK_STEP = 3 * 10**9  # No file system rounds its times by more nanoseconds than this.

# Each ignore file's rules, outermost first, with the folder that they are relative to.
_Ignores = tuple[tuple[str, "GitIgnoreSpec"], ...]


def ingest(
    settings: LocalSource,
    folder: Path,
    *,
    keep_rejected: bool = False,
    write: SnapshotWriter = snapshot_files,
) -> dict[str, Any]:
    """Write the snapshot of a source to `folder`, and return its manifest."""
    for path, _ in settings.each_path():
        if path.is_dir() and folder.resolve().is_relative_to(path.resolve()):
            raise CorpusmillError(
                f"params.yaml: {settings.key}.path is {path.as_posix()}, which holds this source's own "
                "snapshot. Name a folder with only your data in it."
            )
    return write(_chosen(settings, in_dvc=Path(".dvc").is_dir()), folder, keep_rejected)


def read_path(settings: LocalSource) -> Generator[pa.Table, None, None]:
    """Yield the documents that `ingest` would write, as tables, and write nothing."""
    yield from tables_of(_chosen(settings, in_dvc=False))


def _chosen(settings: LocalSource, *, in_dvc: bool) -> Chosen:
    listings, files, tally, hows = _listings(settings, in_dvc), list[SourceFile](), Tally(), []
    for listing in listings:
        own, how = _choose_files(listing)
        files += own
        tally.add(listing.tally)
        hows.append(how)
    if len(listings) > 1:  # Or a shuffle would mix the paths only as far as its buffer reaches.
        by_name = {file.name: file for file in files}
        files = [by_name[name] for name in in_reading_order(list(by_name), settings)]

    def check() -> None:
        for listing in listings:
            listing.refuse_changes()

    about = {"dataset": " + ".join(listing.label for listing in listings), "files": len(files)}
    return Chosen(files, agreed(hows), tally, about, check)


def _listings(settings: LocalSource, in_dvc: bool) -> list["_Listing"]:
    """List each of a source's paths, under labels that tell their files apart."""
    listings = [_Listing(alone, in_dvc=in_dvc) for _, alone in settings.each_path()]
    for inner, outer in permutations(listings, 2):
        if inner.top.resolve().is_relative_to(outer.top.resolve()):
            raise CorpusmillError(
                f"params.yaml: {settings.key}.path has {inner.settings.path} and {outer.settings.path}, so "
                "the first would be read twice. Remove it."
            )
    if len({listing.label.partition("/")[0] for listing in listings}) < len(listings):
        shared = os.path.commonpath([listing.top for listing in listings])
        for listing in (each for each in listings if not each.top.is_relative_to(Path.cwd())):
            listing.label = printable(listing.top.relative_to(shared).as_posix())
    return listings


def file_names(settings: LocalSource) -> list[str]:
    """Return the names of the files that `include` and the ignore files leave to a source."""
    listing = _Listing(settings, in_dvc=Path(".dvc").is_dir())
    return [listing.name(path) for path in listing.versions]


def files_of_other_splits(settings: LocalSource) -> list[str]:
    """Return the names of the test and validation files that a source leaves out unless it has a `split`."""
    names: list[str] = []
    for _, alone in settings.each_path():
        listing = _Listing(alone, in_dvc=Path(".dvc").is_dir())
        unsplit = alone.model_copy(update={"split": None})
        skipped, _ = left_out(list(listing.versions), listing.card, unsplit)
        names += sorted(listing.name(path) for path, reason in skipped.items() if reason == "other_split")
        for file in map(listing.file, listing.versions):
            with suppress(OSError, Unreadable):  # Reading it will report the fault.
                names += members_of_other_splits(file, unsplit) if is_archive(file.name) else []
    return names


def refuse_unread_file(path: Path) -> None:
    """Refuse a kind of file that no reader opens, before a project is made for it."""
    if not path.is_file():
        return
    with suppress(OSError, Unreadable), path.open("rb") as file:  # Reading it will report any other fault.
        if advice := unread_advice(file, path.name):
            raise CorpusmillError(f"{printable(path.name)} is in a format that is not read ({advice}).")


class _Listing:
    """The files under a source's path, as they are now, with a tally of those that are skipped.

    Paths are strings from the source's top, since `Path` would cost more than reading a small file. A source
    that is one file lists it as the empty path.
    """

    def __init__(self, settings: LocalSource, *, in_dvc: bool) -> None:
        self.settings, self.tally = settings, Tally()
        [(path, _)] = settings.each_path()
        # The path is not resolved, since a link into DVC's cache has a hash for a name.
        self.top = Path(os.path.abspath(path))  # noqa: PTH100
        self.label = _label(path, self.top)
        self._in_dvc, self._started = in_dvc, time.time_ns()
        self._is_included = include_filter(settings.include)
        self._consulted: list[str] = []  # The folders and ignore files on which the list depends.
        self.versions = self._versions(self._list())

    def name(self, path: str) -> str:
        """Return what messages and origins call a file."""
        return printable(f"{self.label}/{path}") if path else self.label

    def absolute(self, path: str) -> str:
        """Return where a file is on disk."""
        return f"{self.top}/{path}" if path else str(self.top)

    def file(self, path: str) -> SourceFile:
        """Return a listed file as the readers take it."""
        absolute = self.absolute(path)
        opened: Any = partial(open, absolute, "rb")
        return SourceFile(self.name(path), opened, self.versions[path][0], absolute, path)

    def card(self, path: str) -> bytes:
        """Return the content of a dataset's card, or nothing if there is none."""
        return (self.top / path).read_bytes() if (self.top / path).is_file() else b""

    def skip(self, path: str, reason: str) -> None:
        """Count and list a file or a folder that is not read."""
        # A __pycache__ that comes and goes must not change the counts of a source of *.py files.
        if self.settings.include and (self.top / path).is_dir():
            inside = (Path(root, name) for root, _, names in os.walk(self.top / path) for name in names)
            if not any(self._is_included(file.relative_to(self.top).as_posix()) for file in inside):
                return
        self.tally.note(f"skipped_{reason}")
        self.tally.name(f"skipped_{reason}", self.name(path))

    def refuse_changes(self) -> None:
        """Refuse files that changed since the listing. DVC would file the old rows under their new hashes."""
        # Listing costs as much as reading small files, so it is repeated only if a folder is recent.
        is_settled = all(
            len(version) > 1 and max(version[-2:]) < self._started - _CLOCK_STEP
            for version in self._versions(self._consulted).values()
        )
        if is_settled:
            now = self._versions(self.versions)
        else:
            now = _Listing(self.settings, in_dvc=self._in_dvc).versions
        if changed := self.versions.items() ^ now.items():
            raise CorpusmillError(
                f"{self.name(min(path for path, _ in changed))} changed while it was being read. "
                "Let whatever writes it finish, and run again."
            )

    def _versions(self, paths: Iterable[str]) -> dict[str, tuple[int, ...]]:
        """Return, for each file, its size and whatever else a write to it changes."""
        versions: dict[str, tuple[int, ...]] = {}
        for path in paths:
            try:
                status = os.stat(self.absolute(path))  # noqa: PTH116
                versions[path] = status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns
            except OSError:  # Reading the file will give the message.
                versions[path] = (0,)
        return versions

    def _list(self) -> list[str]:
        if not self.top.is_dir():
            return [""] if self.top.is_file() else []
        git = _inherited_ignores(self.top, ".gitignore") if self.settings.gitignore else ()
        dvc = _inherited_ignores(self.top, ".dvcignore") if self._in_dvc else ()
        try:
            return sorted(self._walk("", git, dvc, (self.top.resolve(),)))
        except OSError as error:
            problem = f"{error.filename or self.label} can't be read ({error.strerror}). Fix or remove it."
            raise CorpusmillError(printable(problem)) from None

    def _walk(self, start: str, git: _Ignores, dvc: _Ignores, parents: tuple[Path, ...]) -> Iterator[str]:
        """Yield the files under a folder. `parents` holds the real folders above, to stop a loop of links."""
        here = self.top / start
        git += _ignores_in(here / ".gitignore") if self.settings.gitignore else ()
        dvc += _ignores_in(here / ".dvcignore") if self._in_dvc else ()
        saved, prefix = _saved_dataset_files(here, self.name(start[:-1])), f"{here.as_posix()}/"
        entries = {entry.name: entry for entry in os.scandir(here)}
        self._consulted += (start + name for name in ("", *entries.keys() & {".gitignore", ".dvcignore"}))
        for name, entry in sorted(entries.items()):
            path, is_plain = start + name, entry.is_file(follow_symlinks=False)
            is_folder = not is_plain and Path(entry).is_dir()
            whole = f"{prefix}{name}/" if is_folder else prefix + name
            is_added = f"{name}.dvc" in entries  # `dvc add` has git ignore a file exactly because it is data.
            if not is_folder and not self._is_included(path):
                continue
            if saved is not None and not is_folder and name not in saved:
                self.skip(path, "dataset_metadata")
            elif CLUTTER.fullmatch(name):
                self.skip(path, "hidden")
            elif not is_added and self._is_gitignored(whole, git):
                self.skip(path, "ignored")
            elif _verdict(whole, dvc)[1] or (is_folder and self._in_dvc and Path(whole, ".dvc").is_dir()):
                self.skip(path, "dvcignored")
            elif is_folder and (real := Path(whole).resolve()) not in parents:
                inside = self._walk(f"{path}/", () if is_added else git, dvc, (*parents, real))
                leads_outside = entry.is_symlink() and not real.is_relative_to(parents[0])
                if self._in_dvc and leads_outside and any(inside):
                    raise CorpusmillError(
                        f"{self.name(path)} is a link to a folder, where DVC does not see changes. "
                        "Copy its files in, or make it a source of its own and leave it out here, with "
                        f'`include: ["!/{printable(path)}/"]`.'
                    )
                yield from inside
            elif is_plain or Path(entry).is_file() or not Path(entry).exists():
                yield path  # A broken link is lost data, which reading reports.
            else:
                self.skip(path, "special")

    def _is_gitignored(self, whole: str, git: _Ignores) -> bool:
        """Apply git's rules, but refuse one that lies between the project's root and the source's top."""
        folder, is_ignored = _verdict(whole, git)
        if folder and self._in_dvc and folder in self.top.parents and Path.cwd() in folder.parents:
            rules = (folder / ".gitignore").relative_to(Path.cwd()).as_posix()
            raise CorpusmillError(
                f"{rules} decides on a file of {self.label}, and DVC does not watch it. Move the "
                "rule to that folder's own .gitignore or to the project's, or set `gitignore: false`."
            )
        return is_ignored


def _label(path: Path, top: Path) -> str:
    """Return what outputs call the source, which must say nothing of where the project is."""
    for inside in (top, top.parent.resolve() / top.name):
        if inside.is_relative_to(Path.cwd()):
            return printable(inside.relative_to(Path.cwd()).as_posix())
    return printable(top.name if path.is_absolute() else Path(os.path.normpath(path)).as_posix())


def _inherited_ignores(top: Path, name: str) -> _Ignores:
    """Collect the project's rules above `top`. Git's are dropped if they hide what the user asked for."""
    ignores: _Ignores = ()
    if top.is_relative_to(folder := Path.cwd()):
        for part in top.relative_to(folder).parts:
            ignores += _ignores_in(folder / name)
            folder /= part
            if name == ".gitignore" and _verdict(f"{folder.as_posix()}/", ignores)[1]:
                return ()
    # A rule such as `/data/*` spares the folder, and hides every file in it.
    return () if name == ".gitignore" and _verdict(f"{top.as_posix()}/any file", ignores)[1] else ignores


def _ignores_in(file: Path) -> _Ignores:
    if not file.is_file():
        return ()
    from pathspec import GitIgnoreSpec

    content, patterns = file.read_bytes(), []
    encoding = "utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    for line in content.decode(encoding, "replace").splitlines():
        with suppress(ValueError):  # Git passes over a malformed pattern, where pathspec raises.
            GitIgnoreSpec.from_lines([line])
            patterns.append(line)
    return ((f"{file.parent.as_posix()}/", GitIgnoreSpec.from_lines(patterns)),)


def _verdict(path: str, ignores: _Ignores) -> tuple[Path | None, bool]:
    """Return the folder whose rules decide, and whether they ignore the path. A folder's path ends in `/`."""
    for folder, spec in reversed(ignores):
        if (verdict := spec.check_file(path.removeprefix(folder)).include) is not None:
            return Path(folder), verdict
    return None, False


def _choose_files(listing: _Listing) -> tuple[list[SourceFile], LocalSource]:
    """Leave out a dataset's card and its other splits. Return the files in order, and how to read them."""
    settings, label, paths = listing.settings, listing.label, list(listing.versions)
    if not listing.top.is_dir() and not paths:
        raise CorpusmillError(
            f"params.yaml: {settings.key}.path is {label}, but there is no such file or folder. "
            + (pattern_advice(str(settings.path)) or "Check the path, or get it with `dvc pull`.")
        )
    skipped, settings = left_out(paths, listing.card, settings, name=listing.top.name)
    for path, reason in sorted(skipped.items()):
        listing.skip(path, reason)
    data = [path for path in paths if path not in skipped]
    files = list(map(listing.file, in_reading_order(data, settings)))
    if not files:
        counts = [f"{count} {kind.replace('_', ' ')}" for kind, count in sorted(listing.tally.noted.items())]
        raise CorpusmillError(
            f"params.yaml: {settings.key} has no files to read in {label} "
            f"({', '.join(counts) or 'none found'}). Check its `path`, `include` and `gitignore`."
        )
    return files, settings


def _saved_dataset_files(folder: Path, name: str) -> set[str] | None:
    """Return the data files of a `save_to_disk` folder, which may also hold caches of the same rows."""
    is_dict = (folder / "dataset_dict.json").is_file()
    if not is_dict and not ((folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()):
        return None
    index = "dataset_dict.json" if is_dict else "state.json"
    try:
        state = json.loads((folder / index).read_bytes())
        if is_dict:
            files = {f"{split}/state.json" for split in state["splits"]}
        else:
            files = {entry["filename"] for entry in state["_data_files"]}
        missing = sorted(file for file in files if not (folder / file).is_file())
    except (ValueError, KeyError, TypeError, RecursionError):
        raise CorpusmillError(f"{name}/{index} lists no data files. Save the dataset again.") from None
    if missing:
        raise CorpusmillError(f"{name}/{missing[0]} is missing, though {index} lists it. Copy it again.")
    return files
