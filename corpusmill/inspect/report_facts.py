"""Read a built project into what the report shows."""

import heapq
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pyarrow.compute as pc

from corpusmill.artifacts.open import ArtifactKind
from corpusmill.core import layout
from corpusmill.core.arrays import permutation, to_numpy
from corpusmill.core.documents import COLUMN_PREFIX
from corpusmill.core.files import read_json
from corpusmill.core.origins import Origin
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import Snapshot, open_snapshot
from corpusmill.core.terminal import progress
from corpusmill.curate.drops import read_dropped
from corpusmill.inspect.documents import DroppedDocument, Drops, FoundDocument, documents_at, masked
from corpusmill.inspect.measure import ArtifactFacts, compression, describe, late_texts, split_text
from corpusmill.inspect.overlap import Overlap, measure_overlaps
from corpusmill.inspect.views import TokenView, spelling_at
from corpusmill.matching.held_out import HeldOut, load_scored
from corpusmill.settings.params import Output, Params
from corpusmill.tokens.tokenizer import Spelling, Tokenizer

# So many documents are quoted from each side of a cut, each up to this length.
_PER_SIDE = 2
_CHARACTERS = 400
_LINES = 12

Metrics = Mapping[str, Any]


@dataclass(frozen=True)
class Quote:
    """The start of a document, with what a rule found in it."""

    origin: Origin
    text: str
    notes: list[str]


@dataclass(frozen=True)
class Cut:
    """What a source lost to one rule, with documents from both sides."""

    reason: str
    count: int
    left: int  # documents, after it
    dropped: list[Quote]
    kept: list[Quote]
    kept_label: str


@dataclass(frozen=True)
class TokenizerFacts:
    """How well one tokenizer compresses each source, and how it splits a line."""

    path: str
    tokenizer: Tokenizer
    bytes_per_token: dict[str, float | None]  # by source
    example: list[str]


@dataclass(frozen=True)
class Facts:
    """Everything that the report shows."""

    params: Params
    outputs: dict[str, Output]  # all that the report covers
    sources: dict[str, Snapshot]  # the largest first
    cuts: dict[str, list[Cut]]  # of each source that is made from one other
    held_out: HeldOut  # all scored text
    artifacts: dict[str, ArtifactFacts]
    metrics: dict[str, dict[str, Any]]  # of every output; a source's are its manifest
    tokenizers: list[TokenizerFacts]
    overlaps: dict[str, dict[str, Overlap]]  # by the text that a model is scored on, then by artifact

    def as_metrics(self) -> dict[str, Any]:
        """Return each artifact's compression, and how many entries of the vocabulary it uses."""
        return {
            name: {"bytes_per_token": facts.usage.bytes_per_token, "entries_used": len(facts.usage.ranked)}
            for name, facts in self.artifacts.items()
            if facts.usage
        }

    def ranked(self) -> dict[str, list[int]]:
        """Return each artifact's counts of tokens, highest first."""
        return {name: facts.usage.ranked for name, facts in self.artifacts.items() if facts.usage}


def gather(params: Params) -> Facts:
    """Read a built project, using only what the report stage depends on.

    A source's card changes exactly when its snapshot does, and the origins of shards hold the hashes of their
    files and their tokenizer. So those deps stand in for the snapshots and the shards.
    """
    outputs = _covered(params)
    tokenizers = {path: spelling_at(path) for path in _tokenizer_paths(params, outputs)}
    snapshots = [open_snapshot(output.path) for output in outputs if output.reader == "snapshot"]
    snapshots.sort(key=lambda snapshot: (-snapshot.manifest["text_bytes"], snapshot.name))
    sources = {snapshot.name: snapshot for snapshot in snapshots}
    held_out = load_scored(params)
    artifacts = _describe_artifacts(params, outputs, tokenizers)
    known = {name: facts.metrics for name, facts in artifacts.items()}
    known |= {f"raw/{name}": snapshot.manifest for name, snapshot in sources.items()}
    return Facts(
        params,
        {output.name: output for output in outputs},
        sources,
        {name: _cuts(each) for name, each in sources.items() if "source" in each.manifest},
        held_out,
        artifacts,
        {each.name: known.get(each.name) or read_json(each.metrics) for each in outputs},
        _compare_tokenizers(
            tokenizers, sources, layout.source_names(params.tokenizer.source)[0] if params.tokenizer else None
        ),
        measure_overlaps(held_out, artifacts),
    )


