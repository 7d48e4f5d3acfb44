"""Clean a source with the rules that its settings ask for.

The functions marked `@in_order` each turn a setting into a rule, and apply from the top of this file to the
bottom. To add a rule, declare its setting in `CuratedSource`, and write one here at its place in the order:

    @in_order(drops=["shouting"])
    def _shouting(job: Curation) -> Iterator[Rule]:
        if job.settings.drop_shouting:
            yield shouting  # step.py says what a rule is

A document is dropped for the first reason that applies. Copies go last, so a copy is never dropped in
favour of a document that is itself dropped.
"""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.chat.cleaning import spoken_texts
from corpusmill.core.arrays import ranks_within, slices, text_buffers, to_arrow, to_flags
from corpusmill.core.documents import Tally, column_values, with_column
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.snapshots import Snapshot
from corpusmill.core.where import NOT_A_NUMBER, require_columns, where_failures
from corpusmill.curate import answers
from corpusmill.curate.dedup import EXACT_COPY, NEAR_COPY, deduplication
from corpusmill.curate.drops import MatchOrigins, find_origins
from corpusmill.curate.gopher import gopher, huge_word_count
from corpusmill.curate.masking import mask
from corpusmill.curate.parts import joined_lines, lengths_of
from corpusmill.curate.prose import around_code, on_prose, sparing_code
from corpusmill.curate.repair import UNREADABLE, left_blank, repair
from corpusmill.curate.step import (
    QUOTED_CHARS,
    Batch,
    Failure,
    Findings,
    Histogram,
    Rewrite,
    Rule,
    found,
    run_step,
)
from corpusmill.curate.web import (
    DEFAULT_DOCUMENTS,
    boilerplate_removal,
    c4,
    c4_lines,
    fineweb_quality,
    url_blocking,
)
from corpusmill.matching.leaks import ReferenceIndex, index_references
from corpusmill.matching.ngrams import FEWEST_WORDS, words_of
from corpusmill.matching.passages import chats_beside_text
from corpusmill.settings.sources import CuratedSource
from corpusmill.settings.thresholds import C4, FineWebQuality, GopherQuality, GopherRepetition

_UNKNOWN = "und"

# A long text is judged by some windows spread over it, so that a header or a quotation can't decide.
_WINDOWS, _WINDOW_BYTES = 4, 400
# CLD2 has older codes for these languages.
_ISO_CODES = {"iw": "he", "jw": "jv", "no": "nb", "zh-Hant": "zh", "sr-ME": "sr", "un": _UNKNOWN}
# A user may ask for these codes, and CLD2 answers with others.
_GROUPS = {"no": {"nb", "nn"}, "fil": {"tl"}}
# CLD2 refuses a text with control characters or noncharacters, of which each plane has two.
_REFUSED = r"[\x00-\x08\x0b\x0e-\x1f\x7f-\x9f\x{fdd0}-\x{fdef}" + "".join(
    rf"\x{{{plane:x}fffe}}\x{{{plane:x}ffff}}" for plane in range(17)
) + "]"  # fmt: skip


@dataclass(frozen=True)
class Curation:
    """What a rule is made from, and where it may add to the manifest."""

    settings: CuratedSource
    source: Snapshot
    references: Sequence[Snapshot]  # the sources that `decontaminate` names
    tally: Tally = field(default_factory=Tally)
    about: dict[str, Any] = field(default_factory=dict)

    def judging(self, *rules: Rule) -> Sequence[Rule]:
        """Make rules judge only prose, if code is to be kept."""
        return [self.sparing(partial(on_prose, rules))] if rules and self.settings.keep_code else rules

    def editing(self, rule: Rule) -> Rule:
        """Make a rule change only prose, if code is to be kept."""
        return self.sparing(partial(around_code, rule)) if self.settings.keep_code else rule

    def sparing(self, rule: Rule) -> Rule:
        """Keep a rule from the documents that are source code, if all code is to be kept."""
        return partial(sparing_code, rule) if self.settings.keep_code == "all" else rule


RuleMaker = Callable[[Curation], Iterator[Rule]]

_MAKERS: dict[RuleMaker, Sequence[str]] = {}  # in order, each with its drop reasons


def curate(
    folder: Path, source: Snapshot, settings: CuratedSource, references: Sequence[Snapshot] = ()
) -> dict[str, Any]:
    """Write the cleaned snapshot and its list of dropped documents, and return the manifest."""
    job = Curation(settings, source, references)
    rules = [rule for make in _MAKERS for rule in make(job)]
    copies = deduplication(source, settings)
    manifest = run_step(
        folder,
        source,
        rules,
        setting=settings.key,
        decision=copies,
        about=job.about,
        tally=job.tally,
        remember=True,
    )
    for reason, count in manifest["dropped"].items():
        if reason.endswith(NOT_A_NUMBER):
            warn(
                f"{settings.key}.where dropped {count} documents as {reason}, for text that is no plain "
                "number. Write 1200.5, not 1,200.5."
            )
    return manifest


