import json
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest

from corpusmill.project import layout
from stages import curate as stage
from tests.helpers import make_snapshot, write_params


@pytest.fixture
def curate(tmp_path, monkeypatch):
    """Run the stage on some texts, with `questions` as the source `chats`."""
    monkeypatch.chdir(tmp_path)

    def run(texts, *, turns=None, questions=None, **settings):
        make_snapshot(layout.snapshot_path("speeches"), texts, turns)
        if questions:
            make_snapshot(layout.snapshot_path("chats"), questions)
            settings = {"decontaminate": "chats"} | settings
        write_params(Path(), {"sources.curated.clean": {"source": "speeches", **settings}})
        stage.main("clean")
        folder = layout.snapshot_path("clean")
        table = pq.read_table(folder)
        dropped = [json.loads(line) for line in (folder / "_dropped.jsonl").read_text().splitlines()]
        return SimpleNamespace(
            folder=folder,
            table=table,
            texts=table["text"].to_pylist(),
            dropped=dropped,
            reasons={entry["line"]: entry["reason"] for entry in dropped},
            matches={entry["line"]: entry["matched"]["line"] for entry in dropped if "matched" in entry},
            metrics=json.loads(layout.metrics_path("curate", "clean").read_text()),
        )

    return run
