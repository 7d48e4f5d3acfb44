"""A whole project that builds in a second or two, by calling each stage in this process."""

import importlib
import json
import shutil
from contextlib import chdir
from pathlib import Path

from corpusmill.core.files import write_json
from corpusmill.project.record import LockChecks, dvc_hash
from corpusmill.settings.params import load_params
from corpusmill.tokens.tokenizer import load_tokenizer
from corpusmill.verify.run import RECORDED, checks_of, run_check, verify
from corpusmill.verify.scored import Scored
from corpusmill.verify.subject import Subject
from tests.helpers import write_jsonl, write_params

OURS = "data/tokenizer"
TAGS = ["<|system|>", "<|user|>", "<|assistant|>", "<|tool|>", "<|end|>"]
SHARDS = {"source": "speeches", "tokenizer": OURS, "validation_tokens": 4000}
SETTINGS = {
    "sources.local": {
        "speeches": {"path": "speeches.jsonl"},
        "chats": {"path": "chats.jsonl"},
        "notes": {"path": "notes"},
    },
    "sources.curated": {
        "clean": {"source": "speeches", "dedup": "exact", "min_chars": 100, "decontaminate": ["notes"]}
    },
    "tokenizer.vocab_size": 700,
    "tokenizer.special_tokens": [
        "<|pad|>",
        "<|bos|>",
        "<|eos|>",
        "<|unk|>",
        "<|im_start|>",
        "<|im_end|>",
        *TAGS,
    ],
    "vocab_bundle.vocab_size": 150,
    **{f"{section}.tokenizer": OURS for section in ("windows", "communication", "quality")},
    "windows.seq_len": 48,
    "holdout": {"test_rows": 10, "train_rows": 20},
    "corpus.rows": 60,
    "communication.sources": {"chats": 2, "speeches": 1},
    "quality.sources": {"notes": 3},
    "sft.sources": {"chats": 1.5},
    "sft.block_size": 160,
    "sft.validation_fraction": 0.2,
    "shards": {
        "nanogpt": SHARDS,
        "llmc": SHARDS | {"format": "llmc", "shard_tokens": 9000},
        "megatron": SHARDS | {"format": "megatron"},
    },
}
INGEST = ["ingest speeches", "ingest chats", "ingest notes"]
WINDOWS = ["holdout test", "holdout train", "corpus"]
STREAMS = ["communication", "quality"]
ALL_SHARDS = ["shards nanogpt", "shards llmc", "shards megatron"]


def chats_from(texts):
    """Some are longer than the block. Some have a system turn, a tool's reply, or an answer of weight 0."""
    for number, text in enumerate(texts):
        answer = {"role": "assistant", "content": text[60 : 90 + 12 * number]}
        turns = [{"role": "user", "content": text[:60]}, answer]
        if number % 3 == 0:
            again = [{"role": "user", "content": "Again?"}, {"role": "assistant", "content": "\nNo. "}]
            turns = [{"role": "system", "content": "Be brief."}, *turns, *again]
        if number % 4 == 0:
            turns = [
                {"role": "user", "content": "Hi"},
                {**answer, "content": "Bad", "weight": 0},
                *turns[-2:],
            ]
        if number % 5 == 0:
            turns += [{"role": "tool", "content": "42"}, {"role": "assistant", "content": "It is 42."}]
        yield {"messages": turns}


def make_project(folder, prose, gpt2):
    texts = [text[:1000] for text in prose[:100]]
    write_jsonl(folder / "speeches.jsonl", [{"text": text} for text in [*texts, texts[0], texts[50]]])
    write_jsonl(folder / "chats.jsonl", chats_from(prose[100:140]))
    (folder / "notes").mkdir()
    (folder / "notes/odd.md").write_text(
        "Zażółć 日本語 1½ \x1b[31mred\x07 \u202eback\n" + prose[150] + "\n" + prose[90][200:400], "utf-8"
    )
    (folder / "data/pretrained/gpt2").mkdir(parents=True)
    shutil.copy(gpt2 / "tokenizer.json", folder / "data/pretrained/gpt2")
    write_json(folder / "metrics/pretrained_gpt2_info.json", load_tokenizer(gpt2, fast=False).as_metrics())
    write_params(folder, SETTINGS)
    with chdir(folder):
        build(*INGEST, "curate clean", "set_aside", "tokenizer", "vocab_bundle")
        build(*WINDOWS, *STREAMS, "sft", *ALL_SHARDS)
    return folder


def build(*stages):
    for stage in stages:
        name, *arguments = stage.split()
        importlib.import_module(f"stages.{name}").main(*arguments)


def change(project, changes):
    write_params(project, changes, start=project / "params.yaml")


def outcomes(*names):
    """Each check's result, by artifact and check. Those against dvc.lock count only if there is one."""
    results = verify(load_params(), names)
    kept = (result for result in results if Path("dvc.lock").exists() or not _needs_lock(result))
    return {(result.artifact, result.check): result for result in kept}


def _needs_lock(result):
    return result.check in RECORDED or (result.check == "hash" and result.status == "skipped")


def lock_tokenizer():
    """Write a dvc.lock that records the trained tokenizer alone."""
    outs = [{"path": OURS, "md5": dvc_hash(Path(OURS))}]
    write_json(
        Path("dvc.lock"), {"stages": {"tokenizer": {"cmd": "python -m stages.tokenizer", "outs": outs}}}
    )


def outcome(name, check):
    """The result of one check alone."""
    params = load_params()
    [output] = (output for output in params.outputs() if output.name == name)
    return run_check(Subject(output, LockChecks(params), Scored(params)), check, checks_of(output)[check])


def with_status(status, *names):
    return {key: result.detail for key, result in outcomes(*names).items() if result.status == status}


def edit_json(path, edit):
    value = json.loads(path.read_text())
    edit(value)
    write_json(path, value)
