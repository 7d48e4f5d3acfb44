"""The `shards` stage, beside other tools that encode the same parquet files."""

import shutil
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import ROOT, agree, peer, project, report, stage
from benchmarks.inputs import GPT2, Inputs
from corpusmill.core.arrays import texts_from
from corpusmill.core.snapshots import open_snapshot

MEGABYTES = 1700
NEW_WORDS = 20_000_000
SNAPSHOT = "data/raw/speeches"
TOKENIZER = "data/pretrained/gpt2/tokenizer.json"
# The slow peers do a part of the text, and their time is scaled up.
PEERS = {"tiktoken": ("tiktoken", 1 / 4), "datatrove": ("datatrove's `DocumentTokenizer`", 1 / 12)}


def _new_words(inputs: Inputs) -> None:
    """Copies of a text bring no new words, so they never fill gigatoken's cache. These words all differ."""
    count = int(NEW_WORDS * inputs.scale) // 1000 * 1000
    letters = np.random.default_rng(0).integers(ord("a"), ord("z") + 1, (count, 9), np.uint8)
    letters[:, 0] = ord(" ")
    shards = {"source": "speeches", "tokenizer": GPT2}
    changes = {"sources.local.speeches": {"path": "words.parquet"}, "shards.pretrain": shards}
    folder = project(inputs.work / "new-words", changes)
    texts = texts_from(letters.ravel(), np.arange(0, letters.size + 1, 9000))
    pq.write_table(pa.table({"text": texts}), folder / "words.parquet", row_group_size=1000)
    shutil.copytree(ROOT / GPT2, folder / GPT2, dirs_exist_ok=True)
    stage(folder, "ingest", "speeches")
    ours = stage(folder, "shards", "pretrain")
    theirs = peer(folder, "encode_all", "gigatoken", SNAPSHOT, TOKENIZER, "theirs")
    tokens = (folder / "data/shards/pretrain/train.bin").stat().st_size // 2
    agree(int(theirs.output) == tokens, "gigatoken's count of tokens")
    report(f"`shards`, {count / 1e6:.0f} million distinct words", ours, "gigatoken, writing nothing", theirs)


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

    _new_words(inputs)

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
