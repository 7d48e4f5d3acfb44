"""Write a mix: count its sources, plan it from their sizes, and copy the documents."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from corpusmill.chat.roles import chat_writer
from corpusmill.core.arrays import Ids, as_text_array, offsets_of, to_arrow
from corpusmill.core.documents import Tally
from corpusmill.core.errors import CorpusmillError, warn
from corpusmill.core.files import atomic_file
from corpusmill.core.origins import MIXED_FROM
from corpusmill.core.parallel import storage_map
from corpusmill.core.snapshots import PIECE_BYTES, Piece, Snapshot, write_snapshot
from corpusmill.core.terminal import progress
from corpusmill.curate.companion import labelled, write_companion
from corpusmill.curate.dedup import EXACT_COPY, NEAR_COPY, Fingerprints, find_copies
from corpusmill.curate.drops import DROPPED, dropped_line
from corpusmill.matching.held_out import HeldOut, Screen
from corpusmill.mix.count import KEPT, SourceScan
from corpusmill.mix.ids import write_ids
from corpusmill.mix.plan import Plan, budget_of, largest_budget, overall_shares, phases_of, plan_mix, unit_of
from corpusmill.mix.spool import DOCUMENT_BYTES, gather
from corpusmill.settings.mixed import MixedSource
from corpusmill.settings.sources import CuratedSource
from corpusmill.tokens.tokenizer import load_tokenizer

_TOLERANCE = 0.005  # by which a share may miss its target without a warning
_JACCARD = CuratedSource.model_fields["jaccard"].default
_SAMPLE_CHARACTERS = 5000  # of each text from which a source's size is guessed


def write_mix(
    folder: Path,
    sources: Mapping[str, Snapshot],
    aside: Sequence[Snapshot],
    settings: MixedSource,
    held_out: HeldOut,
    template: str | None = "auto",
) -> dict[str, Any]:
    """Write the snapshot, its ids and its list of dropped documents, and return the manifest.

    `aside` has the scored part of each source. Together they become the mix's companion.
    Chats are counted as shards with this `template` write them.
    """
    names = list(overall_shares(settings))
    samples = {name: _sample(sources[name]) for name in names}
    tokenizer = chats = None
    if settings.tokenizer:
        texts = [text for sample in samples.values() for text in sample[:: len(names)]]
        tokenizer = load_tokenizer(Path(settings.tokenizer), sample=texts)
        tokenizer.expect(sum(sources[name].manifest["text_bytes"] for name in names))
        chats = chat_writer(template, tokenizer, [sources[name] for name in names], settings.key)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        scans = {
            name: SourceScan(name, sources[name], settings, tokenizer, chats, Path(scratch)) for name in names
        }
        _scan(scans, {name: scans[name].guess_total(samples[name]) for name in names}, settings, held_out)
        for scan in scans.values():
            _require_documents(scan, settings.key)
        plan = plan_mix({name: scan.sizes for name, scan in scans.items()}, settings)
        about = {
            "dataset": " + ".join(names),
            "seed": settings.seed,
            "shuffle_buffer": None,
            "unit": unit_of(settings),
            "budget": budget_of(settings),
            **(tokenizer.as_metrics() if tokenizer else {}),
            **({"template": template} if chats else {}),
            **held_out.as_metrics(),
            **_metrics(scans, plan, settings),
        }
        _warn_of_missed_shares(about, settings.key)
        manifest = write_snapshot(
            folder,
            _documents(scans, plan, f"write {folder.name}"),
            tally=_total_tally(scans, plan),
            about=about,
            setting=settings.key,
            compressed=settings.compress,
            quiet=True,
        )
        if tokenizer and not chats:
            write_ids(folder, manifest, tokenizer, _ids(scans, plan, manifest["pieces"]))
    with atomic_file(folder / DROPPED) as file:
        for scan in scans.values():
            file.writelines(_dropped_lines(scan))
    scored = (labelled(piece.read(), {MIXED_FROM: part.name}) for part in aside for piece in part.pieces)
    write_companion(folder, scored, settings.key)
    return manifest


def _sample(source: Snapshot) -> list[str]:
    """Take texts from the start, the middle and the end, since a source may be sorted."""
    starts = {source.pieces[index].first for index in (0, len(source.pieces) // 2, -1)}
    return [text[:_SAMPLE_CHARACTERS] for start in sorted(starts) for text in source.sample(start=start)]


def _scan(
    scans: Mapping[str, SourceScan], guesses: Mapping[str, int], settings: MixedSource, held_out: HeldOut
) -> None:
    """Judge every document, and count each source until its quota is covered."""
    # The first copy is the one that stays. A small source is often the best part of a large one.
    ordered = sorted(scans.values(), key=lambda scan: (scan.source.manifest["text_bytes"], scan.name))
    firsts, quotas = offsets_of([len(scan.source) for scan in ordered]), _quotas(guesses, settings)

    def measured() -> Iterator[tuple[Ids, Fingerprints]]:
        for first, scan in zip(firsts, ordered, strict=False):
            depth = scan.depth_for(quotas[scan.name], guesses[scan.name])
            for rows, prints in scan.read(depth, held_out.screen_for(scan.source), settings.dedup):
                yield first + rows, prints

    copies = find_copies(measured(), int(firsts[-1]), _JACCARD)
    for scan, (first, end) in zip(ordered, pairwise(firsts), strict=True):
        own = (first <= copies.rows) & (copies.rows < end)
        scan.drop(copies.rows[own & (copies.similarity > 0)] - first, NEAR_COPY)
        scan.drop(copies.rows[own] - first, EXACT_COPY)
    # Dropped copies and a wrong guess can leave a source short, so count deeper until none is.
    while True:
        totals = {name: scan.estimated_total() for name, scan in scans.items()}
        quotas = _quotas(totals, settings)
        if not (short := [scan for scan in ordered if not scan.covers(quotas[scan.name])]):
            return
        for scan in short:
            list(scan.read(scan.depth_for(quotas[scan.name], totals[scan.name]), Screen(), None))


def _quotas(totals: Mapping[str, int], settings: MixedSource) -> dict[str, Fraction]:
    budget = budget_of(settings) or largest_budget(totals, settings)
    return {name: budget * share for name, share in overall_shares(settings).items()}


def _require_documents(scan: SourceScan, setting: str) -> None:
    if not scan.sizes.any():
        verdicts = zip(scan.reasons, np.bincount(scan.verdicts).tolist(), strict=False)
        dropped = ", ".join(f"{documents} {reason}" for reason, documents in verdicts if documents)
        raise CorpusmillError(
            f"params.yaml: {setting} has nothing left to take from {scan.name} (dropped: {dropped}). "
            "Remove it from the mix, or change what drops them: held_out, or the mix's dedup or tokenizer."
        )


def _documents(scans: Mapping[str, SourceScan], plan: Plan, label: str) -> Iterator[pa.Table]:
    """Yield the mix's documents in order, about a piece at a time."""
    weights = np.empty(len(plan.rows), np.int64)
    for number, name in enumerate(plan.names):
        rows = plan.rows_of(name)
        scans[name].spool.expect(rows)
        weights[plan.sources == number] = scans[name].text_bytes[rows] + DOCUMENT_BYTES
    ends = np.cumsum(weights, out=weights)
    cuts = np.unique([0, *np.searchsorted(ends, np.arange(0, ends[-1], PIECE_BYTES)), len(ends)])
    del weights, ends, rows  # a generator would hold them to its end
    spools, names = [scans[name].spool for name in plan.names], as_text_array(plan.names)
    with progress(label, total=len(plan.rows)) as bar:
        for start, end in pairwise(cuts.tolist()):
            sources = plan.sources[start:end]
            table = gather(spools, sources, plan.rows[start:end])
            yield table.append_column(MIXED_FROM, names.take(to_arrow(sources)))
            bar.update(end - start)


