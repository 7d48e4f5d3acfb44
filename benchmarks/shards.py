"""The `shards` stage, beside other tools that encode the same parquet files."""

import shutil
from dataclasses import replace

import numpy as np

from benchmarks.harness import agree, peer, project, report, stage
from benchmarks.inputs import Inputs
from corpusmill.core.snapshots import open_snapshot

MEGABYTES = 1700
SNAPSHOT = "data/raw/speeches"
TOKENIZER = "data/pretrained/gpt2/tokenizer.json"
# The slow peers do a part of the text, and their time is scaled up.
PEERS = {"tiktoken": ("tiktoken", 1 / 4), "datatrove": ("datatrove's `DocumentTokenizer`", 1 / 12)}


def run(inputs: Inputs) -> None:
    folder = inputs.snapshot(MEGABYTES)
    project(folder, {"shards.pretrain": {"source": "speeches", "tokenizer": "data/pretrained/gpt2"}})
    shutil.rmtree(folder / "data/shards", ignore_errors=True)  # as DVC does before a stage
    ours = stage(folder, "shards", "pretrain")
    tokens = np.memmap(folder / "data/shards/pretrain/train.bin", np.uint16, "r")
    task = f"`shards`, {MEGABYTES * inputs.scale:,.0f} MB to {len(tokens) / 1e6:.0f} million tokens"

    theirs = peer(folder, "encode_all", "gigatoken", SNAPSHOT, TOKENIZER, "theirs")
    agree(int(theirs.output) == len(tokens), "gigatoken's count of tokens")
    report(task, ours, "gigatoken, writing nothing", theirs)

    pieces = open_snapshot(folder / SNAPSHOT).pieces
    for tool, (name, share) in PEERS.items():
        shutil.rmtree(folder / "theirs")
        (folder / "theirs/part").mkdir(parents=True)
        for piece in pieces[: int(len(pieces) * share) + 1]:
            shutil.copy(piece.path, folder / "theirs/part")
        theirs = peer(folder, "encode_all", tool, "theirs/part", TOKENIZER, "theirs")
        part = np.memmap(folder / "theirs/tokens.bin", np.uint16, "r")
        agree(np.array_equal(part, tokens[: len(part)]), f"the tokens of {tool}")
        whole = replace(theirs, seconds=theirs.seconds * len(tokens) / len(part))
        report(task, ours, f"{name} (timed on {len(part) / len(tokens):.0%}, scaled up)", whole)
