"""Ingest files from the current folder, and read snapshots back."""

import json
from pathlib import Path

import pyarrow as pa

from corpusmill.core.snapshots import open_snapshot
from corpusmill.readers.local import ingest
from corpusmill.settings.inputs import LocalSource


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def snapshot_of(path, content=None, **settings):
    if content is not None:
        write({path: content})
    folder = Path("data/raw/mine")
    ingest(LocalSource(path=str(path), **settings).at("sources.local.mine"), folder)
    return open_snapshot(folder)


def column(snapshot, name="text"):
    return pa.concat_tables(piece.read([name]) for piece in snapshot.pieces)[name].to_pylist()


def texts_of(path, content=None, **settings):
    return column(snapshot_of(path, content, **settings))
