"""The whole `vocab_bundle` stage, beside `BpeTrainer`'s training alone."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.harness import Run, agree, peer, report, stage
from benchmarks.inputs import Inputs
from corpusmill.ascii.folding import BOUNDARY, LETTERS, fold_batch
from corpusmill.core.files import read_json
from corpusmill.core.snapshots import open_snapshot

MEGABYTES = 92
SNAPSHOT = "data/raw/speeches"


def run(inputs: Inputs) -> None:
    project = inputs.snapshot(MEGABYTES)
    ours = stage(project, "vocab_bundle")
    merges = read_json(project / "data/vocab_bundle/vocab.json")["merges"]
    task = f"`vocab_bundle`, whole stage, {MEGABYTES * inputs.scale:.0f} MB"

    theirs, _ = _train(project, "gpt2", project / SNAPSHOT, 8192)
    report(task, ours, "`BpeTrainer`'s training alone: 8,192 byte-level entries from the same text", theirs)
    theirs, their_merges = _train(project, "letters", _write_words(project), len(LETTERS) + len(merges))
    agree(their_merges == merges, "the letter merges")
    report(task, ours, "`BpeTrainer`'s training alone: the same merges from words already folded", theirs)


def _train(project: Path, kind: str, path: Path, size: int) -> tuple[Run, list[list[str]]]:
    process = peer(project, "training_alone", kind, path, size)
    trained = json.loads(process.output)
    return replace(process, seconds=trained["seconds"]), trained["merges"]


def _write_words(project: Path) -> Path:
    """The snapshot's runs of letters, a document to a line."""
    path = project / "words.txt"
    with path.open("wb") as file:
        for piece in open_snapshot(project / SNAPSHOT).pieces:
            folded = fold_batch(piece.texts())
            gaps = np.where(folded == BOUNDARY, np.uint8(ord("\n")), np.uint8(ord(" ")))
            file.write(np.where(folded >= ord("a"), folded, gaps).tobytes())
    return path
