"""Stream a whole source into a trainer's files, in bounded memory."""

import hashlib
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from corpusmill.artifacts.shard_formats import FORMAT_VERSION, FORMATS, MANIFEST, Layout, ShardFormat
from corpusmill.artifacts.streams import Stream, nothing_encoded
from corpusmill.core.arrays import Ids, Ragged, digests, to_arrow
from corpusmill.core.documents import Tally
from corpusmill.core.errors import CorpusmillError, budget_missed, warn
from corpusmill.core.files import atomic_folder, write_json
from corpusmill.core.origins import MIXED_FROM, ORIGINS, origins_of, origins_writer
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import PIECE_BYTES, Piece, Snapshot
from corpusmill.core.terminal import progress
from corpusmill.matching.held_out import (
    COMPARED,
    NOTHING_HELD_OUT,
    REASONS,
    HeldOut,
    Screen,
    all_held_out,
    count_drops,
    is_dropped,
)
from corpusmill.tokens.tokenizer import Tokenizer, count_unknown, warn_of_unknown

# MERGED From a source to the documents of a shard set: leave out the held-out ones, encode and delimit the
# rest.

Result = TypeVar("Result")

_HUGE_BYTES = 2 * PIECE_BYTES


class ChatEncoder(Protocol):
    """Encodes chats with their roles, and other documents as plain text."""

    @property
    def holds_gil(self) -> bool: ...

    def documents(self, table: pa.Table, tally: Tally) -> tuple[Ids, Ragged]:
        """The rows that it could encode, and their ids. It counts the others as dropped."""


@dataclass(frozen=True)
class ShardEncoder:
    tokenizer: Tokenizer
    format: ShardFormat
    chats: ChatEncoder | None

    def parts(
        self, source: Snapshot, screen: Screen, tally: Tally, label: str
    ) -> Generator[Stream, None, None]:
        """Each piece's documents. `tally` counts those that are left out, as read and as dropped."""
        holds_gil = self.chats is not None and self.chats.holds_gil
        encode = partial(self._encode, source.name, screen)
        encoded = source.map(partial(_unless_among, _huge_pieces(source), encode), label, holds_gil=holds_gil)
        with closing(encoded):
            for piece, result in zip(source.pieces, encoded, strict=True):
                part, drops = result or encode(piece)  # a huge piece is encoded here, alone, to save memory
                tally.add(drops)
                if len(part.documents):
                    yield part
                del part  # free its ids before the next piece is encoded

    def _encode(self, source: str, screen: Screen, piece: Piece) -> tuple[Stream, Tally]:
        drops = Tally()
        is_plain = screen.held is None and self.chats is None
        table = piece.read([*(["text"] if is_plain else COMPARED), "file", "line", MIXED_FROM])
        if table[MIXED_FROM].null_count:  # not from a mix
            table = table.drop_columns([MIXED_FROM])
        likeness = screen.of_documents(table)
        count_drops(likeness, drops)
        table = _with_rows(table, np.flatnonzero(~is_dropped(likeness)))
        dtype, before = self.format.dtype(self.tokenizer.vocab_size), self.format.delimiter_first
        if self.chats is None:
            documents = self.tokenizer.encode_delimited(table["text"], dtype, before=before)
        else:
            rows, encoded = self.chats.documents(table, drops)
            table = _with_rows(table, rows)
            documents = encoded.astype(dtype).delimited(self.tokenizer.eos_id, before=before)
        origins = origins_of(source, table, documents.lengths)
        if self.format.needs_text:
            origins = origins.append_column("text", table["text"])
        part = Stream(documents, origins).without_empty(drops)
        drops.read = drops.dropped.total()
        return part, drops


def _huge_pieces(source: Snapshot) -> set[Path]:
    """Those that a very long document makes several times the usual size."""
    huge = set[Path]()
    if 2 ** len(source.manifest.get("length_histogram", ())) > _HUGE_BYTES:
        for piece in source.pieces:
            with suppress(OSError, pa.ArrowException):  # reading the piece gives the better error
                if pq.read_metadata(piece.path).row_group(0).total_byte_size > _HUGE_BYTES:
                    huge.add(piece.path)
    return huge


