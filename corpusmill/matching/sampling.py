"""Pick the documents that serve a request, before any tokenizer exists.

Each rule takes the rows that were chosen earlier and the rows that it may add. It returns the first part of
the earlier ones that serves the request, or all of them and then some new ones.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from corpusmill.chat.chat import prompts_of, turn_offsets
from corpusmill.core.arrays import (
    Flags,
    Ids,
    as_text_array,
    batches,
    earlier_copies,
    row_hashes,
    row_sums,
    scramble,
    text_buffers,
    text_hashes,
    to_arrow,
    to_flags,
)
from corpusmill.core.documents import CHAT, join_documents, origin_hashes
from corpusmill.core.errors import CorpusmillError, budget_missed
from corpusmill.core.snapshots import Piece, Snapshot
from corpusmill.matching.boilerplate import common_shares
from corpusmill.settings.scored import Request

Hashes = NDArray[np.uint64]

MAX_SET_ASIDE_BYTES = 1 << 30  # Every stage that trains needs about seven times as much memory for its index.

_ALL_BOILERPLATE = 0.9  # of a document's n-grams; all that have its licence would then be its copies
_MOST_PASSED_OVER = 10_000  # for their boilerplate, since each candidate is read
AUTO_ONE_IN, AUTO_MOST = 20, 200  # `auto` takes a twentieth of the documents and of the bytes, up to 200
_SPARED_ONE_IN = 8  # It takes a single document of up to this share, if none is smaller.
_PROMPTS_TO_SPARE_ONE = 10  # from so many on, a fraction that rounds to none still takes one
_SURPLUS = 0.1  # for documents that a later change of the cleaning rules drops
_DOUBT_SURPLUS = 0.5  # where too few documents are sure to give a row
_FILTERED_DOCUMENTS = 6  # This many are due to pass a selection, so that all are unlikely to fail.
_MEASURED = 256  # documents whose tokens per byte stand for their source's
_BATCH_BYTES = 4 << 20


@dataclass(frozen=True)
class Pool:
    """A few numbers for each document of a source."""

    source: Snapshot
    own: Hashes  # of its content or its prompt, as this source has it
    keys: Hashes  # the same as its root source has it, which no cleaning step changes
    origins: Hashes
    sizes: Ids  # in bytes
    is_single: Flags  # whether its origin is its alone, here and in the root source

    def take(self, rows: Ids, columns: list[str] | None = None) -> pa.Table:
        """Read these documents, in this order. There must be at least one."""
        order = np.argsort(rows, kind="stable")
        firsts = [piece.first for piece in self.source.pieces]
        parts = np.split(rows[order], np.searchsorted(rows[order], firsts[1:]))
        wanted = {
            piece.first: part for piece, part in zip(self.source.pieces, parts, strict=True) if len(part)
        }
        pieces = tuple(piece for piece in self.source.pieces if piece.first in wanted)
        some = Snapshot(self.source.name, self.source.manifest, pieces)
        tables = list(some.map(partial(_rows_of, wanted, columns), self.source.name))
        return join_documents(tables).take(to_arrow(np.argsort(order)))

    def texts(self, rows: Ids) -> pa.Array:
        return as_text_array(self.take(rows, ["text"])["text"])

    def distinct(self, is_usable: Flags) -> Ids:
        """Return the first usable row of each document or prompt, in the source's order."""
        rows = np.flatnonzero(is_usable)
        rows = rows[earlier_copies(self.keys[rows]) == 0]
        return np.asarray(rows[earlier_copies(self.own[rows]) == 0])


def pool_of(source: Snapshot, root: Snapshot, *, by_prompt: bool = False) -> Pool:
    """Hash a source's documents, and find each one's hash in the root source by its origin."""
    own, origins, sizes = _scan(source, by_prompt)
    is_single, keys = _is_alone(origins), own
    if root.name != source.name:
        root_keys, root_origins, _ = _scan(root, by_prompt)
        alone = _is_alone(root_origins)
        places = places_in(root_origins[alone], origins)
        # Two sources of a list may each have a version of one document.
        is_single = (is_single | ("by_source" in source.manifest)) & (places >= 0)
        keys = own.copy()
        keys[is_single] = root_keys[alone][places[is_single]]
    return Pool(source, own, keys, origins, sizes, is_single)


def places_in(values: Hashes, wanted: Hashes) -> Ids:
    """Return the first place in `values` of each wanted value, or -1."""
    if not len(values):
        return np.full(len(wanted), -1)
    order = np.argsort(values, kind="stable")
    places = order[np.minimum(np.searchsorted(values[order], wanted), len(values) - 1)]
    return np.where(values[places] == wanted, places, -1)


