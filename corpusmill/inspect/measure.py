"""Measure an artifact for the report: its lengths, its use of the vocabulary, and samples."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc

from corpusmill.artifacts.open import BATCH_TOKENS, Contents, TokenSplit
from corpusmill.core.arrays import Ids, doubling_counts, to_numpy
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import file_hash, read_json, require
from corpusmill.core.origins import Origins
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import Snapshot
from corpusmill.inspect.chat_profile import ChatProfile, profile_of_set
from corpusmill.inspect.documents import draw
from corpusmill.inspect.views import Excerpt, TokenView
from corpusmill.settings.params import Output
from corpusmill.tokens.tokenizer import Spelling, Tokenizer

_ROWS = {"windows": 2, "stream": 1, "sft": 4, "shards": 2}  # the samples of each kind of artifact
_SAMPLE_TOKENS = 200  # from the start of a document
# Tokenizers are compared on the starts of some documents, and each shows how it splits one line.
_COMPARED_DOCUMENTS = 64
_COMPARED_CHARACTERS = 2000
_SPLIT_CHARACTERS = 110


@dataclass(frozen=True)
class Usage:
    """How often an artifact uses each entry of its vocabulary."""

    pieces: Counter[bytes]  # by their bytes, which compare across tokenizers; markers left out
    ranked: list[int]  # the count of every entry in use, markers too, highest first

    @cached_property
    def bytes_per_token(self) -> float:
        """The bytes that a token spells on average. For a vocab bundle, those of the folded text."""
        spelled = sum(len(piece) * count for piece, count in self.pieces.items())
        return round(spelled / max(1, self.pieces.total()), 4)


@dataclass
class ArtifactFacts:
    """The report's figures for one artifact. All but the metrics and hashes are of the train split."""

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
    drawn: list[list[Excerpt]] = field(default_factory=list)  # one excerpt each, or the two of a pair
    chats: ChatProfile | None = None

    @property
    def validation_tokens(self) -> int:
        """The tokens outside the train split."""
        return sum(len(split) for name, split in self.contents.splits.items() if name != "train")


def describe(output: Output, view: TokenView, *, in_full: bool) -> ArtifactFacts:
    """Measure an artifact a part at a time, as it may exceed the memory. `in_full` adds usage and samples."""
    contents = view.contents
    train = contents.splits["train"]
    assert train.origins
    require(train.origins.path)
    train = train.cut_by_origins()
    assert train.origins and train.offsets is not None
    lengths = np.diff(train.offsets)
    facts = ArtifactFacts(
        output,
        contents,
        view.spelling.tokenizer,
        # The manifest of shards has every count, so no dep has to name their metrics.
        view.about | ({} if contents.kind == "shards" else dict(read_json(output.metrics))),
        len(lengths),
        len(train),
        doubling_counts(lengths).tolist(),
        _tokens_by_source(train.origins),
        _hashes(output.path, contents),
    )
    if in_full:
        facts.usage = measure_usage([train], view.spelling)
        facts.drawn = _draw_rows(view, train.offsets)
    if contents.kind == "sft":
        facts.chats = profile_of_set(output.path)
    return facts


def measure_usage(splits: Iterable[TokenSplit], spelling: Spelling) -> Usage:
    """Count each token of the splits, a batch at a time."""
    tokenizer = spelling.tokenizer

    def count(ids: Ids) -> Ids:
        if ids.min() < 0 or ids.max() >= tokenizer.vocab_size:
            raise CorpusmillError("it has ids outside its tokenizer. `corpusmill verify` says where.")
        return np.bincount(ids, minlength=tokenizer.vocab_size)

    batches = (
        each.read(at, at + BATCH_TOKENS) for each in splits for at in range(0, len(each), BATCH_TOKENS)
    )
    counts = sum(thread_map(count, batches), np.zeros(tokenizer.vocab_size, np.int64))
    used, markers = np.flatnonzero(counts), set(tokenizer.markers.values())
    pieces = Counter[bytes]()
    for token, times in zip(used.tolist(), counts[used].tolist(), strict=True):
        if token not in markers:
            pieces[spelling.pieces[token]] += times
    return Usage(pieces, np.sort(counts[used])[::-1].tolist())


def late_texts(source: Snapshot) -> list[str]:
    """Return texts from near a source's end, which a tokenizer trained on its start has not seen."""
    piece = max(source.pieces[-2:], key=lambda piece: piece.documents)
    return [text[:_COMPARED_CHARACTERS] for text in source.sample(_COMPARED_DOCUMENTS, start=piece.first)]


def compression(tokenizer: Tokenizer, texts: list[str]) -> float | None:
    """Return the bytes per token, or None if the tokenizer drops all of the text."""
    tokens = len(tokenizer.encode(texts).ids)
    return round(sum(len(text.encode()) for text in texts) / tokens, 4) if tokens else None


def split_text(spelling: Spelling, text: str) -> list[str]:
    """Return the labels of the tokens that the start of a text is cut into."""
    head = text if len(text) <= _SPLIT_CHARACTERS else text[:_SPLIT_CHARACTERS].rsplit(" ", 1)[0]
    return list(map(piece_label, spelling.of(spelling.tokenizer.encode([head]).ids)))


def piece_label(piece: bytes) -> str:
    r"""Make a token's white space visible: b" a\n" -> "␣a\n". Part of a character shows as bytes."""
    text = piece.decode(errors="backslashreplace")
    return text.replace(" ", "␣").replace("\n", r"\n").replace("\t", r"\t")


def _draw_rows(view: TokenView, offsets: Ids) -> list[list[Excerpt]]:
    """Take a few rows, pairs or starts of documents, the same ones on every run."""
    if view.unit == "position":
        places = offsets[draw(len(offsets) - 1, _ROWS[view.kind], 0)].tolist()
    else:
        places = draw(
            view.count("train"), _ROWS[view.kind] // (2 if view.set_kind in ("dpo", "kto") else 1), 0
        )
    return [view.show("train", [place], _SAMPLE_TOKENS) for place in places]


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
    return {file.as_posix(): file_hash(file) for file in files}
