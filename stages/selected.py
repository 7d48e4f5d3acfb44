"""Keep the documents with the best scores. A new cut reruns this stage alone, and not the scoring."""

from corpusmill.stage import layout, load_params, publish_source, run_stage
from corpusmill.steps import open_source, scores_path, select


def main(name: str) -> None:
    settings = load_params().sources.selected[name]
    manifest = select(layout.snapshot_path(name), open_source(settings.source), scores_path(name), settings)
    publish_source(manifest, "selected", name)


if __name__ == "__main__":
    run_stage(main)
