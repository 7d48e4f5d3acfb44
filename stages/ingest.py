"""Snapshot one of the user's files or folders."""

from pathlib import Path

from corpusmill.core import layout
from corpusmill.readers.files import read_options
from corpusmill.readers.local import ingest
from corpusmill.settings.artifacts import feeds_kto
from corpusmill.settings.params import load_params
from corpusmill.stage import entry, publish_source, run_stage


def main(name: str) -> None:
    params = load_params()
    source = entry(params.sources.local, "sources.local", name)
    settings = source.model_dump() | {"keep_rejected": feeds_kto(params, name)}
    manifest = ingest(
        Path(source.path),
        layout.snapshot_path(name),
        read_options(f"sources.local.{name}", settings),
        include=source.include,
        gitignore=source.gitignore,
    )
    publish_source(manifest, "ingest", name)


if __name__ == "__main__":
    run_stage(main)
