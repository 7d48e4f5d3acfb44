"""The token files of nanoGPT, llm.c and Megatron: a streaming writer for each. Little-endian."""

import pickle
import struct
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from corpusmill.core.arrays import Ragged, offsets_of

Format = Literal["nanogpt", "llmc", "megatron"]
Append = Callable[[Ragged], object]

LLMC_MAGIC = 20240520
LLMC_HEADER_BYTES = 1024
MEGATRON_MAGIC = b"MMIDIDX\0\0"
MEGATRON_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
MEGATRON_DTYPE_CODES = {"uint16": 8, "int32": 4}
_INDEX_ROWS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Layout:
    format: Format
    vocab_size: int
    shard_tokens: int

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype("<i4" if self.format == "megatron" and self.vocab_size >= 65500 else "<u2")

    @property
    def delimiter_first(self) -> bool:
        return self.format == "llmc"

    def writer(self, folder: Path, split: str) -> AbstractContextManager[Append]:
        """Yields a function that appends documents, already delimited and of `dtype`."""
        return {"nanogpt": _nanogpt, "llmc": _llmc, "megatron": _megatron}[self.format](self, folder, split)


@contextmanager
def _nanogpt(layout: Layout, folder: Path, split: str) -> Iterator[Append]:
    (folder / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": layout.vocab_size}, protocol=4))
    with (folder / f"{split}.bin").open("wb") as file:
        yield lambda documents: file.write(documents.ids.data)


@contextmanager
def _llmc(layout: Layout, folder: Path, split: str) -> Iterator[Append]:
    written = 0

    def append(documents: Ragged) -> None:
        nonlocal written
        rest = documents.ids
        while len(rest):
            index, filled = divmod(written, layout.shard_tokens)
            part, rest = np.split(rest, [layout.shard_tokens - filled])
            with (folder / f"{split}_{index:06d}.bin").open("r+b" if filled else "wb") as file:
                file.write(
                    struct.pack("<3i", LLMC_MAGIC, 1, filled + len(part)).ljust(LLMC_HEADER_BYTES, b"\0")
                )
                file.seek(LLMC_HEADER_BYTES + filled * part.itemsize)
                file.write(part.data)
            written += len(part)

    yield append


@contextmanager
def _megatron(layout: Layout, folder: Path, split: str) -> Iterator[Append]:
    """One sequence a document. The lengths go straight to the index, which is finished from them."""
    index_path = folder / f"{split}.idx"
    with (folder / f"{split}.bin").open("wb") as tokens, index_path.open("wb") as index:
        index.seek(MEGATRON_HEADER.size)
        yield lambda documents: (
            tokens.write(documents.ids.data),
            index.write(documents.lengths.astype("<i4").data),
        )
        index.flush()
        count = (index.tell() - MEGATRON_HEADER.size) // 4
        position = 0
        for start in range(0, count, _INDEX_ROWS_AT_ONCE):
            rows = min(_INDEX_ROWS_AT_ONCE, count - start)
            lengths = np.fromfile(index_path, "<i4", rows, offset=MEGATRON_HEADER.size + 4 * start)
            offsets = position + offsets_of(lengths) * layout.dtype.itemsize
            index.write(offsets[:-1].astype("<i8").data)
            position = int(offsets[-1])
        for start in range(0, count + 1, _INDEX_ROWS_AT_ONCE):
            index.write(np.arange(start, min(start + _INDEX_ROWS_AT_ONCE, count + 1), dtype="<i8").data)
        index.seek(0)
        index.write(
            MEGATRON_HEADER.pack(MEGATRON_MAGIC, 1, MEGATRON_DTYPE_CODES[layout.dtype.name], count, count + 1)
        )
