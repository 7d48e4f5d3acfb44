"""llm.c and modded-nanogpt: files of `shard_tokens` ids after a header. A document may span two."""

import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from corpusmill.corpora.shard_formats.record import (
    Files,
    Layout,
    Manifest,
    Parts,
    ShardFormat,
    missing_validation,
)

_MAGIC = 20240520
_HEADER_BYTES = 1024
_BATCH_TOKENS = 1 << 19  # of one step in llm.c's GPT-2 runs
_GPT2_SIZE = 50257
_MODDED_PREFIX = "fineweb"
_MODDED_VALIDATION_TOKENS = 10_485_761


def _write(layout: Layout, folder: Path, name: str, parts: Parts) -> Files:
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
                file.write(struct.pack("<3i", _MAGIC, 1, filled + len(ids)).ljust(_HEADER_BYTES, b"\0"))
                file.seek(_HEADER_BYTES + filled * ids.itemsize)
                file.write(ids.data)
            filled = (filled + len(ids)) % layout.shard_tokens
            del ids
        del part, rest
    return {"files": files}


def _warnings(layout: Layout, manifest: Manifest, setting: str) -> Iterator[str]:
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


FORMAT = ShardFormat(write=_write, delimiter_first=True, header_bytes=_HEADER_BYTES, warnings=_warnings)
