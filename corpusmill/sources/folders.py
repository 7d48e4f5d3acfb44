"""List the files of a folder that count as data.

Only .gitignore files decide what is ignored. Git itself is never asked, so neither the user's global
configuration nor the presence of a repository changes a corpus. In a DVC project, nothing is read that DVC
does not watch, since an edit to it would leave a stale snapshot.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from corpusmill.core.counts import Tally
from corpusmill.core.errors import CorpusmillError, printable
from corpusmill.sources.dataset_folders import saved_dataset_files

if TYPE_CHECKING:  # a source of one file needs no patterns
    from pathspec import GitIgnoreSpec

_CLUTTER = re.compile(
    r"(?is)\..*|~\$.*|.*\.dvc|__pycache__|__macosx|thumbs\.db|desktop\.ini|_snapshot\.json"
    r"|_success|_(common_|spark_)?metadata|_temporary|_(started|committed)_\d+"  # of Spark, Dask and Hadoop
)

# Each ignore file's rules, outermost first, with the folder that they are relative to.
Ignores = tuple[tuple[str, "GitIgnoreSpec"], ...]


def include_filter(patterns: Sequence[str] | None) -> Callable[[str], bool]:
    """Patterns as in .gitignore, in any letter case. The last one that matches a path decides."""
    if not patterns:
        return lambda _: True
    from pathspec import PathSpec

    lines = [pattern.lower().removeprefix("./") for pattern in patterns]
    spec = PathSpec.from_lines("gitignore", ["*", *lines] if lines[0].startswith("!") else lines)
    return lambda path: spec.match_file(path.lower())


@dataclass(frozen=True)
class Folder:
    """A source's folder, and the settings that choose its files."""

    top: Path  # absolute
    label: str
    root: Path
    include: Sequence[str] | None
    gitignore: bool
    in_dvc: bool


def list_folder(folder: Folder, tally: Tally, consulted: list[str]) -> list[str]:
    """The sorted paths from the folder's top. What is skipped is noted, under its label.

    `consulted` gets the folders and ignore files inside, on which the list depends.
    """
    top, root = folder.top, folder.root
    git = _inherited_ignores(top, root, ".gitignore") if folder.gitignore else ()
    dvc = _inherited_ignores(top, root, ".dvcignore") if folder.in_dvc else ()
    try:
        return sorted(
            _Walk(folder, include_filter(folder.include), tally, consulted).files(
                "", git, dvc, (top.resolve(),)
            )
        )
    except OSError as error:
        raise CorpusmillError(
            printable(f"{error.filename or folder.label} can't be read ({error.strerror}). Fix or remove it.")
        ) from None


