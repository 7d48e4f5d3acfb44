import argparse
import inspect
import json
import random
from importlib import import_module

import pytest
from ruamel.yaml import YAML

from corpusmill.cli import COMMANDS
from stages import communication, held_out, quality, tokenizer
from tests.helpers import make_snapshot, write_params

SMALL = {
    "steps": 2,
    "seeds": 2,
    "batch_size": 4,
    "context": 16,
    "width": 16,
    "layers": 1,
    "scored_bytes": 5000,
}
SETTINGS = {
    "tokenizer.vocab_size": 1000,
    "communication.tokenizer": "data/tokenizer",
    "communication.sources": {"speeches": 1},
    "quality.tokenizer": "data/tokenizer",
    "quality.sources": {"docs": 1},
}


@pytest.fixture
def streams(workspace, prose):
    """A small project whose two streams hold all of `speeches`."""
    make_snapshot(workspace / "data/raw/speeches", prose[:200])
    make_snapshot(workspace / "data/raw/docs", prose[200:210])
    write_params(workspace, SETTINGS)
    for stage in (tokenizer, communication, quality):
        stage.main()
    return workspace


@pytest.fixture(scope="session")
def corpora(prose):
    """The texts of `speeches`, of `more` speeches, and of `code`."""
    speeches = random.Random(0).sample(prose, 360)
    modules = "".join(inspect.getsource(module) for module in (argparse, inspect))
    code = [modules[start : start + 1000] for start in range(0, 150_000, 1000)]
    return {"speeches": speeches[:180], "more": speeches[180:], "code": random.Random(0).sample(code, 150)}


@pytest.fixture
def sources(workspace, corpora):
    """A function that builds sources of `texts`, and writes params.yaml around them."""

    def write(made=None, *, texts=corpora, **sections):
        for name, each in texts.items():
            make_snapshot(workspace / "data/raw" / name, each)
        # Each reads another field, or equal lines of their one file would be the same document.
        local = {name: {"path": "input.jsonl", "text_field": name} for name in texts}
        params = {"sources": {"local": local, **(made or {})}, **sections}
        YAML().dump(json.loads(json.dumps(params)), workspace / "params.yaml")
        if "held_out" in sections:
            held_out.main()

    return write


@pytest.fixture
def command(capsys):
    """Run `compare` or `tune` in this process, and return what it printed."""

    def command(line):
        name, *words = line.split()
        module, parser = import_module(f"corpusmill.{COMMANDS[name][0]}"), argparse.ArgumentParser()
        module.add_arguments(parser)
        capsys.readouterr()
        module.run(parser.parse_intermixed_args(words))
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in words else printed.out + printed.err

    return command
