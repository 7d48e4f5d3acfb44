"""`communication` and `quality` at one size and at ten times that size, to show that memory stays flat."""

import shutil
from pathlib import Path

from benchmarks.harness import ROOT, Run, project, report, stage
from benchmarks.inputs import GPT2, Inputs

MEGABYTES = 85
SHUFFLES = ("documents", "none", "tokens")
_SETTINGS = {
    "communication.sources": {"speeches": 1},
    "quality.sources": {"docs": 3},
    "sources.local.docs.path": str(ROOT / "docs"),
}


def run(inputs: Inputs) -> None:
    small, large = (_runs(inputs, size) for size in (MEGABYTES, 10 * MEGABYTES))
    for task, ours in small.items():
        report(
            f"{task}, {MEGABYTES * inputs.scale:.0f} MB", ours, "itself on ten times the text", large[task]
        )


def _runs(inputs: Inputs, megabytes: int) -> dict[str, Run]:
    folder = _project(inputs, megabytes)
    runs = {"`communication`": stage(folder, "communication")}
    for shuffle in SHUFFLES:
        project(folder, _SETTINGS | {"quality.shuffle": shuffle})
        runs[f"`quality`, `shuffle: {shuffle}`"] = stage(folder, "quality")
        (folder / "data/quality_corpus.pt").unlink()
    shutil.rmtree(folder)
    return runs


def _project(inputs: Inputs, megabytes: int) -> Path:
    folder = inputs.work / "streams"
    shutil.rmtree(folder, ignore_errors=True)
    project(folder, _SETTINGS)
    shutil.copytree(ROOT / GPT2, folder / GPT2)
    stage(folder, "ingest", "docs")
    (folder / "data/raw/speeches").symlink_to(inputs.snapshot(megabytes) / "data/raw/speeches")
    return folder
