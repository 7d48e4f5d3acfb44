"""Checks of the snapshots in data/raw."""

import hashlib
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq

from corpusmill.audit.verify.contamination import decontaminated
from corpusmill.audit.verify.subject import Check, Skipped, Subject, compare, expect
from corpusmill.core.arrays import digests, text_buffers, to_numpy
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import MANIFEST, Piece, open_snapshot


def intact(subject: Subject) -> str:
    snapshot = open_snapshot(subject.path)
    paths = [piece.path for piece in snapshot.pieces]
    expect(
        sorted(subject.path.glob("*.parquet")) == paths, "Its files are not those that its manifest lists."
    )
    actual = hashlib.sha256(b"".join(thread_map(_file_digest, paths))).hexdigest()
    compare(subject.path / MANIFEST, snapshot.manifest, {"sha256": actual})
    return f"its files have the recorded hash, {actual[:12]}"


def counts(subject: Subject) -> str:
    snapshot = open_snapshot(subject.path)
    rows = [pq.read_metadata(piece.path).num_rows for piece in snapshot.pieces]
    found = {"kept": sum(rows), "sha256": snapshot.manifest["sha256"]}  # which `intact` has recomputed
    compare(subject.path / MANIFEST, snapshot.manifest, found | {"pieces": rows})
    return compare(subject.metrics_path, subject.metrics, found)


def duplicates(subject: Subject) -> str:
    if not subject.params.sources.curated[subject.path.name].dedup:
        raise Skipped("It has no `dedup` setting.")
    pieces = open_snapshot(subject.path).pieces
    hashes = np.frombuffer(b"".join(thread_map(_text_digests, pieces)), "V16")
    copies = len(hashes) - len(np.unique(hashes))
    expect(copies == 0, f"{copies:,} documents equal an earlier one.")
    return f"none of {len(hashes):,} documents is there twice"


def lengths(subject: Subject) -> str:
    settings = subject.params.sources.curated[subject.path.name]
    if not (settings.min_chars or settings.max_chars):
        raise Skipped("It has no `min_chars` or `max_chars` setting.")
    pieces = open_snapshot(subject.path).pieces
    found = np.concatenate(list(thread_map(lambda piece: to_numpy(pc.utf8_length(piece.texts())), pieces)))
    span = f"documents have {found.min():,} to {found.max():,} characters"
    fits = (settings.min_chars or 0) <= found.min() and found.max() <= (settings.max_chars or np.inf)
    expect(fits, f"Its {span}, which `min_chars` or `max_chars` rules out.")
    return span


def _file_digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def _text_digests(piece: Piece) -> bytes:
    return b"".join(digests(*text_buffers(piece.texts())))


RAW: dict[str, Check] = {"intact": intact, "counts": counts}
CURATED = RAW | {"duplicates": duplicates, "lengths": lengths, "references": decontaminated}
