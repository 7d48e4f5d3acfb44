"""Learn byte-level BPE merges with gigatoken, checked against `tokenizers`, which is also the fallback.

gigatoken's trainer knows GPT-2's word pattern only, so the other splits are left to `tokenizers`.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from subprocess import DEVNULL

import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer, models, trainers

from corpusmill.core import janitor
from corpusmill.core.arrays import Ragged, Texts, text_buffers
from corpusmill.core.byte_level import byte_characters
from corpusmill.core.errors import warn
from corpusmill.core.long_words import warn_of_cut_words
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import Piece, Snapshot
from corpusmill.tokens.splits import pre_tokenizer
from corpusmill.tokens.training_text import TrainingText, training_text

Merge = tuple[bytes, bytes]
Finish = Callable[[], list[Merge]]  # waits for a running trainer

IN_MEMORY_PIECES = 16  # gigatoken trains faster from memory; more text than this is streamed from disk
_SEPARATOR = 0xFF  # never part of UTF-8
_SAMPLE_CHARACTERS = 1000
_SAMPLE_MERGES = 150
_MANY_MARKS = 0.02  # of the characters; Hindi has about 0.3
# Merging reads memory at random, which huge pages make faster. Other C libraries ignore this.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def learn_merges(
    text: Snapshot, count: int, meanwhile: Callable[[], object] = lambda: None, *, split: str = "gpt2"
) -> list[Merge]:
    """Up to `count` merges, as `BpeTrainer` learns them over the words of `split`.

    Once no pair is left, gigatoken goes on with pairs that never occur. So the real merges end with
    the last one that encoding the text uses. Merging leaves cores idle, so `meanwhile` is called beside it.
    """
    reading = _Reading(text, split)
    merges = _fast_merges(reading, count, meanwhile) if split == "gpt2" else None
    if merges is None:
        reading = _Reading(text, split)
        documents = (document for _, read in reading for document in read.texts.to_pylist())
        merges = _reference_merges(documents, count, split)
    warn_of_cut_words("tokenizer", reading.cut_words)
    if split != "o200k" and (share := reading.marked_documents / len(text)) > _MANY_MARKS:
        warn(
            f"params.yaml: tokenizer.split is {split}, which never joins a letter to a vowel sign or another "
            f"combining mark, and those are about {share:.0%} of this text. Set tokenizer.split to o200k."
        )
    return merges


@dataclass
class _Reading:
    """One pass over the text, and what it has found so far."""

    text: Snapshot
    split: str
    cut_words: int = field(default=0, init=False)
    marked_documents: float = field(default=0, init=False)  # documents, times their share of marks
    has_disputed: bool = field(default=False, init=False)

    def __iter__(self) -> Iterator[tuple[Piece, TrainingText]]:
        pieces = self.text.pieces
        for piece, read in zip(pieces, thread_map(partial(training_text, self.split), pieces), strict=True):
            self.cut_words += read.cut_words
            self.marked_documents += read.mark_share * piece.documents
            self.has_disputed |= read.has_disputed
            yield piece, read


def _fast_merges(reading: _Reading, count: int, meanwhile: Callable[[], object]) -> list[Merge] | None:
    try:
        with _start_training_on(reading, count) as finish:
            if reading.has_disputed:
                reason = "the text has letters that are new in Unicode 17, which it splits in another way"
            else:
                meanwhile()
                if _trainers_agree_on_sample(reading.text):
                    return finish()
                reason = "its merges differ from those of `tokenizers` on a sample"
    except subprocess.CalledProcessError as error:
        reason = f"its trainer ended with status {error.returncode}"
    warn(f"gigatoken can't be used ({reason}). Training with `tokenizers`, which is slower.")
    return None


def _trainers_agree_on_sample(text: Snapshot) -> bool:
    sample = [document[:_SAMPLE_CHARACTERS] for document in text.sample(24)]
    with _start_training(_SAMPLE_MERGES, batches=[sample]) as finish:
        expected = _reference_merges(sample, _SAMPLE_MERGES, "gpt2")
        return finish()[: len(expected)] == expected


def _reference_merges(texts: Iterable[str], count: int, split: str) -> list[Merge]:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer(split)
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
def _start_training_on(reading: _Reading, count: int) -> Iterator[Finish]:
    if len(reading.text.pieces) <= IN_MEMORY_PIECES:
        with _start_training(count, batches=(read.texts for _, read in reading)) as finish:
            yield finish
        return
    with tempfile.TemporaryDirectory() as scratch:
        files = []
        for piece, read in reading:
            if not read.cut_words and pq.read_metadata(piece.path).num_rows == piece.documents:
                files.append(piece.path)
            else:  # its file holds more than is to be read
                files.append(Path(scratch) / piece.path.name)
                table = pa.Table.from_arrays([read.texts], ["text"])
                pq.write_table(table, files[-1], compression="zstd", use_dictionary=False)
        with _start_training(count, files=files) as finish:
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
        with (
            subprocess.Popen(command, env=environment, stdout=DEVNULL, stderr=DEVNULL) as trainer,
            janitor.watching(trainer.pid),
        ):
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
