"""The `shards` stage, beside other tools that encode the same parquet files, and its memory on hard text."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.hard_text import HARD_TEXTS
from benchmarks.harness import ROOT, Run, agree, peer, project, report, stage
from benchmarks.inputs import GPT2, Inputs
from corpusmill.core.arrays import Ids
from corpusmill.core.files import read_json
from corpusmill.core.snapshots import open_snapshot
from corpusmill.hub.models import download_tokenizer
from corpusmill.settings.tokenizers import PretrainedSettings

MEGABYTES = 1700
SNAPSHOT, SHARDS = "data/raw/speeches", "data/shards/pretrain"
PUBLISHED = {"SmolLM2": "HuggingFaceTB/SmolLM2-135M", "SmolLM3": "HuggingFaceTB/SmolLM3-3B"}
# Each slow peer's name, and how many of the snapshot's files it encodes.
SLOW_PEERS = {
    "tiktoken": ("tiktoken", 4),
    "datatrove": ("datatrove's `DocumentTokenizer`", 2),
    "tokenizers": ("`tokenizers`' `encode_batch_fast` alone", 2),
}


def run(inputs: Inputs) -> None:
    folder, size = inputs.snapshot(MEGABYTES), f"{MEGABYTES * inputs.scale:,.0f} MB"
    ours = _shards(folder, GPT2)
    task = f"`shards`, {size} to {len(_tokens(folder)) / 1e6:.0f} million tokens"
    theirs = peer(folder, "encode_all", "gigatoken", SNAPSHOT, f"{GPT2}/tokenizer.json", "theirs")
    agree(int(theirs.output) == len(_tokens(folder)), "gigatoken's count of tokens")
    report(task, ours, "gigatoken, writing nothing", theirs)
    for tool in ("tiktoken", "datatrove"):
        _beside_slow_peer(folder, task, ours, tool, GPT2)

    for name, repo in PUBLISHED.items():
        if not (folder / name).exists():
            download_tokenizer(PretrainedSettings(repo=repo).at(name), folder / name)
        task = f"`shards`, {size} with {name}'s tokenizer"
        _beside_slow_peer(folder, task, _shards(folder, name, "megatron"), "tokenizers", name)
    shutil.rmtree(folder / SHARDS)

    for kind in HARD_TEXTS:
        _hard_text(inputs, kind)


def _shards(folder: Path, tokenizer: str, format: str = "nanogpt") -> Run:
    project(folder, {"shards.pretrain": {"source": "speeches", "tokenizer": tokenizer, "format": format}})
    (folder / "set_aside.json").unlink(missing_ok=True)  # The peers leave nothing out.
    shutil.rmtree(folder / SHARDS, ignore_errors=True)  # as DVC does before a stage
    return stage(folder, "shards", "pretrain")


def _tokens(folder: Path) -> Ids:
    return np.memmap(folder / SHARDS / "train.bin", read_json(folder / SHARDS / "shards.json")["dtype"], "r")


def _beside_slow_peer(folder: Path, task: str, ours: Run, tool: str, tokenizer: str) -> None:
    """The peer times itself, so that its start-up is not scaled up with its work."""
    name, files = SLOW_PEERS[tool]
    shutil.rmtree(folder / "theirs", ignore_errors=True)
    (folder / "theirs/part").mkdir(parents=True)
    for piece in open_snapshot(folder / SNAPSHOT).pieces[:files]:
        shutil.copy(piece.path, folder / "theirs/part")
    theirs = peer(folder, "encode_all", tool, "theirs/part", f"{tokenizer}/tokenizer.json", "theirs")
    tokens = _tokens(folder)
    part = np.fromfile(folder / "theirs/tokens.bin", "<i4" if tool == "tokenizers" else "<u2")
    same = np.where(part == -1, tokens[-1], part) == tokens[: len(part)]  # -1 stands for the delimiter
    agree(len(part) > 0 and bool(same.all()), f"the tokens of {tool}")
    theirs = replace(theirs, seconds=float(theirs.output.split()[-1]))
    report(task, ours, f"{name}, without start-up", theirs, part=len(part) / len(tokens))


def _hard_text(inputs: Inputs, kind: str) -> None:
    make, megabytes = HARD_TEXTS[kind]
    size = int(megabytes * min(1, inputs.scale) * 1e6)
    folder = inputs.work / f"{make.__name__}-{size}"
    if not (folder / SNAPSHOT).exists():
        project(folder, {"sources.local.speeches": {"path": "text.parquet"}})
        pq.write_table(pa.table({"text": make(size)}), folder / "text.parquet", row_group_size=1000)
        shutil.copytree(ROOT / GPT2, folder / GPT2, dirs_exist_ok=True)
        stage(folder, "ingest", "speeches")
    report(f"`shards`, {size / 1e6:.0f} MB of {kind}", _shards(folder, GPT2))
