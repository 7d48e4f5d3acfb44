"""Score each document of a source with a filter that learns from examples, or with a published classifier.

An example that is also in the source gets its score from a model that did not see it. Otherwise the documents
drawn as counter-examples would be marked down for having been drawn.

The functions that score take `aside`, the scored part of the source, whose scores follow those of the source.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from corpusmill.core.arrays import Ids, text_hashes
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.snapshots import Piece, Snapshot
from corpusmill.core.where import require_columns
from corpusmill.curate.classifier import load_classifier
from corpusmill.curate.linear import (
    FOLDS,
    LinearModel,
    Scores,
    TrainingTexts,
    draw_examples,
    features_of,
    heads_of,
    joined_examples,
    train,
)
from corpusmill.curate.weights import fetch_model
from corpusmill.matching.held_out import HeldOut
from corpusmill.matching.ngrams import Hashes
from corpusmill.settings.selected import SelectedSource

Scored = tuple[Scores, dict[str, Any]]  # and metrics

_MOST_EXAMPLES = 10_000  # of each side
_FEWEST_EXAMPLES = 2 * FOLDS
_FEWEST_COUNTER_EXAMPLES = 2000  # if the source has as many
_STANDARD_ERRORS = 2.5  # by which a result must beat chance


def score_like(
    source: Snapshot,
    aside: Snapshot,
    likes: Mapping[str, Snapshot],
    settings: SelectedSource,
    held_out: HeldOut,
) -> Scored:
    """Score with a filter that learns to tell the examples from `source`, or learns their `label`."""
    label, seed, setting = settings.label, settings.seed, settings.key
    everything = replace(source, pieces=source.pieces + aside.pieces)
    examples, shares = _examples_of(likes, settings, held_out)
    named = {"like": " + ".join(likes)}
    if label:
        scores, metrics = _learn_and_score(everything, examples, shares, f"{setting}.label")
        return scores, named | metrics
    others = draw_examples(
        source, max(len(examples), _FEWEST_COUNTER_EXAMPLES), held_out.screen_for(source), seed
    )
    others = others.where(~np.isin(others.digests, examples.digests))
    _require_enough(others, f"{setting}.source", "that are not held out, nor among the examples")
    both = joined_examples([replace(examples, labels=np.ones(len(examples))), others])
    # Both sides weigh the same, so that 0.5 lies between them.
    weights = len(both) / 2 / np.where(both.labels == 1, len(examples), len(others))
    weights[: len(examples)] *= shares
    scores, metrics = _learn_and_score(everything, both, weights, f"{setting}.like")
    return scores, named | metrics | {"examples": len(examples), "counter_examples": len(others)}


def _examples_of(
    likes: Mapping[str, Snapshot], settings: SelectedSource, held_out: HeldOut
) -> tuple[TrainingTexts, Scores]:
    """Draw different examples from all the targets, with weights that give each its share and average 1."""
    parts: list[TrainingTexts] = []
    for name, like in likes.items():
        if settings.label:
            require_columns([settings.label], like.columns, f"{settings.key}.label")
        most = _MOST_EXAMPLES // len(likes)
        part = draw_examples(like, most, held_out.screen_for(like), settings.seed, settings.label)
        for earlier in parts:
            part = part.where(~np.isin(part.digests, earlier.digests))
        _require_enough(part, f"{settings.key}.like" + (f" ({name})" if len(likes) > 1 else ""))
        parts.append(part)
    weights, counts = np.array([settings.targets[name] for name in likes]), np.array(list(map(len, parts)))
    examples = replace(joined_examples(parts), unlabelled=sum(part.unlabelled for part in parts))
    return examples, np.repeat(weights / weights.sum() * len(examples) / counts, counts)


def score_with_model(
    source: Snapshot, aside: Snapshot, settings: SelectedSource, held_out: HeldOut
) -> Scored:
    """Grade each document with a published classifier, or only `distill` of them, to learn from."""
    folder, about = fetch_model(str(settings.model), settings.revision, settings.key)
    classifier = load_classifier(folder, settings)
    about |= classifier.as_metrics()
    everything = replace(source, pieces=source.pieces + aside.pieces)
    if not settings.distill:
        heads = (heads_of(piece.texts()) for piece in everything.pieces)
        return classifier.grades(heads, len(everything)), about
    examples = draw_examples(source, settings.distill, held_out.screen_for(source), settings.seed)
    _require_enough(examples, f"{settings.key}.source")
    graded = replace(examples, labels=classifier.grades([examples.texts], len(examples)))
    scores, metrics = _learn_and_score(everything, graded, np.ones(len(graded)), f"{settings.key}.model")
    return scores, about | metrics


def _require_enough(examples: TrainingTexts, setting: str, which: str = "that are not held out") -> None:
    if len(examples) < _FEWEST_EXAMPLES:
        raise CorpusmillError(
            f"params.yaml: {setting} has only {len(examples)} different documents to learn from {which}. "
            f"Give it {_FEWEST_EXAMPLES} at least, and some hundreds for a good filter."
        )


def _learn_and_score(source: Snapshot, examples: TrainingTexts, weights: Scores, setting: str) -> Scored:
    if examples.labels.min() == examples.labels.max():
        raise CorpusmillError(
            f"params.yaml: {setting} gives every example the grade {examples.labels[0]:g}, so there is "
            "nothing to learn. Use examples whose grades differ."
        )
    # Folds take turns in order of grade, so that each fold has its share of the good ones.
    folds = np.argsort(np.lexsort([examples.digests, examples.labels]), kind="stable") % FOLDS
    model, unseen = train(features_of(examples.texts), examples.labels, weights, folds)
    order = np.argsort(examples.digests)
    digests, parts = examples.digests[order], []
    for sums, counts, piece_digests in source.map(
        partial(_piece_sums, model), f"score {source.name}", remember=True
    ):
        places = order.take(np.searchsorted(digests, piece_digests), mode="clip")
        parts.append(
            np.where(examples.digests[places] == piece_digests, unseen[places], model.scores(sums, counts))
        )
    left_out = {"held_out_examples": examples.held_out, "unlabelled_examples": examples.unlabelled}
    metrics = {
        "examples": len(examples),
        "penalty": model.penalty,
        **_quality(unseen, examples.labels, setting),
    }
    return np.concatenate(parts), metrics | {key: count for key, count in left_out.items() if count}


def _piece_sums(model: LinearModel, piece: Piece) -> tuple[Ids, Ids, Hashes]:
    texts = piece.texts()
    return *model.sums(texts), text_hashes(texts)


def _quality(unseen: Scores, labels: Scores, setting: str) -> dict[str, float]:
    """Measure the filter on examples that it did not learn from, and refuse it if it is near chance."""
    count, is_good = len(labels), labels == labels.max()
    # The margin is some standard errors of a random ranking, and never under a useful minimum.
    if len(np.unique(labels)) == 2:
        name, value, chance = "auc", auc(unseen, is_good), 0.5
        margin = max(0.1, _STANDARD_ERRORS * math.sqrt((count + 1) / 12 / is_good.sum() / (~is_good).sum()))
    else:
        name, value, chance = "rank_correlation", rank_correlation(unseen, labels), 0.0
        margin = max(0.2, _STANDARD_ERRORS / math.sqrt(count))
    if value < chance + margin:
        raise CorpusmillError(
            f"params.yaml: {setting}: the filter is near chance on examples that it did not learn from "
            f"({name} {value:.2f}, where chance is {chance:g}), so it would select almost at random. "
            "Give it more examples, or ones that differ more from the rest."
        )
    return {name: round(value, 4)}


def auc(scores: Scores, is_good: Ids) -> float:
    """Return the chance that a good document scores above a bad one."""
    good = int(is_good.sum())
    return float((_ranks(scores)[is_good].sum() - good * (good + 1) / 2) / good / (len(scores) - good))


def rank_correlation(scores: Scores, labels: Scores) -> float:
    """Return Spearman's correlation, or 0 if all scores are equal."""
    ours, theirs = (_ranks(values) - (len(values) + 1) / 2 for values in (scores, labels))
    spread = math.sqrt((ours * ours).sum() * (theirs * theirs).sum())
    return float((ours * theirs).sum() / spread) if spread else 0.0


def _ranks(values: Scores) -> Scores:
    """Rank values from 1. Equal values share the mean of their ranks."""
    _, group, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Scores = (np.cumsum(counts) - (counts - 1) / 2)[group]
    return ranks