def reason_order(reason: str) -> tuple[int, str]:
    """Return a key that sorts drop reasons in the order of their rules. Those of other steps come last."""
    starts = [*chain.from_iterable(_MAKERS.values()), EXACT_COPY, NEAR_COPY, "low_score"]
    places = (place for place, start in enumerate(starts) if reason.startswith(start))
    return next(places, len(starts)), reason


def in_order(*, drops: Sequence[str] = ()) -> Callable[[RuleMaker], RuleMaker]:
    """Give a maker of rules the next place in the order. `drops` has its reasons, or how they start."""

    def place(make: RuleMaker) -> RuleMaker:
        _MAKERS[make] = drops
        return make

    return place


# The rules on columns come first, since they are the cheapest and judge a document as it came.
@in_order(drops=["blocked_url"])
def _block_urls(job: Curation) -> Iterator[Rule]:
    if domains := job.settings.block_urls:
        require_columns(["url"], job.source.columns, f"{job.settings.key}.block_urls")
        yield url_blocking(domains, f"{job.settings.key}.block_urls")


@in_order(drops=[UNREADABLE])
def _repair(job: Curation) -> Iterator[Rule]:
    if job.settings.repair:
        for damage in job.settings.repair:
            yield job.sparing(partial(repair, damage)) if damage == "markup" else partial(repair, damage)
        yield left_blank


@in_order(drops=["language"])
def _language(job: Curation) -> Iterator[Rule]:
    if job.settings.language:
        yield from job.judging(partial(_wrong_language, job.settings.language))


@in_order(drops=["where_"])
def _where(job: Curation) -> Iterator[Rule]:
    if where := job.settings.where:
        columns = [*job.source.columns, "language"] if job.settings.language else job.source.columns
        require_columns(where, columns, f"{job.settings.key}.where")
        yield partial(_unmet_conditions, where)


@in_order(drops=["only_recurring_lines"])
def _dedup_lines(job: Curation) -> Iterator[Rule]:
    if documents := job.settings.dedup_lines:
        least = DEFAULT_DOCUMENTS if documents is True else documents
        yield job.editing(boilerplate_removal(job.source, least, job.settings.repair))


@in_order()
def _masks(job: Curation) -> Iterator[Rule]:
    if job.settings.mask_emails:
        yield job.editing(partial(mask, "emails"))
    if job.settings.mask_phones:
        yield job.editing(partial(mask, "phones"))


@in_order(drops=["too_short", "too_long"])
def _length(job: Curation) -> Iterator[Rule]:
    if job.settings.min_chars or job.settings.max_chars:
        yield partial(_wrong_length, job.settings.min_chars, job.settings.max_chars)


@in_order(drops=["refusal", "other_assistant", "looping_answer", "unfinished_answer", "short_answer"])
def _answers(job: Curation) -> Iterator[Rule]:
    settings = job.settings
    # A loop ends where the model was cut off, and a refusal is short, so the more telling reasons come first.
    asked: list[tuple[str, answers.AnswerRule, bool]] = [
        ("refusal", answers.refuses, settings.refusals == "drop"),
        ("other_assistant", answers.names_another_author, settings.other_assistants == "drop"),
        ("looping_answer", answers.loops, settings.looping_answers == "drop"),
        ("unfinished_answer", answers.is_unfinished, settings.unfinished_answers == "drop"),
        (
            "short_answer",
            partial(answers.is_short, settings.min_answer_chars or 0),
            bool(settings.min_answer_chars),
        ),
    ]
    if rules := [(reason, rule) for reason, rule, is_on in asked if is_on]:
        yield partial(answers.judge_answers, rules)


@in_order(drops=["gopher_", "c4_", "fineweb_"])
def _published(job: Curation) -> Iterator[Rule]:
    settings, rules = job.settings, list[Rule]()
    quality = GopherQuality.of(settings.gopher_quality)
    repetition = GopherRepetition.of(settings.gopher_repetition)
    c4_limits = C4.of(settings.c4)
    # C4 removes lines, and the minimum holds for the text that is stored.
    minimum = [partial(_wrong_length, settings.min_chars, None)] if settings.c4 and settings.min_chars else []
    if quality:
        yield partial(huge_word_count, quality)
    if quality or repetition:
        rules += [
            partial(gopher, quality=quality, repetition=repetition, has_language=bool(settings.language))
        ]
    if c4_limits:
        rules += [partial(c4, c4_limits), *([] if settings.keep_code else minimum)]
    if fineweb_limits := FineWebQuality.of(settings.fineweb_quality):
        rules += [partial(fineweb_quality, fineweb_limits)]
    yield from job.judging(*rules)
    if c4_limits and settings.keep_code:
        yield job.editing(partial(c4_lines, c4_limits))
        yield from minimum


