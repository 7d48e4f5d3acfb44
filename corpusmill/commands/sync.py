"""`corpusmill sync`: write our stanzas of dvc.yaml from the sections of params.yaml."""

import argparse
from pathlib import Path

from corpusmill.core.errors import printable
from corpusmill.core.files import write_bytes
from corpusmill.project import layout
from corpusmill.project.built import leftovers, lock_bytes, read_lock, remove_output
from corpusmill.project.settings.params import load_params
from corpusmill.project.sync import sync


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--prune", action="store_true", help="remove the outputs that no stage makes any more"
    )


def run(arguments: argparse.Namespace) -> None:
    params = load_params()
    changed = sync(params)
    print(f"dvc.yaml: updated {', '.join(changed)}." if changed else "dvc.yaml is up to date.")
    stages, paths = leftovers(params)
    if not arguments.prune:
        if paths:
            print(f"No stage makes these any more. `corpusmill sync --prune` removes them:{_listing(paths)}")
        return
    foreign = [file for path in paths for file in remove_output(path)]
    if stages:
        kept = {name: stage for name, stage in read_lock().items() if name not in stages}
        write_bytes(layout.LOCK, lock_bytes(kept))
    removed = [path for path in paths if path not in foreign]
    print(
        f"Removed what no stage makes any more:{_listing(removed)}"
        if removed
        else "There is nothing to remove."
    )
    if foreign:
        print(f"Kept these files, which corpusmill did not write:{_listing(foreign)}")


def _listing(paths: list[Path]) -> str:
    return printable("".join(f"\n  {path.as_posix()}" for path in paths))
