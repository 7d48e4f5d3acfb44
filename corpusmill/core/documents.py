"""The one record type: documents travel as Arrow tables with this schema."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from corpusmill.core.arrays import Texts, as_text_array, to_arrow
from corpusmill.core.order import permutation, random_numbers
from corpusmill.core.turns import TURNS, Turn

WHOLE_FILE = 0  # the `line` of a document that is all of its file

DOCUMENTS = pa.schema(
    [
        ("text", pa.large_string()),
        ("file", pa.large_string()),  # forward slashes, from the project's root or the dataset's
        ("line", pa.int64()),  # from 1: the line where it starts, or its row in a table
        ("turns", TURNS),  # null unless the document is a chat
    ]
)


def documents(
    texts: Texts, file: str, lines: ArrayLike, turns: "Sequence[list[Turn] | None] | pa.Array | None" = None
) -> pa.Table:
    """A table of documents that come from one file."""
    text = as_text_array(texts)
    if turns is None:
        turns = pa.nulls(len(text), TURNS)
    elif not isinstance(turns, pa.Array):
        turns = pa.array(turns, TURNS)
    files = pa.repeat(as_text_array([file])[0], len(text))
    return pa.Table.from_arrays([text, files, to_arrow(np.asarray(lines, np.int64)), turns], schema=DOCUMENTS)


def shuffle_documents(
    tables: Iterable[pa.Table], *, seed: int, buffer: int, wanted: int | None = None
) -> Iterator[pa.Table]:
    """Each arriving document evicts a random one from a full buffer; the rest leave in random order.

    The order does not depend on how the documents are cut into tables, nor on `wanted`, which only
    stops this from reading further ahead than the caller needs.
    """
    held: list[pa.Table] = []
    waiting = -buffer  # documents held beyond the buffer
    evicted = 0
    for table in tables:
        held.append(table)
        waiting += len(table)
        # Evicting copies the buffer, so let arrivals pile up first.
        if waiting > 0 and (waiting >= buffer // 4 or (wanted is not None and evicted + waiting >= wanted)):
            yield _evict(held, buffer, seed, evicted)
            evicted, waiting = evicted + waiting, 0
    if waiting > 0:
        yield _evict(held, buffer, seed, evicted)
    if held:
        rest = _merge(held)
        yield rest.take(to_arrow(permutation(len(rest), seed, "drain")))


def _evict(held: list[pa.Table], buffer: int, seed: int, evicted: int) -> pa.Table:
    """Return the evicted documents, and leave just the buffer in `held`."""
    table = _merge(held)
    slots, leaving = list(range(buffer)), []
    draws = random_numbers(seed, "buffer", len(table) - buffer, start=evicted) % np.uint64(buffer)
    for arrival, slot in enumerate(draws.tolist(), buffer):
        leaving.append(slots[slot])
        slots[slot] = arrival
    held.append(table.take(to_arrow(slots)))
    return table.take(to_arrow(leaving))


def _merge(held: list[pa.Table]) -> pa.Table:
    """Move the tables into one, so that their memory is free before it is copied again."""
    table = pa.concat_tables(held).combine_chunks()
    held.clear()
    return table
