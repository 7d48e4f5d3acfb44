"""Map a pure function over fixed pieces, on this machine or on Ray, and yield the results in order.

Pieces never depend on the worker count. Budgets, duplicate removal, randomness and float arithmetic stay with
the caller, so the bytes of an output don't depend on where its pieces were computed.
"""

import atexit
import gc
import math
import os
import pickle
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypeVar

from corpusmill.core.cluster import Cluster, cluster_address, cluster_cores, shared_folder
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.memo import NO_MEMO, Entry, Memo

if TYPE_CHECKING:
    from concurrent.futures import Executor

Piece = TypeVar("Piece")
Pending = TypeVar("Pending")
Result = TypeVar("Result")

PIECES_WORTH_PROCESSES = 3  # starting Python again costs about as much as a piece
_MOST_ON_WINDOWS = 61  # processes in a pool


def worker_count() -> int:
    """Return `CORPUSMILL_WORKERS`, or else the number of cores that this process may use."""
    setting = os.environ.get("CORPUSMILL_WORKERS", "").strip()
    if not setting:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return min([cores, *_quotas(Path("/"))])
    if not setting.isdecimal() or int(setting) < 1:
        raise CorpusmillError(f"CORPUSMILL_WORKERS is {setting!r}. Set it to 1 or more, or unset it.")
    return int(setting)


@cache
def _quotas(root: Path) -> list[int]:
    """Return the cores that each cgroup above this process allows it, as `docker --cpus` sets them."""
    quotas, top = [], root / "sys/fs/cgroup"
    try:
        groups = [line.split(":", 2) for line in (root / "proc/self/cgroup").read_text("utf-8").splitlines()]
    except (OSError, ValueError):
        return []
    for _, controllers, group in groups:
        if not controllers:  # cgroup v2
            mount, names = top, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, names = top / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):  # A container may see its own group as the top.
            with suppress(OSError, ValueError):  # No limit is written as `max` in v2, and as -1 in v1.
                quota, period = map(
                    int, " ".join((mount / folder / name).read_text() for name in names).split()
                )
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return quotas


def ordered_map(
    function: Callable[[Piece], Result],
    pieces: Iterable[Piece],
    *,
    holds_gil: bool = False,
    memo: Memo = NO_MEMO,
) -> Generator[Result, None, None]:
    """Map on the Ray cluster at `CORPUSMILL_RAY_ADDRESS`, else on this machine.

    `function` must pickle (a module's function, or a `partial` of one) and must open no file by its name.
    It runs in threads, which suits compiled code. `holds_gil` asks for processes instead.
    A piece whose result is in `memo` goes to no worker, and every other result is put there.
    """
    if cluster_address():
        with Cluster(function, memo) as tasks:
            yield from _in_order(tasks.submit, tasks.collect, pieces, 2 * cluster_cores(), tasks.stage_memo)
        return
    pieces = iter(pieces)
    first = list(islice(pieces, PIECES_WORTH_PROCESSES if holds_gil else 0))
    if len(first) == PIECES_WORTH_PROCESSES and worker_count() > 1:
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor

        workers = min(worker_count(), _MOST_ON_WINDOWS) if sys.platform == "win32" else worker_count()
        # The function may hold a large index, so each process reads it once, and not with every piece.
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            with (path := Path(folder, "function.pickle")).open("wb") as file:
                pickle.dump(function, file, pickle.HIGHEST_PROTOCOL)
            # Not fork: it would copy locks held by the threads of Arrow and the tokenizers.
            pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _follow_parent)
            yield from _pool_map(pool, partial(_apply_saved, path), chain(first, pieces), memo)
    else:
        yield from thread_map(partial(memo.apply, function), chain(first, pieces))


def thread_map(function: Callable[[Piece], Result], pieces: Iterable[Piece]) -> Generator[Result, None, None]:
    """Map in threads, for work that must stay on this machine, such as writing its files."""
    if worker_count() == 1:
        yield from map(function, pieces)
    else:
        from concurrent.futures import ThreadPoolExecutor

        yield from _pool_map(ThreadPoolExecutor(worker_count()), function, pieces)


def storage_map(
    function: Callable[[Piece], Result], pieces: Iterable[Piece]
) -> Generator[Result, None, None]:
    """Map light work on stored data: on a cluster that shares the storage, and else in threads here."""
    return (ordered_map if shared_folder() else thread_map)(function, pieces)


def _apply_saved(path: Path, piece: Any) -> Any:
    return _saved_function(path)(piece)


@cache
def _saved_function(path: Path) -> Any:
    with path.open("rb") as file:
        return pickle.load(file)


def _follow_parent() -> None:
    """Make a worker process leave Ctrl-C to the stage, and end with the stage, also if that is killed."""
    import multiprocessing

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    atexit.register(gc.freeze)  # or the stage waits while Python searches the worker for cycles, only to exit
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait, daemon=True).start()


def _pool_map(
    pool: "Executor", function: Callable[[Piece], Result], pieces: Iterable[Piece], memo: Memo = NO_MEMO
) -> Generator[Result, None, None]:
    from concurrent.futures import BrokenExecutor

    try:
        yield from _in_order(
            lambda piece: pool.submit(function, piece),
            lambda job: job.result(),
            pieces,
            2 * worker_count(),
            memo,
        )
    except BrokenExecutor:
        raise CorpusmillError(
            "A worker process died, most often for lack of memory. Lower CORPUSMILL_WORKERS and run again."
        ) from None
    finally:
        pool.shutdown(cancel_futures=True)


def _in_order(
    submit: Callable[[Piece], Pending],
    collect: Callable[[Pending], Result],
    pieces: Iterable[Piece],
    in_flight: int,
    memo: Memo = NO_MEMO,
) -> Generator[Result, None, None]:
    """Yield results in order, with at most `in_flight` pieces under way.

    If `pieces` raises, the results before that come first, as they do with one worker.
    """

    def finish(entry: Entry, known: Result | None, job: Any) -> Result:
        return entry.save(collect(job)) if known is None else known

    pending: deque[tuple[Entry, Result | None, Pending | None]] = deque()
    pieces, fault = iter(pieces), None
    while True:
        try:
            piece = next(pieces)
        except StopIteration:
            break
        except Exception as error:
            fault = error
            break
        entry = memo.entry(piece)
        known = entry.load()
        pending.append((entry, known, submit(piece) if known is None else None))
        if len(pending) >= in_flight:
            yield finish(*pending.popleft())
    while pending:
        yield finish(*pending.popleft())
    if fault:
        raise fault
