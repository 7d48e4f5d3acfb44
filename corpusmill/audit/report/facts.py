"""Read a built project into what the page shows. Each path read here is a dep of `report` in dvc.yaml."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from corpusmill.audit.artifacts import Artifact, list_artifacts, open_artifact
from corpusmill.audit.report import samples
from corpusmill.audit.report.overlap import windows_by_overlap
from corpusmill.audit.usage import Usage, measure_usage
from corpusmill.core.arrays import Ids, doubling_counts, to_numpy
from corpusmill.core.files import read_json
from corpusmill.core.origins import read_origins
from corpusmill.core.parallel import thread_map
from corpusmill.core.progress import progress
from corpusmill.core.snapshots import open_snapshot
from corpusmill.corpora.overlap import NGRAM
from corpusmill.corpora.token_files import read_windows
from corpusmill.project import layout
from corpusmill.project.settings.params import Params
from corpusmill.tokens.tokenizer import Tokenizer, load_tokenizer

_SAMPLES = {"corpus": 2, "communication": 1, "quality": 1, "sft": 4}  # the artifacts that are measured


@dataclass
class ArtifactFacts:
    """Of the train split, for chat data."""

    artifact: Artifact
    rows: int
    tokens: int
    lengths: list[int]  # see `doubling_counts`
    source_tokens: dict[str, int]
    metrics: dict[str, Any]
    hashes: dict[str, str] = field(default_factory=dict)  # of its files, by path
    usage: Usage | None = None
    test_overlap: dict[str, int] | None = None
    drawn: list[samples.Sample] = field(default_factory=list)


@dataclass(frozen=True)
class TokenizerFacts:
    path: str
    tokenizer: Tokenizer
    bytes_per_token: dict[str, float | None]  # by source
    example: list[str]


@dataclass(frozen=True)
class Facts:
    params: Params
    sources: dict[str, dict[str, Any]]  # their manifests
    artifacts: dict[str, ArtifactFacts]
    tokenizers: list[TokenizerFacts]

    def as_metrics(self) -> dict[str, Any]:
        return {
            name: {"bytes_per_token": facts.usage.bytes_per_token, "entries_used": len(facts.usage.ranked)}
            for name, facts in self.artifacts.items()
            if facts.usage
        }

    def ranked(self) -> dict[str, list[int]]:
        return {name: facts.usage.ranked for name, facts in self.artifacts.items() if facts.usage}


def gather(params: Params) -> Facts:
    # Nothing follows the order of the keys in params.yaml, as DVC doesn't see that change.
    artifacts = sorted(list_artifacts(params), key=lambda each: each.name if each.kind == "shards" else "")
    in_use = [artifact.tokenizer for artifact in artifacts if artifact.kind != "shards"]
    paths = dict.fromkeys([layout.TOKENIZER, layout.pretrained_path("gpt2"), *in_use])
    tokenizers = {path: load_tokenizer(path, fast=False) for path in paths}
    windows = tokenizers[Path(params.windows.tokenizer)]
    test = read_windows(Path(params.corpus.test_split), windows, seq_len=params.windows.seq_len)

    def describe(artifact: Artifact) -> ArtifactFacts:
        tokenizer = tokenizers.get(artifact.tokenizer)
        comparable = tokenizer and tokenizer.sha256 == windows.sha256 and test.shape[1] > NGRAM
        return _describe(artifact, tokenizer, test if comparable else None)

    described = {}
    with progress("report", total=len(artifacts), unit="artifact") as bar:
        for facts in thread_map(describe, artifacts):
            described[facts.artifact.name] = facts
            bar.update()
    cards = {
        name: read_json(layout.cards_path("sources") / f"{name}.json") for name in params.sources.names()
    }
    sources = dict(sorted(cards.items(), key=lambda card: (-card[1]["text_bytes"], card[0])))
    return Facts(params, sources, described, _compare(tokenizers, list(sources), params.tokenizer.source))


def _describe(artifact: Artifact, tokenizer: Tokenizer | None, test: Ids | None) -> ArtifactFacts:
    is_chat = artifact.kind == "sft"
    origins, about = read_origins(
        artifact.path / "train" / "origins.parquet" if is_chat else layout.origins_path(artifact.path)
    )
    lengths = to_numpy(origins["tokens"])
    counts = len(lengths), int(lengths.sum()), doubling_counts(lengths).tolist(), _tokens_by_source(origins)
    # dvc.yaml can't list every set of shards as a dep, so their origins have to speak for them.
    if artifact.kind == "shards":
        return ArtifactFacts(artifact, *counts, about)
    facts = ArtifactFacts(artifact, *counts, read_json(artifact.metrics))
    files = [artifact.path]
    if is_chat:
        files = [
            artifact.path / part / name
            for part in ("train", "validation")
            for name in ("tokens.npy", "mask.npy")
        ]
    for path in files:
        with path.open("rb") as file:
            facts.hashes[path.as_posix()] = hashlib.file_digest(file, "sha256").hexdigest()
    if tokenizer and artifact.name in _SAMPLES:
        contents = open_artifact(artifact.path)
        train = contents.splits["train"]
        facts.usage = measure_usage([train], tokenizer)
        facts.drawn = samples.draw_samples(artifact.name, train, origins, tokenizer, _SAMPLES[artifact.name])
        facts.test_overlap = None if test is None else windows_by_overlap(test, contents)
    return facts


def _tokens_by_source(origins: pa.Table) -> dict[str, int]:
    sources = pc.dictionary_encode(origins["source"].combine_chunks())
    totals = np.bincount(to_numpy(sources.indices), to_numpy(origins["tokens"])).astype(np.int64).tolist()
    return dict(sorted(zip(sources.dictionary.to_pylist(), totals, strict=True), key=lambda pair: -pair[1]))


def _compare(tokenizers: dict[Path, Tokenizer], sources: list[str], shown: str) -> list[TokenizerFacts]:
    # A source's card changes exactly when its snapshot does, so the cards stand in for these as deps.
    texts = {name: samples.late_texts(open_snapshot(layout.snapshot_path(name))) for name in sources}
    distinct: dict[str, TokenizerFacts] = {}
    for path, tokenizer in tokenizers.items():
        if tokenizer.sha256 not in distinct:
            rates = {name: samples.compression(tokenizer, sample) for name, sample in texts.items()}
            example = samples.split_text(tokenizer, texts[shown][0])
            distinct[tokenizer.sha256] = TokenizerFacts(layout.portable(path), tokenizer, rates, example)
    return list(distinct.values())
