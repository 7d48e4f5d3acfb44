"""Write a mix: count its sources, plan it from their sizes, and copy the documents."""

import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from corpusmill.core.arrays import Ids, as_text_array, offsets_of, to_arrow
from corpusmill.core.documents import Tally
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.files import atomic_file
from corpusmill.core.origins import MIXED_FROM
from corpusmill.core.snapshots import PIECE_BYTES, Snapshot, write_snapshot
from corpusmill.core.terminal import progress
from corpusmill.curate.dedup import Fingerprints, find_copies
from corpusmill.curate.step import DROPPED, dropped_line
from corpusmill.matching.held_out import NOTHING_HELD_OUT, HeldOut, Screen
from corpusmill.mix.count import KEPT, ROW_BYTES, VERDICTS, Survey, gather
from corpusmill.mix.plan import Phase, Plan, largest_budget, overall_shares, plan_mix
from corpusmill.tokens.tokenizer import load_tokenizer

# MERGED What a mix took from each source.

_TOLERANCE = 0.005  # of a share


def source_tally(survey: Survey, plan: Plan) -> Tally:
    """Each of the source's documents once, however often the mix has it."""
    is_taken = np.zeros(len(survey.verdicts), bool)
    is_taken[plan.rows_of(survey.name)] = True
    tally = Tally(read=len(is_taken), kept=int(is_taken.sum()))
    for verdict, count in enumerate(np.bincount(survey.verdicts[~is_taken]).tolist()):
        tally.drop("not_sampled" if verdict == KEPT else VERDICTS[verdict], count)
    return tally


def total_tally(surveys: Mapping[str, Survey], plan: Plan) -> Tally:
    """Of the whole mix, where a repeat counts as read and kept again."""
    tally = Tally()
    for survey in surveys.values():
        tally.add(source_tally(survey, plan))
    tally.note("repeats", len(plan.rows) - tally.kept)
    tally.read += tally.noted["repeats"]
    return tally


def mix_metrics(surveys: Mapping[str, Survey], plan: Plan, phases: list[Phase], unit: str) -> dict[str, Any]:
    whole = _amounts(surveys, plan, 0, overall_shares(phases), unit)
    sources = {}
    for name, survey in surveys.items():
        available = int(survey.text_bytes[survey.verdicts == KEPT].sum())
        sources[name] = {
            "sha256": survey.source.manifest["sha256"],
            **source_tally(survey, plan).as_metrics(),
            **whole[name],
            "available_bytes": available,
            "passes": round(whole[name]["bytes"] / available, 6),
        }
    metrics: dict[str, Any] = {unit: sum(source[unit] for source in sources.values()), "sources": sources}
    if len(phases) > 1:
        first = plan.phase_ends[0]
        last = _amounts(surveys, plan, first, phases[-1].shares, unit)
        share = sum(source[unit] for source in last.values()) / metrics[unit]
        metrics["anneal"] = {"first_document": first, "share": round(share, 6), "sources": last}
    return metrics


def warn_of_missed_shares(metrics: Mapping[str, Any], setting: str) -> None:
    sources = metrics["sources"]
    name = max(sources, key=lambda name: sources[name]["share"] - sources[name]["target"])
    if any(abs(source["share"] - source["target"]) > _TOLERANCE for source in sources.values()):
        share, target = sources[name]["share"], sources[name]["target"]
        warn(
            f"{setting}: {name} has {share:.1%} of the mix and not {target:.1%}, since documents are taken "
            "whole. Raise the budget, or cut long ones with `section_chars`."
        )


