"""The stored form of chat data, and its reader, which needs no torch. Format version 1:

    manifest.json            format_version, tokenizer (its path; null if that is absolute),
                             tokenizer_sha256, vocab_size, template, block_size, pad_id,
                             markers (name: id), end_ids (the markers that end an answer), and
                             splits (name: examples, tokens, target_tokens, packed_rows, and the shares)
    train/, validation/      both always there, in dataset order, with repeats written out
      tokens.npy             all examples end to end, unpadded: uint16, or int32 past 65,536 entries
      mask.npy               uint8 beside tokens.npy: 1 on a target (unshifted, and 0 on a first token)
      offsets.npy            int64: example i is tokens[offsets[i]:offsets[i + 1]]
      packed_examples.npy    int64: each example's index, once
      packed_offsets.npy     int64: row r is packed_examples[packed_offsets[r]:packed_offsets[r + 1]]
      origins.parquet        each example's source, file, line and tokens

An example, and a packed row, has at most block_size + 1 tokens.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from corpusmill.core.arrays import Ids, Ragged, offsets_of
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import check_version, read_json, require, write_json
from corpusmill.core.origins import read_origins, write_origins
from corpusmill.core.progress import progress

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
SPLITS = ("train", "validation")

_TOKENS_A_WRITE = 1 << 24


@dataclass(frozen=True)
class Split:
    """One split, memory-mapped."""

    folder: Path
    manifest: dict[str, Any]  # of the whole artifact
    tokens: Ragged
    mask: Ragged  # with the same offsets
    packed: Ragged  # rows of example indices

    def __len__(self) -> int:
        return len(self.tokens)

    def example(self, index: int) -> tuple[Ids, Ids]:
        """An example's ids and its mask, as read-only views."""
        index = range(len(self))[index]
        start, stop = self.tokens.offsets[index : index + 2]
        return self.tokens.ids[start:stop], self.mask.ids[start:stop]

    def packed_row(self, index: int) -> list[int]:
        """The indices of the examples in a packed row."""
        index = range(len(self.packed))[index]
        return self.packed.rows(index, index + 1).to_lists()[0]

    def origins(self) -> pa.Table:
        return read_origins(self.folder / "origins.parquet")[0]

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker maps the files again, instead of getting a copy of them."""
        return open_split, (self.folder.parent, self.folder.name)


def read_manifest(folder: Path) -> dict[str, Any]:
    manifest = read_json(require(folder) / MANIFEST)
    if not isinstance(manifest, dict) or "splits" not in manifest:
        raise CorpusmillError(f"{folder.as_posix()} is not chat data. Name the folder that `sft` writes.")
    check_version(folder, manifest.get("format_version"), FORMAT_VERSION)
    return manifest


def open_split(folder: Path | str, split: str = "train") -> Split:
    if split not in SPLITS:
        raise CorpusmillError(f"There is no split {split!r}. Choose {' or '.join(SPLITS)}.")
    manifest = read_manifest(Path(folder))
    counts, place = manifest["splits"][split], Path(folder) / split
    offsets = _mapped(place / "offsets.npy", counts["examples"] + 1)
    tokens, mask = (_mapped(place / name, counts["tokens"]) for name in ("tokens.npy", "mask.npy"))
    packed = Ragged(
        _mapped(place / "packed_examples.npy", counts["examples"]),
        _mapped(place / "packed_offsets.npy", counts["packed_rows"] + 1),
    )
    return Split(place.absolute(), manifest, Ragged(tokens, offsets), Ragged(mask, offsets), packed)


def _mapped(path: Path, length: int) -> Any:
    try:
        array = np.lib.format.open_memmap(require(path), mode="r")
        if array.shape != (length,):
            raise ValueError(f"its shape is {array.shape}, and the manifest says ({length},)")
    except (ValueError, EOFError) as error:
        raise CorpusmillError(
            f"{path.as_posix()} can't be read ({error}). Restore it with `dvc checkout --force`."
        ) from None
    return np.asarray(array)  # slices of a plain array are several times quicker


def write_split(
    folder: Path, chosen: Ids, *, tokens: Ragged, mask: Ragged, origins: pa.Table, packed: Ragged
) -> None:
    """Write the `chosen` rows of `tokens` and `mask`. `origins` and `packed` describe just those."""
    folder.mkdir()
    offsets = offsets_of(tokens.lengths[chosen])
    batches = np.split(chosen, np.searchsorted(offsets, range(_TOKENS_A_WRITE, offsets[-1], _TOKENS_A_WRITE)))
    for name, rows in (("tokens.npy", tokens), ("mask.npy", mask)):
        header = {"descr": rows.ids.dtype.str, "fortran_order": False, "shape": (int(offsets[-1]),)}
        with (folder / name).open("wb") as file, progress(name, total=len(chosen), unit="chat") as bar:
            np.lib.format.write_array_header_1_0(file, header)
            for batch in batches:
                file.write(rows.take(batch).ids.data)
                bar.update(len(batch))
    indices = {"offsets": offsets, "packed_examples": packed.ids, "packed_offsets": packed.offsets}
    for name, values in indices.items():
        np.save(folder / f"{name}.npy", values.astype("<i8"))
    write_origins(folder / "origins.parquet", origins)


def write_manifest(folder: Path, about: dict[str, Any]) -> None:
    write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, **about})
