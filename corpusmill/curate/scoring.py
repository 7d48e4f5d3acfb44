"""The learned filter's first stage: a score for each document of a source.

An example that is also in the source gets its score from a model that did not see it. Otherwise the
documents drawn as counter-examples would be marked down for having been drawn.
"""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from corpusmill.core.arrays import Ids
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.held_out import NOTHING_HELD_OUT, HeldOut
from corpusmill.core.ngrams import Hashes
from corpusmill.core.snapshots import Piece, Snapshot
from corpusmill.core.where import require_columns
from corpusmill.curate.duplicates import short_digests
from corpusmill.curate.examples import Examples, draw_examples, joined_examples
from corpusmill.curate.linear import FOLDS, LinearModel, Scores, features_of, heads_of, train

MOST_EXAMPLES = 10_000  # of each side
FEWEST_EXAMPLES = 2 * FOLDS
_FEWEST_COUNTER_EXAMPLES = 2000  # if the source has as many
_STANDARD_ERRORS = 2.5  # by which a result must beat chance

Scored = tuple[Scores, dict[str, Any]]  # and metrics


def score_like(
    source: Snapshot,
    like: Snapshot,
    *,
    label: str | None = None,
    seed: int = 42,
    held_out: HeldOut = NOTHING_HELD_OUT,
    setting: str,
) -> Scored:
    """Learn to tell `like` from `source`, or with `label`, learn that column of `like`."""
    if label:
        require_columns([label], like.columns, f"{setting}.label")
    examples = draw_examples(like, MOST_EXAMPLES, held_out.screen_for(like), seed, label)
    _require_enough(examples, f"{setting}.like")
    if label:
        return _learn_and_score(source, examples, np.ones(len(examples)), f"{setting}.label")
    others = draw_examples(
        source, max(len(examples), _FEWEST_COUNTER_EXAMPLES), held_out.screen_for(source), seed
    )
    others = others.where(~np.isin(others.digests, examples.digests))
    _require_enough(others, f"{setting}.source", "that are not held out, nor among the examples")
    both = joined_examples([replace(examples, labels=np.ones(len(examples))), others])
    # Both sides weigh the same, so that 0.5 lies between them.
    weights = len(both) / 2 / np.where(both.labels == 1, len(examples), len(others))
    scores, metrics = _learn_and_score(source, both, weights, f"{setting}.like")
    return scores, metrics | {"examples": len(examples), "counter_examples": len(others)}


def score_with_model(
    source: Snapshot,
    folder: Path,
    *,
    label: str | None = None,
    distill: int | None = None,
    seed: int = 42,
    held_out: HeldOut = NOTHING_HELD_OUT,
    setting: str,
) -> Scored:
    """Grade each document with the classifier in `folder`, or only `distill` of them, to learn from."""
    from corpusmill.curate.classifier import load_classifier

    classifier = load_classifier(folder, label, setting)
    if not distill:
        pieces = (heads_of(piece.texts()) for piece in source.pieces)
        return classifier.grades(pieces, len(source)), classifier.as_metrics()
    examples = draw_examples(source, distill, held_out.screen_for(source), seed)
    _require_enough(examples, f"{setting}.source")
    graded = replace(examples, labels=classifier.grades([examples.texts], len(examples)))
    scores, metrics = _learn_and_score(source, graded, np.ones(len(graded)), f"{setting}.model")
    return scores, classifier.as_metrics() | metrics


def auc(scores: Scores, is_good: Ids) -> float:
    """The chance that a good document scores above a bad one."""
    good = int(is_good.sum())
    return float((_ranks(scores)[is_good].sum() - good * (good + 1) / 2) / good / (len(scores) - good))


def rank_correlation(scores: Scores, labels: Scores) -> float:
    """Spearman's, or 0 if all scores are equal."""
    ours, theirs = (_ranks(values) - (len(values) + 1) / 2 for values in (scores, labels))
    spread = math.sqrt((ours * ours).sum() * (theirs * theirs).sum())
    return float((ours * theirs).sum() / spread) if spread else 0.0


def _ranks(values: Scores) -> Scores:
    """From 1. Equal values share the mean of their ranks."""
    _, group, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Scores = (np.cumsum(counts) - (counts - 1) / 2)[group]
    return ranks


def _require_enough(examples: Examples, setting: str, which: str = "that are not held out") -> None:
    if len(examples) < FEWEST_EXAMPLES:
        raise CorpusmillError(
            f"params.yaml: {setting} has only {len(examples)} different documents to learn from {which}. "
            f"Give it {FEWEST_EXAMPLES} at least, and some hundreds for a good filter."
        )


def _learn_and_score(source: Snapshot, examples: Examples, weights: Scores, setting: str) -> Scored:
    if examples.labels.min() == examples.labels.max():
        raise CorpusmillError(
            f"params.yaml: {setting} gives every example the grade {examples.labels[0]:g}, so there is "
            "nothing to learn. Use examples whose grades differ."
        )
    # Dealt out by grade, so that each fold has its share of the good ones.
    folds = np.argsort(np.lexsort([examples.digests, examples.labels]), kind="stable") % FOLDS
    model, unseen = train(features_of(examples.texts), examples.labels, weights, folds)
    order = np.argsort(examples.digests)
    digests, parts = examples.digests[order], []
    for sums, counts, piece_digests in source.map(partial(_piece_sums, model), f"score {source.name}"):
        places = order.take(np.searchsorted(digests, piece_digests), mode="clip")
        parts.append(
            np.where(examples.digests[places] == piece_digests, unseen[places], model.scores(sums, counts))
        )
    left_out = {"held_out_examples": examples.held_out, "unlabelled_examples": examples.unlabelled}
    metrics = {"examples": len(examples), **_quality(unseen, examples.labels, setting)}
    return np.concatenate(parts), metrics | {key: count for key, count in left_out.items() if count}


def _piece_sums(model: LinearModel, piece: Piece) -> tuple[Ids, Ids, Hashes]:
    texts = piece.texts()
    return *model.sums(texts), short_digests(texts)


def _quality(unseen: Scores, labels: Scores, setting: str) -> dict[str, float]:
    count, is_good = len(labels), labels == labels.max()
    if len(np.unique(labels)) == 2:
        name, value, chance = "auc", auc(unseen, is_good), 0.5
        margin = max(0.1, _STANDARD_ERRORS * math.sqrt((count + 1) / 12 / is_good.sum() / (~is_good).sum()))
    else:
        name, value, chance = "rank_correlation", rank_correlation(unseen, labels), 0.0
        margin = max(0.2, _STANDARD_ERRORS / math.sqrt(count))
    if value < chance + margin:
        warn(
            f"{setting}: the filter is near chance on examples that it did not learn from "
            f"({name} {value:.2f}, where chance is {chance:g}), so it selects almost at random. "
            "Give it more examples, or ones that differ more from the rest."
        )
    return {name: round(value, 4)}
