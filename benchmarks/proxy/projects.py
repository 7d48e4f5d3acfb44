"""Scratch projects that have only the sections which an experiment needs."""

import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.harness import measure, stage
from corpusmill.core.snapshots import open_snapshot


def start_project(folder: Path, files: dict[str, Path], **sections: Any) -> Path:
    """With a built source for each file."""
    local = {name: {"path": str(path)} for name, path in files.items()}
    params = sections | {"sources": {"local": local, **sections.get("sources", {})}}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "params.yaml").write_text(json.dumps(params, indent=2))
    for name in files:
        if not (folder / "data/raw" / name).exists():
            stage(folder, "ingest", name)
    return folder


def command(folder: Path, *arguments: str) -> Any:
    return json.loads(measure(folder, sys.executable, "-m", "corpusmill", *arguments, "--json").output)


def texts_of(folder: Path, source: str) -> list[str]:
    pieces = open_snapshot(folder / "data/raw" / source).pieces
    return [text for piece in pieces for text in piece.texts().to_pylist()]
