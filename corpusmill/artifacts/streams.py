"""Build token streams: documents end to end, each followed by the end-of-text id.

Every step is lazy. A stream passes through memory a part at a time, when `save_stream` writes it.
The steps that repeat and shuffle a stream are in `stream_order.py`.
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from corpusmill.artifacts.token_files import FileIds, read_stream, write_stream
from corpusmill.chat.chat import with_role_names
from corpusmill.core import layout
from corpusmill.core.arrays import (
    Ids,
    Ragged,
    as_text_array,
    digests,
    offsets_of,
    text_buffers,
    to_arrow,
    to_numpy,
)
from corpusmill.core.documents import WHOLE_FILE, Tally
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import require
from corpusmill.core.origins import ORIGINS, open_origins, origins_of, origins_writer
from corpusmill.core.parallel import ordered_map
from corpusmill.core.snapshots import Piece, Snapshot, open_source
from corpusmill.core.terminal import progress
from corpusmill.matching.held_out import HeldOut, Screen, all_held_out, is_dropped
from corpusmill.settings.artifacts import CommunicationSettings, QualitySettings
from corpusmill.tokens.tokenizer import Tokenizer, count_unknown, refuse_skipped_text, refuse_unknown

BLOCK_TOKENS = 8192  # the unit of shuffling where a base has no end-of-text ids
PART_TOKENS = 1 << 20  # read from a file at a time
GROUP_ROWS = 1 << 20  # Arrow's default, so origins written in parts have the bytes of those written at once
_ORIGIN_BYTES = 100  # about what a document takes beside its ids

_Step = Callable[[pa.Table, Tally], pa.Table]  # changes one piece's documents, and counts what it drops


@dataclass(frozen=True)
class StreamPart:
    """Consecutive documents of a stream, as ids with their delimiters."""

    documents: Ragged
    origins: pa.Table  # a row for each document

    def take(self, rows: ArrayLike) -> "StreamPart":
        return StreamPart(self.documents.take(rows), self.origins.take(to_arrow(np.asarray(rows, np.int64))))

    def counts(self) -> dict[str, int]:
        return {"documents": len(self.documents), "tokens": len(self.documents.ids)}


@dataclass(frozen=True)
class TokenStream:
    """A stream that has yet to be read, and can be read once."""

    parts: Iterator[StreamPart]
    expected_bytes: int  # a rough size, from which a shuffle plans its memory
    counts: dict[str, Any]  # its metrics, which are complete once all parts are read
    reorder_tokens: Callable[[Iterator[Ids]], Iterator[Ids]] = iter  # moves the ids, and not their origins

    def __add__(self, other: "TokenStream") -> "TokenStream":
        size = self.expected_bytes + other.expected_bytes
        return TokenStream(chain(self.parts, other.parts), size, self.counts | other.counts)


def read_documents(repeats: Mapping[str, int], held_out: HeldOut) -> "LazyDocuments":
    """Open each source whose count is not 0. Its held-out documents will be left out."""
    return LazyDocuments([open_source(name) for name, times in repeats.items() if times], held_out)


@dataclass(frozen=True)
class LazyDocuments:
    """The documents of some sources, and the steps that workers will run on each piece of them."""

    sources: Sequence[Snapshot]
    held_out: HeldOut
    steps: tuple[_Step, ...] = ()
    drops_repeats: bool = False

    def sample(self) -> list[str]:
        """Return some texts of each source, on which a tokenizer's engine can be checked."""
        return [text for source in self.sources for text in source.sample()]

    def drop_short(self, min_chars: int) -> "LazyDocuments":
        return replace(self, steps=(*self.steps, partial(_drop_short, min_chars)))

    def name_roles(self, template: str | None) -> "LazyDocuments":
        """Start each turn of a chat with its role, unless `template` is None."""
        return replace(self, steps=(*self.steps, _name_roles)) if template else self

    def cut(self, max_chars: int | None) -> "LazyDocuments":
        """Cut each document to `max_chars` characters, and drop it if what is left is like held-out text."""
        if max_chars is None:
            return self
        return replace(self, steps=(*self.steps, partial(_cut, max_chars, self.held_out.screen)))

    def add_file_headers(self) -> "LazyDocuments":
        """Start each document that is a whole file with the file's name."""
        return replace(self, steps=(*self.steps, _add_file_headers))

    def drop_repeats(self) -> "LazyDocuments":
        """Drop a document whose final text equals an earlier one's, in any of the sources."""
        return replace(self, drops_repeats=True)

    def encode_with_eos(self, tokenizer: Tokenizer, key: str) -> dict[str, TokenStream]:
        """Encode each document and end it with the end-of-text id. Return a stream for each source."""
        seen, streams = SeenDigests(), {}
        for source in self.sources:
            refuse_skipped_text(tokenizer, source)
            counts: dict[str, Any] = {}
            # An id takes four bytes, and stands for about four bytes of text.
            size = source.manifest["text_bytes"] + _ORIGIN_BYTES * len(source)
            parts = self._parts(source, tokenizer, seen, counts, key)
            streams[source.name] = TokenStream(parts, size, counts)
        return streams

    def _parts(
        self, source: Snapshot, tokenizer: Tokenizer, seen: "SeenDigests", counts: dict[str, Any], key: str
    ) -> Iterator[StreamPart]:
        """Yield one source's parts, and then fill `counts`. Only the driver can tell what is a repeat."""
        tally = Tally()
        encode = partial(_encode_piece, source.name, tokenizer, self.steps, self.drops_repeats)
        for drops, encoded in self.held_out.keep_out(source, tally).map(encode, source.name):
            tally.add(drops)
            if encoded is None:
                continue
            part, hashes, was_cut = encoded
            # Text in another script is only a delimiter to a vocab bundle.
            kept = np.flatnonzero(part.documents.lengths > 1)
            tally.drop("no_tokens", len(part.documents) - len(kept))
            if self.drops_repeats:
                is_new = seen.add([hashes[row] for row in kept.tolist()])
                tally.drop("duplicate", len(kept) - int(is_new.sum()))
                kept = kept[is_new]
            tally.kept += len(kept)
            tally.note("cut", int(was_cut[kept].sum()))
            yield part if len(kept) == len(part.documents) else part.take(kept)
        # The text of a source that only repeats earlier ones is in the stream.
        if not tally.kept and not tally.dropped["duplicate"]:
            raise _nothing_left(source.name, tally, tokenizer, key)
        counts |= tally.as_metrics()


