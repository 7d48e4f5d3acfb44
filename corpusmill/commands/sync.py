"""`corpusmill sync`: write our stanzas of dvc.yaml from the sections of params.yaml."""

import argparse
import shutil

from corpusmill.core.errors import printable
from corpusmill.core.files import write_bytes
from corpusmill.project import layout
from corpusmill.project.built import leftovers, lock_bytes, read_lock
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
    listing = printable("".join(f"\n  {path.as_posix()}" for path in paths))
    if not arguments.prune:
        if paths:
            print(f"No stage makes these any more. `corpusmill sync --prune` removes them:{listing}")
        return
    for path in paths:
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    if stages:
        kept = {name: stage for name, stage in read_lock().items() if name not in stages}
        write_bytes(layout.LOCK, lock_bytes(kept))
    print(f"Removed what no stage makes any more:{listing}" if paths else "There is nothing to remove.")
