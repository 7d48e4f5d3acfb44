"""Train transformers on selected tokens, beside random choice, cleaning alone and DSIR.

docs/selection.md has the method. Nothing here is timed, so later rounds reuse the first one's scores.
"""

import json
import sys
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import measure, peer
from benchmarks.inputs import Inputs
from benchmarks.referee import POOL_MULTIPLES, Tokens
from benchmarks.steps import bare_project, in_turn, report_fact, texts_of, write_lines
from corpusmill.core.arrays import permutation
from corpusmill.core.files import atomic_file
from corpusmill.curate.passages import passage_ends
from corpusmill.settings.selected import PASSAGE_CHARS
from corpusmill.tokens.tokenizer import Tokenizer, load_tokenizer

Scores = dict[str, dict[str, list[float]]]  # by candidate and text, for each seed

BUDGET = 2_000_000
_LENGTHS = sorted({250, 500, 1000, 4000, PASSAGE_CHARS})
_PAIRS = 6700  # a tenth of BLiMP
_CLEANING = {  # the crawl recipe's rules
    "keep_code": True,
    "language": ["en"],
    "gopher_quality": True,
    "gopher_repetition": True,
    "c4": "fineweb",
    "fineweb_quality": True,
    "dedup": "near",
}


def run(inputs: Inputs) -> None:
    if not inputs.pool or not inputs.targets:
        report_fact("selection by budget: skipped, as there is no --pool or no --targets")
        return
    tokens = prepare(inputs)
    scores = tokens.with_name("scores.jsonl")
    measure(inputs.work, sys.executable, "-m", "benchmarks.referee", tokens, scores)
    for model, found in read_scores(scores).items():
        for name, targets in _sets(inputs).items():
            _report(f"{model} model, set {name}", found, name, targets, list(_files(inputs.others)))


def read_scores(path: Path) -> dict[str, Scores]:
    """Gather the referee's lines by model."""
    scores: dict[str, Scores] = {}
    for line in map(json.loads, path.read_text().splitlines()):
        model, candidate, _ = line.pop("run").split("/")
        for text, score in line.items():
            scores.setdefault(model, {}).setdefault(candidate, {}).setdefault(text, []).append(score)
    return scores


def prepare(inputs: Inputs) -> Path:
    """Build every candidate in one project, and write the referee's file of tokens."""
    folder, budget, sets = inputs.work / "best-tokens", int(BUDGET * inputs.scale), _sets(inputs)
    if (path := folder / "tokens.npz").exists():
        return path
    examples, tests = halves(inputs.targets)
    tests |= halves(inputs.others)[1]
    common = {"source": "pool", "tokens": budget, "tokenizer": "data/tokenizer"}
    selected = {
        f"{name}_{length}": common | {"like": targets, "passage_chars": length}
        for name, targets in sets.items()
        for length in _LENGTHS
    }
    files = examples | {"scored": [text for texts in tests.values() for text in texts]}
    local = {"all": {"path": inputs.pool}} | {name: {"path": f"{name}.jsonl"} for name in files}
    curated = {"pool": {"source": "all", "decontaminate": "scored"}, "clean": {"source": "pool", **_CLEANING}}
    bare_project(
        folder,
        sources={"local": local, "curated": curated, "selected": selected},
        tokenizer={"source": "pool", "vocab_size": 2048},
    )
    for name, texts in files.items():
        write_lines(folder / f"{name}.jsonl", texts)
    in_turn(folder, *(f"ingest {name}" for name in local), "curate pool", "curate clean", "tokenizer")

    tokenizer, pool = load_tokenizer(folder / "data/tokenizer"), texts_of(folder, "pool")
    arrays: dict[str, Any] = {
        "budget": budget,
        "train/pool": _drawn(tokenizer, pool, int(max(POOL_MULTIPLES) * budget)),
        "train/cleaning alone": _drawn(tokenizer, texts_of(folder, "clean"), 2 * budget),
    }
    for name, texts in _dsir(folder, pool, sets):
        arrays[f"train/{name}: DSIR"] = _stream(tokenizer, texts)[:budget]
    for name, length in product(sets, _LENGTHS):
        in_turn(folder, f"score {name}_{length}", f"selected {name}_{length}")
        arrays[f"train/{name}: passages of {length}"] = _stream(
            tokenizer, texts_of(folder, f"{name}_{length}")
        )
    for name, texts in tests.items():
        arrays[f"test/{name}"] = np.insert(_stream(tokenizer, texts), 0, tokenizer.eos_id)
        arrays[f"bytes/{name}"] = sum(len(text.encode()) for text in texts)
    if inputs.pairs:
        arrays["pairs"] = _pairs(tokenizer, inputs.pairs)
    with atomic_file(path) as file:
        np.savez(file, **arrays)
    return path