def _unless_among(paths: set[Path], work: Callable[[Piece], Result], piece: Piece) -> Result | None:
    return None if piece.path in paths else work(piece)


def _with_rows(table: pa.Table, rows: Ids) -> pa.Table:
    return table if len(rows) == len(table) else table.take(to_arrow(np.asarray(rows, np.int64)))


# MERGED Stream a whole source into a trainer's files, in bounded memory.
#
# The validation part is the source's first documents, whose later copies are kept out of the train part.
# Without `validation_tokens` it is the project's held-out documents.
#
# Each loop over parts ends with `del part`, so that a huge document's ids are freed before the next is
# encoded.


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
    held_out: HeldOut = NOTHING_HELD_OUT,
    chats: ChatEncoder | None = None,
    template: str | None = None,
) -> dict[str, Any]:
    """Write the files and return their manifest. `origins` lists the validation documents, then the rest.

    `chats` gives chats their roles, by the `template` that the manifest names.
    """
    format = FORMATS[layout.format]
    if not format.holds(tokenizer.vocab_size):
        raise CorpusmillError(
            f"params.yaml: {setting}.format is {layout.format}, whose ids end at 65535, but {tokenizer.path} "
            f"has {tokenizer.vocab_size} entries. Use megatron, or a smaller tokenizer."
        )
    tokenizer.expect(source.manifest["text_bytes"])
    encoder, tally, splits = ShardEncoder(tokenizer, format, chats), Tally(), {}
    checksums: dict[str, str] = {}
    with (
        closing(encoder.parts(source, held_out.screen_for(source), tally, setting)) as encoded,
        atomic_folder(folder) as unfinished,
        origins_writer(origins, afterwards=lambda: {"sha256": checksums}, **tokenizer.as_metrics()) as append,
    ):
        writer = _Writer(unfinished, layout, tokenizer, append)
        held = {
            name: writer.held_out(snapshot, name, encoder) for name, snapshot in held_out.snapshots.items()
        }
        validation, leftover = _Validation(), list[Stream]()
        if (start := next(encoded, None)) is None:
            raise _nothing_left(source, tokenizer, tally, setting)
        parts = chain(iter([start]), encoded)
        del start  # so that it is freed once written
        if validation_tokens:
            first = _up_to(parts, validation_tokens, leftover.append, f"{setting}.validation_tokens")
            splits["val"] = writer.split("val", validation.remember(first, tally))
            tally.kept += splits["val"]["documents"]
        elif any(entry["documents"] for entry in held.values()):
            each = (
                encoder.parts(snapshot, Screen(), Tally(), setting)
                for snapshot in held_out.snapshots.values()
            )
            splits["val"] = writer.split("val", chain.from_iterable(each))
        train = validation.keep_out(chain(leftover, parts), tally)
        if train_tokens is not None:
            unused = lambda rest: tally.drop("past_train_tokens", len(rest.documents))  # noqa: E731
            train = _up_to(train, train_tokens, unused, f"{setting}.train_tokens")
        splits["train"] = writer.split("train", train)
        tally.kept += splits["train"]["documents"]
        if splits["train"]["documents"] == 0:
            raise CorpusmillError(
                f"params.yaml: {setting}.validation_tokens is {validation_tokens}, which leaves nothing to "
                "train on. Lower it, or give it more text."
            )
        format.write_extras(unfinished, tokenizer)
        checksums |= _checksums(unfinished, writer.checksums, setting)
        manifest = {
            "format_version": FORMAT_VERSION,
            "format": layout.format,
            "dtype": format.dtype(tokenizer.vocab_size).name,
            "source": source.name,
            **tokenizer.as_metrics(),
            "delimiter_id": tokenizer.eos_id,
            "template": template,
            **tally.as_metrics(),
            "unknown_tokens": writer.unknown_tokens.total(),
            "splits": splits,
            **({"validation": "held_out"} if "val" in splits and not validation_tokens else {}),
            **({"held_out": held} if held_out else {}),
            **held_out.as_metrics(),
            "sha256": checksums,
        }
        write_json(unfinished / MANIFEST, manifest)
    # Of the train part alone, as held-out text from other sources could hide them.
    unknown, tokens = writer.unknown_tokens["train"], splits["train"]["tokens"]
    warn_of_unknown(tokenizer, unknown, tokens, f"{setting}.tokenizer")
    if "anneal" in source.manifest and (tally.read < len(source) or tally.dropped["past_train_tokens"]):
        warn(
            f"{setting}.train_tokens cuts off the end of {source.name}, "
            "which is its anneal. Set the budget on the mix."
        )
    for warning in format.warnings(layout, manifest, setting):
        warn(warning)
    return manifest


