"""The `sft` stage beside a loop of `apply_chat_template`, and its packing beside TRL's."""

import sys
import zlib
from dataclasses import replace
from itertools import count, islice
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa

from benchmarks.harness import agree, measure, peer, project, report, stage, total
from benchmarks.inputs import Inputs, reorder_words
from corpusmill.chat.rendering import chat_template_for
from corpusmill.core.arrays import Ids
from corpusmill.core.errors import CorpusmillError
from corpusmill.core.files import atomic_file
from corpusmill.core.snapshots import open_snapshot
from corpusmill.settings.params import load_params
from corpusmill.sft.store import open_split
from corpusmill.stage import present
from corpusmill.tokens.train import count_words, learn_merges, save_tokenizer

CHATS = 100_000
CAPACITY = 1025
PEER_SHARE = 10  # the loop gets one chat in so many, and its time is scaled up
_PACK = (
    "import sys, numpy; from corpusmill.artifacts.chat_sets import pack; "
    "print(len(pack(numpy.load(sys.argv[1]), int(sys.argv[2]))))"
)


def settings_for(inputs: Inputs) -> dict[str, Any]:
    return {
        "sources.local.chats": {"path": str(_chats(inputs, int(CHATS * inputs.scale)))},
        "sft.tokenizer": str(_tokenizer(inputs)),
        "sft.block_size": CAPACITY - 1,
        "sft.too_long": "truncate",  # as the loop does
        "sft.validation_fraction": 0.0,
    }


def run(inputs: Inputs) -> None:
    wanted, settings = int(CHATS * inputs.scale), settings_for(inputs)
    chats, tokenizer = settings["sources.local.chats"]["path"], settings["sft.tokenizer"]
    folder = project(inputs.work / f"sft-{wanted}", settings)

    ingest, ours = stage(folder, "ingest", "chats"), stage(folder, "sft")
    looped = max(1, wanted // PEER_SHARE)
    theirs = peer(folder, "chat_template_loop", chats, tokenizer, CAPACITY, looped)
    their_checksum, loop_seconds = theirs.output.split()
    data = open_split(folder / "data/sft")
    examples = map(data.example, np.flatnonzero(data.origins()["line"].to_numpy() <= looped).tolist())
    checksum = sum(zlib.crc32(ids.tobytes() + mask.tobytes()) for ids, mask in examples)
    agree(checksum == int(their_checksum), "the ids or masks of `sft` and of `apply_chat_template`")
    theirs = replace(theirs, seconds=theirs.seconds + float(loop_seconds) * (wanted / looped - 1))
    both = total(ingest, ours)
    beside = f"`apply_chat_template` loop (timed on {looped:,} chats, scaled up)"
    report(f"sft, {wanted:,} chats", ours, beside, theirs)
    report(f"ingest and sft, {wanted:,} chats", both, "the same loop", theirs)
    _compare_packing(folder, data.tokens.lengths)


def _compare_packing(folder: Path, lengths: Ids) -> None:
    np.save(folder / "lengths.npy", lengths)
    ours = measure(folder, sys.executable, "-c", _PACK, "lengths.npy", str(CAPACITY))
    theirs = peer(folder, "trl_packing", "lengths.npy", CAPACITY)
    our_rows, their_rows = int(ours.output), int(theirs.output)
    agree(our_rows <= their_rows, f"we pack into {our_rows} rows, and TRL into {their_rows}")
    report(f"packing them into {our_rows:,} rows", ours, f"TRL `bfd`: {their_rows:,} rows", theirs)


def _tokenizer(inputs: Inputs) -> Path:
    """The project's own, with the default settings, trained on the user's text."""
    folder = inputs.snapshot(20)
    settings = present(load_params(folder / "params.yaml").tokenizer, "tokenizer")
    text = open_snapshot(folder / "data/raw/speeches")
    path = inputs.work / "sft-tokenizer"
    words, settings = count_words(text, settings)
    merges = learn_merges(words, settings)
    save_tokenizer(path, merges, settings, chat_template_for(settings.special_tokens))
    return path


def _chats(inputs: Inputs, wanted: int) -> Path:
    """JSON Lines of `messages`: the user's chats, then copies with each turn's words in another order."""
    path = inputs.work / f"chats-{wanted}.jsonl"
    if not path.exists():
        seed = project(inputs.work / "seed-chats", {"sources.local.chats": {"path": str(inputs.chats)}})
        stage(seed, "ingest", "chats")
        chats = open_snapshot(seed / "data/raw/chats").pieces[0].read(["turns"])["turns"].drop_null()
        if len(chats) == 0:
            raise CorpusmillError(f"{inputs.chats} holds no chats. Name another file with --chats.")
        lines = (line for copy in count() for line in _lines(chats.combine_chunks(), copy))
        with atomic_file(path) as file:
            file.writelines(islice(lines, wanted))
    return path


def _lines(chats: pa.Array, copy: int) -> list[bytes]:
    texts = iter(reorder_words(chats.flatten().field("content"), copy).to_pylist())
    lines = []
    for turns in chats.to_pylist():
        messages = [
            {"role": turn["role"], "content": next(texts)}
            | ({"weight": 0} if turn["role"] == "assistant" and not turn["train"] else {})
            for turn in turns
        ]
        lines.append(orjson.dumps({"messages": messages}) + b"\n")
    return lines
