"""The search for scored text: `shards` with held-out documents, beside none."""

import shutil
from dataclasses import replace
from pathlib import Path

from benchmarks.harness import ROOT, Run, agree, report, stage
from benchmarks.inputs import GPT2, Inputs
from benchmarks.steps import bare_project
from corpusmill.core import layout
from corpusmill.core.files import read_json, require

MEGABYTES = 150
HELD_OUT_DOCUMENTS = (200, 5000)

_METRICS = layout.metrics_path("shards", "text")


def run(inputs: Inputs) -> None:
    text, size = inputs.text(MEGABYTES), MEGABYTES * inputs.scale
    folder = inputs.work / f"scored-{text.name}"
    if not (folder / layout.snapshot_path("text")).exists():
        shutil.copytree(require(ROOT / GPT2), folder / GPT2, dirs_exist_ok=True)
        stage(_project(folder, text, 0), "ingest", "text")
    plain = _shards(_project(folder, text, 0), size)
    documents = read_json(folder / _METRICS)["read"]
    for asked in HELD_OUT_DOCUMENTS:
        count = min(asked, documents // 4)
        (folder / layout.HELD_OUT_RECORD).unlink(missing_ok=True)
        chosen, searched = stage(_project(folder, text, count), "held_out"), _shards(folder, size)
        agree(read_json(folder / _METRICS)["dropped"]["held_out"] >= count, "the held-out documents")
        report(
            f"`shards`, {size:,.0f} MB with {count:,} held-out documents", searched, "none held out", plain
        )
        report(f"`held_out`, {count:,} documents of {size:,.0f} MB", chosen)


def _project(folder: Path, text: Path, held_out: int) -> Path:
    sections = {
        "sources": {"local": {"text": {"path": text}}},
        "pretrained": {"gpt2": {"repo": "openai-community/gpt2"}},
        "shards": {"text": {"source": "text", "tokenizer": GPT2}},
    }
    return bare_project(folder, **sections, **({"held_out": {"text": held_out}} if held_out else {}))


def _shards(folder: Path, megabytes: float) -> Run:
    shutil.rmtree(folder / layout.shards_path("text"), ignore_errors=True)
    return replace(stage(folder, "shards", "text"), megabytes=megabytes)
