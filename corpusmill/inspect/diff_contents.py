"""Compare two versions of a source, a vocabulary or an artifact, by 64-bit keys of their rows."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.artifacts.open import Contents, TokenSplit
from corpusmill.core.arrays import Ids, earlier_copies, offsets_of, row_hashes, text_hashes
from corpusmill.core.documents import origin_hashes
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.parallel import thread_map
from corpusmill.core.snapshots import Piece, Snapshot, open_snapshot
from corpusmill.core.terminal import progress
from corpusmill.curate.drops import read_dropped
from corpusmill.inspect.documents import documents_at
from corpusmill.inspect.measure import measure_usage, piece_label
from corpusmill.tokens.tokenizer import Spelling, Tokenizer

Keys: TypeAlias = NDArray[np.uint64]
Example: TypeAlias = tuple[str, str]  # where it came from, and its text

_EXAMPLE_CHARACTERS = 70
_CONTEXT_CHARACTERS = 20

_UNITS = {"windows": "rows", "stream": "documents", "sft": "examples", "shards": "documents"}
_EXAMPLE_TOKENS = 100_000  # decoded in search of the place where two versions part
_PIECES_AN_EXAMPLE = 4  # So many entries of a vocabulary are shown for each example asked for.

DocumentKeys: TypeAlias = Callable[[pa.Table, pa.Table], tuple[Keys, Keys, str]]


@dataclass(frozen=True)
class RowChange:
    """The rows that only one of two versions has, with repeats counted."""

    removed: NDArray[np.intp]
    added: NDArray[np.intp]
    common: int
    same_order: bool

    @classmethod
    def between(cls, old: Keys, new: Keys) -> "RowChange":
        removed = _surplus(old, new)
        return cls(removed, _surplus(new, old), len(old) - len(removed), np.array_equal(old, new))

    def __str__(self) -> str:
        if len(self.removed) or len(self.added):
            return f"{len(self.added):,} added, {len(self.removed):,} removed, {self.common:,} in both"
        return f"the same {self.common:,}" + ("" if self.same_order else ", in another order")

    def examples(
        self, old: Callable[[int], Example], new: Callable[[int], Example], count: int
    ) -> Iterator[str]:
        """Yield a line for each of the first rows that were removed and added."""
        removed = [old(row) for row in self.removed[:count].tolist()]
        added = [new(row) for row in self.added[:count].tolist()]
        yield from _excerpts("-", removed, added)
        yield from _excerpts("+", added, removed)


@dataclass
class SourceVersion:
    """One version of a snapshot."""

    folder: Path

    @cached_property
    def _snapshot(self) -> Snapshot:
        return open_snapshot(self.folder)

    @cached_property
    def keys(self) -> tuple[Keys, Keys]:
        """The keys of the documents' texts, and those of their files and lines."""
        parts = []
        # Not `Snapshot.map`, which may use a cluster.
        with progress(self.folder.name, total=len(self._snapshot)) as bar:
            for part in thread_map(_piece_keys, self._snapshot.pieces):
                parts.append(part)
                bar.update(len(part[0]))
        texts, places = zip(*parts, strict=True)
        return np.concatenate(texts), np.concatenate(places)

    def texts_at(self, places: Keys) -> Keys:
        """Return the text key at each place. Sections of one long line count as the first."""
        texts, known = self.keys
        order = np.argsort(known, kind="stable")
        found = order.take(np.searchsorted(known[order], places), mode="clip")
        return np.where(known[found] == places, texts[found], places)

    def example(self, row: int) -> Example:
        document = documents_at(self._snapshot, [row])[row]
        return _place_of(document.origin.file, document.origin.line), document.text

    def drop_reason(self, place: str) -> str | None:
        """Say why the snapshot's step dropped the document at `place`, if it did."""
        listed = read_dropped(self.folder)
        return next((one["reason"] for one in listed if _place_of(one["file"], one["line"]) == place), None)


