"""A small process that outlives a killed stage, to remove its unfinished files.

The stage tells it through a pipe what to watch and what to forget. The pipe closes however the stage ends.
"""

import json
import os
import shutil
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_pipes: list[int] = []  # to the janitor, while there is one


@contextmanager
def on_duty() -> Iterator[None]:
    import subprocess

    # In a session of its own, so that a signal to the stage's whole group spares it.
    command, quiet = [sys.executable, "-I", "-S", __file__], subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    ) as janitor:
        assert janitor.stdin
        _pipes.append(janitor.stdin.fileno())

        def stop(number: int, _: object) -> None:
            """At once: an exception would wait for every piece that a worker has begun."""
            if _pipes:
                os.close(_pipes.pop())
                janitor.wait()
            os._exit(128 + number)

        for number in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, stop)
        try:
            yield
        finally:
            _pipes.pop()


@contextmanager
def watching(path: "os.PathLike[str]") -> Iterator[None]:
    """If this process dies inside the block, the path is removed."""
    name = os.path.abspath(path)  # noqa: PTH100
    _tell(name, is_watched=True)
    try:
        yield
    finally:
        _tell(name, is_watched=False)


def _tell(name: str, *, is_watched: bool) -> None:
    for pipe in _pipes[-1:]:
        with suppress(OSError):  # the build matters more than a janitor that has been killed
            os.write(pipe, json.dumps([name, is_watched]).encode() + b"\n")


def _sweep() -> None:
    watched = [name for name, is_watched in dict(map(json.loads, sys.stdin)).items() if is_watched]
    for name in watched:
        with suppress(OSError):
            if os.path.isdir(name):  # noqa: PTH112
                # Out of the way first, since the stage's next run takes the same name.
                aside = f"{name}.{os.getpid()}.unfinished"
                os.replace(name, aside)
                shutil.rmtree(aside)
            else:
                os.remove(name)  # noqa: PTH107


if __name__ == "__main__":
    _sweep()
