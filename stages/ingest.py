"""Snapshot one of the user's files or folders."""

from pathlib import Path

from corpusmill.stage import entry, layout, load_params, publish_source, run_stage
from corpusmill.steps import feeds_kto, ingest, read_options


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
