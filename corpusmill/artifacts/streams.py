"""Build token streams: documents end to end, each followed by the end-of-text id."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from corpusmill.artifacts.token_files import Stored
from corpusmill.core.arrays import (
    Ids,
    Ragged,
    as_text_array,
    digests,
    offsets_of,
    permutation,
    random_numbers,
    text_buffers,
    texts_from,
    to_arrow,
    to_numpy,
)
from corpusmill.core.documents import WHOLE_FILE, Tally
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.origins import ORIGINS, origins_of
from corpusmill.core.parallel import ordered_map
from corpusmill.core.snapshots import Piece, Snapshot
from corpusmill.core.spool import bucket_bytes, rebatched, temporary_buckets
from corpusmill.core.terminal import progress
from corpusmill.matching.held_out import NOTHING_HELD_OUT, HeldOut, Screen, count_drops, is_dropped
from corpusmill.tokens.tokenizer import Tokenizer

# MERGED Remember which texts have been seen, in 16 bytes each. A Python set takes six times that.


class SeenDigests:
    def __init__(self) -> None:
        self._runs: list[NDArray[np.bytes_]] = []  # each is sorted, and at least twice as long as the next

    def add(self, digests: list[bytes]) -> NDArray[np.bool_]:
        """Take 128-bit digests, and say which of them come for the first time."""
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


# MERGED Token streams: documents end to end, each followed by the end-of-text id.
#
# The stages take a stream in parts, so that they never hold it all. The functions at the end of this file
# work on whole streams in memory, and the first release's stage scripts call them.

BLOCK_TOKENS = 8192  # the unit of shuffling where a base has no end-of-text ids
PART_TOKENS = 1 << 20  # read from a file at a time


@dataclass(frozen=True)
class Stream:
    documents: Ragged
    origins: pa.Table  # a row for each document

    @classmethod
    def join(cls, parts: Sequence["Stream"]) -> "Stream":
        origins = pa.concat_tables([part.origins for part in parts])
        return cls(Ragged.concatenate([part.documents for part in parts]), origins)

    def take(self, rows: ArrayLike) -> "Stream":
        return Stream(self.documents.take(rows), self.origins.take(to_arrow(np.asarray(rows, np.int64))))

    def without_empty(self, tally: Tally) -> "Stream":
        """Less the documents that are only a delimiter, as text in another script is for a vocab bundle."""
        rows = np.flatnonzero(self.documents.lengths > 1)
        tally.drop("no_tokens", len(self.documents) - len(rows))
        return self if len(rows) == len(self.documents) else self.take(rows)

    def is_finished(self, eos_id: int) -> NDArray[np.bool_]:
        """Whether each document ends with the end-of-text id, which a user's own stream may lack."""
        return np.equal(self.documents.ids[self.documents.offsets[1:] - 1], eos_id)

    def as_metrics(self) -> dict[str, int]:
        return {"documents": len(self.documents), "tokens": len(self.documents.ids)}


def distinct_parts(
    source: Snapshot,
    tally: Tally,
    *,
    tokenizer: Tokenizer,
    remember: Callable[[list[bytes]], NDArray[np.bool_]],
    min_chars: int,
    max_chars: int | None,
    held_out: HeldOut = NOTHING_HELD_OUT,
) -> Iterator[Stream]:
    """The source's documents, less the held-out, the short, the empty and the copies.

    `remember` takes the texts' digests, and says which of them it has not seen before.
    """
    encode = partial(
        _encode_cut, source.name, tokenizer, max_chars, held_out.screen if max_chars else Screen()
    )
    for stream, characters, hashes, likeness in held_out.keep_out(source, tally).map(encode, source.name):
        count_drops(likeness, tally)
        kept: Ids = np.flatnonzero(~is_dropped(likeness))
        kept = _passing(kept, characters[kept] >= min_chars, "too_short", tally)
        kept = _passing(kept, stream.documents.lengths[kept] > 1, "no_tokens", tally)
        kept = _passing(kept, remember([hashes[row] for row in kept.tolist()]), "duplicate", tally)
        tally.read += len(hashes)
        tally.kept += len(kept)
        tally.note("cut", int((characters[kept] > (max_chars or np.inf)).sum()))
        yield stream if len(kept) == len(hashes) else stream.take(kept)


