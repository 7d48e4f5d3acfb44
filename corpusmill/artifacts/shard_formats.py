"""Write the files that each trainer reads. All numbers in them are little-endian.

A format is a writer here, with a row in `FORMATS` at the end. A new one also needs its name in
`ShardSettings.format`, and a check of its layout in `verify/shards.py`.
"""

import pickle
import string
import struct
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import groupby, pairwise
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from corpusmill.core.arrays import Ids, offsets_of, to_numpy
from corpusmill.core.bulk import Bulk
from corpusmill.core.cluster import shared_folder
from corpusmill.core.parallel import ordered_map

if TYPE_CHECKING:
    from corpusmill.settings.artifacts import ShardSettings
    from corpusmill.tokens.tokenizer import Tokenizer

FORMAT_VERSION = 1
MANIFEST = "shards.json"
UINT16_IDS = 1 << 16

# One part can take hundreds of megabytes, so a writer lets go of it before it asks for the next.
# `map` does that by itself, and a loop needs `del`.
Parts: TypeAlias = Iterable["ShardPart"]
Files: TypeAlias = dict[str, list[str]]  # for the manifest: `files` hold the ids, in order
Manifest: TypeAlias = Mapping[str, Any]

_NANOGPT_BLOCK_SIZE = 1024  # train.py's default

_LLMC_MAGIC = 20240520
_LLMC_HEADER_BYTES = 1024
_LLMC_BATCH_TOKENS = 1 << 19  # of one step in llm.c's GPT-2 runs
_GPT2_SIZE = 50257
_MODDED_VALIDATION_TOKENS = 10_485_761  # what its validation pass reads

_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
_DTYPE_CODES = {"uint16": 8, "int32": 4}
_INDEX_ROWS_AT_ONCE = 1 << 20

RANKS = 64  # of nanochat. Any number of ranks that divides this gets equal shares
_ROUND_TOKENS = 1 << 23  # in one round of row groups, which is held in memory
_TEXT = pa.schema([("text", pa.large_string())])


@dataclass(frozen=True)
class ShardPart:
    """Consecutive documents of a shard set, as ids of the format's dtype with their delimiters."""

    ids: Bulk[Ids]
    origins: pa.Table  # a row for each document
    unknown_tokens: int

    @property
    def lengths(self) -> Ids:
        return to_numpy(self.origins["tokens"])

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum())


@dataclass(frozen=True)
class ShardFolder:
    """The folder that a shard set is being written to."""

    path: Path
    settings: "ShardSettings"
    dtype: np.dtype[Any]


@dataclass(frozen=True, kw_only=True)
class ShardFormat:
    """How one trainer wants its files. It goes to worker processes, so it has no lambdas."""

    # Writes one split, or one held-out source, under a name such as `train` or `held_out/web`.
    write: Callable[[ShardFolder, str, Parts], Files]
    int32_from: int | None = None  # the vocabulary size that needs int32; None if ids are always uint16
    delimiter_first: bool = False
    header_bytes: int = 0  # before the ids in each file
    needs_text: bool = False  # whether `write` wants a column `text` in each part's origins
    needs_validation: bool = True  # whether the trainer stops without a validation part
    packs_rows: bool = False  # whether the trainer fills its rows by best fit, which needs varied lengths
    write_extras: "Callable[[Path, Tokenizer], None] | None" = None
    # What the trainer would refuse in the finished files.
    warnings: Callable[["ShardSettings", Manifest], Iterable[str]] | None = None

    def dtype(self, vocab_size: int) -> np.dtype[Any]:
        return np.dtype("<i4" if self.int32_from is not None and vocab_size >= self.int32_from else "<u2")


class _Span(NamedTuple):
    """Some of a part's ids, and the file in which they come next."""

    path: Path
    ids: Bulk[Ids]
    rows: slice = slice(None)

    def content(self) -> memoryview:
        return self.ids.get()[self.rows].data


def _write_spans(spans: Iterable[_Span], header_bytes: int = 0) -> None:
    """Write the files, each after room for its header. On shared storage, the workers do that.

    A file has one writer, since NFS can lose the bytes of two that share a page.
    """
    files = ((path, header_bytes, own) for path, own in groupby(spans, attrgetter("path")))
    if shared_folder():
        deque(ordered_map(_write_file, ((path, start, list(own)) for path, start, own in files)), maxlen=0)
    else:
        deque(map(_write_file, files), maxlen=0)


def _write_file(work: tuple[Path, int, Iterable[_Span]]) -> None:
    path, header_bytes, spans = work
    with path.open("wb") as file:
        file.write(bytes(header_bytes))
        file.writelines(map(_Span.content, spans))


def _write_bare(shards: ShardFolder, name: str, parts: Parts) -> Files:
    """Write one file of bare ids, as nanoGPT reads it. It may be empty."""
    (path := shards.path / f"{name}.bin").touch()
    _write_spans(map(partial(_Span, path), map(attrgetter("ids"), parts)))
    return {"files": [f"{name}.bin"]}


