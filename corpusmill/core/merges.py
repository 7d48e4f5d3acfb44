"""Learn byte-level BPE merges with gigatoken, checked against `tokenizers`, which is also the fallback."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from corpusmill.core.errors import warn

Merge = tuple[bytes, bytes]

_SEPARATOR = b"\xff"  # never part of UTF-8
_SAMPLE_BYTES = 30_000
_SAMPLE_MERGES = 150


@cache
def byte_characters() -> list[str]:
    """What stands for each byte in a byte-level vocabulary: itself if visible, else U+0100 onwards."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    hidden = [byte for byte in range(256) if byte not in visible]
    return [chr(byte if byte in visible else 0x100 + hidden.index(byte)) for byte in range(256)]


def learn_merges(text: bytes | Sequence[Path], count: int) -> list[Merge]:
    """Up to `count` merges, as `BpeTrainer` learns them over GPT-2's word pattern.

    `text` is UTF-8, or parquet files with a `text` column, which are streamed. Once no pair is left,
    gigatoken goes on with pairs that never occur: the real merges end at the last one that encoding
    the text uses.
    """
    if count == 0:
        return []
    try:
        sample = _sample(text)
        expected = reference_merges(sample, _SAMPLE_MERGES)
        found = _fast_merges(_SEPARATOR.join(part.encode() for part in sample), _SAMPLE_MERGES)
        if found[: len(expected)] == expected:
            return _fast_merges(text, count)
        reason = "its merges differ from those of `tokenizers` on a sample"
    except Exception as error:  # it refuses in many ways
        reason = str(error).partition("\n")[0]
    warn(f"gigatoken can't be used ({reason}). Training with `tokenizers`, which is slower.")
    return reference_merges(_texts(text), count)


def reference_merges(texts: Iterable[str], count: int) -> list[Merge]:
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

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


def _fast_merges(text: bytes | Sequence[Path], count: int) -> list[Merge]:
    import gigatoken

    with _silenced():
        if isinstance(text, bytes):
            return gigatoken.train_bpe(text, 256 + count, [], separator=_SEPARATOR)[1]
        return gigatoken.train_bpe(gigatoken.ParquetFileSource(list(text)), 256 + count, [])[1]


def _texts(text: bytes | Sequence[Path], batch: int = 1024) -> Iterator[str]:
    if isinstance(text, bytes):
        yield text.decode()
        return
    import pyarrow.parquet as pq

    for file in text:
        for rows in pq.ParquetFile(file).iter_batches(batch, columns=["text"], use_threads=False):
            yield from rows["text"].to_pylist()


def _sample(text: bytes | Sequence[Path]) -> list[str]:
    if isinstance(text, bytes):
        return [text[:_SAMPLE_BYTES].decode(errors="ignore")]
    return [part[: _SAMPLE_BYTES // 16] for _, part in zip(range(16), _texts(text, 16), strict=False)]


@contextmanager
def _silenced() -> Iterator[None]:
    """gigatoken prints from compiled code as it trains, past `sys.stdout`."""
    sys.stdout.flush()
    sys.stderr.flush()
    saved = {stream: os.dup(stream) for stream in (1, 2)}
    with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        try:
            for stream in saved:
                os.dup2(nowhere.fileno(), stream)
            yield
        finally:
            for stream, original in saved.items():
                os.dup2(original, stream)
                os.close(original)
