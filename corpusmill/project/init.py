"""Make a new git and DVC project that runs on the installed library."""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, chdir
from importlib import metadata
from itertools import chain
from pathlib import Path
from typing import Any

from corpusmill.core import layout
from corpusmill.core.errors import REQUIREMENTS, CorpusmillError, extra_of, library_name, printable, warn
from corpusmill.core.terminal import print_wrapped
from corpusmill.project import revisions
from corpusmill.project.recipes import first_params, recipe_names
from corpusmill.project.sync import sync, template_root
from corpusmill.settings.base import size_argument
from corpusmill.settings.params import Params, parse_params

GIT_ATTRIBUTES = """\
# Git must not alter the line ends of inputs. The pipeline's own files have LF on every system.
* -text
/stages/**/*.py text eol=lf
/revisions.yaml text eol=lf
/commits.json text eol=lf
/held_out.json text eol=lf
/set_aside.json text eol=lf
/params.yaml text eol=lf
/dvc.yaml text eol=lf
/dvc.lock text eol=lf
/metrics/** text eol=lf
/data/checked text eol=lf
"""
FILES = {
    ".dvc/.gitignore": "/config.local\n/tmp\n/cache\n",
    ".dvc/config": """\
[core]
    analytics = false
    check_update = false
[cache]
    type = "hardlink,copy"
""",
    ".dvcignore": "__pycache__\n.*.unfinished\n.DS_Store\n",
    ".gitattributes": GIT_ATTRIBUTES,
    "Makefile": ".PHONY: build repro\nbuild repro:\n\tcorpusmill build\n",
    "README.md": """\
# Training data

Training data, made with corpusmill. `params.yaml` says what to build, and DVC builds it into `data/`.

```sh
pip install -r requirements.txt   # the versions that give the same bytes
corpusmill build                  # build what is out of date
corpusmill verify                 # audit the result
corpusmill show --find TEXT       # is this in the data, and where from?
```

`corpusmill build` keeps `dvc.yaml` in line with the settings, and runs `dvc repro`.
`data/report.html` describes the build on one page, and `metrics/` counts every dropped row.

| To | Do |
|---|---|
| change a setting, or add a section | edit `params.yaml`, and run `corpusmill build` |
| finish a merge | settle `params.yaml`, and run `corpusmill build`, which mends `dvc.lock` |
| see what a change did | `dvc params diff`, and `corpusmill diff HEAD` |
| add a stage of your own | write it into `dvc.yaml`, with its settings under `user:` |
| take a newer corpusmill | install it, and run `corpusmill upgrade` |

Commit everything that git does not ignore. `dvc push` stores the data, once you have added a remote.
""",
}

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
_FALLBACK_IDENTITY = ("-c", "user.name=corpusmill", "-c", "user.email=corpusmill@localhost")
_MESSAGE = "Start a corpusmill project"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, recipes = parser.add_argument, ", ".join(recipe_names()).replace("%", "%%")
    several: dict[str, Any] = {"metavar": "X", "action": "append", "nargs": "+", "default": []}
    add("folder", metavar="DIR", nargs="?", help="a new folder, or one with room for a project")
    add(
        "--recipe",
        metavar="NAME",
        help=f"the first params.yaml: {recipes} (default: demo; with --data, pretrain; with --like or "
        "--tokens, select; with --model, chat)",
    )
    add("--data", **several, help="files, folders, URLs or Hub datasets for the recipe to read")
    add("--like", **several, help="examples of what the model should learn, one for each target")
    add("--tokens", metavar="N", type=_budget, help="how many tokens to take, such as 2M")
    add(
        "--model",
        help="the model to tune, as OWNER/NAME or a folder. The chats get its tokenizer and template",
    )


def _budget(typed: str) -> int | str:
    """Check a budget, and keep a short form such as `2M` for params.yaml."""
    tokens = size_argument(typed)
    return typed if typed[-1].isalpha() else tokens


