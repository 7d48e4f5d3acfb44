"""What a program sees of the project in the current folder, and of the library.

It uses what the docs promise, so that a release and today's code can both run it. The exception is
`load_params`, since no command prints the settings with their defaults. As a script, it prints JSON.
"""

import argparse
import hashlib
import io
import json
import runpy
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow.parquet as pq
import torch
from pydantic import BaseModel
from tokenizers import Tokenizer

import corpusmill
from corpusmill.ascii.bundle import load_bundle
from corpusmill.loaders import PackedCollator, PackedSFTDataset, SFTDataset, TokenDataset
from corpusmill.settings.params import load_params
from corpusmill.sft.store import open_split

DATA = Path("data")
TEXT = "The miller hid 1½ maps in Łódź™."
COMMANDS = ("init", "sync", "upgrade", "pin", "verify", "show", "diff", "compare", "tune", "export")
JSON_COMMANDS = (
    "verify",
    *(f"show {name} 1" for name in ("corpus", "communication", "quality", "sft")),
    *(f"show raw/{name} 1" for name in ("chats", "clean", "renamed", "best", "blend")),
    *(f"show chat_sets/{name} 1" for name in ("liked", "voted")),
    *(f"show shards/{name} 40 --context 8" for name in ("nanogpt", "llmc", "megatron", "nanochat")),
    "show sft 0 --split validation",
    "show raw/clean --dropped",
    "show --find beekeeper --limit 1 --context 3",
    "compare tales clean --tokens 4000",
)


def digest(value):
    """A short hash of values, whatever bytes they were stored as."""

    def plain(array):
        array = np.asarray(array)
        # The last bit of a logarithm differs between processors.
        return [str(array.dtype), (array.round(3) if array.dtype.kind == "f" else array).tolist()]

    return hashlib.sha256(json.dumps(value, default=plain, sort_keys=True).encode()).hexdigest()[:16]


def columns(table):
    return {name: digest(table[name].to_pylist()) for name in table.column_names}


def content():
    """A digest of each part of each snapshot and artifact."""
    found, project = {}, corpusmill.Project()
    for folder in sorted(DATA.glob("raw/*")):
        documents = list(project.documents(folder.name))
        found[f"raw/{folder.name}"] = {
            field: digest([getattr(document, field) for document in documents])
            for field in ("text", "file", "line", "turns", "columns")
        }
    for file in sorted([*DATA.glob("origins/**/*.parquet"), *DATA.glob("shards/*/*.parquet")]):
        found[file.as_posix()] = columns(pq.read_table(file))
    for file in sorted([*DATA.glob("scores/*/*.npy"), *DATA.glob("chat_sets/**/*.npy")]):
        found[file.as_posix()] = digest(np.load(file))
    for file in sorted(DATA.glob("chat_sets/**/*.parquet")):
        found[file.as_posix()] = columns(pq.read_table(file))
    for folder in sorted(DATA.glob("shards/*")):
        found[folder.as_posix()] = {
            split: digest(list(TokenDataset(folder, 16, split))) for split in ("train", "validation")
        }
    for file in sorted(DATA.glob("*.npz")):
        found[file.name] = digest(np.load(file)["tokens"])
    for file in sorted(DATA.glob("*.pt")):
        found[file.name] = digest(torch.load(file, weights_only=True))
    for file in sorted([*DATA.glob("shards/*/*.bin"), *DATA.glob("shards/*/*.idx")]):
        found[file.as_posix()] = digest(file.read_bytes().hex())  # the trainers fix these formats
    tokenizer = Tokenizer.from_file("data/tokenizer/tokenizer.json")
    found["tokenizer"] = {"vocabulary": digest(tokenizer.get_vocab()), "ids": tokenizer.encode(TEXT).ids}
    bundle = load_bundle("data/vocab_bundle")
    found["vocab_bundle"] = {
        "vocabulary": digest([bundle.vocab_size, list(bundle.id_to_token), dict(bundle.token_to_id)]),
        "ids": bundle.encode(TEXT),
        "decoded": bundle.decode(bundle.encode_batch([TEXT])[0]),
        **{name: digest(array) for name, array in (bundle.token_stats | bundle.pair_stats).items()},
    }
    for split in ("train", "validation"):
        stored, packed = open_split("data/sft", split), PackedSFTDataset("data/sft", split)
        found[f"sft/{split}"] = {
            "examples": digest([stored.example(index) for index in range(len(stored))]),
            "origins": columns(stored.origins()),
            "padded": digest(list(SFTDataset("data/sft", split))),
            "packed": digest(list(packed)),
            "batches": digest(
                [PackedCollator(None, flash_attention=on)(list(packed)) for on in (False, True)]
            ),
        }
    return found


def command_line(*arguments):
    """Run `corpusmill ...` in this process, and give its exit status and what it prints."""
    stream, status = io.TextIOWrapper(io.BytesIO(), "utf-8"), None
    with patch.object(sys, "argv", ["corpusmill", *arguments]), redirect_stdout(stream):
        try:
            runpy.run_module("corpusmill", run_name="__main__")
        except SystemExit as stop:
            status = stop.code
    stream.seek(0)
    return status or 0, stream.read()


def json_output(command):
    status, printed = command_line(*command.split(), "--json")
    assert printed, f"`corpusmill {command}` failed: {status}"
    return json.loads(printed)


def flags(command):
    """The arguments that `corpusmill COMMAND --help` would describe."""
    with patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help:
        command_line(command, "--help")
    parser = print_help.call_args.args[0]
    return {
        name: {"required": action.required, "nargs": action.nargs, "choices": action.choices}
        for action in parser._actions
        for name in action.option_strings or [action.dest]
    }


def settings(path):
    """Every setting of a params.yaml, with the defaults filled in."""

    def plain(value):
        if isinstance(value, BaseModel):
            value = dict(value)
        return {key: plain(item) for key, item in value.items()} if isinstance(value, dict) else value

    return json.loads(json.dumps(plain(load_params(Path(path)))))


if __name__ == "__main__":
    observed = {
        "content": content(),
        "json": {command: json_output(command) for command in JSON_COMMANDS},
        "flags": {command: flags(command) for command in COMMANDS},
        "settings": {"params.yaml": settings("params.yaml")},
    }
    print(json.dumps(observed))
