"""Check the snapshots of every kind of source, and those of the scored text.

The checks of a curated source judge only the plain cases of each rule, so they find less than the stage
drops.
"""

import hashlib
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from corpusmill.core.arrays import Ids, digests, scramble, text_buffers, text_hashes, to_numpy
from corpusmill.core.documents import CHAT, COLUMN_PREFIX, chat_values, column_values, origin_hashes
from corpusmill.core.files import file_hash
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import MANIFEST, Piece, Snapshot, open_snapshot
from corpusmill.matching.held_out import is_scored_reason
from corpusmill.settings.scored import OWN_TEST
from corpusmill.settings.selected import scores_path
from corpusmill.verify import NotAsked, Skipped, expect, pulled
from corpusmill.verify.leaks import decontaminated, held_out_of_source
from corpusmill.verify.scored import rows_of
from corpusmill.verify.subject import (
    Check,
    Subject,
    compare,
    expect_no_documents,
    expect_setting,
    held_out_sources,
    measured,
    pulled_source,
)

_USUAL_RECURRENCE = 10  # documents, for `dedup_lines: true`
_SAMPLED_LINES = 1 << 22  # Their hashes take 32 MB.
_WORDY_LINE = re.compile("(?!```|~~~).*[A-Za-z0-9]")


def snapshot_intact(subject: Subject) -> str:
    """Check that a snapshot's files have the hash in its manifest."""
    return f"its files have the recorded hash, {_checked_hash(subject.path)[:12]}"


def snapshot_counts(subject: Subject) -> str:
    """Check the documents of each piece against the manifest and the metrics."""
    snapshot = subject.snapshot
    rows = [pq.read_metadata(piece.path).num_rows for piece in snapshot.pieces]
    compare(subject.path / MANIFEST, snapshot.manifest, {"kept": sum(rows), "pieces": rows})
    return subject.expect_metrics({"kept": sum(rows)})


def snapshot_origins(subject: Subject) -> str:
    """Check that each document has a file and line of the source that it was made from."""
    source = pulled_source(subject.settings.source)
    ours = document_keys(subject.snapshot, with_text=False)
    strays = np.flatnonzero(~np.isin(ours, document_keys(source, with_text=False)))
    expect_no_documents(strays, f"have a file and line that {source.name} lacks")
    return f"all {len(ours):,} documents lead back to {source.name}"


def duplicates(subject: Subject) -> str:
    """Check that no document is there twice, if the settings remove duplicates."""
    if not (subject.settings.dedup or subject.settings.dedup_by == "prompt"):
        raise Skipped("It has no `dedup` setting.")
    hashes = measured(subject.snapshot, _content_hashes)
    copies = len(hashes) - len(np.unique(hashes))
    expect(copies == 0, f"{copies:,} documents equal an earlier one.")
    return f"none of {len(hashes):,} documents is there twice"


def lengths(subject: Subject) -> str:
    """Check that no document is shorter or longer than the settings allow."""
    settings = subject.settings
    if not (settings.min_chars or settings.max_chars):
        raise Skipped("It has no `min_chars` or `max_chars` setting.")
    found = measured(subject.snapshot, lambda piece: to_numpy(pc.utf8_length(piece.texts())))
    span = f"documents have {found.min():,} to {found.max():,} characters"
    fits = (settings.min_chars or 0) <= found.min() and found.max() <= (settings.max_chars or np.inf)
    expect(fits, f"Its {span}, which `min_chars` or `max_chars` rules out.")
    return span


def where(subject: Subject) -> str:
    conditions = dict(subject.settings.where or {})
    if subject.settings.language:  # That rule overwrites the column `language`.
        conditions.pop("language", None)
    if not conditions:
        raise NotAsked
    for name, condition in conditions.items():
        _expect_no_value(
            subject, name, partial(_breaks_condition, condition), f"have a `{name}` that `where` rules out"
        )
    return f"no document has a {' or '.join(conditions)} that `where` rules out"


def urls(subject: Subject) -> str:
    if not (listed := subject.settings.block_urls):
        raise NotAsked
    entries = pulled(Path(listed)).read_text("utf-8-sig").splitlines() if isinstance(listed, str) else listed
    blocked = {entry.strip().lower() for entry in entries} - {""}

    def is_blocked(url: Any) -> bool:
        with suppress(ValueError):
            if isinstance(url, str) and "\\" not in url:  # Parsers disagree on what a backslash means.
                labels = (urlsplit(url).hostname or "").split(".")
                return any(".".join(labels[start:]) in blocked for start in range(len(labels)))
        return False

    _expect_no_value(subject, "url", is_blocked, "are at a domain in `block_urls`")
    return "no document is at a domain in `block_urls`"


