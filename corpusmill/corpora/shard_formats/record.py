"""What a shard format is."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from corpusmill.corpora.stored import Joined, Stored

if TYPE_CHECKING:  # a reader of shards needs neither
    from corpusmill.corpora.streams import Stream
    from corpusmill.tokens.tokenizer import Tokenizer

UINT16_IDS = 1 << 16

# Documents, already delimited and of the format's dtype. One part can take hundreds of megabytes,
# so a writer lets go of its ids before it asks for the next.
Parts: TypeAlias = "Iterable[Stream]"
Files: TypeAlias = dict[str, list[str]]  # for the manifest: `files` hold the ids, in order
Manifest: TypeAlias = Mapping[str, Any]


@dataclass(frozen=True)
class Layout:
    """One shard set's choice of format."""

    format: str
    vocab_size: int
    shard_tokens: int
    prefix: str | None = None


@dataclass(frozen=True, kw_only=True)
class ShardFormat:
    # Writes one split, or one held-out source, under a name such as `train` or `held_out/web`.
    write: Callable[[Layout, Path, str, Parts], Files]
    int32_from: int | None = None  # the vocabulary size that needs int32; None if ids are always uint16
    delimiter_first: bool = False
    header_bytes: int = 0  # before the ids in each file
    needs_text: bool = False  # whether `write` wants a column `text` in each part's origins
    write_extras: "Callable[[Path, Tokenizer], None]" = lambda folder, tokenizer: None
    # What the trainer would refuse in the finished files. The last argument is the set's dotted key.
    warnings: Callable[[Layout, Manifest, str], Iterator[str]] = lambda layout, manifest, setting: iter(())

    def holds(self, vocab_size: int) -> bool:
        return self.int32_from is not None or vocab_size <= UINT16_IDS

    def dtype(self, vocab_size: int) -> np.dtype[Any]:
        return np.dtype("<i4" if self.int32_from is not None and vocab_size >= self.int32_from else "<u2")

    def read(self, folder: Path, files: Sequence[str], dtype: np.dtype[Any]) -> Joined:
        return Joined(tuple(Stored.rest(folder / file, dtype, self.header_bytes) for file in files))


def missing_validation(trainer: str, manifest: Manifest, setting: str) -> Iterator[str]:
    if "val" not in manifest["splits"]:
        yield (
            f"{setting} has no validation part, and {trainer} needs one. "
            f"Set {setting}.validation_tokens, or add a `held_out` section."
        )