def _passing(rows: Ids, passes: NDArray[np.bool_], reason: str, tally: Tally) -> Ids:
    tally.drop(reason, len(rows) - int(passes.sum()))
    return rows[passes]


def headed_parts(
    source: Snapshot, tally: Tally, *, tokenizer: Tokenizer, held_out: HeldOut = NOTHING_HELD_OUT
) -> Iterator[Stream]:
    """The source's documents, less the held-out. One that is a whole file starts with the file's name."""
    source = held_out.keep_out(source, tally)
    tally.read += len(source)
    for part in source.map(partial(_encode_headed, source.name, tokenizer), source.name):
        part = part.without_empty(tally)
        tally.kept += len(part.documents)
        yield part


def repeated_metrics(tally: Tally, tokens: int, repeats: int) -> dict[str, Any]:
    """The metrics of a source of `tokens` ids. Their `tokens` counts the repeats; the tally doesn't."""
    return {**tally.as_metrics(), "repeats": repeats, "tokens": repeats * tokens}


def require_documents(counts: Mapping[str, Any], tokenizer: Tokenizer, min_chars: int) -> None:
    """Say why `communication` is empty, if it is. `counts` are the metrics of its sources."""
    if any(source["kept"] for source in counts.values()):
        return
    if any("no_tokens" in source["dropped"] for source in counts.values()):
        raise nothing_encoded("communication.tokenizer", tokenizer)
    raise CorpusmillError(
        f"params.yaml: communication.min_chars is {min_chars}, and every document is shorter. Lower it."
    )


def nothing_encoded(setting: str, tokenizer: Tokenizer) -> CorpusmillError:
    return CorpusmillError(
        f"params.yaml: {setting} is {tokenizer.path}, which gives no tokens for these documents. "
        "Name a tokenizer that knows their script."
    )


def document_parts(tokens: "Stored | Ids", offsets: Ids) -> Iterator[Ragged]:
    """The documents between these positions, as int32 copies of about `PART_TOKENS` ids."""
    while len(offsets) > 1:
        count = int(np.searchsorted(offsets[:-1], offsets[0] + PART_TOKENS))
        yield Ragged(
            np.array(tokens[offsets[0] : offsets[count]], np.int32), offsets[: count + 1] - offsets[0]
        )
        offsets = offsets[count:]


def split_parts(tokens: "Stored | Ids", eos_id: int, file: str) -> Iterator[Stream]:
    """The documents of a user's own stream, or blocks if it marks none. Their `line` is their number."""
    start, first = 0, 1
    for ends in filter(len, _document_ends(tokens, eos_id)):
        for documents in document_parts(tokens, np.append(start, ends)):
            files = pa.repeat(as_text_array([file])[0], len(documents))
            lines = to_arrow(first + np.arange(len(documents)))
            places = pa.Table.from_arrays([files, lines], ["file", "line"])
            yield Stream(documents, origins_of("base", places, documents.lengths))
            first += len(documents)
        start = ends[-1]


def _document_ends(tokens: "Stored | Ids", eos_id: int) -> Iterator[Ids]:
    last = 0
    for start in range(0, len(tokens), PART_TOKENS):
        yield (ends := start + np.flatnonzero(tokens[start : start + PART_TOKENS] == eos_id) + 1)
        last = ends.max(initial=last)
    if last == 0:
        yield np.arange(BLOCK_TOKENS, len(tokens), BLOCK_TOKENS)
    if last < len(tokens):
        yield np.array([len(tokens)])


def without_held_out(
    parts: Iterable[Stream], tokenizer: Tokenizer, held_out: HeldOut, tally: Tally
) -> Iterator[Stream]:
    """A user's own stream has no snapshot, so its documents are decoded to be compared."""
    for part, likeness in ordered_map(partial(_with_likeness, tokenizer, held_out.screen), parts):
        count_drops(likeness, tally)
        kept = np.flatnonzero(~is_dropped(likeness))
        tally.read += len(likeness)
        tally.kept += len(kept)
        yield part.take(kept)