def lines(subject: Subject) -> str:
    """Check that no line is left in as many documents as `dedup_lines` forbids."""
    settings = subject.settings
    if not settings.dedup_lines:
        raise NotAsked
    if settings.c4 or settings.mask_emails or settings.mask_phones:
        raise Skipped("`c4` and masking rewrite lines, which can make unequal ones equal.")
    limit = _USUAL_RECURRENCE if settings.dedup_lines is True else settings.dedup_lines
    hashes = np.fromiter(islice(_lines_of_distinct_texts(subject), _SAMPLED_LINES), np.uint64)
    recurring = int((np.unique(hashes, return_counts=True)[1] >= limit).sum())
    expect(recurring == 0, f"{recurring:,} lines are in {limit} or more of its documents.")
    return f"none of {len(hashes):,} lines is in {limit} or more of its documents"


def selection(subject: Subject) -> str:
    """Check that a selected source has exactly the documents with the best stored scores."""
    settings, snapshot = subject.settings, subject.snapshot
    if settings.tokens:
        raise NotAsked
    source = pulled_source(settings.source)
    scores = np.load(pulled(scores_path(subject.path.name)) / "scores.npy", allow_pickle=False)
    expect(
        len(scores) == len(source),
        f"{source.name} has {len(source):,} documents, and {len(scores):,} scores.",
    )
    scores = -scores if settings.by == "answer_loss" and not settings.highest else scores
    best = np.lexsort((np.arange(len(scores)), -scores))[: np.isfinite(scores).sum()]
    best = best[: max(1, round(settings.keep * len(best))) if settings.keep else None]
    best = best if settings.min_score is None else best[scores[best] >= settings.min_score]
    if "held_out_sha256" in snapshot.manifest:  # The scored text that passed the cut is left out.
        listed = map(json.loads, (subject.path / "_dropped.jsonl").read_bytes().splitlines())
        best = best[~np.isin(best, [each["row"] for each in listed if is_scored_reason(each["reason"])])]
    rows = np.sort(best[: settings.count])
    expect(
        len(snapshot) == len(rows), f"It has {len(snapshot):,} documents, and its cut leaves {len(rows):,}."
    )
    is_same = np.array_equal(document_keys(snapshot), document_keys(source)[rows])
    expect(is_same, f"Its documents are not those of {source.name} with the best scores.")
    stored = [score for piece in snapshot.pieces for score in _column(piece, "score")]
    expect(stored == scores[rows].tolist(), "Its `score` column is not the stored scores.")
    return (
        f"it has the {len(rows):,} best of the {len(source):,} documents of {source.name}, with their scores"
    )


def scored_intact(subject: Subject) -> str:
    folders = _scored_folders(subject).values()
    for folder in folders:
        _checked_hash(folder)
    return f"its {len(folders)} snapshots have their recorded hashes"


def scored_documents(subject: Subject) -> str:
    """Check that each scored document is in its source, and that a benchmark lacks none."""
    for name, folder in _scored_folders(subject).items():
        if folder.parent.name == OWN_TEST:
            continue
        held = open_snapshot(folder)
        source = pulled_source(held.name)
        strays = np.flatnonzero(~np.isin(document_keys(held), document_keys(source)))
        expect_no_documents(strays, f"of {name} are not in {source.name} at their file and line")
        if subject.kind == "held_out" and subject.params.held_out.get(name, 0) is None:
            missing = len(set(_contents(source)) - set(_contents(held)))
            expect(not missing, f"{name} is a benchmark, but {missing:,} of its documents are not held out.")
    return "each document is in its source, at its file and line"


def scored_counts(subject: Subject) -> str:
    """Check how many documents are set aside against the settings and the metrics."""
    folders, recorded, where = _scored_folders(subject), subject.metrics["sources"], subject.metrics_path
    wanted = subject.params.held_out if subject.kind == "held_out" else {}
    if wanted:
        expect_setting("held_out", held_out_sources(subject.params, folders), list(folders))
    expect(recorded.keys() == folders.keys(), f"{where.as_posix()} lists other snapshots than are here.")
    for name, folder in folders.items():
        manifest = open_snapshot(folder).manifest
        found = {"kept": sum(manifest["pieces"])}
        # A recorded document that has left its source is not replaced.
        if isinstance(wanted.get(name), int) and not manifest.get("gone"):
            expect_setting(f"held_out.{name}", wanted[name], found["kept"])
        compare(where, recorded[name], found)
    return f"its {len(folders)} snapshots have as many documents as {where.as_posix()} says"