@dataclass
class _Writer:
    """Each method writes some files, and returns their entry in the manifest."""

    folder: Path
    layout: Layout
    tokenizer: Tokenizer
    append_origins: Callable[[pa.Table], None]
    unknown_tokens: Counter[str] = field(default_factory=Counter)  # by split
    checksums: dict[str, str] = field(default_factory=dict)  # of the files that hold ids and nothing else

    def split(self, name: str, parts: Iterable[Stream]) -> dict[str, Any]:
        def recorded() -> Iterator[Stream]:
            for part in parts:
                self.append_origins(part.origins.select(ORIGINS.names))
                self.unknown_tokens[name] += count_unknown(self.tokenizer, part.documents.ids)
                yield part
                del part

        return self._write(name, recorded())

    def held_out(self, documents: Snapshot, name: str, encoder: ShardEncoder) -> dict[str, Any]:
        (self.folder / "held_out").mkdir(exist_ok=True)
        tally = Tally()
        entry = self._write(f"held_out/{name}", encoder.parts(documents, Screen(), tally, name))
        return entry | {"dropped": tally.as_metrics()["dropped"]}

    def _write(self, name: str, parts: Iterable[Stream]) -> dict[str, Any]:
        format, digest = FORMATS[self.layout.format], hashlib.sha256()
        counts = {"documents": 0, "tokens": 0}

        def counted() -> Iterator[Stream]:
            for part in parts:
                for key, count in part.as_metrics().items():
                    counts[key] += count
                if not format.header_bytes:  # hashing here overlaps with the workers' encoding
                    digest.update(part.documents.ids.data)
                yield part
                del part

        files = format.write(self.layout, self.folder, name, counted())
        if not format.header_bytes and len(files["files"]) == 1:
            self.checksums[files["files"][0]] = digest.hexdigest()
        return counts | files


def _checksums(folder: Path, known: dict[str, str], label: str) -> dict[str, str]:
    def sha256(name: str) -> str:
        with (folder / name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    unknown, found = [name for name in names if name not in known], dict(known)
    with progress(f"{label} checksums", total=len(unknown), unit="file") as bar:
        for name, checksum in zip(unknown, thread_map(sha256, unknown), strict=True):
            found[name] = checksum
            bar.update(1)
    return {name: found[name] for name in names}


def _nothing_left(source: Snapshot, tokenizer: Tokenizer, tally: Tally, setting: str) -> CorpusmillError:
    if tally.dropped["no_tokens"]:
        return nothing_encoded(f"{setting}.tokenizer", tokenizer)
    if reasons := sorted((+tally.dropped).keys() - REASONS.values()):
        return CorpusmillError(
            f"params.yaml: {setting}.template can write none of the chats of {source.name} "
            f"({', '.join(reasons)}). Choose another template."
        )
    return all_held_out(source.name)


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
        del part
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
            del part

    def keep_out(self, parts: Iterator[Stream], tally: Tally) -> Iterator[Stream]:
        lengths = np.array(sorted(self._lengths), np.int64)
        for part in parts:
            rows = np.flatnonzero(np.isin(part.documents.lengths, lengths))
            suspects = part.documents.take(rows)
            copies = rows[[digest in self._digests for digest in digests(suspects.ids, suspects.offsets)]]
            tally.read += len(part.documents)
            tally.drop("copy_of_validation", len(copies))
            yield part.take(np.delete(np.arange(len(part.documents)), copies)) if len(copies) else part
            del part, suspects
