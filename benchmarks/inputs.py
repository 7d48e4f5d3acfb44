"""Benchmark input of any size, made from the text that the user names."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.harness import ROOT, project, stage
from benchmarks.new_words import measure_growth, with_new_words
from corpusmill.core.arrays import as_text_array, random_numbers, text_buffers
from corpusmill.core.files import atomic_file, atomic_folder, require
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import Snapshot, open_snapshot

GPT2 = "data/pretrained/gpt2"
_FILE_BYTES = 100_000_000


@dataclass(frozen=True)
class Inputs:
    work: Path  # scratch space; inputs made here are used again
    data: Path  # the user's text, in any format that `ingest` reads
    chats: Path  # likewise, chats
    scale: float = 1.0  # multiplies every size
    pages: Path | None = None  # parquet files with `url`, `html` and `gold`, the main text
    languages: Path | None = None  # a parquet file with `text` and `language`
    labelled: Path | None = None  # parquet files with `text` and `score`
    domains: Path | None = None  # a parquet file of `text` for each kind of text
    pool: Path | None = None  # text to select from
    targets: Path | None = None  # a folder for each set of targets, with a parquet file of `text` for each
    others: Path | None = None  # a parquet file of `text` for each kind that is no target
    pairs: Path | None = None  # a parquet file with `choices`, a grammatical sentence and one that is not

    def text(self, megabytes: float) -> Path:
        """A folder of parquet files with a `text` column: the user's documents, then altered copies."""
        wanted = int(megabytes * self.scale * 1e6)
        folder = self.work / f"text-{wanted}"
        if not folder.exists():
            with atomic_folder(folder) as unfinished:
                self._write(unfinished, wanted)
        return folder

    def json_lines(self, megabytes: float) -> Path:
        """One plain JSON Lines file with the documents of `text(megabytes)`."""
        text = self.text(megabytes)
        path = text.with_suffix(".jsonl")
        if not path.exists():
            with atomic_file(path) as file:
                for part in sorted(text.iterdir()):
                    rows = pq.ParquetFile(part).read().to_pylist()
                    file.writelines(orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE) for row in rows)
        return path

    def snapshot(self, megabytes: float) -> Path:
        """A project whose source `speeches` is a snapshot of `text(megabytes)`."""
        text = self.text(megabytes)
        folder = project(self.work / f"project-{text.name}", {"sources.local.speeches": {"path": str(text)}})
        if not (folder / "data/raw/speeches").exists():
            stage(folder, "ingest", "speeches")
        shutil.copytree(require(ROOT / GPT2), folder / GPT2, dirs_exist_ok=True)
        return folder

    def _write(self, folder: Path, wanted: int) -> None:
        seed = project(self.work / "seed", {"sources.local.speeches": {"path": str(self.data)}})
        stage(seed, "ingest", "speeches")
        held: list[pa.Array] = []
        written = 0
        for index, texts in enumerate(_endless_text(open_snapshot(seed / "data/raw/speeches"))):
            ends = text_buffers(texts)[1][1:] + written
            held.append(texts.slice(0, int(np.searchsorted(ends, wanted)) + 1))
            written = int(ends[-1])
            if written >= wanted or sum(part.nbytes for part in held) >= _FILE_BYTES:
                table = pa.table({"text": pa.concat_arrays(held).cast(pa.string())})
                pq.write_table(
                    table, folder / f"{index:06d}.parquet", compression="zstd", row_group_size=1000
                )
                held = []
            if written >= wanted:
                return


def _endless_text(seed: Snapshot) -> Iterator[pa.Array]:
    """The seed's pieces, and then copies of them with new words and new n-grams."""
    yield from (piece.texts() for piece in seed.pieces)
    pieces = [piece.texts() for piece in seed.pieces]
    growth = measure_growth(pieces)

    def copied(index: int) -> pa.Array:
        copy, piece = divmod(index, len(pieces))
        return reorder_words(with_new_words(pieces[piece], copy, growth), copy)

    yield from thread_map(copied, count(len(pieces)))


def reorder_words(texts: pa.Array, copy: int) -> pa.Array:
    """Each text's words in another order: new n-grams, the same word frequencies. Copy 0 is unchanged."""
    if copy == 0:
        return texts
    words = pc.split_pattern(texts, " ")
    offsets = np.asarray(words.offsets)
    text_of_word = np.repeat(np.arange(len(texts), dtype=np.uint64), np.diff(offsets))
    keys = text_of_word << np.uint64(32) | random_numbers(copy, "words", offsets[-1]) >> np.uint64(32)
    shuffled = pa.LargeListArray.from_arrays(offsets, words.values.take(np.argsort(keys)))
    return pc.binary_join(shuffled, as_text_array([" "])[0])