def _checked_hash(folder: Path) -> str:
    snapshot = open_snapshot(folder)
    paths = [piece.path for piece in snapshot.pieces]
    expect(sorted(folder.glob("[!_]*.parquet")) == paths, "Its files are not those that its manifest lists.")
    hashes = thread_map(file_hash, paths)
    actual = hashlib.sha256(bytes.fromhex("".join(hashes))).hexdigest()
    compare(folder / MANIFEST, snapshot.manifest, {"sha256": actual})
    return actual


def document_keys(snapshot: Snapshot, *, with_text: bool = True) -> Ids:
    """Hash each document's file and line, and its text unless a step may have changed that."""

    def keys(piece: Piece) -> Ids:
        places = origin_hashes(piece.read(["file", "line"]))
        return scramble(places) ^ text_hashes(piece.texts()) if with_text else places

    return measured(snapshot, keys)


def _content_hashes(piece: Piece) -> Ids:
    """Hash each document's text and chat: equal texts may differ in tools or rejected answers."""
    table = piece.read(["text", CHAT])
    pairs = zip(digests(*text_buffers(table["text"])), chat_values(table), strict=True)
    return np.frombuffer(
        b"".join(xxh3_128_digest(text + chat.encode()) if chat else text for text, chat in pairs), "V16"
    )


def _breaks_condition(condition: Any, value: Any) -> bool:
    """Tell whether a value breaks a condition, if both are numbers or both are text."""
    parts = condition if isinstance(condition, dict) else {"in": condition}
    for key, wanted in parts.items():
        choices = wanted if isinstance(wanted, list) else [wanted]
        kinds = {type(each) for each in (value, *choices)}
        if kinds <= {int, float} or (kinds == {str} and key in ("in", "not")):
            if key in ("in", "not"):
                is_met = (value in choices) == (key == "in")
            else:
                is_met = value >= wanted if key == "min" else value <= wanted
            if not is_met:
                return True
    return False


def _expect_no_value(subject: Subject, column: str, is_wrong: Callable[[Any], bool], problem: str) -> None:
    values = (value for piece in subject.snapshot.pieces for value in _column(piece, column))
    expect_no_documents([row for row, value in enumerate(values) if is_wrong(value)], problem)


def _column(piece: Piece, name: str) -> list[Any]:
    return column_values(piece.read([COLUMN_PREFIX + name]), name)


def _lines_of_distinct_texts(subject: Subject) -> Iterator[int]:
    """Yield the hash of each line, once for each distinct text. The rule leaves chats alone."""
    seen = set()
    for row in rows_of(subject.snapshot, "text", "turns"):
        if row["turns"] is None and (key := xxh3_64_intdigest(row["text"].encode())) not in seen:
            seen.add(key)
            distinct = {line.strip(" \t") for line in row["text"].split("\n")}
            yield from (xxh3_64_intdigest(line.encode()) for line in distinct if _WORDY_LINE.match(line))


def _scored_folders(subject: Subject) -> dict[str, Path]:
    """Find the snapshots of `held_out` or `set_aside`, by their paths within it."""
    folders = subject.path.glob("*/" if subject.kind == "held_out" else "*/*/")
    return dict(sorted((folder.relative_to(subject.path).as_posix(), folder) for folder in folders))


def _contents(snapshot: Snapshot) -> Iterator[tuple[str, str]]:
    """Yield each document's text, and the text of its turns."""
    for row in rows_of(snapshot, "text", "turns"):
        yield row["text"], "\n".join(turn["content"] for turn in row["turns"] or ())


SNAPSHOT: dict[str, Check] = {"intact": snapshot_intact, "counts": snapshot_counts}
DERIVED: dict[str, Check] = {"origins": snapshot_origins}
CURATED = DERIVED | {
    "duplicates": duplicates,
    "lengths": lengths,
    "references": decontaminated,
    "where": where,
    "urls": urls,
    "lines": lines,
}
SELECTED: dict[str, Check] = {"selection": selection, "held_out": held_out_of_source}
SCORED: dict[str, Check] = {"intact": scored_intact, "documents": scored_documents, "counts": scored_counts}
