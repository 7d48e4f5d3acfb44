"""Mix snapshots with `datasets` and encode them: `TOKENIZER TOKENS FOLDER=WEIGHT...`.

It prints the tokens that it wrote and the seconds that it took, without its imports.
"""

import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from datasets import Dataset, interleave_datasets
from transformers import AutoTokenizer

from benchmarks.peers.gpt2 import END, parquet_files

_BYTES_PER_TOKEN = 5  # more than English has, so that it loads enough of each source


def first_documents(folder: str, text_bytes: float) -> Dataset:
    tables: list[pa.Table] = []
    for file in parquet_files(folder):
        if sum(table.nbytes for table in tables) < text_bytes:
            tables.append(pq.read_table(file, columns=["text"]))
    return Dataset(pa.concat_tables(tables), fingerprint=str(len(tables)))


def main(path: str, budget: int, weights: dict[str, float]) -> None:
    tokenizer = AutoTokenizer.from_pretrained(path)
    start, written = time.perf_counter(), 0
    sources = [
        first_documents(folder, budget * weight * _BYTES_PER_TOKEN) for folder, weight in weights.items()
    ]
    shuffled = [source.shuffle(seed=42) for source in sources]
    mixed = interleave_datasets(shuffled, list(weights.values()), seed=42, stopping_strategy="all_exhausted")
    with Path("interleaved.bin").open("wb") as file:
        for batch in mixed.iter(1000):
            for ids in tokenizer(batch["text"], return_attention_mask=False)["input_ids"]:
                file.write(np.array([*ids, END], np.uint16).data)
                written += len(ids) + 1
            if written >= budget:
                break
    print(written, time.perf_counter() - start)


if __name__ == "__main__":
    pairs = (argument.split("=") for argument in sys.argv[3:])
    main(sys.argv[1], int(sys.argv[2]), {folder: float(weight) for folder, weight in pairs})