def content_hashes(table: pa.Table, *, by_prompt: bool = False) -> Hashes:
    """Hash each document's content. With `by_prompt`, a chat is hashed only up to its first answer."""
    hashes, turns = text_hashes(table["text"]), table["turns"].combine_chunks()
    if len(chats := np.flatnonzero(to_flags(turns.is_valid()))):
        turns = turns.take(to_arrow(chats))
        if by_prompt:
            hashes[chats] = text_hashes(prompts_of(turns))
        else:
            data, offsets = text_buffers(turns.flatten().field("content"))
            hashes[chats] ^= scramble(row_hashes(data, offsets[turn_offsets(turns)]))
    if not by_prompt and CHAT in table.column_names and table[CHAT].null_count < len(table):
        cells = text_hashes(table[CHAT].drop_null())
        hashes[to_flags(table[CHAT].is_valid())] += scramble(cells)
    return hashes


def pick(request: Request, pool: Pool, earlier: Ids, new: Ids) -> Ids:
    """Return the rows that serve a request. `new` is in the order of preference."""
    if not len(earlier) + len(new):
        return earlier
    rules = {"auto": _automatic, "documents": _counted, "rows": _for_rows, "tokens": _for_tokens}
    return rules.get(request.unit, _for_chats)(request, pool, earlier, new)


def refuse_too_large(request: Request, size: int) -> None:
    """Stop if a request brings the test split and the validation text to more bytes than the limit."""
    if size > MAX_SET_ASIDE_BYTES:
        remedy = "Name a smaller source, or set its max_documents" if request.unit == "all" else "Lower it"
        raise CorpusmillError(
            f"params.yaml: {request.setting} takes the test and validation text to {size >> 20:,} MB, "
            f"over the limit of {MAX_SET_ASIDE_BYTES >> 20:,} MB, as every stage holds an index of it. "
            f"{remedy}: a few million tokens are enough for a loss."
        )


