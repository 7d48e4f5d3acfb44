"""Many short documents, where the cost of a document counts for more than the cost of its text."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.inputs import Inputs
from corpusmill.core.files import atomic_file

WORDS = 20


def short_texts(inputs: Inputs, count: int) -> Path:
    """A parquet file of random words of the user's text. Every fifth is an earlier one but for a word."""
    path = inputs.work / f"short-{count}.parquet"
    if not path.exists():
        text = " ".join(pq.read_table(inputs.text(26))["text"].to_pylist()[:200])
        words, chance = np.array(sorted(set(text.split())), object), np.random.default_rng(0)
        chosen = chance.integers(len(words), size=(count, WORDS))
        copies = np.arange(4, count, 5)
        chosen[copies, :-1] = chosen[chance.integers(copies), :-1]
        table = pa.table({"text": [" ".join(words[row]) for row in chosen]})
        with atomic_file(path) as file:
            pq.write_table(table, file, row_group_size=1000)
    return path
