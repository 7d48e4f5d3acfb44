"""Measure one token artifact, a part at a time: it may be larger than the memory."""

import hashlib
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from corpusmill.audit.report.samples import DecodedRow, draw_rows
from corpusmill.audit.usage import Usage, measure_usage
from corpusmill.core.arrays import doubling_counts, to_numpy
from corpusmill.core.files import read_json, require
from corpusmill.outputs.artifacts import Contents, open_artifact
from corpusmill.outputs.tracing import Origins
from corpusmill.project.kinds.base import Output
from corpusmill.tokens.tokenizer import Tokenizer


@dataclass
class ArtifactFacts:
    """All but the metrics and the hashes are of the train split."""

    output: Output
    contents: Contents
    tokenizer: Tokenizer
    metrics: dict[str, Any]
    rows: int
    tokens: int
    lengths: list[int]  # see `doubling_counts`
    source_tokens: dict[str, int]
    hashes: dict[str, str]  # of its files, by path
    usage: Usage | None = None
    drawn: list[DecodedRow] = field(default_factory=list)

    @property
    def validation_tokens(self) -> int:
        return sum(len(split) for name, split in self.contents.splits.items() if name != "train")


def describe(output: Output, tokenizer: Tokenizer, *, in_full: bool) -> ArtifactFacts:
    """`in_full` adds the frequencies and the samples."""
    contents = open_artifact(output.path)
    train = contents.splits["train"]
    assert train.origins
    require(train.origins.path)
    train = train.cut_by_origins()
    assert train.origins and train.offsets is not None
    lengths = np.diff(train.offsets)
    facts = ArtifactFacts(
        output,
        contents,
        tokenizer,
        # The manifest of shards is their metrics, and no dep has to name it.
        contents.manifest if contents.kind == "shards" else read_json(output.metrics),
        len(lengths),
        len(train),
        doubling_counts(lengths).tolist(),
        _tokens_by_source(train.origins),
        _hashes(output.path, contents),
    )
    if in_full:
        facts.usage = measure_usage([train], tokenizer)
        facts.drawn = draw_rows(output, contents, train, tokenizer)
    return facts


def _tokens_by_source(origins: Origins) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for part in origins.parts(["source"]):
        sources = pc.dictionary_encode(part["source"].combine_chunks())
        tokens = np.bincount(to_numpy(sources.indices), to_numpy(part["tokens"])).astype(np.int64)
        totals.update(dict(zip(sources.dictionary.to_pylist(), tokens.tolist(), strict=True)))
    return dict(totals.most_common())


def _hashes(path: Path, contents: Contents) -> dict[str, str]:
    if contents.kind == "shards":
        return {(path / name).as_posix(): each for name, each in contents.manifest.get("sha256", {}).items()}
    files = [path]
    if contents.kind == "sft":
        files = [path / split / name for split in contents.splits for name in ("tokens.npy", "mask.npy")]
    return {file.as_posix(): _sha256(file) for file in files}


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
