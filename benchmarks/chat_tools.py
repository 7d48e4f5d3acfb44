"""The `sft` stage on chats with tools, with a published template, beside `apply_chat_template`."""

import json
import random
import shutil
import zlib
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import distribution
from itertools import count, islice
from pathlib import Path

import orjson
from huggingface_hub import hf_hub_download

from benchmarks.harness import agree, peer, project, report, stage, total
from benchmarks.inputs import Inputs
from corpusmill.chat.chat import chats_of
from corpusmill.chat.cleaning import chats_in
from corpusmill.chat.forms import Conversation, Form, in_form
from corpusmill.core.files import atomic_file, atomic_folder
from corpusmill.core.snapshots import open_snapshot
from corpusmill.sft.store import open_split

CHATS = 100_000
PEER_SHARE = 20  # the loop gets one chat in so many, and its time is scaled up
TOKENIZER, TEMPLATE = "HuggingFaceTB/SmolLM3-3B", "trl/chat_templates/qwen3.jinja"


def run(inputs: Inputs) -> None:
    wanted = int(CHATS * inputs.scale)
    chats, tokenizer = _chats(inputs, wanted), _tokenizer(inputs)
    settings = {
        "sources.local.chats": {"path": str(chats), "secrets": "keep"},
        "sft.tokenizer": str(tokenizer),
        "sft.template": "tokenizer",
        "sft.block_size": 1 << 15,
        "sft.validation_fraction": 0.0,
    }
    folder = project(inputs.work / f"chat-tools-{wanted}", settings)
    ingest, ours = stage(folder, "ingest", "chats"), stage(folder, "sft")
    looped = max(1, wanted // PEER_SHARE)
    theirs = peer(folder, "tool_template_loop", chats, tokenizer, looped)
    loop = json.loads(theirs.output)
    data = open_split(folder / "data/sft")
    lines = enumerate(data.origins()["line"].to_pylist())
    found = {line: zlib.crc32(data.example(index)[0].tobytes()) for index, line in lines if line <= looped}
    agree(len(found) > 0.99 * looped, f"`sft` kept {len(found)} of the first {looped} chats")
    agree(all(loop["checksums"][line - 1] == found[line] for line in found), "the ids of `sft` and the loop")
    theirs = replace(theirs, seconds=theirs.seconds + loop["seconds"] * (wanted / looped - 1))
    beside = f"`apply_chat_template` loop (timed on {looped:,} chats, scaled up)"
    report(f"sft, {wanted:,} chats, Qwen3's template", ours, beside, theirs)
    both = total(ingest, ours)
    report("ingest and sft of those", both, "the same loop", theirs)


def _tokenizer(inputs: Inputs) -> Path:
    """SmolLM3's has the markers of Qwen3's template, and its own template writes no calls."""
    folder = inputs.work / "tool-tokenizer"
    if not folder.exists():
        with atomic_folder(folder) as unfinished:
            for name in ("tokenizer.json", "tokenizer_config.json"):
                shutil.copyfile(hf_hub_download(TOKENIZER, name), unfinished / name)
            shutil.copyfile(
                str(distribution("trl").locate_file(TEMPLATE)), unfinished / "chat_template.jinja"
            )
    return folder


def _chats(inputs: Inputs, wanted: int) -> Path:
    """The user's chats that have tools, or all if none has. Copies start each text at another word."""
    path = inputs.work / f"tool-chats-{wanted}.jsonl"
    if not path.exists():
        seed = project(inputs.work / "seed-chats", {"sources.local.chats": {"path": str(inputs.chats)}})
        stage(seed, "ingest", "chats")
        pieces = open_snapshot(seed / "data/raw/chats").pieces
        records = [one for piece in pieces for one in chats_of(chats_in(piece.read())[0]) if one["turns"]]
        records = [record for record in records if "tools" in record] or records
        chats = [in_form(record, {}, Form(0)) for record in records]
        with atomic_file(path) as file:
            file.writelines(islice(_lines(chats), wanted))
    return path


def _lines(chats: list[Conversation]) -> Iterator[bytes]:
    order = random.Random(0)
    order.shuffle(chats)
    for _ in count():
        for chat in chats:
            yield orjson.dumps({"messages": chat.messages, "tools": chat.tools}) + b"\n"
            for message in chat.messages:
                if message["role"] in ("user", "assistant") and isinstance(message.get("content"), str):
                    words = message["content"].split(" ")
                    cut = order.randrange(len(words))
                    message["content"] = " ".join(words[cut:] + words[:cut])
