"""Write and open the files that each trainer reads."""

import pickle
import string
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from corpusmill.artifacts.token_files import Joined, Stored
from corpusmill.core.arrays import offsets_of, to_numpy
from corpusmill.core.files import check_version, read_json

if TYPE_CHECKING:
    from corpusmill.artifacts.streams import Stream
    from corpusmill.tokens.tokenizer import Tokenizer


# MERGED What a shard format is.

UINT16_IDS = 1 << 16

# Documents, already delimited and of the format's dtype. One part can take hundreds of megabytes,
# so a writer lets go of its ids before it asks for the next.
Parts: TypeAlias = "Iterable[Stream]"
Files: TypeAlias = dict[str, list[str]]  # for the manifest: `files` hold the ids, in order
Manifest: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class Layout:
    """One shard set's choice of format."""

    format: str
    vocab_size: int
    shard_tokens: int
    prefix: str | None = None


@dataclass(frozen=True, kw_only=True)
class ShardFormat:
    # Writes one split, or one held-out source, under a name such as `train` or `held_out/web`.
    write: Callable[[Layout, Path, str, Parts], Files]
    int32_from: int | None = None  # the vocabulary size that needs int32; None if ids are always uint16
    delimiter_first: bool = False
    header_bytes: int = 0  # before the ids in each file
    needs_text: bool = False  # whether `write` wants a column `text` in each part's origins
    write_extras: "Callable[[Path, Tokenizer], None]" = lambda folder, tokenizer: None
    # What the trainer would refuse in the finished files. The last argument is the set's dotted key.
    warnings: Callable[[Layout, Manifest, str], Iterator[str]] = lambda layout, manifest, setting: iter(())

    def holds(self, vocab_size: int) -> bool:
        return self.int32_from is not None or vocab_size <= UINT16_IDS

    def dtype(self, vocab_size: int) -> np.dtype[Any]:
        return np.dtype("<i4" if self.int32_from is not None and vocab_size >= self.int32_from else "<u2")

    def read(self, folder: Path, files: Sequence[str], dtype: np.dtype[Any]) -> Joined:
        return Joined(tuple(Stored.rest(folder / file, dtype, self.header_bytes) for file in files))


def missing_validation(trainer: str, manifest: Manifest, setting: str) -> Iterator[str]:
    if "val" not in manifest["splits"]:
        yield (
            f"{setting} has no validation part, and {trainer} needs one. "
            f"Set {setting}.validation_tokens, or add a `held_out` section."
        )


# MERGED nanoGPT: one file of bare ids for each split, and meta.pkl.

_BLOCK_SIZE = 1024  # train.py's default


def _write_nanogpt(layout: Layout, folder: Path, name: str, parts: Parts) -> Files:
    with (folder / f"{name}.bin").open("wb") as file:
        for part in parts:
            file.write(part.documents.ids.data)
            del part
    return {"files": [f"{name}.bin"]}


def _write_meta(folder: Path, tokenizer: "Tokenizer") -> None:
    """sample.py looks up each character of its prompt in `stoi`, and joins the `itos` of what it samples."""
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


def _nanogpt_warnings(layout: Layout, manifest: Manifest, setting: str) -> Iterator[str]:
    yield from missing_validation("nanoGPT", manifest, setting)
    for name, split in manifest["splits"].items():
        if split["tokens"] <= _BLOCK_SIZE:
            yield (
                f"{setting}: {name}.bin holds only {split['tokens']} tokens, and nanoGPT needs more than its "
                f"block_size ({_BLOCK_SIZE} by default). Give that part more text."
            )


_NANOGPT = ShardFormat(write=_write_nanogpt, write_extras=_write_meta, warnings=_nanogpt_warnings)


# MERGED llm.c and modded-nanogpt: files of `shard_tokens` ids after a header. A document may span two.

_LLMC_MAGIC = 20240520
_HEADER_BYTES = 1024
_BATCH_TOKENS = 1 << 19  # of one step in llm.c's GPT-2 runs
_GPT2_SIZE = 50257
_MODDED_PREFIX = "fineweb"
_MODDED_VALIDATION_TOKENS = 10_485_761


