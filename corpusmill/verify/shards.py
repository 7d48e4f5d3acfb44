"""Check trainer shards. Each format is spelled out again here, apart from the code that writes it."""

import io
import pickle
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from corpusmill.artifacts.open import TokenSplit
from corpusmill.artifacts.token_files import StoredIds
from corpusmill.chat.roles import chat_writer
from corpusmill.core import layout
from corpusmill.core.arrays import Ids, Ragged, Texts, to_booleans
from corpusmill.core.documents import Tally
from corpusmill.core.files import file_hash
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import Snapshot, open_snapshot
from corpusmill.tokens.tokenizer import Tokenizer
from corpusmill.verify import Failed, NotAsked, Skipped, expect, leaks, pulled
from corpusmill.verify.corpora import reads_as_text
from corpusmill.verify.scored import places_of
from corpusmill.verify.subject import (
    TOKEN_CHECKS,
    Scan,
    Subject,
    compare,
    expect_dtype,
    expect_setting,
    fingerprint,
    held_out_sources,
    validation_apart,
)

_LLMC_MAGIC = 20240520  # The header's 256 numbers start with this, the version and the token count.
_LLMC_JOINED_TOKENS = 1 << 19  # A rest of up to this many is in the last full file.
_INDEX_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, document bounds
_INDEX_ROWS_AT_ONCE = 1 << 20
_NANOCHAT_RANKS = 64  # Each rank of a training run reads row groups of its own.
_TEXTS_AT_ONCE = 2048

# The size of vocabulary from which a format stores int32.
_INT32_FROM = {"megatron": 65500, "nanochat": 65537}


@dataclass(frozen=True)
class _ShardPart:
    """A split, or the held-out documents of one source."""

    name: str  # as its files start: train, or held_out/web
    key: str  # dotted, of its entry in the manifest
    entry: dict[str, Any]
    ids: TokenSplit
    scan: Scan | None  # None where nothing says where its documents end


def shape(subject: Subject) -> str:
    """Check the format, the dtype and the splits, and that the folder holds no stray shard."""
    manifest, settings, key = subject.contents.manifest, subject.settings, subject.output.entry.key
    expect_setting(f"{key}.format", settings.format, manifest["format"])
    expect_setting(f"{key}.source", layout.source_name(settings.source), manifest["source"])
    is_wide = manifest["vocab_size"] >= _INT32_FROM.get(settings.format, 1 << 31)
    expect_dtype(subject, "int32" if is_wide else "uint16")
    entries = [part.entry for part in _parts(subject)]
    listed = {name for entry in entries for name in (*entry["files"], *entry.get("text_files", ()))}
    # Trainers take every file that matches a pattern.
    here = (file for pattern in ("*.bin", "*.parquet") for file in subject.path.rglob(pattern))
    strays = sorted({file.relative_to(subject.path).as_posix() for file in here} - listed)
    expect(not strays, f"It holds files that its manifest doesn't list: {', '.join(strays[:5])}.")
    is_asked = settings.validation_tokens or settings.validation or manifest.get("validation") == "held_out"
    expect(bool(is_asked) == ("val" in manifest["splits"]), "Its splits are not as set.")
    return f"{len(listed)} {settings.format} files, with {manifest['dtype']} ids"


def file_hashes(subject: Subject) -> str:
    """Check each file against its SHA-256 in shards.json."""
    if (recorded := subject.contents.manifest.get("sha256")) is None:
        raise NotAsked  # An earlier release built it, and `checksum` alone covers it.
    needed = {name for part in _parts(subject) for name in part.entry["files"]}
    expect(needed <= recorded.keys(), "shards.json lacks the SHA-256 of a file.")
    found = thread_map(file_hash, (subject.path / name for name in recorded))
    changed = [name for name, sha256 in zip(recorded, found, strict=True) if sha256 != recorded[name]]
    problem = f"The SHA-256 of {', '.join(changed[:5])} is not that in shards.json."
    expect(not changed, f"{problem} Restore the folder with `dvc checkout --force`.")
    return f"all {len(recorded)} files have the SHA-256 that shards.json gives"


