"""Unpack and parse compressed JSON Lines on a Ray cluster, whose workers open the files themselves.

A worker stops at anything unusual: a file that it lacks, another format, a fault. The stage then reads the
rest of that file, so every error comes from the stage, as it would without a cluster.
"""

import hashlib
import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import repeat
from pathlib import Path

from corpusmill.core.documents import WHOLE_FILE
from corpusmill.core.errors import warn
from corpusmill.core.parallel import cluster_address
from corpusmill.sources.formats import file_rows, is_packed_json
from corpusmill.sources.json_files import parsed_at_once
from corpusmill.sources.options import ReadOptions, SourceFile, Unreadable
from corpusmill.sources.rows import Event, FileEnd, JsonLines, Rows

# A smaller file is read faster than it is sent. A larger one would flood the cluster's object store.
_SIZES = range(64 << 10, 1 << 30)
_HASHED_BYTES = 1 << 14

_Fingerprint = tuple[int, int, bytes]


def read_on_cluster(files: Sequence[SourceFile], options: ReadOptions) -> Generator[Rows, None, None]:
    """For each file, its first rows, which may be none. A `FileEnd` follows them if they are all."""
    # Workers read whole files, far ahead of where a budget may end.
    sent = [file for file in files if _suits(file)] if cluster_address() and not options.max_documents else []
    if len(sent) < 2:
        yield from repeat(iter(()), len(files))
        return
    from corpusmill.core.cluster import streamed_map

    jobs = ((file.path, file.name, _fingerprint(file.path)) for file in sent if file.path)
    has_warned = False
    with closing(streamed_map(cluster_address(), partial(_worker_rows, options), jobs)) as results:
        for file in files:
            rows = next(results) if _suits(file) else iter(())
            if next(rows, None) is False and not has_warned:
                has_warned = True
                warn(
                    f"{options.setting}: a Ray worker can't reach {file.name}, so this machine reads it, and "
                    "any others like it. To spread the reading, give the files the same path on every node."
                )
            yield rows


def _suits(file: SourceFile) -> bool:
    return file.path is not None and file.size in _SIZES and is_packed_json(file.name)


def _fingerprint(path: str) -> _Fingerprint | None:
    """Tells a file from another that a node has at its path. Most compressed files end with a checksum."""
    try:
        with Path(path).open("rb") as file:
            status, start = os.fstat(file.fileno()), file.read(_HASHED_BYTES)
            file.seek(max(0, status.st_size - _HASHED_BYTES))
            ends = hashlib.sha256(start + file.read(_HASHED_BYTES)).digest()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, ends


def _worker_rows(options: ReadOptions, job: tuple[str, str, _Fingerprint | None]) -> Iterator[object]:
    """First whether this node has the file, and then its rows."""
    path, name, fingerprint = job
    yield (has_file := fingerprint is not None and _fingerprint(path) == fingerprint)
    if not has_file:
        return
    with suppress(Unreadable, OSError), Path(path).open("rb") as file:
        for line, row in file_rows(file, name, options):
            if not isinstance(row, JsonLines | Event):
                return
            yield line, parsed_at_once(row, line, options) if isinstance(row, JsonLines) else row
        yield WHOLE_FILE, FileEnd()
