"""The whole `vocab_bundle` stage, beside just the training of the same merges by `BpeTrainer`."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.harness import agree, peer, report, stage
from benchmarks.inputs import Inputs
from corpusmill.ascii.folding import BOUNDARY, fold_batch
from corpusmill.core.files import read_json
from corpusmill.core.snapshots import open_snapshot

MEGABYTES = 92


def run(inputs: Inputs) -> None:
    project = inputs.snapshot(MEGABYTES)
    ours = stage(project, "vocab_bundle")
    merges = read_json(project / "data/vocab_bundle/vocab.json")["merges"]

    theirs = peer(project, "letter_bpe", _write_words(project), len(merges))
    trained = json.loads(theirs.output)
    agree(trained["merges"] == merges, "the letter merges")
    task = f"`vocab_bundle`, whole stage, {MEGABYTES * inputs.scale:.0f} MB"
    beside = "`BpeTrainer`'s training alone, on the words already folded"
    report(task, ours, beside, replace(theirs, seconds=trained["seconds"]))


def _write_words(project: Path) -> Path:
    """The snapshot's runs of letters, a document to a line."""
    path = project / "words.txt"
    with path.open("wb") as file:
        for piece in open_snapshot(project / "data/raw/speeches").pieces:
            folded = fold_batch(piece.texts())
            gaps = np.where(folded == BOUNDARY, np.uint8(ord("\n")), np.uint8(ord(" ")))
            file.write(np.where(folded >= ord("a"), folded, gaps).tobytes())
    return path
