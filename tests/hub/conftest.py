import ssl

import pytest

from corpusmill.core import layout
from corpusmill.core.snapshots import open_snapshot
from stages import fetch as fetch_stage
from tests.helpers import write_params
from tests.hub.standin import StandInHub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A stand-in Hub that this process's clients use, with empty caches and a project to work in."""
    import datasets
    from huggingface_hub import HfFileSystem, constants, file_download

    with StandInHub() as hub:
        hub.home = tmp_path / "huggingface"
        for name, value in hub.environment(hub.home).items():
            monkeypatch.setenv(name, value)
        # The libraries read those variables once, when they are imported.
        for module, name, value in [
            (constants, "ENDPOINT", hub.url),
            (constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}"),
            (constants, "HF_HUB_CACHE", str(hub.home / "hub")),
            (constants, "HF_ASSETS_CACHE", str(hub.home / "assets")),
            (constants, "HF_TOKEN_PATH", str(hub.home / "token")),
            (constants, "HF_HUB_OFFLINE", False),
            (datasets.config, "HF_ENDPOINT", hub.url),
            (datasets.config, "HUB_DATASETS_URL", hub.url + "/datasets/{repo_id}/resolve/{revision}/{path}"),
            (datasets.config, "HF_HUB_OFFLINE", False),
        ]:
            monkeypatch.setattr(module, name, value)
        # Before 1.0, huggingface_hub keeps a copy of the template here.
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE
        monkeypatch.setattr(file_download, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr("corpusmill.readers.retries.FIRST_WAIT", 0.0001)
        # The stand-in speaks plain HTTP, and loading certificates would be most of a fetch's time.
        monkeypatch.setattr(ssl.SSLContext, "load_verify_locations", lambda *_, **__: None)
        (tmp_path / "project").mkdir()
        monkeypatch.chdir(tmp_path / "project")
        yield hub
    HfFileSystem.clear_instance_cache()


@pytest.fixture
def fetch(hub, tmp_path):
    """Run `fetch@web` with these settings, and return its snapshot."""

    def run(dataset="acme/web", **settings):
        write_params(tmp_path / "project", {"sources.hub": {"web": {"dataset": dataset, **settings}}})
        fetch_stage.main("web")
        return open_snapshot(layout.snapshot_path("web"))

    return run
