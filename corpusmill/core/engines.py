"""Share one gigatoken engine among the threads, and keep its memory bounded.

An engine caches every distinct word that it meets, with no limit. A new one is slow for about 100 MB of
text, so engines are replaced only once the process has really grown. No id depends on when that happens.
"""

import ctypes
import math
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import pyarrow as pa

from corpusmill.core.parallel import worker_count

Engine = TypeVar("Engine")

# Both limits count once for each thread, and twice at least.
# A thread's cache doubles to 128 MB at 1.6 million words.
MOST_GROWTH = 80 << 20
_SMALL_PROCESS = 256 << 20  # up to this size, growth does no harm


class _Pool:
    def __init__(self) -> None:
        self.engines: dict[Hashable, Any] = {}
        self.threads: set[int] = set()
        self.in_use = 0
        self.least_memory = math.inf


_pool = _Pool()
_changed = threading.Condition()


@contextmanager
def borrowed_engine(key: Hashable, build: Callable[[], Engine]) -> Iterator[Engine]:
    """The engine of the tokenizer that `key` stands for. Other threads may be using it too.

    Keep no reference to it after the block, and borrow no other inside it.
    """
    with _changed:
        _pool.threads.add(threading.get_ident())
        threads = max(2, min(len(_pool.threads), worker_count()))
        # Waiting frees the old engines before new ones are built.
        while _resident_bytes() > max(_SMALL_PROCESS * threads, _pool.least_memory + MOST_GROWTH * threads):
            if _pool.in_use:
                _changed.wait()
            else:
                _pool.engines.clear()
                _pool.least_memory = math.inf
                _return_free_memory()
        if key not in _pool.engines:
            _pool.engines[key] = build()
        _pool.least_memory = min(_pool.least_memory, _resident_bytes())
        _pool.in_use += 1
    try:
        yield _pool.engines[key]
    finally:
        with _changed:
            _pool.in_use -= 1
            _changed.notify_all()


def _resident_bytes() -> int:
    import psutil

    return int(psutil.Process().memory_info().rss)


def _return_free_memory() -> None:
    """Allocators keep freed memory, which would count as in use and raise the limit at each replacement."""
    pa.default_memory_pool().release_unused()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
