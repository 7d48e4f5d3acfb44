"""Make a cleaned copy of a source: filter, decontaminate, remove duplicates and mask."""

from corpusmill.stage import entry, layout, load_params, publish_source, run_stage
from corpusmill.steps import Rules, curate, open_source


def main(name: str) -> None:
    settings = entry(load_params().sources.curated, "sources.curated", name)
    manifest = curate(
        layout.snapshot_path(name),
        open_source(settings.source),
        Rules(**settings.model_dump(exclude={"source", "decontaminate"})),
        references=[open_source(source) for source in settings.decontaminate],
        setting=f"sources.curated.{name}",
    )
    publish_source(manifest, "curate", name)


if __name__ == "__main__":
    run_stage(main)
