"""Write and read snapshots: a source's documents, as parquet files of up to 8 MB of text in reading order.

A file is also the piece of parallel work. pieces.py says where it ends.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from corpusmill.core import layout
from corpusmill.core.arrays import Ids, as_text_array, doubling_counts
from corpusmill.core.cluster import shared_path
from corpusmill.core.documents import DOCUMENTS, Tally, column_names
from corpusmill.core.errors import CorpusmillError, budget_missed, first_line
from corpusmill.core.files import atomic_folder, check_version, read_json, write_json
from corpusmill.core.memo import NO_MEMO, Memo
from corpusmill.core.origins import MIXED_FROM
from corpusmill.core.outlines import filled, for_filling, is_outline, text_lengths
from corpusmill.core.parallel import ordered_map, storage_map, thread_map
from corpusmill.core.pieces import cut_pieces
from corpusmill.core.terminal import progress

Result = TypeVar("Result")
# Of one file: its digest, its texts' lengths, the names of the user's columns, and its count of chats.
_Written = tuple[bytes, Ids, list[str], int]

FORMAT_VERSION = 1
MANIFEST = "_snapshot.json"  # parquet readers skip names that start with an underscore
PIECE_BYTES = 8 << 20

_SUMMED = ("read", "kept", "chats", "text_bytes")  # the counts that a list's manifest adds up


@dataclass(frozen=True)
class Piece:
    """One file of a snapshot. It can go to any worker, since it takes its content to one that lacks it."""

    path: Path
    first: int  # the snapshot's index of its first document
    documents: int
    content: bytes | None = None  # the file, for a worker that has no access to this disk
    listed: str | None = None  # its source's name within a list, which `read` gives in a column

    def read(self, columns: Sequence[str] | None = None) -> pa.Table:
        """Read all columns, or these. An optional one that the piece lacks comes as nulls."""
        try:
            source = pa.BufferReader(self.path.read_bytes() if self.content is None else self.content)
            file = pq.ParquetFile(source, pre_buffer=False, page_checksum_verification=True)
            table = file.read(columns, use_threads=False)
            # No checksum covers the footer, which has the columns' names and the count of rows.
            if len(table) < self.documents or set(DOCUMENTS.names) - {*file.schema_arrow.names}:
                raise OSError("it lacks rows or columns")
        except (OSError, ValueError, pa.ArrowException) as error:
            raise CorpusmillError(
                f"{self.path.as_posix()} can't be read ({first_line(error)}). Restore it with "
                "`dvc checkout --force`. If it stays damaged, `corpusmill verify` says how to rebuild it."
            ) from None
        if self.listed and (columns is None or MIXED_FROM in columns):
            table = table.select([name for name in table.column_names if name != MIXED_FROM])
            table = table.append_column(MIXED_FROM, pa.repeat(as_text_array([self.listed])[0], len(table)))
        if columns is not None and table.column_names != list(columns):
            for name in set(columns) - {*table.column_names, *DOCUMENTS.names}:
                table = table.append_column(name, pa.nulls(len(table), pa.large_string()))
            table = table.select(columns)
        return table.slice(0, self.documents)

    def texts(self) -> pa.Array:
        """Read the texts alone, as one array."""
        return as_text_array(self.read(["text"])["text"])

    def detached(self) -> "Piece":
        """Return the piece as if it stood alone. Its file is read once, for both its key and its work."""
        piece = replace(self, first=0)
        return piece if self.content or shared_path(self.path) else _loaded(piece, self.path)

    def as_key(self) -> dict[str, Any]:
        """Return what a result may depend on, which is all but the name of the file."""
        content = self.path.read_bytes() if self.content is None else self.content
        return vars(self) | {"path": None, "content": content}

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.content and (place := shared_path(self.path)):
            return _arrived, (place, self.path, self.first, self.documents, None, self.listed)
        content = self.content or self.path.read_bytes()
        return Piece, (self.path, self.first, self.documents, content, self.listed)


def _arrived(place: Path, *fields: Any) -> Piece:
    return _loaded(Piece(*fields), place)


def _loaded(piece: Piece, place: Path) -> Piece:
    try:
        return replace(piece, content=place.read_bytes())
    except OSError:  # `read` will report it.
        return replace(piece, path=place)


@dataclass(frozen=True)
class Snapshot:
    """A source's stored documents, with the manifest that describes them."""

    name: str
    manifest: dict[str, Any]
    pieces: tuple[Piece, ...]

    def __len__(self) -> int:
        return sum(piece.documents for piece in self.pieces)

    @property
    def columns(self) -> list[str]:
        """The names of the user's columns."""
        return list(self.manifest.get("columns", []))

    @property
    def has_chats(self) -> bool:
        """Whether any document has turns."""
        return bool(self.manifest.get("chats"))

    def head(self, documents: int | None) -> "Snapshot":
        """Return a view of the first `documents` documents, or of all that there are."""
        if documents is None:
            return self
        pieces = [piece for piece in self.pieces if piece.first < documents]
        cut = (replace(piece, documents=min(piece.documents, documents - piece.first)) for piece in pieces)
        return replace(self, pieces=tuple(cut))

    def map(
        self,
        function: Callable[[Piece], Result],
        label: str,
        *,
        holds_gil: bool = False,
        is_light: bool = False,
        remember: bool = False,
        reads: Sequence[Path] = (),
    ) -> Generator[Result, None, None]:
        """Apply `ordered_map` to the pieces, with a progress bar. Leave the loop to stop early.

        `remember` is for results that cost more to compute than to store. The function then gets each piece
        with a `first` of 0, and must not use its `path`. `reads` names any files or folders that it opens.
        `is_light` applies `storage_map` instead.
        """
        memo = Memo(function, files=reads) if remember else NO_MEMO
        pieces = (piece.detached() if remember else piece for piece in self.pieces)
        spread = storage_map if is_light else partial(ordered_map, holds_gil=holds_gil, memo=memo)
        results = spread(function, pieces)
        with progress(label, total=len(self)) as bar, closing(results):
            for piece, result in zip(self.pieces, results, strict=True):
                bar.update(piece.documents)
                yield result

    def sample(self, count: int = 64, *, start: int = 0) -> list[str]:
        """Return up to `count` texts, spread from document `start` to the end of its piece."""
        piece = next(piece for piece in self.pieces if start < piece.first + piece.documents)
        texts = piece.texts().slice(start - piece.first)
        return [texts[index].as_py() for index in range(0, len(texts), math.ceil(len(texts) / count))]


