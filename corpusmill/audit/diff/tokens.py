"""Compare two versions of a vocabulary, or of an artifact of tokens.

Rows are matched by their ids where both sides have one tokenizer. Ids of different tokenizers don't
compare, nor do their decoded windows, which end at different places. So rows are also matched by the
document that they came from.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from corpusmill.audit.diff.rows import Change, Example, Keys, keys_of, place_of
from corpusmill.audit.usage import measure_usage, piece_label
from corpusmill.core.arrays import Ids, offsets_of
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.progress import progress
from corpusmill.outputs.artifacts import Contents, Split
from corpusmill.tokens.tokenizer import Tokenizer

_UNITS = {"windows": "rows", "stream": "documents", "sft": "examples", "shards": "documents"}
_EXAMPLE_TOKENS = 100_000  # decoded in search of the place where two versions part
_PIECES_AN_EXAMPLE = 4

DocumentKeys: TypeAlias = Callable[[pa.Table, pa.Table], tuple[Keys, Keys, str]]


@dataclass
class Version:
    contents: Contents
    tokenizer: Tokenizer | None
    tokenizer_sha256: str | None
    shuffled_tokens: bool
    labels: dict[str, NDArray[np.bool_] | None]  # of a KTO set, by split

    def rows(self, name: str) -> "_KeyedSplit":
        split = self.contents.splits.get(name, Split(()))
        try:
            return _KeyedSplit(
                self, split.cut_by_origins(), split.origins and split.origins.table(), self.labels.get(name)
            )
        except CorpusmillError:  # the origins are absent, or those of another build
            return _KeyedSplit(self, split, None, self.labels.get(name))


@dataclass
class _KeyedSplit:
    version: Version
    split: Split
    origins: pa.Table | None
    labels: NDArray[np.bool_] | None

    @cached_property
    def _scan(self) -> tuple[Keys, Ids]:
        """Each row's key, and the offsets. A shard's dtype and the place of its delimiter don't count."""
        contents, tokenizer = self.version.contents, self.version.tokenizer
        delimiter = contents.manifest.get("delimiter_id", tokenizer.roles.get("eos") if tokenizer else None)
        before = int(self.split.delimiter_first)
        after = int(contents.kind == "shards" and not before)
        keys, lengths, start = [np.zeros(0, np.uint64)], [np.zeros(0, np.int64)], 0
        with progress("comparing", total=len(self.split), unit="token") as bar:
            for batch in self.split.batches(delimiter):
                ids = batch.ids.astype(np.int32, copy=False)
                if self.split.mask is not None:
                    ids = np.where(self.split.mask[start : start + len(ids)], ~ids, ids)
                keys.append(keys_of(ids, batch.offsets[:-1] + before, batch.offsets[1:] - after))
                lengths.append(batch.lengths)
                start += len(ids)
                bar.update(len(ids))
        return np.concatenate(keys), offsets_of(np.concatenate(lengths))

    @property
    def keys(self) -> Keys:
        """An answer that changes sides is another example, though its ids are the same."""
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
        return place_of(origin["file"], origin["line"]), text


def row_changes(old: Version, new: Version, document_keys: DocumentKeys, examples: int) -> Iterator[str]:
    names = {**old.contents.splits, **new.contents.splits}
    same_tokenizer = old.tokenizer_sha256 == new.tokenizer_sha256
    for name in names:
        label = f"{name} " * (len(names) > 1) + _UNITS[new.contents.kind]
        before, after = old.rows(name), new.rows(name)
        changes = {}
        if same_tokenizer or not (len(before.split) and len(after.split)):
            changes[label] = Change.between(before.keys, after.keys)
        if before.origins is not None and after.origins is not None:
            old_keys, new_keys, basis = document_keys(before.origins, after.origins)
            by_document = Change.between(old_keys, new_keys)
            if str(by_document) not in map(str, changes.values()):
                changes[f"{label}, by {basis}"] = by_document
        if not changes:
            yield f"{label}: not compared, as the tokenizers differ and the origins are not in the cache"
        for index, (heading, change) in enumerate(changes.items()):
            yield f"{heading}: {change}"
            if index == 0:
                yield from change.examples(before.example, after.example, examples)


def usage_changes(old: Version, new: Version, examples: int) -> Iterator[str]:
    if not (old.tokenizer and new.tokenizer):
        yield "vocabulary in use: not compared, as a tokenizer is not in the cache"
        return
    before = measure_usage(old.contents.splits.values(), old.tokenizer)
    after = measure_usage(new.contents.splits.values(), new.tokenizer)
    if before.bytes_per_token != after.bytes_per_token:
        yield f"bytes per token: {before.bytes_per_token} -> {after.bytes_per_token}"
    by_count = ([piece for piece, _ in usage.pieces.most_common()] for usage in (before, after))
    yield from _piece_changes("vocabulary in use", *by_count, examples=examples)


def vocabulary_changes(old: Tokenizer, new: Tokenizer, examples: int) -> Iterator[str]:
    by_id = (map(each.vocabulary().piece, range(each.vocab_size)) for each in (old, new))
    return _piece_changes("vocabulary", *by_id, examples=examples)


def _piece_changes(label: str, *sides: Iterable[bytes], examples: int) -> Iterator[str]:
    old, new = map(dict.fromkeys, sides)
    lost, gained = [piece for piece in old if piece not in new], [piece for piece in new if piece not in old]
    if lost or gained:
        yield f"{label}: {len(gained):,} gained, {len(lost):,} lost, {len(old) - len(lost):,} in both"
    for sign, pieces in (("-", lost), ("+", gained)):
        if shown := pieces[: _PIECES_AN_EXAMPLE * examples]:
            yield f"  {sign} {' '.join(map(piece_label, shown))}"
