"""`corpusmill export`: write a source, a mix or a chat set as a folder for `datasets` and the Hub."""

import argparse
from pathlib import Path

from corpusmill.core.errors import printable
from corpusmill.project.settings.params import load_params


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a source, a mix, `sft` or a chat set")
    parser.add_argument(
        "folder", metavar="DIR", type=Path, help="a new or empty folder, or an earlier export"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--packed", action="store_true", help="chats: whole examples packed into full rows")
    form.add_argument("--messages", action="store_true", help="chats: the cleaned chats, and not their ids")


def run(arguments: argparse.Namespace) -> None:
    from corpusmill.export.run import export

    rows = export(
        load_params(), arguments.name, arguments.folder, packed=arguments.packed, messages=arguments.messages
    )
    counts = ", ".join(f"{count:,} in {split}" for split, count in rows.items())
    print(
        printable(f"Wrote {arguments.folder}, with rows: {counts}. Read its README.md before you upload it.")
    )
