"""Open any token artifact by its path, as splits of ids.

    for name, split in open_artifact(path).splits.items():
        split.read(0, 100)                # by position
        split.origins.at([0])             # where that token came from
        for batch in split.batches(eos):  # whole rows, examples or documents
            ...

Nothing here judges the ids: that is for `verify`. The loaders import this module in a trainer's process,
so it must need no library but NumPy and Arrow.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from corpusmill.artifacts.shard_formats import FORMAT_VERSION, FORMATS, MANIFEST
from corpusmill.artifacts.token_files import JoinedIds, StoredIds, open_stream, open_windows
from corpusmill.core import layout
from corpusmill.core.arrays import Ids, Ragged, offsets_of, to_numpy
from corpusmill.core.errors import CorpusmillError, first_line
from corpusmill.core.files import check_version, read_json, require
from corpusmill.core.origins import Origins
from corpusmill.sft import store

ArtifactKind = Literal["windows", "stream", "sft", "shards"]

BATCH_TOKENS = 1 << 21
MAX_DOCUMENT_TOKENS = 1 << 26  # a longer stretch with no delimiter comes in parts


@dataclass(frozen=True)
class TokenSplit(JoinedIds):
    """The ids of one split, with the bounds and the origins of its rows, examples or documents."""

    offsets: NDArray[np.int64] | None = None  # of the windows or examples; None where a delimiter marks them
    mask: Ids | None = None  # of chat data, by position: 1 on a target
    delimiter_first: bool = False
    origins: Origins | None = None  # None for a file that is no output of ours

    def batches(self, delimiter: int | None = None, tokens: int = BATCH_TOKENS) -> Iterator[Ragged]:
        """Yield all rows, examples or documents (with their delimiter), about `tokens` ids at a time."""
        return (batch for _, batch in self.placed_batches(delimiter, tokens))

    def placed_batches(
        self, delimiter: int | None = None, tokens: int = BATCH_TOKENS
    ) -> Iterator[tuple[int, Ragged]]:
        """Yield each of `batches` with the position of its first id."""
        start = 0
        while start < len(self):
            if self.offsets is None:
                batch = self._documents(start, delimiter, tokens)
            else:
                first = int(np.searchsorted(self.offsets, start))
                bounds = self.offsets[first : np.searchsorted(self.offsets, start + tokens) + 1]
                batch = Ragged(self.read(start, int(bounds[-1])), bounds - start)
            yield start, batch
            start += len(batch.ids)

    def around(self, place: range, delimiter: int | None, reach: int) -> tuple[int, range]:
        """Return the number and the positions of the row that `place` starts in.

        Where a delimiter marks documents, return the start of `place` and the positions of its document,
        as far as `reach` tokens on each side.
        """
        if self.offsets is not None:
            row = int(self.offsets.searchsorted(place.start, side="right")) - 1
            return row, range(self.offsets[row], self.offsets[row + 1])
        start, stop = max(0, place.start - reach), min(len(self), place.stop + reach)
        bounds = start + self._bounds(self.read(start, stop), delimiter)
        before, after = bounds[bounds <= place.start], bounds[bounds >= place.stop]
        return place.start, range(before.max(initial=start), after.min(initial=stop))

    def cut_by_origins(self) -> "TokenSplit":
        """Return the same ids with `offsets`, taken from the origins with no pass over the ids."""
        if self.offsets is not None or self.origins is None:
            return self
        lengths = [to_numpy(part["tokens"]) for part in self.origins.parts([])]
        return replace(self, offsets=offsets_of(np.concatenate([np.zeros(0, np.int64), *lengths])))

    def _bounds(self, ids: Ids, delimiter: int | None) -> NDArray[np.intp]:
        return np.flatnonzero(ids == delimiter) + (0 if self.delimiter_first else 1)

    def _documents(self, start: int, delimiter: int | None, tokens: int) -> Ragged:
        """Return the whole documents among `tokens` ids from `start`, reading further if there is none."""
        ids = self.read(start, start + tokens)
        if delimiter is None:
            return Ragged(ids, np.array([0, len(ids)]))
        bounds = self._bounds(ids, delimiter)
        bounds = bounds[bounds > 0]
        if start + len(ids) == len(self) or (len(bounds) == 0 and tokens >= MAX_DOCUMENT_TOKENS):
            bounds = np.append(bounds[bounds < len(ids)], len(ids))
        if len(bounds) == 0:
            return self._documents(start, delimiter, 2 * tokens)
        return Ragged(ids[: bounds[-1]], np.append(0, bounds))


@dataclass(frozen=True)
class Contents:
    """An opened artifact."""

    kind: ArtifactKind
    # Every artifact has `train`. Chat data adds `validation`, and shards may add `val`.
    splits: dict[str, TokenSplit]
    manifest: dict[str, Any] = field(default_factory=dict)  # of a folder
    seq_len: int | None = None  # of windows: `split.read().reshape(-1, seq_len)` gives the rows
    held_out: dict[str, TokenSplit] = field(default_factory=dict)  # of shards, by source


def open_artifact(path: Path, origins: Path | None = None) -> Contents:
    """Open an artifact, and raise a `CorpusmillError` for whatever is wrong with its files.

    `origins` is its file of origins, if that is not where this project keeps it. Chat data holds its own.
    """
    kind = kind_of(require(path))
    try:
        contents = {"windows": _windows, "stream": _stream, "sft": _chats, "shards": _shards}[kind](path)
    except CorpusmillError:
        raise
    except Exception as error:  # zipfile, zlib, pickle and NumPy each have their own
        reason = describe_damage(error)
        raise CorpusmillError(
            f"{path.as_posix()} can't be read ({reason}). Restore it with `dvc checkout --force`."
        ) from None
    if origins is None and path.is_relative_to(layout.DATA):
        origins = layout.origins_path(path)
    return contents if origins is None or kind == "sft" else _with_origins(contents, origins)


def kind_of(path: Path) -> ArtifactKind:
    """Tell what kind of artifact a path is, from its suffix or its manifest."""
    if path.suffix in (".npz", ".pt"):
        return "windows" if path.suffix == ".npz" else "stream"
    if (path / MANIFEST).is_file():
        return "shards"
    if (path / store.MANIFEST).is_file():
        return "sft"
    raise CorpusmillError(
        f"{path.as_posix()} is not an .npz of windows, a .pt stream, or a folder of chat data or shards with "
        "its manifest. Check the path, or restore it with `dvc checkout --force`."
    )


def describe_damage(error: Exception) -> str:
    """Word a library's error about a damaged file in one line."""
    return f"{error} is missing" if isinstance(error, KeyError) else first_line(error)


