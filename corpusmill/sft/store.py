"""Read and write the stored form of a chat set: plain arrays, which a trainer maps with NumPy alone.

Repeats and the shuffled order are written out, which costs disk space and leaves a loader nothing to decide.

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

An example, and a packed row, has at most block_size + 1 tokens. Older data has only the above, and is `sft`.

    manifest.json            also kind, loss, split_by, template_args, and sources (name: how many of the
                             stored chats are its own, in their order)
    chats/part-N.parquet     each kept chat once: `turns` and `chat` as in a snapshot, and its `Form`
    train/, validation/
      chats.npy              int64: each example's index among those chats
      labels.npy             bool, in a `kto` set: whether the example's answer is good

Later sets also say what they left out.

    manifest.json            also dropped (reason: how many the list has) and measured_chats
    _dropped.jsonl           the origin and the reason of each chat that the stage dropped
    lengths.npy              int64, in two columns: see `read_lengths`

In a `dpo` set, examples 2i and 2i + 1 are the chosen and the rejected chat of pair i. `sft` data has format
version 1. The others have 2, so that a reader of version 1 never trains on their rejected answers.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from corpusmill.core.arrays import Ids, Ragged, offsets_of, to_arrow
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import check_version, read_json, require, write_json
from corpusmill.core.origins import ORIGINS, origins_writer, read_origins
from corpusmill.core.terminal import progress

SetKind = Literal["sft", "dpo", "kto"]

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
LENGTHS = "lengths.npy"
SPLITS = ("train", "validation")
IGNORED = -100  # the label that torch's cross-entropy skips

_TOKENS_A_WRITE = 1 << 21
_ORIGINS_A_WRITE = 1 << 17
# Without a card, `load_dataset` would take the origins for the data.
_CARD = """\
---
configs:
- config_name: default
  data_files: run-corpusmill-export-and-load-its-folder.parquet
