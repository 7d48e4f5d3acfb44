"""A whole `dvc repro` from raw files, and each stage at one size and at ten times that size."""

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
    folder, whole = _repro(inputs)
    task = f"`dvc repro` from {MEGABYTES * inputs.scale:.0f} MB of raw text, snapshots and hashing included"
    report(task, whole, "the same again, with nothing to do", measure(folder, "dvc", "repro"))
    small, large = (_stages(folder, inputs.text(size)) for size in (MEGABYTES, 10 * MEGABYTES))
    for name in STAGES:
        task = f"`{name.split()[0]}`, {MEGABYTES * inputs.scale:.0f} MB"
        report(task, small[name], "itself on ten times the text", large[name])
    shutil.rmtree(folder)


def _repro(inputs: Inputs) -> tuple[Path, Run]:
    folder = inputs.work / "pipeline"
    shutil.rmtree(folder, ignore_errors=True)
    copy_working_tree(folder)
    (folder / "set_aside.json").unlink()  # which has the demo's choice
    shutil.copytree(inputs.text(MEGABYTES), folder / "text")
    project(folder, _settings(Path("text")) | {"sources.local.chats.path": str(inputs.chats)})
    return folder, measure(folder, "dvc", "repro")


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