def _amounts(
    surveys: Mapping[str, Survey], plan: Plan, first: int, targets: Mapping[str, Fraction], unit: str
) -> dict[str, dict[str, Any]]:
    """Each source's part of the mix from document `first` on."""
    amounts: dict[str, dict[str, Any]] = {}
    for name, target in targets.items():
        rows = plan.rows[first:][plan.sources[first:] == plan.names.index(name)]
        amounts[name] = {
            "documents": len(rows),
            "bytes": int(surveys[name].text_bytes[rows].sum()),
            unit: int(surveys[name].sizes[rows].sum()),
            "target": round(float(target), 6),
        }
    total = sum(amount[unit] for amount in amounts.values())
    return {
        name: amount | {"share": round(amount[unit] / max(1, total), 6)} for name, amount in amounts.items()
    }


# MERGED Write a mix: survey its sources, plan it from their sizes, and copy the documents in that order.

_JACCARD = 0.8  # as in a curated source
_SAMPLE_CHARACTERS = 5000  # of each text from which a source's size is guessed


@dataclass(frozen=True, kw_only=True)
class Mix:
    """The settings of a mix. docs/reference/mixing.md explains each."""

    phases: list[Phase]
    tokenizer: Path | None = None
    budget: int | None = None  # in tokens, or in bytes if there is no tokenizer
    max_repeats: float = 4
    dedup: str | None = "exact"
    seed: int = 42
    compress: bool = False

    @property
    def unit(self) -> str:
        return "tokens" if self.tokenizer else "bytes"


def write_mix(
    folder: Path,
    sources: Mapping[str, Snapshot],
    mix: Mix,
    *,
    held_out: HeldOut = NOTHING_HELD_OUT,
    setting: str,
) -> dict[str, Any]:
    """Write the snapshot and its list of dropped documents, and return the manifest."""
    shares = overall_shares(mix.phases)
    samples = {name: _sample(sources[name]) for name in shares}
    texts = [text for sample in samples.values() for text in sample[:: len(shares)]]
    tokenizer = load_tokenizer(mix.tokenizer, sample=texts) if mix.tokenizer else None
    if tokenizer:
        tokenizer.expect(sum(sources[name].manifest["text_bytes"] for name in shares))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        surveys = {
            name: Survey(name, sources[name], Path(scratch, name), share, seed=mix.seed, tokenizer=tokenizer)
            for name, share in shares.items()
        }
        _survey(surveys, {name: surveys[name].guess_total(samples[name]) for name in shares}, mix, held_out)
        for survey in surveys.values():
            _require_documents(survey, setting)
        plan = plan_mix(
            {name: survey.sizes for name, survey in surveys.items()},
            mix.phases,
            mix.budget,
            max_repeats=mix.max_repeats,
            seed=mix.seed,
            setting=setting,
            unit=mix.unit,
        )
        about = {
            "dataset": " + ".join(shares),
            "seed": mix.seed,
            "shuffle_buffer": None,
            "unit": mix.unit,
            "budget": mix.budget,
            **(tokenizer.as_metrics() if tokenizer else {}),
            **held_out.as_metrics(),
            **mix_metrics(surveys, plan, mix.phases, mix.unit),
        }
        warn_of_missed_shares(about, setting)
        tally = total_tally(surveys, plan)
        tables = _documents(surveys, plan, f"write {folder.name}")
        manifest = write_snapshot(
            folder, tables, tally=tally, about=about, setting=setting, compressed=mix.compress, quiet=True
        )
    with atomic_file(folder / DROPPED) as file:
        for survey in surveys.values():
            file.writelines(_dropped_lines(survey))
    return manifest


