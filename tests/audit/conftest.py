import shutil
import sys

import pytest

from corpusmill import cli
from tests.audit.small import make_project


@pytest.fixture(scope="session")
def small_built(tmp_path_factory, prose, gpt2):
    return make_project(tmp_path_factory.mktemp("small"), prose, gpt2)


@pytest.fixture
def small(small_built, tmp_path, monkeypatch):
    """A copy of the small project, as the working directory."""
    folder = shutil.copytree(small_built, tmp_path / "small")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture
def command(monkeypatch, capsys):
    """Run `corpusmill ...` in this process. Give its status or error message, its output and its warnings."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["corpusmill", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code, *capsys.readouterr()

    return run
