"""Rank a source's passages for a budget, or score its documents with a learned filter or a model."""

from corpusmill.stage import load_params, run_stage, write_metrics
from corpusmill.steps import (
    load_scored,
    open_source,
    score_answers,
    score_like,
    score_with_model,
    scored_part,
    scores_path,
    write_ranking,
    write_scores,
)


def main(name: str) -> None:
    params = load_params()
    settings = params.sources.selected[name]
    source, held_out, folder = open_source(settings.source), load_scored(params), scores_path(name)
    likes = {like: open_source(like) for like in settings.targets}
    if settings.ranks_passages:
        write_metrics(write_ranking(folder, source, likes, settings, held_out), "score", name)
        return
    aside = scored_part(source, params, held_out)
    if settings.by:
        metrics = write_scores(folder, source, *score_answers(source, aside, settings))
    elif likes:
        metrics = write_scores(folder, source, *score_like(source, aside, likes, settings, held_out))
    else:
        metrics = write_scores(folder, source, *score_with_model(source, aside, settings, held_out))
    write_metrics(metrics, "score", name)


if __name__ == "__main__":
    run_stage(main)
