"""Opening artifacts gives what NumPy and torch give."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from corpusmill.artifacts.open import TokenSplit, open_artifact
from corpusmill.core.errors import CorpusmillError

ROWS = np.arange(60).reshape(5, 12)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("rows", [ROWS, ROWS.astype(">u2"), np.asfortranarray(ROWS)])
def test_windows_however_saved(tmp_path, save, rows):
    save(tmp_path / "rows.npz", first=np.zeros(3), tokens=rows)
    contents = open_artifact(tmp_path / "rows.npz")
    assert contents.splits["train"].read().reshape(-1, contents.seq_len).tolist() == ROWS.tolist()


@pytest.mark.parametrize("part", [slice(None), slice(9), slice(7, None), slice(None, None, 2)])
@pytest.mark.parametrize(
    ("dtype", "zipped"),
    [(torch.int32, True), (torch.int64, True), (torch.uint16, True), (torch.int32, False)],
)
def test_streams_however_saved(tmp_path, zipped, part, dtype):
    tensor = torch.arange(40).to(dtype)[part]
    torch.save(tensor, tmp_path / "ids.pt", _use_new_zipfile_serialization=zipped)
    assert open_artifact(tmp_path / "ids.pt").splits["train"].read().tolist() == tensor.tolist()


@pytest.mark.parametrize("value", [torch.zeros(4), torch.zeros(2, 2, dtype=torch.int32), {"a": 1}])
def test_other_contents_are_refused(tmp_path, value):
    torch.save(value, tmp_path / "ids.pt")
    with pytest.raises(CorpusmillError, match="can't be read"):
        open_artifact(tmp_path / "ids.pt")


@given(
    st.lists(st.lists(st.integers(1, 9), max_size=12), min_size=1),
    st.lists(st.integers(0, 40)),
    st.integers(1, 30),
    st.booleans(),
)
def test_batches_hold_whole_documents_across_files(texts, cuts, size, delimiter_first):
    documents = [[0, *text] if delimiter_first else [*text, 0] for text in texts]
    files = tuple(np.split(np.concatenate(documents), sorted(cuts)))
    offsets = np.cumsum([0, *map(len, documents)])
    for split in (TokenSplit(files, delimiter_first=delimiter_first), TokenSplit(files, offsets)):
        assert [row for batch in split.batches(0, size) for row in batch.to_lists()] == documents
