import sys
from pathlib import Path

import pytest

from corpusmill import cli


@pytest.fixture
def command(monkeypatch, capsys):
    """Run `corpusmill ...` in this process. Give its output, or its error."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["corpusmill", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        return stop.value.code or " ".join(capsys.readouterr().out.split())

    return run


@pytest.fixture
def new_project(tmp_path, monkeypatch, command):
    """Make a small project with these settings, and go there."""

    def make(settings):
        command("init", tmp_path / "p")
        monkeypatch.chdir(tmp_path / "p")
        Path("params.yaml").write_text(settings)
        assert command("sync").startswith("dvc.yaml")
        return tmp_path / "p"

    return make