def drops_in(metrics: Metrics) -> Counter[str]:
    """Count what an output dropped for each reason, from all its sources."""
    if "documents_pulled" in metrics:  # The corpus's metrics have flat `dropped_*` keys, and no tally.
        dropped = {
            key.removeprefix("dropped_"): n for key, n in metrics.items() if key.startswith("dropped_")
        }
        return +Counter(dropped | {"too_short": metrics["documents_too_short"]})
    tallies = (
        [metrics] if "dropped" in metrics else [*metrics.get("sources", {}).values(), metrics.get("base", {})]
    )
    return sum((Counter(tally.get("dropped", {})) for tally in tallies), Counter[str]())


def screened(facts: Facts) -> dict[str, Counter[str]]:
    """Return the drops of each output that keeps scored text out."""
    return {
        name: drops_in(facts.metrics[name])
        for name, output in facts.outputs.items()
        if output.reader != "metrics" and output.path != layout.TEST_SPLIT
        if facts.params.scored_for(output.entry.settings.STAGES[-1])
    }


def _cuts(snapshot: Snapshot) -> list[Cut]:
    """Return what a curated, custom or selected source lost to each rule, in the order that they ran."""
    listed = Drops(layout.snapshot_path(snapshot.name), snapshot.manifest)
    counts, left, found = listed.counts, snapshot.manifest["read"], []
    drops = listed.first((reason for reason in counts if reason != "low_score"), _PER_SIDE)
    if "low_score" in counts:
        scored = (entry for entry in read_dropped(listed.folder) if "score" in entry)
        drops += listed.with_texts(heapq.nlargest(_PER_SIDE, scored, key=lambda entry: entry["score"]))
    sides = {reason: _kept_rows(snapshot, reason) for reason in counts}
    kept = documents_at(snapshot, (row for _, rows in sides.values() for row in rows))
    for reason, count in counts.items():
        left, dropped = left - count, [drop for drop in drops if drop.reason == reason]
        label, rows = sides[reason]
        others = [_quote(kept[row].origin, kept[row], _judged_by(kept[row], reason)) for row in rows]
        if reason.endswith("_duplicate"):
            label = "Their originals"
            others = [_quote(drop.matched, drop.matched_document, {}) for drop in dropped if drop.matched]
        found.append(Cut(reason, count, left, list(map(_quote_drop, dropped)), others, label))
    return found


def _kept_rows(snapshot: Snapshot, reason: str) -> tuple[str, list[int]]:
    """Choose kept rows to quote, with a label: those nearest a limit on score or length, else random ones."""
    if reason == "low_score":
        column = f"{COLUMN_PREFIX}score"
        scores = thread_map(lambda piece: to_numpy(piece.read([column])[column]), snapshot.pieces)
        return "Kept, with the lowest scores", _lowest(np.concatenate(list(scores)))
    first = snapshot.pieces[0]
    if reason in ("too_short", "too_long"):
        lengths = to_numpy(pc.utf8_length(first.texts()))
        return "Kept, near the limit", _lowest(lengths if reason == "too_short" else -lengths)
    return "Kept", permutation(first.documents, 0, f"report/{reason}")[:_PER_SIDE].tolist()


def _lowest(values: np.ndarray) -> list[int]:
    rows: list[int] = np.argsort(values, kind="stable")[:_PER_SIDE].tolist()
    return rows


def _judged_by(document: FoundDocument, reason: str) -> dict[str, Any]:
    """Return what a rule looked at, where a kept document still shows it."""
    if reason in ("too_short", "too_long"):
        return {"found": f"{len(document.text)} characters"}
    return {name: value for name, value in document.columns.items() if name in reason.split("_")}


