"""Run a stage script: load its settings, guard its run and write its metrics.

The scripts import only from this module and from `corpusmill.steps`.
"""

import gc
import inspect
import os
import re
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, TypeVar

from corpusmill.core import layout
from corpusmill.core.errors import CorpusmillError, run_for_user
from corpusmill.core.files import before_publishing, remove_unfinished, unfinished, write_json, write_receipts
from corpusmill.core.parallel import worker_count
from corpusmill.settings.params import Params as Params
from corpusmill.settings.params import load_params as load_params

Settings = TypeVar("Settings")

_LOCKS = Path(".dvc/tmp/corpusmill")


def run_stage(main: Callable[..., None]) -> None:
    """Call `main` with the command line's arguments, which dvc.yaml supplies."""

    def start() -> None:
        names, script = _arguments(inspect.signature(main)), Path(sys.argv[0]).stem
        if script not in layout.UNREVISED:
            from corpusmill.project.revisions import refuse_other_behaviour  # it brings the YAML parser

            refuse_other_behaviour([script])
        _limit_library_threads(worker_count())
        _exit_on_signals()
        gc.freeze()
        if not layout.PARAMS.exists():  # `main` says so, and a stray folder gets no files
            main(*names)
            return
        stage = re.sub(r"[^\w@.-]", "_", "@".join([script, *names]))[:200]
        # Temporary files go beside the outputs, where there is room for data.
        with _only_run(stage), unfinished(layout.DATA / f"{stage}.scratch") as scratch:
            scratch.mkdir()
            tempfile.tempdir = str(scratch.absolute())
            before_publishing.append(write_receipts)
            try:
                main(*names)
            finally:
                before_publishing.clear()
        gc.freeze()  # or Python searches all that the stage made for cycles, only to exit

    run_for_user(start)


def _arguments(signature: inspect.Signature) -> list[str]:
    """Options after the names are for DVC, which sees some things, such as a mapping's order, only there."""
    for arguments in (sys.argv[1:], list(takewhile(lambda word: not word.startswith("--"), sys.argv[1:]))):
        with suppress(TypeError):
            signature.bind(*arguments)
            return arguments
    expected = " ".join(signature.parameters).upper() or "no arguments"
    raise CorpusmillError(f"This stage takes {expected}. `dvc repro` runs it for you.")


@contextmanager
def _only_run(stage: str) -> Iterator[None]:
    """Two runs of a stage would write into each other's unfinished files."""
    from zc.lockfile import LockError, LockFile

    try:
        _LOCKS.mkdir(parents=True, exist_ok=True)
        lock = LockFile(_LOCKS / stage)
    except LockError:
        raise CorpusmillError(
            f"{stage} is already running in this project. Wait for it, or end it."
        ) from None
    except OSError as error:
        raise CorpusmillError(
            f"{_LOCKS.as_posix()} can't be written ({error.strerror}). Mend that, and run this again."
        ) from None
    with closing(lock):
        yield


def _exit_on_signals() -> None:
    """End the stage at once when it is told to. An exception would wait for each piece under way."""

    def stop(number: int, _: object) -> None:
        remove_unfinished()
        os._exit(128 + number)

    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, stop)


def _limit_library_threads(count: int) -> None:
    os.environ["RAYON_NUM_THREADS"] = str(count)
    if pyarrow := sys.modules.get("pyarrow"):
        pyarrow.set_cpu_count(count)


def present(settings: Settings | None, key: str) -> Settings:
    """The settings of a stage that has a section to itself."""
    if settings is None:
        raise CorpusmillError(f"params.yaml has no `{key}` section. Add it, or run `corpusmill sync`.")
    return settings


def entry(section: Mapping[str, Settings], key: str, name: str) -> Settings:
    """The settings of one `foreach` stage."""
    if name not in section:
        raise CorpusmillError(f"params.yaml: {key} has no entry {name!r}. It has: {', '.join(section)}.")
    return section[name]


def write_metrics(metrics: Mapping[str, Any], stage: str, name: str | None = None) -> None:
    write_json(layout.metrics_path(stage, name), metrics)


def publish_source(manifest: Mapping[str, Any], stage: str, source: str) -> None:
    """Write the card and the metrics of a new snapshot."""
    write_json(layout.card_path(source), manifest)
    omitted = {"format_version", "length_histogram", "pieces"}
    write_metrics({key: value for key, value in manifest.items() if key not in omitted}, stage, source)
