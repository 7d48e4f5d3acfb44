"""nanochat: text in parquet files, of which the last by name is the validation part.

Rank r of N reads the row groups r, r + N, ... of each file, and waits forever if there are none. So groups
are written `RANKS` at a time. The ids go in tokens/, where nanochat doesn't look, for our own readers.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from corpusmill.core.arrays import to_numpy
from corpusmill.corpora.shard_formats.record import UINT16_IDS, Files, Layout, Manifest, Parts, ShardFormat

RANKS = 64  # any number of ranks that divides this gets equal shares
_ROUND_TOKENS = 1 << 23  # in one round of row groups, which is held in memory
_TEXT = pa.schema([("text", pa.large_string())])


def _write(layout: Layout, folder: Path, name: str, parts: Parts) -> Files:
    ids_path = folder / "tokens" / f"{name}.bin"
    ids_path.parent.mkdir(parents=True, exist_ok=True)
    # nanochat validates on one file, however long.
    file_tokens = layout.shard_tokens if name == "train" else np.inf
    files, filled = list[str](), 0
    with ids_path.open("wb") as ids, ExitStack() as open_file:

        def tables() -> Iterator[pa.Table]:
            for part in parts:
                ids.write(part.documents.ids.data)
                yield part.origins.select(["text", "tokens"])
                del part

        for table in _rounds(tables(), min(_ROUND_TOKENS, layout.shard_tokens)):
            if not filled:
                files.append(f"{name}_{len(files):05d}.parquet")
                options = {"compression": "zstd", "use_dictionary": False, "write_statistics": False}
                writer = open_file.enter_context(pq.ParquetWriter(folder / files[-1], _TEXT, **options))
            groups = min(RANKS, len(table))
            for start, stop in pairwise(len(table) * group // groups for group in range(groups + 1)):
                rows = pa.Table.from_arrays([table["text"].slice(start, stop - start)], schema=_TEXT)
                writer.write_table(rows.combine_chunks(), row_group_size=len(rows))
            filled += int(to_numpy(table["tokens"]).sum())
            if filled >= file_tokens:
                open_file.close()
                filled = 0
    return {"files": [f"tokens/{name}.bin"], "text_files": files}


def _rounds(tables: Iterator[pa.Table], tokens: int) -> Iterator[pa.Table]:
    """Stretches of about `tokens` tokens. Each has `RANKS` documents or more, if there are that many."""
    held = None
    for table in tables:
        held = table if held is None else pa.concat_tables([held, table])
        ends, start = np.append(0, np.cumsum(to_numpy(held["tokens"]))), 0
        while (stop := max(start + RANKS, int(np.searchsorted(ends, ends[start] + tokens)))) + RANKS <= len(
            held
        ):
            yield held.slice(start, stop - start)
            start = stop
        held = held.slice(start)
    if held is not None and len(held):
        yield held


def _warnings(layout: Layout, manifest: Manifest, setting: str) -> Iterator[str]:
    for name, split in manifest["splits"].items():
        if (count := split["documents"]) < RANKS:
            yield (
                f"{setting}: {name} has only {count} documents, so nanochat would wait forever on more than "
                f"{count} ranks. Give that part more text if you have more."
            )


FORMAT = ShardFormat(write=_write, int32_from=UINT16_IDS + 1, needs_text=True, warnings=_warnings)
