"""`ingest` beside a bare pyarrow read and zstd write, and of compressed files on two cores beside one."""

import hashlib
import os
import shutil
import sys
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import orjson
import pyarrow as pa
import pyarrow.parquet as pq
from zlib_ng import gzip_ng

from benchmarks.harness import Run, agree, measure, peer, project, report, stage
from benchmarks.inputs import Inputs
from corpusmill.core.arrays import text_buffers
from corpusmill.core.files import atomic_folder
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import open_snapshot

MEGABYTES = 200
PACKED_MEGABYTES = 850
_ROWS_A_FILE = 4000
_PACKERS: dict[str, Callable[[bytes], bytes]] = {
    ".jsonl": bytes,
    ".jsonl.gz": partial(gzip_ng.compress, compresslevel=6),
    ".jsonl.zst": partial(pa.compress, codec="zstd", asbytes=True),
}


def run(inputs: Inputs) -> None:
    folder, parquet = inputs.work / "ingest", inputs.text(MEGABYTES)
    for label, source in (("parquet", parquet), ("JSON Lines", _as_json_lines(parquet, ".jsonl"))):
        _beside_pyarrow(f"`ingest`, {MEGABYTES * inputs.scale:.0f} MB of {label}", source, folder)
    for suffix in (".jsonl.gz", ".jsonl.zst"):
        source = _as_json_lines(inputs.text(PACKED_MEGABYTES), suffix)
        size = f"{PACKED_MEGABYTES * inputs.scale:.0f} MB in {len(list(source.iterdir()))} `{suffix}` files"
        _beside_one_core(f"`ingest`, {size}, on two cores", source, folder)


def _beside_pyarrow(task: str, source: Path, folder: Path) -> None:
    project(folder, {"sources.local.speeches": {"path": str(source)}})
    ours = stage(folder, "ingest", "speeches")
    theirs = peer(folder, "bare_pyarrow", source, "bare.parquet")
    pieces = open_snapshot(folder / "data/raw/speeches").pieces
    batches = pq.ParquetFile(folder / "bare.parquet", pre_buffer=False).iter_batches(1000)
    same = _digest(piece.texts() for piece in pieces) == _digest(batch["text"] for batch in batches)
    agree(same, "the snapshot's documents are not the input's")
    report(task, ours, "bare pyarrow read and zstd write", theirs)
    shutil.rmtree(folder)


def _beside_one_core(task: str, source: Path, folder: Path) -> None:
    for path in source.iterdir():  # or the first run alone might wait for the disk
        path.read_bytes()
    (two, of_two), (one, of_one) = (_on_cores(count, source, folder) for count in (2, 1))
    agree(of_two == of_one, "one core gives another snapshot than two")
    report(task, two, "itself on one core", one)


def _on_cores(count: int, source: Path, folder: Path) -> tuple[Run, object]:
    """The run, and its snapshot's manifest, which has a hash of the files."""
    project(folder, {"sources.local.speeches": {"path": str(source)}})
    cores = ",".join(map(str, sorted(os.sched_getaffinity(0))[:count]))
    timing = measure(folder, "taskset", "-c", cores, sys.executable, "-m", "stages.ingest", "speeches")
    manifest = open_snapshot(folder / "data/raw/speeches").manifest
    shutil.rmtree(folder)
    return timing, manifest


def _as_json_lines(parquet: Path, suffix: str) -> Path:
    def write(numbered: tuple[int, pa.RecordBatch]) -> None:
        index, rows = numbered
        lines = b"".join(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in rows.to_pylist())
        (unfinished / f"{index:06d}{suffix}").write_bytes(_PACKERS[suffix](lines))

    folder = parquet.with_name(parquet.name + suffix.replace(".", "-"))
    if not folder.exists():
        files = map(pq.ParquetFile, sorted(parquet.iterdir()))
        with atomic_folder(folder) as unfinished:
            list(
                thread_map(
                    write, enumerate(rows for file in files for rows in file.iter_batches(_ROWS_A_FILE))
                )
            )
    return folder


def _digest(batches: Iterable[pa.Array]) -> tuple[bytes, bytes]:
    """Of the texts' bytes and of their lengths, however they are batched."""
    content, lengths = hashlib.sha256(), hashlib.sha256()
    for texts in batches:
        data, offsets = text_buffers(texts)
        content.update(data.data)
        lengths.update((offsets[1:] - offsets[:-1]).data)
    return content.digest(), lengths.digest()
