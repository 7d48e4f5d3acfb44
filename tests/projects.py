"""Whole DVC projects, copied from this checkout."""

import shutil
from contextlib import chdir

import dvc  # noqa: F401 (Its log keeps the stdout that it finds, which must not be that of one test.)

from corpusmill.project.repro import repro
from corpusmill.settings.params import load_params
from tests.helpers import ROOT, run, write_params

PROJECT_FILES = [
    *(
        ".dvc/config",
        ".dvc/.gitignore",
        ".dvcignore",
        ".gitattributes",
        ".gitignore",
        "README.md",
        "dvc.yaml",
    ),
    *("requirements.txt", "corpusmill", "docs", "recipes", "stages"),
]


def commit(folder, message="Change"):
    run(folder, "git", "add", "--all")
    run(folder, "git", "commit", "--quiet", "--allow-empty", "--message", message)


def copy_project(folder, changes=None, *, recipe="demo"):
    """A git and DVC project with this checkout's code and one commit. Nothing is built yet."""
    for name in PROJECT_FILES:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, folder / name)
    shutil.copy(ROOT / "recipes" / f"{recipe}.yaml", folder / "params.yaml")
    if changes:
        write_params(folder, changes, start=folder / "params.yaml")
    run(folder, "git", "init", "--quiet", "--initial-branch", "main")
    run(folder, "git", "config", "user.name", "Test")
    run(folder, "git", "config", "user.email", "test@example.com")
    commit(folder, "Start")
    return folder


def reproduce(folder, *arguments):
    """A quicker `dvc repro`: that of `corpusmill build`, in this process. Give the stages run but `check`."""
    with chdir(folder):
        status, outcomes = repro(arguments, load_params())
    assert not status
    return [stage for stage, outcome in outcomes.items() if outcome != "up to date"]


def stages_run(output):
    """The stages that `dvc repro` ran or took from its run cache."""
    lines = output.splitlines()
    return [line.split("'")[1] for line in lines if line.startswith("Running stage") or "is cached" in line]
