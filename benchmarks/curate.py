"""Gopher's rules and near-duplicate removal: what they find, their speed beside others', and their memory."""

import shutil
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import Run, agree, peer, project, report, stage
from benchmarks.inputs import Inputs
from benchmarks.planted import exact_jaccard, plant_copies, score
from benchmarks.steps import reasons_of, report_fact, texts_of
from corpusmill.core.parallel import worker_count
from corpusmill.core.snapshots import open_snapshot

_NEAR = {"dedup": "near"}
_GOPHER_AND_NEAR = {"gopher_quality": True, "gopher_repetition": True, **_NEAR}
# How datatrove splits words, and the share of the text that it is timed on.
_PEER_WORDS = {"spacy": ("its default words (spaCy)", 0.08), "split": ("words by `str.split`", 0.25)}


def run(inputs: Inputs) -> None:
    _gopher_and_near(inputs, 92)
    _planted_copies(inputs, 26)


def _gopher_and_near(inputs: Inputs, megabytes: float) -> None:
    folder = inputs.snapshot(megabytes)
    task = f"both Gopher rules and near-duplicates, {megabytes * inputs.scale:g} MB"
    ours = _curate(folder, _GOPHER_AND_NEAR)
    texts = texts_of(folder, "speeches")
    for words, (label, share) in _PEER_WORDS.items():
        chosen = texts[:: round(1 / share)]
        part = _size(chosen) / _size(texts)
        theirs = _datatrove(folder, chosen, words, "gopher")
        # `report` scales the whole time up, but a whole run would start only once.
        start_up = _datatrove(folder, _one_kept_text(folder) * worker_count(), words, "gopher").seconds
        theirs = replace(theirs, seconds=theirs.seconds - start_up * (1 - part))
        report(task, ours, f"datatrove, {label}", theirs, part=part)


def _planted_copies(inputs: Inputs, megabytes: float) -> None:
    folder, similarities = _planted_project(inputs, megabytes)
    ours = _curate(folder, _NEAR)
    found = score(similarities, {row - len(similarities) for row in reasons_of(folder, "clean")})
    texts = texts_of(folder, "speeches")
    theirs = _datatrove(folder, texts, "split")
    kept = {line - 1 for line in pq.read_table(folder / "datatrove/kept", columns=["id"])["id"].to_pylist()}
    # It may keep either of a pair.
    their_found = score(similarities, {row % len(similarities) for row in set(range(len(texts))) - kept})
    gap = abs(found.alike_dropped - their_found.alike_dropped)
    agree(gap <= 0.02 * found.alike_dropped, f"we dropped {found}, datatrove {their_found}")
    beside = f"datatrove MinHash, {_PEER_WORDS['split'][0]}"
    report(f"near-duplicates, {_size(texts) / 1e6:.0f} MB", ours, beside, theirs)
    report_fact("planted copies dropped", found, beside, their_found)


def _curate(folder: Path, rules: Mapping[str, object]) -> Run:
    settings = {"sources.curated": {"clean": {"source": "speeches", **rules}}}
    return stage(project(folder, settings), "curate", "clean")


def _datatrove(folder: Path, texts: list[str], *options: str) -> Run:
    """It gets a file for each worker, with an even share of the texts."""
    work, workers = folder / "datatrove", worker_count()
    shutil.rmtree(work, ignore_errors=True)  # it would skip the tasks that it has logged as done
    (work / "source").mkdir(parents=True)
    for worker in range(workers):
        lines = range(worker + 1, len(texts) + 1, workers)  # from 1, since it takes an id of 0 for none
        table = pa.table({"text": texts[worker::workers], "line": lines})
        pq.write_table(table, work / "source" / f"{worker}.parquet")
    return peer(folder, "datatrove_minhash", work / "source", work, workers, *options)


def _one_kept_text(folder: Path) -> list[str]:
    return open_snapshot(folder / "data/raw/clean").sample(1)


def _size(texts: list[str]) -> int:
    return sum(len(text.encode()) for text in texts)


@cache
def _planted_project(inputs: Inputs, megabytes: float) -> tuple[Path, list[float | None]]:
    """A project whose source is some documents and then a copy of each, and each copy's similarity."""
    originals = pq.read_table(inputs.text(megabytes))["text"].to_pylist()
    copies = plant_copies(originals)
    path = inputs.work / f"planted-{megabytes:g}.parquet"
    pq.write_table(pa.table({"text": originals + copies}), path, row_group_size=1000)
    folder = _ingested(inputs.work / f"planted-{megabytes:g}", path)
    return folder, [exact_jaccard(*pair) for pair in zip(originals, copies, strict=True)]


def _ingested(folder: Path, texts: Path) -> Path:
    stage(project(folder, {"sources.local.speeches": {"path": str(texts)}}), "ingest", "speeches")
    return folder
