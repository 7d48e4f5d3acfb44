"""Train with rustbpe on a folder of parquet files, and print the pieces."""

import json
import sys
from itertools import chain

import rustbpe

from benchmarks.peers.gpt2 import text_batches
from corpusmill.bpe.tokenizer_json import byte_characters


def main(folder: str, size: str, pattern: str) -> None:
    tokenizer = rustbpe.Tokenizer()
    tokenizer.train_from_iterator(chain.from_iterable(text_batches(folder)), int(size), pattern=pattern)
    pieces = (bytes(piece).decode("latin-1") for piece, _ in tokenizer.get_mergeable_ranks())
    print(json.dumps([piece.translate(byte_characters()) for piece in pieces]))


if __name__ == "__main__":
    main(*sys.argv[1:])
