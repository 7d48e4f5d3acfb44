"""Measure an artifact: its lengths, its use of the vocabulary, samples, and its overlap with scored text."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from corpusmill.artifacts.open import BATCH_TOKENS, Contents, TokenSplit, open_artifact
from corpusmill.core.arrays import (
    Ids,
    Ragged,
    as_text_array,
    doubling_counts,
    offsets_of,
    random_numbers,
    scramble,
    to_numpy,
)
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import file_hash, read_json, require
from corpusmill.core.origins import Origin, Origins, read_about
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import Snapshot
from corpusmill.matching.boilerplate import read_boilerplate
from corpusmill.matching.held_out import HeldOut
from corpusmill.matching.leaks import LeakCheck
from corpusmill.matching.ngrams import NGRAM, Hashes, NgramIndex, token_ngrams
from corpusmill.matching.passages import scored_texts
from corpusmill.settings.params import Output
from corpusmill.settings.scored import OWN_TEST
from corpusmill.sft.store import open_split
from corpusmill.tokens.tokenizer import Tokenizer, on_fast_engine

Runs = list[tuple[str, bool]]  # text, and whether it is a target

_ROWS = {"windows": 2, "stream": 1, "sft": 4, "shards": 2}  # the samples of each kind of artifact
_MOST_RUNS = 8
_RUN_TOKENS = 100  # The middle of a longer run is left out.
# Tokenizers are compared on the starts of some documents, and each shows how it splits one line.
_WORTH_THE_FAST_ENGINE = 300_000  # characters, which take as long to encode as gigatoken takes to start
_COMPARED_DOCUMENTS = 64
_COMPARED_CHARACTERS = 2000
_SPLIT_CHARACTERS = 110

Overlap = dict[str, int] | str  # the texts in each of `_SHARES`, or why they were not counted

_SHARES = ("none", "under_half", "half_or_more", "all")
# Only the first texts of a large set are searched for, as the index takes about 60 bytes a token.
_SCORED_CHARACTERS = 1_000_000
_TOKENS_AT_ONCE = 1 << 15  # so that the hashes stay in the processor's cache
_BLOCK = (NGRAM + 1) // 2  # See `_near_known_blocks`.
_BLOCK_WEIGHTS = scramble(np.arange(1, _BLOCK + 1, dtype=np.uint64))


# By the tokenizer's hash. Its artifacts use mostly the same entries, so each is spelled only once.
_spellers: dict[str, Callable[[int], bytes]] = {}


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


@dataclass(frozen=True)
class DecodedRow:
    """A sample of an artifact, as text."""

    origin: Origin
    runs: Runs  # of a pair, its prompt
    answers: tuple[Runs, Runs] | None = None  # of a pair: the chosen and the rejected
    label: bool | None = None  # in a KTO set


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
    drawn: list[DecodedRow] = field(default_factory=list)

    @property
    def validation_tokens(self) -> int:
        """The tokens outside the train split."""
        return sum(len(split) for name, split in self.contents.splits.items() if name != "train")


def describe(output: Output, tokenizer: Tokenizer, *, in_full: bool) -> ArtifactFacts:
    """Measure an artifact a part at a time, as it may exceed the memory. `in_full` adds usage and samples."""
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
        _record_of(output, contents, train.origins),
        len(lengths),
        len(train),
        doubling_counts(lengths).tolist(),
        _tokens_by_source(train.origins),
        _hashes(output.path, contents),
    )
    if in_full:
        facts.usage = measure_usage([train], tokenizer)
        facts.drawn = _draw_rows(output, contents, train, tokenizer)
    return facts


def measure_usage(splits: Iterable[TokenSplit], tokenizer: Tokenizer) -> Usage:
    """Count each token of the splits, a batch at a time."""

    def count(ids: Ids) -> Ids:
        if ids.min() < 0 or ids.max() >= tokenizer.vocab_size:
            raise CorpusmillError("it has ids outside its tokenizer. `corpusmill verify` says where.")
        return np.bincount(ids, minlength=tokenizer.vocab_size)

    batches = (
        each.read(at, at + BATCH_TOKENS) for each in splits for at in range(0, len(each), BATCH_TOKENS)
    )
    counts = sum(thread_map(count, batches), np.zeros(tokenizer.vocab_size, np.int64))
    used, markers = np.flatnonzero(counts), set(tokenizer.markers.values())
    piece_of = _spellers.setdefault(tokenizer.sha256, cache(tokenizer.vocabulary().piece))
    pieces: dict[bytes, int] = {}
    for token, times in zip(used.tolist(), counts[used].tolist(), strict=True):
        if token not in markers:
            piece = piece_of(token)
            pieces[piece] = pieces.get(piece, 0) + times
    return Usage(Counter(pieces), np.sort(counts[used])[::-1].tolist())


def measure_overlaps(
    scored: HeldOut, artifacts: Mapping[str, ArtifactFacts]
) -> dict[str, dict[str, Overlap]]:
    """Measure how much of each set of scored text each artifact trains on, by 13-token n-grams."""
    measured = {name: facts for name, facts in artifacts.items() if facts.usage and name != "test"}
    texts = {label: _first_texts(snapshots) for label, snapshots in scored_sets(scored).items() if measured}
    encoded, overlaps = dict[str, dict[str, Ragged]](), {label: dict[str, Overlap]() for label in texts}
    size = sum(len(text) for each in texts.values() for text in each)
    for name, facts in measured.items():
        if (sha256 := facts.tokenizer.sha256) not in encoded:
            tokenizer = facts.tokenizer
            if tokenizer.kind == "huggingface" and size > _WORTH_THE_FAST_ENGINE:
                tokenizer = on_fast_engine(tokenizer, [text for each in texts.values() for text in each[:4]])
            encoded[sha256] = {label: tokenizer.encode(each) for label, each in texts.items()}
        for label, overlap in count_by_overlap(encoded[sha256], facts.contents).items():
            overlaps[label][name] = overlap
    return overlaps


def scored_sets(scored: HeldOut) -> dict[str, list[Snapshot]]:
    """Group the scored snapshots under the names that the page gives them. Each benchmark stands alone."""
    labels = {"held_out": "the held-out documents", "test": "the test split", OWN_TEST: "your own test split"}
    sets: dict[str, list[Snapshot]] = {}
    for set_name, snapshots in scored.sets.items():
        for name, snapshot in snapshots.items():
            label = labels.get(set_name, f"the validation text of {set_name.replace('.', '/', 1)}")
            is_benchmark = snapshot.manifest.get("role") == "benchmark"
            sets.setdefault(f"the benchmark {name}" if is_benchmark else label, []).append(snapshot)
    return sets


def count_by_overlap(sets: Mapping[str, Ragged], contents: Contents) -> dict[str, Overlap]:
    """Count each set's texts by how many of their n-grams the train split holds, in one pass over it."""
    ngrams = {label: _ngrams_by_text(texts) for label, texts in sets.items()}
    index = NgramIndex.of(
        np.concatenate([np.zeros(0, np.uint64), *(hashes for hashes, _ in ngrams.values())])
    )
    found = np.zeros(len(index), bool)
    if len(index):
        ids = np.concatenate([texts.ids for texts in sets.values()])
        blocks = NgramIndex.of(_block_hashes(sliding_window_view(ids, _BLOCK)))
        for entries in thread_map(partial(_entries_in, index, blocks), _batches(contents)):
            found[entries] = True
    counted: dict[str, Overlap] = {}
    for label, (hashes, sizes) in ngrams.items():
        shared = np.diff(offsets_of(found[index.find(hashes)[1]]).take(offsets_of(sizes)))
        shares = np.select([shared == sizes, 2 * shared >= sizes, shared > 0], [3, 2, 1])  # in `_SHARES`
        counts = dict(zip(_SHARES, np.bincount(shares, minlength=len(_SHARES)).tolist(), strict=True))
        counted[label] = counts if len(sizes) else "the texts are too short"
    return counted


