"""Stream a whole source into a trainer's token files, in constant memory.

The validation part is the source's first documents. Their later copies are kept out of the train part.
"""

from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from corpusmill.core.arrays import Ragged, digests
from corpusmill.core.counts import Tally
from corpusmill.core.errors import CorpusmillError, budget_missed, warn
from corpusmill.core.files import atomic_folder, write_json
from corpusmill.core.origins import origins_of, origins_writer
from corpusmill.core.snapshots import Piece, Snapshot
from corpusmill.corpora.shard_formats import Layout
from corpusmill.corpora.streams import Stream, nothing_encoded
from corpusmill.tokens.tokenizer import Tokenizer

FORMAT_VERSION = 1
MANIFEST = "shards.json"
_LLMC_BATCH_TOKENS = 1 << 19  # of one step in llm.c's GPT-2 runs


def write_shards(
    source: Snapshot,
    tokenizer: Tokenizer,
    folder: Path,
    origins: Path,
    *,
    layout: Layout,
    validation_tokens: int,
    train_tokens: int | None,
    setting: str,
) -> dict[str, Any]:
    """Write the files and return their manifest. `origins` lists the validation documents, then the rest."""
    if tokenizer.vocab_size - 1 > np.iinfo(layout.dtype).max:
        raise CorpusmillError(
            f"params.yaml: {setting}.format is {layout.format}, whose ids end at 65535, but {tokenizer.path} "
            f"has {tokenizer.vocab_size} entries. Use megatron, or a smaller tokenizer."
        )
    tally, splits = Tally(), {}
    pieces = source.map(partial(_encode, source.name, tokenizer, layout), setting)
    with (
        closing(pieces),
        atomic_folder(folder) as unfinished,
        origins_writer(origins, **tokenizer.as_metrics()) as append_origins,
    ):

        def write(split: str, parts: Iterator[Stream]) -> dict[str, Any]:
            documents = tokens = 0
            with layout.writer(unfinished, split) as append:
                for part in parts:
                    append(part.documents)
                    append_origins(part.origins)
                    documents, tokens = documents + len(part.documents), tokens + len(part.documents.ids)
            tally.kept += documents
            _warn_of_short_file(layout, split, tokens, setting)
            files = sorted(file.name for file in unfinished.glob(f"{split}*.bin"))
            return {"documents": documents, "tokens": tokens, "files": files}

        validation, leftover = _Validation(), list[Stream]()
        filled = _with_tokens(pieces, tally, tokenizer, setting)
        if validation_tokens:
            first = _up_to(filled, validation_tokens, leftover.append, f"{setting}.validation_tokens")
            splits["val"] = write("val", validation.remember(first, tally))
        train = validation.keep_out(chain(leftover, filled), tally)
        if train_tokens is not None:
            unused = lambda rest: tally.drop("past_train_tokens", len(rest.documents))  # noqa: E731
            train = _up_to(train, train_tokens, unused, f"{setting}.train_tokens")
        splits["train"] = write("train", train)
        if splits["train"]["documents"] == 0:
            raise CorpusmillError(
                f"params.yaml: {setting}.validation_tokens is {validation_tokens}, which leaves nothing to "
                "train on. Lower it, or give it more text."
            )
        manifest = {
            "format_version": FORMAT_VERSION,
            "format": layout.format,
            "dtype": layout.dtype.name,
            "source": source.name,
            **tokenizer.as_metrics(),
            "delimiter_id": tokenizer.eos_id,
            **tally.as_metrics(),
            "splits": splits,
        }
        write_json(unfinished / MANIFEST, manifest)
    return manifest


def _encode(source: str, tokenizer: Tokenizer, layout: Layout, piece: Piece) -> Stream:
    table = piece.read(["text", "file", "line"])
    encoded = tokenizer.encode(table["text"])
    narrow = Ragged(encoded.ids.astype(layout.dtype, copy=False), encoded.offsets)
    documents = narrow.delimited(tokenizer.eos_id, before=layout.delimiter_first)
    return Stream(documents, origins_of(source, table, documents.lengths))


def _with_tokens(
    parts: Iterator[Stream], tally: Tally, tokenizer: Tokenizer, setting: str
) -> Iterator[Stream]:
    found = 0
    for part in parts:
        filled = part.without_empty(tally)
        tally.read += len(part.documents) - len(filled.documents)
        found += len(filled.documents)
        yield filled
    if not found:
        raise nothing_encoded(f"{setting}.tokenizer", tokenizer)


def _warn_of_short_file(layout: Layout, split: str, tokens: int, setting: str) -> None:
    """llm.c refuses to start if any file is shorter than a batch."""
    whole_files, rest = divmod(tokens, layout.shard_tokens)
    if layout.format == "llmc" and whole_files and 0 < rest <= _LLMC_BATCH_TOKENS < layout.shard_tokens:
        warn(
            f"{split}_{whole_files:06d}.bin holds only {rest} tokens, and llm.c needs a whole batch in every "
            f"file. Change {setting}.shard_tokens or the split's budget, or leave that file out."
        )


def _up_to(
    parts: Iterator[Stream], budget: int, take_rest: Callable[[Stream], None], setting: str
) -> Iterator[Stream]:
    """Documents up to and with the one that reaches the budget. The rest of its part goes to `take_rest`."""
    spent = 0
    for part in parts:
        if spent + len(part.documents.ids) >= budget:
            count = int(np.searchsorted(part.documents.offsets, budget - spent))
            take_rest(part.take(np.arange(count, len(part.documents))))
            yield part.take(np.arange(count))
            return
        spent += len(part.documents.ids)
        yield part
    raise budget_missed(setting, budget, spent, "tokens")


class _Validation:
    """Fingerprints of the validation documents. It counts each document that passes as read."""

    def __init__(self) -> None:
        self._digests: set[bytes] = set()
        self._lengths: set[int] = set()

    def remember(self, parts: Iterator[Stream], tally: Tally) -> Iterator[Stream]:
        for part in parts:
            tally.read += len(part.documents)
            self._digests.update(digests(part.documents.ids, part.documents.offsets))
            self._lengths.update(part.documents.lengths.tolist())
            yield part

    def keep_out(self, parts: Iterator[Stream], tally: Tally) -> Iterator[Stream]:
        lengths = np.array(sorted(self._lengths), np.int64)
        for part in parts:
            rows = np.flatnonzero(np.isin(part.documents.lengths, lengths))
            suspects = part.documents.take(rows)
            copies = rows[[digest in self._digests for digest in digests(suspects.ids, suspects.offsets)]]
            tally.read += len(part.documents)
            tally.drop("copy_of_validation", len(copies))
            yield part.take(np.delete(np.arange(len(part.documents)), copies)) if len(copies) else part
