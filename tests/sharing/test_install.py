"""Install the package outside the checkout, as users do, and make a project with it."""

import os
import re
import shutil
import sys
import sysconfig
import venv

import pytest
from ruamel.yaml import YAML

from tests.helpers import ROOT, run, write_jsonl
from tests.projects import commit, stages_run

RECIPE = ("--recipe", "pretrain")
PIP_INSTALL = ("install", "--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed")


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The checkout as a git repository, with any changes that are not committed yet."""
    folder = tmp_path_factory.mktemp("repository")
    names = run(ROOT, "git", "ls-files", "-z", "--cached", "--others", "--exclude-standard").stdout.split(
        "\0"
    )
    for name in filter(lambda name: (ROOT / name).is_file(), names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    run(folder, "git", "init", "--quiet")
    run(folder, "git", "config", "user.name", "Test")
    run(folder, "git", "config", "user.email", "test@example.com")
    commit(folder)
    return folder


def project_from(folder, *requirement):
    """Install into a new environment and run its `corpusmill init`. Gives the project and its PATH."""
    environment = folder / "environment"
    venv.create(environment, symlinks=True)
    # This borrows our libraries. Python skips the .pth files among them, and so our editable corpusmill.
    libraries = sysconfig.get_path("purelib", vars={"base": environment})
    with (environment / libraries / "borrowed.pth").open("w") as borrowed:
        print(sysconfig.get_path("purelib"), file=borrowed)
    python = environment / "bin" / "python"
    variables = {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""}
    run(folder, python, "-m", "pip", *PIP_INSTALL, *requirement, env=variables)
    package = run(folder, python, "-c", "import corpusmill; print(corpusmill.__file__)", env=variables).stdout
    assert package.startswith(str(folder))
    run(folder, python.with_name("corpusmill"), "init", "project", *RECIPE, env=variables)
    return folder / "project", variables


@pytest.fixture(scope="module")
def from_wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    # With no other option, `build` makes the wheel from the sdist, so both must be whole.
    run(folder, sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository)
    return project_from(folder, *folder.glob("*.whl"))


def committed(project):
    """The mode, hash and name of each file but the requirements, which say where corpusmill came from."""
    assert run(project, "git", "status", "--porcelain").stdout == ""
    files = run(project, "git", "ls-files", "--stage").stdout.splitlines()
    return [line for line in files if not line.endswith("requirements.txt")]


def test_every_kind_of_install_gives_the_same_project_and_names_itself(repository, from_wheel, tmp_path):
    run(repository, sys.executable, "-m", "corpusmill", "init", tmp_path / "from_checkout", *RECIPE)
    expected = committed(tmp_path / "from_checkout")
    from_git = project_from(tmp_path / "git", f"git+{repository.as_uri()}")[0]
    assert committed(from_wheel[0]) == committed(from_git) == expected
    head = run(repository, "git", "rev-parse", "HEAD").stdout.strip()
    assert f"\ncorpusmill @ git+{repository.as_uri()}@{head}\n" in (from_git / "requirements.txt").read_text()
    assert re.search(r"\ncorpusmill @ file:.*\.whl\n", (from_wheel[0] / "requirements.txt").read_text())


def test_an_installed_project_builds_offline_what_it_was_asked_for(from_wheel, prose, tmp_path):
    project, variables = from_wheel
    variables = variables | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    write_jsonl(tmp_path / "mine/rows.jsonl", [{"text": text} for text in prose[:30]])
    run(
        tmp_path,
        project.parent / "environment/bin/corpusmill",
        "init",
        "p",
        *RECIPE,
        "--data",
        "mine",
        env=variables,
    )
    python, project = project.parent / "environment/bin/python", tmp_path / "p"
    output = run(project, python, "-m", "dvc", "repro", env=variables).stdout
    assert set(stages_run(output)) == {
        "check",
        "ingest@text",
        "held_out",
        "tokenizer",
        "shards@pretrain",
        "report",
    }
    run(project, python, "-m", "corpusmill", "verify", env=variables)
    assert (project / "data/shards/pretrain/val.bin").stat().st_size > 0
    registered = YAML(typ="safe").load(project / "dvc.yaml")["artifacts"].values()
    assert all((project / artifact["path"]).exists() and artifact["desc"] for artifact in registered)