def _encoded(source: str, tokenizer: Tokenizer, table: pa.Table, texts: pa.Array) -> Stream:
    documents = tokenizer.encode(texts).delimited(tokenizer.eos_id)
    return Stream(documents, origins_of(source, table, documents.lengths))


def _encode_cut(
    source: str, tokenizer: Tokenizer, max_chars: int | None, screen: Screen, piece: Piece
) -> tuple[Stream, Ids, list[bytes], NDArray[np.uint8]]:
    table = piece.read(["text", "file", "line"])
    texts = as_text_array(table["text"])
    characters = to_numpy(pc.utf8_length(texts))
    if max_chars is not None:
        texts = pc.utf8_slice_codeunits(texts, 0, min(max_chars, int(characters.max())))
    # What is left after a cut can be mostly held-out text though the document is not.
    likeness = screen.of_texts(texts)
    return _encoded(source, tokenizer, table, texts), characters, digests(*text_buffers(texts)), likeness


def _with_likeness(tokenizer: Tokenizer, screen: Screen, part: Stream) -> tuple[Stream, NDArray[np.uint8]]:
    is_text = ~np.isin(part.documents.ids, list(tokenizer.markers.values()))
    rows = np.split(part.documents.ids[is_text], offsets_of(is_text)[part.documents.offsets[1:-1]])
    texts = [tokenizer.decode(row) for row in rows]
    return part, screen.of_texts(texts)


def _encode_headed(source: str, tokenizer: Tokenizer, piece: Piece) -> Stream:
    table = piece.read(["text", "file", "line"])
    headers = [
        f"\n\n# === FILE: {file} ===\n\n" if line == WHOLE_FILE else ""
        for file, line in zip(table["file"].to_pylist(), table["line"].to_pylist(), strict=True)
    ]
    texts = pc.binary_join_element_wise(as_text_array(headers), table["text"], as_text_array([""])[0])
    return _encoded(source, tokenizer, table, texts)


def distinct_documents(
    source: Snapshot,
    tokenizer: Tokenizer,
    seen: set[bytes],
    *,
    min_chars: int,
    max_chars: int | None,
    held_out: HeldOut = NOTHING_HELD_OUT,
) -> tuple[list[Stream], Tally]:
    """All of `distinct_parts`. `seen` holds the digests of the texts so far, and grows."""

    def remember(hashes: list[bytes]) -> NDArray[np.bool_]:
        is_new = np.zeros(len(hashes), bool)
        for row, digest in enumerate(hashes):
            is_new[row] = digest not in seen
            seen.add(digest)
        return is_new

    tally = Tally()
    parts = distinct_parts(
        source,
        tally,
        tokenizer=tokenizer,
        remember=remember,
        min_chars=min_chars,
        max_chars=max_chars,
        held_out=held_out,
    )
    return list(parts), tally


def headed_documents(
    source: Snapshot, tokenizer: Tokenizer, *, held_out: HeldOut = NOTHING_HELD_OUT
) -> tuple[list[Stream], Tally]:
    tally = Tally()
    return list(headed_parts(source, tally, tokenizer=tokenizer, held_out=held_out)), tally


def split_stream(tokens: Ids, eos_id: int, file: str) -> Stream:
    return Stream.join(list(split_parts(tokens, eos_id, file)))


def shuffle_stream(stream: Stream, eos_id: int, seed: int) -> Stream:
    """Reorder whole documents. A base's unfinished last one goes last, so that it runs into no other."""
    order = permutation(len(stream.documents), seed, "quality")
    unfinished = ~stream.is_finished(eos_id)[order]
    return stream.take(order[np.argsort(unfinished, kind="stable")] if unfinished.sum() == 1 else order)


def source_metrics(parts: list[Stream], tally: Tally, repeats: int) -> dict[str, Any]:
    return repeated_metrics(tally, sum(len(part.documents.ids) for part in parts), repeats)


# MERGED Repeat and shuffle a stream's documents through files, so that memory does not grow with the stream.

