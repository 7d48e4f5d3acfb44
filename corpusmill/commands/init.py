"""`corpusmill init`: make a git and DVC project that is ready for `dvc repro`."""

import argparse
import os
import shlex
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path

from corpusmill.core.errors import CorpusmillError, printable, warn
from corpusmill.project.starter import project_files, recipe_names

# A build replaces these, so a user's files must not be there either.
_WRITTEN_LATER = ("data", "dvc.lock", "metrics")
# Git sets these for its hooks. They would point our commands at another repository.
_REPOSITORY_VARIABLES = (
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_COMMON_DIR",
    "GIT_OBJECT_DIRECTORY",
)
_STAND_IN = ("-c", "user.name=corpusmill", "-c", "user.email=corpusmill@localhost")
_MESSAGE = "Start a corpusmill project"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", metavar="DIR", type=Path, help="a new folder, or one with room for a project"
    )
    recipes = ", ".join(recipe_names()).replace("%", "%%")
    parser.add_argument(
        "--recipe",
        metavar="NAME",
        help=f"the first params.yaml: {recipes} (default: demo; with --data, pretrain)",
    )
    parser.add_argument(
        "--data", metavar="X", help="a file, a folder or a Hub dataset for the recipe to read"
    )
    parser.add_argument(
        "--like", metavar="X", help="for crawl: examples of the text to keep, in the same forms"
    )


def run(arguments: argparse.Namespace) -> None:
    folder = Path(os.path.realpath(arguments.folder))
    recipe = arguments.recipe or ("demo" if arguments.data is None else "pretrain")
    files = project_files(recipe, {"--data": arguments.data, "--like": arguments.like}, folder)
    names = sorted({name.partition("/")[0] for name in files})
    if shutil.which("git") is None:
        raise CorpusmillError(
            "A project needs git, which is not on the PATH. Install it, and run this again."
        )
    _refuse_if_taken(folder, [*names, *_WRITTEN_LATER])
    is_repository = os.path.lexists(folder / ".git")
    if is_repository and (status := _git(folder, "rev-parse", "--resolve-git-dir", ".git")).returncode:
        raise CorpusmillError(f"{folder / '.git'}: {status.stderr.strip()}\nMend it, or name another folder.")
    _write(folder, files)
    print(printable(f"Made a project in {folder} from the {recipe} recipe."))
    try:
        _put_in_git(folder, names, is_repository=is_repository)
    except subprocess.CalledProcessError as error:
        warn(f"git failed, so the files are not committed. Commit them yourself.\n{error.stderr.strip()}")
    if recipe == "crawl" and arguments.like is None:
        warn(
            "The crawl will be selected by its likeness to the demo speeches. Point the source `examples` "
            "at text of the kind that you want, and run `corpusmill sync`."
        )
    print(printable(f"Build it with:\n\n  cd {shlex.quote(str(folder))}\n  dvc repro"))


def _refuse_if_taken(folder: Path, names: list[str]) -> None:
    """Whole folders count: a user's file in stages/ would join the corpus, and DVC deletes files in data/."""
    if os.path.lexists(folder) and not folder.is_dir():
        raise CorpusmillError(f"{folder} exists, and is not a folder. Name another.")
    if taken := [name for name in names if not _is_free(folder / name)]:
        raise CorpusmillError(
            f"{folder} already has {', '.join(taken)}, which a project needs for itself. "
            "Nothing was written. Move what is in the way, or name another folder."
        )


def _is_free(path: Path) -> bool:
    return not path.is_symlink() and (not path.exists() or (path.is_dir() and not any(path.iterdir())))


def _write(folder: Path, files: dict[str, bytes]) -> None:
    """All of the files or none, so that a full disk leaves nothing in the way of a second try."""
    with ExitStack() as undo:
        for name, content in files.items():
            path = folder / name
            for parent in reversed([parent for parent in path.parents if not parent.exists()]):
                parent.mkdir()
                undo.callback(parent.rmdir)
            path.touch(exist_ok=False)
            undo.callback(path.unlink)
            path.write_bytes(content)
        undo.pop_all()


def _put_in_git(folder: Path, names: list[str], *, is_repository: bool) -> None:
    """Only our own files are staged, and a repository that has a history gets no commit."""
    if not is_repository:
        if outer := _git(folder, "rev-parse", "--show-toplevel").stdout.strip():
            print(printable(f"It is a git repository of its own. The one around it, {outer}, is unchanged."))
        _git(folder, "init", "--quiet").check_returncode()
    # Forced, since the user's global ignore rules may match a file that the pipeline needs.
    _git(folder, "add", "--force", "--", *names).check_returncode()
    if _git(folder, "rev-parse", "--verify", "--quiet", "HEAD").returncode == 0:
        print("Its files are staged in your repository. Commit them before you run experiments.")
        return
    is_known = all(
        _git(folder, "var", f"GIT_{role}_IDENT").returncode == 0 for role in ("AUTHOR", "COMMITTER")
    )
    identity = () if is_known else _STAND_IN
    _git(folder, *identity, "commit", "--quiet", "--message", _MESSAGE, "--", *names).check_returncode()
    if not is_known:
        warn(
            "git doesn't know who you are, so the first commit is by `corpusmill`. Before your own, run "
            "`git config --global user.name NAME` and `git config --global user.email ADDRESS`."
        )


def _git(folder: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    environment = {key: value for key, value in os.environ.items() if key not in _REPOSITORY_VARIABLES}
    return subprocess.run(
        ["git", *arguments], cwd=folder, env=environment, capture_output=True, text=True, errors="replace"
    )