def late_texts(source: Snapshot) -> list[str]:
    """Return texts from near a source's end, which a tokenizer trained on its start has not seen."""
    piece = max(source.pieces[-2:], key=lambda piece: piece.documents)
    return [text[:_COMPARED_CHARACTERS] for text in source.sample(_COMPARED_DOCUMENTS, start=piece.first)]


def compression(tokenizer: Tokenizer, texts: list[str]) -> float | None:
    """Return the bytes per token, or None if the tokenizer drops all of the text."""
    tokens = len(tokenizer.encode(texts).ids)
    return round(sum(len(text.encode()) for text in texts) / tokens, 4) if tokens else None


def split_text(tokenizer: Tokenizer, text: str) -> list[str]:
    """Return the labels of the tokens that the start of a text is cut into."""
    head = text if len(text) <= _SPLIT_CHARACTERS else text[:_SPLIT_CHARACTERS].rsplit(" ", 1)[0]
    return [
        piece_label(tokenizer.vocabulary().piece(token)) for token in tokenizer.encode([head]).ids.tolist()
    ]


def piece_label(piece: bytes) -> str:
    r"""Make a token's white space visible: b" a\n" -> "␣a\n". Part of a character shows as bytes."""
    text = piece.decode(errors="backslashreplace")
    return text.replace(" ", "␣").replace("\n", r"\n").replace("\t", r"\t")


