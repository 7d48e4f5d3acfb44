"""Learn byte-level BPE merges with gigatoken, checked against `tokenizers`, which is also the fallback."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from subprocess import DEVNULL

import pyarrow.parquet as pq
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from corpusmill.core.arrays import Ragged, Texts, text_buffers
from corpusmill.core.byte_level import byte_characters
from corpusmill.core.errors import warn
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import Piece, Snapshot

Merge = tuple[bytes, bytes]
Finish = Callable[[], list[Merge]]  # waits for a running trainer

IN_MEMORY_PIECES = 16  # gigatoken trains faster from memory; more text than this is streamed from disk
_SEPARATOR = 0xFF  # never part of UTF-8
_SAMPLE_CHARACTERS = 1000
_SAMPLE_MERGES = 150
# Merging reads memory at random, which huge pages make faster. Other C libraries ignore this.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def learn_merges(text: Snapshot, count: int, meanwhile: Callable[[], object] = lambda: None) -> list[Merge]:
    """Up to `count` merges, as `BpeTrainer` learns them over GPT-2's word pattern.

    Once no pair is left, gigatoken goes on with pairs that never occur. So the real merges end with
    the last one that encoding the text uses. Merging leaves cores idle, so `meanwhile` is called beside it.
    """
    try:
        with _start_training_on(text, count) as finish:
            meanwhile()
            if _trainers_agree_on_sample(text):
                return finish()
        reason = "its merges differ from those of `tokenizers` on a sample"
    except subprocess.CalledProcessError as error:
        reason = f"its trainer ended with status {error.returncode}"
    warn(f"gigatoken can't be used ({reason}). Training with `tokenizers`, which is slower.")
    documents = (document for piece in text.pieces for document in piece.texts().to_pylist())
    return _reference_merges(documents, count)


def _trainers_agree_on_sample(text: Snapshot) -> bool:
    sample = [document[:_SAMPLE_CHARACTERS] for document in text.sample(24)]
    with _start_training(_SAMPLE_MERGES, batches=[sample]) as finish:
        expected = _reference_merges(sample, _SAMPLE_MERGES)
        return finish()[: len(expected)] == expected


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


@contextmanager
def _start_training_on(text: Snapshot, count: int) -> Iterator[Finish]:
    if len(text.pieces) <= IN_MEMORY_PIECES:
        with _start_training(count, batches=thread_map(Piece.texts, text.pieces)) as finish:
            yield finish
        return
    with tempfile.TemporaryDirectory() as scratch:
        # The last piece may be cut short, so it gets a file of its own.
        last = Path(scratch) / "last.parquet"
        pq.write_table(text.pieces[-1].read(["text"]), last, compression="none", use_dictionary=False)
        with _start_training(count, files=[*(piece.path for piece in text.pieces[:-1]), last]) as finish:
            yield finish


@contextmanager
def _start_training(
    count: int, *, batches: Iterable[Texts] = (), files: Sequence[Path] = ()
) -> Iterator[Finish]:
    """Run gigatoken's trainer, and stop it on leaving the block."""
    with tempfile.TemporaryDirectory() as scratch:
        text, output = Path(scratch) / "text", Path(scratch) / "merges.json"
        with text.open("wb") as file:
            for batch in batches:
                file.write(Ragged(*text_buffers(batch)).delimited(_SEPARATOR).ids.data)
        script = Path(__file__).with_name("train_process.py")
        command: list[str | Path] = [sys.executable, "-P", script, output, str(count), *(files or [text])]
        environment = _HUGE_PAGES | dict(os.environ)
        with subprocess.Popen(command, env=environment, stdout=DEVNULL, stderr=DEVNULL) as trainer:
            try:
                yield lambda: _wait_for_merges(trainer, output)
            finally:
                trainer.kill()


def _wait_for_merges(trainer: subprocess.Popen[bytes], output: Path) -> list[Merge]:
    if trainer.wait():
        raise subprocess.CalledProcessError(trainer.returncode, trainer.args)
    pairs = json.loads(output.read_bytes())
    merges: dict[bytes, Merge] = {}
    for left, right in (map(bytes.fromhex, pair) for pair in pairs):
        # A real merge always makes a new piece. Past the end of the pairs, a repeat would outrank it.
        if left + right in merges:
            break
        merges[left + right] = left, right
    return list(merges.values())
