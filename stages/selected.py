"""Keep the documents with the best scores. A new cut reruns this stage alone, and not the scoring."""

from corpusmill.stage import layout, load_params, publish_source, run_stage
from corpusmill.steps import load_scored, open_source, scored_part, scores_path, select


def main(name: str) -> None:
    params = load_params()
    settings, scored = params.sources.selected[name], load_scored(params)
    source = open_source(settings.source)
    aside = scored_part(source, params, scored)
    manifest = select(layout.snapshot_path(name), source, aside, scores_path(name), settings, scored)
    publish_source(manifest, "selected", name)


if __name__ == "__main__":
    run_stage(main)
