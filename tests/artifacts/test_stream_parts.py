"""Streams that pass through files in parts equal those that are built whole in memory."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from corpusmill.artifacts import stream_order, streams
from corpusmill.artifacts.streams import SeenDigests, StreamPart, TokenStream, split_parts
from corpusmill.core import layout
from corpusmill.core.arrays import Ragged, permutation
from corpusmill.core.origins import write_origins
from corpusmill.settings.artifacts import QualitySettings
from corpusmill.tokens.tokenizer import Tokenizer

END = 0


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(stream_order, "_LEAST_BUCKET_BYTES", 64)
    monkeypatch.setattr(stream_order, "_LEAST_WRITE_BYTES", 50)
    monkeypatch.setattr(streams, "PART_TOKENS", 7)
    monkeypatch.setattr(streams, "BLOCK_TOKENS", 5)


def joined(parts):
    parts = list(parts)
    origins = pa.concat_tables([part.origins for part in parts])
    return StreamPart(Ragged.concatenate([part.documents for part in parts]), origins)


def shuffled_in_memory(whole, seed):
    """Reorder whole documents, and put the unfinished one last if there is only one."""
    order = permutation(len(whole.documents), seed, "quality")
    unfinished = np.array([row[-1] != END for row in whole.documents.to_lists()])[order]
    return whole.take(order[np.argsort(unfinished, kind="stable")] if unfinished.sum() == 1 else order)


@given(st.integers(1, 2000), st.integers(0, 2**62))
def test_tokens_get_the_order_of_randperm(count, seed):
    expected = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    assert stream_order.token_permutation(count, seed).tolist() == expected.tolist()


@pytest.mark.parametrize("count", [1, 8, 9, 3000])
def test_very_many_tokens_get_the_order_of_randperms_other_method(monkeypatch, count):
    """torch itself would take gigabytes to show it, so its generator drives a plain loop."""
    monkeypatch.setattr(stream_order, "MANY_TOKENS", 0)
    draws = torch.empty(count, dtype=torch.int64).random_(-(2**63), None, generator=torch.manual_seed(5))
    order = list(range(count))
    for place, draw in enumerate(draws.numpy().view(np.uint64).tolist()):
        partner = draw % (place + 1)
        order[place], order[partner] = order[partner], order[place]
    assert stream_order.token_permutation(count, 5).tolist() == order


@given(st.lists(st.integers(0, 9), min_size=1, max_size=80), st.integers(0, 9), st.integers(0, 3000))
def test_a_base_is_split_and_shuffled_as_if_whole(tokens, seed, size):
    parts = list(split_parts(np.array(tokens), END, "base.pt"))
    whole = joined(parts)
    ends = [place + 1 for place, token in enumerate(tokens) if token == END] or range(0, len(tokens), 5)
    assert whole.documents.offsets.tolist() == sorted({0, *ends, len(tokens)})
    assert whole.documents.ids.tolist() == tokens
    assert whole.origins["line"].to_pylist() == list(range(1, len(whole.documents) + 1))
    ours = joined(stream_order.shuffle_documents(TokenStream(iter(parts), size, {}), END, seed).parts)
    expected = shuffled_in_memory(whole, seed)
    assert ours.documents.to_lists() == expected.documents.to_lists()
    assert ours.origins == expected.origins


@given(st.lists(st.lists(st.binary(max_size=1), max_size=9), max_size=20))
def test_only_the_first_of_equal_digests_is_new(batches):
    seen, earlier = SeenDigests(), []
    for batch in batches:
        digests = [start.ljust(16, b"\0") for start in batch]
        expected = [digest not in earlier + digests[:row] for row, digest in enumerate(digests)]
        assert seen.add(digests).tolist() == expected
        earlier += digests


def test_origins_past_one_row_group_have_the_bytes_of_one_write(tmp_path, monkeypatch):
    monkeypatch.setattr(streams, "PART_TOKENS", 300_007)
    tokens = np.random.default_rng(0).integers(2, size=2 * streams.GROUP_ROWS + 50_000)
    parts = list(split_parts(tokens, END, "base.pt"))
    monkeypatch.chdir(tmp_path)
    tokenizer, settings = Tokenizer("", "bundle", "", b""), QualitySettings(sources={"a": 0}, seed=1)
    streams.save_stream(TokenStream(iter(parts), 0, {}), layout.QUALITY, tokenizer, settings)
    written = layout.origins_path(layout.QUALITY)
    origins = pa.concat_tables(part.origins for part in parts)
    assert len(origins) > streams.GROUP_ROWS
    write_origins(tmp_path / "whole.parquet", origins, **tokenizer.as_metrics(), shuffle="documents", seed=1)
    assert written.read_bytes() == (tmp_path / "whole.parquet").read_bytes()
    again = joined(streams.recorded_parts(tokens, written))
    assert again.origins == origins and np.array_equal(again.documents.ids, tokens)