def _ids(scans: Mapping[str, SourceScan], plan: Plan, pieces: Sequence[int]) -> Iterator[pa.Table]:
    """Yield the ids of each of the mix's pieces, given how many documents they have."""
    spools = [spool for name in plan.names if (spool := scans[name].id_spool)]
    for name, spool in zip(plan.names, spools, strict=True):
        spool.expect(plan.rows_of(name))
    for start, end in pairwise(offsets_of(pieces).tolist()):
        yield gather(spools, plan.sources[start:end], plan.rows[start:end])


def _dropped_lines(scan: SourceScan) -> Iterator[bytes]:
    verdicts = (scan.verdicts[piece.first : piece.first + piece.documents] for piece in scan.source.pieces)
    listed = partial(_dropped_from, scan.name, scan.reasons)
    work = [each for each in zip(scan.source.pieces, verdicts, strict=True) if (each[1] != KEPT).any()]
    with progress(f"list drops of {scan.name}", total=len(work), unit="file") as bar:
        for lines in storage_map(listed, work):
            yield lines
            bar.update()


def _dropped_from(source: str, reasons: Sequence[str], work: tuple[Piece, Ids]) -> bytes:
    piece, verdicts = work
    rows = np.flatnonzero(verdicts != KEPT)
    origins = piece.read(["file", "line"]).take(to_arrow(rows)).to_pylist()
    return b"".join(
        dropped_line(
            each["file"], each["line"], reasons[verdicts[row]], piece.first + row, {"source": source}
        )
        for row, each in zip(rows.tolist(), origins, strict=True)
    )


