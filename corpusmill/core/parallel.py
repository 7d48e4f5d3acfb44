"""All parallel work: map a pure function over fixed pieces, and yield the results in order.

Pieces never depend on the worker count. Budgets, duplicate removal, randomness and float arithmetic
stay with the caller, so the bytes of an output don't depend on where its pieces were computed.
"""

import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from itertools import chain, islice
from typing import TYPE_CHECKING, TypeVar

from corpusmill.core.errors import CorpusmillError

if TYPE_CHECKING:  # every stage imports this module, and many start no pool
    from concurrent.futures import Executor

Piece = TypeVar("Piece")
Pending = TypeVar("Pending")
Result = TypeVar("Result")

_PIECES_WORTH_PROCESSES = 3  # starting Python again costs about as much as a piece


def worker_count() -> int:
    """`CORPUSMILL_WORKERS`, else the cores that this process may run on."""
    setting = os.environ.get("CORPUSMILL_WORKERS", "").strip()
    if not setting:
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if not setting.isdecimal() or int(setting) < 1:
        raise CorpusmillError(f"CORPUSMILL_WORKERS is {setting!r}. Set it to 1 or more, or unset it.")
    return int(setting)


def cluster_address() -> str:
    """Empty where the work stays on this machine."""
    return os.environ.get("CORPUSMILL_RAY_ADDRESS", "").strip()


def ordered_map(
    function: Callable[[Piece], Result], pieces: Iterable[Piece], *, holds_gil: bool = False
) -> Generator[Result, None, None]:
    """Map on the Ray cluster at `CORPUSMILL_RAY_ADDRESS`, else on this machine.

    `function` must pickle (a module's function, or a `partial` of one) and must not touch the disk.
    It runs in threads, which suits compiled code. `holds_gil` asks for processes instead.
    """
    if address := cluster_address():
        from corpusmill.core.cluster import Cluster

        with Cluster(address, function) as cluster:
            yield from in_order(cluster.submit, cluster.collect, pieces, cluster.in_flight)
        return
    pieces = iter(pieces)
    first = list(islice(pieces, _PIECES_WORTH_PROCESSES if holds_gil else 0))
    if len(first) == _PIECES_WORTH_PROCESSES and worker_count() > 1:
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor

        # Not fork: it would copy locks held by the threads of Arrow and the tokenizers.
        pool = ProcessPoolExecutor(worker_count(), multiprocessing.get_context("spawn"), _follow_parent)
        yield from _pool_map(pool, function, chain(first, pieces))
    else:
        yield from thread_map(function, chain(first, pieces))


def _follow_parent() -> None:
    """In a worker: leave Ctrl-C to the stage, and end with it, also if it is killed."""
    import multiprocessing

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()


def thread_map(function: Callable[[Piece], Result], pieces: Iterable[Piece]) -> Generator[Result, None, None]:
    """The ordered map for work that must stay on this machine, such as writing its files."""
    if worker_count() == 1:
        yield from map(function, pieces)
    else:
        from concurrent.futures import ThreadPoolExecutor

        yield from _pool_map(ThreadPoolExecutor(worker_count()), function, pieces)


def _pool_map(
    pool: "Executor", function: Callable[[Piece], Result], pieces: Iterable[Piece]
) -> Generator[Result, None, None]:
    from concurrent.futures import BrokenExecutor

    try:
        yield from in_order(
            lambda piece: pool.submit(function, piece), lambda job: job.result(), pieces, 2 * worker_count()
        )
    except BrokenExecutor:
        raise CorpusmillError(
            "A worker process died, most often for lack of memory. Lower CORPUSMILL_WORKERS and run again."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def in_order(
    submit: Callable[[Piece], Pending],
    collect: Callable[[Pending], Result],
    pieces: Iterable[Piece],
    in_flight: int,
) -> Generator[Result, None, None]:
    """If `pieces` raises, the results before that come first, as they do with one worker."""
    pending: deque[Pending] = deque()
    pieces, fault = iter(pieces), None
    while True:
        try:
            piece = next(pieces)
        except StopIteration:
            break
        except Exception as error:
            fault = error
            break
        pending.append(submit(piece))
        if len(pending) >= in_flight:
            yield collect(pending.popleft())
    while pending:
        yield collect(pending.popleft())
    if fault:
        raise fault