def _sample(source: Snapshot) -> list[str]:
    """From the start, the middle and the end, since a source may be sorted."""
    starts = {source.pieces[index].first for index in (0, len(source.pieces) // 2, -1)}
    return [text[:_SAMPLE_CHARACTERS] for start in sorted(starts) for text in source.sample(start=start)]


def _survey(surveys: Mapping[str, Survey], guesses: Mapping[str, int], mix: Mix, held_out: HeldOut) -> None:
    """Judge every document, and count each source until its quota is covered."""
    # The first copy is the one that stays. A small source is often the best part of a large one.
    ordered = sorted(surveys.values(), key=lambda survey: (survey.source.manifest["text_bytes"], survey.name))
    firsts, quotas = offsets_of([len(survey.source) for survey in ordered]), _quotas(guesses, mix)

    def measured() -> Iterator[tuple[Ids, Fingerprints]]:
        for first, survey in zip(firsts, ordered, strict=False):
            depth = survey.depth_for(quotas[survey.name], guesses[survey.name])
            for rows, prints in survey.read(depth, held_out.screen_for(survey.source), mix.dedup):
                yield first + rows, prints

    copies = find_copies(measured(), int(firsts[-1]), _JACCARD)
    for survey, (first, end) in zip(ordered, pairwise(firsts), strict=True):
        own = (first <= copies.rows) & (copies.rows < end)
        survey.drop(copies.rows[own & (copies.similarity > 0)] - first, "near_duplicate")
        survey.drop(copies.rows[own] - first, "exact_duplicate")
    while True:
        totals = {name: survey.estimated_total() for name, survey in surveys.items()}
        quotas = _quotas(totals, mix)
        if not (short := [survey for survey in ordered if not survey.covers(quotas[survey.name])]):
            return
        for survey in short:
            list(survey.read(survey.depth_for(quotas[survey.name], totals[survey.name]), Screen(), None))


def _quotas(totals: Mapping[str, int], mix: Mix) -> dict[str, Fraction]:
    budget = largest_budget(totals, mix.phases) if mix.budget is None else mix.budget
    return {name: budget * share for name, share in overall_shares(mix.phases).items()}


def _require_documents(survey: Survey, setting: str) -> None:
    if not survey.sizes.any():
        counts = np.bincount(survey.verdicts).tolist()
        dropped = ", ".join(
            f"{count} {reason}" for reason, count in zip(VERDICTS, counts, strict=False) if count
        )
        raise CorpusmillError(
            f"params.yaml: {setting} has nothing left to take from {survey.name} (dropped: {dropped}). "
            "Remove it from the mix, or change what drops them: held_out, or the mix's dedup or tokenizer."
        )


def _documents(surveys: Mapping[str, Survey], plan: Plan, label: str) -> Iterator[pa.Table]:
    """The mix, about a piece at a time."""
    weights = np.empty(len(plan.rows), np.int64)
    for number, name in enumerate(plan.names):
        rows = plan.rows_of(name)
        surveys[name].spill.expect(rows)
        weights[plan.sources == number] = surveys[name].text_bytes[rows] + ROW_BYTES
    ends = np.cumsum(weights, out=weights)
    cuts = np.unique([0, *np.searchsorted(ends, np.arange(0, ends[-1], PIECE_BYTES)), len(ends)])
    del weights, ends, rows
    spills, names = [surveys[name].spill for name in plan.names], as_text_array(plan.names)
    with progress(label, total=len(plan.rows)) as bar:
        for start, end in pairwise(cuts.tolist()):
            sources = plan.sources[start:end]
            table = gather(spills, sources, plan.rows[start:end])
            yield table.append_column(MIXED_FROM, names.take(to_arrow(sources)))
            bar.update(end - start)


def _dropped_lines(survey: Survey) -> Iterator[bytes]:
    with progress(f"list drops of {survey.name}", total=len(survey.source)) as bar:
        for piece in survey.source.pieces:
            verdicts = survey.verdicts[piece.first : piece.first + piece.documents]
            if len(rows := np.flatnonzero(verdicts != KEPT)):
                origins = piece.read(["file", "line"]).take(to_arrow(rows)).to_pylist()
                for row, origin in zip(rows.tolist(), origins, strict=True):
                    reason = VERDICTS[verdicts[row]]
                    yield dropped_line(
                        origin["file"], origin["line"], reason, piece.first + row, {"source": survey.name}
                    )
            bar.update(piece.documents)
