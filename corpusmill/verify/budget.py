"""Check selections by budget and mixes from their documents, with none of the code that drew them."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow.compute as pc
from xxhash import xxh3_64_intdigest

from corpusmill.chat.roles import chat_writer
from corpusmill.core.arrays import Ids, as_text_array, earlier_copies, text_hashes, to_numpy
from corpusmill.core.documents import COLUMN_PREFIX, column_values
from corpusmill.core.origins import MIXED_FROM
from corpusmill.core.snapshots import Snapshot
from corpusmill.curate.ranking import PART
from corpusmill.verify import NotAsked, expect
from corpusmill.verify.leaks import held_out_of_source
from corpusmill.verify.sources import document_keys
from corpusmill.verify.subject import Check, Subject, expect_no_documents, measured, pulled_source

_RANGE = re.compile(r"characters (\d+):(\d+) ")
_TOLERANCE = 0.005  # of a share, unless whole documents force more


def budget(subject: Subject) -> str:
    """Check that the documents have the tokens that the metrics say, and no more than the budget."""
    settings = subject.settings
    if not settings.tokens:
        raise NotAsked
    total = int(_sizes(subject).sum())
    expect(total <= settings.tokens, f"It has {total:,} tokens, but its budget is {settings.tokens:,}.")
    subject.expect_metrics({"tokens": total, "budget": settings.tokens})
    return f"it has {total:,} tokens of a budget of {settings.tokens:,}"


def passages(subject: Subject) -> str:
    """Check that each document is one of the source, or the part of it that it claims to be."""
    if not subject.settings.tokens:
        raise NotAsked
    source, claims = pulled_source(subject.settings.source), defaultdict(list)
    for row, (place, text, part) in enumerate(_documents(subject.snapshot)):
        found = _RANGE.match(str(part))
        claimed = slice(int(found[1]), int(found[2])) if found else slice(None)
        claims[place].append((row, claimed, xxh3_64_intdigest(text.encode())))
    is_found = np.zeros(len(subject.snapshot), bool)
    for place, text, _ in _documents(source):
        for row, claimed, digest in claims.get(place, ()):
            # A whole document may bring its claim along from an earlier selection.
            is_found[row] |= any(xxh3_64_intdigest(each.encode()) == digest for each in (text[claimed], text))
    expect_no_documents(np.flatnonzero(~is_found), f"are not in {source.name} at their file, line and part")
    return f"each of {len(is_found):,} documents is in {source.name}, at its file, line and part"


def examples(subject: Subject) -> str:
    """Check that no document has the very text of an example."""
    if not subject.settings.ranks_passages:
        raise NotAsked
    ours = measured(subject.snapshot, lambda piece: text_hashes(piece.texts()))
    for name in subject.settings.targets:
        theirs = measured(pulled_source(name), lambda piece: text_hashes(piece.texts()))
        expect_no_documents(np.flatnonzero(np.isin(ours, theirs)), f"are examples of {name}")
    return f"none of its {len(ours):,} documents is one of the examples"


def mix_shares(subject: Subject) -> str:
    """Check a mix's budget and each source's share, measured again from the documents."""
    settings, snapshot, masks = subject.settings, subject.snapshot, _documents_by_source(subject)
    unit, budget = ("tokens", settings.tokens) if settings.tokenizer else ("bytes", settings.bytes)
    sizes = _sizes(subject)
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
        found[f"sources.{name}.documents"] = int(mask.sum())
        found[f"sources.{name}.{unit}"] = int(sizes[mask].sum())
    subject.expect_metrics(found)
    return f"each source is within {100 * worst:.2f} points of its share of {total:,} {unit}"


def mix_passes(subject: Subject) -> str:
    """Check that a mix repeats a source only after using all of it, and no more often than allowed."""
    settings, keys, most = subject.settings, document_keys(subject.snapshot), 1
    limit = math.ceil(settings.max_repeats) if settings.tokens or settings.bytes else 1
    for name, mask in _documents_by_source(subject).items():
        earlier = earlier_copies(keys[mask])
        if not settings.dedup:  # A source may hold a document several times, as a mix does.
            known = np.sort(document_keys(pulled_source(name)))
            copies = known.searchsorted(keys[mask], "right") - known.searchsorted(keys[mask])
            earlier //= np.maximum(copies, 1)
        expect((np.diff(earlier) >= 0).all(), f"A document of {name} comes again before all have come.")
        most = max(most, count := int(earlier.max(initial=0)) + 1)
        expect(count <= limit, f"{name} is read {count} times, and its settings allow {limit}.")
    return f"no document comes again before all of its source have; the most passes over a source is {most}"


def mix_origins(subject: Subject) -> str:
    """Check that each document of a mix is in its source, at its file and line."""
    keys = document_keys(subject.snapshot)
    for name, mask in _documents_by_source(subject).items():
        strays = np.flatnonzero(mask & ~np.isin(keys, document_keys(pulled_source(name))))
        expect_no_documents(strays, f"are not in {name} at their file and line")
    return f"each of {len(keys):,} documents is in its source, at its file and line"


def _expect_shares(
    title: str, sizes: Ids, masks: Mapping[str, Ids], weights: Mapping[str, float], slack: int
) -> float:
    """Check the shares and return the largest error. Whole documents may overshoot by `slack`."""
    total, errors = int(sizes.sum()), []
    for name, mask in masks.items():
        share, due = sizes[mask].sum() / total, weights.get(name, 0) / sum(weights.values())
        errors.append(float(abs(share - due)))
        allowed = max(_TOLERANCE, slack / total) if due else 0
        expect(errors[-1] <= allowed, f"{name} has {share:.1%} of {title}, and should have {due:.1%}.")
    return max(errors)


def _documents_by_source(subject: Subject) -> dict[str, Ids]:
    """Return, for each source with a weight, a mask of the documents that came from it."""
    settings = subject.settings
    weights = [*settings.sources.items(), *(settings.anneal.sources.items() if settings.anneal else ())]
    names = sorted({name for name, weight in weights if weight})
    pieces = subject.snapshot.pieces
    numbers = [pc.index_in(p.read([MIXED_FROM])[MIXED_FROM], value_set=as_text_array(names)) for p in pieces]
    expect(not any(some.null_count for some in numbers), "It has documents of a source that has no weight.")
    joined = np.concatenate(list(map(to_numpy, numbers)))
    return {name: joined == number for number, name in enumerate(names)}


def _sizes(subject: Subject) -> Ids:
    """Measure each document in tokens with one for the delimiter, or without a tokenizer in UTF-8 bytes."""
    snapshot = subject.snapshot
    if not subject.settings.tokenizer:
        return measured(snapshot, lambda piece: to_numpy(pc.binary_length(piece.texts())))
    # A source records a template only if it counted chats with their roles.
    tokenizer, template = subject.fast_tokenizer, snapshot.manifest.get("template")
    if chats := chat_writer(template, tokenizer, [snapshot], subject.settings.key):
        return measured(snapshot, lambda piece: chats.lengths(piece.read())) + 1
    return measured(snapshot, lambda piece: tokenizer.encode(piece.texts()).lengths) + 1


def _documents(snapshot: Snapshot) -> Iterator[tuple[int, str, object]]:
    """Yield a hash of each document's file and line, its text, and the part that it claims to be."""
    for piece in snapshot.pieces:
        table = piece.read(["file", "line", "text", COLUMN_PREFIX + PART])
        places = map(hash, zip(table["file"].to_pylist(), table["line"].to_pylist(), strict=True))
        yield from zip(places, table["text"].to_pylist(), column_values(table, PART), strict=True)


CHECKS: dict[str, Check] = {"budget": budget, "passages": passages, "examples": examples}
MIXED: dict[str, Check] = {
    "shares": mix_shares,
    "passes": mix_passes,
    "origins": mix_origins,
    "held_out": held_out_of_source,
}