def least_tokens(texts: pa.Array) -> Ids:
    """Count tokens from below, for any usual tokenizer and any script.

    No token spans a space. Where words are not spaced, a token seldom has more than three characters of
    Chinese or Japanese, or twelve bytes of another script, such as Thai.
    """
    counts = []
    for batch in batches(texts, _BATCH_BYTES):
        data, offsets = text_buffers(batch)
        is_ink = data > ord(" ")
        starts = is_ink.copy()
        starts[1:] &= ~is_ink[:-1]
        firsts = offsets[:-1][np.diff(offsets) > 0]
        starts[firsts] = is_ink[firsts]
        ideographs = row_sums((data >= 0xE3) & (data <= 0xE9), offsets)  # by the first byte of each
        bounds = [row_sums(starts, offsets), ideographs // 3, row_sums(is_ink, offsets) // 12]
        counts.append(np.maximum.reduce(bounds))
    return np.concatenate(counts)


def _counted(request: Request, pool: Pool, earlier: Ids, new: Ids) -> Ids:
    count = int(request.amount)
    if len(earlier) + len(new) < count:
        raise budget_missed(request.setting, count, len(earlier) + len(new), "distinct documents")
    return np.concatenate([earlier, _boilerplate_last(pool, new, count - len(earlier))])[:count]


def _automatic(request: Request, pool: Pool, earlier: Ids, new: Ids) -> Ids:
    """Take a twentieth of the documents, passing over any that would make it more of the bytes."""
    count = min(max(1, (len(earlier) + len(new)) // AUTO_ONE_IN), AUTO_MOST)
    total = int(pool.sizes[earlier].sum() + pool.sizes[new].sum())
    if len(earlier):
        fitting = np.searchsorted(np.cumsum(pool.sizes[earlier]), total // AUTO_ONE_IN, side="right")
        return earlier[: min(count, max(1, int(fitting)))]
    new = _boilerplate_last(pool, new[pool.sizes[new] <= total // _SPARED_ONE_IN], count)
    rows = _within(new, pool.sizes, total // AUTO_ONE_IN, documents=count)
    if len(new) and 2 * pool.sizes[rows].sum() < (typical := np.median(pool.sizes[new])):
        return new[pool.sizes[new] >= typical][:1]  # Only scraps fit, such as the last section of a file.
    return rows


def _for_tokens(request: Request, pool: Pool, earlier: Ids, new: Ids) -> Ids:
    """Take enough bytes for a count of tokens, and at most half of the source."""
    order = np.concatenate([earlier, new])
    measured = order[:_MEASURED]
    per_token = pool.sizes[measured].sum() / max(1, least_tokens(pool.texts(measured)).sum())
    size = math.ceil(request.amount * per_token * (1 + _SURPLUS))
    documents = math.ceil(_FILTERED_DOCUMENTS * request.surplus) if request.surplus > 1 else 1
    needed = max(documents, int(np.searchsorted(np.cumsum(pool.sizes[earlier]), size)) + 1)
    if needed <= len(earlier):
        return earlier[:needed]
    taken = int(pool.sizes[earlier].sum())
    room = int(pool.sizes[order].sum()) // 2 - taken
    refuse_too_large(request, min(size, taken + room))  # before so much is read
    likely = int(np.searchsorted(np.cumsum(pool.sizes[new]), size - taken)) + documents
    new = _boilerplate_last(pool, new, likely)
    more = _within(new, pool.sizes, room, documents=documents - len(earlier), size=size - taken)
    return np.concatenate([earlier, more])


def _for_rows(request: Request, pool: Pool, earlier: Ids, new: Ids) -> Ids:
    """Take the first documents that are long enough for a row. If too few surely are, take the longest."""
    tokens, rows = request.row_tokens, int(request.amount)
    new = new[pool.sizes[new] >= tokens - 1]  # a tokenizer may add a space
    order = np.concatenate([earlier, _boilerplate_last(pool, new, rows)])
    if not len(order):
        return order
    if request.surplus > 1:
        rows += math.ceil(_FILTERED_DOCUMENTS * request.surplus)
    if not request.is_direct:
        rows = max(1, min(rows, len(order) // 2), min(rows, len(earlier)))

    def with_surplus(share: float) -> int:
        return min(len(order), rows + math.ceil(share * max(0, min(rows, len(order) - rows))))

    needed, seen = with_surplus(_SURPLUS), 2 * rows
    while True:
        texts = pool.texts(order[:seen])
        # Documents that start alike may give the same row, which counts once.
        starts = pc.utf8_slice_codeunits(texts, 0, 2 * tokens)
        least = np.where(earlier_copies(text_hashes(starts)) == 0, least_tokens(texts), 0)
        if np.count_nonzero(least >= tokens) >= needed or seen >= len(order):
            break
        seen *= 4
    if np.count_nonzero(least >= tokens) >= needed:
        sure = np.flatnonzero(least >= tokens)[:needed]
    else:
        sure = np.sort(np.argsort(-least, kind="stable")[: with_surplus(_DOUBT_SURPLUS)])
    # The documents between the sure ones may give rows too. They come along, unless they are many.
    span = np.arange(sure[-1] + 1)
    return order[span if len(span) <= 1.5 * len(sure) else np.union1d(span[: len(earlier)], sure)]


def _for_chats(request: Request, pool: Pool, earlier: Ids, new: Ids) -> Ids:
    """Take a fraction of the prompts, passing over any that a large part of all the chats have."""
    prompts, chats = np.unique(pool.own, return_counts=True)
    count = max(round(request.amount * (len(earlier) + len(new))), int(len(prompts) >= _PROMPTS_TO_SPARE_ONE))
    most = max(1, max(2 * request.amount, 0.1) * len(pool.own))
    new = new[chats[np.searchsorted(prompts, pool.own[new])] <= most]
    return np.concatenate([earlier, new])[: max(0, min(count, len(prompts) - 1))]


def _within(rows: Ids, sizes: Ids, room: int, *, documents: int, size: int = 0) -> Ids:
    """Take rows until they are so many and so large, passing over those that don't fit in `room` bytes."""
    taken: list[int] = []
    for row in rows[sizes[rows] <= room]:
        if len(taken) >= documents and size <= 0:
            break
        if sizes[row] <= room:
            taken.append(row)
            room, size = room - sizes[row], size - sizes[row]
    return np.array(taken, np.int64)


def _boilerplate_last(pool: Pool, rows: Ids, count: int) -> Ids:
    """Reorder the first rows, so that `count` of them take mostly boilerplate only as a last resort."""
    if count <= 0 or not len(rows):
        return rows
    first, rest = np.split(rows, [count + min(count, _MOST_PASSED_OVER) + AUTO_MOST])
    shares = common_shares(pool.texts(first), pool.source)
    is_mostly, is_all = shares >= 0.5, shares >= _ALL_BOILERPLATE
    return np.concatenate([first[~is_mostly], first[is_mostly & ~is_all], rest, first[is_all]])


def _scan(source: Snapshot, by_prompt: bool) -> tuple[Hashes, Hashes, Ids]:
    parts = source.map(partial(_scan_piece, by_prompt), source.name, remember=True)
    own, origins, sizes = map(np.concatenate, zip(*parts, strict=True))
    return own, origins, sizes


def _scan_piece(by_prompt: bool, piece: Piece) -> tuple[Hashes, Hashes, Ids]:
    table = piece.read(["text", "file", "line", "turns", CHAT])
    sizes = np.diff(text_buffers(table["text"])[1])
    return content_hashes(table, by_prompt=by_prompt), origin_hashes(table), sizes


def _rows_of(wanted: dict[int, Ids], columns: list[str] | None, piece: Piece) -> pa.Table:
    return piece.read(columns).take(to_arrow(wanted[piece.first] - piece.first))


def _is_alone(values: Hashes) -> Flags:
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray(counts[inverse] == 1)