@dataclass
class ArtifactVersion:
    """One version of a token artifact."""

    contents: Contents
    tokenizer: Tokenizer | None
    tokenizer_sha256: str | None
    tokenizer_md5: str | None  # from dvc.lock, for when neither the tokenizer nor the origins are here
    shuffled_tokens: bool
    labels: dict[str, NDArray[np.bool_] | None]  # of a KTO set, by split

    def has_tokenizer_of(self, other: "ArtifactVersion") -> bool:
        """Tell whether both versions were encoded with one tokenizer, so that their ids compare."""
        if self.tokenizer_sha256 and other.tokenizer_sha256:
            return self.tokenizer_sha256 == other.tokenizer_sha256
        return self.tokenizer_md5 is not None and self.tokenizer_md5 == other.tokenizer_md5

    def rows(self, name: str) -> "_KeyedSplit":
        """Return a split's rows, cut by their origins if those are here."""
        split, labels = self.contents.splits.get(name, TokenSplit(())), self.labels.get(name)
        try:
            return _KeyedSplit(self, split.cut_by_origins(), split.origins and split.origins.table(), labels)
        except CorpusmillError:  # The origins are absent, or those of another build.
            return _KeyedSplit(self, split, None, labels)


@dataclass
class _KeyedSplit:
    version: ArtifactVersion
    split: TokenSplit
    origins: pa.Table | None
    labels: NDArray[np.bool_] | None

    @cached_property
    def _scan(self) -> tuple[Keys, Ids]:
        """The rows' keys and offsets. A shard's dtype and the side of its delimiter don't count."""
        contents, tokenizer = self.version.contents, self.version.tokenizer
        delimiter = contents.manifest.get("delimiter_id", tokenizer.roles.get("eos") if tokenizer else None)
        keys, lengths = [np.zeros(0, np.uint64)], [np.zeros(0, np.int64)]
        with progress("comparing", total=len(self.split), unit="token") as bar:
            for start, batch in self.split.placed_batches(delimiter):
                ids = batch.ids.astype(np.int32, copy=False)
                if self.split.mask is not None:
                    ids = np.where(self.split.mask[start : start + len(ids)], ~ids, ids)
                keys.append(
                    row_hashes(np.roll(ids, -1) if self.split.delimiter_first else ids, batch.offsets)
                )
                lengths.append(batch.lengths)
                bar.update(len(ids))
        return np.concatenate(keys), offsets_of(np.concatenate(lengths))

    @property
    def keys(self) -> Keys:
        """The rows' keys. An answer that changes sides is another example, though its ids are the same."""
        keys = self._scan[0]
        if self.version.contents.manifest.get("kind") == "dpo":
            return np.where(np.arange(len(keys)) % 2, ~keys, keys)
        return keys if self.labels is None else np.where(self.labels, keys, ~keys)

    def example(self, row: int) -> Example:
        offsets = self._scan[1] if self.split.offsets is None else self.split.offsets
        start, stop = offsets[row : row + 2].tolist()
        ids, tokenizer = self.split.read(start, min(stop, start + _EXAMPLE_TOKENS)), self.version.tokenizer
        text = tokenizer.decode(ids) if tokenizer else " ".join(map(str, ids.tolist()))
        if self.origins is None or self.version.shuffled_tokens:
            return f"row {row}", text
        [origin] = self.origins.slice(row, 1).to_pylist()
        return _place_of(origin["file"], origin["line"]), text


def document_changes(
    old: SourceVersion, new: SourceVersion, same_input: Callable[[Keys], bool], examples: int
) -> Iterator[str]:
    """Yield lines on the documents that two snapshots don't share.

    Drop reasons are stored by file and line, so one is shown only if `same_input` says that the step read the
    same text there both times.
    """

    def explained(ours: SourceVersion, theirs: SourceVersion, row: int, verb: str) -> Example:
        place, text = ours.example(row)
        reason = theirs.drop_reason(place)
        if reason and same_input(ours.keys[1][row : row + 1]):
            place += f" ({verb}: {reason})"
        return place, text

    change = RowChange.between(old.keys[0], new.keys[0])
    yield f"documents: {change}"
    yield from change.examples(
        lambda row: explained(old, new, row, "dropped"),
        lambda row: explained(new, old, row, "was dropped"),
        examples,
    )


