"""The `language` rule: how often it is right, and how much text it judges in a second of one core."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import report, stage
from benchmarks.inputs import Inputs
from benchmarks.steps import bare_project, report_fact
from corpusmill.core.documents import column_values
from corpusmill.core.snapshots import open_snapshot
from corpusmill.curate.rules import known_languages

_COPIES = 20  # of the sentences, so that Python's start is not most of the time


def run(inputs: Inputs) -> None:
    if inputs.languages:
        _sentences(inputs, inputs.languages)
    else:
        report_fact("`language` on labelled sentences: skipped, as there is no --languages")
    _label(inputs.work / "language-documents", inputs.text(84), "documents")


def _sentences(inputs: Inputs, path: Path) -> None:
    table = pq.read_table(path)
    table = table.take(np.arange(1, len(table), 2))  # the even rows are for tuning
    folder = bare_project(inputs.work / "language-sentences")
    copies = max(1, round(_COPIES * inputs.scale))
    pq.write_table(pa.concat_tables([table.select(["text"])] * copies), folder / "sentences.parquet")
    found = _label(folder, Path("sentences.parquet"), "sentences")
    right = np.mean(np.array(found[: len(table)]) == np.array(table["language"].to_pylist()))
    report_fact(f"`language`, right on {len(table):,} sentences", f"{right:.1%}")


def _label(folder: Path, path: Path, what: str) -> list[str]:
    curated = {"source": "text", "language": known_languages()}
    bare_project(folder, sources={"local": {"text": {"path": path}}, "curated": {"labelled": curated}})
    stage(folder, "ingest", "text")
    before = os.times()
    ours = stage(folder, "curate", "labelled")
    after = os.times()
    cpu_seconds = after.children_user + after.children_system - before.children_user - before.children_system
    labelled = open_snapshot(folder / "data/raw/labelled")
    megabytes = labelled.manifest["text_bytes"] / 1e6
    report(f"`language`, {megabytes:.0f} MB of {what}, in CPU seconds", replace(ours, seconds=cpu_seconds))
    return [code for piece in labelled.pieces for code in column_values(piece.read(), "language")]
