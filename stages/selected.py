"""Keep the documents with the best scores. A new cut reruns this stage alone, and not the scoring."""

from corpusmill.stage import entry, layout, load_params, publish_source, run_stage
from corpusmill.steps import open_source, scores_path, select


def main(name: str) -> None:
    settings = entry(load_params().sources.selected, "sources.selected", name)
    manifest = select(
        layout.snapshot_path(name),
        open_source(settings.source),
        scores_path(name),
        keep=settings.keep,
        min_score=settings.min_score,
        setting=f"sources.selected.{name}",
    )
    publish_source(manifest, "selected", name)


if __name__ == "__main__":
    run_stage(main)
