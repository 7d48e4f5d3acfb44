"""Builders for the tests of chat data."""

from contextlib import chdir
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import pyarrow as pa

from corpusmill.artifacts.chat_sets import build_chat_set
from corpusmill.artifacts.validation import validation_chats
from corpusmill.chat.chat import text_of_turns
from corpusmill.chat.encoder import chat_encoder
from corpusmill.chat.layouts import read_chat
from corpusmill.core.documents import Tally, documents, with_chat
from corpusmill.core.snapshots import open_snapshot, write_snapshot
from corpusmill.export.rows import chat_set_rows
from corpusmill.matching.held_out import load_scored
from corpusmill.matching.set_aside import write_held_out, write_set_aside
from corpusmill.settings.params import Params
from corpusmill.sft.store import open_split

CHATML = ["<|im_start|>", "<|im_end|>"]
TAGS = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|end|>"]


def chat(*texts, system=None):
    """Messages of a user and an assistant in turn."""
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def numbered(count, word="question"):
    return [chat(f"{word} {number}", "the answer " * (1 + number % 7)) for number in range(count)]


def parse_chat(row, **options):
    """The turns of a row, or None if it has no chat layout."""
    parsed = read_chat(row, **options)
    return parsed.turns if parsed else None


def snapshot_of(folder, rows):
    """A row is a chat in any layout, or a plain document."""
    chats = [read_chat(row, keep_rejected=True) for row in rows]
    texts = [text_of_turns(chat.turns) if chat else row for row, chat in zip(rows, chats, strict=True)]
    table = documents(
        texts, f"{folder.name}.jsonl", range(1, len(rows) + 1), [chat and chat.turns for chat in chats]
    )
    table = with_chat(table, [chat and chat.extra for chat in chats])
    write_snapshot(folder, [table], tally=Tally(read=len(rows)), about={"dataset": "chats"}, setting="chats")
    return open_snapshot(folder)


def build(folder, tokenizer, sources, weights=None, exam=None, **settings):
    """Build folder/sft from one list of rows, or from several by name. Return the metrics."""
    sources = sources if isinstance(sources, dict) else {"chats": sources}
    exams = {"exam": exam} if exam else {}
    raw = folder / "data/raw"
    snapshots = {name: snapshot_of(raw / name, rows) for name, rows in (sources | exams).items()}
    weights = dict.fromkeys(sources, 1) | (weights or {})
    settings = {
        "sources": weights,
        "tokenizer": str(tokenizer),
        "block_size": 4096,
        "validation_fraction": 0,
    } | settings
    local = {name: {"path": f"{name}.jsonl"} for name in snapshots}
    params = Params.model_validate(
        {"sources": {"local": local}, "held_out": dict.fromkeys(exams), "chat_sets": {"sft": settings}}
    )
    settings, snapshots = params.chat_sets["sft"], {name: snapshots[name] for name in sources}
    with chdir(folder):
        Path("set_aside.json").unlink(missing_ok=True)
        if exam:
            write_held_out(params)
        write_set_aside(params)
        scored = load_scored(params)
        validation = validation_chats(settings, snapshots, params, scored)
        encoder = chat_encoder(settings, snapshots.values())
        return build_chat_set(settings, snapshots, encoder, folder / "sft", scored, validation)


def stored(folder, split="train"):
    """Each example's ids and mask, in the order of the input."""
    data = open_split(folder / "sft", split, any_kind=True)
    order = np.argsort(data.origins()["line"].to_pylist(), kind="stable")
    return [tuple(part.tolist() for part in data.example(index)) for index in order]


def exported_table(folder, *, packed=False, messages=False, weights=False):
    """The train split of folder/sft as an export holds it, and the summary on its card."""
    with TemporaryFile() as spool:
        found = chat_set_rows(folder / "sft", "sft", spool, packed=packed, messages=messages, weights=weights)
        return pa.concat_tables(found.splits["train"]), found.summary


def built(folder, tokenizer, rows, **settings):
    build(folder, tokenizer, rows, **settings)
    return stored(folder)


def target_runs(ids, mask):
    runs = groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
    return [[token for token, _ in run] for is_target, run in runs if is_target]


def answers(tokenizer, example):
    """The text of each run of targets, by a tokenizer of `transformers`."""
    return [tokenizer.decode(run) for run in target_runs(*example)]