---
Chat data, for `corpusmill.loaders`. For `datasets.load_dataset` and TRL, run `corpusmill export NAME DIR`.
"""


@dataclass(frozen=True)
class ChatSplit:
    """One split of a chat set, memory-mapped."""

    folder: Path
    manifest: dict[str, Any]  # of the whole artifact
    tokens: Ragged
    mask: Ragged  # with the same offsets
    packed: Ragged  # rows of example indices

    def __len__(self) -> int:
        return len(self.tokens)

    def example(self, index: int) -> tuple[Ids, Ids]:
        """Return an example's ids and its mask, as read-only views."""
        index = range(len(self))[index]
        start, stop = self.tokens.offsets[index : index + 2]
        return self.tokens.ids[start:stop], self.mask.ids[start:stop]

    def packed_row(self, index: int) -> list[int]:
        """Return the indices of the examples in a packed row."""
        index = range(len(self.packed))[index]
        return self.packed.rows(index, index + 1).to_lists()[0]

    @property
    def kind(self) -> SetKind:
        """The kind of the set. Older data names none, and is `sft`."""
        return self.manifest.get("kind", "sft")  # type: ignore[no-any-return]

    @property
    def labels(self) -> NDArray[np.bool_] | None:
        """The labels of a KTO set: whether each example's answer is good."""
        return _mapped(self.folder / "labels.npy", len(self)) if self.kind == "kto" else None

    def pair(self, index: int) -> tuple[Ids, Ids, Ids]:
        """Return the ids of a DPO pair's prompt, and the rest of its chosen and of its rejected chat."""
        index = range(len(self) // 2)[index]
        sides = self.example(2 * index), self.example(2 * index + 1)
        shared = min(int(mask.argmax()) for _, mask in sides)
        return sides[0][0][:shared], sides[0][0][shared:], sides[1][0][shared:]

    def chat_numbers(self) -> Ids:
        """Return each example's index among `stored_chats`."""
        return _mapped(self.folder / "chats.npy", len(self))  # type: ignore[no-any-return]

    def origins(self) -> pa.Table:
        """Return each example's source, file, line and count of tokens."""
        return read_origins(self.folder / "origins.parquet")[0]

    def __reduce__(self) -> tuple[Any, ...]:
        """Make a spawned worker map the files again, instead of getting a copy of them."""
        return partial(open_split, any_kind=True), (self.folder.parent, self.folder.name)


def group_size(kind: SetKind) -> int:
    """Return how many examples in a row are kept, chosen and shuffled as one: a DPO pair has two."""
    return 2 if kind == "dpo" else 1


def read_manifest(folder: Path) -> dict[str, Any]:
    """Read a chat set's manifest, and refuse other folders and newer formats."""
    manifest = read_json(require(folder) / MANIFEST)
    if not isinstance(manifest, dict) or "splits" not in manifest:
        raise CorpusmillError(f"{folder.as_posix()} is not chat data. Name the folder that `sft` writes.")
    check_version(folder, manifest.get("format_version"), FORMAT_VERSION)
    return manifest


def open_split(folder: Path | str, split: str = "train", *, any_kind: bool = False) -> ChatSplit:
    """Open a split. A DPO or KTO set needs `any_kind`, since its targets include the bad answers."""
    if split not in SPLITS:
        raise CorpusmillError(f"There is no split {split!r}. Choose {' or '.join(SPLITS)}.")
    manifest = read_manifest(Path(folder))
    if not any_kind and (kind := manifest.get("kind", "sft")) != "sft":
        raise CorpusmillError(
            f"{Path(folder).as_posix()} is a {kind} set, and training like this would teach its bad answers "
            "too. Run `corpusmill export` on it, for TRL's trainer, or name a set of kind sft."
        )
    counts, place = manifest["splits"][split], Path(folder) / split
    offsets = _mapped(place / "offsets.npy", counts["examples"] + 1)
    tokens, mask = (_mapped(place / name, counts["tokens"]) for name in ("tokens.npy", "mask.npy"))
    packed = Ragged(
        _mapped(place / "packed_examples.npy", counts["examples"]),
        _mapped(place / "packed_offsets.npy", counts["packed_rows"] + 1),
    )
    return ChatSplit(place.absolute(), manifest, Ragged(tokens, offsets), Ragged(mask, offsets), packed)


def read_lengths(folder: Path) -> tuple[Ids, Ids] | None:
    """Return each chat's tokens before any cut, and the fewest with which `too_long` would keep it.

    They cover the chats of both splits, before weights, and those that were lost only to the block. A pair
    has one entry, for its longer side. Older sets have none.
    """
    if "dropped" not in (manifest := read_manifest(folder)):
        return None
    lengths = _mapped(folder / LENGTHS, manifest["measured_chats"], 2)
    return lengths[:, 0], lengths[:, 1]


def stored_chats(folder: Path) -> Iterator[pa.Table]:
    """Yield the chats that the examples were made of, a part at a time."""
    if "sources" not in read_manifest(folder):
        raise CorpusmillError(
            f"{folder.as_posix()} was built before chat data held its chats. Rebuild it: `dvc repro -f`."
        )
    for path in sorted(require(folder / "chats").glob("part-*.parquet")):
        try:
            with pq.ParquetFile(path, page_checksum_verification=True) as file:
                yield file.read()
        except (OSError, pa.ArrowException) as error:
            raise _damaged(path, error) from None


def _mapped(path: Path, *shape: int) -> Any:
    try:
        array = np.lib.format.open_memmap(require(path), mode="r")
        if array.shape != shape:
            raise ValueError(f"its shape is {array.shape}, and the manifest says {shape}")
    except (ValueError, EOFError) as error:
        raise _damaged(path, error) from None
    return np.asarray(array)  # slices of a plain array are several times quicker


def _damaged(path: Path, error: Exception) -> CorpusmillError:
    return CorpusmillError(
        f"{path.as_posix()} can't be read ({error}). Restore it with `dvc checkout --force`."
    )


def chats_part(chats: pa.Table) -> bytes:
    """Serialize chats, each with its `Form`, as one file of the folder `chats`."""
    sink = pa.BufferOutputStream()
    pq.write_table(
        chats.combine_chunks(),
        sink,
        compression="snappy",
        use_dictionary=False,
        write_statistics=False,
        write_page_checksum=True,
    )
    return bytes(sink.getvalue())


class Spool:
    """A file of examples that wait to be shuffled. Each int32 is an id doubled, plus 1 on a target.

    It is read, not mapped, so that the process holds none of its pages.
    """

    def __init__(self, folder: Path, file: IO[bytes]) -> None:
        self.folder, self.file, self.parts = folder, file, 0
        (folder / "chats").mkdir()

    def add(self, ids: Ids, mask: Ids, chats: bytes) -> None:
        """Append examples, and write the chats that they were made of."""
        self.file.write((ids << 1 | mask).astype(np.int32, copy=False).data)
        (self.folder / "chats" / f"part-{self.parts:06d}.parquet").write_bytes(chats)
        self.parts += 1

    def take(self, starts: Ids, lengths: Ids) -> Ids:
        """Read these ranges of tokens, still joined with their mask."""
        self.file.flush()
        with open(self.file.fileno(), "rb", buffering=0, closefd=False) as unbuffered:
            return read_ranges(unbuffered, 4 * starts, 4 * lengths).view(np.int32)


def read_ranges(file: Any, starts: Ids, lengths: Ids) -> NDArray[np.uint8]:
    """Read these ranges of a file's bytes, end to end."""
    bounds = offsets_of(lengths).tolist()
    data = np.empty(bounds[-1], np.uint8)
    view, seek, read = data.data, file.seek, file.readinto
    for start, first, last in zip(starts.tolist(), bounds, bounds[1:], strict=False):
        seek(start)
        read(view[first:last])
    return data


def write_split(
    folder: Path,
    chosen: Ids,
    *,
    spool: Spool,
    lengths: Ids,
    dtype: np.dtype[Any],
    origins: pa.Table,
    packed: Ragged,
    labels: NDArray[np.bool_] | None,
) -> None:
    """Write the `chosen` examples of the spool. `lengths`, `origins` and `labels` describe all of it."""
    folder.mkdir()
    starts, offsets = offsets_of(lengths), offsets_of(lengths[chosen])
    batches = np.split(chosen, np.searchsorted(offsets, range(_TOKENS_A_WRITE, offsets[-1], _TOKENS_A_WRITE)))
    with (
        (folder / "tokens.npy").open("wb") as tokens,
        (folder / "mask.npy").open("wb") as mask,
        progress(folder.name, total=len(chosen), unit="chat") as bar,
    ):
        for file, descr in ((tokens, dtype.str), (mask, "|u1")):
            header = {"descr": descr, "fortran_order": False, "shape": (int(offsets[-1]),)}
            np.lib.format.write_array_header_1_0(file, header)
        for batch in batches:
            both = spool.take(starts[batch], lengths[batch])
            mask.write((both.astype(np.uint8) & 1).data)
            tokens.write((both >> 1).astype(dtype, copy=False).data)
            bar.update(len(batch))
    indices = {
        "offsets": offsets,
        "packed_examples": packed.ids,
        "packed_offsets": packed.offsets,
        "chats": chosen,
    }
    for name, values in indices.items():
        np.save(folder / f"{name}.npy", values.astype("<i8"))
    if labels is not None:
        np.save(folder / "labels.npy", labels[chosen])
    with origins_writer(folder / "origins.parquet") as append:
        for first in range(0, max(1, len(chosen)), _ORIGINS_A_WRITE):
            append(origins.take(to_arrow(chosen[first : first + _ORIGINS_A_WRITE])).cast(ORIGINS))


def write_manifest(folder: Path, about: dict[str, Any]) -> None:
    """Write the manifest, and a card that keeps `load_dataset` from misreading the folder."""
    write_json(
        folder / MANIFEST, {"format_version": 1 if about["kind"] == "sft" else FORMAT_VERSION, **about}
    )
    (folder / "README.md").write_bytes(_CARD.encode())