def file_layout(subject: Subject) -> str:
    """Check what the format's trainer needs of its files."""
    checks = {"nanogpt": _nanogpt, "llmc": _llmc, "megatron": _megatron, "nanochat": _nanochat}
    return checks[subject.contents.manifest["format"]](subject)


def delimiters(subject: Subject) -> str:
    """Check that the end-of-text id marks each document, at the end where the format puts it."""
    token = subject.delimiter
    if subject.tokenizer_path.exists():
        eos = subject.tokenizer.eos_id
        expect(token == eos, f"Its delimiter is {token}, but the tokenizer's end-of-text id is {eos}.")
    for name, split in subject.contents.splits.items():
        edge = "start" if split.delimiter_first else "end"
        expect(len(split), f"{name} is empty.")
        if split.offsets is not None:
            for batch in split.batches(token):
                edges = batch.ids[batch.offsets[:-1] if split.delimiter_first else batch.offsets[1:] - 1]
                expect((edges == token).all(), f"A document of {name} doesn't {edge} with {token}.")
        position = 0 if split.delimiter_first else len(split) - 1
        expect(split.read(position, position + 1)[0] == token, f"{name} doesn't {edge} with {token}.")
    return f"{token} marks each of {sum(found.rows for found in subject.scans.values()):,} documents"


def domains(subject: Subject) -> str:
    """Check the files in held_out/, which give a loss for each held-out source."""
    contents = subject.contents
    names = held_out_sources(subject.params, contents.held_out)
    if not names and not contents.held_out:
        raise NotAsked
    expect_setting("held_out", names, sorted(contents.held_out))
    doubted = {}  # the parts that are not the held-out documents as they stand, each with what that means
    if contents.manifest.get("validation") == "held_out":
        joined = (batch.ids for name in names for batch in contents.held_out[name].batches())
        if fingerprint(joined) != fingerprint(batch.ids for batch in contents.splits["val"].batches()):
            doubted["Its validation part is not held-out documents of its source."] = contents.splits["val"]
    for name in names:
        split = contents.held_out[name]
        encoded = _as_written(subject, open_snapshot(pulled(layout.HELD_OUT) / name))
        filled = (rows.take(np.flatnonzero(rows.lengths)) for rows in encoded)
        due = (rows.delimited(subject.tokenizer.eos_id, before=split.delimiter_first).ids for rows in filled)
        stored = fingerprint(batch.ids for batch in split.batches())
        if fingerprint(ids.astype(contents.manifest["dtype"]) for ids in due) != stored:
            problem = f"held_out/{name} is not the documents in {(layout.HELD_OUT / name).as_posix()}."
            expect(subject.params.made_from(subject.settings.source) & leaks.rewriters(subject), problem)
            doubted[problem] = split
    if doubted and subject.has_delimiters_in_chats:
        raise Skipped("Its template writes the delimiter, so its rewritten documents can't be told apart.")
    known = _after_its_steps(subject) if doubted else set()
    for problem, split in reversed(doubted.items()):  # a source's own file says the most
        rows = (row for batch in split.batches(subject.delimiter) for row in batch.to_lists())
        expect(all(tuple(row[1:] if split.delimiter_first else row[:-1]) in known for row in rows), problem)
    return f"held_out/ has the ids of the held-out documents of {', '.join(names)}"


def _as_written(
    subject: Subject, snapshot: Snapshot, chosen: Callable[[pa.Table], pa.Table] = lambda table: table
) -> Iterator[Ragged]:
    """Encode each piece's `chosen` documents, with the roles of chats if the shards have them."""
    template = subject.settings.chat_template if subject.contents.manifest.get("template") else None
    chats = chat_writer(template, subject.fast_tokenizer, [snapshot], subject.settings.key)
    for table in filter(len, (chosen(piece.read()) for piece in snapshot.pieces)):
        yield chats.encode(table, Tally())[1] if chats else subject.fast_tokenizer.encode(table["text"])


def _after_its_steps(subject: Subject) -> set[tuple[int, ...]]:
    """Encode the documents of the set's sources, and of their companions, that have a held-out origin."""
    folders = [pulled(layout.snapshot_path(name)) for name in layout.source_names(subject.settings.source)]
    folders += [companion for folder in folders if (companion := folder / "_set_aside").exists()]
    origins = {place for part in subject.scored.parts if part.set_name == "held_out" for place in part.places}

    def chosen(table: pa.Table) -> pa.Table:
        return table.filter(to_booleans([place in origins for place in places_of(table)]))

    written = (rows for folder in folders for rows in _as_written(subject, open_snapshot(folder), chosen))
    return {tuple(row) for rows in written for row in rows.to_lists()}


