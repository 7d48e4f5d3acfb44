"""All that can be known to be wrong before a build starts."""

import os
import re
from pathlib import Path

from corpusmill.core.errors import CorpusmillError
from corpusmill.project import layout
from corpusmill.project.built import foreign_files, outputs_of_user
from corpusmill.project.pipeline import body_of, read_pipeline, stages_in
from corpusmill.project.settings.params import refuse
from corpusmill.project.settings.paths import missing_paths
from corpusmill.project.stanzas import output_paths
from corpusmill.project.table import Params

_MOST_NAMED = 20


def refuse_missing_paths(params: Params) -> None:
    problems = list(missing_paths(params))
    if problems and layout.PIPELINE.exists():
        problems = list(missing_paths(params, outputs_of_user()))
    refuse(problems)


def refuse_foreign_files(params: Params) -> None:
    """Stop a build that would delete a file that we did not write."""
    stanzas = stages_in(read_pipeline())
    frozen = {name for name, stanza in stanzas.items() if body_of(stanza).get("frozen")}
    at_risk = [
        path
        for stage, paths in output_paths(params).items()
        if stage.partition("@")[0] not in {"check", *frozen}
        for path in paths
    ]
    if foreign := foreign_files([*at_risk, *_stale_stamps(params)]):
        listing = "".join(f"\n  {file.as_posix()}" for file in foreign[:_MOST_NAMED])
        if len(foreign) > _MOST_NAMED:
            listing += f"\n  and {len(foreign) - _MOST_NAMED:,} more"
        raise CorpusmillError(
            f"The build would delete these files, which are not as corpusmill wrote them:{listing}\n"
            "Move those that you want out of data/ and metrics/, and correct any path in params.yaml that "
            "names them. Delete the others, then build again."
        )


def remove_stale_stamps(params: Params) -> None:
    """Remove the stamps and origins of removed entries, since other stages depend on these folders whole."""
    for file in _stale_stamps(params):
        file.unlink()


def _stale_stamps(params: Params) -> list[Path]:
    outside = [*params.sources.hub, *params.sources.local]
    groups = {"sources": params.sources.names(), "inputs": outside, **params.mixes()}
    stamps = [
        file
        for group, sources in groups.items()
        for file in layout.stamps_path(group).glob("*.*")
        if file.stem not in sources
    ]
    origins = {output.origins for output in params.outputs()}
    return stamps + [file for file in layout.ORIGINS.rglob("*.parquet") if file not in origins]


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
