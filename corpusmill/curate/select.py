"""Score each document of a source, and keep the best. The scores are stored, so a new cut is cheap.

An example that is also in the source gets its score from a model that did not see it. Otherwise the documents
drawn as counter-examples would be marked down for having been drawn.

The functions that score take `aside`, the scored part of the source, whose scores follow those of the source.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill.core.arrays import Flags, Ids, text_hashes
from corpusmill.core.documents import with_column
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import atomic_folder, check_version, read_json, require, write_json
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
from corpusmill.curate.step import Batch, Failure, Findings, Rewrite, run_step
from corpusmill.curate.weights import fetch_model
from corpusmill.matching.held_out import HeldOut, Screen
from corpusmill.matching.ngrams import Hashes
from corpusmill.settings.selected import SelectedSource

Scored = tuple[Scores, dict[str, Any]]  # and metrics

FORMAT_VERSION = 1
_ABOUT, _VALUES = "scores.json", "scores.npy"
_SET_ASIDE = "set_aside.npy"  # the scores of the documents that may go to the companion
_DECIMALS = 9  # of a stored score
_BINS = 40  # of the histogram of scores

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


def write_scores(folder: Path, source: Snapshot, scores: Scores, scorer: Mapping[str, Any]) -> dict[str, Any]:
    """Store a score for each document of `source`, and return the metrics."""
    with atomic_folder(folder) as unfinished:
        own, aside = np.split(scores.round(_DECIMALS).astype("<f8"), [len(source)])
        np.save(unfinished / _VALUES, own)
        if len(aside):
            np.save(unfinished / _SET_ASIDE, aside)
        return write_about(unfinished, source, scorer)


def write_about(folder: Path, source: Snapshot, scorer: Mapping[str, Any], **more: Any) -> dict[str, Any]:
    """Record what the scores or the ranking in a folder are of, and return the metrics."""
    about = {"source": source.name, "source_sha256": source.manifest["sha256"], "documents": len(source)}
    write_json(folder / _ABOUT, {"format_version": FORMAT_VERSION, **about, "scorer": scorer, **more})
    return {**about, **scorer}


def read_about(folder: Path, source: Snapshot | None = None) -> dict[str, Any]:
    """Read what `write_about` recorded. With `source`, refuse the record of another snapshot."""
    about: dict[str, Any] = read_json(folder / _ABOUT)
    check_version(folder, about.get("format_version"), FORMAT_VERSION)
    if source is not None and about["source_sha256"] != source.manifest["sha256"]:
        raise CorpusmillError(f"{folder.as_posix()} is older than {source.name}. Run `corpusmill build`.")
    return about


def read_scores(folder: Path, source: Snapshot | None = None) -> Scores:
    """Read a score for each document, in order. With `source`, refuse the scores of another snapshot."""
    read_about(folder, source)
    return load_array(folder / _VALUES)


def load_array(path: Path) -> NDArray[Any]:
    try:
        values: NDArray[Any] = np.load(require(path), allow_pickle=False)
    except (ValueError, EOFError):
        raise CorpusmillError(
            f"{path.as_posix()} can't be read. Restore it with `dvc checkout --force`."
        ) from None
    return values


def select(
    folder: Path,
    source: Snapshot,
    aside: Snapshot,
    scores_folder: Path,
    settings: SelectedSource,
    held_out: HeldOut,
) -> dict[str, Any]:
    """Write the selected snapshot, its list of dropped documents and its companion, and return the manifest.

    The cut is made among all the source's documents, and the scored text that passes it is then left out.
    """
    scores, about = read_scores(scores_folder, source), read_about(scores_folder)
    flags = selected_flags(scores, keep=settings.keep, min_score=settings.min_score)
    if not flags.any():
        raise CorpusmillError(
            f"params.yaml: {settings.key}.min_score is {settings.min_score:g}, but the scores run from "
            f"{scores.min():.3g} to {scores.max():.3g}. Lower it, or set `keep` in its place."
        )
    aside_scores = load_array(scores_folder / _SET_ASIDE) if aside.pieces else scores[:0]
    if len(aside_scores) != len(aside):
        raise CorpusmillError(
            f"{scores_folder.as_posix()} is older than the text that is set aside. Run `corpusmill build`."
        )
    counts, edges = np.histogram(scores, _BINS)
    threshold = float(scores[flags].min())
    described = {
        "scorer": about["scorer"],
        "threshold": threshold,
        "score_histogram": {"edges": edges.round(_DECIMALS).tolist(), "counts": counts.tolist()},
        **held_out.as_metrics(),
    }
    rules = [partial(_by_score, scores, flags), partial(_keep_out, held_out.screen_for(source))]
    companion = aside, [partial(_by_score, aside_scores, aside_scores >= threshold)]
    return run_step(folder, source, rules, setting=settings.key, about=described, companion=companion)


def selected_flags(scores: Scores, *, keep: float | None = None, min_score: float | None = None) -> Flags:
    """Flag the documents that are in the best share `keep` and reach `min_score`. Ties go to the earlier."""
    flags = np.ones(len(scores), bool) if min_score is None else scores >= min_score
    if keep is not None:
        flags[np.argsort(-scores, kind="stable")[max(1, round(keep * len(scores))) :]] = False
    return flags


def _by_score(scores: Scores, selected: Flags, batch: Batch) -> Findings:
    ours = scores[batch.rows]
    yield Rewrite(with_column(batch.table, "score", ours))
    yield Failure("low_score", ~selected[batch.rows], lambda place: {"score": float(ours[place])})


def _keep_out(screen: Screen, batch: Batch) -> Findings:
    likeness = screen.of_documents(batch.table)
    for level, reason in screen.reasons.items():
        yield Failure(reason, likeness == level)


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
