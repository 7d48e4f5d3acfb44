"""Token streams: documents end to end, each followed by the end-of-text id."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from corpusmill.core.arrays import Ids, Ragged, as_text_array, digests, text_buffers, to_arrow, to_numpy
from corpusmill.core.counts import Tally
from corpusmill.core.documents import WHOLE_FILE
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.order import permutation
from corpusmill.core.origins import origins_of
from corpusmill.core.snapshots import Piece, Snapshot
from corpusmill.tokens.tokenizer import Tokenizer

BLOCK_TOKENS = 8192  # the unit of shuffling where a base has no end-of-text ids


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


def distinct_documents(
    source: Snapshot, tokenizer: Tokenizer, seen: set[bytes], *, min_chars: int, max_chars: int | None
) -> tuple[list[Stream], Tally]:
    """The source's documents, less the short, the empty and those already `seen`, which this adds to."""
    tally, parts = Tally(), []
    encode = partial(_encode_cut, source.name, tokenizer, max_chars)
    for stream, characters, hashes in source.map(encode, source.name):
        kept, is_empty = [], (stream.documents.lengths == 1).tolist()
        for row, (length, digest) in enumerate(zip(characters.tolist(), hashes, strict=True)):
            if length < min_chars:
                tally.drop("too_short")
            elif is_empty[row]:
                tally.drop("no_tokens")
            elif digest in seen:
                tally.drop("duplicate")
            else:
                seen.add(digest)
                kept.append(row)
        tally.read += len(hashes)
        tally.kept += len(kept)
        tally.note("cut", int((characters[kept] > (max_chars or np.inf)).sum()))
        parts.append(stream.take(kept))
    return parts, tally


def headed_documents(source: Snapshot, tokenizer: Tokenizer) -> tuple[list[Stream], Tally]:
    """The source's documents. One that is a whole file starts with the file's name."""
    tally, encode = Tally(read=len(source)), partial(_encode_headed, source.name, tokenizer)
    parts = [part.without_empty(tally) for part in source.map(encode, source.name)]
    tally.kept = sum(len(part.documents) for part in parts)
    return parts, tally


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
    source: str, tokenizer: Tokenizer, max_chars: int | None, piece: Piece
) -> tuple[Stream, Ids, list[bytes]]:
    table = piece.read(["text", "file", "line"])
    texts = as_text_array(table["text"])
    characters = to_numpy(pc.utf8_length(texts))
    if max_chars is not None:
        texts = pc.utf8_slice_codeunits(texts, 0, min(max_chars, int(characters.max())))
    return _encoded(source, tokenizer, table, texts), characters, digests(*text_buffers(texts))


def _encode_headed(source: str, tokenizer: Tokenizer, piece: Piece) -> Stream:
    table = piece.read(["text", "file", "line"])
    headers = [
        f"\n\n# === FILE: {file} ===\n\n" if line == WHOLE_FILE else ""
        for file, line in zip(table["file"].to_pylist(), table["line"].to_pylist(), strict=True)
    ]
    texts = pc.binary_join_element_wise(as_text_array(headers), table["text"], as_text_array([""])[0])
    return _encoded(source, tokenizer, table, texts)