def _write_meta(folder: Path, tokenizer: "Tokenizer") -> None:
    """Write meta.pkl. sample.py looks up its prompt's characters in `stoi`, and decodes with `itos`."""
    vocabulary = tokenizer.vocabulary()
    itos = {token: vocabulary.piece(token).decode(errors="replace") for token in range(tokenizer.vocab_size)}
    # Its default prompt is a newline, for which some tokenizers have no entry.
    typed = tokenizer.encode(list(string.printable)).to_lists()
    stoi = {
        key: ids[-1] if ids else tokenizer.eos_id for key, ids in zip(string.printable, typed, strict=True)
    }
    stoi |= {text: token for token, text in itos.items() if len(text) == 1 and text != "\ufffd"}
    with (folder / "meta.pkl").open("wb") as file:
        pickler = pickle.Pickler(file, protocol=4)
        pickler.fast = True  # else the bytes would depend on which equal strings are one object
        pickler.dump({"vocab_size": tokenizer.vocab_size, "stoi": stoi, "itos": itos})


def _nanogpt_warnings(settings: "ShardSettings", manifest: Manifest) -> Iterator[str]:
    for name, split in manifest["splits"].items():
        if split["tokens"] <= _NANOGPT_BLOCK_SIZE:
            yield (
                f"{settings.key}: {name}.bin holds only {split['tokens']} tokens, and nanoGPT needs more "
                f"than its block_size ({_NANOGPT_BLOCK_SIZE} by default). Give that part more text."
            )


def _write_llmc(shards: ShardFolder, name: str, parts: Parts) -> Files:
    """Write files of `shard_tokens` ids after a header, for llm.c. A document may span two files.

    llm.c stops at any file that is shorter than a batch, so such a last one joins the file before it.
    """
    if shards.settings.prefix and name in ("train", "val"):
        name = f"{shards.settings.prefix.removesuffix('_')}_{name}"
    counts, size = list[int](), shards.settings.shard_tokens  # of each file's ids

    def path_of(number: int) -> Path:
        return shards.path / f"{name}_{number:06d}.bin"

    def spans() -> Iterator[_Span]:
        for part in parts:
            done = 0
            while done < part.tokens:
                if not counts or counts[-1] == size:
                    counts.append(0)
                count = min(part.tokens - done, size - counts[-1])
                yield _Span(path_of(len(counts) - 1), part.ids, slice(done, done + count))
                done, counts[-1] = done + count, counts[-1] + count
            del part

    _write_spans(spans(), _LLMC_HEADER_BYTES)
    if len(counts) > 1 and counts[-1] < size and counts[-1] <= _LLMC_BATCH_TOKENS:
        last = path_of(len(counts) - 1)
        with path_of(len(counts) - 2).open("ab") as file:
            file.write(last.read_bytes()[_LLMC_HEADER_BYTES:])
        last.unlink()
        counts[-2:] = [sum(counts[-2:])]
    for number, count in enumerate(counts):
        with path_of(number).open("r+b") as header:
            header.write(struct.pack("<3i", _LLMC_MAGIC, 1, count))  # The rest of the header is zeros.
    return {"files": [path_of(number).relative_to(shards.path).as_posix() for number in range(len(counts))]}


def _llmc_warnings(settings: "ShardSettings", manifest: Manifest) -> Iterator[str]:
    for split in manifest["splits"].values():
        is_one = len(split["files"]) == 1
        if (first := split["tokens"] if is_one else settings.shard_tokens) <= _LLMC_BATCH_TOKENS:
            fix = "Give that part more text" if is_one else f"Raise {settings.key}.shard_tokens"
            yield (
                f"{settings.key}: {split['files'][0]} holds only {first} tokens, and llm.c needs more "
                f"than a batch (processes x B x T) in every file. {fix}, or train with small batches."
            )
    if manifest["vocab_size"] > _GPT2_SIZE:
        yield (
            f"{settings.key}.tokenizer has {manifest['vocab_size']} entries, but a new model in llm.c has "
            f"{_GPT2_SIZE} and refuses higher ids. Use a smaller tokenizer, or change its vocab_size."
        )
    if settings.is_for_modded_nanogpt:
        yield from _modded_warnings(settings, manifest)


def _modded_warnings(settings: "ShardSettings", manifest: Manifest) -> Iterator[str]:
    validation = min(manifest["splits"].get("val", {}).get("tokens", 0), settings.shard_tokens)
    needs = {
        "GPT-2's tokenizer": (manifest["vocab_size"], manifest["delimiter_id"])
        == (_GPT2_SIZE, _GPT2_SIZE - 1),
        "two train files or more (lower shard_tokens)": len(manifest["splits"]["train"]["files"]) > 1,
        f"over {_MODDED_VALIDATION_TOKENS:,} tokens in its first validation file (raise validation_tokens)": (
            validation > _MODDED_VALIDATION_TOKENS
        ),
    }
    if unmet := [need for need, is_met in needs.items() if not is_met]:
        yield f"{settings.key} has the file names of modded-nanogpt, which also needs {', and '.join(unmet)}."


