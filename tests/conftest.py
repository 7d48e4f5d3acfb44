import os
import shutil
import sys
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

from corpusmill import cli
from corpusmill.core.files import atomic_folder
from tests import helpers, projects, tiny_models

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

os.environ |= {"DVC_NO_ANALYTICS": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
os.environ["CORPUSMILL_MEMO"] = "off"  # Remembered work could hide a fault, or outlast a patch.
os.environ.pop("CORPUSMILL_RAY_ADDRESS", None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of some thousand processes compiles the package

# `make quick` runs these files and folders, which reach every part of the package. All else is slow.
QUICK = [
    Path(__file__).parent / name
    for name in (
        "artifacts/test_streams.py",
        "ascii/test_stage.py",
        "chat/test_packing.py",
        "chat/test_sets.py",
        "core",
        "curate/test_gopher.py",
        "curate/test_stage.py",
        "evaluate/test_ngram_model.py",
        "export",
        "hub/test_pin.py",
        "inspect/diff/test_rows.py",
        "inspect/report/test_overlap.py",
        "mix/test_settings.py",
        "pipeline/test_settings.py",
        "readers/test_folders.py",
        "released/test_offered.py",
        "sharing/test_extras.py",
        "test_api.py",
        "test_docs.py",
        "tokens/test_split_words.py",
        "verify/test_artifacts.py",
    )
]
SLOW_FIXTURES = {"built"}  # a whole build


def is_quick(path):
    return any(path.is_relative_to(quick) for quick in QUICK)


def pytest_ignore_collect(collection_path, config):
    """Spare `make quick` the imports of the files that it would leave out."""
    if config.option.markexpr == "not slow" and collection_path.is_file() and not is_quick(collection_path):
        return True
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if not is_quick(item.path) or SLOW_FIXTURES & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def gpt2():
    """The folder of GPT-2's tokenizer."""
    return helpers.download_tokenizer("openai-community/gpt2", helpers.GPT2_REVISION)


@pytest.fixture(scope="session")
def prose():
    """600 real documents of 1,000 characters or more."""
    return helpers.speech_paragraphs(600)


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """The folder of the tiny chat model. Read it only: all test processes share it."""
    root = tmp_path_factory.getbasetemp()
    folder = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "chat_model"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with atomic_folder(folder) as unfinished:
                tiny_models.save_chat_model(unfinished)
    return folder


@pytest.fixture
def small_pieces(monkeypatch):
    """Snapshots written in this test have pieces of 20 kB, so that a few documents span several."""
    monkeypatch.setattr("corpusmill.core.snapshots.PIECE_BYTES", 20_000)


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """The default recipe, built and committed. Read it only: all test processes share it."""
    root = tmp_path_factory.getbasetemp()
    folder = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "built"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            with atomic_folder(folder) as unfinished:
                projects.copy_project(unfinished)
                helpers.run(unfinished, "python", "-m", "corpusmill", "build")
                projects.commit(unfinished, "Build")
    return folder


@pytest.fixture
def project(built, tmp_path):
    """A copy of `built` that the test may change."""
    return shutil.copytree(built, tmp_path / "project", symlinks=True)


@pytest.fixture
def workspace(tmp_path, monkeypatch, gpt2):
    """The current folder, empty but for GPT-2's tokenizer, for stages that run in this process."""
    shutil.copytree(gpt2, tmp_path / "data" / "pretrained" / "gpt2")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def loopback_only(monkeypatch, tmp_path):
    """No real keys, proxy or cloud metadata service can come into play."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "GCE_", "FSSPEC_", "DVC_STUDIO")) or name.lower().endswith(
            "_proxy"
        ):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_GCE_CHECK", "true")
    (tmp_path / "empty").touch()
    monkeypatch.setenv("NETRC", str(tmp_path / "empty"))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "empty"))
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(tmp_path / "empty"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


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
