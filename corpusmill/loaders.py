"""Load chat data, shards and streams as torch datasets.

The files are memory-mapped, so they open at once and a loader's workers share the pages. This module needs
only NumPy, Arrow and torch, so a trainer's environment can take corpusmill with `pip install --no-deps`.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from corpusmill.artifacts.open import open_artifact
from corpusmill.artifacts.token_files import JoinedIds
from corpusmill.core import layout
from corpusmill.core.arrays import Ids
from corpusmill.core.errors import CorpusmillError, naming_extras
from corpusmill.core.files import file_hash
from corpusmill.core.origins import read_about
from corpusmill.sft.store import IGNORED, ChatSplit, open_split

with naming_extras("corpusmill.loaders"):
    import torch
    from torch import Tensor
    from torch.nn.utils.rnn import pad_sequence
    from torch.utils.data import Dataset

_PROBE_LENGTH = 8  # of each of the two examples that `packing_leaks` makes
_FIRST_PLAIN_ID = 3  # most vocabularies keep the ids below it for special tokens


class TokenDataset(Dataset[dict[str, Tensor]]):
    """Shards of any format, or a .pt stream, in blocks: `{input_ids, labels}`, int64, `block_size` long.

    Labels are unshifted, as `transformers` wants them. Blocks don't overlap, and a last short one is left
    out. `split` is `train`, or for shards `val` (or `validation`) or `held_out/NAME`.
    """

    def __init__(self, path: Path | str, block_size: int, split: str = "train") -> None:
        splits = _token_splits(Path(path))
        if (ids := splits.get("val" if split == "validation" else split)) is None:
            raise CorpusmillError(f"{path} has no split {split!r}. It has: {', '.join(splits)}.")
        if not 0 < block_size <= len(ids):
            raise CorpusmillError(
                f"block_size is {block_size}, but must be from 1 to {len(ids)}, the tokens in the split "
                f"{split!r} of {path}."
            )
        self._ids, self.block_size = ids, block_size

    def __len__(self) -> int:
        return len(self._ids) // self.block_size

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        start = range(len(self))[index] * self.block_size
        ids = torch.from_numpy(self._ids.read(start, start + self.block_size).astype(np.int64))
        return {"input_ids": ids, "labels": ids.clone()}


class SFTDataset(Dataset[tuple[Tensor, Tensor, Tensor]]):
    """One example as `(x, y, mask)`, int64, each `block_size` long.

    x is padded. y is x shifted by one, with -100 off the targets, and mask is 1 on them.
    """

    def __init__(self, path: Path | str, split: str = "train") -> None:
        self._split = _chat_split(Path(path), split)
        self.block_size: int = self._split.manifest["block_size"]
        self.pad_id: int = self._split.manifest["pad_id"]

    def __len__(self) -> int:
        return len(self._split)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        ids, mask = self._split.example(index)
        x = np.full(self.block_size, self.pad_id, np.int64)
        y = np.full(self.block_size, IGNORED, np.int64)
        x[: len(ids)] = ids[: self.block_size]
        y[: len(ids) - 1] = _labels(ids, mask)[1:]
        return torch.from_numpy(x), torch.from_numpy(y), torch.from_numpy((y != IGNORED).astype(np.int64))


class PackedSFTDataset(Dataset[dict[str, Tensor]]):
    """Whole examples, up to `block_size + 1` tokens in all, as `{input_ids, labels, position_ids}`.

    Labels are unshifted, as `transformers` wants them, and positions restart at each example.
    Rows are not padded: batch them with `PackedCollator`.
    """

    def __init__(self, path: Path | str, split: str = "train") -> None:
        self._split = _chat_split(Path(path), split)

    def __len__(self) -> int:
        return len(self._split.packed)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        examples = [self._split.example(example) for example in self._split.packed_row(index)]
        parts: dict[str, list[Ids]] = {
            "input_ids": [ids for ids, _ in examples],
            "labels": [_labels(ids, mask) for ids, mask in examples],
            "position_ids": [np.arange(len(ids)) for ids, _ in examples],
        }
        return {key: torch.from_numpy(np.concatenate(part, dtype=np.int64)) for key, part in parts.items()}


class PackedCollator:
    """A collator for rows of `PackedSFTDataset`, with which no example attends to another.

    `model` is the `transformers` model to be trained. It is tried once, and refused if its examples would see
    each other. Pass None only for a model of your own that keeps examples apart by `position_ids`.

    For sdpa and eager attention the rows are padded and stacked. For FlashAttention they are joined
    into one, with `cu_seq_lens`. `transformers` reads the bounds from `position_ids` only when there
    is no attention mask and no cache, so a batch has no mask, and has `use_cache=False`.
    """

    def __init__(self, model: Any, *, flash_attention: bool = False) -> None:
        if model is not None and packing_leaks(model):
            raise CorpusmillError(
                f"{type(model).__name__} lets the examples of a packed row see each other, as it does not "
                "part them by `position_ids`. Train it on `SFTDataset`, or on the export without --packed."
            )
        self.flash_attention = flash_attention

    def __call__(self, rows: Sequence[Mapping[str, Tensor]]) -> dict[str, Any]:
        return (_joined(rows) if self.flash_attention else _stacked(rows)) | {"use_cache": False}


def packing_leaks(model: Any) -> bool:
    """Return whether a `transformers` model lets one packed example see another. If so, don't pack its rows.

    It changes the first example of a row and looks at the logits of the second, with the batch that
    `PackedCollator` makes. The model's weights and its training mode stay as they were.
    """
    ids = torch.arange(2 * _PROBE_LENGTH, device=model.device) + _FIRST_PLAIN_ID
    changed = torch.cat([ids[:_PROBE_LENGTH] + 2 * _PROBE_LENGTH, ids[_PROBE_LENGTH:]])
    positions = torch.arange(_PROBE_LENGTH, device=model.device).repeat(2)[None]
    was_training = model.training
    model.eval()
    try:
        with torch.no_grad():
            before, after = (
                model(input_ids=row[None], position_ids=positions, use_cache=False).logits[0, _PROBE_LENGTH:]
                for row in (ids, changed)
            )
    except TypeError as error:
        if "position_ids" not in str(error):
            raise
        return True
    finally:
        model.train(was_training)
    return not torch.allclose(before, after, rtol=1e-4, atol=1e-5)


def _token_splits(path: Path) -> dict[str, JoinedIds]:
    contents = open_artifact(path)
    if contents.kind not in ("shards", "stream"):
        instead = "SFTDataset" if contents.kind == "sft" else "np.load"
        raise CorpusmillError(
            f"{path} is neither a folder of shards nor a .pt stream. Open it with {instead}."
        )
    _refuse_changed_tokenizer(path, contents.manifest)
    splits = contents.splits | {f"held_out/{name}": split for name, split in contents.held_out.items()}
    return {name: JoinedIds(split.files) for name, split in splits.items()}


def _chat_split(path: Path, name: str) -> ChatSplit:
    split = open_split(path, name)
    _refuse_changed_tokenizer(path, split.manifest)
    return split


def _refuse_changed_tokenizer(path: Path, record: Mapping[str, Any]) -> None:
    """Stop if the ids lie in a project whose tokenizer is no longer the one that made them.

    A trainer may link to the project's data, and DVC may link that to its cache, so both paths are tried.
    """
    for place in (path.absolute(), path.resolve()):
        for root in (folder for folder in place.parents if place.is_relative_to(folder / layout.DATA)):
            if not (root / layout.PARAMS).is_file():
                continue
            origins = root / layout.origins_path(place.relative_to(root))
            about = record or (read_about(origins) if origins.is_file() else {})  # A stream has no manifest.
            file = root / about.get("tokenizer_file", "")
            if file.is_file() and file_hash(file) != about["tokenizer_sha256"]:
                raise CorpusmillError(
                    f"{file} has changed since {path} was built, so its ids now stand for other tokens. Run "
                    "`corpusmill build`. To use it with its own tokenizer, copy it out of the project."
                )


def _stacked(rows: Sequence[Mapping[str, Tensor]]) -> dict[str, Any]:
    # At position 0 each padding token is an example of its own, so its id does not matter.
    padding = {"input_ids": 0, "labels": IGNORED, "position_ids": 0}
    return {
        key: pad_sequence([row[key] for row in rows], batch_first=True, padding_value=value)
        for key, value in padding.items()
    }


def _joined(rows: Sequence[Mapping[str, Tensor]]) -> dict[str, Any]:
    batch = {
        key: torch.cat([row[key] for row in rows])[None] for key in ("input_ids", "labels", "position_ids")
    }
    positions = batch["position_ids"][0]
    bounds = torch.cat([torch.where(positions == 0)[0], torch.tensor([len(positions)])]).to(torch.int32)
    longest = int(bounds.diff().max())
    lengths = {
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": longest,
        "max_length_k": longest,
    }
    return {**batch, **lengths}


def _labels(ids: Ids, mask: Ids) -> Ids:
    return np.where(mask, ids.astype(np.int64), IGNORED)
