import argparse
import shutil

import pytest

from corpusmill.inspect import diff as command
from tests import projects
from tests.helpers import run
from tests.inspect.report import tiny


@pytest.fixture(scope="session")
def committed(tmp_path_factory, prose, gpt2):
    """The small project, with its data in the DVC cache and its lock file in git."""
    folder = tiny.build(projects.copy_project(tmp_path_factory.mktemp("committed")), prose[:80], gpt2)
    tiny.run_stages(folder, "report")
    stages = [
        "ingest",
        "curate",
        "tokenizer",
        "vocab_bundle",
        "holdout",
        "corpus",
        "communication",
        "quality",
    ]
    run(folder, "dvc", "commit", "--force", *stages, "sft", "shards", "report")
    projects.commit(folder, "Build")
    return folder


@pytest.fixture
def folder(committed, tmp_path, monkeypatch):
    monkeypatch.chdir(copy := shutil.copytree(committed, tmp_path / "project"))
    return copy


@pytest.fixture
def diff(folder, capsys):
    """Run the command in `folder`, and return each heading's lines. `.unchanged` has the other headings."""

    def sections(*arguments):
        parser = argparse.ArgumentParser()
        command.add_arguments(parser)
        capsys.readouterr()
        command.run(parser.parse_args(arguments))
        changed, _, unchanged = f"\n{capsys.readouterr().out}".partition("\nunchanged: ")
        blocks = (block.split("\n") for block in changed.strip().split("\n\n") if block)
        found = {heading: [line.strip() for line in lines] for heading, *lines in blocks}
        sections.unchanged = unchanged.replace(",", " ").split()
        return found

    return sections
