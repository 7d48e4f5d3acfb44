"""Store a score for each document of a source, and keep the best. A new cut needs no new scores."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from corpusmill.core.arrays import Flags, Ids
from corpusmill.core.documents import with_column
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import atomic_folder, check_version, read_json, require, write_json
from corpusmill.core.snapshots import Snapshot
from corpusmill.curate.companion import SET_ASIDE_AS
from corpusmill.curate.linear import (
    Scores,
)
from corpusmill.curate.step import Batch, Failure, Findings, Rewrite, run_step
from corpusmill.matching.held_out import HeldOut, Screen, is_dropped
from corpusmill.settings.selected import SelectedSource

FORMAT_VERSION = 1
_ABOUT, _VALUES = "scores.json", "scores.npy"
_SET_ASIDE = "set_aside.npy"  # the scores of the documents that may go to the companion
_DECIMALS = 9  # of a stored score
_BINS = 40  # of the histogram of scores


def write_scores(
    folder: Path,
    source: Snapshot,
    scores: Scores,
    scorer: Mapping[str, Any],
    unscored: Mapping[str, list[int]] | None = None,
) -> dict[str, Any]:
    """Store the scores of `source` and then of its scored part, and return the metrics.

    `unscored` has the rows of `source` whose score is NaN, by their reason.
    """
    with atomic_folder(folder) as unfinished:
        own, aside = np.split(scores.round(_DECIMALS).astype("<f8"), [len(source)])
        np.save(unfinished / _VALUES, own)
        if len(aside):
            np.save(unfinished / _SET_ASIDE, aside)
        return write_about(unfinished, source, scorer, **({"unscored": unscored} if unscored else {}))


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


def read_scores(folder: Path, source: Snapshot | None = None, sign: int = 1) -> Scores:
    """Read a score for each document, in order. With `source`, refuse the scores of another snapshot."""
    read_about(folder, source)
    scores: Scores = sign * load_array(folder / _VALUES)
    return scores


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

    Scored text is left out after the cut. It counts towards a share in `keep`, but not towards `count`.
    """
    scores, about = read_scores(scores_folder, source, settings.sign), read_about(scores_folder)
    screen, known = held_out.screen_for(source), scores[~np.isnan(scores)]
    flags = selected_flags(scores, keep=settings.keep, min_score=settings.min_score)
    if not flags.any():
        raise CorpusmillError(
            f"params.yaml: {settings.key}.min_score is {settings.min_score:g}, but the scores run from "
            f"{known.min():.3g} to {known.max():.3g}. Lower it, or set `keep` in its place."
        )
    if settings.count:
        is_scored_text = is_dropped(np.concatenate(list(screen.of_source(source))))
        flags = _through_count(scores, flags, is_scored_text, settings)
    aside_scores = settings.sign * load_array(scores_folder / _SET_ASIDE) if aside.pieces else scores[:0]
    if len(aside_scores) != len(aside):
        raise CorpusmillError(
            f"{scores_folder.as_posix()} is older than the text that is set aside. Run `corpusmill build`."
        )
    counts, edges = np.histogram(known, _BINS)
    threshold = float(scores[flags].min())
    described = {
        "scorer": about["scorer"],
        "threshold": threshold,
        "score_histogram": {"edges": edges.round(_DECIMALS).tolist(), "counts": counts.tolist()},
        **held_out.as_metrics(),
    }
    unscored = {reason: np.array(rows) for reason, rows in about.get("unscored", {}).items()}
    rules = [partial(_unscored, unscored), partial(_by_score, scores, flags), partial(_keep_out, screen)]
    carried = _carried_flags(aside, aside_scores, threshold, settings)
    companion = aside, [partial(_by_score, aside_scores, carried)]
    return run_step(folder, source, rules, setting=settings.key, about=described, companion=companion)


def selected_flags(scores: Scores, *, keep: float | None = None, min_score: float | None = None) -> Flags:
    """Flag the documents that are in the best share `keep` and reach `min_score`. Ties go to the earlier.

    A document whose score is NaN is never flagged, and does not count towards the share.
    """
    flags = scores >= (-np.inf if min_score is None else min_score)
    if keep is not None:
        flags[best_first(scores)[max(1, round(keep * np.count_nonzero(~np.isnan(scores)))) :]] = False
    return flags


def best_first(scores: Scores) -> Ids:
    """Order the rows by their scores, with NaN last."""
    return np.argsort(-scores, kind="stable")


def _through_count(scores: Scores, flags: Flags, is_scored_text: Flags, settings: SelectedSource) -> Flags:
    """Narrow the flags to the best documents, of which `count` are left once scored text is taken out."""
    assert settings.count
    order = best_first(scores)
    places = np.flatnonzero((flags & ~is_scored_text)[order])
    if len(places) >= settings.count:
        narrowed = flags.copy()
        narrowed[order[places[settings.count - 1] + 1 :]] = False
        return narrowed
    if settings.min_score is not None:
        return flags
    others = {"set aside as scored text": flags & is_scored_text, "without a score": ~flags}
    why = "".join(f", and {each.sum()} are {name}" for name, each in others.items() if each.any())
    raise CorpusmillError(
        f"params.yaml: {settings.key}.count is {settings.count}, but only {len(places)} documents may be "
        f"picked{why}. Lower it, or give it more. The scores are stored, so a new count is quick."
    )


def _carried_flags(aside: Snapshot, scores: Scores, threshold: float, settings: SelectedSource) -> Flags:
    """Flag the scored documents that go to the companion: those that pass the same cut.

    A count may pass none of a set's documents, and so may any cut of a chat set's few. There each set also
    gets the best of its own, in the share for which its text was set aside.
    """
    flags = scores >= threshold
    if aside.pieces and (settings.count or settings.by):
        sets = np.concatenate([piece.read([SET_ASIDE_AS])[0].to_pylist() for piece in aside.pieces])
        for own in (sets == name for name in np.unique(sets)):
            flags[own] |= selected_flags(scores[own], keep=settings.likely_share)
    return flags


def _unscored(rows_by_reason: Mapping[str, Ids], batch: Batch) -> Findings:
    for reason, rows in rows_by_reason.items():
        yield Failure(reason, np.isin(batch.rows, rows))


def _by_score(scores: Scores, selected: Flags, batch: Batch) -> Findings:
    ours = scores[batch.rows]
    yield Rewrite(with_column(batch.table, "score", ours))
    yield Failure("low_score", ~selected[batch.rows], lambda place: {"score": float(ours[place])})


def _keep_out(screen: Screen, batch: Batch) -> Findings:
    likeness = screen.of_documents(batch.table)
    for level, reason in screen.reasons.items():
        yield Failure(reason, likeness == level)
