import pytest

from tests.released.frozen import FIRST, RELEASES, unpack


@pytest.fixture(params=RELEASES)
def release(request):
    return request.param


@pytest.fixture
def released(release, request, tmp_path, monkeypatch):
    """The project that the release built, as the current folder."""
    gpt2 = request.getfixturevalue("gpt2") if release == FIRST else None
    monkeypatch.chdir(unpack(tmp_path / "released", gpt2, release))
    return tmp_path / "released"
