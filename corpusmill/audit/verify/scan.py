"""One pass over an artifact's ids, in constant memory, for all the checks that need every token."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import xxhash

from corpusmill.core.arrays import Ids, Ragged, digests
from corpusmill.core.progress import progress
from corpusmill.outputs.artifacts import Split


@dataclass
class Scan:
    """Of one split. A row is a window, an example or a document."""

    lowest: int = 0
    highest: int = 0
    rows: int = 0
    held_out_copies: int = 0  # rows of the train split that the other split has too
    lengths: "xxhash.xxh3_128" = field(default_factory=xxhash.xxh3_128)  # stands in for the list of them


def scan(splits: Mapping[str, Split], delimiter: int | None, label: str) -> dict[str, Scan]:
    """By split, with `train` last, as the origins of shards list them."""
    scans, held_out = {}, set[bytes]()
    sketches: list[Ids] = [np.zeros(0, np.int64)]
    with progress(label, total=sum(map(len, splits.values())), unit="token") as bar:
        for name in sorted(splits, key=lambda name: name == "train"):
            found, known = Scan(), np.sort(np.concatenate(sketches))
            for batch in splits[name].batches(delimiter):
                found.lowest = min(found.lowest, int(batch.ids.min()))
                found.highest = max(found.highest, int(batch.ids.max()))
                found.rows += len(batch)
                found.lengths.update(batch.lengths.data)
                if name != "train":
                    held_out.update(digests(batch.ids, batch.offsets))
                    sketches.append(_sketches(batch))
                elif held_out:
                    ours = _sketches(batch)
                    alike = batch.take(
                        np.flatnonzero(known.take(known.searchsorted(ours), mode="clip") == ours)
                    )
                    found.held_out_copies += sum(row in held_out for row in digests(alike.ids, alike.offsets))
                bar.update(len(batch.ids))
            scans[name] = found
    return scans


def has_lengths(found: Scan, lengths: Iterable[Ids]) -> bool:
    """Whether the scanned rows have just these lengths, which come in any parts."""
    listed = xxhash.xxh3_128()
    for part in lengths:
        listed.update(part.astype(np.int64).data)
    return listed.digest() == found.lengths.digest()


def _sketches(rows: Ragged) -> Ids:
    """A row's length and three of its ids: equal for equal rows, and much cheaper than a hash."""
    sketches = rows.lengths
    for quarter in (1, 2, 3):
        sketches = sketches * 65537 + rows.ids[rows.offsets[:-1] + rows.lengths * quarter // 4]
    return sketches