def _source_tally(scan: SourceScan, plan: Plan) -> Tally:
    """Count each of the source's documents once, however often the mix has it."""
    is_taken = np.zeros(len(scan.verdicts), bool)
    is_taken[plan.rows_of(scan.name)] = True
    tally = Tally(read=len(is_taken), kept=int(is_taken.sum()))
    for verdict, documents in enumerate(np.bincount(scan.verdicts[~is_taken]).tolist()):
        tally.drop("not_sampled" if verdict == KEPT else scan.reasons[verdict], documents)
    return tally


def _total_tally(scans: Mapping[str, SourceScan], plan: Plan) -> Tally:
    """Count the documents of the whole mix, where a repeat counts as read and kept again."""
    tally = Tally()
    for scan in scans.values():
        tally.add(_source_tally(scan, plan))
    tally.note("repeats", len(plan.rows) - tally.kept)
    tally.read += tally.noted["repeats"]
    return tally


def _metrics(scans: Mapping[str, SourceScan], plan: Plan, settings: MixedSource) -> dict[str, Any]:
    unit = unit_of(settings)
    whole = _amounts(scans, plan, 0, overall_shares(settings), unit)
    sources = {}
    for name, scan in scans.items():
        available = int(scan.text_bytes[scan.verdicts == KEPT].sum())
        sources[name] = {
            "sha256": scan.source.manifest["sha256"],
            **_source_tally(scan, plan).as_metrics(),
            **whole[name],
            "available_bytes": available,
            "passes": round(whole[name]["bytes"] / available, 6),
        }
    metrics: dict[str, Any] = {unit: sum(source[unit] for source in sources.values()), "sources": sources}
    if settings.anneal:
        first = plan.phase_ends[0]
        last = _amounts(scans, plan, first, phases_of(settings)[-1].shares, unit)
        share = sum(source[unit] for source in last.values()) / metrics[unit]
        metrics["anneal"] = {"first_document": first, "share": round(share, 6), "sources": last}
    return metrics


def _warn_of_missed_shares(metrics: Mapping[str, Any], setting: str) -> None:
    sources = metrics["sources"]
    name = max(sources, key=lambda name: sources[name]["share"] - sources[name]["target"])
    if any(abs(source["share"] - source["target"]) > _TOLERANCE for source in sources.values()):
        share, target = sources[name]["share"], sources[name]["target"]
        warn(
            f"{setting}: {name} has {share:.1%} of the mix and not {target:.1%}. That is the rounding to "
            f"whole documents, of which it gives {sources[name]['documents']:,}. Raise the budget, or cut "
            "long ones with `section_chars`."
        )


def _amounts(
    scans: Mapping[str, SourceScan], plan: Plan, first: int, targets: Mapping[str, Fraction], unit: str
) -> dict[str, dict[str, Any]]:
    """Measure each source's part of the mix from document `first` on."""
    amounts: dict[str, dict[str, Any]] = {}
    for name, target in targets.items():
        rows = plan.rows[first:][plan.sources[first:] == plan.names.index(name)]
        amounts[name] = {
            "documents": len(rows),
            "bytes": int(scans[name].text_bytes[rows].sum()),
            unit: int(scans[name].sizes[rows].sum()),
            "target": round(float(target), 6),
        }
    total = sum(amount[unit] for amount in amounts.values())
    return {
        name: amount | {"share": round(amount[unit] / max(1, total), 6)} for name, amount in amounts.items()
    }
