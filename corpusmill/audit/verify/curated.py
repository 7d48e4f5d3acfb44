"""Checks of curated and selected sources: whether a document is left that a rule must drop.

They judge only the plain cases of each rule, so they find less than the stage drops.
"""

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
from xxhash import xxh3_64_intdigest, xxh3_128_digest

from corpusmill.audit.verify.contamination import decontaminated
from corpusmill.audit.verify.outcome import NotAsked, Skipped, expect, pulled
from corpusmill.audit.verify.snapshots import DERIVED, document_keys
from corpusmill.audit.verify.subject import Check, Subject
from corpusmill.core.arrays import Ids, digests, text_buffers, to_numpy
from corpusmill.core.documents import CHAT, COLUMN_PREFIX, chat_values, column_values
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import Piece, open_snapshot
from corpusmill.project import layout
from corpusmill.project.kinds.selected import scores_path

_USUAL_RECURRENCE = 10  # documents, for `dedup_lines: true`
_SAMPLED_LINES = 1 << 22
_WORDY_LINE = re.compile("(?!```|~~~).*[A-Za-z0-9]")


def duplicates(subject: Subject) -> str:
    if not (subject.settings.dedup or subject.settings.dedup_by == "prompt"):
        raise Skipped("It has no `dedup` setting.")
    hashes = np.concatenate(list(thread_map(_content_hashes, open_snapshot(subject.path).pieces)))
    copies = len(hashes) - len(np.unique(hashes))
    expect(copies == 0, f"{copies:,} documents equal an earlier one.")
    return f"none of {len(hashes):,} documents is there twice"


def lengths(subject: Subject) -> str:
    settings = subject.settings
    if not (settings.min_chars or settings.max_chars):
        raise Skipped("It has no `min_chars` or `max_chars` setting.")
    pieces = open_snapshot(subject.path).pieces
    found = np.concatenate(list(thread_map(lambda piece: to_numpy(pc.utf8_length(piece.texts())), pieces)))
    span = f"documents have {found.min():,} to {found.max():,} characters"
    fits = (settings.min_chars or 0) <= found.min() and found.max() <= (settings.max_chars or np.inf)
    expect(fits, f"Its {span}, which `min_chars` or `max_chars` rules out.")
    return span


def where(subject: Subject) -> str:
    conditions = dict(subject.settings.where or {})
    if subject.settings.language:  # that rule overwrites the column `language`
        conditions.pop("language", None)
    if not conditions:
        raise NotAsked
    for name, condition in conditions.items():
        _expect_none(subject, name, partial(_breaks, condition), f"have a `{name}` that `where` rules out")
    return f"no document has a {' or '.join(conditions)} that `where` rules out"


def urls(subject: Subject) -> str:
    if not (listed := subject.settings.block_urls):
        raise NotAsked
    entries = pulled(Path(listed)).read_text("utf-8-sig").splitlines() if isinstance(listed, str) else listed
    blocked = {entry.strip().lower() for entry in entries} - {""}

    def is_blocked(url: Any) -> bool:
        with suppress(ValueError):
            labels = (
                (urlsplit(url).hostname or "").split(".") if isinstance(url, str) and "\\" not in url else []
            )
            return any(".".join(labels[start:]) in blocked for start in range(len(labels)))
        return False

    _expect_none(subject, "url", is_blocked, "are at a domain in `block_urls`")
    return "no document is at a domain in `block_urls`"


def lines(subject: Subject) -> str:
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
    settings, snapshot = subject.settings, open_snapshot(subject.path)
    source = open_snapshot(pulled(layout.snapshot_path(settings.source)))
    scores = np.load(pulled(scores_path(subject.path.name)) / "scores.npy", allow_pickle=False)
    expect(
        len(scores) == len(source),
        f"{source.name} has {len(source):,} documents, and {len(scores):,} scores.",
    )
    best = np.lexsort((np.arange(len(scores)), -scores))
    best = best[: max(1, round(settings.keep * len(scores))) if settings.keep else None]
    rows = np.sort(best if settings.min_score is None else best[scores[best] >= settings.min_score])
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


def _content_hashes(piece: Piece) -> Ids:
    """Chats with equal texts may differ in their tools or their rejected answers."""
    table = piece.read(["text", CHAT])
    pairs = zip(digests(*text_buffers(table["text"])), chat_values(table), strict=True)
    return np.frombuffer(
        b"".join(xxh3_128_digest(text + chat.encode()) if chat else text for text, chat in pairs), "V16"
    )


def _breaks(condition: Any, value: Any) -> bool:
    """Only where the value and the condition are both numbers, or both text."""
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


def _expect_none(subject: Subject, column: str, is_wrong: Callable[[Any], bool], problem: str) -> None:
    values = (value for piece in open_snapshot(subject.path).pieces for value in _column(piece, column))
    wrong = [row for row, value in enumerate(values) if is_wrong(value)]
    expect(not wrong, f"{len(wrong):,} documents {problem}. The first is document {sum(wrong[:1])}.")


def _column(piece: Piece, name: str) -> list[Any]:
    return column_values(piece.read([COLUMN_PREFIX + name]), name)


def _lines_of_distinct_texts(subject: Subject) -> Iterator[int]:
    """Each line once for each text. Chats keep theirs."""
    seen = set()
    for piece in open_snapshot(subject.path).pieces:
        table = piece.read(["text", "turns"])
        for text in table["text"].filter(table["turns"].is_null()).to_pylist():
            if (key := xxh3_64_intdigest(text.encode())) not in seen:
                seen.add(key)
                distinct = {line.strip(" \t") for line in text.split("\n")}
                yield from (xxh3_64_intdigest(line.encode()) for line in distinct if _WORDY_LINE.match(line))


CURATED = DERIVED | {
    "duplicates": duplicates,
    "lengths": lengths,
    "references": decontaminated,
    "where": where,
    "urls": urls,
    "lines": lines,
}
SELECTED: dict[str, Check] = {"selection": selection}
