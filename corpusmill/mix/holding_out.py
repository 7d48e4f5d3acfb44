"""Set a source's first distinct documents aside, as a snapshot of their own."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from corpusmill.core.arrays import digests, text_buffers, to_arrow
from corpusmill.core.counts import Tally
from corpusmill.core.documents import chat_values
from corpusmill.core.errors import CorpusmillError, budget_missed, warn
from corpusmill.core.files import atomic_folder, write_json
from corpusmill.core.snapshots import Snapshot, write_snapshot
from corpusmill.core.turns import text_of_turns

FORMAT_VERSION = 1
MANIFEST = "_held_out.json"
AUTO_ONE_IN, AUTO_MOST = 20, 200  # `auto` takes a twentieth of the distinct documents, up to 200
MAX_BYTES = 256 << 20  # of all held-out text; its index takes about 15 times as much memory to build

_Identity = tuple[bytes, str, str | None]


def write_held_out(
    folder: Path, sources: Mapping[str, Snapshot], counts: Mapping[str, int | Literal["auto"] | None]
) -> dict[str, Any]:
    """Write a snapshot in `folder` for each source, and return the metrics of each."""
    metrics, room = {}, MAX_BYTES
    with atomic_folder(folder) as unfinished:
        for name, source in sorted(sources.items()):
            asked, tally = counts[name], Tally()
            count = automatic_count(source) if asked == "auto" else asked
            if count == 0:
                warn(f"held_out.{name} holds nothing out, since the source has only one distinct document.")
                continue
            tables = first_distinct(source, count, tally, max_bytes=room)
            about = {"dataset": source.manifest.get("dataset"), "source": name}
            manifest = write_snapshot(
                unfinished / name, tables, tally=tally, about=about, setting=f"held_out.{name}"
            )
            metrics[name] = {**tally.as_metrics(), **{key: manifest[key] for key in ("text_bytes", "sha256")}}
            room -= manifest["text_bytes"]
        write_json(unfinished / MANIFEST, {"format_version": FORMAT_VERSION, "sources": list(metrics)})
    return metrics


def automatic_count(source: Snapshot) -> int:
    """At least one, if that leaves one to train on."""
    seen = set[_Identity]()
    for piece in source.pieces:
        seen.update(_identities(piece.read()))
        if len(seen) >= AUTO_ONE_IN * AUTO_MOST:
            return AUTO_MOST
    return min(max(1, len(seen) // AUTO_ONE_IN), len(seen) - 1)


def first_distinct(
    source: Snapshot, count: int | None, tally: Tally, *, max_bytes: int = MAX_BYTES
) -> Iterator[pa.Table]:
    """The first `count` documents that differ in their text or chat, or all that do."""
    seen, text_bytes = set[_Identity](), 0
    for piece in source.pieces:
        table, rows = piece.read(), []
        for row, key in enumerate(_identities(table)):
            tally.read += 1
            if key in seen:
                tally.drop("exact_duplicate")
                continue
            seen.add(key)
            rows.append(row)
            if len(seen) == count:
                break
        text_bytes += int(np.diff(text_buffers(table["text"])[1])[rows].sum())
        if text_bytes > max_bytes:
            raise CorpusmillError(
                f"params.yaml: held_out.{source.name} takes the held-out text over the limit of "
                f"{MAX_BYTES >> 20} MB. Hold out fewer documents: a few hundred are enough for a loss."
            )
        yield table.take(to_arrow(np.array(rows, np.int64)))
        if len(seen) == count:
            return
    if count is not None:
        raise budget_missed(f"held_out.{source.name}", count, len(seen), "distinct documents")


def _identities(table: pa.Table) -> Iterator[_Identity]:
    chats = (text_of_turns(turns or []) for turns in table["turns"].to_pylist())
    return zip(digests(*text_buffers(table["text"])), chats, chat_values(table), strict=True)
