"""Where each row or document of an artifact came from, as a parquet file beside the artifact."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import ArrayLike

from corpusmill.core.arrays import as_text_array, to_arrow
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import atomic_file, check_version, require

FORMAT_VERSION = 1
_AFTERWARDS = b"corpusmill.afterwards"
MIXED_FROM = "source"  # the column in which a mix names the source of each document

# One row for each window, example or document, in the artifact's order.
ORIGINS = pa.schema(
    [
        ("source", pa.large_string()),
        ("file", pa.large_string()),
        ("line", pa.int64()),
        ("tokens", pa.int64()),  # its length in the artifact; in a stream, their running sum gives positions
    ]
)


def origins_of(source: str, documents: pa.Table, tokens: ArrayLike) -> pa.Table:
    """Origins for a table with a snapshot's `file` and `line`. A mix's `source` column replaces `source`."""
    if MIXED_FROM in documents.column_names and documents[MIXED_FROM].null_count == 0:
        names = documents[MIXED_FROM]
    else:
        names = pa.repeat(as_text_array([source])[0], len(documents))
    lengths = to_arrow(np.broadcast_to(np.asarray(tokens, np.int64), len(documents)))
    return pa.Table.from_arrays([names, documents["file"], documents["line"], lengths], schema=ORIGINS)


@contextmanager
def origins_writer(
    path: Path, *, afterwards: Callable[[], dict[str, Any]] | None = None, **about: Any
) -> Iterator[Callable[[pa.Table], None]]:
    """Yield a function that appends origins.

    `about` comes back from `read_origins`, with what `afterwards` gives once they are all written.
    """
    schema = ORIGINS.with_metadata({"corpusmill": json.dumps({"format_version": FORMAT_VERSION, **about})})
    options = {"compression": "zstd", "use_dictionary": ["source", "file"], "write_statistics": False}
    with atomic_file(path) as file, pq.ParquetWriter(file, schema, **options) as writer:
        yield lambda origins: writer.write_table(origins.combine_chunks())
        if afterwards:
            writer.add_key_value_metadata({_AFTERWARDS: json.dumps(afterwards())})


def write_origins(path: Path, origins: pa.Table, **about: Any) -> None:
    with origins_writer(path, **about) as append:
        append(origins)


@contextmanager
def open_origins(path: Path) -> Iterator[tuple[pq.ParquetFile, dict[str, Any]]]:
    try:
        with pq.ParquetFile(path) as file:
            about = json.loads(file.schema_arrow.metadata[b"corpusmill"])
            about |= json.loads(file.metadata.metadata.get(_AFTERWARDS, b"{}"))
            check_version(path, about.get("format_version"), FORMAT_VERSION)
            yield file, about
    except (OSError, pa.ArrowException, KeyError, TypeError, ValueError) as error:
        raise CorpusmillError(
            f"{path.as_posix()} can't be read ({error}). Restore it with `dvc checkout --force`."
        ) from None


def read_origins(path: Path) -> tuple[pa.Table, dict[str, Any]]:
    with open_origins(require(path)) as (file, about):
        return file.read().replace_schema_metadata(None), about


def read_about(path: Path) -> dict[str, Any]:
    """What the stage recorded with the origins, such as its tokenizer's hash."""
    with open_origins(require(path)) as (_, about):
        return about
