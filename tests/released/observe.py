"""What a program sees of the project in the current folder, and of the library.

It uses only what the release offered, so that the release and today's code can both run it.
As a script, it prints all of that as JSON.
"""

import argparse
import ast
import hashlib
import importlib
import inspect
import io
import json
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import torch
from pydantic import BaseModel
from tokenizers import Tokenizer

from corpusmill import cli
from corpusmill.ascii.bundle import load_bundle
from corpusmill.core.origins import read_origins
from corpusmill.core.snapshots import open_snapshot
from corpusmill.loaders import PackedCollator, PackedSFTDataset, SFTDataset
from corpusmill.project.settings.params import load_params
from corpusmill.sft.store import open_split

DATA = Path("data")
TEXT = "The miller hid 1½ maps in Łódź™."
COMMANDS = ("init", "pin", "verify", "show", "diff")
JSON_COMMANDS = (
    "verify",
    *(f"show {name} 1" for name in ("corpus", "communication", "quality", "sft", "raw/chats", "raw/clean")),
    *(f"show shards/{name} 40 --context 8" for name in ("nanogpt", "llmc", "megatron")),
    "show sft 0 --split validation",
    "show --find beekeeper --limit 1 --context 3",
)
IN_DOCS = {
    "corpusmill.loaders": ["IGNORED", "PackedCollator", "PackedSFTDataset", "SFTDataset"],
    "corpusmill.ascii.bundle": ["load_bundle", "Bundle.encode", "Bundle.encode_batch", "Bundle.decode"],
    "corpusmill.ascii.folding": ["fold"],
    "corpusmill.ascii.make_table": ["main"],
    "corpusmill.sft.store": ["open_split", "Split.example", "Split.origins"],
}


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
    found = {}
    for folder in sorted(DATA.glob("raw/*")):
        pieces = open_snapshot(folder).pieces
        found[f"raw/{folder.name}"] = columns(pa.concat_tables(piece.read() for piece in pieces))
    for file in sorted(DATA.glob("origins/**/*.parquet")):
        found[file.as_posix()] = columns(read_origins(file)[0])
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
            "batches": digest([PackedCollator(flash_attention=on)(list(packed)) for on in (False, True)]),
        }
    return found


def json_output(command):
    arguments = ["corpusmill", *command.split(), "--json"]
    stream = io.TextIOWrapper(io.BytesIO(), "utf-8")
    with patch.object(sys, "argv", arguments), redirect_stdout(stream), suppress(SystemExit):
        cli.main()
    stream.seek(0)
    return json.load(stream)


def flags(command):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"corpusmill.commands.{command}").add_arguments(parser)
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


def look_up(name):
    """ "corpusmill.sft.store:Split.example" -> that method"""
    module, _, attributes = name.partition(":")
    value = importlib.import_module(module)
    for attribute in attributes.split("."):
        value = getattr(value, attribute)
    return value


def parameters(value):
    """Each parameter's name and kind, and whether it has a default. None for a constant or an error."""
    if not callable(value) or (isinstance(value, type) and issubclass(value, Exception)):
        return None
    found = inspect.signature(value).parameters.values()
    return [[one.name, one.kind.name, one.default is not one.empty] for one in found]


def python_names():
    """The names in the docs, and those that stages/ imports or takes from an imported module."""
    names = {f"{module}:{name}" for module, offered in IN_DOCS.items() for name in offered}
    for script in Path("stages").glob("*.py"):
        nodes = list(ast.walk(ast.parse(script.read_text())))
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and node.module.startswith("corpusmill"):
                for name in (alias.name for alias in node.names):
                    if not Path(*node.module.split("."), f"{name}.py").exists():
                        names.add(f"{node.module}:{name}")
                        continue
                    uses = (one for one in nodes if isinstance(one, ast.Attribute))
                    used = (use.attr for use in uses if getattr(use.value, "id", None) == name)
                    names |= {f"{node.module}.{name}:{attribute}" for attribute in used}
    return sorted(names)


if __name__ == "__main__":
    files = ["params.yaml", *sorted(map(str, Path("recipes").glob("*.yaml")))]
    observed = {
        "content": content(),
        "json": {command: json_output(command) for command in JSON_COMMANDS},
        "flags": {command: flags(command) for command in COMMANDS},
        "settings": {file: settings(file) for file in files},
        "python": {name: parameters(look_up(name)) for name in python_names()},
    }
    print(json.dumps(observed))
