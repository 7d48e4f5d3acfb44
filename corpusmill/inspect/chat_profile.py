"""Measure chats, for `profile` and the report: lengths, shares of the targets, and what fits a block."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from corpusmill.artifacts.open import open_artifact
from corpusmill.core.arrays import Ids, as_text_array, offsets_of, row_sums, to_arrow, to_numpy
from corpusmill.sft import store

_PERCENTILES = {"p5": 5, "p25": 25, "p50": 50, "p75": 75, "p95": 95, "p99": 99, "max": 100}
_MOST_NAMED = 12  # sources or files. The smallest of more share a row.
_SMALLEST_BLOCK = 64


@dataclass(frozen=True)
class Part:
    """The chats of one source or file."""

    name: str
    chats: int
    targets: int
    target_share: float  # of the targets of all parts
    lengths: dict[str, int]  # percentiles


@dataclass(frozen=True)
class Block:
    """What one `block_size` would keep."""

    block_size: int
    kept: int
    whole: int  # Those that are kept, but not whole, are cut as `too_long` says.
    kept_share: float


@dataclass(frozen=True)
class ChatProfile:
    """The figures of a set's train split in tokens, or of a sample of a source's chats in bytes."""

    unit: str
    lengths: dict[str, int]  # percentiles of the chats
    target_lengths: dict[str, int]  # and of each chat's targets
    parts: dict[str, list[Part]]  # by `source`, and by `original_source` and `file` where those say more
    block_size: int | None  # of a set
    blocks: list[Block]  # none for a set of an earlier release


def profile_of_set(folder: Path) -> ChatProfile:
    """Measure a chat set from its arrays, which the sets of all releases have."""
    train, chats = open_artifact(folder).splits["train"], store.open_split(folder, any_kind=True)
    assert train.origins
    offsets, origins = chats.tokens.offsets, train.origins.table()
    # A part at a time, since NumPy would widen the whole mask to sum it.
    parts = (chats.mask.rows(first, first + 1024) for first in range(0, len(chats), 1024))
    targets = np.concatenate([row_sums(part.ids, part.offsets) for part in parts])
    names = {"source": origins["source"], "original_source": origins["source"], "file": origins["file"]}
    if sources := chats.manifest.get("sources"):
        numbers = np.searchsorted(offsets_of(list(sources.values())), chats.chat_numbers(), "right") - 1
        names["source"] = as_text_array(list(sources)).take(to_arrow(numbers))
    uncut, block_size = store.read_lengths(folder), chats.manifest["block_size"]
    return chat_profile("tokens", np.diff(offsets), targets, names, uncut, block_size)


def chat_profile(
    unit: str,
    lengths: Ids,
    targets: Ids,
    names: Mapping[str, pa.Array],
    uncut: tuple[Ids, Ids] | None,
    block_size: int | None = None,
) -> ChatProfile:
    """Sum up chats. `uncut` has their tokens before any cut, and the fewest with which each is kept."""
    parts, finest = {}, 0
    for grouping, column in names.items():
        encoded = as_text_array(column).dictionary_encode()
        if len(encoded.dictionary) > finest:
            finest = len(encoded.dictionary)
            parts[grouping] = list(_parts(encoded, lengths, targets))
    blocks = list(_blocks(*uncut, block_size)) if uncut else []
    return ChatProfile(unit, _percentiles(lengths), _percentiles(targets), parts, block_size, blocks)


def _percentiles(lengths: Ids) -> dict[str, int]:
    found = np.percentile(lengths, list(_PERCENTILES.values()), method="inverted_cdf")
    return dict(zip(_PERCENTILES, map(int, found), strict=True))


def _parts(names: pa.DictionaryArray, lengths: Ids, targets: Ids) -> Iterator[Part]:
    """Yield the parts, from the one with the most targets."""
    numbers = to_numpy(names.indices)
    order = np.argsort(-np.bincount(numbers, targets), kind="stable")
    named = order if len(order) <= _MOST_NAMED else order[: _MOST_NAMED - 1]
    groups = [(names.dictionary[number].as_py(), numbers == number) for number in named.tolist()]
    if others := len(order) - len(named):
        groups.append((f"{others:,} others", ~np.isin(numbers, named)))
    for name, own in groups:
        count = int(targets[own].sum())
        share = round(count / max(1, int(targets.sum())), 4)
        yield Part(name, int(own.sum()), count, share, _percentiles(lengths[own]))


def _blocks(whole: Ids, least: Ids, own: int | None) -> Iterator[Block]:
    """Yield the set's own size, and each power of two that keeps a chat, until one keeps all whole."""
    # An example has one token more than its block, since the last is only a target.
    first, last = (max(int(size) - 1, _SMALLEST_BLOCK) for size in (least.min(), whole.max()))
    powers = range((first - 1).bit_length(), (last - 1).bit_length() + 1)
    for size in sorted({1 << power for power in powers} | ({own} if own else set())):
        kept = int((least <= size + 1).sum())
        yield Block(size, kept, int((whole <= size + 1).sum()), round(kept / len(whole), 4))
