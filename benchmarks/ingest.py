"""`ingest` beside a bare pyarrow read and zstd write, at two sizes, to show that memory stays flat."""

import hashlib
import shutil
from collections.abc import Iterable
from pathlib import Path

import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import agree, peer, project, report, stage
from benchmarks.inputs import Inputs
from corpusmill.core.arrays import text_buffers
from corpusmill.core.files import atomic_folder
from corpusmill.core.snapshots import open_snapshot


def run(inputs: Inputs) -> None:
    for megabytes in (200, 2000):
        parquet = inputs.text(megabytes)
        for label, source in (("parquet", parquet), ("JSON Lines", _as_json_lines(parquet))):
            _compare(f"Ingest {megabytes * inputs.scale:.0f} MB of {label}", source, inputs.work / "ingest")


def _compare(task: str, source: Path, folder: Path) -> None:
    project(folder, {"sources.local.speeches": {"path": str(source)}})
    ours = stage(folder, "ingest", "speeches")
    theirs = peer(folder, "bare_pyarrow", source, "bare.parquet")
    pieces = open_snapshot(folder / "data/raw/speeches").pieces
    batches = pq.ParquetFile(folder / "bare.parquet", pre_buffer=False).iter_batches(1000)
    same = _digest(piece.texts() for piece in pieces) == _digest(batch["text"] for batch in batches)
    agree(same, "the snapshot's documents are not the input's")
    report(task, ours, "bare pyarrow read and zstd write", theirs)
    shutil.rmtree(folder)


def _as_json_lines(parquet: Path) -> Path:
    folder = parquet.with_name(f"{parquet.name}-jsonl")
    if not folder.exists():
        with atomic_folder(folder) as unfinished:
            for path in parquet.iterdir():
                with (unfinished / f"{path.stem}.jsonl").open("wb") as file:
                    for row in pq.ParquetFile(path).read().to_pylist():
                        file.write(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE))
    return folder


def _digest(batches: Iterable[pa.Array]) -> tuple[bytes, bytes]:
    """Of the texts' bytes and of their lengths, however they are batched."""
    content, lengths = hashlib.sha256(), hashlib.sha256()
    for texts in batches:
        data, offsets = text_buffers(texts)
        content.update(data.data)
        lengths.update((offsets[1:] - offsets[:-1]).data)
    return content.digest(), lengths.digest()