def _encode_piece(
    source: str, tokenizer: Tokenizer, steps: Sequence[_Step], with_digests: bool, piece: Piece
) -> tuple[Tally, tuple[StreamPart, list[bytes], Ids] | None]:
    """Run the steps on a piece and encode what is left, if anything is. This runs on a worker.

    Beside the ids, return the digests of the texts, and 1 for each text that was cut.
    """
    table = piece.read(["text", "file", "line", "turns"])
    tally = Tally(read=len(table))
    for step in steps:
        if len(table := step(table, tally)) == 0:
            return tally, None
    texts = as_text_array(table["text"])
    documents = tokenizer.encode(texts).delimited(tokenizer.eos_id)
    part = StreamPart(documents, origins_of(source, table, documents.lengths))
    was_cut = to_numpy(table["was_cut"]) if "was_cut" in table.column_names else np.zeros(len(table), int)
    return tally, (part, digests(*text_buffers(texts)) if with_digests else [], was_cut)


def _drop_short(min_chars: int, table: pa.Table, tally: Tally) -> pa.Table:
    rows = np.flatnonzero(to_numpy(pc.utf8_length(table["text"])) >= min_chars)
    tally.drop("too_short", len(table) - len(rows))
    return rows_of(table, rows)


def _name_roles(table: pa.Table, tally: Tally) -> pa.Table:
    return with_role_names(table)


def _cut(max_chars: int, screen: Screen, table: pa.Table, tally: Tally) -> pa.Table:
    characters = to_numpy(pc.utf8_length(table["text"]))
    texts = pc.utf8_slice_codeunits(as_text_array(table["text"]), 0, min(max_chars, int(characters.max())))
    table = _with_texts(table, texts).append_column(
        "was_cut", to_arrow((characters > max_chars).view(np.uint8))
    )
    screen.count_drops(likeness := screen.of_texts(texts), tally)
    return rows_of(table, np.flatnonzero(~is_dropped(likeness)))


def _add_file_headers(table: pa.Table, tally: Tally) -> pa.Table:
    headers = [
        f"\n\n# === FILE: {file} ===\n\n" if line == WHOLE_FILE else ""
        for file, line in zip(table["file"].to_pylist(), table["line"].to_pylist(), strict=True)
    ]
    texts = pc.binary_join_element_wise(as_text_array(headers), table["text"], as_text_array([""])[0])
    return _with_texts(table, texts)


def _with_texts(table: pa.Table, texts: pa.Array) -> pa.Table:
    return table.set_column(table.column_names.index("text"), "text", texts)


