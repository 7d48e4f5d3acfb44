"""Learn byte-level BPE merges with gigatoken, checked against `tokenizers`, which is also the fallback."""

import json
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from corpusmill.core.arrays import Ragged, text_buffers
from corpusmill.core.byte_level import byte_characters
from corpusmill.core.errors import warn
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import Piece, Snapshot

Merge = tuple[bytes, bytes]

IN_MEMORY_PIECES = 16  # gigatoken trains faster from memory; more text than this is streamed from disk
_SEPARATOR = b"\xff"  # never part of UTF-8
_SAMPLE_CHARACTERS = 1000
_SAMPLE_MERGES = 150


def learn_merges(text: Snapshot, count: int) -> list[Merge]:
    """Up to `count` merges, as `BpeTrainer` learns them over GPT-2's word pattern.

    Once no pair is left, gigatoken goes on with pairs that never occur. So the real merges end with
    the last one that encoding the text uses.
    """
    sample = [document[:_SAMPLE_CHARACTERS] for document in text.sample(24)]
    try:
        expected = _reference_merges(sample, _SAMPLE_MERGES)
        found = _fast_merges(_SEPARATOR.join(map(str.encode, sample)), _SAMPLE_MERGES)
        if found[: len(expected)] == expected:
            with _training_input(text) as source:
                return _fast_merges(source, count)
        reason = "its merges differ from those of `tokenizers` on a sample"
    except (RuntimeError, ValueError, TypeError, ImportError) as error:
        reason = str(error).partition("\n")[0]
    warn(f"gigatoken can't be used ({reason}). Training with `tokenizers`, which is slower.")
    return _reference_merges(
        (document for piece in text.pieces for document in piece.texts().to_pylist()), count
    )


def _reference_merges(texts: Iterable[str], count: int) -> list[Merge]:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = trainers.BpeTrainer(
        vocab_size=256 + count, initial_alphabet=byte_characters(), show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    byte_of = {character: byte for byte, character in enumerate(byte_characters())}
    return [
        (bytes(map(byte_of.__getitem__, left)), bytes(map(byte_of.__getitem__, right)))
        for left, right in json.loads(tokenizer.to_str())["model"]["merges"]
    ]


def _fast_merges(source: Any, count: int) -> list[Merge]:
    import gigatoken

    separator = _SEPARATOR if isinstance(source, bytes) else None
    with _silenced():
        _, merges = gigatoken.train_bpe(source, 256 + count, [], separator=separator)
    # A real merge always makes a new piece. Past the end of the pairs, a repeat would outrank it.
    pieces = set()
    for index, (left, right) in enumerate(merges):
        if left + right in pieces:
            return merges[:index]
        pieces.add(left + right)
    return merges


@contextmanager
def _training_input(text: Snapshot) -> Iterator[Any]:
    import gigatoken

    if len(text.pieces) <= IN_MEMORY_PIECES:
        yield b"".join(thread_map(_separated, text.pieces))
        return
    with tempfile.TemporaryDirectory() as scratch:
        # The last piece may be cut short, so it gets a file of its own.
        last = Path(scratch) / "last.parquet"
        pq.write_table(text.pieces[-1].read(["text"]), last, compression="none", use_dictionary=False)
        yield gigatoken.ParquetFileSource([*(piece.path for piece in text.pieces[:-1]), last])


def _separated(piece: Piece) -> memoryview:
    return np.asarray(Ragged(*text_buffers(piece.texts())).delimited(_SEPARATOR[0]).ids).data


@contextmanager
def _silenced() -> Iterator[None]:
    """gigatoken prints from compiled code as it trains, past `sys.stdout`."""
    sys.stdout.flush()
    sys.stderr.flush()
    saved = {stream: os.dup(stream) for stream in (1, 2)}
    with Path(os.devnull).open("wb") as nowhere:
        try:
            for stream in saved:
                os.dup2(nowhere.fileno(), stream)
            yield
        finally:
            for stream, original in saved.items():
                os.dup2(original, stream)
                os.close(original)
