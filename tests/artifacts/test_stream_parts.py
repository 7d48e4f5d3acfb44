"""Streams that pass through files in parts equal those that are built whole in memory."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from corpusmill.artifacts import stream_order, streams
from corpusmill.artifacts import stream_order as token_shuffle
from corpusmill.artifacts.streams import SeenDigests, Stream, shuffle_stream, shuffled_documents, split_parts
from corpusmill.core import spool
from corpusmill.core.origins import write_origins
from corpusmill.tokens.tokenizer import Tokenizer

END = 0


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(spool, "LEAST_BUCKET_BYTES", 64)
    monkeypatch.setattr(spool, "_LEAST_WRITE_BYTES", 50)
    monkeypatch.setattr(streams, "PART_TOKENS", 7)
    monkeypatch.setattr(streams, "BLOCK_TOKENS", 5)


def shuffled_positions(count, seed):
    blocks = []
    with token_shuffle.token_shuffler(blocks.append, seed) as append:
        append(np.arange(count))
    return np.concatenate(blocks).tolist()


@given(st.integers(1, 2000), st.integers(0, 2**62))
def test_tokens_get_the_order_of_randperm(count, seed):
    assert shuffled_positions(count, seed) == stream_order.token_permutation(count, seed).tolist()


@pytest.mark.parametrize("count", [1, 8, 9, 3000])
def test_very_many_tokens_get_the_order_of_randperms_other_method(monkeypatch, count):
    """torch itself would take gigabytes to show it, so its generator drives a plain loop."""
    monkeypatch.setattr(token_shuffle, "MANY_TOKENS", 0)
    draws = torch.empty(count, dtype=torch.int64).random_(-(2**63), None, generator=torch.manual_seed(5))
    order = list(range(count))
    for place, draw in enumerate(draws.numpy().view(np.uint64).tolist()):
        partner = draw % (place + 1)
        order[place], order[partner] = order[partner], order[place]
    assert shuffled_positions(count, 5) == order


@given(st.lists(st.integers(0, 9), min_size=1, max_size=80), st.integers(0, 9), st.integers(0, 3000))
def test_a_base_is_split_and_shuffled_as_if_whole(tokens, seed, size):
    parts = list(split_parts(np.array(tokens), END, "base.pt"))
    whole = Stream.join(parts)
    ends = [place + 1 for place, token in enumerate(tokens) if token == END] or range(0, len(tokens), 5)
    assert whole.documents.offsets.tolist() == sorted({0, *ends, len(tokens)})
    assert whole.documents.ids.tolist() == tokens
    assert whole.origins["line"].to_pylist() == list(range(1, len(whole.documents) + 1))
    ours, expected = (
        Stream.join(list(shuffled_documents(parts, END, seed, size=size))),
        shuffle_stream(whole, END, seed),
    )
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
    tokens = np.random.default_rng(0).integers(2, size=2 * stream_order.GROUP_ROWS + 50_000)
    parts = list(split_parts(tokens, END, "base.pt"))
    paths = tmp_path / "a.pt", tmp_path / "a.parquet"
    stream_order.write_parts(*paths, parts, Tokenizer("", "bundle", "", b""), setting="", about={"seed": 1})
    origins = pa.concat_tables(part.origins for part in parts)
    assert len(origins) > stream_order.GROUP_ROWS
    write_origins(tmp_path / "whole.parquet", origins, seed=1)
    assert paths[1].read_bytes() == (tmp_path / "whole.parquet").read_bytes()
    again = Stream.join(list(stream_order.recorded_parts(tokens, paths[1])))
    assert again.origins == origins and np.array_equal(again.documents.ids, tokens)
