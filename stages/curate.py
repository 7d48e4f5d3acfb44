"""Make a cleaned copy of a source: filter, decontaminate, remove duplicates and mask."""

from corpusmill.stage import layout, load_params, publish_source, run_stage
from corpusmill.steps import as_reference, curate, open_source


def main(name: str) -> None:
    params = load_params()
    settings = params.sources.curated[name]
    references = [as_reference(open_source(source), params) for source in settings.decontaminate]
    manifest = curate(layout.snapshot_path(name), open_source(settings.source), settings, references)
    publish_source(manifest, "curate", name)


if __name__ == "__main__":
    run_stage(main)
