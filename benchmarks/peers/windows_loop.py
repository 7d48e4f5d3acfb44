"""The usual script for windows: a `transformers` tokenizer called on each document.

It does the first documents only, and prints the seconds that its loop took.
"""

import sys
import time
from itertools import chain, islice

import numpy as np
from transformers import AutoTokenizer

from benchmarks.peers.gpt2 import END, text_batches


def main(folder: str, tokenizer_folder: str, documents: str, output: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_folder)
    start, rows = time.perf_counter(), []
    for text in islice(chain.from_iterable(text_batches(folder)), int(documents)):
        ids = tokenizer(text, split_special_tokens=True, verbose=False)["input_ids"]
        if len(ids) >= 127:
            rows.append([END, *ids[:127]])
    print(time.perf_counter() - start)
    np.save(output, np.array(rows, np.int32))


if __name__ == "__main__":
    main(*sys.argv[1:])
