"""The learned filter beside fastText: each trains on half of a graded set, and scores the other half."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import peer, report, stage
from benchmarks.inputs import Inputs
from benchmarks.steps import bare_project, in_turn, report_fact
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.parallel import worker_count
from corpusmill.curate.filters import auc
from corpusmill.curate.select import read_scores

_GOOD_SHARE = 0.4  # good documents are those from the grade that comes nearest to keeping this share
_POOL_MEGABYTES = 84


def run(inputs: Inputs) -> None:
    if not inputs.labelled:
        report_fact("the learned filter: skipped, as there is no --labelled")
        return
    paths = sorted(inputs.labelled.glob("*.parquet"))
    for path in paths:
        _beside_fasttext(inputs, path, None)
    largest = max(paths, key=lambda path: path.stat().st_size)
    _beside_fasttext(inputs, largest, pq.read_table(inputs.text(_POOL_MEGABYTES))["text"].to_pylist())


def _beside_fasttext(inputs: Inputs, path: Path, more: list[str] | None) -> None:
    table = pq.read_table(path, columns=["text", "score"])
    examples, unseen = (table.take(np.arange(half, len(table), 2)) for half in (0, 1))
    known = np.array(examples["score"].to_pylist())
    good = min(np.unique(known)[1:], key=lambda grade: abs(np.mean(known >= grade) - _GOOD_SHARE))
    local = {"graded": {"path": "graded.parquet", "columns": ["score"]}, "pool": {"path": "pool.parquet"}}
    selected = {"best": {"source": "pool", "like": "graded", "label": "score", "keep": 0.1}}
    folder = bare_project(inputs.work / "selected", sources={"local": local, "selected": selected})
    pq.write_table(examples, folder / "graded.parquet")
    pq.write_table(pa.table({"text": unseen["text"].to_pylist() + (more or [])}), folder / "pool.parquet")
    for name in local:
        stage(folder, "ingest", name)

    task = f"learn {len(examples):,} of `{path.stem}`, select from {len(unseen) + len(more or []):,}"
    try:
        ours = in_turn(folder, "score best", "selected best")
    except CorpusmillError as error:
        if "near chance" not in str(error):
            raise
        report_fact(task, "refused, as the filter is near chance")
        return
    theirs = peer(folder, "fasttext_filter", "data/raw/graded", "data/raw/pool", good, worker_count(), ".")
    is_good = np.array(unseen["score"].to_pylist()) >= good
    our_auc, their_auc = (
        auc(scores[: len(unseen)], is_good)
        for scores in (read_scores(folder / "data/scores/best"), np.array(json.loads(theirs.output)))
    )
    report(task, ours, "fastText", theirs)
    # fastText's threads race, so its AUC can differ by round, and must not name the row of timings.
    report_fact(f"{task}: AUC for grades from {good:g}", f"{our_auc:.3f}", "fastText", f"{their_auc:.3f}")
