"""Snapshot one of the user's files or folders."""

from corpusmill.stage import layout, load_params, publish_source, run_stage
from corpusmill.steps import ingest


def main(name: str) -> None:
    params = load_params()
    source = params.sources.local[name]
    manifest = ingest(source, layout.snapshot_path(name), keep_rejected=params.feeds_kto(name))
    publish_source(manifest, "ingest", name)


if __name__ == "__main__":
    run_stage(main)
