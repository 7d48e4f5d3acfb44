"""Fit the `select` recipe to the user's data and examples, by reading a sample of each.

Gopher's rules were made for web pages. So a source gets them only if it is prose that mostly passes, and a
rule that the examples fail is turned off: it would drop the very text that the selection looks for.
"""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from corpusmill.core.arrays import Flags, earlier_copies, text_buffers, text_hashes, to_arrow, to_flags
from corpusmill.core.documents import join_documents
from corpusmill.core.errors import CorpusmillError, naming_extras, warn
from corpusmill.core.snapshots import Piece
from corpusmill.curate.gopher import gopher
from corpusmill.curate.prose import is_code, on_prose
from corpusmill.curate.step import Batch, Failure
from corpusmill.matching.leaks import can_be_checked
from corpusmill.project.editing import REMOVED
from corpusmill.project.places import Place, by_kind, named
from corpusmill.readers.local import read_path
from corpusmill.settings.base import OUR_TOKENIZER
from corpusmill.settings.inputs import LocalSource, Shuffle
from corpusmill.settings.thresholds import GopherQuality, GopherRepetition, Thresholds

_SAMPLED_DOCUMENTS, _SAMPLED_BYTES = 2000, 4_000_000
_DATA_SECTION_CHARS, _EXAMPLE_SECTION_CHARS = 8000, 2000
_FEWEST_SCORED, _ENOUGH_SCORED = 4, 16  # An interval takes 4 documents, and 16 that are due give those.
_FEWEST_EXAMPLES = 2 * _FEWEST_SCORED
_FEWEST_TO_FILTER = _FEWEST_SCORED + 10  # The learned filter needs ten that are not held out.
_SCORED_ONE_IN, _POOL_SCORED_ONE_IN = 4, 20
_MOST_EXAMPLES_FAILED = 0.05  # by one rule
_KEEP = 0.2  # of the documents, where there is no budget
_OUR_NAMES = ("pool", "best", "sample")
_RULES: dict[str, type[Thresholds]] = {"gopher_quality": GopherQuality, "gopher_repetition": GopherRepetition}


@dataclass(frozen=True)
class Fitted:
    """The changes to the recipe, by dotted key, and a line for the user about each choice."""

    changes: dict[str, Any]
    notes: list[str]


@dataclass(frozen=True)
class _Sample:
    """What is known of the first distinct documents of a source. Each array has a flag for each."""

    is_code: Flags
    is_chat: Flags
    can_be_scored: Flags
    failures: dict[str, Flags]  # by the name of a threshold; code fails none

    def __len__(self) -> int:
        return len(self.is_code)

    def share_dropped(self, off: set[str]) -> float:
        """Return the share of the documents that fail a rule, other than those that are off."""
        return float(
            np.any([flags for rule, flags in self.failures.items() if rule not in off], axis=0).mean()
        )

    def gives_an_interval(self, held: int) -> bool:
        """Tell whether this many held-out documents will have enough that are long enough to score."""
        is_sure = held - np.count_nonzero(~self.can_be_scored) >= _FEWEST_SCORED
        return bool(is_sure or held * self.can_be_scored.mean() >= _ENOUGH_SCORED)


def fit_recipe(data: Sequence[Place], likes: Sequence[Place], tokens: int | str | None, root: Path) -> Fitted:
    """Return the recipe's changes for these sources, in a project at `root`."""
    if not data:
        raise CorpusmillError("There is nothing to select from. Name your text with --data.")
    if both := [each for each in likes if each in data]:
        raise CorpusmillError(
            f"{next(iter(both[0].values()))} is both --data and --like, but the examples are never picked. "
            "Move some of its documents to a file of examples, or leave out one of the two."
        )
    fitted, places = Fitted({}, []), named([*data, *likes], _OUR_NAMES)
    names = list(places)
    heap, examples = dict[str, _Sample | None](), dict[str, _Sample | None]()
    for name in names[: len(data)]:
        places[name]["section_chars"] = _DATA_SECTION_CHARS
        heap[name] = _sample(name, places[name], root)
    for name in names[len(data) :]:
        examples[name] = sample = _sample(name, places[name], root)
        # Parts of one file on both sides flatter the selection, so files stay whole unless they are too few.
        if sample and len(sample) < _FEWEST_EXAMPLES:
            places[name]["section_chars"] = _EXAMPLE_SECTION_CHARS
            examples[name] = _sample(name, places[name], root)
    fitted.changes.update(_sources(places))
    _clean(fitted, heap, examples)
    _select(fitted, list(examples), tokens)
    _score(fitted, heap, examples)
    for name, sample in examples.items():
        if not tokens and sample and len(sample) < _FEWEST_TO_FILTER:
            raise CorpusmillError(
                f"{name} has {len(sample)} examples, and keeping a share of the documents takes "
                f"{_FEWEST_TO_FILTER}. Add a budget, such as --tokens 2M, which works with any number."
            )
    return fitted


def _sample(name: str, place: Place, root: Path) -> _Sample | None:
    """Read the start of a source. One that is not on this machine, or can't be read yet, has no sample."""
    if "path" not in place or not (path := Path(root, place["path"])).exists():
        return None
    # The shuffle takes the files in a random order. Its smallest buffer reads nothing ahead.
    settings = LocalSource(**place, shuffle=Shuffle(buffer=1), max_documents=_SAMPLED_DOCUMENTS)
    settings, tables, size = settings.model_copy(update={"path": str(path)}), [], 0
    try:
        with naming_extras(name), closing(read_path(settings.at(f"sources.local.{name}"))) as read:
            for table in read:
                tables.append(table)
                if (size := size + len(text_buffers(table["text"])[0])) >= _SAMPLED_BYTES:
                    break
    except CorpusmillError as error:
        warn(f"{name} can't be read yet, so its settings are a guess. Mend this before you build:\n{error}")
        return None
    return _judged(join_documents(tables)) if size else None


