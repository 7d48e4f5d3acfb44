"""Clean a snapshot in two passes: judge every document, then copy those that are kept.

A document is dropped for the first reason that applies: a filter, contamination, then being a copy. So
a copy is never dropped in favour of a document that is itself dropped.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids, as_text_array, to_arrow, to_numpy
from corpusmill.core.counts import Tally
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.parallel import ordered_map
from corpusmill.core.snapshots import Piece, Snapshot, write_snapshot
from corpusmill.curate.contamination import FEWEST_WORDS, ReferenceIndex, chats_beside_text, index_references
from corpusmill.curate.dropped import DROPPED, Verdicts, write_dropped
from corpusmill.curate.duplicates import (
    SLOTS,
    Signatures,
    digests_of,
    first_copies,
    near_copies,
    signatures_of,
)
from corpusmill.curate.gopher import Failures, gopher_failures
from corpusmill.curate.masking import mask_texts, mask_turns
from corpusmill.curate.words import words_of

_INHERITED = ("dataset", "config", "split", "revision", "commit", "seed", "shuffle_buffer")


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What to remove. docs/curate.md explains each."""

    dedup: str | None
    jaccard: float
    shingle_words: int
    decontaminate_words: int
    min_chars: int | None
    max_chars: int | None
    gopher_quality: bool
    gopher_repetition: bool
    mask_emails: bool
    mask_phones: bool

    @property
    def masks(self) -> list[str]:
        return ["emails"] * self.mask_emails + ["phones"] * self.mask_phones


@dataclass
class _Findings:
    """What one piece shows by itself."""

    failures: list[tuple[str, NDArray[np.bool_]]]
    matches: Ids | None = None  # the reference text that each document overlaps
    digests: NDArray[np.void] | None = None
    signatures: Signatures | None = None
    has_shingles: NDArray[np.bool_] | None = None


def curate(
    folder: Path, source: Snapshot, rules: Rules, *, references: Sequence[Snapshot] = (), setting: str
) -> dict[str, Any]:
    """Write the cleaned snapshot and its list of dropped documents, and return the manifest."""
    tally = Tally(read=len(source))
    index = _index(references, rules.decontaminate_words, tally, setting) if references else None
    verdicts = _judge(source, rules, index)
    tally.dropped.update(verdicts.counts())
    about = {key: source.manifest[key] for key in _INHERITED if key in source.manifest}
    about["source"] = source.name
    if references:
        about["decontaminated_against"] = {
            snapshot.name: snapshot.manifest["sha256"] for snapshot in references
        }
    kept = _kept_documents(source, verdicts, rules.masks, tally)
    manifest = write_snapshot(folder, kept, tally=tally, about=about, setting=setting)
    write_dropped(folder / DROPPED, verdicts, [source, *references])
    return manifest


def _index(references: Sequence[Snapshot], size: int, tally: Tally, setting: str) -> ReferenceIndex:
    index = index_references(references, size)
    if index.too_short:
        tally.note("references_too_short", index.too_short)
        problem = (
            f"{setting}.decontaminate has {index.too_short} texts of under {min(size, FEWEST_WORDS)} words, "
            "which are not searched for"
        )
        advice = "Check `text_field` in those sources, or lower decontaminate_words."
        if not index.sizes:
            raise CorpusmillError(f"params.yaml: {problem}, and no others. {advice}")
        warn(f"{problem}. {advice}")
    return index


def _judge(source: Snapshot, rules: Rules, index: ReferenceIndex | None) -> Verdicts:
    verdicts = Verdicts(len(source))
    digests = np.zeros(len(source), "V16")
    signatures = np.zeros((len(source) if rules.dedup == "near" else 0, SLOTS), np.uint16)
    has_shingles = np.zeros(len(source), bool)
    findings = source.map(partial(_inspect, rules, index), f"inspect {source.name}")
    for piece, found in zip(source.pieces, findings, strict=True):
        span = slice(piece.first, piece.first + piece.documents)
        for reason, failed in found.failures:
            verdicts.drop(piece.first + np.flatnonzero(failed), reason)
        if found.matches is not None:
            hits = np.flatnonzero(found.matches >= 0)
            verdicts.drop(piece.first + hits, "contaminated", matched=len(source) + found.matches[hits])
        if found.digests is not None:
            digests[span] = found.digests
        if found.signatures is not None:
            signatures[span], has_shingles[span] = found.signatures, found.has_shingles
    if rules.dedup:
        rows = verdicts.kept()
        firsts = rows[first_copies(digests[rows])]
        is_first = firsts == rows
        if rules.dedup == "near":
            compared = rows[is_first & has_shingles[rows]]
            for copy, original, similarity in near_copies(signatures, compared, rules.jaccard):
                verdicts.drop_near(copy, original, similarity)
        verdicts.drop_exact(rows[~is_first], firsts[~is_first])
    return verdicts


def _inspect(rules: Rules, index: ReferenceIndex | None, piece: Piece) -> _Findings:
    # References are sought in the text as it came. The other rules hold for the text as it will be stored.
    texts = original = piece.texts()
    for kind in rules.masks:
        texts = mask_texts(texts, kind)
    found = _Findings(list(_filter_failures(texts, rules)))
    words = None
    if index:
        words = words_of(original)
        found.matches = index.matches(words)
        rows, chats = chats_beside_text(piece)
        if chats:
            found.matches[rows] = np.maximum(found.matches[rows], index.matches(words_of(chats)))
    if rules.dedup:
        found.digests = digests_of(texts)
    if rules.dedup == "near":
        shingles = (words if words and texts is original else words_of(texts)).shingles(rules.shingle_words)
        found.signatures, found.has_shingles = signatures_of(shingles), shingles.counts > 0
    return found


def _filter_failures(texts: pa.Array, rules: Rules) -> Failures:
    if rules.min_chars:
        yield "too_short", to_numpy(pc.utf8_length(texts)) < rules.min_chars
    if rules.max_chars:
        yield "too_long", to_numpy(pc.utf8_length(texts)) > rules.max_chars
    yield from gopher_failures(texts, quality=rules.gopher_quality, repetition=rules.gopher_repetition)


def _kept_documents(
    source: Snapshot, verdicts: Verdicts, masks: list[str], tally: Tally
) -> Iterator[pa.Table]:
    kept = verdicts.kept()
    bounds = np.searchsorted(kept, [piece.first for piece in source.pieces[1:]])
    for table, masked in ordered_map(
        partial(_copy, masks), zip(source.pieces, np.split(kept, bounds), strict=True)
    ):
        tally.noted.update(masked)
        yield table


def _copy(masks: list[str], work: tuple[Piece, Ids]) -> tuple[pa.Table, dict[str, int]]:
    """The kept documents of a piece, and how many of them each mask changed."""
    piece, kept = work
    table = piece.read().take(to_arrow(kept - piece.first))
    if not masks or len(kept) == 0:
        return table, {}
    texts, turns, changed = as_text_array(table["text"]), table["turns"].combine_chunks(), {}
    for kind in masks:
        old_texts, texts = texts, mask_texts(texts, kind)
        old_turns, turns = turns, mask_turns(turns, [kind])
        in_text = np.flatnonzero(to_numpy(pc.not_equal(old_texts, texts).cast(pa.uint8())))
        differs = pc.not_equal(*(chats.flatten().field("content") for chats in (old_turns, turns)))
        in_turns = to_numpy(pc.list_parent_indices(turns).filter(differs))
        changed[f"documents_with_masked_{kind}"] = len(np.union1d(in_text, in_turns))
    return pa.Table.from_arrays([texts, table["file"], table["line"], turns], schema=table.schema), changed
