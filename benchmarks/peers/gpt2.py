"""What the peers need to read parquet and to split and spell text as GPT-2 does."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow.parquet as pq

PATTERN = r"""'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"""
END = 50256


def parquet_files(folder: str) -> list[Path]:
    return sorted(Path(folder).glob("*.parquet"))


def text_batches(folder: str) -> Iterator[list[str]]:
    for file in parquet_files(folder):
        for batch in pq.ParquetFile(file).iter_batches(1000, columns=["text"]):
            yield batch["text"].to_pylist()