def open_source(source: str | Sequence[str]) -> Snapshot:
    """Open the snapshot of one of the project's sources, or a list of them as one."""
    return join_snapshots([open_snapshot(layout.snapshot_path(name)) for name in layout.source_names(source)])


def join_snapshots(snapshots: Sequence[Snapshot]) -> Snapshot:
    """Return a view of snapshots one after another, whose documents name their source in `MIXED_FROM`."""
    if len(snapshots) == 1:
        return snapshots[0]
    pieces, first = list[Piece](), 0
    for snapshot in snapshots:
        pieces += [replace(each, first=first + each.first, listed=snapshot.name) for each in snapshot.pieces]
        first += len(snapshot)
    name, manifests = layout.source_name([each.name for each in snapshots]), [s.manifest for s in snapshots]
    # What all agree on holds for the list, such as the scored text that they were kept from.
    agreed = {
        key: manifests[0].get(key) if len({each.get(key) for each in manifests}) == 1 else None
        for key in ("seed", "shuffle_buffer", "held_out_sha256")
    }
    digests = [each["sha256"] for each in manifests]
    histograms = zip_longest(*(each.get("length_histogram", []) for each in manifests), fillvalue=0)
    manifest = {
        "dataset": " + ".join(each.name for each in snapshots),
        **agreed,
        **{key: sum(each.get(key, 0) for each in manifests) for key in _SUMMED},
        "dropped": dict(sum((Counter(each["dropped"]) for each in manifests), Counter())),
        "columns": sorted({column for each in snapshots for column in each.columns}),
        "sha256": hashlib.sha256("".join([name, *digests]).encode()).hexdigest(),
        "length_histogram": list(map(sum, histograms)),
        "pieces": [piece.documents for piece in pieces],
        "by_source": {each.name: Tally(len(each), len(each)).as_metrics() for each in snapshots},
        # Each stretch of one source's documents. A source that was made from a list has several.
        "runs": [
            [each.name, documents]
            for each in snapshots
            for _, documents in each.manifest.get("runs") or [[each.name, len(each)]]
        ],
        **({"anneal": {}} if any("anneal" in each for each in manifests) else {}),
    }
    return Snapshot(name, manifest, tuple(pieces))


def open_snapshot(folder: Path) -> Snapshot:
    """Open the snapshot in a folder. Only its manifest is read."""
    manifest = read_json(folder / MANIFEST)
    check_version(folder, manifest.get("format_version"), FORMAT_VERSION)
    pieces, first = [], 0
    for index, count in enumerate(manifest["pieces"]):
        pieces.append(Piece(folder / _piece_name(index), first, count))
        first += count
    return Snapshot(manifest.get("name", folder.name), manifest, tuple(pieces))


def in_memory(name: str, tables: Iterable[pa.Table]) -> Snapshot:
    """Make a snapshot of a few documents that has no folder. It may be empty."""
    pieces, first, text_bytes = [], 0, 0
    for index, table in enumerate(cut_pieces(tables, PIECE_BYTES)):
        sink = pa.BufferOutputStream()
        pq.write_table(table, sink, compression="none")
        pieces.append(Piece(Path(name, _piece_name(index)), first, len(table), sink.getvalue().to_pybytes()))
        first, text_bytes = first + len(table), text_bytes + int(text_lengths(table).sum())
    return Snapshot(name, {"text_bytes": text_bytes}, tuple(pieces))


