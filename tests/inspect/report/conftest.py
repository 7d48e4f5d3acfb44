import pytest

from tests.inspect.report import tiny


@pytest.fixture(scope="session")
def reported(tmp_path_factory, prose, gpt2):
    """The small project with its report. Read it only."""
    folder = tiny.build(tmp_path_factory.mktemp("reported"), prose[:80], gpt2)
    tiny.run_stages(folder, "report")
    return folder
