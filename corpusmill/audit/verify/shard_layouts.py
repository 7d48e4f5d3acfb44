"""What each trainer needs of its files, spelled out again apart from the code that writes them."""

import io
import pickle
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import xxhash

from corpusmill.audit.verify.outcome import Failed, expect
from corpusmill.audit.verify.scan import Scan, has_lengths
from corpusmill.audit.verify.subject import Check, Subject, expect_setting
from corpusmill.core.arrays import Ids, Texts
from corpusmill.core.parallel import thread_map
from corpusmill.corpora.stored import Stored
from corpusmill.outputs.artifacts import Split
from corpusmill.tokens.tokenizer import Tokenizer

_INDEX_HEADER = struct.Struct("<9sQBQQ")
_INDEX_ROWS_AT_ONCE = 1 << 20
_NANOCHAT_RANKS = 64
_TEXTS_AT_ONCE = 2048


@dataclass(frozen=True)
class Part:
    """A split, or the held-out documents of one source."""

    name: str  # as its files start: train, or held_out/web
    key: str  # dotted, of its entry in the manifest
    entry: dict[str, Any]
    ids: Split
    scan: Scan | None  # None where nothing says where its documents end


def parts_of(subject: Subject) -> Iterator[Part]:
    contents = subject.contents
    for name, ids in contents.splits.items():
        yield Part(name, f"splits.{name}", contents.manifest["splits"][name], ids, subject.scans[name])
    for name, ids in contents.held_out.items():
        entry = contents.manifest["held_out"][name]
        yield Part(f"held_out/{name}", f"held_out.{name}", entry, ids, subject.held_out_scans.get(name))


class _PlainValues(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise Failed(f"meta.pkl would run code ({module}.{name}).")


def _nanogpt(subject: Subject) -> str:
    manifest = subject.contents.manifest
    size, meta = (
        manifest["vocab_size"],
        _PlainValues(io.BytesIO((subject.path / "meta.pkl").read_bytes())).load(),
    )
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
    for part in parts_of(subject):
        for name, file in zip(part.entry["files"], part.ids.files, strict=True):
            header = np.fromfile(subject.path / name, "<i4", 256).tolist()
            expect(header == [20240520, 1, len(file)] + [0] * 253, f"The header of {name} doesn't fit it.")
            if name != part.entry["files"][-1] or len(file) > size:
                expect_setting(f"{subject.output.entry.key}.shard_tokens", size, len(file))
    return "each header has the magic number, the version and its file's token count"


def _megatron(subject: Subject) -> str:
    width = np.dtype(subject.contents.manifest["dtype"]).itemsize
    for part in parts_of(subject):
        path, count = (
            subject.path / f"{part.name}.idx",
            part.scan.rows if part.scan else part.entry["documents"],
        )
        with path.open("rb") as file:
            header = file.read(_INDEX_HEADER.size)
        expect(
            header == _INDEX_HEADER.pack(b"MMIDIDX", 1, 8 if width == 2 else 4, count, count + 1)
            and path.stat().st_size == len(header) + 20 * count + 8,
            f"The header or size of {path.name} is not that of {count:,} documents.",
        )
        lengths = Stored(path, np.dtype("<i4"), len(header), count)
        starts = Stored(path, np.dtype("<i8"), len(header) + 4 * count, count)
        numbers = Stored(path, np.dtype("<i8"), len(header) + 12 * count, count + 1)
        fits = part.scan is None or has_lengths(part.scan, _stretches(lengths))
        expect(fits, f"The lengths in {path.name} are not its documents'.")
        end = 0
        for some_lengths, some_starts in zip(_stretches(lengths), _stretches(starts), strict=True):
            bounds = end + width * np.append(0, np.cumsum(some_lengths, dtype=np.int64))
            expect(
                (some_starts == bounds[:-1]).all(), f"The offsets in {path.name} don't follow its lengths."
            )
            end = int(bounds[-1])
        for index, some in enumerate(_stretches(numbers)):
            in_order = some == index * _INDEX_ROWS_AT_ONCE + np.arange(len(some))
            expect(in_order.all(), f"The document index in {path.name} is out of order.")
    return "each index has the length and offset of every document"


def _stretches(array: Stored) -> Iterator[Ids]:
    return (array[start : start + _INDEX_ROWS_AT_ONCE] for start in range(0, len(array), _INDEX_ROWS_AT_ONCE))


def _nanochat(subject: Subject) -> str:
    """It reads the text, and our own tools read the ids, so the two must agree."""
    *train, last = sorted(file.name for file in subject.path.glob("*.parquet"))
    splits = subject.contents.manifest["splits"]
    if "val" in splits:
        is_ordered = (train, [last]) == (splits["train"]["text_files"], splits["val"]["text_files"])
        expect(is_ordered, "Its last parquet file by name is not the whole validation part.")
    for part in parts_of(subject):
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


def _texts(subject: Subject, part: Part) -> Iterator[Texts]:
    for name in part.entry["text_files"]:
        with pq.ParquetFile(subject.path / name) as file:
            yield from (batch["text"] for batch in file.iter_batches(_TEXTS_AT_ONCE, columns=["text"]))


def _encoded(tokenizer: Tokenizer, manifest: dict[str, Any], texts: Texts) -> Ids:
    return tokenizer.encode(texts).delimited(manifest["delimiter_id"]).ids.astype(manifest["dtype"])


def fingerprint(ids: Iterable[Ids]) -> bytes:
    """Of ids end to end, wherever they are cut."""
    hashed = xxhash.xxh3_128()
    for some in ids:
        hashed.update(some.data)
    return hashed.digest()


LAYOUTS: dict[str, Check] = {"nanogpt": _nanogpt, "llmc": _llmc, "megatron": _megatron, "nanochat": _nanochat}
