"""A whole build from raw files, beside plain `dvc repro`."""

import shutil

from benchmarks.harness import Run, copy_working_tree, measure, project, report
from benchmarks.inputs import Inputs

MEGABYTES = 85


def run(inputs: Inputs) -> None:
    ours, theirs = _builds(inputs, "corpusmill", "build"), _builds(inputs, "dvc", "repro")
    for task, build in ours.items():
        report(f"`corpusmill build`, {task}", build, "`dvc repro`", theirs[task])


def _builds(inputs: Inputs, *command: str) -> dict[str, Run]:
    """Time a command that builds every artifact in a fresh copy of this repository."""
    folder = inputs.work / "pipeline"
    shutil.rmtree(folder, ignore_errors=True)
    copy_working_tree(folder)
    runs = {"the demo": measure(folder, *command)}
    (folder / "set_aside.json").unlink()  # which has the demo's choice
    shutil.copytree(inputs.text(MEGABYTES), folder / "text")
    sources = {"sources.local.speeches": {"path": "text"}, "sources.local.chats.path": str(inputs.chats)}
    project(folder, sources | {"corpus.rows": None, "holdout.train_rows": 100})
    runs[f"the same from {MEGABYTES * inputs.scale:.0f} MB of text and the chats"] = measure(folder, *command)
    runs["with nothing to do"] = measure(folder, *command)
    return runs
