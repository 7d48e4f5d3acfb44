"""The files of a new project: the pipeline, and this package's own source.

With its own copy, a project runs the code that DVC hashes, and a pip upgrade never changes its data.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from pathspec import GitIgnoreSpec

from corpusmill.core.errors import CorpusmillError

PACKAGE = Path(__file__).resolve().parent
# pyproject.toml puts the same files and folders into the wheel.
FILES = (
    ".dvc/.gitignore",
    ".dvcignore",
    ".gitattributes",
    ".gitignore",
    "Makefile",
    "README.md",
    "dvc.yaml",
    "pyproject.toml",
    "requirements-dev.txt",
    "requirements.txt",
)
FOLDERS = (".ci", "benchmarks", "docs", "recipes", "stages", "tests")

# Not copied: the settings of the project that this runs from may name its remotes.
_DVC_CONFIG = b"[core]\n    analytics = false\n    check_update = false\n"
_LITTER = ("__pycache__/", ".DS_Store")


@dataclass(frozen=True)
class File:
    content: bytes
    executable: bool = False


def template_root() -> Path:
    """The folder that a wheel installs beside the package, else the checkout or project that holds it."""
    installed = PACKAGE.with_name("corpusmill_template")
    return installed if installed.is_dir() else PACKAGE.parent


def recipe_names() -> list[str]:
    return sorted(recipe.stem for recipe in (template_root() / "recipes").glob("*.yaml"))


def project_files(recipe: str) -> dict[str, File]:
    """Each file by its path from the new project's root."""
    root = template_root()
    if missing := [name for name in (*FILES, "stages", "recipes") if not (root / name).exists()]:
        raise CorpusmillError(
            f"{root} lacks {', '.join(missing)}, which a new project needs. "
            "Restore what is missing, or install corpusmill again."
        )
    if recipe not in recipe_names():
        raise CorpusmillError(f"There is no recipe {recipe!r}. Choose one of: {', '.join(recipe_names())}.")
    patterns = (root / ".gitignore").read_text("utf-8-sig", errors="replace").splitlines()
    ignored = GitIgnoreSpec.from_lines([*patterns, *_LITTER])
    paths = {name: root / name for name in FILES} | {"params.yaml": root / "recipes" / f"{recipe}.yaml"}
    for folder in (PACKAGE, *(root / name for name in FOLDERS)):
        paths |= {name: path for name, path in _files_under(folder) if not ignored.match_file(name)}
    files = {name: File(path.read_bytes(), bool(path.stat().st_mode & 0o100)) for name, path in paths.items()}
    return files | {".dvc/config": File(_DVC_CONFIG)}


def _files_under(folder: Path) -> Iterator[tuple[str, Path]]:
    for parent, _, names in os.walk(folder):
        for path in filter(Path.is_file, (Path(parent, name) for name in names)):
            yield path.relative_to(folder.parent).as_posix(), path
