"""Checks of the snapshots in data/raw."""

import hashlib
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from corpusmill.audit.verify.outcome import expect, pulled
from corpusmill.audit.verify.subject import Check, Subject, compare
from corpusmill.core.arrays import digests, text_buffers, to_numpy
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import MANIFEST, Piece, Snapshot, open_snapshot
from corpusmill.project import layout

_ODD = np.uint64(0xD1342543DE82EF95)


def intact(subject: Subject) -> str:
    return f"its files have the recorded hash, {checked_hash(subject.path)[:12]}"


def checked_hash(folder: Path) -> str:
    snapshot = open_snapshot(folder)
    paths = [piece.path for piece in snapshot.pieces]
    expect(sorted(folder.glob("[!_]*.parquet")) == paths, "Its files are not those that its manifest lists.")
    actual = hashlib.sha256(b"".join(thread_map(_file_digest, paths))).hexdigest()
    compare(folder / MANIFEST, snapshot.manifest, {"sha256": actual})
    return actual


def counts(subject: Subject) -> str:
    snapshot = open_snapshot(subject.path)
    rows = [pq.read_metadata(piece.path).num_rows for piece in snapshot.pieces]
    found = {"kept": sum(rows), "sha256": snapshot.manifest["sha256"]}  # which `intact` has recomputed
    compare(subject.path / MANIFEST, snapshot.manifest, found | {"pieces": rows})
    return compare(subject.metrics_path, subject.metrics, found)


def origins(subject: Subject) -> str:
    """Of a source that is made from one other, and may have changed its texts."""
    source = open_snapshot(pulled(layout.snapshot_path(subject.settings.source)))
    ours = document_keys(open_snapshot(subject.path), with_text=False)
    strays = np.flatnonzero(~np.isin(ours, document_keys(source, with_text=False)))
    problem = f"{len(strays):,} documents have a file and line that {source.name} lacks."
    expect(len(strays) == 0, f"{problem} The first is document {strays[:1].sum()}.")
    return f"all {len(ours):,} documents lead back to {source.name}"


def document_keys(snapshot: Snapshot, *, with_text: bool = True) -> NDArray[np.uint64]:
    """A hash of each document's file, line and text."""

    def keys(piece: Piece) -> NDArray[np.uint64]:
        table = piece.read(["file", "line", *["text"] * with_text])
        found = to_numpy(table["line"]).astype(np.uint64)
        for name in ("file", "text")[: 1 + with_text]:
            hashes = np.frombuffer(b"".join(digests(*text_buffers(table[name]))), np.uint64)[::2]
            found = found * _ODD + hashes
        return found

    return np.concatenate(list(thread_map(keys, snapshot.pieces)))


def _file_digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


CHECKS: dict[str, Check] = {"intact": intact, "counts": counts}
DERIVED: dict[str, Check] = {"origins": origins}
