import pytest

from tests.released.frozen import unpack


@pytest.fixture
def released(tmp_path, monkeypatch, gpt2):
    """The project that the release built, as the current folder."""
    monkeypatch.chdir(unpack(tmp_path, gpt2))
    return tmp_path