def run(arguments: argparse.Namespace) -> None:
    """Write the project, commit it, and say how to build it."""
    folder = _folder(arguments)
    data, likes = list(chain(*arguments.data)), list(chain(*arguments.like))
    usual = "select" if likes or arguments.tokens else "pretrain" if data else "demo"
    recipe = arguments.recipe or ("chat" if arguments.model else usual)
    content, notes = first_params(recipe, folder, data, likes, arguments.tokens, arguments.model)
    files = _project_files(content, folder)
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
    for note in notes:
        print_wrapped(f"  {note}")
    try:
        _put_in_git(folder, names, is_repository=is_repository)
    except subprocess.CalledProcessError as error:
        warn(f"git failed, so the files are not committed. Commit them yourself.\n{error.stderr.strip()}")
    with chdir(folder):
        for advice in revisions.missing_extras(parse_params(files[layout.PARAMS.name])):
            print(printable(advice))
    change_folder = "" if folder == Path.cwd() else f"  cd {shlex.quote(str(folder))}\n"
    print(printable(f"Build it with:\n\n{change_folder}  corpusmill build"))


def _folder(arguments: argparse.Namespace) -> Path:
    """Return the project's folder. In `init --data X DIR`, the flag has taken it for a second value."""
    typed = arguments.folder
    pairs = [values for values in (*arguments.data, *arguments.like) if len(values) == 2]
    if typed is None and len(pairs) == 1:
        typed = pairs[0].pop()
    if typed is None:
        raise CorpusmillError("Name the project's folder first: corpusmill init DIR [--data X ...].")
    return Path(os.path.realpath(typed))


def _project_files(content: bytes, root: Path) -> dict[str, bytes]:
    """Return each file of a new project at `root`, whose params.yaml has this content."""
    files = {name: text.encode() for name, text in FILES.items()}
    params = parse_params(content)
    pins = requirements(params, root=root)
    files |= {layout.PARAMS.name: content, REQUIREMENTS.name: pins.encode()}
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        sync(params)
        return {path.as_posix(): path.read_bytes() for path in Path().rglob("*") if path.is_file()} | files


def requirements(params: Params, current: str = "", root: Path = Path()) -> str:
    """Return a project's requirements.txt: corpusmill's origin, the pins, then the user's own lines.

    Each library is pinned as it is installed, else as it was tested. An extra's libraries are left out
    unless the project uses them or `current` has them.
    """
    used = {
        library
        for entry in params.entries()
        for stage in entry.settings.STAGES
        for library in revisions.libraries_used(entry, stage, root)
    }
    used |= set(map(library_name, current.splitlines()))
    extras = {None, *map(extra_of, used)}
    ours = {"corpusmill": _origin()}
    for line in (template_root() / REQUIREMENTS).read_text("utf-8").splitlines():
        if (library := library_name(line)) and extra_of(library) in extras:
            version = revisions.installed_version(library)
            ours[library] = re.sub(r"==[^;\s]+", f"=={version}", line) if version else line
    theirs = [
        line for line in current.splitlines() if library_name(line) not in ours and not _is_our_comment(line)
    ]
    heading = "# The versions that give this project's bytes. `corpusmill upgrade` pins the installed ones."
    return "\n".join([heading, *ours.values(), *theirs]) + "\n"


def _is_our_comment(line: str) -> bool:
    return line.startswith(("# The tested versions.", "# The versions that give", "# Install corpusmill"))


def _origin() -> str:
    """Return the requirement for this corpusmill. It is never a bare name, which pip would look up."""
    installed = next(iter(metadata.distributions(name="corpusmill")), None)
    record = json.loads((installed and installed.read_text("direct_url.json")) or "{}")
    if vcs := record.get("vcs_info"):
        return f"corpusmill @ {vcs['vcs']}+{record['url']}@{vcs['commit_id']}"
    if "url" in record:
        return f"corpusmill @ {record['url']}"
    return "# Install corpusmill from its wheel or git URL. It is not on PyPI."


def _refuse_if_taken(folder: Path, names: list[str]) -> None:
    """Refuse a folder that has any of these names.

    Whole folders count: a user's file in stages/ would join the corpus, and DVC deletes files in data/.
    """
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
    """Write all of the files or none, so that a full disk leaves nothing in the way of a second try."""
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
    """Stage only our own files, and commit them unless the repository has a history."""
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
    identity = () if is_known else _FALLBACK_IDENTITY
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
