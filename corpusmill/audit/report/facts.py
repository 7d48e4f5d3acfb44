"""Read a built project into what the page shows.

It reads only what the stage depends on. A source's stamp changes exactly when its snapshot does, and the
origins of shards hold the hashes of their files and their tokenizer, so those deps stand in for them.
"""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, get_args

from corpusmill.audit.report import samples
from corpusmill.audit.report.artifacts import ArtifactFacts, describe
from corpusmill.audit.report.cleaning import Cut, cuts
from corpusmill.audit.report.overlap import Overlap, measure_overlaps
from corpusmill.core.files import read_json
from corpusmill.core.held_out import HeldOut
from corpusmill.core.progress import progress
from corpusmill.core.snapshots import Snapshot, open_snapshot
from corpusmill.outputs.artifacts import Kind
from corpusmill.project import layout
from corpusmill.project.kinds.base import Output
from corpusmill.project.kinds.held_out import load_held_out
from corpusmill.project.settings.params import Params
from corpusmill.tokens.tokenizer import Tokenizer, load_tokenizer


@dataclass(frozen=True)
class TokenizerFacts:
    path: str
    tokenizer: Tokenizer
    bytes_per_token: dict[str, float | None]  # by source
    example: list[str]


@dataclass(frozen=True)
class Facts:
    params: Params
    outputs: dict[str, Output]  # all that the report covers
    sources: dict[str, Snapshot]  # the largest first
    cuts: dict[str, list[Cut]]  # of each source that is made from one other
    held_out: HeldOut
    artifacts: dict[str, ArtifactFacts]
    metrics: dict[str, dict[str, Any]]  # of every output; a source's are its manifest
    tokenizers: list[TokenizerFacts]
    overlaps: dict[str, dict[str, Overlap]]  # by the text that a model is scored on, then by artifact

    def as_metrics(self) -> dict[str, Any]:
        return {
            name: {"bytes_per_token": facts.usage.bytes_per_token, "entries_used": len(facts.usage.ranked)}
            for name, facts in self.artifacts.items()
            if facts.usage
        }

    def ranked(self) -> dict[str, list[int]]:
        return {name: facts.usage.ranked for name, facts in self.artifacts.items() if facts.usage}


def gather(params: Params) -> Facts:
    outputs = _covered(params)
    tokenizers = {path: load_tokenizer(path, fast=False) for path in _tokenizer_paths(params, outputs)}
    snapshots = [open_snapshot(output.path) for output in outputs if output.reader == "snapshot"]
    snapshots.sort(key=lambda snapshot: (-snapshot.manifest["text_bytes"], snapshot.name))
    sources = {snapshot.name: snapshot for snapshot in snapshots}
    held_out = load_held_out(params)
    artifacts = _describe_artifacts(params, outputs, tokenizers)
    known = {name: facts.metrics for name, facts in artifacts.items()}
    known |= {f"raw/{name}": snapshot.manifest for name, snapshot in sources.items()}
    return Facts(
        params,
        {output.name: output for output in outputs},
        sources,
        {name: cuts(each) for name, each in sources.items() if "source" in each.manifest},
        held_out,
        artifacts,
        {each.name: known.get(each.name) or read_json(each.metrics) for each in outputs},
        _compare(tokenizers, sources, params.tokenizer.source if params.tokenizer else None),
        measure_overlaps(params, held_out, artifacts),
    )


def _covered(params: Params) -> list[Output]:
    """Named entries are sorted, as DVC doesn't see a change in the order of keys."""

    def is_covered(output: Output) -> bool:
        product = output.entry.settings.PRODUCT
        return output.reader in ("snapshot", "shards") or bool(product and product.reported == "files")

    sections = groupby(filter(is_covered, params.outputs()), key=lambda output: output.entry.section)
    return [each for _, section in sections for each in sorted(section, key=lambda each: each.entry.key)]


def _tokenizer_paths(params: Params, outputs: list[Output]) -> list[Path]:
    """The project's own, any that its metrics are compared with, and those of the artifacts."""
    made = {output.path for output in params.outputs() if output.reader == "tokenizer"}
    paths = []
    for output in outputs:
        if output.reader == "tokenizer":
            paths += [output.path, *(each.path for each in output.entry.inputs() if each.path in made)]
        elif output.reader in get_args(Kind) and output.tokenizer:
            paths.append(output.tokenizer)
    return list(dict.fromkeys(paths))


def _describe_artifacts(
    params: Params, outputs: list[Output], tokenizers: dict[Path, Tokenizer]
) -> dict[str, ArtifactFacts]:
    artifacts, wanted = {}, [output for output in outputs if output.reader in get_args(Kind)]
    with progress("report", total=len(wanted), unit="artifact") as bar:
        for output in wanted:
            assert output.tokenizer
            # `test` and `train` come from the corpus's source, so their frequencies would add nothing.
            in_full = not (output.entry.section == "holdout" and params.corpus)
            artifacts[output.name] = describe(output, tokenizers[output.tokenizer], in_full=in_full)
            bar.update()
    return artifacts


def _compare(
    tokenizers: dict[Path, Tokenizer], sources: dict[str, Snapshot], shown: str | None
) -> list[TokenizerFacts]:
    texts = {name: samples.late_texts(snapshot) for name, snapshot in sources.items() if tokenizers}
    distinct: dict[str, TokenizerFacts] = {}
    for path, tokenizer in tokenizers.items():
        if tokenizer.sha256 not in distinct:
            rates = {name: samples.compression(tokenizer, sample) for name, sample in texts.items()}
            example = samples.split_text(tokenizer, texts[shown or next(iter(texts))][0])
            distinct[tokenizer.sha256] = TokenizerFacts(layout.portable(path), tokenizer, rates, example)
    return list(distinct.values())
