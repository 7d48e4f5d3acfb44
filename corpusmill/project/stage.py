"""What every stage script does around its recipe."""

import gc
import inspect
import os
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from corpusmill.core.errors import CorpusmillError, run_for_user
from corpusmill.core.files import write_json
from corpusmill.core.parallel import worker_count
from corpusmill.project import layout

Entry = TypeVar("Entry")


def run_stage(main: Callable[..., None]) -> None:
    """Call `main` with the command line's arguments, which dvc.yaml supplies."""

    def start() -> None:
        signature = inspect.signature(main)
        try:
            signature.bind(*sys.argv[1:])
        except TypeError:
            arguments = " ".join(signature.parameters).upper() or "no arguments"
            raise CorpusmillError(f"This stage takes {arguments}. `dvc repro` runs it for you.") from None
        _limit_library_threads(worker_count())
        # Stages make few cycles, and the default pace spends more on a parsed vocabulary than parsing did.
        gc.freeze()
        gc.set_threshold(200_000)
        main(*sys.argv[1:])

    run_for_user(start)


def _limit_library_threads(count: int) -> None:
    os.environ["RAYON_NUM_THREADS"] = str(count)
    if pyarrow := sys.modules.get("pyarrow"):
        pyarrow.set_cpu_count(count)


def entry(section: Mapping[str, Entry], key: str, name: str) -> Entry:
    """The settings of one `foreach` stage."""
    if name not in section:
        raise CorpusmillError(f"params.yaml: {key} has no entry {name!r}. It has: {', '.join(section)}.")
    return section[name]


def write_metrics(metrics: Mapping[str, Any], stage: str, name: str | None = None) -> None:
    write_json(layout.metrics_path(stage, name), metrics)


def write_card(manifest: Mapping[str, Any], group: str, source: str) -> None:
    write_json(layout.cards_path(group) / f"{source}.json", manifest)


def publish_source(manifest: Mapping[str, Any], stage: str, source: str) -> None:
    """Write the card and the metrics of a new snapshot."""
    write_card(manifest, "sources", source)
    if stage != "curate":  # curation depends on this group, so it can't be part of it
        write_card(manifest, "inputs", source)
    omitted = {"format_version", "length_histogram", "pieces"}
    write_metrics({key: value for key, value in manifest.items() if key not in omitted}, stage, source)


def remove_leftovers(folder: Path, names: Collection[str]) -> None:
    """DVC leaves the outputs of a removed entry on disk, where they would change the hash of a folder dep."""
    for file in folder.glob("*.*"):
        if file.stem not in names:
            file.unlink()
