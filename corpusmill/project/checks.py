"""All that can be known to be wrong before a build starts."""

import os
import re
from pathlib import Path

from corpusmill.project import layout
from corpusmill.project.settings.params import refuse
from corpusmill.project.settings.paths import missing_paths
from corpusmill.project.stage import remove_leftovers
from corpusmill.project.table import Params


def refuse_missing_paths(params: Params) -> None:
    problems = list(missing_paths(params))
    if problems and layout.PIPELINE.exists():
        from corpusmill.project.built import outputs_of_user

        problems = list(missing_paths(params, outputs_of_user()))
    refuse(problems)


def remove_stale_stamps(params: Params) -> None:
    """Those of removed entries, and their origins: other stages depend on these folders whole."""
    outside = [*params.sources.hub, *params.sources.local]
    for group, sources in {"sources": params.sources.names(), "inputs": outside, **params.mixes()}.items():
        remove_leftovers(layout.stamps_path(group), sources)
    origins = {output.origins for output in params.outputs()}
    for file in layout.ORIGINS.rglob("*.parquet"):
        if file not in origins:
            file.unlink()


def ignore_rules(params: Params) -> bytes:
    """The lines of .gitignore that could decide on a source's file.

    DVC adds a line for each output of the user's, which must not make every source be read again.
    """
    folders = {
        os.fsencode(part) for source in params.sources.local.values() for part in Path(source.path).parts
    }
    lines = layout.GITIGNORE.read_bytes().splitlines() if layout.GITIGNORE.is_file() else []
    anchored = (re.fullmatch(rb"/([\w .-]*[\w.-])/?", line) for line in lines)
    return b"".join(
        line + b"\n" for line, name in zip(lines, anchored, strict=True) if not name or name[1] in folders
    )
