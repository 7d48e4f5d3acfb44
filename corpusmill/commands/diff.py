"""`corpusmill diff`: show the settings that changed between two revisions, and what that did to the data."""

import argparse
import tempfile
import textwrap
from pathlib import Path

from corpusmill.audit.terminal import one_line, prepare_output
from corpusmill.core.errors import CorpusmillError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", metavar="REV_A", help="a commit, branch, tag, experiment or `workspace`")
    parser.add_argument("new", metavar="REV_B", nargs="?", default="workspace", help="default: workspace")
    parser.add_argument(
        "--examples",
        metavar="N",
        type=int,
        default=2,
        help="rows to show of each kind of change (default: 2)",
    )


def run(arguments: argparse.Namespace) -> None:
    from corpusmill.audit.diff.compare import Comparison
    from corpusmill.audit.diff.revisions import open_revision

    if arguments.examples < 0:
        raise CorpusmillError(f"--examples is {arguments.examples}. Set it to 0 or more.")
    prepare_output()
    with tempfile.TemporaryDirectory() as scratch:
        old, new = (open_revision(getattr(arguments, side), Path(scratch, side)) for side in ("old", "new"))
        unchanged = []
        for heading, lines in Comparison(old, new, arguments.examples).sections():
            if lines:
                print(heading, *(f"  {one_line(line)}" for line in lines), sep="\n", end="\n\n", flush=True)
            else:
                unchanged.append(heading)
    if unchanged:
        print(
            textwrap.fill(
                f"unchanged: {', '.join(unchanged)}", 100, subsequent_indent="  ", break_on_hyphens=False
            )
        )
