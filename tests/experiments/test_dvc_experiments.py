"""Real DVC experiments on the default recipe, compared with the commands that the docs give."""

import csv
import json
import re
import shlex

from tests.helpers import ROOT, run
from tests.projects import stages_run


def documented(start):
    page = (ROOT / "docs/guides/experiments.md").read_text("utf-8")
    return shlex.split(re.search(f"^{start}.*", page, re.MULTILINE)[0])


def test_experiments_run_in_all_three_ways_and_compare(project):
    def dvc(command):
        return run(project, "dvc", *command.split()).stdout

    output = dvc("exp run --temp --name small -S vocab_bundle.vocab_size=300")
    assert stages_run(output) == ["check", "vocab_bundle"]
    dvc("exp run --queue --name queued -S vocab_bundle.vocab_size=200")
    try:
        dvc("exp run --run-all")
    finally:
        dvc("queue stop")
    assert run(project, "git", "status", "--porcelain").stdout == ""
    assert stages_run(dvc("exp run --name short -S sft.block_size=64")) == ["check", "sft", "report"]

    table = run(project, *documented("dvc exp show --only-changed"), "--csv").stdout
    rows = {row["Experiment"]: row for row in csv.DictReader(table.splitlines())}
    settings = {name: (row["vocab_bundle.vocab_size"], row["sft.block_size"]) for name, row in rows.items()}
    assert [settings[name] for name in ("small", "queued", "short")] == [
        ("300", "1024"),
        ("200", "1024"),
        ("2000", "64"),
    ]
    rate = "metrics/vocab_bundle_info.json:bytes_per_token"
    assert float(rows["queued"][rate]) < float(rows["small"][rate]) < float(rows["short"][rate])
    assert len(rows["small"]) <= 8

    metrics = json.loads(dvc("metrics diff queued small --json"))
    assert metrics["metrics/vocab_bundle_info.json"]["vocab_size"] == {"old": 200, "new": 300, "diff": 100}

    plots = json.loads(dvc("plots diff small short --json"))
    assert not plots.get("errors") and plots["data"]["Token coverage of the corpora"]
    points = plots["data"]["metrics/token_coverage.csv"][0]["content"]["data"]["values"]
    small, short = ([point["sft"] for point in points if point["rev"] == name] for name in ("small", "short"))
    assert len(small) == len(short) > 10 and small != short

    changes = run(project, "python", "-m", "corpusmill", "diff", "queued", "small").stdout
    assert "vocab_bundle.vocab_size: 200 -> 300\n" in changes
    assert "vocabulary: 100 gained, 0 lost, 200 in both\n" in changes
