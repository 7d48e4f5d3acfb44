"""List the files of a folder that count as data.

Only .gitignore files decide what is ignored. Git itself is never asked, so neither the user's global
configuration nor the presence of a repository changes a corpus.
"""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec, PathSpec

from corpusmill.core.counts import Tally
from corpusmill.core.errors import CorpusmillError, printable, warn

_CLUTTER = {"__pycache__", "__macosx", "thumbs.db", "desktop.ini", "_success", "_snapshot.json"}

# Each .gitignore's rules, outermost first, with the folder that they are relative to.
Ignores = tuple[tuple[Path, GitIgnoreSpec], ...]


def include_filter(patterns: Sequence[str] | None) -> Callable[[str], bool]:
    """Patterns as in .gitignore, in any letter case. The last one that matches a path decides."""
    if not patterns:
        return lambda _: True
    lines = [pattern.lower().removeprefix("./") for pattern in patterns]
    spec = PathSpec.from_lines("gitignore", ["*", *lines] if lines[0].startswith("!") else lines)
    return lambda path: spec.match_file(path.lower())


@dataclass(frozen=True)
class _Walk:
    top: Path
    label: str
    include: Sequence[str] | None
    included: Callable[[str], bool]
    gitignore: bool
    tally: Tally

    def files(self, folder: Path, ignores: Ignores, parents: tuple[Path, ...]) -> Iterator[str]:
        if self.gitignore:
            ignores += _ignores_in(folder)
        entries = sorted(folder.iterdir())
        saved = _saved_dataset_files(folder, self._name(folder))
        for path in entries:
            is_folder = path.is_dir()
            if not is_folder and not self.included(self._relative(path)):
                continue
            if saved is not None and not is_folder and path.name not in saved:
                self._skip(path, "dataset_metadata")
            elif path.name.startswith((".", "~$")) or path.name.lower() in _CLUTTER or path.suffix == ".dvc":
                self._skip(path, "hidden")
            elif _is_ignored(path, is_folder, ignores) and not _is_in_dvc(path):
                self._skip(path, "ignored")
            elif is_folder and (real := path.resolve()) not in parents:
                yield from self.files(path, () if _is_in_dvc(path) else ignores, (*parents, real))
            elif path.is_file() or not path.exists():  # a broken link is lost data, which reading reports
                yield self._relative(path)
            else:
                self._skip(path, "special")

    def _skip(self, path: Path, reason: str) -> None:
        # A __pycache__ that comes and goes must not change the counts of a source of *.py files.
        if self.include and path.is_dir():
            inside = (Path(root, name) for root, _, names in os.walk(path) for name in names)
            if not any(self.included(self._relative(file)) for file in inside):
                return
        self.tally.note(f"skipped_{reason}")
        self.tally.name(f"skipped_{reason}", self._name(path))

    def _relative(self, path: Path) -> str:
        return path.relative_to(self.top).as_posix()

    def _name(self, path: Path) -> str:
        return printable((self.label / path.relative_to(self.top)).as_posix())


def list_folder(
    top: Path, label: str, *, root: Path, include: Sequence[str] | None, gitignore: bool, tally: Tally
) -> list[str]:
    """The sorted paths from `top`, which is absolute. What is skipped is noted, under `label`."""
    walk = _Walk(top, label, include, include_filter(include), gitignore, tally)
    try:
        files = sorted(walk.files(top, _inherited_ignores(top, root) if gitignore else (), (top.resolve(),)))
    except OSError as error:
        raise CorpusmillError(
            printable(f"{error.filename or label} can't be read ({error.strerror}). Fix or remove it.")
        ) from None
    folders = {(top / file).parent for file in files if file.endswith(".arrow")}
    splits = sorted(folder.name for folder in folders if (folder.parent / "dataset_dict.json").is_file())
    if len(set(splits)) > 1:
        names = printable(", ".join(splits))
        warn(f"{label}: the splits {names} are read as one. To keep them apart, name a split's subfolder.")
    return files


def _inherited_ignores(top: Path, root: Path) -> Ignores:
    """The project's rules above `top`. They don't apply if they ignore `top`: the user asked for it."""
    ignores: Ignores = ()
    if top.is_relative_to(root):
        folder = root
        for part in top.relative_to(root).parts:
            ignores += _ignores_in(folder)
            folder /= part
            if _is_ignored(folder, True, ignores):
                return ()
    # `/data/*` ignores the folder `data` in all but name.
    return () if _is_ignored(top / "any file", False, ignores) else ignores


def _ignores_in(folder: Path) -> Ignores:
    file = folder / ".gitignore"
    if not file.is_file():
        return ()
    content = file.read_bytes()
    encoding = "utf-16" if content.startswith((b"\xff\xfe", b"\xfe\xff")) else "utf-8-sig"
    lines = content.decode(encoding, "replace").splitlines()
    return ((folder, GitIgnoreSpec.from_lines(filter(_is_pattern, lines))),)


def _is_pattern(line: str) -> bool:
    """Git passes over a malformed pattern, where pathspec raises."""
    try:
        GitIgnoreSpec.from_lines([line])
    except ValueError:
        return False
    return True


def _is_ignored(path: Path, is_folder: bool, ignores: Ignores) -> bool:
    for folder, spec in reversed(ignores):
        verdict = spec.check_file(path.relative_to(folder).as_posix() + "/" * is_folder).include
        if verdict is not None:
            return verdict
    return False


def _is_in_dvc(path: Path) -> bool:
    """`dvc add` has git ignore a file exactly because it is data."""
    return path.with_name(f"{path.name}.dvc").is_file()


def _saved_dataset_files(folder: Path, name: str) -> set[str] | None:
    """The data files of a `save_to_disk` folder, which may also hold caches of the same rows."""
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
