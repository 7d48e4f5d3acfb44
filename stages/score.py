"""Score each document of a source, with a filter learned here or with a published classifier."""

from corpusmill.stage import entry, load_params, run_stage, write_metrics
from corpusmill.steps import (
    fetch_model,
    load_held_out,
    open_source,
    score_like,
    score_with_model,
    scores_path,
    write_scores,
)


def main(name: str) -> None:
    params, key = load_params(), f"sources.selected.{name}"
    settings = entry(params.sources.selected, "sources.selected", name)
    source = open_source(settings.source)
    held_out = load_held_out(params)
    options = {"held_out": held_out, "setting": key, **settings.model_dump(include={"label", "seed"})}
    if settings.like:
        about = {"like": settings.like}
        scores, metrics = score_like(source, open_source(settings.like), **options)
    else:
        folder, about = fetch_model(settings, key)
        scores, metrics = score_with_model(source, folder, distill=settings.distill, **options)
    write_metrics(write_scores(scores_path(name), source, scores, about | metrics), "score", name)


if __name__ == "__main__":
    run_stage(main)
