"""The `corpus` stage with its leak check, beside a `transformers` tokenizer called on each document."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.harness import agree, peer, project, report, stage
from benchmarks.inputs import Inputs
from corpusmill.core.files import read_json
from corpusmill.core.origins import read_origins
from corpusmill.core.snapshots import open_snapshot

MEGABYTES = 1700
ROWS = 300_000
PEER_DOCUMENTS = 5000


def prepare(inputs: Inputs) -> Path:
    """A project with the full recipe's splits built, and a corpus budget that its text can meet."""
    folder = inputs.snapshot(MEGABYTES)
    documents = len(open_snapshot(folder / "data/raw/speeches"))
    rows = min(int(ROWS * inputs.scale), int(documents * 0.96))
    changes = {
        "corpus.rows": rows,
        "holdout.test_rows": rows // 150 + 1,
        "holdout.train_rows": rows // 30 + 1,
    }
    project(folder, changes | {"sft": None, "shards": {}})
    stage(folder, "set_aside")
    for split in ("test", "train"):
        stage(folder, "holdout", split)
    return folder


def run(inputs: Inputs) -> None:
    folder = prepare(inputs)
    ours = stage(folder, "corpus")
    metrics = read_json(folder / "metrics/corpus_info.json")
    part = min(PEER_DOCUMENTS, metrics["documents_pulled"])
    theirs = peer(folder, "windows_loop", "data/raw/speeches", "data/pretrained/gpt2", part, "theirs.npy")

    # Our windows from the same documents are theirs, less the scored text and the repeats.
    origins, _ = read_origins(folder / "data/origins/corpus_300k.parquet")
    early = [
        file == origins["file"][0] and line.as_py() <= part
        for file, line in zip(origins["file"][:part], origins["line"][:part], strict=True)
    ]
    rows = np.load(folder / "data/corpus_300k.npz")["tokens"][:part][early]
    known = {row.tobytes() for row in np.load(folder / "theirs.npy")}
    agree(len(rows) > 0 and all(row.tobytes() in known for row in rows), "the windows")

    loop = replace(theirs, seconds=float(theirs.output))
    task = f"`corpus`, {metrics['sequences']:,} windows from {MEGABYTES * inputs.scale:,.0f} MB"
    report(
        task,
        ours,
        "`transformers` per document, without start-up",
        loop,
        part=part / metrics["documents_pulled"],
    )
