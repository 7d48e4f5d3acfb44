"""Projects that have only some sections."""

import hashlib
import json
import re

import numpy as np
import pytest

from corpusmill.core.snapshots import open_snapshot
from tests.helpers import write_jsonl
from tests.inspect.report import tiny
from tests.inspect.report.pages import OUTPUTS, copy_deps, page, section, sections, words

SOURCES = {"sources": {"local": {"web": {"path": "web.jsonl"}}}}
CHATS = {"sources": {"local": {"web": {"path": "chats.jsonl"}}}}
TOKENIZER = {"tokenizer": {"source": "web", "vocab_size": 300}}
MEASURED = "artifacts sources frequencies tokenizers samples cite"
PROJECTS = {
    "sources": (SOURCES, [], "sources cite"),
    "tokenizer": (SOURCES | TOKENIZER, ["tokenizer"], "sources tokenizers cite"),
    "shards": (
        SOURCES | TOKENIZER | {"shards": {"all": {"source": "web"}}},
        ["tokenizer", "shards all"],
        f"{MEASURED} lengths",
    ),
    "chats": (
        CHATS | TOKENIZER | {"sft": {"sources": {"web": 1}}},
        ["tokenizer", "sft"],
        f"{MEASURED} lengths chats held_out overlap",
    ),
    "splits": (
        SOURCES | TOKENIZER | {"windows": {"source": "web"}, "holdout": {"test_rows": 3, "train_rows": 3}},
        ["tokenizer", "holdout test", "holdout train"],
        f"{MEASURED} held_out overlap",
    ),
}


def build(folder, prose, settings, stages):
    tiny.write_texts(folder / "web.jsonl", prose[:20])
    write_jsonl(folder / "chats.jsonl", map(tiny.chat, range(20)))
    (folder / "params.yaml").write_text(json.dumps(settings))
    tiny.run_stages(folder, "ingest web", *stages, "report")
    return folder


@pytest.mark.parametrize("name", PROJECTS)
def test_the_page_has_the_sections_that_apply_and_needs_only_its_deps(tmp_path, prose, name):
    settings, stages, expected = PROJECTS[name]
    folder = build(tmp_path / "project", prose, settings, stages)
    expected += " problems flow"
    assert set(sections(folder)) == set(expected.split())
    assert page(folder).count('<a href="#') == len(expected.split())
    tiny.run_stages(other := copy_deps(folder, tmp_path / "other"), "report")
    for output in OUTPUTS:
        assert (other / output).read_bytes() == (folder / output).read_bytes()


@pytest.mark.parametrize("trainer", ["nanogpt", "llmc", "megatron", "nanochat"])
def test_shards_of_every_format_are_measured_from_their_ids(tmp_path, prose, trainer):
    shards = {"source": "web", "format": trainer, "validation_tokens": 1, "document_tokens": None}
    texts = prose[:20]
    folder = build(
        tmp_path, texts, SOURCES | TOKENIZER | {"shards": {"all": shards}}, ["tokenizer", "shards all"]
    )
    encode = tiny.encoder(folder)
    [held] = open_snapshot(folder / "data/set_aside/shards.all/web").sample()
    ids = np.concatenate([encode(text) for text in texts if text != held])
    tokens, validation = len(ids) + 19, len(encode(held)) + 1
    used = len(np.unique(ids)) + 1
    assert f"shards/all 19 {tokens:,} {validation:,} 300 {used} " in words(section(folder, "artifacts"))
    assert f"{np.bincount(ids).max() / tokens:.1%}" in section(folder, "frequencies")
    assert re.search(r"shards/all (1 0|0 1) 0 0", words(section(folder, "overlap")))
    shown = words(section(folder, "samples"))
    lines = [line for line in range(1, 21) if f"web.jsonl, line {line} " in shown]
    assert lines and all(" ".join(texts[line - 1][:30].split()) in shown for line in lines)
    for file in (folder / "data/shards/all").rglob("*.bin"):
        assert hashlib.sha256(file.read_bytes()).hexdigest() in section(folder, "cite")
