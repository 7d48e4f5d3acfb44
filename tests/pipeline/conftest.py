from pathlib import Path

import pytest


@pytest.fixture
def command(command):
    """Here it gives only the error, or else the output on one line."""

    def run(*arguments):
        status, output, _ = command(*arguments)
        return status or " ".join(output.split())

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
