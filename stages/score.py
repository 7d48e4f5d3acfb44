"""Score each document of a source, with a filter learned here or with a published classifier."""

from corpusmill.stage import load_params, run_stage, write_metrics
from corpusmill.steps import (
    load_scored,
    open_source,
    score_like,
    score_with_model,
    scored_part,
    scores_path,
    write_scores,
)


def main(name: str) -> None:
    params = load_params()
    settings = params.sources.selected[name]
    source, held_out = open_source(settings.source), load_scored(params)
    aside = scored_part(source, params, held_out)
    if settings.like:
        scores, scorer = score_like(source, aside, open_source(settings.like), settings, held_out)
    else:
        scores, scorer = score_with_model(source, aside, settings, held_out)
    write_metrics(write_scores(scores_path(name), source, scores, scorer), "score", name)


if __name__ == "__main__":
    run_stage(main)
