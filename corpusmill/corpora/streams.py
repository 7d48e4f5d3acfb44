"""Token streams: documents end to end, each followed by the end-of-text id."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike, NDArray

from corpusmill.core.arrays import Ids, Ragged, as_text_array, digests, text_buffers, to_arrow, to_numpy
from corpusmill.core.counts import Tally
from corpusmill.core.documents import WHOLE_FILE
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.held_out import NOTHING_HELD_OUT, HeldOut, Screen, count_drops, is_dropped
from corpusmill.core.order import permutation, weighted
from corpusmill.core.origins import origins_of
from corpusmill.core.parallel import ordered_map
from corpusmill.core.snapshots import Piece, Snapshot
from corpusmill.tokens.tokenizer import Tokenizer

BLOCK_TOKENS = 8192  # the unit of shuffling where a base has no end-of-text ids
_DECODED_AT_ONCE = 500  # documents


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

    def as_metrics(self) -> dict[str, int]:
        return {"documents": len(self.documents), "tokens": len(self.documents.ids)}


# A source's documents, and what became of its rows.
Encoded = tuple[list[Stream], Tally]


def mix_streams(
    sources: Mapping[str, Encoded], repeats: Mapping[str, int], *, base: Stream | None = None
) -> tuple[Stream, dict[str, Any]]:
    """`base`, then each source as often as `repeats` says; and the metrics of each source."""
    joined = Stream.join(
        [*([base] if base else []), *(part for parts, _ in sources.values() for part in parts)]
    )
    first = len(base.documents) if base else 0
    rows: list[Ids] = [np.arange(first)]
    for name, (_, tally) in sources.items():
        rows.append(weighted(np.arange(first, first + tally.kept), repeats[name], 0, name))
        first += tally.kept
    metrics = {name: source_metrics(*source, repeats[name]) for name, source in sources.items()}
    is_once = all(repeats[name] == 1 for name in sources)
    return joined if is_once else joined.take(np.concatenate(rows)), metrics


def distinct_documents(
    source: Snapshot,
    tokenizer: Tokenizer,
    seen: set[bytes],
    *,
    min_chars: int,
    max_chars: int | None,
    held_out: HeldOut = NOTHING_HELD_OUT,
) -> Encoded:
    """The source's documents, less the held-out, the short, the empty and those in `seen`, which grows."""
    tally, parts = Tally(), []
    encode = partial(
        _encode_cut, source.name, tokenizer, max_chars, held_out.screen if max_chars else Screen()
    )
    for stream, characters, hashes, likeness in held_out.keep_out(source, tally).map(encode, source.name):
        count_drops(likeness, tally)
        kept, is_empty = [], (stream.documents.lengths == 1).tolist()
        lengths = characters.tolist()
        for row in np.flatnonzero(~is_dropped(likeness)).tolist():
            if lengths[row] < min_chars:
                tally.drop("too_short")
            elif is_empty[row]:
                tally.drop("no_tokens")
            elif hashes[row] in seen:
                tally.drop("duplicate")
            else:
                seen.add(hashes[row])
                kept.append(row)
        tally.read += len(hashes)
        tally.kept += len(kept)
        tally.note("cut", int((characters[kept] > (max_chars or np.inf)).sum()))
        parts.append(stream.take(kept))
    return parts, tally


def headed_documents(
    source: Snapshot, tokenizer: Tokenizer, *, held_out: HeldOut = NOTHING_HELD_OUT
) -> Encoded:
    """The source's documents, less the held-out. One that is a whole file starts with the file's name."""
    tally, encode = Tally(), partial(_encode_headed, source.name, tokenizer)
    source = held_out.keep_out(source, tally)
    tally.read += len(source)
    parts = [part.without_empty(tally) for part in source.map(encode, source.name)]
    tally.kept = sum(len(part.documents) for part in parts)
    return parts, tally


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


def split_stream(tokens: Ids, eos_id: int, file: str) -> Stream:
    """The documents of a user's own stream, or blocks if it marks none. Their `line` is their number."""
    ends = np.flatnonzero(tokens == eos_id) + 1
    if len(ends) == 0:
        ends = np.arange(BLOCK_TOKENS, len(tokens), BLOCK_TOKENS)
    documents = Ragged(tokens, np.union1d(ends, [0, len(tokens)]))
    files = pa.repeat(as_text_array([file])[0], len(documents))
    places = pa.Table.from_arrays([files, to_arrow(np.arange(1, len(documents) + 1))], ["file", "line"])
    return Stream(documents, origins_of("base", places, documents.lengths))


def without_held_out(stream: Stream, tokenizer: Tokenizer, held_out: HeldOut) -> tuple[Stream, Tally]:
    """A user's own stream has no snapshot, so its documents are decoded to be compared."""
    tally = Tally(read=len(stream.documents), kept=len(stream.documents))
    if not held_out:
        return stream, tally
    parts = (
        stream.documents.rows(start, start + _DECODED_AT_ONCE)
        for start in range(0, tally.read, _DECODED_AT_ONCE)
    )
    likeness = np.concatenate(
        list(ordered_map(partial(_decoded_likeness, tokenizer, held_out.screen), parts))
    )
    count_drops(likeness, tally)
    tally.kept -= tally.dropped.total()
    return stream.take(np.flatnonzero(~is_dropped(likeness))), tally


def shuffle_stream(stream: Stream, eos_id: int, seed: int) -> Stream:
    """Reorder whole documents. A base's unfinished last one goes last, so that it runs into no other."""
    order = permutation(len(stream.documents), seed, "quality")
    unfinished = stream.documents.ids[stream.documents.offsets[1:] - 1][order] != eos_id
    return stream.take(order[np.argsort(unfinished, kind="stable")] if unfinished.sum() == 1 else order)


def token_permutation(count: int, seed: int) -> Ids:
    """The order of `shuffle: tokens`: position `i` holds the token that was at `order[i]`."""
    import torch

    return torch.randperm(count, generator=torch.Generator().manual_seed(seed)).numpy()


def source_metrics(parts: list[Stream], tally: Tally, repeats: int) -> dict[str, Any]:
    """`tokens` counts the repeats; the tally doesn't."""
    tokens = repeats * sum(len(part.documents.ids) for part in parts)
    return {**tally.as_metrics(), "repeats": repeats, "tokens": tokens}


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


def _decoded_likeness(tokenizer: Tokenizer, screen: Screen, documents: Ragged) -> NDArray[np.uint8]:
    markers = set(tokenizer.markers.values())
    texts = [
        tokenizer.decode([token for token in ids if token not in markers]) for ids in documents.to_lists()
    ]
    return screen.of_texts(texts)


def _encode_headed(source: str, tokenizer: Tokenizer, piece: Piece) -> Stream:
    table = piece.read(["text", "file", "line"])
    headers = [
        f"\n\n# === FILE: {file} ===\n\n" if line == WHOLE_FILE else ""
        for file, line in zip(table["file"].to_pylist(), table["line"].to_pylist(), strict=True)
    ]
    texts = pc.binary_join_element_wise(as_text_array(headers), table["text"], as_text_array([""])[0])
    return _encoded(source, tokenizer, table, texts)