def _write_megatron(shards: ShardFolder, name: str, parts: Parts) -> Files:
    """Write bare ids, and Megatron's index with one sequence for each document.

    The lengths go straight to the index, which is then finished from them, so memory does not grow.
    """
    index_path = shards.path / f"{name}.idx"
    with index_path.open("wb") as index:

        def indexed(part: ShardPart) -> ShardPart:
            index.write(part.lengths.astype("<i4").data)
            return part

        index.seek(_MEGATRON_HEADER.size)
        files = _write_bare(shards, name, map(indexed, parts))
        index.flush()
        count = (index.tell() - _MEGATRON_HEADER.size) // 4  # a length is an int32
        position = 0
        for start in range(0, count, _INDEX_ROWS_AT_ONCE):
            rows = min(_INDEX_ROWS_AT_ONCE, count - start)
            lengths = np.fromfile(index_path, "<i4", rows, offset=_MEGATRON_HEADER.size + 4 * start)
            offsets = position + offsets_of(lengths) * shards.dtype.itemsize
            index.write(offsets[:-1].astype("<i8").data)
            position = int(offsets[-1])
        for start in range(0, count + 1, _INDEX_ROWS_AT_ONCE):
            index.write(np.arange(start, min(start + _INDEX_ROWS_AT_ONCE, count + 1), dtype="<i8").data)
        index.seek(0)
        index.write(
            _MEGATRON_HEADER.pack(_MEGATRON_MAGIC, 1, _DTYPE_CODES[shards.dtype.name], count, count + 1)
        )
    return files


def _write_nanochat(shards: ShardFolder, name: str, parts: Parts) -> Files:
    """Write the text as parquet files, of which nanochat validates on the last by name.

    Rank r of N reads the row groups r, r + N, ... of each file, and waits forever if there are none. So
    groups are written `RANKS` at a time. The ids go in tokens/, where only our own readers look.
    """
    ids_path = shards.path / "tokens" / f"{name}.bin"
    ids_path.parent.mkdir(parents=True, exist_ok=True)
    # nanochat validates on one file, however long.
    file_tokens = shards.settings.shard_tokens if name == "train" else np.inf
    files, filled = list[str](), 0
    with ids_path.open("wb") as ids, ExitStack() as open_file:

        def texts(part: ShardPart) -> pa.Table:
            ids.write(part.ids.get().data)
            return part.origins.select(["text", "tokens"])

        for table in _rounds(map(texts, parts), min(_ROUND_TOKENS, shards.settings.shard_tokens)):
            if not filled:
                files.append(f"{name}_{len(files):05d}.parquet")
                options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
                writer = open_file.enter_context(pq.ParquetWriter(shards.path / files[-1], _TEXT, **options))
            groups = min(RANKS, len(table))
            for start, stop in pairwise(len(table) * group // groups for group in range(groups + 1)):
                rows = pa.Table.from_arrays([table["text"].slice(start, stop - start)], schema=_TEXT)
                writer.write_table(rows.combine_chunks(), row_group_size=len(rows))
            filled += int(to_numpy(table["tokens"]).sum())
            if filled >= file_tokens:
                open_file.close()
                filled = 0
    return {"files": [f"tokens/{name}.bin"], "text_files": files}


def _rounds(tables: Iterator[pa.Table], tokens: int) -> Iterator[pa.Table]:
    """Yield stretches of about `tokens` tokens, each of `RANKS` documents or more if there are that many."""
    held = None
    for table in tables:
        held = table if held is None else pa.concat_tables([held, table])
        ends, start = np.append(0, np.cumsum(to_numpy(held["tokens"]))), 0
        while True:
            stop = max(start + RANKS, int(np.searchsorted(ends, ends[start] + tokens)))
            if stop + RANKS > len(held):  # what is left must be able to fill a round too
                break
            yield held.slice(start, stop - start)
            start = stop
        held = held.slice(start)
    if held is not None and len(held):
        yield held


def _nanochat_warnings(settings: "ShardSettings", manifest: Manifest) -> Iterator[str]:
    for name, split in manifest["splits"].items():
        if (count := split["documents"]) < RANKS:
            yield (
                f"{settings.key}: {name} has only {count} documents, so nanochat would wait forever on "
                f"more than {count} ranks. Give that part more text if you have more."
            )


FORMATS = {
    "nanogpt": ShardFormat(write=_write_bare, write_extras=_write_meta, warnings=_nanogpt_warnings),
    "llmc": ShardFormat(
        write=_write_llmc, delimiter_first=True, header_bytes=_LLMC_HEADER_BYTES, warnings=_llmc_warnings
    ),
    # That size is Megatron's own threshold.
    "megatron": ShardFormat(write=_write_megatron, int32_from=65500, needs_validation=False),
    "nanochat": ShardFormat(
        write=_write_nanochat,
        int32_from=UINT16_IDS + 1,
        needs_text=True,
        packs_rows=True,
        warnings=_nanochat_warnings,
    ),
}
