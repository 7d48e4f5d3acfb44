"""The learned filter's second stage: keep the documents with the best of the stored scores."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from corpusmill.core.documents import with_column
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import atomic_folder, check_version, read_json, require, write_json
from corpusmill.core.snapshots import Snapshot
from corpusmill.curate.linear import Scores
from corpusmill.curate.rule import Batch, Change, Failure, Findings, Flags
from corpusmill.curate.step import run_step

FORMAT_VERSION = 1
ABOUT, VALUES = "scores.json", "scores.npy"

_DECIMALS = 9
_BINS = 40


def write_scores(folder: Path, source: Snapshot, scores: Scores, scorer: Mapping[str, Any]) -> dict[str, Any]:
    """Store a score for each document of `source`, and return the metrics."""
    about = {"source": source.name, "source_sha256": source.manifest["sha256"], "documents": len(scores)}
    with atomic_folder(folder) as unfinished:
        np.save(unfinished / VALUES, scores.round(_DECIMALS).astype("<f8"))
        write_json(unfinished / ABOUT, {"format_version": FORMAT_VERSION, **about, "scorer": scorer})
    return {**about, **scorer}


def read_scores(folder: Path, source: Snapshot | None = None) -> Scores:
    """One for each document of the source, in its order. With `source`, those of another are refused."""
    about = read_json(folder / ABOUT)
    check_version(folder, about.get("format_version"), FORMAT_VERSION)
    if source is not None and about["source_sha256"] != source.manifest["sha256"]:
        raise CorpusmillError(f"{folder.as_posix()} is older than {source.name}. Run `dvc repro`.")
    try:
        scores: Scores = np.load(require(folder / VALUES), allow_pickle=False)
    except (ValueError, EOFError):
        raise CorpusmillError(
            f"{(folder / VALUES).as_posix()} can't be read. Restore it with `dvc checkout --force`."
        ) from None
    return scores


def selected_flags(scores: Scores, *, keep: float | None = None, min_score: float | None = None) -> Flags:
    """The best share `keep` of all, and of those the ones with `min_score`. Of equals, the earlier stays."""
    flags = np.ones(len(scores), bool) if min_score is None else scores >= min_score
    if keep is not None:
        flags[np.argsort(-scores, kind="stable")[max(1, round(keep * len(scores))) :]] = False
    return flags


def select(
    folder: Path,
    source: Snapshot,
    scores_folder: Path,
    *,
    keep: float | None = None,
    min_score: float | None = None,
    setting: str,
) -> dict[str, Any]:
    """Write the selected snapshot and its list of dropped documents, and return the manifest."""
    scores, about = read_scores(scores_folder, source), read_json(scores_folder / ABOUT)
    flags = selected_flags(scores, keep=keep, min_score=min_score)
    if not flags.any():
        raise CorpusmillError(
            f"params.yaml: {setting}.min_score is {min_score:g}, but the scores run from {scores.min():.3g} "
            f"to {scores.max():.3g}. Lower it, or set `keep` in its place."
        )
    counts, edges = np.histogram(scores, _BINS)
    described = {
        "scorer": about["scorer"],
        "threshold": float(scores[flags].min()),
        "score_histogram": {"edges": edges.round(_DECIMALS).tolist(), "counts": counts.tolist()},
    }
    return run_step(folder, source, [partial(_by_score, scores, flags)], setting=setting, about=described)


def _by_score(scores: Scores, selected: Flags, batch: Batch) -> Findings:
    ours = scores[batch.rows]
    yield Change(with_column(batch.table, "score", ours))
    yield Failure("low_score", ~selected[batch.rows], lambda place: {"score": float(ours[place])})
