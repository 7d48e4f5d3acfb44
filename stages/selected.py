"""Keep the documents with the best scores. A new cut reruns this stage alone, and not the scoring."""

from corpusmill.core import layout
from corpusmill.core.snapshots import open_snapshot
from corpusmill.curate.select import select
from corpusmill.settings.params import load_params
from corpusmill.settings.sources import scores_path
from corpusmill.stage import entry, publish_source, run_stage


def main(name: str) -> None:
    settings = entry(load_params().sources.selected, "sources.selected", name)
    manifest = select(
        layout.snapshot_path(name),
        open_snapshot(layout.snapshot_path(settings.source)),
        scores_path(name),
        keep=settings.keep,
        min_score=settings.min_score,
        setting=f"sources.selected.{name}",
    )
    publish_source(manifest, "selected", name)


if __name__ == "__main__":
    run_stage(main)
