"""Checks of a mixed source, from its documents and the settings, with none of the plan that drew them."""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np
import pyarrow.compute as pc

from corpusmill.audit.verify.leaks import held_out_of_mix
from corpusmill.audit.verify.outcome import expect, pulled
from corpusmill.audit.verify.snapshots import document_keys
from corpusmill.audit.verify.subject import Check, Subject, compare
from corpusmill.core.arrays import Ids, as_text_array, text_buffers, to_numpy
from corpusmill.core.origins import MIXED_FROM
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import Piece, open_snapshot
from corpusmill.project import layout
from corpusmill.tokens.tokenizer import Tokenizer

_TOLERANCE = 0.005  # of a share, unless whole documents force more


def shares(subject: Subject) -> str:
    settings, snapshot, masks = subject.settings, open_snapshot(subject.path), _documents_by_source(subject)
    unit, budget = ("tokens", settings.tokens) if settings.tokenizer else ("bytes", settings.bytes)
    measure = partial(_sizes, subject.fast_tokenizer if settings.tokenizer else None)
    sizes = np.concatenate(list(thread_map(measure, snapshot.pieces)))
    total = int(sizes.sum())
    expect(total >= (budget or 0), f"It has {total:,} {unit}, but its budget is {budget}.")
    phases = {"the mix": (slice(None), settings.sources)}
    if anneal := settings.anneal:
        first = snapshot.manifest["anneal"]["first_document"]
        phases = {
            "the main part": (slice(first), settings.sources),
            "the anneal": (slice(first, None), anneal.sources),
        }
        in_anneal = np.arange(len(sizes)) >= first
        weights = {"the main part": 1 - anneal.share, "the anneal": anneal.share}
        slack = 2 * sum(int(sizes[mask].max(initial=0)) for mask in masks.values())
        _expect_shares(
            "the mix", sizes, {"the main part": ~in_anneal, "the anneal": in_anneal}, weights, slack
        )
    worst = 0.0
    for title, (part, weights) in phases.items():
        slack = sum(int(sizes[part][mask[part]].max(initial=0)) for mask in masks.values())
        cut = {name: mask[part] for name, mask in masks.items()}
        worst = max(worst, _expect_shares(title, sizes[part], cut, weights, slack))
    found: dict[str, int] = {}
    for name, mask in masks.items():
        found |= {
            f"sources.{name}.documents": int(mask.sum()),
            f"sources.{name}.{unit}": int(sizes[mask].sum()),
        }
    compare(subject.metrics_path, subject.metrics, found)
    return f"each source is within {100 * worst:.2f} points of its share of {total:,} {unit}"


def origins(subject: Subject) -> str:
    keys = document_keys(open_snapshot(subject.path))
    for name, mask in _documents_by_source(subject).items():
        strays = np.flatnonzero(mask & ~np.isin(keys, _source_keys(name)))
        problem = f"{len(strays):,} documents are not in {name} at their file and line."
        expect(len(strays) == 0, f"{problem} The first is document {strays[:1].sum()}.")
    return f"each of {len(keys):,} documents is in its source, at its file and line"


def passes(subject: Subject) -> str:
    settings, keys, most = subject.settings, document_keys(open_snapshot(subject.path)), 1
    limit = math.ceil(settings.max_repeats) if settings.tokens or settings.bytes else 1
    for name, mask in _documents_by_source(subject).items():
        earlier = _earlier_copies(keys[mask])
        if not settings.dedup:  # its source may have a document several times, as another mix does
            known = np.sort(_source_keys(name))
            earlier //= np.maximum(
                known.searchsorted(keys[mask], "right") - known.searchsorted(keys[mask]), 1
            )
        expect((np.diff(earlier) >= 0).all(), f"A document of {name} comes again before all have come.")
        most = max(most, count := int(earlier.max(initial=0)) + 1)
        expect(count <= limit, f"{name} is read {count} times, and its settings allow {limit}.")
    return f"no document comes again before all of its source have; the most passes over a source is {most}"


def _expect_shares(
    title: str, sizes: Ids, masks: Mapping[str, Ids], weights: Mapping[str, float], slack: int
) -> float:
    """Return the largest error. `slack` is how far whole documents may carry the parts past their quotas."""
    total, errors = int(sizes.sum()), []
    for name, mask in masks.items():
        share, due = sizes[mask].sum() / total, weights.get(name, 0) / sum(weights.values())
        errors.append(float(abs(share - due)))
        allowed = max(_TOLERANCE, slack / total) if due else 0
        expect(errors[-1] <= allowed, f"{name} has {share:.1%} of {title}, and should have {due:.1%}.")
    return max(errors)


def _documents_by_source(subject: Subject) -> dict[str, Ids]:
    """For each source with a weight, whether each document is from it."""
    settings = subject.settings
    weights = [*settings.sources.items(), *(settings.anneal.sources.items() if settings.anneal else ())]
    names = sorted({name for name, weight in weights if weight})
    pieces = open_snapshot(subject.path).pieces
    numbers = [pc.index_in(p.read([MIXED_FROM])[MIXED_FROM], value_set=as_text_array(names)) for p in pieces]
    expect(not any(some.null_count for some in numbers), "It has documents of a source that has no weight.")
    joined = np.concatenate(list(map(to_numpy, numbers)))
    return {name: joined == number for number, name in enumerate(names)}


def _sizes(tokenizer: Tokenizer | None, piece: Piece) -> Ids:
    """In UTF-8 bytes, or in tokens with one for the delimiter."""
    return (
        tokenizer.encode(piece.texts()).lengths + 1 if tokenizer else np.diff(text_buffers(piece.texts())[1])
    )


def _source_keys(name: str) -> Ids:
    return document_keys(open_snapshot(pulled(layout.snapshot_path(name))))


def _earlier_copies(keys: Ids) -> Ids:
    """[7, 5, 7, 7] -> [0, 0, 1, 2]"""
    order = np.argsort(keys, kind="stable")
    earlier = np.empty(len(keys), np.int64)
    earlier[order] = np.arange(len(keys)) - keys[order].searchsorted(keys[order])
    return earlier


CHECKS: dict[str, Check] = {
    "shares": shares,
    "passes": passes,
    "origins": origins,
    "held_out": held_out_of_mix,
}
