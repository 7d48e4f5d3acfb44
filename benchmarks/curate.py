"""Near-duplicate removal: what it finds, its speed beside datatrove's MinHash, and how it scales."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import Run, agree, peer, project, report, stage
from benchmarks.inputs import Inputs
from benchmarks.planted import exact_jaccard, plant_copies, score
from corpusmill.core.parallel import worker_count
from corpusmill.curate.dropped import DROPPED

_NEAR = {"sources.curated": {"clean": {"source": "speeches", "dedup": "near"}}}
_PEER_TOKENIZERS = {"spacy": "its default words (spaCy)", "split": "words by `str.split`"}


def run(inputs: Inputs) -> None:
    _accuracy(inputs, 84)
    _beside_datatrove(inputs, 26)
    small, large = (_curate(inputs.snapshot(megabytes)) for megabytes in (50, 500))
    report(f"near-duplicates, {50 * inputs.scale:g} MB", small, "itself on ten times the text", large)


def _accuracy(inputs: Inputs, megabytes: float) -> None:
    folder, similarities = _planted_project(inputs, megabytes)
    ours = _curate(folder)
    copies = {line - 1 - len(similarities) for line in _dropped_lines(folder)}
    print(f"| planted copies dropped: {score(similarities, copies)} | {ours} | | | |", flush=True)


def _beside_datatrove(inputs: Inputs, megabytes: float) -> None:
    folder, similarities = _planted_project(inputs, megabytes)
    ours = _curate(folder)
    lines = set(range(1, 2 * len(similarities) + 1))

    def pairs_found(dropped: set[int]) -> int:
        # datatrove may keep either of a pair.
        return score(similarities, {(line - 1) % len(similarities) for line in dropped}).alike_dropped

    found = pairs_found(_dropped_lines(folder))
    size = json.loads((folder / "data/raw/speeches/_snapshot.json").read_text())["text_bytes"] / 1e6
    for tokenizer, label in _PEER_TOKENIZERS.items():
        work = folder / "datatrove"
        shutil.rmtree(work, ignore_errors=True)  # it would skip the tasks that it has logged as done
        theirs = peer(folder, "datatrove_minhash", "data/raw/speeches", work, worker_count(), tokenizer)
        kept = set(pq.read_table(work / "kept", columns=["id"])["id"].to_pylist())
        their_found = pairs_found(lines - kept)
        agree(abs(found - their_found) <= 0.02 * found, f"we found {found} copies, datatrove {their_found}")
        report(f"near-duplicates, {size:.0f} MB", ours, f"datatrove MinHash, {label}", theirs)


def _planted_project(inputs: Inputs, megabytes: float) -> tuple[Path, list[float | None]]:
    """A project whose source is some documents and then a copy of each, and each copy's similarity."""
    originals = pq.read_table(inputs.text(megabytes))["text"].to_pylist()
    copies = plant_copies(originals)
    changes = {"sources.local.speeches": {"path": "planted.parquet"}}
    folder = project(inputs.work / f"planted-{megabytes:g}", changes)
    pq.write_table(pa.table({"text": originals + copies}), folder / "planted.parquet", row_group_size=1000)
    stage(folder, "ingest", "speeches")
    return folder, [exact_jaccard(*pair) for pair in zip(originals, copies, strict=True)]


def _curate(folder: Path) -> Run:
    return stage(project(folder, _NEAR), "curate", "clean")


def _dropped_lines(folder: Path) -> set[int]:
    with (folder / "data/raw/clean" / DROPPED).open() as file:
        return {json.loads(entry)["line"] for entry in file}