def _draw_rows(
    output: Output, contents: Contents, split: TokenSplit, tokenizer: Tokenizer
) -> list[DecodedRow]:
    """Decode a few rows, the same ones on every run. `split` must have offsets and origins."""
    assert split.offsets is not None and split.origins
    offsets, kind = split.offsets, contents.manifest.get("kind", "sft")
    chats = open_split(output.path, any_kind=True) if kind != "sft" else None
    draws = random_numbers(0, f"report/{output.name}", _ROWS[contents.kind] // (2 if chats else 1)).tolist()
    step = 2 if kind == "dpo" else 1  # a pair is two examples in a row
    rows = sorted({draw % ((len(offsets) - 1) // step) * step for draw in draws})

    def runs(row: int, first: int = 0, last: int | None = None) -> Runs:
        start, stop = offsets[row : row + 2].tolist()
        return _runs(split, start + first, stop if last is None else start + last, tokenizer)

    def decode(row: int, origin: Origin) -> DecodedRow:
        if chats is None:
            return DecodedRow(origin, runs(row))
        if chats.labels is not None:
            return DecodedRow(origin, runs(row), label=bool(chats.labels[row]))
        prompt = len(chats.pair(row // 2)[0])
        return DecodedRow(origin, runs(row, 0, prompt), answers=(runs(row, prompt), runs(row + 1, prompt)))

    return list(map(decode, rows, split.origins.at(offsets[rows].tolist())))


def _runs(split: TokenSplit, start: int, stop: int, tokenizer: Tokenizer) -> Runs:
    if split.mask is None:
        return [(_decoded(split, start, stop, tokenizer), False)]
    mask = split.mask[start:stop]
    bounds = [0, *(np.flatnonzero(np.diff(mask)) + 1).tolist(), len(mask)]
    runs = [
        (_decoded(split, start + first, start + last, tokenizer), bool(mask[first]))
        for first, last in pairwise(bounds[: _MOST_RUNS + 1])
    ]
    if len(bounds) > _MOST_RUNS + 1:
        runs.append((" […]", False))
    return runs


def _decoded(split: TokenSplit, start: int, stop: int, tokenizer: Tokenizer) -> str:
    if stop - start <= _RUN_TOKENS:
        return tokenizer.decode(split.read(start, stop))
    ends = split.read(start, start + _RUN_TOKENS * 3 // 4), split.read(stop - _RUN_TOKENS // 4, stop)
    return " […] ".join(map(tokenizer.decode, ends))


def _record_of(output: Output, contents: Contents, origins: Origins) -> dict[str, Any]:
    """Join an artifact's metrics to what it records of itself, such as its block size or its shuffle."""
    if contents.kind == "shards":  # Their manifest has every count, so no dep has to name their metrics.
        return contents.manifest
    return (contents.manifest or read_about(origins.path)) | dict(read_json(output.metrics))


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


def _first_texts(snapshots: list[Snapshot]) -> list[str]:
    """Return the first texts of each snapshot, without the lines that have boilerplate."""
    texts: list[str] = []
    for snapshot in snapshots:
        room, own = _SCORED_CHARACTERS // len(snapshots), []
        boilerplate = NgramIndex.of(read_boilerplate(snapshot))
        for text in scored_texts(snapshot.head(snapshot.pieces[0].documents), boilerplate.hashes)[0]:
            own.append(text.as_py()[:_SCORED_CHARACTERS])
            if (room := room - len(own[-1])) <= 0:
                break
        lines = LeakCheck(boilerplate, np.ones(len(boilerplate), bool))
        texts += lines.clean(as_text_array(own))[0].to_pylist() if len(boilerplate) else own
    return texts


def _ngrams_by_text(texts: Ragged) -> tuple[Hashes, NDArray[np.int64]]:
    """Return all the texts' n-gram hashes, and each text's count. Too short a text is left out."""
    hashes = token_ngrams(texts.ids)
    ends = np.repeat(texts.offsets[1:], texts.lengths)[: len(hashes)]
    return hashes[np.arange(len(hashes)) + NGRAM <= ends], texts.lengths[texts.lengths >= NGRAM] - NGRAM + 1


def _batches(contents: Contents) -> Iterator[Ids]:
    """Yield rows of windows, or stretches of a stream, that together hold every n-gram of the train split."""
    split = contents.splits["train"]
    if contents.seq_len:
        return (batch.ids.reshape(-1, contents.seq_len)[:, 1:] for batch in split.batches())
    return (
        split.read(start, start + BATCH_TOKENS + NGRAM - 1) for start in range(0, len(split), BATCH_TOKENS)
    )


def _entries_in(index: NgramIndex, blocks: NgramIndex, ids: Ids) -> Ids:
    rows = ids if ids.ndim == 2 else _near_known_blocks(blocks, ids)
    parts = np.array_split(rows, 1 + rows.size // _TOKENS_AT_ONCE)
    return np.concatenate([index.find(token_ngrams(part))[1] for part in parts])


def _near_known_blocks(blocks: NgramIndex, ids: Ids) -> Ids:
    """Return the stretches of a stream where an n-gram may match, with a seventh of the look-ups.

    When the stream is cut into blocks of 7 tokens, every 13 tokens in a row hold a whole block.
    """
    width = 2 * NGRAM - _BLOCK
    if len(ids) < width:
        return ids[None]
    known, _ = blocks.find(_block_hashes(ids[: len(ids) // _BLOCK * _BLOCK].reshape(-1, _BLOCK)))
    return sliding_window_view(ids, width)[np.clip(known * _BLOCK - (NGRAM - _BLOCK), 0, len(ids) - width)]


def _block_hashes(blocks: Ids) -> Hashes:
    return scramble(np.einsum("ij,j->i", blocks, _BLOCK_WEIGHTS, dtype=np.uint64, casting="unsafe"))
