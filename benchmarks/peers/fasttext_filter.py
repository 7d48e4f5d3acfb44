"""Train fastText on graded examples, score a pool, and write its best tenth. Prints the scores as JSON.

Arguments: the examples' snapshot, the pool's, the lowest good grade, the number of workers, and a folder.
DCLM's settings hardly learn from so few examples, so this takes more and larger steps.
"""

import json
import multiprocessing
import sys
from pathlib import Path
from typing import Any

import fasttext
import numpy as np
import pyarrow.parquet as pq

model: Any = None  # global, so that forked workers share it


def line_of(text: str) -> str:
    return " ".join(text.lower().split())


def score(text: str) -> float:
    chances = {label: chance for chance, label in model.f.predict(line_of(text) + "\n", 2, 0.0, "strict")}
    return float(chances.get("__label__True", 0.0))


def main(examples: str, pool: str, good: float, workers: int, work: Path) -> None:
    global model
    rows = pq.read_table(examples, columns=["text", "column.score"]).to_pylist()
    lines = (f"__label__{row['column.score'] >= good} {line_of(row['text'])}\n" for row in rows)
    (work / "train.txt").write_text("".join(lines), "utf-8")
    options = {"wordNgrams": 2, "epoch": 25, "lr": 1.0, "dim": 16, "thread": workers, "verbose": 0}
    model = fasttext.train_supervised(str(work / "train.txt"), **options)
    table = pq.read_table(pool)
    with multiprocessing.get_context("fork").Pool(workers) as processes:
        scores = processes.map(score, table["text"].to_pylist(), 100)
    best = np.sort(np.argsort(scores)[-len(scores) // 10 :])
    pq.write_table(table.take(best), work / "best.parquet", compression="zstd")
    json.dump(scores, sys.stdout)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], float(sys.argv[3]), int(sys.argv[4]), Path(sys.argv[5]))