_DOCUMENTS = ORIGINS.append(pa.field("ids", pa.large_string()))  # as bytes, which Arrow copies fastest
_KEYED = _DOCUMENTS.append(pa.field("key", pa.uint64()))
_ORIGIN_BYTES = 100  # about what a document takes beside its ids


def repeated_sources(
    sources: Sequence[Snapshot],
    repeats: Mapping[str, int],
    encode: Callable[[Snapshot, Tally], Iterable[Stream]],
    metrics: dict[str, Any],
) -> Iterator[Stream]:
    """Each source as often as `repeats` says, encoded once. Its counts join `metrics` once it is read."""
    for source in sources:
        tally, tokens, times = Tally(), 0, repeats[source.name]
        with temporary_buckets(_DOCUMENTS) as saved:
            for part in encode(source, tally):
                tokens += len(part.documents.ids)
                if times > 1 and len(part.documents):
                    saved.append(0, _as_rows(part))
                yield part
            metrics[source.name] = repeated_metrics(tally, tokens, times)
            with progress(f"repeating {source.name}", total=(times - 1) * tally.kept) as bar:
                for rows in (rows for _ in range(times - 1) for rows in saved.read(0)):
                    yield _as_stream(rows)
                    bar.update(len(rows))


def expected_bytes(sources: Sequence[Snapshot], repeats: Mapping[str, int]) -> int:
    """The sources' rough size once encoded. An id takes four bytes, and stands for about four of text."""
    sizes = {s.name: s.manifest["text_bytes"] + _ORIGIN_BYTES * len(s) for s in sources}
    return sum(size * repeats[name] for name, size in sizes.items())


def shuffled_documents(parts: Iterable[Stream], eos_id: int, seed: int, *, size: int) -> Iterator[Stream]:
    """The order of `shuffle_stream`, for about `size` bytes of documents. Only memory depends on `size`.

    That order sorts the documents by random keys. So each bucket gets a range of keys, and is sorted alone.
    """
    at_once = bucket_bytes(size)
    bucket_count, count = size // at_once + 1, 0
    # A document without the end-of-text id goes last if it is the only one, so two keys are enough to know.
    unfinished_keys: list[int] = []

    def keyed() -> Iterator[pa.RecordBatch]:
        nonlocal count
        for part in (part for part in parts if len(part.documents)):
            keys = random_numbers(seed, "quality", len(part.documents), start=count)
            count += len(keys)
            unfinished_keys.extend(keys[~part.is_finished(eos_id)][: 2 - len(unfinished_keys)])
            yield _as_rows(part).append_column("key", to_arrow(keys))

    with temporary_buckets(_KEYED) as buckets:
        for rows in rebatched(keyed(), at_once):
            buckets.scatter(rows, (to_numpy(rows["key"]) >> 32).astype(np.int64) * bucket_count >> 32)
        last: list[Stream] = []
        with progress("shuffling documents", total=count) as bar:
            for bucket in range(bucket_count):
                if not (batches := list(buckets.drain(bucket))):
                    continue
                rows = pa.concat_batches(batches)
                keys = to_numpy(rows["key"])
                order = np.argsort(keys)  # no two are equal
                if len(unfinished_keys) == 1 and (is_last := keys[order] == unfinished_keys[0]).any():
                    last, order = [_as_stream(rows.take(to_arrow(order[is_last])))], order[~is_last]
                yield _as_stream(rows.take(to_arrow(order)))
                bar.update(len(rows))
        yield from last


def _as_rows(part: Stream) -> pa.RecordBatch:
    ids = texts_from(
        np.ascontiguousarray(part.documents.ids, np.int32).view(np.uint8), 4 * part.documents.offsets
    )
    return pa.RecordBatch.from_arrays(
        [*(column.combine_chunks() for column in part.origins.columns), ids], _DOCUMENTS.names
    )


def _as_stream(rows: pa.RecordBatch) -> Stream:
    data, offsets = text_buffers(rows["ids"])
    return Stream(
        Ragged(data.view(np.int32), offsets // 4), pa.Table.from_batches([rows.select(ORIGINS.names)])
    )