@in_order(drops=["contaminated"])
def _decontaminate(job: Curation) -> Iterator[Rule]:
    if not job.references:
        return
    size = job.settings.decontaminate_words
    index = index_references(job.references, size)
    if index.too_short:
        job.tally.note("references_too_short", index.too_short)
        problem = (
            f"{job.settings.key}.decontaminate has {index.too_short} texts of under "
            f"{min(size, FEWEST_WORDS)} words, which are not searched for"
        )
        advice = "Check `text_field` in those sources, or lower decontaminate_words."
        if not index.sizes:
            raise CorpusmillError(f"params.yaml: {problem}, and no others. {advice}")
        warn(f"{problem}. {advice}")
    job.about["decontaminated_against"] = {each.name: each.manifest["sha256"] for each in job.references}
    yield partial(_contaminated, index, find_origins(job.references, np.unique(index.texts)))


def _wrong_length(least: int | None, most: int | None, batch: Batch) -> Findings:
    characters = lengths_of(batch.texts)
    details = found(lambda i: f"{characters[i]} characters")
    if least:
        yield Failure("too_short", characters < least, details)
    if most:
        yield Failure("too_long", characters > most, details)


def _unmet_conditions(where: Mapping[str, Any], batch: Batch) -> Findings:
    for name, condition in where.items():
        reasons = where_failures(batch.table, {name: condition})
        details = found(partial(_quoted, column_values(batch.table, name)))
        for reason in sorted(set(filter(None, reasons))):
            yield Failure(reason, np.array([each == reason for each in reasons]), details)


def _quoted(values: list[Any], place: int) -> str:
    return json.dumps(values[place], ensure_ascii=False)[:QUOTED_CHARS]


def _wrong_language(wanted: Collection[str], batch: Batch) -> Findings:
    codes = languages_of(spoken_texts(batch.table))
    kept = {member for code in wanted for member in _GROUPS.get(code, [code])}
    yield Histogram("languages", codes)
    yield Rewrite(with_column(batch.table, "language", codes))
    yield Failure("language", np.array([code not in kept for code in codes]), found(codes.__getitem__))


def languages_of(texts: pa.Array) -> list[str]:
    """Name the language of each text by its ISO 639 code. CLD2's model comes with its wheel."""
    import pycld2

    samples = pc.replace_substring_regex(_samples(texts), _REFUSED, " ").cast(pa.large_binary())
    answers = (pycld2.detect(sample, isPlainText=True, bestEffort=True) for sample in samples.to_pylist())
    return [_iso_code(details[0][1]) for _, _, details in answers]


def known_languages() -> list[str]:
    """List the codes that `language` accepts."""
    import pycld2

    codes = {_iso_code(code) for name, code in pycld2.LANGUAGES if name in pycld2.DETECTED_LANGUAGES}
    return sorted({*codes, *_GROUPS, _UNKNOWN})


@cache
def _iso_code(code: str) -> str:
    """Translate CLD2's code. It names a script, as in `xx-Runr`, where it knows no language."""
    return _UNKNOWN if code.startswith("xx") else _ISO_CODES.get(code, code)


def _samples(texts: pa.Array) -> pa.Array:
    """Return each short text whole, and some windows of each long one."""
    data, offsets = text_buffers(texts)
    lengths = np.diff(offsets)
    is_long = lengths > _WINDOWS * _WINDOW_BYTES
    if not is_long.any():
        return texts
    counts = np.where(is_long, _WINDOWS, 1)
    text = np.repeat(np.arange(len(texts)), counts)
    window = ranks_within(counts)
    sizes = np.where(is_long, _WINDOW_BYTES, lengths)[text]
    stretch = (lengths // counts)[text]  # each window lies in the middle of an equal stretch of its text
    starts = offsets[text] + stretch * window + stretch // 2 - sizes // 2
    bounds = np.stack([starts, starts + sizes])
    # Step back to the start of a character, which has up to three continuation bytes.
    for _ in range(3):
        bounds -= (bounds < len(data)) & (data.take(bounds, mode="clip") >> 6 == 0b10)
    return joined_lines(slices(data, *bounds), counts)


def _contaminated(index: ReferenceIndex, origins: MatchOrigins, batch: Batch) -> Findings:
    """Fail the documents that overlap a reference: as they are, as they came, or in their chats."""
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