def rows_of(table: pa.Table, rows: Ids) -> pa.Table:
    """Return these rows of a table, which are in order. If they are all of them, nothing is copied."""
    return table if len(rows) == len(table) else table.take(to_arrow(np.asarray(rows, np.int64)))


class SeenDigests:
    """A set of digests that takes 16 bytes for each. A Python set takes six times that."""

    def __init__(self) -> None:
        self._runs: list[NDArray[np.bytes_]] = []  # each is sorted, and at least twice as long as the next

    def add(self, digests: list[bytes]) -> NDArray[np.bool_]:
        """Add 128-bit digests, and return whether each of them comes for the first time."""
        run, rows = np.unique(np.frombuffer(b"".join(digests), "S16"), return_index=True)
        for earlier in self._runs:
            unseen = earlier.take(np.searchsorted(earlier, run), mode="clip") != run
            run, rows = run[unseen], rows[unseen]
        while self._runs and len(self._runs[-1]) < 2 * len(run):
            run = np.concatenate([self._runs.pop(), run])
            run.sort(kind="stable")  # which merges sorted halves in linear time
        if len(run):
            self._runs.append(run)
        is_new = np.zeros(len(digests), bool)
        is_new[rows] = True
        return is_new


def read_base(file: str, tokenizer: Tokenizer, held_out: HeldOut) -> TokenStream:
    """Read a .pt file as a stream of documents: the output of `communication`, or a user's own."""
    path, tally, counts = Path(file), Tally(), dict[str, Any]()
    tokens = read_stream(path, tokenizer)
    if path == layout.COMMUNICATION:
        parts = recorded_parts(tokens, layout.origins_path(path))
    else:
        parts = split_parts(tokens, tokenizer.eos_id, layout.portable(path))
        if held_out:
            parts = _without_held_out(parts, tokenizer, held_out, tally)

    def counted() -> Iterator[StreamPart]:
        totals = Counter[str]()
        with progress("base", total=len(tokens), unit="token") as bar:
            for part in parts:
                totals.update(part.counts())
                bar.update(len(part.documents.ids))
                yield part
        counts.update(totals)
        if tally.read:
            counts.update(tally.as_metrics())

    return TokenStream(counted(), path.stat().st_size, {"base": counts})


def recorded_parts(tokens: FileIds, origins_path: Path) -> Iterator[StreamPart]:
    """Yield the documents of a stream that a stage wrote, whose origins give their lengths."""
    start = 0
    with open_origins(require(origins_path)) as (file, _):
        lengths = file.iter_batches(columns=["tokens"], use_threads=False)
        if (recorded := sum(int(to_numpy(batch["tokens"]).sum()) for batch in lengths)) != len(tokens):
            raise CorpusmillError(
                f"{origins_path.as_posix()} describes {recorded:,} tokens, but its stream has "
                f"{len(tokens):,} tokens. Rebuild both with `corpusmill build`, or, if the stream is your "
                "own, move it to another path and name that in quality.base."
            )
        for batch in file.iter_batches(use_threads=False):
            origins, first = pa.Table.from_batches([batch]).replace_schema_metadata(None), 0
            offsets = start + offsets_of(to_numpy(origins["tokens"]))
            for documents in _document_parts(tokens, offsets):
                yield StreamPart(documents, origins.slice(first, len(documents)))
                first += len(documents)
            start = int(offsets[-1])


def split_parts(tokens: FileIds, eos_id: int, file: str) -> Iterator[StreamPart]:
    """Yield the documents of a user's own stream, or blocks if it marks none. `line` is their number."""
    start, first = 0, 1
    for ends in filter(len, _document_ends(tokens, eos_id)):
        for documents in _document_parts(tokens, np.append(start, ends)):
            files = pa.repeat(as_text_array([file])[0], len(documents))
            lines = to_arrow(first + np.arange(len(documents)))
            places = pa.Table.from_arrays([files, lines], ["file", "line"])
            yield StreamPart(documents, origins_of("base", places, documents.lengths))
            first += len(documents)
        start = ends[-1]


def _document_ends(tokens: FileIds, eos_id: int) -> Iterator[Ids]:
    """Yield the positions at which documents end, some at a time."""
    last = 0
    for start in range(0, len(tokens), PART_TOKENS):
        yield (ends := start + np.flatnonzero(tokens[start : start + PART_TOKENS] == eos_id) + 1)
        last = ends.max(initial=last)
    if last == 0:
        yield np.arange(BLOCK_TOKENS, len(tokens), BLOCK_TOKENS)
    if last < len(tokens):
        yield np.array([len(tokens)])


