import pytest

from stages import vocab_bundle
from tests.helpers import make_snapshot, write_params


def _build(folder, texts, **settings):
    make_snapshot(folder / "data/raw/speeches", texts)
    write_params(folder, {f"vocab_bundle.{key}": value for key, value in settings.items()})
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        vocab_bundle.main()
    return folder / "data/vocab_bundle"


@pytest.fixture(scope="session")
def build():
    """Run the stage on texts in a project folder, and return the bundle's folder."""
    return _build


@pytest.fixture(scope="session")
def bundle_folder(tmp_path_factory, prose):
    return _build(tmp_path_factory.mktemp("bundle"), prose[:100], vocab_size=500)
