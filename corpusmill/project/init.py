"""Make a new git and DVC project that runs on the installed library."""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, chdir
from importlib import metadata
from pathlib import Path
from typing import Any

from corpusmill.core import layout
from corpusmill.core.errors import (
    REQUIREMENTS,
    CorpusmillError,
    extra_of,
    library_name,
    printable,
    warn,
)
from corpusmill.project import revisions
from corpusmill.project.editing import REMOVED, with_changes
from corpusmill.project.sync import sync, template_root
from corpusmill.settings.base import HUB_REPO
from corpusmill.settings.inputs import LocalSource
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
    ".dvc/config": "[core]\n    analytics = false\n    check_update = false\n",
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

_DATA_SUFFIX = re.compile(
    r"\.(jsonl?|ndjson|[ct]sv|txt|md|parquet|arrow|pdf|html?|warc|wet|gz|bz2|xz|zst|zip"
    r"|tar|tgz|epub|docx|xlsx|ipynb|srt|vtt|xml)$",
    re.I,
)
_HUB_PREFIX = re.compile(r"^(hf://|https://huggingface\.co/)datasets/")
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
        "--data",
        metavar="X",
        action="append",
        help="a file, a folder or a Hub dataset for the recipe to read; repeat it for more paths",
    )
    parser.add_argument(
        "--like",
        metavar="X",
        action="append",
        help="for crawl: examples of the text to keep, in the same forms",
    )


def run(arguments: argparse.Namespace) -> None:
    """Write the project, commit it, and say how to build it."""
    folder = Path(os.path.realpath(arguments.folder))
    inputs = {"--data": arguments.data, "--like": arguments.like}
    recipe = arguments.recipe or ("demo" if arguments.data is None else "pretrain")
    files = _project_files(recipe, inputs, folder)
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
    with chdir(folder):
        for advice in revisions.missing_extras(parse_params(files[layout.PARAMS.name])):
            print(printable(advice))
    print(printable(f"Build it with:\n\n  cd {shlex.quote(str(folder))}\n  corpusmill build"))


def recipe_names() -> list[str]:
    return sorted(recipe.stem for recipe in (template_root() / "recipes").glob("*.yaml"))


def _project_files(recipe: str, inputs: Mapping[str, Sequence[str] | None], root: Path) -> dict[str, bytes]:
    """Return each file of a new project at `root`. `inputs` has `--data`, then `--like`."""
    if missing := [
        name for name in ("stages", "recipes", REQUIREMENTS.name) if not (template_root() / name).exists()
    ]:
        raise CorpusmillError(
            f"{template_root()} lacks {', '.join(missing)}, which a new project needs. "
            "Restore what is missing, or install corpusmill again."
        )
    if recipe not in recipe_names():
        raise CorpusmillError(f"There is no recipe {recipe!r}. Choose one of: {', '.join(recipe_names())}.")
    content = (template_root() / "recipes" / f"{recipe}.yaml").read_bytes()
    content = with_changes(
        content, without_sources(content, lambda source: source.path in ("corpusmill", "docs"))
    )
    params = parse_params(content)
    names = [] if params.quality else list(params.sources.local)
    for index, (flag, data) in enumerate(inputs.items()):
        if data is not None:
            if index >= len(names):
                raise CorpusmillError(
                    f"The {recipe} recipe takes no {flag}. Leave it out, or choose another."
                )
            content = with_changes(content, _reading(parse_params(content), names[index], flag, data, root))
    if params.sources.selected and inputs["--like"] is None:
        content = with_changes(content, _without_selection(parse_params(content)))
    files = {name: text.encode() for name, text in FILES.items()}
    params = parse_params(content)
    pins = requirements(params, root=root)
    files |= {layout.PARAMS.name: content, REQUIREMENTS.name: pins.encode()}
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        sync(params)
        return {path.as_posix(): path.read_bytes() for path in Path().rglob("*") if path.is_file()} | files


def without_sources(content: bytes, is_gone: Callable[[LocalSource], bool]) -> dict[str, Any]:
    """Return the changes to params.yaml for a project that lacks a folder of ours, such as the package."""
    params = parse_params(content)
    changes: dict[str, Any] = {}
    gone = [name for name, source in params.sources.local.items() if is_gone(source)]
    others = params.quality and set(params.quality.sources) - set(gone)
    for name in gone:
        users = {each.key for each in params.inputs() if (each.role, each.value) == ("source", name)}
        is_reference = any(name in curated.decontaminate for curated in params.sources.curated.values())
        if not is_reference and users <= ({f"quality.sources.{name}"} if others else set()):
            changes |= dict.fromkeys([*users, f"sources.local.{name}"], REMOVED)
        else:  # what is left of the project's code
            changes[f"sources.local.{name}"] = {"path": layout.STAGES.name, "include": ["**/*.py"]}
    return changes


def _without_selection(params: Params) -> dict[str, Any]:
    """Return the changes that take the learned filter and its examples out of a recipe."""
    changes: dict[str, Any] = {"sources.selected": REMOVED}
    for name, selection in params.sources.selected.items():
        is_last = len(params.sources.local) == 1  # as when the crawl is on the Hub
        changes["sources.local" if is_last else f"sources.local.{selection.like}"] = REMOVED
        changes |= {each.key: selection.source for each in params.inputs() if each.value == name}
    return changes


def _reading(params: Params, name: str, flag: str, data: Sequence[str], root: Path) -> dict[str, Any]:
    """Return the changes that point one of a recipe's local sources at the user's data."""
    found = {each: _path_in_project(each, root) for each in data}
    datasets = [_dataset(flag, each) for each, path in found.items() if path is None]
    if not datasets:
        paths = list(dict.fromkeys(found.values()))
        return {f"sources.local.{name}.path": paths if len(paths) > 1 else paths[0]}
    if len(found) > 1:
        raise CorpusmillError(
            f"{flag} names the Hub dataset {datasets[0]} and more, but only paths can share a source. Start "
            "without it, and add it to `sources.hub` and to a mix in params.yaml."
        )
    unchanged = params.sources.local[name].model_dump(exclude={"path"}, exclude_unset=True)
    settings = {"dataset": datasets[0], **unchanged}
    added = {f"sources.hub.{name}": settings} if params.sources.hub else {"sources.hub": {name: settings}}
    return added | {f"sources.local.{name}" if len(params.sources.local) > 1 else "sources.local": REMOVED}


def _path_in_project(data: str, root: Path) -> str | None:
    """Return what a project at `root` calls a path that the user typed, or None if nothing is there."""
    path = Path(os.path.abspath(Path(data).expanduser()))  # noqa: PTH100
    if not data or not path.exists():
        return None
    if root.is_relative_to(path.resolve()):
        raise CorpusmillError(f"{data} would hold the project itself. Put the project beside your data.")
    from corpusmill.readers.local import refuse_unread_file  # The readers are slow to import.

    refuse_unread_file(path)
    real = path.parent.resolve() / path.name
    return (real.relative_to(root) if real.is_relative_to(root) else path).as_posix()


def _dataset(flag: str, data: str) -> str:
    dataset = _HUB_PREFIX.sub("", data).rstrip("/")
    has_parent = Path(data).expanduser().parent.exists()
    is_path = dataset == data and ("/" not in data or _DATA_SUFFIX.search(data) or has_parent)
    if is_path or not HUB_REPO.fullmatch(dataset):
        raise CorpusmillError(
            f"{flag} is {data}, which does not exist. Name a file or a folder, or a Hub dataset as "
            "OWNER/NAME or hf://datasets/OWNER/NAME."
        )
    return dataset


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
