"""Make a cleaned copy of a source: filter, decontaminate, remove duplicates and mask."""

from corpusmill.stage import layout, load_params, publish_source, run_stage
from corpusmill.steps import curate, open_source


def main(name: str) -> None:
    settings = load_params().sources.curated[name]
    references = [open_source(source) for source in settings.decontaminate]
    manifest = curate(layout.snapshot_path(name), open_source(settings.source), settings, references)
    publish_source(manifest, "curate", name)


if __name__ == "__main__":
    run_stage(main)
