import shutil
from functools import cache

import pytest

from corpusmill.project import lock
from tests.verify import blended as blended_project
from tests.verify.small import make_project

_parse_lock = cache(lock.parse_lock)


@pytest.fixture(autouse=True)
def lock_parsed_once(monkeypatch):
    """YAML is slow, and most tests have the same dvc.lock."""
    monkeypatch.setattr(lock, "parse_lock", _parse_lock)


@pytest.fixture(scope="session")
def small_built(tmp_path_factory, prose, gpt2):
    return make_project(tmp_path_factory.mktemp("small"), prose, gpt2)


@pytest.fixture
def small(small_built, tmp_path, monkeypatch):
    """A copy of the small project, as the working directory."""
    folder = shutil.copytree(small_built, tmp_path / "small")
    monkeypatch.chdir(folder)
    return folder


@pytest.fixture(scope="session")
def blended_built(tmp_path_factory, prose):
    return blended_project.make_project(tmp_path_factory.mktemp("blended"), prose)


@pytest.fixture
def blended(blended_built, tmp_path, monkeypatch):
    """A copy of the project with `held_out` and a mix, as the working directory."""
    folder = shutil.copytree(blended_built, tmp_path / "blended")
    monkeypatch.chdir(folder)
    return folder
