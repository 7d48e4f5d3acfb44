"""nanoGPT: one file of bare ids for each split, and meta.pkl."""

import pickle
import string
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from corpusmill.corpora.shard_formats.record import (
    Files,
    Layout,
    Manifest,
    Parts,
    ShardFormat,
    missing_validation,
)

if TYPE_CHECKING:
    from corpusmill.tokens.tokenizer import Tokenizer

_BLOCK_SIZE = 1024  # train.py's default


def _write(layout: Layout, folder: Path, name: str, parts: Parts) -> Files:
    with (folder / f"{name}.bin").open("wb") as file:
        for part in parts:
            file.write(part.documents.ids.data)
            del part
    return {"files": [f"{name}.bin"]}


def _write_meta(folder: Path, tokenizer: "Tokenizer") -> None:
    """sample.py looks up each character of its prompt in `stoi`, and joins the `itos` of what it samples."""
    vocabulary = tokenizer.vocabulary()
    itos = {token: vocabulary.piece(token).decode(errors="replace") for token in range(tokenizer.vocab_size)}
    # Its default prompt is a newline, for which some tokenizers have no entry.
    typed = tokenizer.encode(list(string.printable)).to_lists()
    stoi = {
        key: ids[-1] if ids else tokenizer.eos_id for key, ids in zip(string.printable, typed, strict=True)
    }
    stoi |= {text: token for token, text in itos.items() if len(text) == 1 and text != "\ufffd"}
    with (folder / "meta.pkl").open("wb") as file:
        pickler = pickle.Pickler(file, protocol=4)
        pickler.fast = True  # else the bytes would depend on which equal strings are one object
        pickler.dump({"vocab_size": tokenizer.vocab_size, "stoi": stoi, "itos": itos})


def _warnings(layout: Layout, manifest: Manifest, setting: str) -> Iterator[str]:
    yield from missing_validation("nanoGPT", manifest, setting)
    for name, split in manifest["splits"].items():
        if split["tokens"] <= _BLOCK_SIZE:
            yield (
                f"{setting}: {name}.bin holds only {split['tokens']} tokens, and nanoGPT needs more than its "
                f"block_size ({_BLOCK_SIZE} by default). Give that part more text."
            )


FORMAT = ShardFormat(write=_write, write_extras=_write_meta, warnings=_warnings)
