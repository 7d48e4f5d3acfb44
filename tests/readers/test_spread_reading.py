"""Threads and a cluster's workers give the snapshot, and the error, that one thread gives."""

import gzip
import os
import random
from contextlib import nullcontext
from pathlib import Path

import pytest

from corpusmill.core.errors import CorpusmillError
from corpusmill.core.terminal import Progress
from corpusmill.readers import cluster
from corpusmill.readers.files import SourceFile
from corpusmill.readers.groups import Group
from tests.cluster.stand_in import shared_cluster
from tests.helpers import folder_bytes
from tests.readers.reading import column, jsonl, snapshot_of, write

pytestmark = pytest.mark.usefixtures("in_project", "small_pieces")

TEXTS = [f"Document {number}. " * 9 for number in range(400)]
LINES = jsonl({"text": text, "id": number} for number, text in enumerate(TEXTS)).encode().splitlines(True)
WHOLE = gzip.compress(b"".join(LINES))
WITH_BAD_ROW = gzip.compress(b"".join([*LINES[:300], b"{oops\n", *LINES[300:]]))


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("corpusmill.readers.files.BLOCK_BYTES", 17_000)
    monkeypatch.setattr("corpusmill.readers.gathering._BYTES_WORTH_THREADS", 0)
    monkeypatch.setattr("corpusmill.readers.groups.BLOCK_BYTES", 1)


@pytest.fixture(params=["1 thread", "3 threads", "cluster"])
def anywhere(request, monkeypatch, in_project):
    monkeypatch.setenv("CORPUSMILL_WORKERS", "3" if request.param == "3 threads" else "1")
    with shared_cluster() if request.param == "cluster" else nullcontext():
        yield


@pytest.mark.parametrize("settings", [{}, {"columns": ["id"]}])
def test_every_row_comes_once_and_in_order(anywhere, settings, monkeypatch):
    array = gzip.compress(b"[" + b",".join(LINES) + b"]")
    files = {"p/a.jsonl.gz": WHOLE, "p/b.json.gz": array, "p/c.jsonl": LINES[0], "p/d.jsonl.gz": WITH_BAD_ROW}
    write(files)
    steps = []
    monkeypatch.setattr(Progress, "update", lambda _, step: steps.append(step))
    snapshot = snapshot_of("p", max_bad_rows=1, **settings)
    assert column(snapshot) == TEXTS * 2 + TEXTS[:1] + TEXTS
    assert column(snapshot, "line") == [*range(1, 401), *range(1, 401), 1, *range(1, 301), *range(302, 402)]
    assert snapshot.manifest["listed"]["bad_row"][0].startswith("p/d.jsonl.gz, line 301")
    assert sum(steps) == sum(map(len, files.values()))


@pytest.mark.parametrize(
    ("second", "third", "allowed", "message"),
    [
        (WITH_BAD_ROW, WHOLE[:-9], 0, "p/b.jsonl.gz, line 301: not valid JSON"),
        (WITH_BAD_ROW, WITH_BAD_ROW, 1, "p/c.jsonl.gz, line 301: .* more bad rows than the 1"),
        (WHOLE[:-9], WITH_BAD_ROW, 0, "p/b.jsonl.gz: this compressed file is cut off"),
        (WHOLE, WHOLE[:-8] + bytes(4) + WHOLE[-4:], 0, "p/c.jsonl.gz: this compressed file .* damaged"),
    ],
    ids=["bad row", "too many bad rows", "cut off", "wrong checksum"],
)
def test_the_first_fault_is_the_one_reported(anywhere, second, third, allowed, message):
    write({"p/a.jsonl.gz": WHOLE, "p/b.jsonl.gz": second, "p/c.jsonl.gz": third})
    with pytest.raises(CorpusmillError, match=message):
        snapshot_of("p", max_bad_rows=allowed)


@pytest.mark.parametrize("seed", [0, 3, 4, 5])
def test_workers_write_the_same_bytes_whatever_types_a_column_has(seed, monkeypatch):
    monkeypatch.setattr("corpusmill.readers.groups.BLOCK_BYTES", 50_000)
    draw = random.Random(seed)
    kinds = [[None], ["a", "é"], [1, 2], [0.5, 2.0], [True], [{"k": 1}, "b"]]
    for number in range(12):
        values = draw.choice(kinds[: seed + 1])
        rows = [{"text": text, "tag": draw.choice(values)} for text in draw.sample(TEXTS, 40)]
        write({f"p/{number}.jsonl": jsonl([*rows, {"text": "Last.", "tag": None}])})
    settings = {"columns": ["tag"], **({"shuffle": {"seed": 1, "buffer": 50}} if seed % 2 else {})}
    here = folder_bytes(snapshot_of("p", **settings).pieces[0].path.parent)
    with shared_cluster() as ray:
        assert folder_bytes(snapshot_of("p", **settings).pieces[0].path.parent) == here
    assert ray.tasks > len(here) > 3


def test_a_worker_leaves_another_file_of_the_same_path_size_and_time_unread():
    write({"a.txt": "new"})
    file = SourceFile("a.txt", None, 3, "a.txt")
    version, written = cluster._version(file), Path("a.txt").stat()
    while Path("a.txt").stat().st_ctime_ns == written.st_ctime_ns:
        write({"a.txt": "old"})
        os.utime("a.txt", ns=(written.st_mtime_ns, written.st_mtime_ns))
    assert cluster._outlined_batches(None, (Group([file], False), [version])) is None