def _write_llmc(layout: Layout, folder: Path, name: str, parts: Parts) -> Files:
    if layout.prefix and name in ("train", "val"):
        name = f"{layout.prefix.removesuffix('_')}_{name}"
    files, filled = list[str](), 0
    for part in parts:
        rest = part.documents.ids
        while len(rest):
            if not filled:
                files.append(f"{name}_{len(files):06d}.bin")
            ids, rest = np.split(rest, [layout.shard_tokens - filled])
            with (folder / files[-1]).open("r+b" if filled else "wb") as file:
                file.write(struct.pack("<3i", _LLMC_MAGIC, 1, filled + len(ids)).ljust(_HEADER_BYTES, b"\0"))
                file.seek(_HEADER_BYTES + filled * ids.itemsize)
                file.write(ids.data)
            filled = (filled + len(ids)) % layout.shard_tokens
            del ids
        del part, rest
    return {"files": files}


def _llmc_warnings(layout: Layout, manifest: Manifest, setting: str) -> Iterator[str]:
    yield from missing_validation("llm.c", manifest, setting)
    for split in manifest["splits"].values():
        last = split["tokens"] % layout.shard_tokens or layout.shard_tokens
        if last <= _BATCH_TOKENS:
            fix = "Give that part more text, or train with small batches"
            if len(split["files"]) > 1:
                fix = f"Change {setting}.shard_tokens or the split's budget, or leave that file out"
            yield (
                f"{setting}: {split['files'][-1]} holds only {last} tokens, and llm.c needs more than a "
                f"batch (processes x B x T) in every file. {fix}."
            )
    if layout.vocab_size > _GPT2_SIZE:
        yield (
            f"{setting}.tokenizer has {layout.vocab_size} entries, but a new model in llm.c has {_GPT2_SIZE} "
            "and refuses higher ids. Use a smaller tokenizer, or change its vocab_size."
        )
    if (layout.prefix or "").removesuffix("_") == _MODDED_PREFIX:
        yield from _modded_warnings(layout, manifest, setting)


def _modded_warnings(layout: Layout, manifest: Manifest, setting: str) -> Iterator[str]:
    validation = min(manifest["splits"].get("val", {}).get("tokens", 0), layout.shard_tokens)
    needs = {
        "GPT-2's tokenizer": (layout.vocab_size, manifest["delimiter_id"]) == (_GPT2_SIZE, _GPT2_SIZE - 1),
        "two train files or more (lower shard_tokens)": len(manifest["splits"]["train"]["files"]) > 1,
        f"over {_MODDED_VALIDATION_TOKENS:,} tokens in its first validation file (raise validation_tokens)": (
            validation > _MODDED_VALIDATION_TOKENS
        ),
    }
    if unmet := [need for need, is_met in needs.items() if not is_met]:
        yield f"{setting} has the file names of modded-nanogpt, which also needs {', and '.join(unmet)}."


_LLMC = ShardFormat(
    write=_write_llmc, delimiter_first=True, header_bytes=_HEADER_BYTES, warnings=_llmc_warnings
)


# MERGED Megatron: bare ids, and an index with one sequence for each document.

_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
_DTYPE_CODES = {"uint16": 8, "int32": 4}
_INDEX_ROWS_AT_ONCE = 1 << 20


def _write_megatron(layout: Layout, folder: Path, name: str, parts: Parts) -> Files:
    """The lengths go straight to the index, which is finished from them."""
    index_path, dtype = folder / f"{name}.idx", _MEGATRON.dtype(layout.vocab_size)
    with (folder / f"{name}.bin").open("wb") as tokens, index_path.open("wb") as index:
        index.seek(_HEADER.size)
        for part in parts:
            tokens.write(part.documents.ids.data)
            index.write(part.documents.lengths.astype("<i4").data)
            del part
        index.flush()
        count = (index.tell() - _HEADER.size) // 4
        position = 0
        for start in range(0, count, _INDEX_ROWS_AT_ONCE):
            rows = min(_INDEX_ROWS_AT_ONCE, count - start)
            lengths = np.fromfile(index_path, "<i4", rows, offset=_HEADER.size + 4 * start)
            offsets = position + offsets_of(lengths) * dtype.itemsize
            index.write(offsets[:-1].astype("<i8").data)
            position = int(offsets[-1])
        for start in range(0, count + 1, _INDEX_ROWS_AT_ONCE):
            index.write(np.arange(start, min(start + _INDEX_ROWS_AT_ONCE, count + 1), dtype="<i8").data)
        index.seek(0)
        index.write(_HEADER.pack(_MEGATRON_MAGIC, 1, _DTYPE_CODES[dtype.name], count, count + 1))
    return {"files": [f"{name}.bin"]}


