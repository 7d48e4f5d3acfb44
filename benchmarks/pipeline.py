"""A whole build from raw files, and each stage at one size and at ten times that size."""

import shutil
from pathlib import Path

from benchmarks.harness import Run, copy_working_tree, measure, project, report, stage
from benchmarks.inputs import Inputs

MEGABYTES = 85
STAGES = (
    *("ingest speeches", "curate clean", "set_aside", "tokenizer", "vocab_bundle"),
    *("holdout test", "corpus", "shards pretrain"),
)


def run(inputs: Inputs) -> None:
    folder = inputs.work / "pipeline"
    ours, theirs = _builds(inputs, "corpusmill", "build"), _builds(inputs, "dvc", "repro")
    for task, build in ours.items():
        report(f"`corpusmill build`, {task}", build, "`dvc repro`", theirs[task])
    small, large = (_stages(folder, inputs.text(size)) for size in (MEGABYTES, 10 * MEGABYTES))
    for name in STAGES:
        task = f"`{name.split()[0]}`, {MEGABYTES * inputs.scale:.0f} MB"
        report(task, small[name], "itself on ten times the text", large[name])
    shutil.rmtree(folder)


def _builds(inputs: Inputs, *command: str) -> dict[str, Run]:
    """Time a command that builds every artifact in a fresh copy of this repository."""
    folder = inputs.work / "pipeline"
    shutil.rmtree(folder, ignore_errors=True)
    copy_working_tree(folder)
    runs = {"the demo": measure(folder, *command)}
    (folder / "set_aside.json").unlink()  # which has the demo's choice
    shutil.copytree(inputs.text(MEGABYTES), folder / "text")
    project(folder, _settings(Path("text")) | {"sources.local.chats.path": str(inputs.chats)})
    runs[f"the same from {MEGABYTES * inputs.scale:.0f} MB of text and the chats"] = measure(folder, *command)
    runs["with nothing to do"] = measure(folder, *command)
    return runs


def _settings(text: Path) -> dict[str, object]:
    return {"sources.local.speeches": {"path": str(text)}, "corpus.rows": None, "holdout.train_rows": 100}


def _stages(folder: Path, text: Path) -> dict[str, Run]:
    project(folder, _settings(text) | {"sources.curated.clean": {"source": "speeches", "dedup": "near"}})
    (folder / "set_aside.json").unlink()  # so that both sizes pay for a first choice
    runs = {}
    for command in STAGES:
        if command == "corpus":
            stage(folder, "holdout", "train")
        runs[command] = stage(folder, *command.split())
    return runs
