"""Which documents of a source are copies of earlier ones: what is compared, and the verdicts."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids, as_text_array, offsets_of, to_arrow
from corpusmill.core.documents import CHAT
from corpusmill.core.errors import warn
from corpusmill.core.snapshots import Snapshot
from corpusmill.core.turns import has_role, prompts_of, turn_offsets
from corpusmill.core.words import words_of
from corpusmill.curate.dropped import Matches, find_matches
from corpusmill.curate.duplicates import (
    SLOTS,
    Signatures,
    digests_of,
    first_copies,
    near_copies,
    signatures_of,
)
from corpusmill.curate.operators import spell_operators
from corpusmill.curate.parts import joined_lines
from corpusmill.curate.rule import Batch, Failure, Findings, Flags, Rule, as_booleans
from corpusmill.curate.step import Decision

_SUSPICIOUS_COPIES = 10  # of one document, if they are also a tenth of all


@dataclass(frozen=True)
class Fingerprints:
    digests: NDArray[np.void]
    signatures: Signatures | None = None  # without system turns, which many different chats share
    has_shingles: Flags | None = None
    whole_signatures: Signatures | None = None  # with them, if there are any


@dataclass(frozen=True)
class Copies:
    rows: Ids  # sorted
    originals: Ids  # the kept document that each is a copy of
    similarity: NDArray[np.float32]  # 0 for an exact copy


def fingerprints(table: pa.Table, *, near: bool, shingle_words: int, by_prompt: bool = False) -> Fingerprints:
    texts, turns = as_text_array(table["text"]), table["turns"].combine_chunks()
    identities = compared = pc.coalesce(prompts_of(turns), texts) if by_prompt else texts
    if CHAT in table.column_names and not by_prompt:
        nothing = as_text_array([""])[0]
        identities = pc.binary_join_element_wise(texts, table[CHAT], nothing, null_handling="skip")
    if not near:
        return Fingerprints(digests_of(identities))
    is_system = has_role(turns.flatten(), "system")
    if not is_system.any():
        return Fingerprints(digests_of(identities), *_signatures(compared, shingle_words))
    others = _chosen_turns(turns, ~is_system)
    if by_prompt:
        bodies = pc.coalesce(prompts_of(others), texts)
    else:  # a row with a text beside its chat is compared by that text
        bodies = pc.if_else(pc.equal(texts, _joined(turns)), _joined(others), texts)
    whole, _ = _signatures(compared, shingle_words)
    return Fingerprints(digests_of(identities), *_signatures(bodies, shingle_words), whole)


def find_copies(measured: Iterable[tuple[Ids, Fingerprints]], documents: int, jaccard: float) -> Copies:
    """`measured` gives rows in rising order with their fingerprints, `documents` of them at most."""
    rows, digests = np.zeros(documents, np.int64), np.zeros(documents, "V16")
    signatures, has_shingles = np.zeros((0, SLOTS), np.uint16), np.zeros(documents, bool)
    whole, count = None, 0
    for some_rows, prints in measured:
        span = slice(count, count := count + len(some_rows))
        rows[span], digests[span] = some_rows, prints.digests
        if prints.signatures is not None:
            if not len(signatures):
                signatures = np.zeros((documents, SLOTS), np.uint16)
            if whole is None and prints.whole_signatures is not None:
                whole = signatures.copy()
            signatures[span], has_shingles[span] = prints.signatures, prints.has_shingles
            if whole is not None:
                whole[span] = (
                    prints.signatures if prints.whole_signatures is None else prints.whole_signatures
                )
    firsts, originals = first_copies(digests[:count]), np.arange(count)
    similarity = np.zeros(count, np.float32)
    compared = np.flatnonzero((firsts == originals) & has_shingles[:count])
    for copy, original, estimate in near_copies(signatures, compared, jaccard, also=whole):
        originals[copy], similarity[copy] = original, estimate
    # An exact copy of a near-duplicate shares its verdict, so that a match is always a kept document.
    copies = np.flatnonzero(originals[firsts] != np.arange(count))
    return Copies(rows[copies], rows[originals[firsts[copies]]], similarity[firsts[copies]])


def deduplication(source: Snapshot, jaccard: float, setting: str, **options: Any) -> Decision:
    """`options` are those of `fingerprints`."""

    def decide(measured: Iterator[tuple[Ids, Fingerprints]]) -> Rule:
        copies = find_copies(measured, len(source), jaccard)
        matches = find_matches([source], np.unique(copies.originals))
        _warn_of_shared_text(copies, matches, len(source), setting)
        return partial(_drop_copies, copies, matches)

    return Decision(partial(_measure, options), decide)


def _measure(options: dict[str, Any], batch: Batch) -> Fingerprints:
    return fingerprints(batch.table, **options)


def _signatures(texts: pa.Array, shingle_words: int) -> tuple[Signatures, Flags]:
    shingles = words_of(spell_operators(texts)).shingles(shingle_words)
    return signatures_of(shingles), shingles.counts > 0


def _chosen_turns(chats: pa.ListArray, chosen: Flags) -> pa.ListArray:
    offsets = to_arrow(offsets_of(chosen)[turn_offsets(chats)].astype(np.int32))
    turns = chats.flatten().filter(as_booleans(chosen))
    return pa.ListArray.from_arrays(offsets, turns, chats.type, mask=chats.is_null())


def _joined(chats: pa.ListArray) -> pa.Array:
    return joined_lines(chats.flatten().field("content"), np.diff(turn_offsets(chats)))


def _drop_copies(copies: Copies, matches: Matches, batch: Batch) -> Findings:
    if not len(copies.rows):
        return
    entries = np.minimum(np.searchsorted(copies.rows, batch.rows), len(copies.rows) - 1)
    is_copy, similarity = copies.rows[entries] == batch.rows, copies.similarity[entries]

    def details(place: int) -> dict[str, Any]:
        estimate = {"jaccard": round(float(similarity[place]), 2)} if similarity[place] else {}
        return matches.details(copies.originals[entries[place]]) | estimate

    yield Failure("near_duplicate", is_copy & (similarity > 0), details)
    yield Failure("exact_duplicate", is_copy, details)


def _warn_of_shared_text(copies: Copies, matches: Matches, documents: int, setting: str) -> None:
    originals, counts = np.unique(copies.originals[copies.similarity > 0], return_counts=True)
    if counts.max(initial=0) >= max(_SUSPICIOUS_COPIES, documents / 10):
        origin = matches.details(originals[counts.argmax()])["matched"]
        warn(
            f"{setting}: {counts.max()} of {documents} documents are near copies of one ({origin['file']}, "
            f"line {origin['line']}). If they only share a long instruction or template, set `dedup: exact`, "
            "or remove the shared lines with `dedup_lines`."
        )