@dataclass(frozen=True)
class _Walk:
    """Paths are strings from the top, since `Path` would cost more than reading a small file."""

    folder: Folder
    included: Callable[[str], bool]
    tally: Tally
    consulted: list[str]

    def files(self, start: str, git: Ignores, dvc: Ignores, parents: tuple[Path, ...]) -> Iterator[str]:
        here = self.folder.top / start
        git += _ignores_in(here / ".gitignore") if self.folder.gitignore else ()
        dvc += _ignores_in(here / ".dvcignore") if self.folder.in_dvc else ()
        saved, prefix = saved_dataset_files(here, self._name(start)), f"{here.as_posix()}/"
        entries = {entry.name: entry for entry in os.scandir(here)}
        self.consulted.extend(start + name for name in ("", *entries.keys() & {".gitignore", ".dvcignore"}))
        for name, entry in sorted(entries.items()):
            path, is_plain = start + name, entry.is_file(follow_symlinks=False)
            is_folder = not is_plain and Path(entry).is_dir()
            whole = prefix + name + "/" * is_folder
            is_added = f"{name}.dvc" in entries  # `dvc add` has git ignore a file exactly because it is data
            if not is_folder and not self.included(path):
                continue
            if saved is not None and not is_folder and name not in saved:
                self._skip(path, "dataset_metadata")
            elif _CLUTTER.fullmatch(name):
                self._skip(path, "hidden")
            elif not is_added and self._is_gitignored(whole, git):
                self._skip(path, "ignored")
            elif _verdict(whole, dvc)[1] or (
                is_folder and self.folder.in_dvc and Path(whole, ".dvc").is_dir()
            ):
                self._skip(path, "dvcignored")
            elif is_folder and (real := Path(whole).resolve()) not in parents:
                inside = self.files(f"{path}/", () if is_added else git, dvc, (*parents, real))
                unwatched = self.folder.in_dvc and entry.is_symlink() and not real.is_relative_to(parents[0])
                if unwatched and any(inside):
                    raise CorpusmillError(
                        f"{self._name(path)} is a link to a folder, where DVC does not see changes. "
                        "Copy its files in, or make it a source of its own and leave it out here, with "
                        f'`include: ["!/{printable(path)}/"]`.'
                    )
                yield from inside
            elif is_plain or Path(entry).is_file() or not Path(entry).exists():
                yield path  # a broken link is lost data, which reading reports
            else:
                self._skip(path, "special")

    def _is_gitignored(self, whole: str, git: Ignores) -> bool:
        folder, is_ignored = _verdict(whole, git)
        if (
            folder
            and self.folder.in_dvc
            and self.folder.root in Path(folder).parents
            and Path(folder) in self.folder.top.parents
        ):
            rules = Path(folder, ".gitignore").relative_to(self.folder.root).as_posix()
            raise CorpusmillError(
                f"{rules} decides on a file of {self.folder.label}, and DVC does not watch it. Move the "
                "rule to that folder's own .gitignore or to the project's, or set `gitignore: false`."
            )
        return is_ignored

    def _skip(self, path: str, reason: str) -> None:
        # A __pycache__ that comes and goes must not change the counts of a source of *.py files.
        if self.folder.include and (top := self.folder.top).joinpath(path).is_dir():
            inside = (Path(root, name) for root, _, names in os.walk(top / path) for name in names)
            if not any(self.included(file.relative_to(top).as_posix()) for file in inside):
                return
        self.tally.note(f"skipped_{reason}")
        self.tally.name(f"skipped_{reason}", self._name(path))

    def _name(self, path: str) -> str:
        return printable(Path(self.folder.label, path).as_posix())


def _inherited_ignores(top: Path, root: Path, name: str) -> Ignores:
    """The project's rules above `top`. They don't apply if they ignore `top`: the user asked for it."""
    ignores: Ignores = ()
    if top.is_relative_to(root):
        folder = root
        for part in top.relative_to(root).parts:
            ignores += _ignores_in(folder / name)
            folder /= part
            if name == ".gitignore" and _verdict(f"{folder.as_posix()}/", ignores)[1]:
                return ()
    # A rule like `/data/*` would hide every file the user asked for, so drop the outer rules.
    return () if name == ".gitignore" and _verdict(f"{top.as_posix()}/any file", ignores)[1] else ignores


def _ignores_in(file: Path) -> Ignores:
    if not file.is_file():
        return ()
    from pathspec import GitIgnoreSpec

    content = file.read_bytes()
    encoding = "utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    lines = content.decode(encoding, "replace").splitlines()
    return ((f"{file.parent.as_posix()}/", GitIgnoreSpec.from_lines(filter(_is_pattern, lines))),)


def _is_pattern(line: str) -> bool:
    """Git passes over a malformed pattern, where pathspec raises."""
    from pathspec import GitIgnoreSpec

    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True


def _verdict(path: str, ignores: Ignores) -> tuple[str | None, bool]:
    """The folder whose rules decide, and whether they ignore the path. A folder's ends in a slash."""
    for folder, spec in reversed(ignores):
        if (verdict := spec.check_file(path.removeprefix(folder)).include) is not None:
            return folder, verdict
    return None, False
