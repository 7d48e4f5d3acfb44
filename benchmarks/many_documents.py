"""The memory of each stage from text to shards, at the count of documents that ten billion tokens have."""

import shutil
import sys

from benchmarks.harness import ROOT, Run, measure, report, stage
from benchmarks.inputs import GPT2, Inputs
from benchmarks.short_texts import WORDS, short_texts
from benchmarks.steps import bare_project
from corpusmill.core.files import require

DOCUMENTS = 1_000_000
STAGES = ("ingest texts", "curate clean", "held_out", "mix blend", "shards pretrain")


def run(inputs: Inputs) -> None:
    count = int(DOCUMENTS * inputs.scale)
    small, large = (_runs(inputs, documents) for documents in (count, 10 * count))
    for task, ours in small.items():
        report(f"{task}, {count:,} documents of {WORDS} words", ours, "ten times as many", large[task])


def _runs(inputs: Inputs, count: int) -> dict[str, Run]:
    folder = inputs.work / "many-documents"
    shutil.rmtree(folder, ignore_errors=True)
    sources = {
        "local": {"texts": {"path": short_texts(inputs, count)}},
        "curated": {"clean": {"source": "texts", "dedup": "near"}},
        "mixed": {"blend": {"sources": {"clean": 1}, "tokenizer": GPT2}},
    }
    shards = {"pretrain": {"source": "blend", "tokenizer": GPT2, "format": "llmc"}}
    bare_project(folder, sources=sources, held_out={"clean": 200}, shards=shards)
    shutil.copytree(require(ROOT / GPT2), folder / GPT2)
    runs = {f"`{command.split()[0]}`": stage(folder, *command.split()) for command in STAGES}
    runs["`verify`"] = measure(folder, sys.executable, "-m", "corpusmill", "verify", "shards")
    shutil.rmtree(folder)
    return runs
