"""Megatron: bare ids, and an index with one sequence for each document."""

import struct
from pathlib import Path

import numpy as np

from corpusmill.core.arrays import offsets_of
from corpusmill.corpora.shard_formats.record import Files, Layout, Parts, ShardFormat

_MAGIC = b"MMIDIDX\0\0"
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
_DTYPE_CODES = {"uint16": 8, "int32": 4}
_INDEX_ROWS_AT_ONCE = 1 << 20


def _write(layout: Layout, folder: Path, name: str, parts: Parts) -> Files:
    """The lengths go straight to the index, which is finished from them."""
    index_path, dtype = folder / f"{name}.idx", FORMAT.dtype(layout.vocab_size)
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
        index.write(_HEADER.pack(_MAGIC, 1, _DTYPE_CODES[dtype.name], count, count + 1))
    return {"files": [f"{name}.bin"]}


FORMAT = ShardFormat(write=_write, int32_from=65500)
