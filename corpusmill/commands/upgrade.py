"""`corpusmill upgrade`: move a project to the installed corpusmill, and say what that will rerun."""

import argparse
import textwrap
from collections.abc import Iterable
from pathlib import Path

from corpusmill.core.errors import CorpusmillError, printable
from corpusmill.project import revisions
from corpusmill.project.first_release import plan_first_upgrade
from corpusmill.project.pipeline import read_pipeline
from corpusmill.project.sync import is_copy_of_library
from corpusmill.project.upgrade import plan_upgrade


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="say what would change, and change nothing")


def run(arguments: argparse.Namespace) -> None:
    if revisions.holds_library():
        raise CorpusmillError(
            "This is corpusmill's own repository, which has nothing to upgrade to. Run `make`."
        )
    upgrade = plan_first_upgrade() if is_copy_of_library(read_pipeline()) else plan_upgrade()
    if not upgrade.written and not upgrade.removed:
        print("This project is up to date.")
        return
    certain, possible = upgrade.reruns()
    lines = [f"It writes {_places(upgrade.written)}.", *upgrade.notes]
    if upgrade.removed:
        lines.insert(
            0, f"It removes {len(upgrade.removed)} unchanged files of ours: {_places(upgrade.removed)}."
        )
    lines.append(
        f"These stages will rerun: {', '.join(certain)}."
        if certain
        else "No stage that builds data will rerun."
    )
    if possible:
        lines.append(f"These will rerun if what they read then differs: {', '.join(possible)}.")
    for line in lines:
        print(textwrap.fill(printable(line), 100, subsequent_indent="  ", break_on_hyphens=False), flush=True)
    if arguments.dry_run:
        print("Nothing was changed.")
    else:
        upgrade.apply()
        print("Upgraded. Run `dvc repro`, and commit the result.")


def _places(paths: Iterable[Path]) -> str:
    return ", ".join(sorted({path.parts[0] + "/" * (len(path.parts) > 1) for path in paths}))
