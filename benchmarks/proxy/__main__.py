"""Rerun the experiments of docs/reference/compare.md. They take 3 and 35 CPU minutes.

The data folder has parquet files with a column `text`: in `web/` and `labelled/`, as `languages.parquet`, and
as `domains/NAME.parquet` for books, code, encyclopedia, forum and science. `pages/` has the column `gold`.
"""

import argparse
from pathlib import Path

from benchmarks.harness import ROOT
from benchmarks.inputs import GPT2
from benchmarks.proxy.calibration import calibrate
from benchmarks.proxy.ranking import rank
from benchmarks.proxy.reference import prepare_reference
from benchmarks.proxy.texts import prepare_texts
from corpusmill.core.errors import run_for_user


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.proxy", description=__doc__)
    parser.add_argument("experiment", choices=["calibration", "ranking"])
    parser.add_argument("--data", type=Path, required=True, help="the folder of text")
    parser.add_argument("--work", type=Path, required=True, help="keeps the results, so nothing trains twice")
    parser.add_argument("--tokenizer", type=Path, default=ROOT / GPT2, help="for the calibration")
    arguments = parser.parse_args()
    work = arguments.work.resolve()
    texts = prepare_texts(arguments.data, work / "texts")
    if arguments.experiment == "calibration":
        calibrate(texts, arguments.tokenizer, work / "calibration")
    else:
        rank(prepare_reference(texts, work), work)


if __name__ == "__main__":
    run_for_user(main)
