"""Make a cleaned copy of a source: filter, decontaminate, remove duplicates and mask."""

from corpusmill.core import layout
from corpusmill.core.snapshots import open_snapshot
from corpusmill.curate.rules import Rules, curate
from corpusmill.settings.params import load_params
from corpusmill.stage import entry, publish_source, run_stage


def main(name: str) -> None:
    settings = entry(load_params().sources.curated, "sources.curated", name)
    manifest = curate(
        layout.snapshot_path(name),
        open_snapshot(layout.snapshot_path(settings.source)),
        Rules(**settings.model_dump(exclude={"source", "decontaminate"})),
        references=[open_snapshot(layout.snapshot_path(source)) for source in settings.decontaminate],
        setting=f"sources.curated.{name}",
    )
    publish_source(manifest, "curate", name)


if __name__ == "__main__":
    run_stage(main)