def counts(subject: Subject) -> str:
    """Check the counts in the manifest and the metrics, and that each split meets its budget."""
    found, settings = {}, subject.settings
    for part in _parts(subject):
        found[f"{part.key}.tokens"] = len(part.ids)
        if part.scan:
            found[f"{part.key}.documents"] = part.scan.rows
    # Held-out documents come from no row of its source.
    drawn = ["train", "val"] if settings.validation_tokens or settings.validation else ["train"]
    found["kept"] = sum(scan.rows for name, scan in subject.scans.items() if name in drawn)
    for name, split in subject.contents.splits.items():
        setting = "train_tokens" if name == "train" else "validation_tokens"
        budget = getattr(settings, setting) or 0
        expect(len(split) >= budget, f"{name} has {len(split):,} tokens, but {setting} is {budget:,}.")
    if subject.tokenizer_path.exists():
        found["vocab_size"] = subject.tokenizer.vocab_size
    compare(subject.path / "shards.json", subject.contents.manifest, found)
    return subject.expect_metrics(found)


def _parts(subject: Subject) -> Iterator[_ShardPart]:
    contents = subject.contents
    for name, ids in contents.splits.items():
        yield _ShardPart(name, f"splits.{name}", contents.manifest["splits"][name], ids, subject.scans[name])
    for name, ids in contents.held_out.items():
        entry = contents.manifest["held_out"][name]
        yield _ShardPart(f"held_out/{name}", f"held_out.{name}", entry, ids, subject.held_out_scans.get(name))


class _PlainValues(pickle.Unpickler):
    """An unpickler that runs no code."""

    def find_class(self, module: str, name: str) -> Any:
        raise Failed(f"meta.pkl would run code ({module}.{name}).")


def _nanogpt(subject: Subject) -> str:
    manifest = subject.contents.manifest
    size = manifest["vocab_size"]
    meta = _PlainValues(io.BytesIO((subject.path / "meta.pkl").read_bytes())).load()
    expect(meta["vocab_size"] == size, f"meta.pkl doesn't have the vocab_size {size}.")
    if "sha256" not in manifest:  # as an earlier release wrote it
        return f"meta.pkl has the vocab_size {size}"
    stoi, itos = meta.get("stoi", {}), meta.get("itos", {})
    # sample.py looks up each character of its prompt, a newline by default, and joins what it samples.
    expect(list(itos) == list(range(size)), "meta.pkl lacks the text of an id in `itos`.")
    expect("\n" in stoi and set(stoi.values()) <= itos.keys(), "meta.pkl lacks a usable `stoi`.")
    if subject.tokenizer_path.exists():
        piece = subject.tokenizer.vocabulary().piece
        is_right = all(text == piece(token).decode(errors="replace") for token, text in itos.items())
        expect(is_right, "The `itos` of meta.pkl is not the tokenizer's.")
        whole = (text for text in itos.values() if len(text) == 1 and text != "\ufffd")
        expect(
            all(itos.get(stoi.get(text)) == text for text in whole),
            "The `stoi` of meta.pkl doesn't undo `itos`.",
        )
    return f"meta.pkl has the vocab_size {size}, and `stoi` and `itos` for sample.py"


def _llmc(subject: Subject) -> str:
    size = subject.settings.shard_tokens
    for part in _parts(subject):
        for name, file in zip(part.entry["files"], part.ids.files, strict=True):
            header = np.fromfile(subject.path / name, "<i4", 256).tolist()
            expect(header == [_LLMC_MAGIC, 1, len(file)] + [0] * 253, f"The header of {name} doesn't fit it.")
            if name != part.entry["files"][-1] or len(file) > size + _LLMC_JOINED_TOKENS:
                expect_setting(f"{subject.output.entry.key}.shard_tokens", size, len(file))
    return "each header has the magic number, the version and its file's token count"


