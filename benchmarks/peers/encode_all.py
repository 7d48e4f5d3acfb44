"""Encode a folder of parquet files: `TOOL FOLDER TOKENIZER OUTPUT`. Most tools need GPT-2's tokenizer.

The slow tools write tokens.bin, and print the seconds that they took after starting up.
"""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.peers.gpt2 import END, PATTERN, parquet_files, text_batches
from corpusmill.bpe.tokenizer_json import byte_characters

CORES = len(os.sched_getaffinity(0))


def with_tiktoken(folder: str, tokenizer: Path, output: Path) -> None:
    import tiktoken

    byte_of = {character: byte for byte, character in enumerate(byte_characters())}
    vocab = json.loads(tokenizer.read_bytes())["model"]["vocab"]
    ranks = {bytes(byte_of[c] for c in piece): token for piece, token in vocab.items() if token != END}
    encoding = tiktoken.Encoding("gpt2", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens={})
    start = time.perf_counter()
    with (output / "tokens.bin").open("wb") as file:
        for texts in text_batches(folder):
            for ids in encoding.encode_ordinary_batch(texts, num_threads=CORES):
                file.write(np.array([*ids, END], np.uint16).data)
    print(time.perf_counter() - start)


def with_tokenizers(folder: str, tokenizer: Path, output: Path) -> None:
    """Only the calls that encode are timed. It writes int32, with -1 after each document."""
    from tokenizers import Tokenizer

    encoder, seconds = Tokenizer.from_file(str(tokenizer)), 0.0
    encoder.encode_special_tokens = True
    with (output / "tokens.bin").open("wb") as file:
        for texts in text_batches(folder):
            start = time.perf_counter()
            encodings = encoder.encode_batch_fast(texts, add_special_tokens=False)
            seconds += time.perf_counter() - start
            file.writelines(np.array([*encoding.ids, -1], np.int32).data for encoding in encodings)
    print(seconds)


def with_datatrove(folder: str, tokenizer: Path, output: Path) -> None:
    from datatrove.executor import LocalPipelineExecutor
    from datatrove.pipeline.readers import ParquetReader
    from datatrove.pipeline.tokens import DocumentTokenizer

    encoder = DocumentTokenizer(
        str(output), tokenizer_name_or_path=str(tokenizer), eos_token="<|endoftext|>", shuffle_documents=False
    )
    # One task, whose `tokenizers` uses every core.
    pipeline = [ParquetReader(folder, glob_pattern="*.parquet", read_metadata=False), encoder]
    encoder.tokenizer.encode("")  # it loads on first use
    start = time.perf_counter()
    LocalPipelineExecutor(pipeline, logging_dir=str(output / "logs")).run()
    print(time.perf_counter() - start)
    next(output.glob("*.ds")).rename(output / "tokens.bin")


def with_gigatoken(folder: str, tokenizer: Path, _: Path) -> None:
    """Writes nothing, and prints the count of tokens with a delimiter for each document."""
    import gigatoken

    encoder = gigatoken.Tokenizer.from_json(
        json.dumps(json.loads(tokenizer.read_bytes()) | {"added_tokens": []})
    )
    rows = encoder.encode_files(gigatoken.ParquetFileSource([*parquet_files(folder)]))
    print(len(rows.layout.content) + len(rows))


if __name__ == "__main__":
    tool, folder, tokenizer, output = sys.argv[1:]
    Path(output).mkdir(exist_ok=True)
    globals()[f"with_{tool}"](folder, Path(tokenizer), Path(output))
