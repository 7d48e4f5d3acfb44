"""Read and write a stream's .pt file and its origins, some documents at a time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from corpusmill.core.arrays import Ids, offsets_of, to_numpy
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import require
from corpusmill.core.origins import ORIGINS, open_origins, origins_writer
from corpusmill.corpora.buckets import temporary_buckets
from corpusmill.corpora.pt import pt_writer
from corpusmill.corpora.stored import Stored
from corpusmill.corpora.streams import Stream, document_parts
from corpusmill.corpora.token_shuffle import token_shuffler
from corpusmill.tokens.tokenizer import Tokenizer
from corpusmill.tokens.unknown import count_unknown, warn_of_unknown

# Arrow's default for a row group, so that origins written in parts have the bytes of those written at once.
GROUP_ROWS = 1 << 20


def recorded_parts(tokens: "Stored | Ids", origins_path: Path) -> Iterator[Stream]:
    """The documents of a stream that we wrote, whose origins give their lengths."""
    start = 0
    with open_origins(require(origins_path)) as (file, _):
        lengths = file.iter_batches(columns=["tokens"], use_threads=False)
        if (recorded := sum(int(to_numpy(batch["tokens"]).sum()) for batch in lengths)) != len(tokens):
            raise CorpusmillError(
                f"{origins_path.as_posix()} describes {recorded:,} tokens, but its stream has "
                f"{len(tokens):,} tokens. Rebuild both with `dvc repro`, or, if the stream is your own, "
                "move it to another path and name that in quality.base."
            )
        for batch in file.iter_batches(use_threads=False):
            origins, first = pa.Table.from_batches([batch]).replace_schema_metadata(None), 0
            offsets = start + offsets_of(to_numpy(origins["tokens"]))
            for documents in document_parts(tokens, offsets):
                yield Stream(documents, origins.slice(first, len(documents)))
                first += len(documents)
            start = int(offsets[-1])


def write_parts(
    path: Path,
    origins_path: Path,
    parts: Iterable[Stream],
    tokenizer: Tokenizer,
    *,
    setting: str,
    about: dict[str, Any],
    token_seed: int | None = None,
) -> dict[str, int]:
    """Write the stream and its origins, and return their metrics. `setting` names the tokenizer.

    `token_seed` shuffles the single tokens. The origins then describe the stream before that.
    """
    documents = tokens = unknown = 0
    with ExitStack() as stack:
        append_origins = stack.enter_context(_grouped_origins(origins_path, about))
        append: Callable[[Ids], object] = stack.enter_context(pt_writer(path))
        if token_seed is not None:
            append = stack.enter_context(token_shuffler(append, token_seed))
        for part in parts:
            append(part.documents.ids)
            append_origins(part.origins)
            documents, tokens = documents + len(part.documents), tokens + len(part.documents.ids)
            unknown += count_unknown(tokenizer, part.documents.ids)
    warn_of_unknown(tokenizer, unknown, tokens, setting)
    return {"documents": documents, "tokens": tokens, "unknown_tokens": unknown}


@contextmanager
def _grouped_origins(path: Path, about: dict[str, Any]) -> Iterator[Callable[[pa.Table], None]]:
    """Origins wait on disk, where they keep no ids alive, and are written in full row groups at the end."""
    count = 0

    def append(origins: pa.Table) -> None:
        nonlocal count
        for rows in origins.to_batches():
            while len(rows):
                head = rows.slice(0, GROUP_ROWS - count % GROUP_ROWS)
                groups.append(count // GROUP_ROWS, head)
                count, rows = count + len(head), rows.slice(len(head))

    with temporary_buckets(ORIGINS) as groups, origins_writer(path, **about) as write:
        yield append
        for group in range(-(-count // GROUP_ROWS)):
            write(pa.Table.from_batches(groups.drain(group), ORIGINS))
