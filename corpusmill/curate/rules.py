"""Clean a source with the rules that its settings ask for, in their order."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pycld2

from corpusmill.core.arrays import offsets_of, slices, text_buffers, to_arrow, to_flags
from corpusmill.core.documents import Tally, column_values, with_column
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.snapshots import Snapshot
from corpusmill.core.where import NOT_A_NUMBER, require_columns, where_failures
from corpusmill.curate.dedup import deduplication
from corpusmill.curate.gopher import gopher, huge_word_count
from corpusmill.curate.masking import mask
from corpusmill.curate.parts import joined_lines, lengths_of
from corpusmill.curate.step import (
    QUOTED_CHARS,
    Batch,
    Census,
    Change,
    Failure,
    Findings,
    Matches,
    Rule,
    find_matches,
    found,
    run_step,
)
from corpusmill.curate.web import DEFAULT_DOCUMENTS, boilerplate_removal, c4, fineweb_quality, url_blocking
from corpusmill.matching.leaks import FEWEST_WORDS, ReferenceIndex, chats_beside_text, index_references
from corpusmill.matching.words import words_of

# MERGED Drop documents that are too short or too long.


def length(least: int | None, most: int | None, batch: Batch) -> Findings:
    characters = lengths_of(batch.texts)
    details = found(lambda i: f"{characters[i]} characters")
    if least:
        yield Failure("too_short", characters < least, details)
    if most:
        yield Failure("too_long", characters > most, details)


# MERGED Drop documents whose columns don't meet `where`.


def conditions(where: Mapping[str, Any], batch: Batch) -> Findings:
    for name, condition in where.items():
        reasons = where_failures(batch.table, {name: condition})
        details = found(partial(_quoted, column_values(batch.table, name)))
        for reason in sorted(set(filter(None, reasons))):
            yield Failure(reason, np.array([each == reason for each in reasons]), details)


def warn_of_non_numbers(dropped: Mapping[str, int], setting: str) -> None:
    for reason, count in dropped.items():
        if reason.endswith(NOT_A_NUMBER):
            warn(
                f"{setting}.where dropped {count} documents as {reason}, for text that is no plain number. "
                "Write 1200.5, not 1,200.5."
            )


def _quoted(values: list[Any], place: int) -> str:
    return json.dumps(values[place], ensure_ascii=False)[:QUOTED_CHARS]


# MERGED Name each document's language with CLD2, whose model is in its wheel, and keep those that are wanted.

UNKNOWN = "und"

# A long text is judged by some windows spread over it, so that a header or a quotation can't decide.
_WINDOWS, _WINDOW_BYTES = 4, 400
_ISO_CODES = {"iw": "he", "jw": "jv", "no": "nb", "zh-Hant": "zh", "sr-ME": "sr", "un": UNKNOWN}
_GROUPS = {"no": {"nb", "nn"}, "fil": {"tl"}}
_REFUSED = r"[\x00-\x08\x0b\x0e-\x1f\x7f-\x9f\x{fdd0}-\x{fdef}" + "".join(
    rf"\x{{{plane:x}fffe}}\x{{{plane:x}ffff}}" for plane in range(17)
) + "]"  # fmt: skip


def language(wanted: Collection[str], batch: Batch) -> Findings:
    codes = languages_of(batch.texts)
    kept = {member for code in wanted for member in _GROUPS.get(code, [code])}
    yield Census("languages", codes)
    yield Change(with_column(batch.table, "language", codes))
    yield Failure("language", np.array([code not in kept for code in codes]), found(codes.__getitem__))


def languages_of(texts: pa.Array) -> list[str]:
    samples = pc.replace_substring_regex(_samples(texts), _REFUSED, " ").cast(pa.large_binary())
    answers = (pycld2.detect(sample, isPlainText=True, bestEffort=True) for sample in samples.to_pylist())
    return [_iso_code(details[0][1]) for _, _, details in answers]


def known_languages() -> list[str]:
    codes = {_iso_code(code) for name, code in pycld2.LANGUAGES if name in pycld2.DETECTED_LANGUAGES}
    return sorted({*codes, *_GROUPS, UNKNOWN})


@cache
def _iso_code(code: str) -> str:
    """CLD2 names a script, as in `xx-Runr`, where it knows no language for it."""
    return UNKNOWN if code.startswith("xx") else _ISO_CODES.get(code, code)


def _samples(texts: pa.Array) -> pa.Array:
    data, offsets = text_buffers(texts)
    lengths = np.diff(offsets)
    is_long = lengths > _WINDOWS * _WINDOW_BYTES
    if not is_long.any():
        return texts
    counts = np.where(is_long, _WINDOWS, 1)
    text = np.repeat(np.arange(len(texts)), counts)
    window = np.arange(len(text)) - offsets_of(counts)[text]
    sizes = np.where(is_long, _WINDOW_BYTES, lengths)[text]
    starts = (
        offsets[text] + (lengths[text] // counts[text]) * window + (lengths // counts)[text] // 2 - sizes // 2
    )
    bounds = np.stack([starts, starts + sizes])
    for _ in range(3):  # back to the start of a character
        bounds -= (bounds < len(data)) & (data.take(bounds, mode="clip") >> 6 == 0b10)
    return joined_lines(slices(data, *bounds), counts)


# MERGED Drop documents that overlap a reference, such as a benchmark's questions.


def decontamination(references: Sequence[Snapshot], size: int, tally: Tally, setting: str) -> Rule:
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
    return partial(_contaminated, index, find_matches(references, np.unique(index.texts)))


def _contaminated(index: ReferenceIndex, origins: Matches, batch: Batch) -> Findings:
    matches = index.matches(words_of(batch.texts))
    if batch.changed:
        # A mask or a removed line can hide an overlap, as removing a line can make one.
        as_read = batch.as_read(["text"])["text"]
        places = np.flatnonzero(to_flags(pc.not_equal(as_read, batch.texts)))
        before = index.matches(words_of(as_read.take(to_arrow(places))))
        matches[places] = np.where(before >= 0, before, matches[places])
    rows, chats = chats_beside_text(batch.piece)
    if chats:
        in_chats = np.full(batch.piece.documents, -1)
        in_chats[rows] = index.matches(words_of(chats))
        matches = np.maximum(matches, in_chats[batch.rows - batch.piece.first])
    yield Failure("contaminated", matches >= 0, lambda place: origins.details(matches[place]))


# MERGED Clean a source: the rules that its settings ask for, in their order, and then its copies.
#
# A document is dropped for the first reason that applies. So a copy is never dropped in favour of a document
# that is itself dropped.

# How reasons start, in the order in which they apply.
_REASONS = (
    *("blocked_url", "language", "where_", "only_recurring_lines", "too_short", "too_long", "gopher_"),
    *("c4_", "fineweb_", "contaminated", "exact_duplicate", "near_duplicate"),
)


@dataclass(frozen=True, kw_only=True)
class Rules:
    """What to remove. docs/reference/curate.md explains each."""

    dedup: str | None = None
    dedup_by: str = "text"
    jaccard: float = 0.8
    shingle_words: int = 5
    decontaminate_words: int = 13
    min_chars: int | None = None
    max_chars: int | None = None
    gopher_quality: bool | str = False
    gopher_repetition: bool = False
    mask_emails: bool = False
    mask_phones: bool = False
    where: Mapping[str, Any] | None = None
    block_urls: Sequence[str] | str | None = None
    language: Sequence[str] | None = None
    dedup_lines: bool | int = False
    c4: bool | str = False
    fineweb_quality: bool = False

    @property
    def masks(self) -> list[str]:
        return ["emails"] * self.mask_emails + ["phones"] * self.mask_phones


def curate(
    folder: Path, source: Snapshot, rules: Rules, *, references: Sequence[Snapshot] = (), setting: str
) -> dict[str, Any]:
    """Write the cleaned snapshot and its list of dropped documents, and return the manifest."""
    tally, about, decision = Tally(), {}, None
    chosen = [*_on_columns(rules, source, setting), *_on_text(rules, source, folder.parent)]
    if references:
        chosen.append(decontamination(references, rules.decontaminate_words, tally, setting))
        about["decontaminated_against"] = {each.name: each.manifest["sha256"] for each in references}
    if (by_prompt := rules.dedup_by == "prompt") or rules.dedup:
        options = {
            "near": rules.dedup == "near",
            "shingle_words": rules.shingle_words,
            "by_prompt": by_prompt,
        }
        decision = deduplication(source, rules.jaccard, setting, **options)
    manifest = run_step(folder, source, chosen, setting=setting, decision=decision, about=about, tally=tally)
    warn_of_non_numbers(manifest["dropped"], setting)
    return manifest


def reason_order(reason: str) -> tuple[int, str]:
    """Sorts reasons as a funnel. Those of other steps come last."""
    places = (place for place, start in enumerate(_REASONS) if reason.startswith(start))
    return next(places, len(_REASONS)), reason


def _on_columns(rules: Rules, source: Snapshot, setting: str) -> Iterator[Rule]:
    """These are the cheapest, and judge a document as it came."""
    if rules.block_urls:
        require_columns(["url"], source.columns, f"{setting}.block_urls")
        yield url_blocking(rules.block_urls, f"{setting}.block_urls")
    if rules.language:
        yield partial(language, rules.language)
    if rules.where:
        require_columns(rules.where, source.columns + ["language"] * bool(rules.language), f"{setting}.where")
        yield partial(conditions, rules.where)


def _on_text(rules: Rules, source: Snapshot, scratch: Path) -> Iterator[Rule]:
    if rules.dedup_lines:
        documents = DEFAULT_DOCUMENTS if rules.dedup_lines is True else rules.dedup_lines
        yield boilerplate_removal(source, documents, scratch)
    for kind in rules.masks:
        yield partial(mask, kind)
    if rules.min_chars or rules.max_chars:
        yield partial(length, rules.min_chars, rules.max_chars)
    if rules.gopher_quality:
        yield huge_word_count
    if rules.gopher_quality or rules.gopher_repetition:
        yield partial(gopher, quality=rules.gopher_quality, repetition=rules.gopher_repetition)
    if rules.c4:
        yield partial(c4, end_punctuation=rules.c4 != "fineweb")
        if rules.min_chars:  # it holds for the text that is stored
            yield partial(length, rules.min_chars, None)
    if rules.fineweb_quality:
        yield fineweb_quality
