"""`corpusmill verify` and `corpusmill show --find` on the windows, beside the stages that build them."""

import json
import sys

from benchmarks.corpus import prepare
from benchmarks.harness import Run, agree, measure, report, stage
from benchmarks.inputs import Inputs
from corpusmill.core.files import read_json


def run(inputs: Inputs) -> None:
    folder = prepare(inputs)
    stages = [stage(folder, "holdout", "test"), stage(folder, "holdout", "train"), stage(folder, "corpus")]
    build = Run(sum(run.seconds for run in stages), max(run.peak_mb for run in stages), "")
    rows = read_json(folder / "metrics/corpus_info.json")["sequences"]

    def command(*arguments: str) -> Run:
        return measure(folder, sys.executable, "-m", "corpusmill", *arguments, "--json")

    ours = command("verify", "test", "train", "corpus")
    agree(json.loads(ours.output)["skipped"] == 0, "a check was skipped")
    task = f"`verify`, {rows:,} windows and both splits"
    report(task, ours, "their build: `holdout` twice and `corpus`", build)
    report(task, ours, "`corpus` alone", stages[-1])

    (last,) = json.loads(command("show", "corpus", "-1").output)["excerpts"]
    found = command("show", "corpus", f"--find={last['text'][-100:-10]}", "--limit", "1000")
    agree(any(hit["row"] == rows - 1 for hit in json.loads(found.output)["excerpts"]), "the last row's text")
    report(f"`show --find`, {rows:,} windows", found, "`corpus` alone", stages[-1])
