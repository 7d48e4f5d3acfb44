"""Checks of trainer shards. The layouts are spelled out again here, apart from the code that writes them."""

import pickletools
import struct
from collections.abc import Iterator

import numpy as np

from corpusmill.audit.verify import tokens
from corpusmill.audit.verify.scan import has_lengths
from corpusmill.audit.verify.subject import Check, Subject, compare, expect, expect_setting
from corpusmill.audit.verify.text import reads_as_text
from corpusmill.core.arrays import Ids
from corpusmill.outputs.stored import Stored
from corpusmill.project.kinds.shards import ShardSettings

_INDEX_HEADER = struct.Struct("<9sQBQQ")
_INDEX_ROWS_AT_ONCE = 1 << 20


def shape(subject: Subject) -> str:
    manifest, settings = subject.contents.manifest, _settings(subject)
    expect_setting(f"shards.{subject.path.name}.format", settings.format, manifest["format"])
    expect_setting(f"shards.{subject.path.name}.source", settings.source, manifest["source"])
    is_wide = settings.format == "megatron" and manifest["vocab_size"] >= 65500
    tokens.expect_dtype(subject, "int32" if is_wide else "uint16")
    listed = {name for about in manifest["splits"].values() for name in about["files"]}
    # Trainers take every file that matches a pattern.
    strays = sorted({file.name for file in subject.path.glob("*.bin")} - listed)
    expect(not strays, f"It holds files that its manifest doesn't list: {', '.join(strays[:5])}.")
    expect(bool(settings.validation_tokens) == ("val" in manifest["splits"]), "Its splits are not as set.")
    return f"{len(listed)} {settings.format} files of {manifest['dtype']} ids"


def layout(subject: Subject) -> str:
    check = {"nanogpt": _nanogpt, "llmc": _llmc, "megatron": _megatron}[subject.contents.manifest["format"]]
    return check(subject)


def _nanogpt(subject: Subject) -> str:
    size = subject.contents.manifest["vocab_size"]
    # Read as opcodes: loading a pickle would run whatever it holds.
    steps = list(pickletools.genops((subject.path / "meta.pkl").read_bytes()))
    values = [value for step, value, _ in steps if step.stack_after and value is not None]
    runs_code = any("GLOBAL" in step.name or step.name == "INST" for step, _, _ in steps)
    expect(
        values[:2] == ["vocab_size", size] and not runs_code, f"meta.pkl is not just the vocab_size {size}."
    )
    return f"meta.pkl has the vocab_size {size}"


def _llmc(subject: Subject) -> str:
    size = _settings(subject).shard_tokens
    for split, about in subject.contents.manifest["splits"].items():
        for name, file in zip(about["files"], subject.contents.splits[split].files, strict=True):
            header = np.fromfile(subject.path / name, "<i4", 256).tolist()
            expect(header == [20240520, 1, len(file)] + [0] * 253, f"The header of {name} doesn't fit it.")
            if name != about["files"][-1] or len(file) > size:
                expect_setting(f"shards.{subject.path.name}.shard_tokens", size, len(file))
    return "each header has the magic number, the version and its file's token count"


def _megatron(subject: Subject) -> str:
    width = np.dtype(subject.contents.manifest["dtype"]).itemsize
    for split, found in subject.scans.items():
        path, count = subject.path / f"{split}.idx", found.rows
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
        expect(has_lengths(found, _parts(lengths)), f"The lengths in {path.name} are not its documents'.")
        end = 0
        for some_lengths, some_starts in zip(_parts(lengths), _parts(starts), strict=True):
            bounds = end + width * np.append(0, np.cumsum(some_lengths, dtype=np.int64))
            expect(
                (some_starts == bounds[:-1]).all(), f"The offsets in {path.name} don't follow its lengths."
            )
            end = int(bounds[-1])
        for index, part in enumerate(_parts(numbers)):
            in_order = part == index * _INDEX_ROWS_AT_ONCE + np.arange(len(part))
            expect(in_order.all(), f"The document index in {path.name} is out of order.")
    return "each index has the length and offset of every document"


def _parts(array: Stored) -> Iterator[Ids]:
    return (array[start : start + _INDEX_ROWS_AT_ONCE] for start in range(0, len(array), _INDEX_ROWS_AT_ONCE))


def delimiters(subject: Subject) -> str:
    token = subject.delimiter
    if subject.tokenizer_path.exists():
        eos = subject.tokenizer.eos_id
        expect(token == eos, f"Its delimiter is {token}, but the tokenizer's end-of-text id is {eos}.")
    for name, split in subject.contents.splits.items():
        position, edge = (0, "start") if split.delimiter_first else (len(split) - 1, "end")
        expect(
            len(split) and split.read(position, position + 1)[0] == token,
            f"{name} doesn't {edge} with {token}.",
        )
    return f"{token} marks each of {sum(found.rows for found in subject.scans.values()):,} documents"


def counts(subject: Subject) -> str:
    found = {"kept": sum(scan.rows for scan in subject.scans.values())}
    for name, split in subject.contents.splits.items():
        found |= {f"splits.{name}.documents": subject.scans[name].rows, f"splits.{name}.tokens": len(split)}
        setting = "train_tokens" if name == "train" else "validation_tokens"
        budget = getattr(_settings(subject), setting) or 0
        expect(len(split) >= budget, f"{name} has {len(split):,} tokens, but {setting} is {budget:,}.")
    if subject.tokenizer_path.exists():
        found["vocab_size"] = subject.tokenizer.vocab_size
    compare(subject.path / "shards.json", subject.contents.manifest, found)
    return compare(subject.metrics_path, subject.metrics, found)


def _settings(subject: Subject) -> ShardSettings:
    return subject.params.shards[subject.path.name]


CHECKS: dict[str, Check] = {
    "intact": tokens.intact,
    "shape": shape,
    "layout": layout,
    "tokenizer": tokens.tokenizer,
    "ids": tokens.ids,
    "delimiters": delimiters,
    "text": reads_as_text,
    "validation": tokens.validation,
    "origins": tokens.origins,
    "counts": counts,
}
