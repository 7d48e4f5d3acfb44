"""TRL's best-fit decreasing on examples of the given lengths. Prints the number of rows."""

import sys

import numpy as np
import pyarrow as pa
from datasets import Dataset
from trl.data_utils import pack_dataset


def main(lengths_file: str, capacity: str) -> None:
    offsets = np.concatenate([[0], np.cumsum(np.load(lengths_file))]).astype(np.int32)
    examples = pa.ListArray.from_arrays(offsets, np.zeros(offsets[-1], np.int8))
    dataset = Dataset(pa.table({"input_ids": examples}), fingerprint="lengths")
    # All in one batch, which is its best case: by default it packs each 1,000 examples apart.
    print(len(pack_dataset(dataset, int(capacity), "bfd", map_kwargs={"batch_size": None})))


if __name__ == "__main__":
    main(*sys.argv[1:])
