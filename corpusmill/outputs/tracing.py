"""Read a split's origins a row group at a time: those of ten billion tokens would fill the memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from corpusmill.core.arrays import offsets_of, to_numpy
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.origins import ORIGINS, open_origins


@dataclass(frozen=True)
class Origin:
    source: str
    file: str
    line: int


@dataclass(frozen=True)
class Origins:
    """A split's part of a file of origins. The splits of shards share one file."""

    path: Path  # which may not be here
    tokens: int  # of the split
    before: int = 0  # tokens that the file lists ahead of the split's
    after: int = 0

    def parts(self, columns: Sequence[str] = ORIGINS.names) -> Iterator[pa.Table]:
        """One row for each window, example or document. `tokens`, its length, always comes along."""
        listed, names = 0, list(dict.fromkeys([*columns, "tokens"]))
        with open_origins(self.path) as (file, _):
            for group in range(file.num_row_groups):
                table = file.read_row_group(group, names, use_threads=False)
                bounds = listed + offsets_of(to_numpy(table["tokens"]))
                first, stop = np.searchsorted(bounds[:-1], [self.before, self.before + self.tokens]).tolist()
                listed = int(bounds[-1])
                if first < stop:
                    yield table.slice(first, stop - first)
        if listed != (due := self.before + self.tokens + self.after):
            raise CorpusmillError(
                f"{self.path.as_posix()} lists other lengths than the content has: {listed:,} tokens in all, "
                f"not {due:,}. Restore both with `dvc checkout --force`."
            )

    def table(self) -> pa.Table:
        tables = [part.replace_schema_metadata(None) for part in self.parts()]
        return pa.concat_tables(tables) if tables else ORIGINS.empty_table()

    def at(self, positions: Sequence[int]) -> list[Origin]:
        """Where the tokens at these positions of the split came from."""
        found, first = {}, 0
        for table in self.parts():
            bounds = first + offsets_of(to_numpy(table["tokens"]))
            for position in (position for position in positions if first <= position < bounds[-1]):
                [row] = table.slice(int(np.searchsorted(bounds, position, side="right")) - 1, 1).to_pylist()
                found[position] = Origin(row["source"], row["file"], row["line"])
            first = int(bounds[-1])
        return [found[position] for position in positions]
