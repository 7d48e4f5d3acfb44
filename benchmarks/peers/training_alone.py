"""Time `BpeTrainer`'s training, without start-up or reading, and print the seconds and the merges.

A split's name learns a byte-level BPE from a snapshot. `letters` learns from a file of words already folded.
"""

import json
import sys
import time
from pathlib import Path
from string import ascii_lowercase

import pyarrow.parquet as pq
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from corpusmill.tokens.train import pre_tokenizer


def main(kind: str, path: str, size: str) -> None:
    tokenizer = Tokenizer(models.BPE())
    if kind == "letters":
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        alphabet, texts = list(ascii_lowercase), Path(path).read_text().split("\n")
    else:
        tokenizer.pre_tokenizer = pre_tokenizer(kind)
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        texts = pq.read_table(path, columns=["text"])["text"].to_pylist()
    trainer = trainers.BpeTrainer(
        vocab_size=int(size),
        min_frequency=2 if kind == "letters" else 0,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    start = time.perf_counter()
    tokenizer.train_from_iterator(texts, trainer)
    seconds = time.perf_counter() - start
    print(json.dumps({"seconds": seconds, "merges": json.loads(tokenizer.to_str())["model"]["merges"]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
