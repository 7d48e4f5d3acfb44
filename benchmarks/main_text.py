"""The main text of saved pages beside trafilatura's on the same cores: word F1 and time."""

import json
import re
import shutil
from collections import Counter
from pathlib import Path
from statistics import fmean

import pyarrow.parquet as pq

from benchmarks.harness import peer, project, report, stage
from benchmarks.inputs import Inputs
from benchmarks.steps import report_fact
from corpusmill.core.parallel import worker_count
from corpusmill.core.snapshots import open_snapshot

Texts = dict[tuple[str, int], str]  # by file name and row, from 1


def run(inputs: Inputs) -> None:
    if inputs.pages is None:
        report_fact("Main text: skipped, as there is no --pages")
        return
    folder, files = inputs.work / "main_text", sorted(inputs.pages.glob("*.parquet"))
    copies = max(1, round(3 * inputs.scale))
    for copy in range(copies):
        shutil.copytree(inputs.pages, folder / "pages" / str(copy))
    project(folder, {"sources.local.speeches": {"path": "pages", "html": "main_text", "split": "all"}})
    ours = stage(folder, "ingest", "speeches")
    theirs = peer(folder, "trafilatura_pages", "pages", "theirs.jsonl", worker_count())
    pages = copies * sum(pq.read_metadata(file).num_rows for file in files)
    report(f"Main text of {pages:,} pages", ours, "trafilatura", theirs)
    pieces = open_snapshot(folder / "data/raw/speeches").pieces
    our_rows = (row for piece in pieces for row in piece.read(["file", "line", "text"]).to_pylist())
    their_rows = map(json.loads, (folder / "theirs.jsonl").read_text().splitlines())
    found = [
        {(Path(row["file"]).name, row["line"]): row["text"] for row in rows}
        for rows in (our_rows, their_rows)
    ]
    for file in files:
        our_score, their_score = (_scores(file, texts) for texts in found)
        report_fact(f"Word F1 on {file.stem}: all, every second", our_score, "trafilatura", their_score)
    shutil.rmtree(folder)


def _scores(file: Path, texts: Texts) -> str:
    """A page that gave no text scores 0."""
    golds = pq.read_table(file, columns=["gold"])["gold"].to_pylist()
    scores = [word_f1(texts.get((file.name, line), ""), gold) for line, gold in enumerate(golds, 1)]
    return f"{fmean(scores):.3f}, {fmean(scores[1::2]):.3f}"


def word_f1(text: str, gold: str) -> float:
    """Of the two bags of lower-cased words."""
    found, wanted = (Counter(re.findall(r"\w+", each.lower())) for each in (text, gold))
    words = found.total() + wanted.total()
    return 2 * (found & wanted).total() / words if words else 1.0
