import pytest

from stages import communication, quality, tokenizer
from tests.helpers import make_snapshot, write_params

SMALL = {
    "steps": 2,
    "seeds": 2,
    "batch_size": 4,
    "context": 16,
    "width": 16,
    "layers": 1,
    "scored_bytes": 5000,
}
SETTINGS = {
    "tokenizer.vocab_size": 1000,
    "communication.tokenizer": "data/tokenizer",
    "communication.sources": {"speeches": 1},
    "quality.tokenizer": "data/tokenizer",
    "quality.sources": {"docs": 1},
}


@pytest.fixture
def streams(workspace, prose):
    """A small project whose two streams hold all of `speeches`."""
    make_snapshot(workspace / "data/raw/speeches", prose[:200])
    make_snapshot(workspace / "data/raw/docs", prose[200:210])
    write_params(workspace, SETTINGS)
    for stage in (tokenizer, communication, quality):
        stage.main()
    return workspace
