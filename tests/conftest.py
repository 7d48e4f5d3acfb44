import os

import pytest
from hypothesis import HealthCheck, settings

from tests import helpers

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

os.environ |= {"DVC_NO_ANALYTICS": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
os.environ.pop("CORPUSMILL_RAY_ADDRESS", None)


@pytest.fixture(scope="session")
def gpt2():
    """The folder of GPT-2's tokenizer."""
    return helpers.download_tokenizer("openai-community/gpt2", helpers.GPT2_REVISION)


@pytest.fixture(scope="session")
def prose():
    """600 real documents of 1,000 characters or more."""
    return helpers.speech_paragraphs(600)


@pytest.fixture
def small_pieces(monkeypatch):
    """Snapshots written in this test have pieces of 20 kB, so that a few documents span several."""
    monkeypatch.setattr("corpusmill.core.snapshots.PIECE_BYTES", 20_000)
