"""Run the ordered map's pieces on the user's Ray cluster. This only ever connects; it starts no cluster.

Pieces travel as bytes and the package's own source is sent along, so the workers run the same code as
the driver, and need no shared file system. Only `ingest` uses one, if it is there.
"""

import logging
import os
import socket
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from corpusmill.core.errors import CorpusmillError
from corpusmill.core.parallel import in_order

_CONNECT_SECONDS = 4
_RETRIES = 5  # of a piece whose worker or node died
_FETCHED_AT_ONCE = 8  # items of a streamed result
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"
_SETTINGS_FRAME = b"\4"


class Cluster:
    def __init__(self, address: str, function: Callable[[Any], Any]) -> None:
        self._ray = _connect(address)
        self._function = self._ray.put(function)
        self._task = self._ray.remote(max_retries=_RETRIES)(_apply)
        self._pending: set[Any] = set()
        self.in_flight = 2 * max(1, int(self._ray.cluster_resources().get("CPU", 0)))

    def submit(self, piece: Any) -> Any:
        # In a list, so that Ray passes a piece of any type on as it is.
        job = self._task.remote(self._function, [piece])
        self._pending.add(job)
        return job

    def collect(self, job: Any) -> Any:
        self._pending.remove(job)
        try:
            return self._ray.get(job)
        except self._ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if isinstance(cause, CorpusmillError):
                raise cause from None
            raise CorpusmillError(
                f"A piece failed on the Ray cluster. Check that every node is up, and has this Python and "
                f"requirements.txt installed.\n{error}"
            ) from None

    def fetch(self, stored: list[Any]) -> Iterator[Any]:
        """Take items out of the object store, and free them. They end early if their worker has died."""
        while stored:
            try:
                items = self._ray.get(stored[:_FETCHED_AT_ONCE])
            except self._ray.exceptions.RayError:
                return
            del stored[:_FETCHED_AT_ONCE]
            yield from items

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        if self._ray.is_initialized():
            for job in self._pending:
                self._ray.cancel(job)


def streamed_map(
    address: str, function: Callable[[Any], Iterable[Any]], pieces: Iterable[Any]
) -> Generator[Iterator[Any], None, None]:
    """The ordered map for results too large to hold: each is a run of items, which are fetched as needed.

    They wait in Ray's object store, which spills to disk. A run can break off, so let it mark its own end.
    """
    with Cluster(address, partial(_stored, function)) as cluster:
        yield from map(cluster.fetch, in_order(cluster.submit, cluster.collect, pieces, cluster.in_flight))


def _stored(function: Callable[[Any], Iterable[Any]], piece: Any) -> list[Any]:
    import ray

    return [ray.put(item) for item in function(piece)]


def _apply(function: Callable[[Any], Any], piece: list[Any]) -> Any:
    return function(piece[0])


def _connect(address: str) -> Any:
    _check_reachable(address)
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise _unusable(address, 'Ray is not installed. Run `pip install "ray[client]==2.61.0"`') from None
    if not ray.is_initialized():
        environment = {
            "py_modules": [str(Path(__file__).parent.parent)],
            "excludes": ["__pycache__"],
            # Ray runs a piece on each core already.
            "env_vars": {"CORPUSMILL_RAY_ADDRESS": "", "CORPUSMILL_WORKERS": "1", "RAYON_NUM_THREADS": "1"},
        }
        try:
            ray.init(address, runtime_env=environment, logging_level=logging.ERROR, log_to_driver=False)
        except Exception as error:  # Ray raises plain ConnectionErrors, RuntimeErrors and ValueErrors
            raise _unusable(address, f"Ray refused to join it: {error}\nMend that") from None
    return ray


def _check_reachable(address: str) -> None:
    """Ray itself retries for minutes, and takes some addresses as an order to start a cluster."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise _unusable(address, "that has no port. Give HOST:6379 on a node, or ray://HOST:10001 elsewhere")
    try:
        with socket.create_connection((host, port), _CONNECT_SECONDS) as connection:
            if os.environ.get("RAY_USE_TLS", "0").lower() in ("0", "false"):
                connection.sendall(_HTTP2_GREETING)
                if connection.recv(9)[3:4] != _SETTINGS_FRAME:
                    raise OSError("what answers there is not Ray")
    except OSError as error:
        raise _unusable(address, f"it can't be reached ({error}). Start the cluster") from None


def _unusable(address: str, problem: str) -> CorpusmillError:
    return CorpusmillError(f"CORPUSMILL_RAY_ADDRESS is {address}, but {problem}, or unset it to run here.")
