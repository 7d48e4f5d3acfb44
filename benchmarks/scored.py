"""The search for scored text: `shards` with held-out documents, beside the last release's and beside none."""

import shutil
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from benchmarks.harness import ROOT, Run, agree, released_stage, report, stage
from benchmarks.inputs import GPT2, Inputs
from benchmarks.steps import bare_project
from corpusmill.core import layout
from corpusmill.core.files import read_json, require

MEGABYTES = 600
HELD_OUT_DOCUMENTS = (200, 20_000)

_METRICS = layout.metrics_path("shards", "text")
_Stage = Callable[..., Run]


def run(inputs: Inputs) -> None:
    text, size = inputs.text(MEGABYTES), MEGABYTES * inputs.scale
    ours, theirs = inputs.work / f"scored-{text.name}", inputs.work / f"released-{text.name}"
    for folder, run_stage in ((ours, stage), (theirs, released_stage)):
        if not (folder / layout.snapshot_path("text")).exists():
            shutil.copytree(require(ROOT / GPT2), folder / GPT2, dirs_exist_ok=True)
            run_stage(_project(folder, text, 0), "ingest", "text")
    plain = _shards(_project(ours, text, 0), stage, size)
    documents = read_json(ours / _METRICS)["read"]
    for asked in HELD_OUT_DOCUMENTS:
        count = min(asked, documents // 4)
        (ours / layout.HELD_OUT_RECORD).unlink(missing_ok=True)
        chosen = stage(_project(ours, text, count), "held_out")
        chosen_before = released_stage(_project(theirs, text, count), "held_out")
        searched, before = _shards(ours, stage, size), _shards(theirs, released_stage, size)
        agree(read_json(ours / _METRICS)["dropped"]["held_out"] >= count, "the held-out documents")
        task = f"`shards`, {size:,.0f} MB with {count:,} held-out documents"
        report(task, searched, "0.2.0", before)
        report(task, searched, "none held out", plain)
        report(f"`held_out`, {count:,} documents of {size:,.0f} MB", chosen, "0.2.0", chosen_before)


def _project(folder: Path, text: Path, held_out: int) -> Path:
    sections = {
        "sources": {"local": {"text": {"path": text}}},
        "pretrained": {"gpt2": {"repo": "openai-community/gpt2"}},
        "shards": {"text": {"source": "text", "tokenizer": GPT2}},
    }
    return bare_project(folder, **sections, **({"held_out": {"text": held_out}} if held_out else {}))


def _shards(folder: Path, run_stage: _Stage, megabytes: float) -> Run:
    shutil.rmtree(folder / layout.shards_path("text"), ignore_errors=True)
    return replace(run_stage(folder, "shards", "text"), megabytes=megabytes)
