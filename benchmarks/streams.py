"""`communication` and `quality` at one size and at ten times that size, to show that memory stays flat."""

import shutil
from functools import cache
from hashlib import sha256
from pathlib import Path

from benchmarks.harness import ROOT, Run, agree, project, released_stage, report, stage
from benchmarks.inputs import GPT2, Inputs

MEGABYTES = 85
SHUFFLES = ("documents", "none", "tokens")
_OUTPUTS = ("data/quality_corpus.pt", "data/origins/quality_corpus.parquet")
_SETTINGS = {
    "communication.sources": {"speeches": 1},
    "quality.sources": {"docs": 3},
    "sources.local.docs.path": str(ROOT / "docs"),
}


def run(inputs: Inputs) -> None:
    _check_against_release(inputs)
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
        (folder / _OUTPUTS[0]).unlink()
    shutil.rmtree(folder)
    return runs


@cache  # one round is enough
def _check_against_release(inputs: Inputs) -> None:
    """Stop unless the last release writes the same streams. Nothing is set aside here."""
    folder = _project(inputs, MEGABYTES)
    digests: dict[str, list[bytes]] = {"documents": [], "tokens": []}
    for run_stage in (stage, released_stage):
        run_stage(folder, "communication")
        for shuffle, found in digests.items():
            project(folder, _SETTINGS | {"quality.shuffle": shuffle})
            run_stage(folder, "quality")
            found.append(sha256(b"".join((folder / file).read_bytes() for file in _OUTPUTS)).digest())
    for shuffle, (ours, theirs) in digests.items():
        agree(ours == theirs, f"`quality` with `shuffle: {shuffle}` is not the release's")
    shutil.rmtree(folder)


def _project(inputs: Inputs, megabytes: int) -> Path:
    folder = inputs.work / "streams"
    shutil.rmtree(folder, ignore_errors=True)
    project(folder, _SETTINGS)
    shutil.copytree(ROOT / GPT2, folder / GPT2)
    stage(folder, "ingest", "docs")
    (folder / "data/raw/speeches").symlink_to(inputs.snapshot(megabytes) / "data/raw/speeches")
    return folder
