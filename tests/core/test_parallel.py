import os
import time

import pytest

from corpusmill.core.errors import CorpusmillError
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