def _document_parts(tokens: FileIds, offsets: Ids) -> Iterator[Ragged]:
    """Yield the documents between these positions, as int32 copies of about `PART_TOKENS` ids."""
    while len(offsets) > 1:
        count = int(np.searchsorted(offsets[:-1], offsets[0] + PART_TOKENS))
        yield Ragged(
            np.array(tokens[offsets[0] : offsets[count]], np.int32), offsets[: count + 1] - offsets[0]
        )
        offsets = offsets[count:]


def _without_held_out(
    parts: Iterable[StreamPart], tokenizer: Tokenizer, held_out: HeldOut, tally: Tally
) -> Iterator[StreamPart]:
    """Drop the held-out documents of a user's own stream. It has no snapshot, so they are decoded."""
    for part, likeness in ordered_map(partial(_with_likeness, tokenizer, held_out.screen), parts):
        held_out.screen.count_drops(likeness, tally)
        kept = np.flatnonzero(~is_dropped(likeness))
        tally.read += len(likeness)
        tally.kept += len(kept)
        yield part.take(kept)


def _with_likeness(
    tokenizer: Tokenizer, screen: Screen, part: StreamPart
) -> tuple[StreamPart, NDArray[np.uint8]]:
    is_text = ~np.isin(part.documents.ids, list(tokenizer.markers.values()))
    rows = np.split(part.documents.ids[is_text], offsets_of(is_text)[part.documents.offsets[1:-1]])
    texts = [tokenizer.decode(row) for row in rows]
    return part, screen.of_texts(texts)


def save_stream(
    stream: TokenStream, path: Path, tokenizer: Tokenizer, settings: CommunicationSettings | QualitySettings
) -> dict[str, Any]:
    """Write the .pt file and its origins, which runs all the stream's steps. Return the metrics."""
    about = tokenizer.as_metrics() | settings.model_dump(include={"shuffle", "seed"})
    totals = Counter(documents=0, tokens=0, unknown_tokens=0)

    def recorded(append_origins: Callable[[pa.Table], None]) -> Iterator[Ids]:
        for part in stream.parts:
            append_origins(part.origins)
            totals.update(part.counts(), unknown_tokens=count_unknown(tokenizer, part.documents.ids))
            yield part.documents.ids
        if totals["tokens"] == 0 and isinstance(settings, QualitySettings):
            raise all_held_out(layout.portable(Path(settings.base)))
        refuse_unknown(tokenizer, totals["unknown_tokens"], totals["tokens"], f"{settings.key}.tokenizer")

    with _grouped_origins(layout.origins_path(path), about) as append_origins:
        write_stream(path, stream.reorder_tokens(recorded(append_origins)))
    return {**about, **totals, **stream.counts}


def _nothing_left(source: str, tally: Tally, tokenizer: Tokenizer, key: str) -> CorpusmillError:
    if tally.dropped["no_tokens"]:
        return nothing_encoded(f"{key}.tokenizer", tokenizer)
    if not tally.dropped["too_short"]:
        return all_held_out(source)
    return CorpusmillError(
        f"params.yaml: {key}.min_chars leaves nothing of {source}, as every document is shorter. "
        f"Lower it, or remove {source} from {key}.sources."
    )


def nothing_encoded(setting: str, tokenizer: Tokenizer) -> CorpusmillError:
    return CorpusmillError(
        f"params.yaml: {setting} is {tokenizer.path}, which gives no tokens for these documents. "
        "Name a tokenizer that knows their script."
    )


@contextmanager
def _grouped_origins(path: Path, about: dict[str, Any]) -> Iterator[Callable[[pa.Table], None]]:
    """Yield a function that appends origins, which are written in full row groups at the end.

    Until then they are spooled to disk, where they keep no ids alive.
    """
    with tempfile.TemporaryFile() as spool, origins_writer(path, **about) as write:
        with pa.ipc.new_stream(spool, ORIGINS) as writer:
            yield writer.write_table
        spool.seek(0)
        held, count = [], 0
        for rows in pa.ipc.open_stream(spool):
            held.append(rows)
            count += len(rows)
            while count >= GROUP_ROWS:
                table = pa.Table.from_batches(held)
                write(table.slice(0, GROUP_ROWS))
                held, count = table.slice(GROUP_ROWS).to_batches(), count - GROUP_ROWS
        if count:
            write(pa.Table.from_batches(held))