def row_changes(
    old: ArtifactVersion, new: ArtifactVersion, document_keys: DocumentKeys, examples: int
) -> Iterator[str]:
    """Yield lines on the rows that two versions of an artifact don't share.

    Rows are matched by their ids where both sides have one tokenizer. Ids of different tokenizers don't
    compare, nor do their decoded windows, which end at different places. So rows are also matched by the
    document that they came from.
    """
    names = {**old.contents.splits, **new.contents.splits}
    same_tokenizer = old.has_tokenizer_of(new)
    for name in names:
        unit = _UNITS[new.contents.kind]
        label = f"{name} {unit}" if len(names) > 1 else unit
        before, after = old.rows(name), new.rows(name)
        changes = {}
        if same_tokenizer or not (len(before.split) and len(after.split)):
            changes[label] = RowChange.between(before.keys, after.keys)
        if before.origins is not None and after.origins is not None:
            old_keys, new_keys, basis = document_keys(before.origins, after.origins)
            by_document = RowChange.between(old_keys, new_keys)
            if str(by_document) not in map(str, changes.values()):
                changes[f"{label}, by {basis}"] = by_document
        if not changes:
            yield f"{label}: not compared, as the tokenizers differ and the origins are not in the cache"
        for index, (heading, change) in enumerate(changes.items()):
            yield f"{heading}: {change}"
            if index == 0:
                yield from change.examples(before.example, after.example, examples)


def usage_changes(old: ArtifactVersion, new: ArtifactVersion, examples: int) -> Iterator[str]:
    """Yield lines on the compression, and on the entries of the vocabulary that are in use."""
    if not (old.tokenizer and new.tokenizer):
        yield "vocabulary in use: not compared, as a tokenizer is not in the cache"
        return
    before = measure_usage(old.contents.splits.values(), Spelling(old.tokenizer))
    after = measure_usage(new.contents.splits.values(), Spelling(new.tokenizer))
    if before.bytes_per_token != after.bytes_per_token:
        yield f"bytes per token: {before.bytes_per_token} -> {after.bytes_per_token}"
    by_count = ([piece for piece, _ in usage.pieces.most_common()] for usage in (before, after))
    yield from piece_changes("vocabulary in use", *by_count, examples=examples)


def _surplus(keys: Keys, others: Keys) -> NDArray[np.intp]:
    """Return the rows of `keys` left once each of `others` cancels one: [5, 7, 5], [5] -> [1, 2]."""
    theirs = np.sort(others)
    return np.flatnonzero(
        earlier_copies(keys) >= theirs.searchsorted(keys, "right") - theirs.searchsorted(keys)
    )


def _place_of(file: str, line: int) -> str:
    return f"{file}:{line}" if line else file


def _excerpts(sign: str, examples: Sequence[Example], others: Sequence[Example]) -> Iterator[str]:
    """Yield a line for each example. An edited document is shown from just before the edit."""
    for place, text in examples:
        other = dict(others).get(place, text)
        alike = len(os.path.commonprefix([text, other])) if other != text else 0  # noqa: RUF071
        start = max(0, alike - _CONTEXT_CHARACTERS)
        end = start + _EXAMPLE_CHARACTERS
        head, tail = "..." if start else "", "..." if end < len(text) else ""
        yield f"  {sign} {place}  {head}{text[start:end]}{tail}"


def _piece_keys(piece: Piece) -> tuple[Keys, Keys]:
    table = piece.read(["text", "file", "line"])
    return text_hashes(table["text"]), origin_hashes(table)


def piece_changes(label: str, *sides: Iterable[bytes], examples: int) -> Iterator[str]:
    """Yield lines on the entries that two vocabularies don't share."""
    old, new = map(dict.fromkeys, sides)
    lost, gained = [piece for piece in old if piece not in new], [piece for piece in new if piece not in old]
    if lost or gained:
        yield f"{label}: {len(gained):,} gained, {len(lost):,} lost, {len(old) - len(lost):,} in both"
    for sign, pieces in (("-", lost), ("+", gained)):
        if shown := pieces[: _PIECES_AN_EXAMPLE * examples]:
            yield f"  {sign} {' '.join(map(piece_label, shown))}"
