"""Clean a source: the rules that its settings ask for, in their order, and then its copies.

A document is dropped for the first reason that applies. So a copy is never dropped in favour of a document
that is itself dropped.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from corpusmill.core.counts import Tally
from corpusmill.core.snapshots import Snapshot
from corpusmill.core.where import require_columns
from corpusmill.curate.boilerplate import DEFAULT_DOCUMENTS, boilerplate_removal
from corpusmill.curate.c4 import c4
from corpusmill.curate.conditions import conditions, warn_of_non_numbers
from corpusmill.curate.copies import deduplication
from corpusmill.curate.fineweb import fineweb_quality
from corpusmill.curate.gopher import gopher, huge_word_count
from corpusmill.curate.language import language
from corpusmill.curate.length import length
from corpusmill.curate.masking import mask
from corpusmill.curate.references import decontamination
from corpusmill.curate.rule import Rule
from corpusmill.curate.step import run_step
from corpusmill.curate.urls import url_blocking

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
