"""Builders for the tests of chat data."""

import json
from itertools import groupby

import numpy as np

from corpusmill.sft.build import build_sft
from corpusmill.sft.store import open_split
from corpusmill.sources.chats import parse_chat
from tests.helpers import make_snapshot

CHATML = ["<|im_start|>", "<|im_end|>"]
TAGS = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|end|>"]


def chat(*texts, system=None):
    """Messages of a user and an assistant in turn."""
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def numbered(count, word="question"):
    return [chat(f"{word} {number}", "the answer " * (1 + number % 7)) for number in range(count)]


def snapshot_of(folder, rows):
    """A row is a chat in any layout, or a plain document."""
    turns = [None if isinstance(row, str) else parse_chat(row) for row in rows]
    return make_snapshot(folder, [row if isinstance(row, str) else json.dumps(row) for row in rows], turns)


def build(folder, tokenizer, sources, weights=None, **settings):
    """Build folder/sft from one list of rows, or from several by name. Return the metrics."""
    sources = sources if isinstance(sources, dict) else {"chats": sources}
    snapshots = {name: snapshot_of(folder / "raw" / name, rows) for name, rows in sources.items()}
    defaults = {"template_name": "chatml", "block_size": 4096, "truncate": True, "validation_fraction": 0}
    weights = dict.fromkeys(sources, 1) | (weights or {})
    settings = defaults | {"seed": 42} | settings
    return build_sft(folder / "sft", snapshots, weights, tokenizer_path=tokenizer, **settings)


def stored(folder, split="train"):
    """Each example's ids and mask, in the order of the input."""
    data = open_split(folder / "sft", split)
    order = np.argsort(data.origins()["line"].to_pylist(), kind="stable")
    return [tuple(part.tolist() for part in data.example(index)) for index in order]


def built(folder, tokenizer, rows, **settings):
    build(folder, tokenizer, rows, **settings)
    return stored(folder)


def target_runs(ids, mask):
    runs = groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
    return [[token for token, _ in run] for is_target, run in runs if is_target]


def answers(tokenizer, example):
    """The text of each run of targets, by a tokenizer of `transformers`."""
    return [tokenizer.decode(run) for run in target_runs(*example)]
