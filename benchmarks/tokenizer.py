"""The whole `tokenizer` stage, beside processes that only read the same text and train."""

import json

from benchmarks.harness import agree, peer, report, stage
from benchmarks.inputs import Inputs
from corpusmill.core.files import read_json

MEGABYTES = 92
ENTRIES = 8192 - 6  # the peers have no special tokens


def run(inputs: Inputs) -> None:
    project = inputs.snapshot(MEGABYTES)
    ours = stage(project, "tokenizer")
    merges = read_json(project / "data/tokenizer/tokenizer.json")["model"]["merges"]
    task = f"`tokenizer`, 8,192 entries from {MEGABYTES * inputs.scale:.0f} MB"

    theirs = peer(project, "training_alone", "bytes", "data/raw/speeches", ENTRIES)
    agree(json.loads(theirs.output)["merges"] == merges, "the merges of BpeTrainer")
    report(task, ours, "`tokenizers` `BpeTrainer`", theirs)

    theirs = peer(project, "rustbpe_training", "data/raw/speeches", ENTRIES)
    shared = {left + right for left, right in merges} & set(json.loads(theirs.output))
    agree(len(shared) > 0.98 * len(merges), "the pieces of rustbpe, beyond its other order of ties")
    report(task, ours, "rustbpe", theirs)
