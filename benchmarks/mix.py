"""Three sources to mixed shards, beside plain shards of that size and `datasets.interleave_datasets`."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness import Run, agree, peer, project, report, stage, total
from benchmarks.inputs import GPT2, Inputs
from corpusmill.core.arrays import to_arrow
from corpusmill.core.documents import Tally
from corpusmill.core.origins import read_origins
from corpusmill.core.snapshots import open_snapshot, write_snapshot

MEGABYTES = 1700
TOKENS = 300_000_000
WEIGHTS = {"first": 0.7, "second": 0.2, "third": 0.1}
TENTHS = {"first": range(6), "second": range(6, 9), "third": range(9, 10)}  # of the documents
PEER_SHARE = 1 / 100  # of the tokens


def run(inputs: Inputs) -> None:
    folder, tokens = inputs.snapshot(MEGABYTES), int(TOKENS * inputs.scale)
    _split(folder)
    blend = {"sources": WEIGHTS, "tokenizer": GPT2, "tokens": tokens}
    settings: dict[str, Any] = {f"sources.local.{name}": {"path": "params.yaml"} for name in WEIGHTS}
    settings["sources.mixed"] = {"blend": blend}
    settings["shards"] = {
        "plain": {"source": "speeches", "tokenizer": GPT2, "train_tokens": tokens},
        "mixed": {"source": "blend", "tokenizer": GPT2},
    }
    project(folder, settings)
    ours, plain = _mixed_shards(folder), _shards(folder, "plain")
    task = f"`mix` and `shards`, {tokens / 1e6:.0f} million tokens from three sources"
    report(task, ours, "plain `shards` of that size", plain)

    origins, _ = read_origins(folder / "data/origins/shards/mixed.parquet")
    counts = {
        row["source"]: row["tokens_sum"]
        for row in origins.group_by("source").aggregate([("tokens", "sum")]).to_pylist()
    }
    agree(all(abs(counts[name] / tokens - share) < 0.005 for name, share in WEIGHTS.items()), "the shares")

    sources = (f"data/raw/{name}={weight}" for name, weight in WEIGHTS.items())
    theirs = peer(folder, "interleave", GPT2, int(tokens * PEER_SHARE), *sources)
    written, seconds = map(float, theirs.output.split())
    beside = "`datasets.interleave_datasets` and a fast tokenizer, without start-up"
    report(task, ours, beside, replace(theirs, seconds=seconds), part=written / tokens)


def _split(folder: Path) -> None:
    """Deal the documents of `speeches` out to three sources."""
    pieces = open_snapshot(folder / "data/raw/speeches").pieces
    for name, tenths in TENTHS.items():
        if not (folder / "data/raw" / name).exists():
            rows = [np.flatnonzero(np.isin(np.arange(piece.documents) % 10, tenths)) for piece in pieces]
            tables = (piece.read().take(to_arrow(own)) for piece, own in zip(pieces, rows, strict=True))
            write_snapshot(
                folder / "data/raw" / name,
                tables,
                tally=Tally(read=sum(map(len, rows))),
                about={},
                setting=name,
            )


def _shards(folder: Path, name: str) -> Run:
    shutil.rmtree(folder / "data/shards" / name, ignore_errors=True)  # as DVC does before a stage
    return stage(folder, "shards", name)


def _mixed_shards(folder: Path) -> Run:
    shutil.rmtree(folder / "data/raw/blend", ignore_errors=True)
    return total(stage(folder, "mix", "blend"), _shards(folder, "mixed"))
