import os
import time
from types import SimpleNamespace

import pytest

from corpusmill.core import parallel
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import write_bytes
from corpusmill.core.parallel import ordered_map, worker_count


def square_slowly_at_first(number):
    time.sleep(0.2 if number == 0 else 0)
    return number * number


def refuse_three(number):
    if number == 3:
        raise CorpusmillError("three")
    return number


@pytest.mark.parametrize(("workers", "holds_gil"), [(1, False), (2, False), (3, False), (2, True)])
def test_results_keep_their_order_behind_a_slow_first_piece(monkeypatch, workers, holds_gil):
    monkeypatch.setenv("CORPUSMILL_WORKERS", str(workers))
    results = ordered_map(square_slowly_at_first, range(20), holds_gil=holds_gil)
    assert list(results) == [number * number for number in range(20)]


def test_no_pieces_give_no_results():
    assert list(ordered_map(abs, [], holds_gil=True)) == []


def test_an_error_arrives_after_the_results_before_it():
    results = ordered_map(refuse_three, range(10))
    assert [next(results) for _ in range(3)] == [0, 1, 2]
    with pytest.raises(CorpusmillError, match="three"):
        next(results)


def test_an_error_in_making_the_pieces_arrives_after_the_results_before_it(monkeypatch):
    monkeypatch.setenv("CORPUSMILL_WORKERS", "3")
    results = ordered_map(abs, map(refuse_three, range(10)))
    assert [next(results) for _ in range(3)] == [0, 1, 2]
    with pytest.raises(CorpusmillError, match="three"):
        next(results)


def test_few_pieces_are_in_flight(monkeypatch):
    monkeypatch.setenv("CORPUSMILL_WORKERS", "3")
    pieces = iter(range(1000))
    next(ordered_map(abs, pieces))
    assert next(pieces) == 6


def test_a_dead_process_is_a_clear_error(monkeypatch):
    monkeypatch.setenv("CORPUSMILL_WORKERS", "2")
    with pytest.raises(CorpusmillError, match="Lower CORPUSMILL_WORKERS"):
        list(ordered_map(os._exit, [1, 1, 1, 1], holds_gil=True))


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system has no CPU affinity")
def test_the_default_worker_count_follows_cpu_affinity(monkeypatch):
    monkeypatch.delenv("CORPUSMILL_WORKERS", raising=False)
    monkeypatch.setattr(parallel, "_quotas", lambda _: [])
    cores = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, {min(cores)})
        assert worker_count() == 1
    finally:
        os.sched_setaffinity(0, cores)
    assert worker_count() == len(cores)


@pytest.mark.parametrize("value", ["0", "-1", "two", "1.5"])
def test_a_bad_worker_count_is_refused(monkeypatch, value):
    monkeypatch.setenv("CORPUSMILL_WORKERS", value)
    with pytest.raises(CorpusmillError, match="1 or more"):
        worker_count()


@pytest.mark.parametrize(
    ("groups", "files", "workers"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 128),
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "max 100000"}, 4),
        ("3:cpuset:/\n2:cpu,cpuacct:/x", {"cpu/cpu.cfs_quota_us": "50", "cpu/cpu.cfs_period_us": "100"}, 1),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 128),
    ],
)
def test_the_default_worker_count_keeps_to_a_containers_quota(tmp_path, monkeypatch, groups, files, workers):
    write_bytes(tmp_path / "proc/self/cgroup", groups.encode())
    for name, text in files.items():
        write_bytes(tmp_path / "sys/fs/cgroup" / name, f"{text}\n".encode())
    quotas = parallel._quotas(tmp_path)
    monkeypatch.setattr(parallel, "_quotas", lambda _: quotas)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128))
    monkeypatch.delenv("CORPUSMILL_WORKERS", raising=False)
    assert worker_count() == workers


def test_windows_gets_no_more_processes_than_its_pools_take(monkeypatch):
    from concurrent import futures

    sizes = []
    monkeypatch.setenv("CORPUSMILL_WORKERS", "128")
    monkeypatch.setattr(parallel, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(
        futures, "ProcessPoolExecutor", lambda size, *_: sizes.append(size) or futures.ThreadPoolExecutor(1)
    )
    assert list(ordered_map(abs, [-1, -2, -3], holds_gil=True)) == [1, 2, 3]
    assert sizes == [61]
