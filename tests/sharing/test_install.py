"""Install the package outside the checkout, as users do, and make a project with it."""

import os
import shutil
import sys
import sysconfig
import venv

import pytest
from ruamel.yaml import YAML

from tests.helpers import ROOT, folder_bytes, run
from tests.projects import commit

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
    run(folder, python.with_name("corpusmill"), "init", "project", env=variables)
    return folder / "project", variables


@pytest.fixture(scope="module")
def from_wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    # With no other option, `build` makes the wheel from the sdist, so both must be whole.
    run(folder, sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, repository)
    return project_from(folder, *folder.glob("*.whl"))


def committed(project):
    """The mode, hash and name of each file."""
    assert run(project, "git", "status", "--porcelain").stdout == ""
    return run(project, "git", "ls-files", "--stage").stdout.splitlines()


def test_every_kind_of_install_gives_the_same_project(repository, from_wheel, tmp_path):
    run(repository, sys.executable, "-m", "corpusmill", "init", tmp_path / "from_checkout")
    expected = committed(tmp_path / "from_checkout")
    assert committed(from_wheel[0]) == expected
    assert committed(project_from(tmp_path / "git", f"git+{repository.as_uri()}")[0]) == expected
    # A project installs too, even one whose owner has deleted our tests.
    own = shutil.copytree(from_wheel[0], tmp_path / "editable" / "own")
    shutil.rmtree(own / "tests")
    without_tests = [line for line in expected if "\ttests/" not in line]
    assert committed(project_from(own.parent, "--editable", own)[0]) == without_tests


def test_an_installed_project_builds_the_same_bytes_as_the_checkout(from_wheel, built, tmp_path):
    project, variables = from_wheel
    project = shutil.copytree(project, tmp_path / "project")
    run(project, sys.executable, "-m", "dvc", "repro", env=variables)
    for folder in ("data", "metrics"):
        ours, theirs = folder_bytes(project / folder), folder_bytes(built / folder)
        assert [name for name in ours | theirs if ours.get(name) != theirs.get(name)] == []
    registered = YAML(typ="safe").load(project / "dvc.yaml")["artifacts"].values()
    assert all((project / artifact["path"]).exists() and artifact["desc"] for artifact in registered)
