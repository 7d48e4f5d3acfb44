import io
import pickle
import sys

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from corpusmill.artifacts.open import open_artifact
from corpusmill.artifacts.token_files import around_ids, write_stream, write_windows
from corpusmill.core.errors import CorpusmillError
from corpusmill.loaders import TokenDataset


@pytest.mark.parametrize("count", [1, 255, 256, 65_535, 65_536, *range(1000, 1016)])
def test_a_pt_has_the_bytes_of_torch_save(tmp_path, count):
    ids = np.random.default_rng(count).integers(200_000, size=count)
    write_stream(tmp_path / "a.pt", np.array_split(ids, 3))
    torch.save(torch.from_numpy(ids.astype(np.int32)), file := io.BytesIO())
    assert (tmp_path / "a.pt").read_bytes() == file.getvalue()
    assert torch.load(tmp_path / "a.pt", weights_only=True).tolist() == ids.tolist()


class Headers:
    """A file that keeps all but the ids."""

    def __init__(self):
        self.parts = [b""]

    def write(self, content):
        if len(content) > 10_000:
            self.parts.append(b"")
        else:
            self.parts[-1] += bytes(content)

    def seek(self, *_):
        self.parts.append(b"")

    def flush(self):
        pass


# Past 4 GB lie only the directory; the last member; the last two; the end of the ids. Then 2^31 ids.
@pytest.mark.parametrize("count", [2**30 - 220, 2**30 - 190, 2**30 - 1, 2**30, 2**31])
def test_a_pt_past_4_gb_has_the_headers_of_torch_save(count):
    with torch.serialization.skip_data():  # which takes the ids' CRC for 0, and touches no memory
        torch.save(torch.empty(count, dtype=torch.int32), file := Headers())
    assert list(around_ids(4 * count, 0)) == file.parts


@pytest.fixture
def stream(tmp_path):
    write_stream(tmp_path / "stream.pt", [np.arange(10_005)])
    return tmp_path / "stream.pt"


def test_two_ranks_get_each_block_once(stream):
    dataset = TokenDataset(stream, 100)
    assert len(pickle.dumps(dataset)) < 1000
    loaders = [DataLoader(dataset, 8, sampler=DistributedSampler(dataset, 2, rank)) for rank in (0, 1)]
    batches = [batch for loader in loaders for batch in loader]
    assert all(batch["labels"].equal(batch["input_ids"]) for batch in batches)
    blocks = torch.cat([batch["input_ids"] for batch in batches])
    assert blocks[blocks[:, 0].argsort()].equal(torch.arange(10_000).view(100, 100))
    assert dataset[-1]["input_ids"][0] == 9900


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("stream.pt", (8, "val"), "no split 'val'. It has: train"),
        ("stream.pt", (0,), "from 1 to 10005"),
        ("stream.pt", (10_006,), "from 1 to 10005"),
        ("rows.npz", (8,), "neither a folder of shards nor a .pt stream"),
        ("none", (8,), "does not exist"),
    ],
)
def test_a_wrong_argument_is_a_clear_error(stream, name, arguments, message):
    write_windows(stream.with_name("rows.npz"), np.ones((2, 8), np.int32))
    with pytest.raises(CorpusmillError, match=message):
        TokenDataset(stream.with_name(name), *arguments)


def test_a_stream_that_needs_torch_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    (tmp_path / "base.pt").write_bytes(b"no zip archive")
    with pytest.raises(CorpusmillError, match=r"corpusmill\[torch\]"):
        open_artifact(tmp_path / "base.pt")
