"""The text of the experiments: a pool to train on, and documents of each domain kept out of it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from corpusmill.core.arrays import as_text_array, permutation
from corpusmill.core.documents import Tally, documents
from corpusmill.core.files import atomic_folder, require
from corpusmill.core.snapshots import Snapshot, open_snapshot, write_snapshot
from corpusmill.evaluate.probe import DOCUMENT_CHARACTERS
from corpusmill.matching.leaks import LeakCheck

DOMAINS = ("web", "books", "code", "encyclopedia", "forum", "science")
KEPT_OUT = 100  # documents of each domain in `test`, and as many in `examples`
# Each part of the pool: its files under the data folder, and the column with its text.
_PARTS = {
    "web": ("web/*.parquet", "text"),
    **{name: (f"domains/{name}.parquet", "text") for name in DOMAINS[1:]},
    "languages": ("languages.parquet", "text"),
    "labelled": ("labelled/*.parquet", "text"),
    "pages": ("pages/*.parquet", "gold"),
}


@dataclass(frozen=True)
class Texts:
    folder: Path

    def path(self, name: str) -> Path:
        """`pool`, a part of it, `DOMAIN_test` (what the transformer is judged on) or `DOMAIN_examples`."""
        return self.folder / f"{name}.parquet"

    def read(self, name: str) -> list[str]:
        texts: list[str] = pq.read_table(self.path(name))["text"].to_pylist()
        return texts


def prepare_texts(data: Path, folder: Path) -> Texts:
    if folder.exists():
        return Texts(folder)
    sets = {name: _read(require(data), *where) for name, where in _PARTS.items()}
    for name in DOMAINS:
        sets[f"{name}_test"] = [text[:DOCUMENT_CHARACTERS] for text in sets[name][:KEPT_OUT]]
        sets[f"{name}_examples"] = sets[name][KEPT_OUT : 2 * KEPT_OUT]
        sets[name] = sets[name][2 * KEPT_OUT :]
    leaks = LeakCheck.against([text for name in DOMAINS for text in sets[f"{name}_test"]])
    for name in _PARTS:
        sets[name] = list(compress(sets[name], ~leaks.overlaps(sets[name])))
    sets["pool"] = shuffled([text for name in _PARTS for text in sets[name]], "pool")
    with atomic_folder(folder) as unfinished:
        for name, texts in sets.items():
            write_texts(Texts(unfinished).path(name), texts)
    return Texts(folder)


def shuffled(texts: Sequence[str], purpose: str) -> list[str]:
    return [texts[row] for row in permutation(len(texts), 0, purpose)]


def write_texts(path: Path, texts: Sequence[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"text": as_text_array(texts)}), path, compression="zstd")


def snapshot_of(texts: Sequence[str], folder: Path) -> Snapshot:
    table = documents(texts, folder.name, range(1, len(texts) + 1))
    write_snapshot(
        folder, [table], tally=Tally(len(texts)), about={"dataset": folder.name}, setting=folder.name
    )
    return open_snapshot(folder)


def _read(data: Path, pattern: str, column: str) -> list[str]:
    files = sorted(data.glob(pattern)) or [require(data / pattern)]
    texts = [text for file in files for text in pc.drop_null(pq.read_table(file)[column]).to_pylist()]
    return [text for text in texts if text.strip()]
