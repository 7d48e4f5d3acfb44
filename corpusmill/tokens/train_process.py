"""Run gigatoken's trainer: `python train_process.py OUTPUT COUNT FILE...`.

It has a process of its own because it prints as it goes, and holds the GIL, and so Ctrl-C, until it
is done. The files are parquet, or one of documents with the byte 0xFF after each.
"""

import json
import sys
from pathlib import Path

import gigatoken


def main(output: str, count: str, *files: str) -> None:
    size = 256 + int(count)
    if files[0].endswith(".parquet"):
        _, merges = gigatoken.train_bpe(gigatoken.ParquetFileSource([*files]), size, [])
    else:
        _, merges = gigatoken.train_bpe(Path(files[0]), size, [], separator=b"\xff")
    Path(output).write_text(json.dumps([[left.hex(), right.hex()] for left, right in merges]))


if __name__ == "__main__":
    main(*sys.argv[1:])
