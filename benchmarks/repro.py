"""The wait for a whole `dvc repro -f`, beside the last release's, on that release's settings."""

from pathlib import Path

from benchmarks.harness import LAST_RELEASE, Run, agree, check_out, copy_working_tree, measure, report
from benchmarks.inputs import Inputs
from corpusmill.artifacts.open import open_artifact
from corpusmill.core.arrays import row_hashes
from corpusmill.core.files import atomic_folder
from corpusmill.project.editing import inline

MEGABYTES = 92
_DEMO_SOURCE = "{path: data/demo/speeches.jsonl, shuffle: {seed: 42, buffer: 30000}}"
# DVC starts each stage through $SHELL, so this one tells the stages' time from DVC's own.
_TIMING_SHELL = """\
#!/usr/bin/env bash
TIMEFORMAT="%R $DVC_STAGE"
{ time sh "$@" 2>&3; } 3>&2 2>>"$0.log"
"""


def run(inputs: Inputs) -> None:
    ours, theirs = _projects(inputs.work / "repro-demo", _DEMO_SOURCE)
    _beside("the demo", ours, theirs)
    # The rest differs on purpose, since the release trained on scored text.
    for name in ("test_tokens.npz", "tokenizer/tokenizer.json"):
        agree((ours / "data" / name).read_bytes() == (theirs / "data" / name).read_bytes(), name)

    source = inline({"path": str(inputs.json_lines(MEGABYTES))})
    ours, theirs = _projects(inputs.work / "repro-text", source, "shards@pretrain")
    _beside(f"{MEGABYTES * inputs.scale:.0f} MB of JSON Lines", ours, theirs, "shards@pretrain")
    agree(_documents(ours) <= _documents(theirs), "the documents of the shards")


def _documents(project: Path) -> set[int]:
    """Hash the ids of each document in the shards, whichever split has it."""
    shards = open_artifact(project / "data/shards/pretrain")
    batches = (
        batch for split in shards.splits.values() for batch in split.batches(shards.manifest["delimiter_id"])
    )
    return {each for batch in batches for each in row_hashes(batch.ids, batch.offsets).tolist()}


def _projects(folder: Path, source: str, *targets: str) -> tuple[Path, Path]:
    """This working tree and the last release, each built once, so that DVC's cache is as a user finds it."""
    if not folder.exists():
        with atomic_folder(folder) as unfinished:
            ours, theirs = unfinished / "ours", unfinished / "theirs"
            check_out(LAST_RELEASE, theirs)
            copy_working_tree(ours)
            settings = (theirs / "params.yaml").read_text().replace(_DEMO_SOURCE, source)
            for project in (ours, theirs):
                (project / "params.yaml").write_text(settings)
            (ours / "set_aside.json").unlink()  # which has the demo's choice
        measure(folder / "ours", "python", "-m", "corpusmill", "sync")
        for name in ("ours", "theirs"):
            measure(folder / name, "dvc", "repro", *targets)
    return folder / "ours", folder / "theirs"


def _beside(what: str, ours: Path, theirs: Path, *targets: str) -> None:
    (whole, stages), (their_whole, their_stages) = (_repro(project, targets) for project in (ours, theirs))
    command = " ".join(["dvc repro -f", *targets])
    report(f"`{command}`, {what}", whole, "version 0.2.0", their_whole)
    report(f"{what}: the stages alone", stages, "version 0.2.0", their_stages)


def _repro(project: Path, targets: tuple[str, ...]) -> tuple[Run, Run]:
    """The whole run, and the part of it that the stages took."""
    shell, log = project.with_name("shell"), project.with_name("shell.log")
    shell.write_text(_TIMING_SHELL)
    shell.chmod(0o755)
    log.write_text("")
    whole = measure(project, "dvc", "repro", "-f", *targets, env={"SHELL": str(shell), "LC_NUMERIC": "C"})
    return whole, Run(sum(float(line.split()[0]) for line in log.read_text().splitlines()), 0)
