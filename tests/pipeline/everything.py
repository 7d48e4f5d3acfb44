"""A small project with every kind of stage, built in this process, and the hashes of what each stage writes.

Run this module to record the hashes in golden.json.
"""

import hashlib
import importlib
import json
import shutil
import sys
import tempfile
from contextlib import chdir, nullcontext
from pathlib import Path

import networkx

from corpusmill.project import revisions
from corpusmill.project.built import dvc_index
from corpusmill.project.settings.params import load_params
from corpusmill.project.sync import sync
from tests import helpers

GOLDEN = Path(__file__).with_name("golden.json")
# Floating-point training may differ between processors, and the downloads have tests of their own.
UNHASHED = {"probe", "fetch", "pretrained"}
SETTINGS = """
sources:
  local:
    text: {path: text.jsonl, shuffle: {seed: 1, buffer: 50}, columns: [url]}
    notes: {path: notes}
    pages: {path: page.html, html: main_text}
    pairs: {path: pairs.jsonl}
    chats: {path: data/demo/chats.jsonl, max_documents: 80}
  curated:
    clean: {source: text, dedup: near, decontaminate: notes, language: [en], gopher_quality: true,
            gopher_repetition: true, mask_emails: true}
  custom:
    loud: {source: clean, script: loud.py}
  selected:
    best: {source: text, like: chats, keep: 0.5}
  mixed:
    blend: {sources: {clean: 3, chats: 1}, tokenizer: data/tokenizer, tokens: 8000, max_repeats: 2}
held_out: {text: 8}
tokenizer: {source: text, vocab_size: 500}
vocab_bundle: {source: text, vocab_size: 120}
windows: {source: text, seq_len: 32}
holdout: {test_rows: 5, train_rows: 10}
corpus: {rows: 30}
communication: {sources: {chats: 2, loud: 1}}
quality: {sources: {notes: 2, pages: 1}}
sft: {sources: {chats: 1.5}, block_size: 128, validation_fraction: 0.1}
chat_sets:
  liked: {kind: dpo, sources: {pairs: 1}, block_size: 128}
shards:
  mixed: {source: blend}
  best: {source: best, tokenizer: data/vocab_bundle, format: megatron, validation_tokens: 500}
compare:
  cleaning: {candidates: [text, clean], targets: [text]}
probe:
  tiny: {artifact: data/corpus_300k.npz, tokenizer: data/tokenizer, source: notes, scored_bytes: 300,
         seeds: 2, steps: 2, batch_size: 2, context: 16, width: 16, layers: 1}
"""


def write_project():
    prose = helpers.speech_paragraphs(110)
    rows = [
        {"text": text, "url": f"https://example.com/{n}"} for n, text in enumerate([*prose[:90], prose[50]])
    ]
    helpers.write_jsonl(Path("text.jsonl"), rows)
    pairs = [{"prompt": text[:40], "chosen": text[40:90], "rejected": text[90:120]} for text in prose[90:105]]
    helpers.write_jsonl(Path("pairs.jsonl"), pairs)
    Path("notes").mkdir()
    for number in (105, 106):
        Path(f"notes/{number}.md").write_text(prose[number], "utf-8")
    Path("page.html").write_text(
        f"<html><nav>Home</nav><article><p>{prose[107]}</p></article></html>", "utf-8"
    )
    Path("loud.py").write_text("def process(document):\n    return document.text.upper()\n")
    Path("params.yaml").write_text(SETTINGS)
    Path(".dvc").mkdir()
    Path(".dvc/config").write_text("[core]\nno_scm = true\nanalytics = false\n")
    sync(load_params())
    shutil.rmtree("stages")  # so that the repository's own are imported


def build(around=lambda stage: nullcontext()):
    """Run each of DVC's stages here, and give the hash of what each kind wrote."""
    with dvc_index() as index:
        stages = list(
            networkx.lexicographical_topological_sort(index.graph.reverse(), lambda s: s.addressing)
        )
    digests = {}
    for stage in stages[1:]:  # `check` comes first, and would look for the scripts
        module, *names = (word for word in stage.cmd.split()[2:] if not word.startswith("--"))
        main = importlib.import_module(module).main
        with around(stage):
            main(*names[: main.__code__.co_argcount])
        digest = digests.setdefault(module.removeprefix("stages."), hashlib.sha256())
        for out in sorted(Path(str(out)) for out in stage.outs):
            for file in filter(Path.is_file, sorted([out, *out.rglob("*")])):
                digest.update(file.as_posix().encode() + hashlib.sha256(file.read_bytes()).digest())
    hashed = revisions.installed().keys() - UNHASHED
    return {kind: digest.hexdigest()[:16] for kind, digest in sorted(digests.items()) if kind in hashed}


def unexplained(hashes):
    """The kinds whose bytes moved with no revision raised: neither their own, nor that of a stage before."""
    golden, now = json.loads(GOLDEN.read_text()) if GOLDEN.exists() else {}, revisions.installed()
    raised = {kind for kind in golden if now[kind] > golden[kind]["revision"]}
    with dvc_index() as index:
        for stage in index.stages:
            before = {each.addressing.partition("@")[0] for each in networkx.descendants(index.graph, stage)}
            if any(now.get(kind, 0) > golden.get(kind, {}).get("revision", 1 << 30) for kind in before):
                raised.add(stage.addressing.partition("@")[0])
    return [kind for kind in golden if hashes.get(kind) != golden[kind]["sha256"] and kind not in raised]


def as_golden(hashes):
    return {
        kind: {"revision": revisions.installed()[kind], "sha256": digest} for kind, digest in hashes.items()
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        write_project()
        built = build()
        if moved := unexplained(built):
            sys.exit(f"These give other bytes now. Raise their revisions first: {', '.join(moved)}")
    GOLDEN.write_text(json.dumps(as_golden(built), indent=2) + "\n")