def _quote_drop(drop: DroppedDocument) -> Quote:
    details = dict(drop.details)
    if drop.matched and not drop.reason.endswith("_duplicate"):
        line = f", line {drop.matched.line}" if drop.matched.line else ""
        details["matched"] = f"{drop.matched.source}: {drop.matched.file}{line}"
    return _quote(drop.origin, drop.document, details)


def _quote(origin: Origin, document: FoundDocument | None, details: dict[str, Any]) -> Quote:
    notes = [
        str(value) if name == "found" else f"{name} {f'{value:.4g}' if isinstance(value, float) else value}"
        for name, value in details.items()
    ]
    text, *notes = map(_shortened, masked([_quotable(document) if document else "", *notes], _CHARACTERS + 1))
    return Quote(origin, text, notes)


def _quotable(document: FoundDocument) -> str:
    """Return a document's text, or the start of each turn of a chat, so that its answer shows."""
    if not (turns := document.turns):
        return document.text
    room = max(_CHARACTERS // len(turns) - 15, 80)
    texts = masked((" ".join(turn["content"].split()) for turn in turns), room + 1)
    return "\n".join(
        f"{turn['role']}: {text[:room]}{'…' if text[room:] else ''}"
        for turn, text in zip(turns, texts, strict=True)
    )


def _shortened(text: str) -> str:
    head = "\n".join(text[:_CHARACTERS].split("\n")[:_LINES])
    return head if head == text else f"{head} […]"


def _covered(params: Params) -> list[Output]:
    """List the outputs on the page. Entries are sorted, as DVC doesn't see a change in the order of keys."""

    def is_covered(output: Output) -> bool:
        product = output.entry.settings.PRODUCT
        return output.reader in ("snapshot", "shards") or bool(product and product.reported == "files")

    sections = groupby(filter(is_covered, params.outputs()), key=lambda output: output.entry.section)
    return [each for _, section in sections for each in sorted(section, key=lambda each: each.entry.key)]


def _tokenizer_paths(params: Params, outputs: list[Output]) -> list[Path]:
    """List the project's own tokenizer, any that it is compared with, and those of the artifacts."""
    made = {output.path for output in params.outputs() if output.reader == "tokenizer"}
    paths = []
    for output in outputs:
        if output.reader == "tokenizer":
            paths += [output.path, *(each.path for each in output.entry.inputs() if each.path in made)]
        elif output.reader in get_args(ArtifactKind) and output.tokenizer:
            paths.append(output.tokenizer)
    return list(dict.fromkeys(paths))


def _describe_artifacts(
    params: Params, outputs: list[Output], tokenizers: dict[Path, Spelling]
) -> dict[str, ArtifactFacts]:
    artifacts, wanted = {}, [output for output in outputs if output.reader in get_args(ArtifactKind)]
    with progress("report", total=len(wanted), unit="artifact") as bar:
        for output in wanted:
            assert output.tokenizer
            # `test` and `train` come from the corpus's source, so their frequencies would add nothing.
            in_full = not (output.entry.section == "holdout" and params.corpus)
            view = TokenView(
                output.name, output.path, output.reader, output.tokenizer, tokenizers.__getitem__
            )
            artifacts[output.name] = describe(output, view, in_full=in_full)
            bar.update()
    return artifacts


def _compare_tokenizers(
    tokenizers: dict[Path, Spelling], sources: dict[str, Snapshot], shown: str | None
) -> list[TokenizerFacts]:
    if not tokenizers:
        return []
    texts = {name: late_texts(snapshot) for name, snapshot in sources.items()}
    distinct: dict[str, TokenizerFacts] = {}
    for path, spelling in tokenizers.items():
        if (tokenizer := spelling.tokenizer).sha256 not in distinct:
            rates = {name: compression(tokenizer, sample) for name, sample in texts.items()}
            example = split_text(spelling, texts[shown if shown in texts else next(iter(texts))][0])
            distinct[tokenizer.sha256] = TokenizerFacts(layout.portable(path), tokenizer, rates, example)
    return list(distinct.values())
