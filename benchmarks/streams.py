"""`communication` and `quality` at one size and at ten times that size, to show that memory stays flat."""

import filecmp
import shutil
from pathlib import Path

from benchmarks.harness import ROOT, Run, agree, project, released_stage, report, stage
from benchmarks.inputs import GPT2, Inputs

MEGABYTES = 85
SHUFFLES = ("documents", "none", "tokens")


def run(inputs: Inputs) -> None:
    small, large = (_runs(inputs, size) for size in (MEGABYTES, 10 * MEGABYTES))
    for task, ours in small.items():
        report(
            f"{task}, {MEGABYTES * inputs.scale:.0f} MB", ours, "itself on ten times the text", large[task]
        )


def _runs(inputs: Inputs, megabytes: int) -> dict[str, Run]:
    folder = inputs.work / "streams"
    shutil.rmtree(folder, ignore_errors=True)
    settings = {"communication.sources": {"speeches": 1}, "quality.sources": {"docs": 3}}
    project(folder, settings | {"sources.local.docs.path": str(ROOT / "docs")})
    shutil.copytree(ROOT / GPT2, folder / GPT2)
    stage(folder, "ingest", "docs")
    (folder / "data/raw/speeches").symlink_to(inputs.snapshot(megabytes) / "data/raw/speeches")
    runs = {"`communication`": stage(folder, "communication")}
    for shuffle in SHUFFLES:
        project(folder, settings | {"quality.shuffle": shuffle})
        runs[f"`quality`, `shuffle: {shuffle}`"] = stage(folder, "quality")
    if megabytes == MEGABYTES:
        _check_against_release(folder)
    shutil.rmtree(folder)
    return runs


def _check_against_release(folder: Path) -> None:
    """The first release held the whole stream, and shuffled and saved it with torch."""
    files = [Path("data/quality_corpus.pt"), Path("data/origins/quality_corpus.parquet")]
    for file in files:
        (folder / file).rename(folder / file.name)
    released_stage(folder, "communication")
    released_stage(folder, "quality")
    for file in files:
        agree(filecmp.cmp(folder / file, folder / file.name, shallow=False), f"{file} is not the release's")
