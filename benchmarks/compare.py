"""`compare` and `tune` at 5 million tokens, beside building shards of the same sources."""

import shutil
import sys
from pathlib import Path

import numpy as np

from benchmarks.harness import ROOT, Run, measure, report, stage, total
from benchmarks.inputs import GPT2, Inputs
from benchmarks.proxy.projects import start_project, texts_of
from benchmarks.proxy.texts import write_texts
from corpusmill.core.files import require

TOKENS = 5_000_000
SOURCES = ("a", "b", "c", "d", "e", "f")
_MEGABYTES_EACH = 30
_HELD_OUT = 200


def run(inputs: Inputs) -> None:
    tokens, folder = int(TOKENS * inputs.scale), inputs.work / "compare"
    files = {name: folder / f"{name}.parquet" for name in SOURCES}
    if not folder.exists():
        texts = texts_of(inputs.snapshot(len(SOURCES) * _MEGABYTES_EACH), "speeches")
        for path, rows in zip(files.values(), np.array_split(range(len(texts)), len(files)), strict=True):
            write_texts(path, texts[rows[0] : rows[-1] + 1])
    mix = {"sources": dict.fromkeys(SOURCES, 1), "tokenizer": GPT2, "tokens": tokens}
    shards = {name: {"source": name, "tokenizer": GPT2, "train_tokens": tokens} for name in SOURCES}
    shutil.copytree(require(ROOT / GPT2), folder / GPT2, dirs_exist_ok=True)
    start_project(
        folder,
        files,
        sources={"mixed": {"blend": mix}},
        shards=shards,
        held_out=dict.fromkeys("ab", _HELD_OUT),
    )
    stage(folder, "held_out")

    built = [stage(folder, "shards", name) for name in SOURCES]
    size, beside = f"{tokens / 1e6:g} million tokens", "`shards` of each, as large"
    compared = _command(folder, "compare", "a", "b", "--tokens", str(tokens))
    report(f"`compare`, two sources, {size}", compared, beside, total(*built[:2]))
    report(f"`tune`, six sources, {size}", _command(folder, "tune", "blend"), beside, total(*built))


def _command(folder: Path, *arguments: str) -> Run:
    return measure(folder, sys.executable, "-m", "corpusmill", *arguments)