def _with_origins(contents: Contents, path: Path) -> Contents:
    """Give each split its stretch of the one file, which lists the validation documents first."""
    splits, before, total = dict(contents.splits), 0, sum(map(len, contents.splits.values()))
    for name in sorted(splits, key=lambda name: name == "train"):
        tokens = len(splits[name])
        splits[name] = replace(splits[name], origins=Origins(path, tokens, before, total - before - tokens))
        before += tokens
    return replace(contents, splits=splits)


def _windows(path: Path) -> Contents:
    ids, shape = open_windows(path)
    rows = TokenSplit((ids,), np.arange(shape[0] + 1) * shape[1])
    return Contents("windows", {"train": rows}, seq_len=shape[1])


def _stream(path: Path) -> Contents:
    return Contents("stream", {"train": TokenSplit((open_stream(path),))})


def _chats(folder: Path) -> Contents:
    splits = {}
    for name in store.SPLITS:
        chats = store.open_split(folder, name, any_kind=True)
        ids, offsets = chats.tokens.ids, chats.tokens.offsets
        if offsets[0] != 0 or offsets[-1] != len(ids) or (offsets[1:] <= offsets[:-1]).any():
            raise ValueError(f"{name}/offsets.npy does not divide the tokens into examples")
        origins = Origins(folder / name / "origins.parquet", len(ids))
        splits[name] = TokenSplit((ids,), offsets, chats.mask.ids, origins=origins)
    return Contents("sft", splits, store.read_manifest(folder))


def _shards(folder: Path) -> Contents:
    manifest = read_json(folder / MANIFEST)
    check_version(folder, manifest["format_version"], FORMAT_VERSION)
    format, dtype = FORMATS[manifest["format"]], np.dtype(manifest["dtype"]).newbyteorder("<")

    def opened(parts: dict[str, Any]) -> dict[str, TokenSplit]:
        splits = {}
        for name, part in sorted(parts.items()):
            files = tuple(StoredIds.rest(folder / file, dtype, format.header_bytes) for file in part["files"])
            splits[name] = TokenSplit(files, delimiter_first=format.delimiter_first)
        return splits

    held_out = opened(manifest.get("held_out", {}))
    return Contents("shards", opened(manifest["splits"]), manifest, held_out=held_out)