def _judged(table: pa.Table) -> _Sample:
    rows = np.flatnonzero(earlier_copies(text_hashes(table["text"])) == 0)
    batch = Batch(table.take(to_arrow(rows)), rows, Piece(Path(), 0, len(rows)))
    code = is_code(batch.texts)
    rules = partial(gopher, quality=GopherQuality(), repetition=GopherRepetition())
    failures = {
        each.reason.removeprefix("gopher_"): each.failed & ~code
        for each in on_prose([rules], batch)
        if isinstance(each, Failure)
    }
    return _Sample(code, to_flags(batch.table["turns"].is_valid()), can_be_checked(batch.texts), failures)


def _sources(places: Mapping[str, Place]) -> dict[str, Any]:
    sections = by_kind(places)
    local = {f"sources.local.{name}": place for name, place in sections.pop("local").items()}
    placeholders = dict.fromkeys(["sources.local.text", "sources.local.examples"], REMOVED)
    others = {f"sources.{kind}": entries for kind, entries in sections.items() if entries}
    return (placeholders | local if local else {"sources.local": REMOVED}) | others


def _clean(
    fitted: Fitted, heap: Mapping[str, _Sample | None], examples: Mapping[str, _Sample | None]
) -> None:
    """Give the rules to the sources that they suit, and remove copies across all."""
    off = {
        rule
        for sample in filter(None, examples.values())
        for rule, failed in sample.failures.items()
        if failed.mean() > _MOST_EXAMPLES_FAILED
    }
    prose = []
    for name, sample in heap.items():
        if not sample:
            kind = "was not read, so it only loses its copies"
        elif not all(examples.values()):
            kind = "only loses its copies, since no rule could be tried on all the examples"
        elif sample.is_code.mean() > 0.5:
            kind = "is code, so it only loses its copies"
        elif sample.is_chat.mean() > 0.5:
            kind = "is chats, so it only loses its copies"
        elif sample.share_dropped(off) > 0.5:
            kind = "is unlike web pages, so it only loses its copies"
        else:
            kind = "is prose, so it gets Gopher's rules, which spare any code in it"
            prose.append(name)
        fitted.notes.append(f"{name} {kind}.")
    if prose and off:
        fitted.notes.append(f"Your examples fail these rules, which are off: {', '.join(sorted(off))}.")
    rules: dict[str, Any] = {"keep_code": "all"}
    for key, thresholds in _RULES.items():
        rules[key] = {rule: "off" for rule in thresholds.model_fields if rule in off} or True
    pool: dict[str, Any] = {"source": list(heap), **rules}
    # Each stage writes the text again, so one does all the work where it can.
    if len(prose) < len(heap):
        fitted.changes.update({f"sources.curated.{name}_clean": {"source": name, **rules} for name in prose})
        pool = {"source": [f"{name}_clean" if name in prose else name for name in heap]}
    fitted.changes["sources.curated.pool"] = pool | {"dedup": "near"}


def _select(fitted: Fitted, likes: list[str], tokens: int | str | None) -> None:
    """Select by the examples. Without any, take the budget at random, or else all of the pool."""
    budget = {"tokens": tokens, "tokenizer": OUR_TOKENIZER}
    if likes:
        cut = budget if tokens else {"keep": _KEEP}
        fitted.changes["sources.selected.best"] = {"source": "pool", "like": likes, **cut}
        if not tokens:
            fitted.notes.append(f"With no --tokens, a learned filter keeps {_KEEP:.0%} of the documents.")
        return
    last = "sample" if tokens else "pool"
    fitted.changes.update(
        {"sources.selected": REMOVED, "tokenizer.source": last, "shards.pretrain.source": last}
    )
    if tokens:
        mix = {"sources": {"pool": 1}, **budget, "max_repeats": 1, "dedup": None}
        fitted.changes["sources.mixed"] = {"sample": mix}
        fitted.notes.append("With no --like, the tokens are a random sample.")


def _score(
    fitted: Fitted, heap: Mapping[str, _Sample | None], examples: Mapping[str, _Sample | None]
) -> None:
    """Hold out a quarter of each target's examples, and compare the selection with the pool on those."""
    held: dict[str, int | str] = {}
    for name, sample in examples.items():
        documents = max(len(sample) // _SCORED_ONE_IN, _FEWEST_SCORED) if sample else 0
        if not sample:
            held[name] = "auto"
        elif len(sample) >= _FEWEST_EXAMPLES and sample.gives_an_interval(documents):
            held[name] = documents
            fitted.notes.append(f"{name} is a target, and {documents} of its documents are kept for scoring.")
        else:
            warn(
                f"{name} guides the selection, but gets no evidence: that takes {_FEWEST_EXAMPLES} examples "
                "of 13 words or more, or a text file of 20 kB."
            )
    fitted.changes["held_out"] = held | {"pool": "auto"}
    is_scored = any(
        not each or each.gives_an_interval(len(each) // _POOL_SCORED_ONE_IN) for each in heap.values()
    )
    others = {"others": ["pool"]} if is_scored else {}
    evidence = {"candidates": ["pool", "best"], "targets": list(held), **others, "worth": True}
    fitted.changes.update({"compare.evidence": evidence} if held else {"compare": REMOVED})
