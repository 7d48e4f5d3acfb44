"""Snapshot a file or a folder on this machine."""

import json
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import pyarrow as pa

from corpusmill.core.documents import Tally
from corpusmill.core.errors import CorpusmillError, printable, warn
from corpusmill.core.snapshots import within_budget
from corpusmill.readers.files import ReadOptions, SourceFile, read_options
from corpusmill.readers.formats import holds_rows, suffix_of
from corpusmill.readers.source import in_reading_order, snapshot_files, source_tables
from corpusmill.settings.inputs import LocalSource

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec


# MERGED What a folder's own files say about it: which are a dataset's data, and of which split.

_SPLITS = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["test", "testing", "eval", "evaluation"], "test"),
}
_FRONT_MATTER = re.compile(r"---\n(.*?)\n---", re.DOTALL)
_CARD_KEY = re.compile(
    r"^(configs|dataset_info|task_categories|size_categories|pretty_name|license|language):", re.M
)
_BESIDE_CARD = re.compile(r"(?i)(readme|licen[sc]e|citation|notice)(\.\w+)?|dataset_infos\.json")


def saved_dataset_files(folder: Path, name: str) -> set[str] | None:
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


def card_files(top: Path, names: list[str]) -> set[str]:
    """Of these files, each dataset's card, and the licence and the script beside it."""
    found: set[str] = set()
    for card in (name for name in names if name.rpartition("/")[2] == "README.md"):
        if not _CARD_KEY.search(front_matter := _front_matter(top / card)):
            continue
        folder = card.removesuffix("README.md")
        inside = [name.removeprefix(folder) for name in names if name.startswith(folder)]
        if any(holds_rows(name) or name.startswith(("data/", "train.txt")) for name in inside):
            scripts = (".py",) if "dataset_info:" in front_matter else ()
            beside = (name for name in inside if _BESIDE_CARD.fullmatch(name) or name.endswith(scripts))
            found.update(folder + name for name in beside if "/" not in name)
    return found


def notes_beside_rows(names: list[str]) -> list[str]:
    """A README, a licence and the like, if all the other files are tables."""
    notes = [name for name in names if _BESIDE_CARD.fullmatch(name) and not holds_rows(name)]
    others = [name for name in names if name not in notes]
    return notes if others and all(map(holds_rows, others)) else []


def splits_of(top: Path, names: list[str], wanted: str | None) -> dict[str, str]:
    """The split of each file that has one: by the folder's card, else by the last such word in its path."""
    known = _SPLITS | ({wanted.lower(): canonical_split(wanted)} if wanted else {})
    word = re.compile(f".*(?<![a-z])({'|'.join(map(re.escape, known))})(?![a-z])", re.DOTALL)
    listed, splits = _card_patterns(top / "README.md"), {}
    for name in names:
        if split := next((split for pattern, split in listed if fnmatchcase(name, pattern)), None):
            splits[name] = canonical_split(split)
        elif (found := word.match(name.lower())) and (
            wanted or holds_rows(name) or suffix_of(name) in (".txt", ".raw", ".tokens")
        ):
            splits[name] = known[found[1]]
    return splits


def canonical_split(split: str) -> str:
    return _SPLITS.get(split.lower(), split)


def _front_matter(card: Path) -> str:
    found = _FRONT_MATTER.match(card.read_text("utf-8-sig", "replace")) if card.is_file() else None
    return found[1] if found else ""


def _card_patterns(card: Path) -> list[tuple[str, str]]:
    """Each (pattern, split) under the card's `configs`. A card that can't be understood has none."""
    if "data_files" not in (text := _front_matter(card)):
        return []
    import yaml

    try:
        configs: Any = yaml.load(text, yaml.BaseLoader)["configs"]
        entries = [
            entry for config in configs for entry in config.get("data_files", []) if isinstance(entry, dict)
        ]
        paths = [(entry["path"], str(entry["split"])) for entry in entries]
        return [
            (str(one), split) for path, split in paths for one in (path if isinstance(path, list) else [path])
        ]
    except (yaml.YAMLError, KeyError, TypeError, AttributeError, RecursionError):
        return []


# MERGED List the files of a folder that count as data.
#
# Only .gitignore files decide what is ignored. Git itself is never asked, so neither the user's global
# configuration nor the presence of a repository changes a corpus. In a DVC project, nothing is read that DVC
# does not watch, since an edit to it would leave a stale snapshot.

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


_CLOCK_STEP = 3 * 10**9  # nanoseconds: more than any file system rounds its times by


def ingest(settings: LocalSource, folder: Path, *, keep_rejected: bool = False) -> dict[str, Any]:
    """Write the snapshot of a source to `folder`, and return its manifest."""
    options = read_options(settings.key, settings.model_dump() | {"keep_rejected": keep_rejected})
    path, include, gitignore = Path(settings.path), settings.include, settings.gitignore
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


def read_path(settings: LocalSource) -> Iterator[pa.Table]:
    """Yield the documents that `ingest` would write, as tables, and write nothing."""
    options = read_options(settings.key, settings.model_dump())
    path, include, gitignore = Path(settings.path), settings.include, settings.gitignore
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