def write_snapshot(
    folder: Path,
    tables: Iterable[pa.Table],
    *,
    tally: Tally,
    about: dict[str, Any],
    setting: str,
    max_documents: int | None = None,
    check: Callable[[], None] | None = None,
    compressed: bool = True,
    quiet: bool = False,
) -> dict[str, Any]:
    """Write tables of `DOCUMENTS`, or have workers write their outlines, and return the manifest.

    Whatever makes `tables` counts `tally.read` and its drops; this counts the kept. `about` describes
    the source (at least `dataset`), and `setting` is its dotted key, for errors. `check` runs once all
    is read, and may refuse the snapshot. `quiet` is for a caller that shows its own progress.
    """
    digest, pieces, text_bytes = hashlib.sha256(), [], 0
    codec = "zstd" if compressed else "none"
    histogram, columns = np.zeros(64, np.int64), set[str]()  # a length has at most 64 bits
    chats = 0
    with atomic_folder(folder) as unfinished, progress(folder.name, total=max_documents) as bar:
        cut = cut_pieces(within_budget(tables, max_documents, tally), PIECE_BYTES)
        for file_digest, lengths, names, own_chats in _written(unfinished, codec, cut):
            chats += own_chats
            digest.update(file_digest)
            columns.update(names)
            pieces.append(len(lengths))
            text_bytes += int(lengths.sum())
            histogram += doubling_counts(lengths, len(histogram))
            if not quiet:
                bar.update(len(lengths))
        if check:
            check()
        tally.kept = sum(pieces)
        if max_documents is not None and tally.kept < max_documents:
            raise budget_missed(f"{setting}.max_documents", max_documents, tally.kept, "documents")
        if not pieces:
            raise CorpusmillError(
                f"params.yaml: {setting} gave no documents ({tally.read} rows read, dropped: "
                f"{dict(+tally.dropped) or 'none'}). Check its settings and its files."
            )
        manifest = {
            "format_version": FORMAT_VERSION,
            **about,
            **tally.as_metrics(),
            **({"columns": sorted(columns)} if columns else {}),
            **({"chats": chats} if chats else {}),
            "text_bytes": text_bytes,
            "sha256": digest.hexdigest(),  # of the files' own SHA-256 digests, in order
            # Entry k counts the documents of 2^k to 2^(k+1) - 1 bytes.
            "length_histogram": np.trim_zeros(histogram, "b").tolist(),
            "pieces": pieces,
        }
        write_json(unfinished / MANIFEST, manifest)
    return manifest


def within_budget(tables: Iterable[pa.Table], budget: int | None, tally: Tally) -> Iterator[pa.Table]:
    """Yield tables up to `budget` documents, and count the rest of the last one as dropped."""
    taken = 0
    for table in tables:
        if budget is not None and taken + len(table) >= budget:
            tally.drop("past_max_documents", taken + len(table) - budget)
            if isinstance(tables, Generator):
                tables.close()  # so that it counts the documents that it still holds
            yield table.slice(0, budget - taken)
            return
        taken += len(table)
        yield table


def _piece_name(index: int) -> str:
    return f"part-{index:06d}.parquet"


def _written(folder: Path, codec: str, tables: Iterator[pa.Table]) -> Iterator[_Written]:
    first = list(islice(tables, 1))
    spread = ordered_map if any(map(is_outline, first)) else thread_map
    # An iterator lets go of its list at the end, so the first piece is freed once it is written.
    numbered = enumerate(map(for_filling, chain(iter(first), tables)))
    return spread(partial(_write_piece, folder.resolve(), codec), numbered)


def _write_piece(folder: Path, codec: str, numbered: tuple[int, pa.Table]) -> _Written:
    index, table = numbered[0], filled(numbered[1])
    names = column_names(table)
    # Which empty columns a table has depends on its neighbours, and the bytes must not.
    optional = (name for name in table.column_names if name not in DOCUMENTS.names)
    table = table.drop_columns([name for name in optional if table[name].null_count == len(table)])
    sink = pa.BufferOutputStream()
    # One chunk a column, since parquet's page bounds follow the chunks.
    pq.write_table(
        table.combine_chunks(),
        sink,
        compression=codec,
        use_dictionary=["file"],
        write_statistics=False,
        write_page_checksum=True,
    )
    content = sink.getvalue()
    (folder / _piece_name(index)).write_bytes(content)
    chats = len(table) - table["turns"].null_count
    return hashlib.sha256(content).digest(), text_lengths(table), names, chats
