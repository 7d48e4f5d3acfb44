"""Lend gigatoken engines to threads, and keep their memory bounded.

An engine serves one thread at a time, and caches every distinct word that it meets, with no limit. A new
one is slow for about 100 MB of text, so engines are replaced only once the process has really grown.
No id depends on when that happens.
"""

import math
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

Engine = TypeVar("Engine")

MOST_GROWTH = 192 << 20  # bytes for each engine, which is over two million words


class _Pool:
    def __init__(self) -> None:
        self.idle: dict[Hashable, list[Any]] = {}
        self.engines = 0
        self.least_memory = math.inf


_pool = _Pool()
_lock = threading.Lock()


@contextmanager
def borrowed_engine(key: Hashable, build: Callable[[], Engine]) -> Iterator[Engine]:
    """An idle engine of the tokenizer that `key` stands for, or else a new one."""
    global _pool
    import psutil

    with _lock:
        memory = psutil.Process().memory_info().rss
        if memory > _pool.least_memory + MOST_GROWTH * _pool.engines:
            _pool = _Pool()  # an engine that is out now goes back to the old pool, and is freed with it
        else:
            _pool.least_memory = min(_pool.least_memory, memory)
        idle = _pool.idle.setdefault(key, [])
        engine = idle.pop() if idle else None
        _pool.engines += engine is None
    if engine is None:
        engine = build()
    yield engine
    idle.append(engine)