def _megatron(subject: Subject) -> str:
    # After its header, an index has int32 lengths, int64 offsets, and the int64 numbers 0 to `count`.
    width = np.dtype(subject.contents.manifest["dtype"]).itemsize
    dtype_code = 8 if width == 2 else 4  # Megatron's codes for uint16 and int32
    for part in _parts(subject):
        path = subject.path / f"{part.name}.idx"
        count = part.scan.rows if part.scan else part.entry["documents"]
        with path.open("rb") as file:
            header = file.read(_INDEX_HEADER.size)
        expect(
            header == _INDEX_HEADER.pack(b"MMIDIDX", 1, dtype_code, count, count + 1)
            and path.stat().st_size == len(header) + 20 * count + 8,
            f"The header or size of {path.name} is not that of {count:,} documents.",
        )
        lengths = StoredIds(path, np.dtype("<i4"), len(header), count)
        starts = StoredIds(path, np.dtype("<i8"), len(header) + 4 * count, count)
        numbers = StoredIds(path, np.dtype("<i8"), len(header) + 12 * count, count + 1)
        listed = fingerprint(some.astype(np.int64) for some in _blocks(lengths))
        fits = part.scan is None or listed == part.scan.lengths.digest()
        expect(fits, f"The lengths in {path.name} are not its documents'.")
        end = 0
        for some_lengths, some_starts in zip(_blocks(lengths), _blocks(starts), strict=True):
            bounds = end + width * np.append(0, np.cumsum(some_lengths, dtype=np.int64))
            expect(
                (some_starts == bounds[:-1]).all(), f"The offsets in {path.name} don't follow its lengths."
            )
            end = int(bounds[-1])
        for index, some in enumerate(_blocks(numbers)):
            in_order = some == index * _INDEX_ROWS_AT_ONCE + np.arange(len(some))
            expect(in_order.all(), f"The document index in {path.name} is out of order.")
    return "each index has the length and offset of every document"


def _blocks(array: StoredIds) -> Iterator[Ids]:
    return (array[start : start + _INDEX_ROWS_AT_ONCE] for start in range(0, len(array), _INDEX_ROWS_AT_ONCE))


def _nanochat(subject: Subject) -> str:
    """Check the parquet files. nanochat reads the text and our tools read the ids, so the two must agree."""
    *train, last = sorted(file.name for file in subject.path.glob("*.parquet"))
    splits = subject.contents.manifest["splits"]
    if "val" in splits:
        is_ordered = (train, [last]) == (splits["train"]["text_files"], splits["val"]["text_files"])
        expect(is_ordered, "Its last parquet file by name is not the whole validation part.")
    for part in _parts(subject):
        for name in part.entry["text_files"]:
            file = pq.read_metadata(subject.path / name)
            groups = min(_NANOCHAT_RANKS, file.num_rows)
            expect(file.num_row_groups >= groups, f"{name} has too few row groups for {groups} ranks.")
        listed = thread_map(
            partial(_encoded, subject.fast_tokenizer, subject.contents.manifest), _texts(subject, part)
        )
        stored = (batch.ids for batch in part.ids.batches())
        expect(fingerprint(listed) == fingerprint(stored), f"The text of {part.name} is not that of its ids.")
    return "each file has row groups for every rank, and the text of the ids in tokens/"


def _texts(subject: Subject, part: _ShardPart) -> Iterator[Texts]:
    for name in part.entry["text_files"]:
        with pq.ParquetFile(subject.path / name) as file:
            yield from (batch["text"] for batch in file.iter_batches(_TEXTS_AT_ONCE, columns=["text"]))


def _encoded(tokenizer: Tokenizer, manifest: dict[str, Any], texts: Texts) -> Ids:
    return tokenizer.encode(texts).delimited(manifest["delimiter_id"]).ids.astype(manifest["dtype"])


CHECKS = TOKEN_CHECKS | {
    "files": file_hashes,
    "shape": shape,
    "layout": file_layout,
    "delimiters": delimiters,
    "text": reads_as_text,
    "validation": validation_apart,
    "scored": leaks.within_scored,
    "other_sets": leaks.other_sets,
    "held_out": leaks.held_out_of_tokens,
    "domains": domains,
    "counts": counts,
}