_MEGATRON = ShardFormat(write=_write_megatron, int32_from=65500)


# MERGED nanochat: text in parquet files, of which the last by name is the validation part.
#
# Rank r of N reads the row groups r, r + N, ... of each file, and waits forever if there are none. So groups
# are written `RANKS` at a time. The ids go in tokens/, where nanochat doesn't look, for our own readers.

RANKS = 64  # any number of ranks that divides this gets equal shares
_ROUND_TOKENS = 1 << 23  # in one round of row groups, which is held in memory
_TEXT = pa.schema([("text", pa.large_string())])


def _write_nanochat(layout: Layout, folder: Path, name: str, parts: Parts) -> Files:
    ids_path = folder / "tokens" / f"{name}.bin"
    ids_path.parent.mkdir(parents=True, exist_ok=True)
    # nanochat validates on one file, however long.
    file_tokens = layout.shard_tokens if name == "train" else np.inf
    files, filled = list[str](), 0
    with ids_path.open("wb") as ids, ExitStack() as open_file:

        def tables() -> Iterator[pa.Table]:
            for part in parts:
                ids.write(part.documents.ids.data)
                yield part.origins.select(["text", "tokens"])
                del part

        for table in _rounds(tables(), min(_ROUND_TOKENS, layout.shard_tokens)):
            if not filled:
                files.append(f"{name}_{len(files):05d}.parquet")
                options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
                writer = open_file.enter_context(pq.ParquetWriter(folder / files[-1], _TEXT, **options))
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
    """Stretches of about `tokens` tokens. Each has `RANKS` documents or more, if there are that many."""
    held = None
    for table in tables:
        held = table if held is None else pa.concat_tables([held, table])
        ends, start = np.append(0, np.cumsum(to_numpy(held["tokens"]))), 0
        while (stop := max(start + RANKS, int(np.searchsorted(ends, ends[start] + tokens)))) + RANKS <= len(
            held
        ):
            yield held.slice(start, stop - start)
            start = stop
        held = held.slice(start)
    if held is not None and len(held):
        yield held


def _nanochat_warnings(layout: Layout, manifest: Manifest, setting: str) -> Iterator[str]:
    for name, split in manifest["splits"].items():
        if (count := split["documents"]) < RANKS:
            yield (
                f"{setting}: {name} has only {count} documents, so nanochat would wait forever on more than "
                f"{count} ranks. Give that part more text if you have more."
            )


_NANOCHAT = ShardFormat(
    write=_write_nanochat, int32_from=UINT16_IDS + 1, needs_text=True, warnings=_nanochat_warnings
)


# MERGED The files that each trainer reads. A format is one record, made in a module of its own. Little-
# endian.

FORMATS: dict[str, ShardFormat] = {
    "nanogpt": _NANOGPT,
    "llmc": _LLMC,
    "megatron": _MEGATRON,
    "nanochat": _NANOCHAT,
}


# MERGED Open a folder of shards, in any format, as ids that stay on disk.

FORMAT_VERSION = 1
MANIFEST = "shards.json"


@dataclass(frozen=True)
class Shards:
    manifest: dict[str, Any]
    format: ShardFormat
    splits: dict[str, Joined]  # `train`, and `val` if there is one
    held_out: dict[str, Joined]  # by source


def open_shards(folder: Path) -> Shards:
    """Damaged files or a damaged manifest raise `OSError`, `ValueError`, `KeyError` or `TypeError`."""
    manifest = read_json(folder / MANIFEST)
    check_version(folder, manifest["format_version"], FORMAT_VERSION)
    format, dtype = FORMATS[manifest["format"]], np.dtype(manifest["dtype"]).newbyteorder("<")

    def opened(parts: dict[str, Any]) -> dict[str, Joined]:
        return {name: format.read(folder, parts[name]["files"], dtype) for name in sorted(parts)}

    return Shards(manifest, format, opened(manifest["splits"]), opened(manifest.get("held_out", {})))