def _sets(inputs: Inputs) -> dict[str, list[str]]:
    """List the targets in each folder of `--targets`. One selection serves a folder's targets together."""
    assert inputs.targets
    return {folder.name: list(_files(folder)) for folder in sorted(inputs.targets.iterdir())}


def halves(folder: Path | None) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """Split each file's documents into examples and text to score."""
    texts = {name: pq.read_table(path)["text"].to_pylist() for name, path in _files(folder).items()}
    return {name: each[::2] for name, each in texts.items()}, {
        name: each[1::2] for name, each in texts.items()
    }


def _files(folder: Path | None) -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder.rglob("*.parquet"))} if folder else {}


def _stream(tokenizer: Tokenizer, texts: list[str]) -> Tokens:
    return tokenizer.encode_delimited(texts, np.uint16).ids


def _drawn(tokenizer: Tokenizer, texts: list[str], tokens: int) -> Tokens:
    return _stream(tokenizer, [texts[row] for row in permutation(len(texts), 0, "drawn")])[:tokens]


def _dsir(folder: Path, pool: list[str], sets: dict[str, list[str]]) -> Iterator[tuple[str, list[str]]]:
    """Order passages for each set, whose targets take turns. DSIR skips any of under 100 words."""
    passages = [passage for text in pool for passage in _passages(text)]
    targets = [target for each in sets.values() for target in each]
    if not (path := folder / "dsir.json").exists():
        write_lines(folder / "passages.jsonl", passages)
        files = (f"{target}.jsonl" for target in targets)
        path.write_text(peer(folder, "dsir", "passages.jsonl", "dsir", *files).output)
    orders = dict(zip(targets, json.loads(path.read_text()), strict=True))
    for name, members in sets.items():
        turns = zip(*(orders[target] for target in members), strict=True)
        yield name, [passages[row] for row in dict.fromkeys(row for turn in turns for row in turn)]


def _passages(text: str) -> Iterator[str]:
    start = 0
    for end in passage_ends(text, 1500):
        yield text[start:end].rstrip()
        start = end


def _pairs(tokenizer: Tokenizer, path: Path) -> Tokens:
    """Give each sentence a row, in which it starts a document."""
    choices: pa.ChunkedArray = pq.read_table(path)["choices"]
    sentences = [each for pair in choices.to_pylist()[:: max(1, len(choices) // _PAIRS)] for each in pair]
    encoded = tokenizer.encode_delimited(sentences, np.int16, before=True)
    rows = np.full((len(encoded), encoded.lengths.max()), -1, np.int16)
    rows[np.arange(rows.shape[1]) < encoded.lengths[:, None]] = encoded.ids
    return rows


def _report(title: str, scores: Scores, set_name: str, targets: list[str], others: list[str]) -> None:
    for candidate, found in scores.items():
        made_for, _, label = candidate.rpartition(": ")
        if made_for not in ("", set_name):
            continue
        each = [f"{name} {_judged(scores, candidate, [name])}" for name in targets]
        seeds = np.mean([found[name] for name in targets], axis=0)
        report_fact(
            f"{title}, {label}",
            f"targets {_judged(scores, candidate, targets)}, seeds {seeds.min():.3f}–{seeds.max():.3f}",
            "; ".join(each),
            f"other text {_judged(scores, candidate, others)}" if others else "",
            f"pairs {np.mean(found['pairs']):.1%}" if "pairs" in found else "",
        )


def _judged(scores: Scores, candidate: str, texts: list[str]) -> str:
    """Give the mean bits per byte, and the budgets of the pool that reach it, between measured points."""
    multiples = [multiple for multiple in POOL_MULTIPLES if f"pool x{multiple:g}" in scores]
    bits, *curve = (
        np.mean([scores[name][text] for text in texts])
        for name in (candidate, *(f"pool x{multiple:g}" for multiple in multiples))
    )
    if not curve[-1] <= bits <= curve[0]:
        return f"{bits:.3f} (over {multiples[-1]}×)" if bits < curve[-1] else f"{bits:.3f} (under 1×)"
    return f"{bits:.3f} ({np.exp(np.interp(-bits, np.negative(curve), np.log(multiples))):.1f}×)"
