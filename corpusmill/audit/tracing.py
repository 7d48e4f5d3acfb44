"""Read an artifact's origins a row group at a time: those of ten billion tokens would fill the memory."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from corpusmill.core.arrays import Ids, offsets_of, to_numpy
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.origins import open_origins
from corpusmill.outputs.tracing import Origin as Origin
from corpusmill.project import layout


def origins_file(artifact: Path, split: str) -> Path:
    return artifact / split / "origins.parquet" if artifact == layout.SFT else layout.origins_path(artifact)


def read_lengths(path: Path) -> Iterator[Ids]:
    """The number of tokens of each row, example or document."""
    with open_origins(path) as (file, _):
        for group in range(file.num_row_groups):
            yield to_numpy(file.read_row_group(group, ["tokens"], use_threads=False)["tokens"])


def origins_at(path: Path, positions: Sequence[int], total: int) -> list[Origin]:
    """Where the tokens at these positions came from. `total` is the number of tokens that the file lists."""
    found, first = {}, 0
    for group, lengths in enumerate(read_lengths(path)):
        bounds = first + offsets_of(lengths)
        if inside := [position for position in positions if first <= position < bounds[-1]]:
            with open_origins(path) as (file, _):
                table = file.read_row_group(group, ["source", "file", "line"], use_threads=False)
            for position in inside:
                row = int(np.searchsorted(bounds, position, side="right")) - 1
                found[position] = Origin(**table.slice(row, 1).to_pylist()[0])
        first = int(bounds[-1])
    if first != total:
        raise CorpusmillError(
            f"{path.as_posix()} lists {first} tokens, and its artifact has {total}. Restore both with "
            "`dvc checkout --force`."
        )
    return [found[position] for position in positions]
