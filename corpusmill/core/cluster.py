"""Run one function's tasks on the user's Ray cluster. This only ever connects to one, and starts none.

The package's own source is sent along, so the workers run the same code as the stage. If they all see the
stage's scratch folder, they read their pieces and use the remembered work themselves, and leave what is large
there (`bulk.py`). Otherwise every piece and result travels through the stage.
"""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from corpusmill.core.bulk import pack, unpack
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.memo import NO_MEMO, Memo, active_store, using
from corpusmill.core.memo_store import Store

_CONNECT_SECONDS = 4
_CANCEL_SECONDS = 30
_RETRIES = 5  # of a piece whose worker or node died
# Ray speaks gRPC, so it answers HTTP/2's greeting with a frame of settings.
_HTTP2_GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\4\0\0\0\0\0"
_SETTINGS_FRAME = b"\4"

_scratch: Path | None = None  # in a stage, the folder that it offers to the workers
_working_in: Path | None = None  # in a worker, the shared folder of its task


def cluster_address() -> str:
    """Return the Ray cluster's address, which is empty if the work stays on this machine."""
    return os.environ.get("CORPUSMILL_RAY_ADDRESS", "").strip()


def cluster_cores() -> int:
    return max(1, int(_connect(cluster_address()).cluster_resources().get("CPU", 0)))


@contextmanager
def sharing(scratch: Path) -> Iterator[None]:
    """Offer a cluster's workers a stage's scratch folder, and so the folder that it lies in."""
    global _scratch
    _scratch = scratch.resolve()
    try:
        yield
    finally:
        _scratch = None


def shared_folder() -> Path | None:
    """Return the folder in which the stage and all its workers can leave files, if there is one."""
    if _working_in or not (_scratch and cluster_address()):
        return _working_in
    return _probed(_scratch)


def shared_path(path: Path) -> Path | None:
    """Return where the workers find one of the project's outputs, or None if it has to be sent to them."""
    if _working_in or (folder := shared_folder()) is None:
        return None
    return resolved if (resolved := path.resolve()).is_relative_to(folder.parent.parent) else None


@cache
def _probed(scratch: Path) -> Path | None:
    """Return a folder that every node has written to. Its name is new, so no copy of the project has it."""
    (folder := scratch / os.urandom(8).hex()).mkdir()
    ray = _connect(cluster_address())
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    nodes = [node["NodeID"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    # A cluster that scales up from no nodes starts one for an ordinary task.
    places = [{"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(n, False)} for n in nodes]
    marks = {folder / str(number): place for number, place in enumerate(places or [{"num_cpus": 1}])}
    jobs = [ray.remote(max_retries=_RETRIES, **place)(_mark).remote(mark) for mark, place in marks.items()]
    with suppress(ray.exceptions.RayError, OSError):
        ray.get(jobs)
        # What another user writes, this one may be unable to read or to remove.
        if all(mark.stat().st_uid == folder.stat().st_uid for mark in marks):
            return folder
    problem = f"Not every Ray node can write to {scratch} as this user"
    print(f"{problem}, so all text goes through this machine.", file=sys.stderr)
    return None


def _mark(path: Path) -> None:
    path.touch()


@dataclass(frozen=True)
class _Work:
    """What each of a map's tasks needs. All but the function is for shared storage."""

    function: Callable[[Any], Any]
    folder: Path | None = None
    memo: Memo = NO_MEMO
    store: Store | None = None


class Cluster:
    """One function's tasks on a Ray cluster. Those still pending are cancelled at the end."""

    def __init__(self, function: Callable[[Any], Any], memo: Memo) -> None:
        self._ray, self._folder = _connect(cluster_address()), shared_folder()
        self._work = _Work(function, self._folder)
        if self._folder and (store := active_store()):
            with suppress(OSError):  # By this folder a worker can tell that it sees the store.
                store.folder.mkdir(parents=True, exist_ok=True)
            self._work = _Work(function, self._folder, memo, store)
        self._task = self._ray.remote(max_retries=_RETRIES)(_apply)
        self._pending: set[Any] = set()
        self.stage_memo = NO_MEMO if self._folder else memo  # what is left for the stage to look up

    @cached_property
    def _sent_work(self) -> Any:
        return self._ray.put(self._work)

    def submit(self, piece: Any) -> Any:
        # In a list, so that Ray passes a piece of any type on as it is.
        job = self._task.remote(self._sent_work, [pack(piece, self._folder) if self._folder else piece])
        self._pending.add(job)
        return job

    def collect(self, job: Any) -> Any:
        self._pending.remove(job)
        try:
            result, use = self._ray.get(job)
        except self._ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None)
            if isinstance(cause, CorpusmillError):
                raise cause from None
            raise CorpusmillError(
                f"A piece failed on the Ray cluster. Check that every node is up, and has this Python and "
                f"requirements.txt installed.\n{error}"
            ) from None
        if self._work.store and use:
            self._work.store.adopt(*use)
        return unpack(result) if self._folder else result

    def __enter__(self) -> "Cluster":
        return self

    def __exit__(self, *_: object) -> None:
        if self._pending and self._ray.is_initialized():
            for job in self._pending:
                self._ray.cancel(job)
            if self._folder:  # They may be writing to a folder that is about to be removed.
                jobs = list(self._pending)
                self._ray.wait(jobs, num_returns=len(jobs), timeout=_CANCEL_SECONDS)


def _apply(work: _Work, piece: list[Any]) -> tuple[Any, Any]:
    """Run one task on a worker. Return its result, and what it did with the remembered work."""
    global _working_in
    if work.folder is None:
        return work.function(piece[0]), None
    if not work.folder.is_dir():
        raise CorpusmillError(
            f"A Ray node that joined during this stage can't reach {work.folder.parent.parent}, as the "
            "others can. Mount it there at the same path, and run this again."
        )
    _working_in = work.folder
    # `data` may lie on a shared disk, and the rest of the project not.
    store = work.store if work.store and work.store.folder.is_dir() else None
    try:
        with using(store):
            result = (work.memo if store else NO_MEMO).apply(work.function, unpack(piece[0]))
        return pack(result, work.folder), store and (store.found, store.computed)
    finally:
        _working_in = None


def _connect(address: str) -> Any:
    import logging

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
    """Refuse an address where no Ray answers.

    Ray itself retries for minutes, and takes some addresses as an order to start a cluster.
    """
    import socket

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
                if connection.recv(9)[3:4] != _SETTINGS_FRAME:  # the type, in a frame's header of 9 bytes
                    raise OSError("what answers there is not Ray")
    except OSError as error:
        raise _unusable(address, f"it can't be reached ({error}). Start the cluster") from None


def _unusable(address: str, problem: str) -> CorpusmillError:
    return CorpusmillError(f"CORPUSMILL_RAY_ADDRESS is {address}, but {problem}, or unset it to run here.")
