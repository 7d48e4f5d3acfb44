"""All that can be known to be wrong before a build starts."""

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
